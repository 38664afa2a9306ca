"""What preference tuning, reinforcement learning and distillation need of logits."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.protocol import Stat
from .._core import checks
from . import _arguments, _criterion, _few_launches, _rows, _vocabulary
from ._criterion import Criterion
from ._reduced_loss import find_plan
from ._row_loss import RowLoss


class TokenStats(NamedTuple):
    """The statistics of each token, in the shape of the targets. An ignored token has 0 and False.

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


def as_token_stats(stats: Tensor, outputs: Any, target: Tensor) -> TokenStats:
    return TokenStats(*[t.view(target.shape) for t in (*outputs, stats[Stat.IS_TOP1] > 0)])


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
        target: Class indices, [...]. One that is out of range raises on the CPU, and gives NaN on a GPU.
        temperature: Divides the logits, after any softcap.
        softcap: If given, each logit is first mapped to `softcap * tanh(logit / softcap)`. -inf stays -inf.
        ignore_index: Tokens with this target give exactly 0 and no gradient, whatever their logits hold.
        dim: The dimension of the classes. None means the last.
        vocab_group: As for `logsumexp`. Targets index all classes.
        backend: "triton", "native" or "reference". None chooses by device and dtype.

    Example:
        >>> stats = ak.token_stats(torch.zeros(2, 4), torch.tensor([1, -100]))
        >>> stats.logprob, stats.entropy
        (tensor([-1.3863,  0.0000]), tensor([1.3863, 0.0000]))
    """
    checks.not_jit_traced()
    plan, moved = None, logits if dim is None else _arguments.classes_last("logits", logits, dim)
    if vocab_group is None and type(target) is Tensor and not torch.compiler.is_compiling():
        if target.layout is torch.strided and not target.is_contiguous() and not target.is_nested:  # shifted labels
            target = _rows.readable("target", target).contiguous()
        plan = find_plan(moved, None, target, None, ignore_index, 0.0, backend, "token_stats", temperature, softcap)
        if plan.name:
            _arguments.warn_if_dim_1_fits("token_stats", logits, dim)
            return TokenStats(*_few_launches.tokens(moved, target, plan))
    local, group = _vocabulary.local_logits("logits", moved, vocab_group)
    target, shaping = _vocabulary.whole(target), _arguments.checked_shaping(1.0, softcap, temperature)
    _arguments.check_labels(target, None, local.shape[:-1], local.shape[-1], local.device)
    _arguments.warn_if_dim_1_fits("token_stats", logits, dim)
    ignore_index = _arguments.checked_ignore_index(ignore_index)
    if plan and _few_launches.plan_tokens(plan, local, ignore_index, *shaping, backend):
        return TokenStats(*_few_launches.tokens(local, target, plan))
    criterion = _criterion.for_token_stats(local.shape[-1], target, ignore_index, *shaping, group)
    stats, *outputs = RowLoss.apply(local, None, criterion, False, backend)
    return as_token_stats(stats, outputs, target)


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
    plan = None
    if vocab_group is None and not torch.compiler.is_compiling():
        plan = _few_launches.find_pair_plan(student, teacher, mask, None, 0.0, backend, beta, temperature, reduction)
        if plan.name:
            _arguments.warn_if_dim_1_fits("distillation_loss", logits, dim, always=mask is None)
            return _few_launches.pair_loss(student, teacher.detach(), (plan, mask, None))
    local, group = _vocabulary.local_logits("logits", student, vocab_group)
    teacher = _vocabulary.local_like("teacher_logits", teacher.detach(), student, local)
    mask = _arguments.checked_mask(_vocabulary.whole(mask), local.shape[:-1], local.device)
    _arguments.warn_if_dim_1_fits("distillation_loss", logits, dim, always=mask is None)
    beta, scale = checks.number("beta", beta, checks.UNIT), _arguments.checked_shaping(1.0, None, temperature)[0]
    rows, reduction = math.prod(local.shape[:-1]), _arguments.check_reduction(reduction)

    def criterion_for(_: Tensor, mask: Tensor | None, __: None) -> Criterion:
        return _criterion.for_distillation(rows, beta, scale, mask, reduction, group)

    if plan and _few_launches.plan_pair(plan, local, teacher, criterion_for, False, False, backend):
        return _few_launches.pair_loss(local, teacher, (plan, mask, None))
    _, loss = RowLoss.apply(local, teacher, criterion_for(local, mask, None), False, backend)
    return loss.view(local.shape[:-1]) if loss.ndim else loss
