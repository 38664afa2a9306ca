"""The row primitives for logits of any shape and strides.

The functions here take a `Rows` whose tensors may have any layout. They check it, choose the back end, and copy only
what that back end cannot read as it is. Under torch.compile they enter the graph as operators.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._backends import extension
from .._backends.protocol import Rows, Stat, Terms, real_dtype
from .._backends.reference import rows as reference
from .._core import dispatch, library, memory


def _with_two_row_strides(t: Tensor) -> Tensor | None:
    """`t` as [outer, inner, classes], or None if that needs a copy. This covers slices and transposes of a batch."""
    width = t.shape[-1]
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


def contiguous(t: Any) -> Any:
    """A tensor whose memory holds its values in order. None stays None."""
    return t if t is None or (t.is_contiguous() and not t.is_neg()) else t.resolve_neg().contiguous()


def as_matrix(t: Tensor) -> Tensor:
    """`t` in a layout that `Rows` allows: a view if there is one, and otherwise a copy."""
    view = None if t.is_contiguous() or t.is_neg() else _with_two_row_strides(t)
    return contiguous(t) if view is None else view


def readable(name: str, t: Tensor) -> Tensor:
    """`t`, after a check of its storage. PyTorch's elementwise ops would read a freed one and crash."""
    if not torch.compiler.is_compiling():
        memory.check_storage(name, t)
    return t


def is_opaque(t: Tensor | None) -> bool:
    """Whether only PyTorch's own ops can read a tensor.

    Autograd may hand such an upstream gradient to any back end: a subclass, a batch under `vectorize=True`, or a lazy
    tensor of zeros. The last has a storage of the full size, but no address.
    """
    if t is None:
        return False
    if not memory.is_addressable(t):
        return True
    try:
        return t.data_ptr() == 0 and t.untyped_storage().nbytes() > 0
    except (RuntimeError, NotImplementedError):
        return True


def named_tensors(rows: Rows) -> list[tuple[str, Tensor]]:
    """The tensors that are present, under the names that the user knows."""
    named = ("logits", rows.logits), ("mask", rows.keep), ("target", rows.target), ("weight", rows.class_weight)
    return [(name, t) for name, t in named if t is not None]


def prepare(rows: Rows, backend: str | None, check_range: bool) -> tuple[str, Rows]:
    """The name of the back end that takes these rows, and the rows in the form that the protocol asks for."""
    logits, requested = rows.logits, dispatch.requested(backend)
    name = dispatch.choose(requested, logits, "logits")
    if name != "reference" and extension.module is not None:
        ignore_index = rows.ignore_index if check_range else None
        if extension.module.rows_signature(logits, rows.keep, rows.target, ignore_index, rows.class_weight):
            return name, rows  # the extension has made all the checks below, several times faster
    for argument, t in named_tensors(rows):
        memory.check_storage(argument, t)
        if type(t) not in dispatch.PLAIN_TYPES:
            name = dispatch.choose(requested, t, argument)
    if check_range and rows.target is not None and is_on_host(rows.target) and logits.numel():
        check_targets(rows.target, reference.kept_rows(rows), logits.shape[-1])
    return name, rows._replace(
        logits=as_matrix(logits),
        keep=contiguous(rows.keep),
        target=contiguous(rows.target),
        class_weight=contiguous(rows.class_weight),
    )


def is_on_host(t: Tensor) -> bool:
    """Whether the values of a tensor can be read without a host sync."""
    return type(t) is Tensor and t.is_cpu


def check_targets(target: Tensor, keep: Tensor | None, classes: int | Tensor) -> None:
    """Raise for a target out of range, unless that needs a host sync. On a GPU, its loss becomes NaN instead."""
    if is_on_host(target) and target.numel():
        low, high = map(int, torch.aminmax(target if keep is None else target.flatten() * keep))
        if low < 0 or high >= classes:
            raise ValueError(f"target holds {low if low < 0 else high}, which is no class in [0, {int(classes)})")


def row_stats(rows: Rows, count: int, with_nll_sum: bool, backend: str | None) -> Tensor:
    """The first `count` of `Stat`, as [count, R]."""
    if torch.compiler.is_compiling():
        return library.ops.row_stats(*_operator_arguments(rows), count, with_nll_sum, backend)
    return _run_row_stats(rows, count, with_nll_sum, backend)


def _run_row_stats(rows: Rows, count: int, with_nll_sum: bool, backend: str | None) -> Tensor:
    name, rows = prepare(rows, backend, check_range=True)
    logits = rows.logits
    if logits.numel():
        return dispatch.implementation(name).row_stats(rows, count, with_nll_sum)
    # There are no rows, or this is a shard without classes, whose sum of exponentials is 0.
    stats = logits.new_zeros((count, math.prod(logits.shape[:-1])), dtype=real_dtype(logits.dtype))
    stats[Stat.MAX] = torch.finfo(stats.dtype).min
    stats[Stat.LOG_SUM : Stat.NLL] = -torch.inf
    return stats if rows.keep is None else torch.where(rows.keep, stats, 0)


def gradient_memory(logits: Tensor, prepared: Tensor, overwrite: bool) -> tuple[Tensor, Tensor]:
    """The tensor that will be the gradient of `logits`, and the same memory in the shape of the `prepared` logits.

    It is new and contiguous or, if `overwrite` is set and their layout allows it, the logits themselves.
    """
    if overwrite and prepared.data_ptr() == logits.data_ptr() and not memory.may_overlap_itself(logits):
        torch.autograd.graph.increment_version(logits)
        return logits.detach(), prepared.detach()
    grad = torch.empty_like(logits) if logits.is_contiguous() else logits.new_empty(logits.shape)
    extension.prefer_huge_pages(grad)
    return grad, grad if prepared is logits else grad.view(prepared.shape)


def row_grad(rows: Rows, stats: Tensor, terms: Terms, backend: str | None, overwrite: bool = False) -> Tensor:
    """The gradient of the logits, in memory that `gradient_memory` chooses."""
    if torch.compiler.is_compiling():
        return library.ops.row_grad(*_operator_arguments(rows), stats, *terms, backend)
    return _run_row_grad(rows, stats, terms, backend, overwrite)


def _run_row_grad(rows: Rows, stats: Tensor, terms: Terms, backend: str | None, overwrite: bool) -> Tensor:
    if not rows.logits.numel():
        return rows.logits.new_empty(rows.logits.shape)
    if any(map(is_opaque, terms)):
        return reference.gradient(rows, stats, terms).to(rows.logits.dtype)
    name, prepared = prepare(rows, backend, check_range=False)
    grad, out = gradient_memory(rows.logits, prepared.logits, overwrite)
    stats = contiguous(stats.to(terms.softmax.dtype))  # saved-tensor hooks may have returned them in another form
    dispatch.implementation(name).row_grad(prepared, stats, Terms(*map(contiguous, terms)), out)
    return grad


# An operator's schema has no named tuples, so `Rows` and `Terms` pass through it field by field.
_ROWS = "Tensor logits, Tensor? keep, Tensor? target, Tensor? class_weight, float? softcap, float scale"
_TERMS = "Tensor softmax, Tensor? onehot, Tensor? uniform, Tensor? entropy"


def _operator_arguments(rows: Rows) -> tuple[Any, ...]:
    return rows.logits, rows.keep, rows.target, rows.class_weight, rows.softcap, rows.scale


def _row_stats_operator(*arguments: Any) -> Tensor:
    *rows, scale, count, with_nll_sum, backend = arguments
    return _run_row_stats(Rows(*rows)._replace(scale=scale), count, with_nll_sum, backend)


def _fake_row_stats(logits: Tensor, *arguments: Any) -> Tensor:
    *_, count, _, _ = arguments
    return logits.new_empty((count, math.prod(logits.shape[:-1])), dtype=real_dtype(logits.dtype))


def _row_grad_operator(*arguments: Any) -> Tensor:
    *rows, scale, stats, softmax, onehot, uniform, entropy, backend = arguments
    return _run_row_grad(
        Rows(*rows)._replace(scale=scale), stats, Terms(softmax, onehot, uniform, entropy), backend, overwrite=False
    )


library.define(
    f"row_stats({_ROWS}, int count, bool with_nll_sum, str? backend) -> Tensor", _row_stats_operator, _fake_row_stats
)
library.define(
    f"row_grad({_ROWS}, Tensor stats, {_TERMS}, str? backend) -> Tensor",
    _row_grad_operator,
    lambda logits, *_: logits.new_empty(logits.shape),
)
