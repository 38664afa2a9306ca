"""`row_grad`: one read and one write of each logit.

It is safe in place, since an element's gradient needs no other logit: the one-hot term is a comparison of column
numbers, not a second visit to the target.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..protocol import Rows
from .elements import INF, VECTOR_BYTES, address, load, only_if, store, vector_size
from .rows import (
    LOG2_E,
    WIDE_ACCESSES,
    capped,
    class_weights,
    is_kept,
    is_narrow,
    narrow_plan,
    narrow_pointers,
    narrow_tile,
    peel,
    row_offset,
    strides,
    wide_plan,
    wide_segment,
)
from .runtime import THREADS, kernel, launch, null


@triton.jit
def _row_terms(
    row: tl.tensor, kept: tl.tensor, rows: tl.tensor, width: tl.tensor, stats: tl.tensor, target: tl.tensor,
    a: tl.tensor, a_stride: tl.tensor, b: tl.tensor, b_stride: tl.tensor, c: tl.tensor, c_stride: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Each row's (max, log2 of the sum, a, b), then c if there is one; and its target, or -1.

    A row that is not kept gets zeros, which make its gradient 0.
    """
    top = tl.load(stats + row, kept, 0.0)
    log2_sum = tl.load(stats + rows + row, kept, 0.0) * LOG2_E
    a_row = tl.load(a + row * a_stride, kept, 0.0)
    b_row, hit = tl.zeros_like(a_row), tl.full(row.shape, -1, tl.int64)
    if address(target) != 0:
        hit = tl.load(target + row, kept, 0)
        a_row = tl.where((hit >= 0) & (hit < width), a_row, float("nan"))
        b_row = tl.load(b + row * b_stride, kept, 0.0)
    terms: tl.tuple = (top, log2_sum, a_row, b_row)
    if c is not None:
        terms += (tl.load(c + row * c_stride, kept, 0.0),)
    return terms, hit


@triton.jit
def _gradient(
    logits: tl.tensor, first: tl.tensor, i: tl.tensor, mask: tl.tensor, hit: tl.tensor, may_hit: tl.tensor,
    terms: tl.tuple, weight: tl.tensor, softcap: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Of the columns `first + i`. The scalar `may_hit` spares most tiles of a wide row the search for the target."""
    x, slope = capped(load(logits, mask, -INF), softcap)
    top, log2_sum, a, b = terms[:4]
    grad = a * tl.exp2(tl.fma(x - top, LOG2_E, -log2_sum))
    if may_hit:
        grad = tl.where(i == hit - first, grad + b, grad)
    if len(terms) > 4:
        c = terms[4]
        grad += c if weight is None else c * class_weights(weight + first, i, mask)
    return grad * slope


@kernel
def narrow_grad_kernel(
    logits: tl.tensor, outer_stride: tl.int64, inner_stride: tl.int64,
    out: tl.tensor, out_outer_stride: tl.int64, out_inner_stride: tl.int64,
    inner: tl.int64, rows: tl.int64, width: tl.int64,
    keep: tl.tensor, target: tl.tensor, weight: tl.tensor, softcap: tl.tensor, stats: tl.tensor,
    a: tl.tensor, a_stride: tl.int32, b: tl.tensor, b_stride: tl.int32, c: tl.tensor, c_stride: tl.int32,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = narrow_tile(width, ROWS, COLUMNS, VECTOR)
    logits = narrow_pointers(logits, row_offset(row, inner, outer_stride, inner_stride), column, VECTOR)
    out = narrow_pointers(out, row_offset(row, inner, out_outer_stride, out_inner_stride), column, VECTOR)
    row = row[None, :, None]
    kept = is_kept(keep, row, row < rows)
    terms, hit = _row_terms(row, kept, rows, width, stats, target, a, a_stride, b, b_stride, c, c_stride)
    grad = _gradient(logits, 0, column, kept & inside, hit.to(tl.int32), address(target) != 0, terms, weight, softcap)
    store(out, grad, (row < rows) & inside)


@triton.jit
def _write_body(
    logits: tl.tensor, out: tl.tensor, head: tl.tensor, body: tl.tensor, kept: tl.tensor, hit: tl.tensor,
    terms: tl.tuple, weight: tl.tensor, softcap: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """`logits` and `out` point at the body; `hit` and `weight` count from the start of the segment."""
    i = tl.arange(0, TILE)
    for start in range(0, body, TILE):
        first, mask = head + start, i < body - start
        may_hit = (hit >= first) & (hit < first + TILE)
        grad = _gradient(logits + start + i, first, i, only_if(kept, mask), hit, may_hit, terms, weight, softcap)
        store(out + start + i, grad, mask)


@kernel
def wide_grad_kernel(
    logits: tl.tensor, outer_stride: tl.int64, inner_stride: tl.int64,
    out: tl.tensor, out_outer_stride: tl.int64, out_inner_stride: tl.int64,
    inner: tl.int64, rows: tl.int64, width: tl.int64,
    keep: tl.tensor, target: tl.tensor, weight: tl.tensor, softcap: tl.tensor, stats: tl.tensor,
    a: tl.tensor, a_stride: tl.int32, b: tl.tensor, b_stride: tl.int32, c: tl.tensor, c_stride: tl.int32,
    segment: tl.int64,
) -> None:  # fmt: skip
    TILE: tl.constexpr = WIDE_ACCESSES * THREADS * vector_size(out.dtype)
    row, first, length = wide_segment(width, segment)
    logits += row_offset(row, inner, outer_stride, inner_stride) + first
    out += row_offset(row, inner, out_outer_stride, out_inner_stride) + first
    if weight is not None:
        weight += first
    kept = is_kept(keep, row, row < rows)
    terms, hit = _row_terms(row, kept, rows, width, stats, target, a, a_stride, b, b_stride, c, c_stride)
    hit = tl.where((hit >= first) & (hit < first + length), hit - first, -1).to(tl.int32)

    head, body, edge = peel(out, length)
    if body < length:
        grad = _gradient(logits + edge, 0, edge, only_if(kept, edge < length), hit, True, terms, weight, softcap)
        store(out + edge, grad, edge < length)
    out = tl.multiple_of(out + head, VECTOR_BYTES)
    if address(logits + head) % VECTOR_BYTES == 0:
        aligned = tl.multiple_of(logits + head, VECTOR_BYTES)
        _write_body(aligned, out, head, body, kept, hit, terms, weight, softcap, TILE)
    else:  # as for `logits[:, :-1]` at an odd width: only the stores can be wide
        _write_body(logits + head, out, head, body, kept, hit, terms, weight, softcap, TILE // 2)


def _per_row(factor: Tensor | None) -> tuple[Tensor | None, int]:
    """A 0-d factor is a vector of stride 0."""
    return factor, 0 if factor is None else factor.dim()


def row_grad(rows: Rows, stats: Tensor, a: Tensor, b: Tensor | None, c: Tensor | None, out: Tensor) -> None:
    logits, device = rows.logits, rows.logits.device
    outer, inner, width = logits.shape
    keep = null(torch.bool, device) if rows.keep is None else rows.keep
    target, b = (null(torch.int64, device), null(torch.float32, device)) if b is None else (rows.target, b)
    weight = None if c is None else rows.class_weight
    softcap = None if rows.softcap is None else float(rows.softcap)
    common = (logits, *strides(logits), out, *strides(out), inner, outer * inner, width)
    operands = (keep, target, weight, softcap, stats.contiguous(), *_per_row(a), *_per_row(b), *_per_row(c))
    if is_narrow(logits):
        programs, constants = narrow_plan(logits, out)
        launch(narrow_grad_kernel, device, programs, *common, *operands, **constants)
    else:
        grid, segment = wide_plan(logits)
        launch(wide_grad_kernel, device, grid, *common, *operands, segment)
