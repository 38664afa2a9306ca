"""The losses with the output layer fused in, so that the logits never exist all at once."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._backends.protocol import Scalar
from .._core import checks
from . import _arguments, _head, _linear, _objectives, _vocabulary
from ._linear import Task
from ._post_training import TokenStats, as_token_stats


def linear_cross_entropy(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_weight: Scalar = 0.0,
    softcap: float | None = None,
    return_z_loss: bool = False,
    chunk_size: int | None = None,
    logit_scale: float = 1.0,
    token_weight: Tensor | None = None,
    return_stats: bool = False,
    vocab_group: Any = None,
    backend: str | None = None,
) -> Any:
    """`cross_entropy(F.linear(hidden, linear_weight, linear_bias), target, ...)`, a chunk of rows at a time.

    Only the gradients that are needed are made. There is no second derivative.

    Args:
        hidden: [..., features].
        linear_weight: [classes, features]. Its gradient is summed in float32.
        target: Class indices, [...]. One that is out of range raises on the CPU, and makes its loss NaN on a GPU.
        linear_bias: [classes].
        weight: The weight of each class, [classes].
        ignore_index: Rows with this target give exactly 0 loss and 0 gradient, whatever they hold.
        reduction: "mean", "sum" or "none". The mean of no row is 0.
        label_smoothing: The share of the target's probability that is spread evenly over all classes.
        z_weight: The weight of the z term, a number or a 0-d tensor. The term takes no class weight, and its mean
            divides by the number of rows that are not ignored.
        softcap: If given, each logit is first mapped to `softcap * tanh(logit / softcap)`. -inf stays -inf.
        return_z_loss: Return `(loss, z_term)`. The term is detached, and `loss` includes it.
        chunk_size: How many rows of logits exist at once. By default the chunks are equal, and have up to 512 MiB or
            1024 rows, whichever is more.
        logit_scale: Multiplies the logits, before any softcap.
        token_weight: Of the targets' shape and any sign. It multiplies each row's loss, and leaves the divisor of a
            mean as it is. It gets no gradient.
        return_stats: Also return detached `TokenStats`, as the last result. They cost no further matrix product.
        vocab_group: A process group whose ranks each hold a consecutive slice of the layer's classes, and the same
            `hidden`. All of them get the whole loss, and the whole gradient of `hidden`.
        backend: "triton", "native" or "reference". None chooses by device and dtype.

    Example:
        >>> head = nn.Linear(16, 100)
        >>> hidden, target = torch.randn(4, 8, 16), torch.randint(100, (4, 8))
        >>> ak.linear_cross_entropy(hidden, head.weight, target, linear_bias=head.bias).backward()
        >>> head.weight.grad.shape
        torch.Size([100, 16])
    """
    head = _head.checked(hidden, linear_weight, linear_bias, vocab_group)
    options = _arguments.checked_options(ignore_index, reduction, label_smoothing, z_weight, softcap)
    scale, _ = _arguments.checked_shaping(logit_scale, None, 1.0)
    target, token_weight = _vocabulary.whole(target), _vocabulary.whole(token_weight)
    weight = _vocabulary.own_weights(weight, len(linear_weight), len(head.layer.weight), head.group)
    _arguments.check_labels(target, weight, head.leading, len(head.layer.weight), hidden.device)
    if token_weight is not None:
        _arguments.check_companion("token_weight", token_weight, head.leading, hidden.device, "one for each row")
        checks.constant("token_weight", token_weight)
        if token_weight.is_complex():
            raise TypeError(f"token_weight must be real, got {token_weight.dtype}")
    task = Task("cross_entropy", *options, scale, bool(return_stats), target, weight, token_weight)
    stats, z_term, loss = _linear.run(head, task, chunk_size, backend)
    results: list[Any] = [t.view(target.shape) if t.ndim else t for t in ((loss, z_term) if return_z_loss else (loss,))]
    if return_stats:
        results.append(as_token_stats(stats, _objectives.token_outputs(stats), target))
    return results[0] if len(results) == 1 else tuple(results)


def linear_token_stats(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    logit_scale: float = 1.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    chunk_size: int | None = None,
    vocab_group: Any = None,
    backend: str | None = None,
) -> TokenStats:
    """`token_stats(logit_scale * F.linear(hidden, linear_weight, linear_bias), target, ...)`, in chunks of rows.

    Backward makes the logits again, for four matrix products in all. Under a frozen layer, a loss of `logprob` alone
    takes two. There is no second derivative.

    Args:
        hidden, linear_weight, target, linear_bias, logit_scale: As for `linear_cross_entropy`.
        temperature, softcap, ignore_index: As for `token_stats`.
        chunk_size, vocab_group, backend: As for `linear_cross_entropy`.

    Example:
        >>> ak.linear_token_stats(torch.ones(2, 8), torch.zeros(4, 8), torch.tensor([0, 3])).logprob
        tensor([-1.3863, -1.3863])
    """
    head, target = _head.checked(hidden, linear_weight, linear_bias, vocab_group), _vocabulary.whole(target)
    _arguments.check_labels(target, None, head.leading, len(head.layer.weight), hidden.device)
    scale, softcap = _arguments.checked_shaping(logit_scale, softcap, temperature)
    task = Task(
        "token_stats", _arguments.checked_ignore_index(ignore_index), softcap=softcap, scale=scale, target=target
    )
    stats, _, *outputs = _linear.run(head, task, chunk_size, backend)
    return as_token_stats(stats, outputs, target)


def linear_distillation_loss(
    hidden: Tensor,
    linear_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    chunk_size: int | None = None,
    vocab_group: Any = None,
    backend: str | None = None,
) -> Tensor:
    """`distillation_loss` of two output layers, of which only a chunk of logits each exists at a time.

    Args:
        hidden, linear_weight, linear_bias: The student's, as for `linear_cross_entropy`.
        teacher_hidden, teacher_weight, teacher_bias: The same of the teacher, which may have another number of features
            and another dtype. They get no gradient.
        beta, temperature, mask, reduction: As for `distillation_loss`.
        chunk_size, vocab_group, backend: As for `linear_cross_entropy`.

    Example:
        >>> student, teacher = nn.Linear(8, 100), nn.Linear(16, 100)
        >>> loss = ak.linear_distillation_loss(torch.randn(4, 8), student.weight, torch.randn(4, 16), teacher.weight)
        >>> loss.backward()
        >>> student.weight.grad.shape, teacher.weight.grad
        (torch.Size([100, 8]), None)
    """
    head = _head.checked(hidden, linear_weight, linear_bias, vocab_group)
    teacher = _head.checked_teacher(teacher_hidden, teacher_weight, teacher_bias, vocab_group, head)
    task = Task(
        "distillation",
        reduction=_arguments.check_reduction(reduction),
        share=checks.number("beta", beta, checks.UNIT),
        scale=_arguments.checked_shaping(1.0, None, temperature)[0],
        mask=_arguments.checked_mask(_vocabulary.whole(mask), head.leading, hidden.device),
        teacher_hidden=teacher.hidden,
        teacher_weight=teacher.weight,
        teacher_bias=teacher.bias,
    )
    _, _, loss = _linear.run(head, task, chunk_size, backend)
    return loss.view(head.leading) if loss.ndim else loss
