"""Turns checked arguments into a `Loss`, the one description that all later steps work from.

`like` has the dtype and the device of the logits, and `width` is the number of classes on this rank.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._backends.loss_protocol import Kind, Loss
from .._backends.protocol import Scalar, real_dtype
from .._core import dispatch
from .._core.scalars import place
from . import _targets, _vocabulary
from ._arguments import Options, Shaping
from ._layout import readable


def _vector(name: str, t: Tensor | None, dtype: torch.dtype) -> Any:
    """A tensor with one value for each row or class. Autograd does not follow it."""
    if t is None:
        return None
    t = readable(name, t) if not t.requires_grad else readable(name, t).detach()
    t = t if t.ndim == 1 else t.reshape(-1)
    return t if t.dtype is dtype else t.to(dtype)


def _z_weight(value: Scalar | None, like: Tensor) -> Scalar | None:
    if value is None:
        return None
    if torch.compiler.is_compiling():  # As a tensor, a new value compiles nothing. A CUDA graph wants it on the GPU.
        return torch.ones((), dtype=real_dtype(like.dtype), device=like.device) * value
    if type(value) in dispatch.PLAIN_TYPES:
        return place(readable("z_weight", value).resolve_neg(), like.device)  # type: ignore[arg-type]
    return value


def z_loss(like: Tensor, weight: Scalar, mask: Tensor | None, reduction: str, group: Any, backend: str | None) -> Loss:
    keep = _vector("mask", mask, torch.bool)
    return Loss(Kind.Z_LOSS, reduction, z_weight=_z_weight(weight, like), keep=keep, group=group, backend=backend)


def cross_entropy(
    like: Tensor, width: int, target: Tensor, weight: Tensor | None, options: Options, with_z_term: bool, group: Any,
    backend: str | None, scale: float = 1.0, token_weight: Tensor | None = None,
) -> Loss:  # fmt: skip
    z_weight, dtype, smoothing = _z_weight(options.z_weight, like), real_dtype(like.dtype), options.label_smoothing
    target, weight = _vector("target", target, torch.int64), _vector("weight", weight, dtype)
    keep, target_weight, classes = None, None, width if smoothing else 1
    if group is not None:
        keep = target != options.ignore_index
        target, all_classes = _vocabulary.locate(target, options.ignore_index, width, group)
    if weight is not None:
        target_weight = weight[target.clamp(0, width - 1)] if width else weight.new_zeros(target.shape)
        if group is not None:
            target_weight = _vocabulary.total(torch.where((target >= 0) & (target < width), target_weight, 0), group)
    if group is not None and smoothing:  # Only the device knows how many classes there are, so the weights say it.
        weight, classes = (like.new_ones(width, dtype=dtype) if weight is None else weight) / all_classes, 1
    weight = weight if smoothing else None
    return Loss(
        Kind.CROSS_ENTROPY, options.reduction, options.ignore_index, hit=1 - smoothing, spread=smoothing,
        classes=classes, scale=scale, softcap=options.softcap, z_weight=z_weight, with_z_term=with_z_term,
        with_nll_sum=smoothing != 0, keep=keep, target=target, target_weight=target_weight,
        row_weight=_vector("token_weight", token_weight, dtype), class_weight=weight,
        mass=None if weight is None else _vocabulary.total(weight.sum(), group), group=group, backend=backend,
    )  # fmt: skip


def soft_targets(
    like: Tensor, classes: int, weight: Tensor | None, options: Options, with_z_term: bool, group: Any,
    backend: str | None,
) -> Loss:  # fmt: skip
    """As in PyTorch, a mean divides by the number of rows, whatever the class weights."""
    smoothing = options.label_smoothing
    return Loss(
        Kind.SOFT_TARGET, options.reduction, hit=1 - smoothing, spread=smoothing, classes=classes if smoothing else 1,
        softcap=options.softcap, z_weight=_z_weight(options.z_weight, like), with_z_term=with_z_term,
        class_weight=_vector("weight", weight, real_dtype(like.dtype)), group=group, backend=backend,
    )  # fmt: skip


def tokens(
    leading: torch.Size, width: int, target: Tensor, ignore_index: int, shaping: Shaping, group: Any,
    backend: str | None,
) -> Loss:  # fmt: skip
    """`target` has the shape of the rows, which is `leading`, or one more dimension."""
    scale, softcap = shaping.folded()
    loss = Loss(Kind.TOKENS, scale=scale, softcap=softcap, with_entropy=True, group=group, backend=backend)
    has_several, target_shape = target.ndim > len(leading), target.shape
    target = _vector("target", target, torch.int64)
    if group is None and not has_several:
        return loss._replace(ignore_index=ignore_index, target=target)
    counts = target != ignore_index
    if group is not None:
        target, _ = _vocabulary.locate(target, ignore_index, width, group)
    if not has_several:
        return loss._replace(keep=counts, target=target)
    targets = torch.where(counts, target, _targets.IGNORED).view(leading.numel(), target_shape[-1])
    if not target_shape[-1]:  # One that is ignored does what none would, and spares every reduction the empty case.
        targets = torch.nn.functional.pad(targets, (0, 1), value=_targets.IGNORED)
    return loss._replace(keep=_targets.counted(targets).any(1), target_sets=targets)


def distillation(
    beta: float, student: Shaping, teacher: Shaping, mask: Tensor | None, reduction: str, group: Any,
    backend: str | None,
) -> Loss:  # fmt: skip
    return Loss(
        Kind.FORWARD_KL if beta == 0 else Kind.REVERSE_KL if beta == 1 else Kind.MIXTURE, reduction,
        hit=1 - beta, spread=beta, scale=student.scale, softcap=student.softcap, teacher_scale=teacher.scale,
        teacher_softcap=teacher.softcap, temperature=student.temperature, keep=_vector("mask", mask, torch.bool),
        group=group, backend=backend,
    )  # fmt: skip
