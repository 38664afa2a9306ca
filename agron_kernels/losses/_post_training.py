"""What preference tuning, reinforcement learning and distillation need of logits."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import checks
from . import _arguments, _description, _logits, _vocabulary
from ._logits import Outputs


class TokenStats(NamedTuple):
    """The statistics of each token. One that is ignored has 0 and False.

    `logprob` and `is_top1` have the shape of the targets, and the other two that of the rows.

    Args:
        logprob: The log-probability of the target.
        entropy: That of the whole distribution, in nats.
        logsumexp: The log of the softmax's normaliser.
        is_top1: Whether the target is the most likely class. Of several such classes, the first counts.

    Example:
        >>> ak.token_stats(torch.tensor([0.0, 1.0]), torch.tensor(1)).is_top1
        tensor(True)
    """

    logprob: Tensor
    entropy: Tensor
    logsumexp: Tensor
    is_top1: Tensor


def as_token_stats(found: Outputs, leading: torch.Size, target: Tensor) -> TokenStats:
    of_targets = [t[:, :0] if t.numel() > target.numel() else t for t in (found.value, found.is_top1)]  # of none a row
    logprob, is_top1 = (t.view(target.shape) for t in of_targets)
    return TokenStats(logprob, found.entropy.view(leading), found.logsumexp.view(leading), is_top1)


def token_stats(
    logits: Tensor,
    target: Tensor,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    dim: int | None = None,
    vocab_group: Any = None,
    backend: str | None = None,
) -> TokenStats:
    """Each target's log-probability under `softmax(logits / temperature)`, with the entropy, from one read.

    The first three statistics are differentiable, alone or together.

    Args:
        logits: [..., classes]. Classes may be masked with -inf.
        target: Class indices, [...], or [..., k] for several a row, which may repeat. One that is out of range raises
            on the CPU, and gives its row NaN on a GPU.
        temperature: Divides the logits, after any softcap.
        softcap: If given, each logit is first mapped to `softcap * tanh(logit / softcap)`. -inf stays -inf.
        ignore_index: Such a target gives exactly 0 and no gradient. A row that has no other may hold anything.
        dim: The dimension of the classes. None means the last.
        vocab_group: As for `logsumexp`. Targets index all classes.
        backend: "triton", "native" or "reference". None chooses by device and dtype.

    Example:
        >>> stats = ak.token_stats(torch.zeros(2, 4), torch.tensor([1, -100]))
        >>> stats.logprob, stats.entropy
        (tensor([-1.3863,  0.0000]), tensor([1.3863, 0.0000]))
    """
    checks.not_jit_traced()
    logits = _arguments.classes_last("logits", logits, dim)
    local, group = _vocabulary.local_logits("logits", logits, vocab_group)
    leading, shaping = local.shape[:-1], _arguments.checked_shaping(1.0, softcap, temperature)
    _arguments.check_target(target := _vocabulary.whole(target), leading, local.device, may_be_several=True)
    _arguments.refuse_if_dim_1_fits(logits, dim)
    ignore_index = _arguments.checked_ignore_index(ignore_index)
    loss = _description.tokens(leading, local.shape[-1], target, ignore_index, shaping, group, backend)
    return as_token_stats(_logits.run(local, None, loss), leading, target)


def distillation_loss(
    logits: Tensor,
    teacher_logits: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    dim: int | None = None,
    vocab_group: Any = None,
    backend: str | None = None,
) -> Tensor:
    """The divergence of a student's softmax `p` from its teacher's `q`, for each row:

        KL(q || p)                                          at beta = 0
        beta * KL(q || m) + (1 - beta) * KL(p || m)         in between, with m = beta * q + (1 - beta) * p
        KL(p || q)                                          at beta = 1

    It keeps its digits where the two nearly agree. It is not multiplied by `temperature ** 2`.

    Args:
        logits: The student's, [..., classes]. Classes may be masked with -inf.
        teacher_logits: Of the same shape, and of any floating-point dtype. They get no gradient.
        beta: In [0, 1].
        temperature: Divides both sets of logits.
        mask: Boolean, [...]. Rows where it is false give exactly 0 loss and 0 gradient, whatever they hold.
        reduction: "mean", "sum" or "none". The mean is over the rows that count, and that of no row is 0.
        dim: The dimension of the classes. None means the last.
        vocab_group: As for `logsumexp`. Both sets of logits are split alike.
        backend: "triton", "native" or "reference". None chooses by device and dtype.

    Example:
        >>> ak.distillation_loss(torch.zeros(1, 2), torch.tensor([[0.0, -torch.inf]]))
        tensor(0.6931)
    """
    checks.not_jit_traced()
    student = _arguments.classes_last("logits", logits, dim)
    teacher = _arguments.like_logits("teacher_logits", teacher_logits, student, dim)
    local, group = _vocabulary.local_logits("logits", student, vocab_group)
    teacher = _vocabulary.local_like("teacher_logits", teacher.detach(), student, local)
    mask = _arguments.checked_mask(_vocabulary.whole(mask), local.shape[:-1], local.device)
    _arguments.refuse_if_dim_1_fits(student, dim, always=mask is None)
    beta, shaping = checks.number("beta", beta, checks.UNIT), _arguments.checked_shaping(1.0, None, temperature)
    loss = _description.distillation(
        beta, shaping, shaping, mask, _arguments.check_reduction(reduction), group, backend
    )
    value = _logits.run(local, teacher, loss).value
    return value.view(local.shape[:-1]) if value.ndim else value
