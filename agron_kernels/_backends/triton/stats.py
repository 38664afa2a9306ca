"""`row_stats`: an online softmax that reads each logit once.

Any set of logits is summed up by four numbers, and the summaries of disjoint sets can be merged:

    top     the max, clamped to the finite range
    total   sum(exp(x - top))
    gap     sum(w * (top - x)), for class weights w; only NLL_SUM needs this and the next
    mass    sum(w)

Threads keep summaries of their own, so the loop over a wide row holds no shuffle and no barrier.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..protocol import Rows, Stat
from .elements import FLOAT32_MAX, INF, VECTOR_BYTES, address, by_middle, by_thread, load, vector_size
from .rows import (
    LOG2_E,
    MIN_PROGRAMS,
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

_FIELDS = tl.constexpr(4)


@triton.jit
def _empty(N: tl.constexpr) -> tl.tuple:
    zero = tl.zeros((N,), tl.float32)
    return tl.full((N,), -FLOAT32_MAX, tl.float32), zero, zero, zero


@triton.jit
def _raised(summary: tl.tuple, new_top: tl.tensor) -> tl.tuple:
    """The total, gap and mass of the same logits, measured from a higher top."""
    top, total, gap, mass = summary
    rise = new_top - top  # may overflow, and 0 * inf is NaN
    return total * tl.exp2(rise * -LOG2_E), tl.where(mass == 0, gap, tl.fma(mass, rise, gap)), mass


@triton.jit
def _absorb(summary: tl.tuple, x: tl.tensor, w: tl.tensor, mask: tl.tensor, NLL_SUM: tl.constexpr) -> tl.tuple:
    """Add each row of `x`, which is -inf outside `mask`, to its summary. The max skips a NaN; the total does not."""
    top = tl.minimum(tl.maximum(summary[0], tl.max(x, 1)), FLOAT32_MAX)
    total, gap, mass = _raised(summary, top)
    below = top[:, None] - x  # before any scaling, while the difference of two large logits is still exact
    total += tl.sum(tl.exp2(below * -LOG2_E), 1)
    if NLL_SUM:
        gap += tl.sum(tl.where(mask, w * below, 0.0), 1)
        mass += tl.sum(w, 1)
    return top, total, gap, mass


@triton.jit
def _merge(summaries: tl.tuple) -> tl.tuple:
    top = tl.max(summaries[0], 0)
    total, gap, mass = _raised(summaries, top)
    return top, tl.sum(total, 0), tl.sum(gap, 0), tl.sum(mass, 0)


@triton.jit
def _finish(
    summary: tl.tuple, stats: tl.tensor, rows: tl.tensor, row: tl.tensor, kept: tl.tensor,
    logits: tl.tensor, width: tl.tensor, target: tl.tensor, softcap: tl.tensor, NLL_SUM: tl.constexpr,
) -> None:  # fmt: skip
    """Store the statistics of whole rows, in the order of `Stat`. `logits` points at each row's start."""
    top, total, gap, mass = summary
    log_sum = tl.log(total)
    exists = row < rows
    stats += row
    tl.store(stats, tl.where(kept, top, 0.0), exists)
    tl.store(stats + rows, tl.where(kept, log_sum, 0.0), exists)
    tl.store(stats + 2 * rows, tl.where(kept, top + log_sum, 0.0), exists)
    if address(target) != 0:
        column = tl.load(target + row, kept, -1)
        inside = (column >= 0) & (column < width)
        x, _ = capped(load(logits + column, inside), softcap)
        nll = tl.where(inside, (top - x) + log_sum, float("nan"))
        tl.store(stats + 3 * rows, tl.where(kept, nll, 0.0), exists)
    if NLL_SUM:
        tl.store(stats + 4 * rows, tl.where(kept, tl.fma(mass, log_sum, gap), 0.0), exists)


@kernel
def narrow_stats_kernel(
    logits: tl.tensor, inner: tl.int64, outer_stride: tl.int64, inner_stride: tl.int64, rows: tl.int64, width: tl.int64,
    keep: tl.tensor, target: tl.tensor, softcap: tl.tensor, stats: tl.tensor, weight: tl.tensor,
    NLL_SUM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = narrow_tile(width, ROWS, COLUMNS, VECTOR)
    offset = row_offset(row, inner, outer_stride, inner_stride)
    kept = is_kept(keep, row, row < rows)
    mask = kept[None, :, None] & inside
    x, _ = capped(load(narrow_pointers(logits, offset, column, VECTOR), mask, -INF), softcap)
    w = class_weights(weight, column, mask)
    summary = _absorb(_empty(ROWS), by_middle(x), by_middle(w), by_middle(mask), NLL_SUM)
    _finish(summary, stats, rows, row, kept, logits + offset, width, target, softcap, NLL_SUM)


@triton.jit
def _absorb_tile(
    summary: tl.tuple, logits: tl.tensor, column: tl.tensor, mask: tl.tensor, weight: tl.tensor, softcap: tl.tensor,
    NLL_SUM: tl.constexpr, VECTOR: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    x, _ = capped(load(logits, mask, -INF), softcap)
    w = class_weights(weight, column, mask)
    return _absorb(summary, by_thread(x, VECTOR), by_thread(w, VECTOR), by_thread(mask, VECTOR), NLL_SUM)


@kernel
def wide_stats_kernel(
    logits: tl.tensor, inner: tl.int64, outer_stride: tl.int64, inner_stride: tl.int64, rows: tl.int64, width: tl.int64,
    keep: tl.tensor, target: tl.tensor, softcap: tl.tensor, stats: tl.tensor, weight: tl.tensor,
    segment: tl.int64, summaries: tl.tensor, NLL_SUM: tl.constexpr,
) -> None:  # fmt: skip
    VECTOR: tl.constexpr = vector_size(logits.dtype)
    TILE: tl.constexpr = WIDE_ACCESSES * THREADS * VECTOR
    row, first, length = wide_segment(width, segment)
    logits += row_offset(row, inner, outer_stride, inner_stride)
    kept = is_kept(keep, row, row < rows)
    length = tl.where(kept, length, 0)
    head, body, edge = peel(logits + first, length)

    summary = _empty(THREADS)
    aligned = tl.multiple_of(logits + (first + head), VECTOR_BYTES)
    for start in range(0, body, TILE):
        i = start + tl.arange(0, TILE)
        summary = _absorb_tile(summary, aligned + i, first + head + i, i < body, weight, softcap, NLL_SUM, VECTOR)
    if body < length:
        summary = _absorb_tile(summary, logits + first + edge, first + edge, edge < length, weight, softcap, NLL_SUM, 1)
    summary = _merge(summary)

    if tl.num_programs(1) == 1:
        _finish(summary, stats, rows, row, kept, logits, width, target, softcap, NLL_SUM)
    else:
        summaries += (row * tl.num_programs(1) + tl.program_id(1)) * _FIELDS
        for field in tl.static_range(_FIELDS):
            tl.store(summaries + field, summary[field])


@kernel
def merge_stats_kernel(
    logits: tl.tensor, inner: tl.int64, outer_stride: tl.int64, inner_stride: tl.int64, rows: tl.int64, width: tl.int64,
    keep: tl.tensor, target: tl.tensor, softcap: tl.tensor, stats: tl.tensor,
    segments: tl.int32, summaries: tl.tensor, NLL_SUM: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the segments of a row. A launch of its own keeps the order fixed, which atomics would not."""
    row = tl.program_id(0).to(tl.int64)
    i = tl.arange(0, MIN_PROGRAMS)  # no row has more segments
    summaries += (row * segments + i) * _FIELDS
    empty = _empty(MIN_PROGRAMS)
    summary = _merge([tl.load(summaries + field, i < segments, empty[field]) for field in (0, 1, 2, 3)])
    logits += row_offset(row, inner, outer_stride, inner_stride)
    _finish(summary, stats, rows, row, is_kept(keep, row, row < rows), logits, width, target, softcap, NLL_SUM)


def row_stats(rows: Rows, count: int) -> Tensor:
    logits, device = rows.logits, rows.logits.device
    outer, inner, width = logits.shape
    stats = torch.empty(count, outer * inner, dtype=torch.float32, device=device)
    nll_sum = count > Stat.NLL_SUM
    keep = null(torch.bool, device) if rows.keep is None else rows.keep
    target = null(torch.int64, device) if rows.target is None or count <= Stat.NLL else rows.target
    softcap = None if rows.softcap is None else float(rows.softcap)
    weight = rows.class_weight if nll_sum else None
    common = (logits, inner, *strides(logits), outer * inner, width, keep, target, softcap, stats)

    if is_narrow(logits):
        programs, constants = narrow_plan(logits)
        launch(narrow_stats_kernel, device, programs, *common, weight, NLL_SUM=nll_sum, **constants)
        return stats
    grid, segment = wide_plan(logits)
    is_cut = grid[1] > 1
    summaries = stats.new_empty(*grid, _FIELDS.value) if is_cut else null(torch.float32, device)
    launch(wide_stats_kernel, device, grid, *common, weight, segment, summaries, NLL_SUM=nll_sum)
    if is_cut:
        launch(merge_stats_kernel, device, grid[:1], *common, grid[1], summaries, NLL_SUM=nll_sum)
    return stats
