"""The losses with the output layer fused in, so that the logits exist only a tile at a time."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._backends.loss_protocol import Stat
from .._backends.protocol import Scalar
from .._core import checks
from . import _arguments, _description, _head, _layer, _vocabulary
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
    recompute: bool = False,
) -> Any:
    """`cross_entropy(F.linear(hidden, linear_weight, linear_bias), target, ...)`, from float32 logits.

    The logits are never rounded to 16 bits. It takes three matrix products, as the unfused loss does, and no more
    memory. Only the gradients that are needed are made. There is no second derivative.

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
        chunk_size: At most this many rows of logits, or of their gradient, exist at once. None chooses by memory.
        logit_scale: Multiplies the logits, before any softcap.
        token_weight: Of the targets' shape and any sign. It multiplies each row's loss, and leaves the divisor of a
            mean as it is. It gets no gradient.
        return_stats: Also return detached `TokenStats`, as the last result. They cost no further matrix product.
        vocab_group: A process group whose ranks each hold a consecutive slice of the layer's classes, and the same
            `hidden`. All of them get the whole loss, and the whole gradient of `hidden`.
        backend: "triton", "native" or "reference". None chooses by device and dtype.
        recompute: Keep nothing of the logits for backward, which makes them again. That takes a fourth product, and
            the least memory.

    Example:
        >>> head = nn.Linear(16, 100)
        >>> hidden, target = torch.randn(4, 8, 16), torch.randint(100, (4, 8))
        >>> ak.linear_cross_entropy(hidden, head.weight, target, linear_bias=head.bias).backward()
        >>> head.weight.grad.shape
        torch.Size([100, 16])
    """
    layer, leading, group = _layer.checked(hidden, linear_weight, linear_bias, vocab_group)
    options = _arguments.checked_options(ignore_index, reduction, label_smoothing, z_weight, softcap)
    scale, width = _arguments.checked_shaping(logit_scale, None, 1.0).scale, layer.weight.shape[0]
    target, token_weight = _vocabulary.whole(target), _vocabulary.whole(token_weight)
    weight = _vocabulary.own_weights(weight, linear_weight.shape[0], width, group)
    _arguments.check_target(target, leading, hidden.device)
    _arguments.check_class_weight(weight, width, hidden.device)
    if token_weight is not None:
        _arguments.check_companion("token_weight", token_weight, leading, hidden.device, "one for each row")
        checks.constant("token_weight", token_weight)
        if token_weight.is_complex():
            raise TypeError(f"token_weight must be real, got {token_weight.dtype}")
    like = layer.hidden.new_empty(0, dtype=layer.dtype)
    loss = _description.cross_entropy(
        like, width, target, weight, options, bool(return_z_loss), group, backend, scale, token_weight
    )
    found, stats = _head.run(layer, None, loss._replace(with_entropy=bool(return_stats)), chunk_size, recompute)
    results: list[Any] = [t.view(leading) if t.ndim else t for t in (found.value, found.z_term) if t is not None]
    if return_stats:
        of_tokens = (
            0 - stats[Stat.NLL],
            stats[Stat.ENTROPY].clone(),
            stats[Stat.LOGSUMEXP].clone(),
            stats[Stat.IS_TOP1] > 0,
        )
        results.append(TokenStats(*[t.view(leading) for t in of_tokens]))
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
    recompute: bool = False,
) -> TokenStats:
    """`token_stats(logit_scale * F.linear(hidden, linear_weight, linear_bias), target, ...)`, from float32 logits.

    A loss of `logprob` takes three matrix products, and keeps the gradient of the logits until backward, wherever that
    is no larger than a float32 weight gradient and a chunk. Otherwise backward makes the logits again. Under a frozen
    layer it takes two. There is no second derivative.

    Args:
        hidden, linear_weight, linear_bias, logit_scale: As for `linear_cross_entropy`.
        target, temperature, softcap, ignore_index: As for `token_stats`.
        chunk_size, vocab_group, backend, recompute: As for `linear_cross_entropy`.

    Example:
        >>> ak.linear_token_stats(torch.ones(2, 8), torch.zeros(4, 8), torch.tensor([0, 3])).logprob
        tensor([-1.3863, -1.3863])
    """
    layer, leading, group = _layer.checked(hidden, linear_weight, linear_bias, vocab_group)
    _arguments.check_target(target := _vocabulary.whole(target), leading, hidden.device, may_be_several=True)
    shaping = _arguments.checked_shaping(logit_scale, softcap, temperature)
    ignore_index = _arguments.checked_ignore_index(ignore_index)
    loss = _description.tokens(leading, layer.weight.shape[0], target, ignore_index, shaping, group, backend)
    return as_token_stats(_head.run(layer, None, loss, chunk_size, recompute)[0], leading, target)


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
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    recompute: bool = False,
) -> Tensor:
    """`distillation_loss` of two output layers, from float32 logits.

    Args:
        hidden, linear_weight, linear_bias: The student's, as for `linear_cross_entropy`.
        teacher_hidden, teacher_weight, teacher_bias: The same of the teacher, which may have another number of features
            and another dtype. They get no gradient.
        beta, temperature, mask, reduction: As for `distillation_loss`.
        logit_scale, softcap: The student's logits are scaled and then softcapped, before the temperature.
        teacher_logit_scale, teacher_softcap: The same of the teacher.
        chunk_size, vocab_group, backend, recompute: As for `linear_cross_entropy`.

    Example:
        >>> student, teacher = nn.Linear(8, 100), nn.Linear(16, 100)
        >>> loss = ak.linear_distillation_loss(torch.randn(4, 8), student.weight, torch.randn(4, 16), teacher.weight)
        >>> loss.backward()
        >>> student.weight.grad.shape, teacher.weight.grad
        (torch.Size([100, 8]), None)
    """
    head = _layer.checked(hidden, linear_weight, linear_bias, vocab_group)
    teacher = _layer.checked_teacher(teacher_hidden, teacher_weight, teacher_bias, vocab_group, head)
    loss = _description.distillation(
        checks.number("beta", beta, checks.UNIT),
        _arguments.checked_shaping(logit_scale, softcap, temperature),
        _arguments.checked_shaping(teacher_logit_scale, teacher_softcap, temperature, "teacher_"),
        _arguments.checked_mask(_vocabulary.whole(mask), head.leading, hidden.device),
        _arguments.check_reduction(reduction),
        head.group,
        backend,
    )
    value = _head.run(head.layer, teacher, loss, chunk_size, recompute)[0].value
    return value.view(head.leading) if value.ndim else value
