"""The row primitives for logits of any shape and strides."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._backends.extension import prefer_huge_pages
from .._backends.protocol import Rows, Stat, real_dtype
from .._core import dispatch, memory


def _viewed(t: Tensor) -> Tensor | None:
    """`t` as [outer, inner, classes] without a copy. Two row strides cover slices and transposes of a batch."""
    width = t.shape[-1]
    if t.is_neg():
        return None
    if t.is_contiguous():
        return t.view(1, -1, width)
    axes: list[tuple[int, int]] = []
    for size, stride in zip(t.shape[:-1], t.stride(), strict=False):
        if axes and axes[-1][1] == size * stride:
            axes[-1] = (axes[-1][0] * size, stride)
        elif size > 1:
            axes.append((size, stride))
    if len(axes) > 2 or (width > 1 and t.stride(-1) != 1):
        return None
    (outer, outer_stride), (inner, inner_stride) = [(1, 0), (1, 0), *axes][-2:]
    return t.as_strided((outer, inner, width), (outer_stride, inner_stride, 1))


def _flat(t: Any) -> Any:
    return t if t is None or (t.is_contiguous() and not t.is_neg()) else t.resolve_neg().contiguous()


def _prepare(
    logits: Tensor,
    keep: Tensor | None,
    target: Tensor | None,
    class_weight: Tensor | None,
    softcap: float | None,
    backend: str | None,
) -> tuple[str, Rows]:
    name = dispatch.choose(dispatch.requested(backend), logits, "logits")
    memory.check_storage("logits", logits)
    for argument, t in (("mask", keep), ("target", target), ("weight", class_weight)):
        if t is not None and not (name == "native" and t.is_contiguous()):  # the extension checks what it is handed
            memory.check_storage(argument, t)
    view = _viewed(logits) if logits.numel() else logits
    if view is None:
        view = logits.resolve_neg().contiguous().view(1, -1, logits.shape[-1])
    return name, Rows(view, _flat(keep), _flat(target), _flat(class_weight), softcap)


def check_targets(target: Tensor, keep: Tensor | None, classes: int | Tensor) -> None:
    """Raise for a target out of range where looking is free. On a GPU, its loss becomes NaN."""
    if type(target) is Tensor and target.is_cpu and target.numel():
        low, high = map(int, torch.aminmax(target if keep is None else target * keep))
        if low < 0 or high >= classes:
            raise ValueError(f"target holds {low if low < 0 else high}, which is no class in [0, {int(classes)})")


def row_stats(
    logits: Tensor,
    keep: Tensor | None,
    target: Tensor | None,
    class_weight: Tensor | None,
    softcap: float | None,
    count: int,
    backend: str | None,
) -> Tensor:
    name, rows = _prepare(logits, keep, target, class_weight, softcap, backend)
    if logits.numel():
        stats = dispatch.implementation(name).row_stats(rows, count)
        if target is not None and type(stats) is Tensor and stats.is_cpu and math.isnan(stats[Stat.NLL].sum()):
            check_targets(target, keep, logits.shape[-1])
        return stats
    stats = logits.new_zeros((count, logits.shape[:-1].numel()), dtype=real_dtype(logits.dtype))
    stats[Stat.MAX] = torch.finfo(stats.dtype).min  # no row, or the sum over a shard without classes
    stats[Stat.LOG_SUM : Stat.NLL] = -torch.inf
    return stats if keep is None else torch.where(keep, stats, 0)


def row_grad(
    logits: Tensor,
    keep: Tensor | None,
    target: Tensor | None,
    class_weight: Tensor | None,
    softcap: float | None,
    stats: Tensor,
    a: Tensor,
    b: Tensor | None,
    c: Tensor | None,
    backend: str | None,
    overwrite: bool = False,
) -> Tensor:
    """The gradient of the logits: a new contiguous tensor or, if `overwrite` and their layout allow, themselves."""
    name, rows = _prepare(logits, keep, target, class_weight, softcap, backend)
    if not logits.numel():
        return logits.new_empty(logits.shape)
    if overwrite and rows.logits.data_ptr() == logits.data_ptr() and not memory.may_overlap_itself(logits):
        torch.autograd.graph.increment_version(logits)
        grad, out = logits.detach(), rows.logits.detach()
    else:
        grad = prefer_huge_pages(logits.new_empty(logits.shape))
        out = grad.view(rows.logits.shape)
    dispatch.implementation(name).row_grad(rows, stats, _flat(a), _flat(b), _flat(c), out)
    return grad
