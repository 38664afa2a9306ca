"""`row_stats` and `reduced_loss`: an online softmax that reads each logit once.

Each thread keeps a summary of its own (see summary.py), so the loop over a wide row has no shuffle and no barrier.
"""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..protocol import FACTOR_COUNT, ReducedLoss, Rows
from .elements import INF, VECTOR_BYTES, address, by_middle, by_thread, load, only_if, vector_size
from .finish import clear_counter, plan_finish, store_segment
from .rows import (
    capped,
    class_weights,
    is_kept,
    narrow_pointers,
    narrow_tile,
    peel,
    planned,
    row_offset,
    tiling_for,
    wide_segment,
)
from .runtime import Kernel, Launch, null
from .summary import absorb, empty, merge_all, store_stats


@triton.jit
def _target_logit(
    logits: tl.tensor, width: tl.tensor, target: tl.tensor, row: tl.tensor, kept: tl.tensor, softcap: tl.tensor
) -> tl.tensor:
    """The target's logit, or NaN if there is no such class. `logits` points at the start of each row."""
    picked = tl.full(row.shape, float("nan"), tl.float32)
    if address(target) != 0:
        column = tl.load(target + row, kept, -1)
        inside = (column >= 0) & (column < width)
        x, _ = capped(load(logits + column, inside), softcap)
        picked = tl.where(inside, x, picked)
    return picked


@Kernel
def narrow_stats_kernel(
    logits: tl.tensor, keep: tl.tensor, target: tl.tensor, weight: tl.tensor, stats: tl.tensor, scratch: tl.tensor,
    inner: tl.int64, outer_stride: tl.int64, inner_stride: tl.int64, rows: tl.int64, width: tl.int64,
    ignore_index: tl.int64, softcap: tl.tensor, count: tl.int32, NLL_SUM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = narrow_tile(width, ROWS, COLUMNS, VECTOR, THREADS)
    offset = row_offset(row, inner, outer_stride, inner_stride)
    kept = is_kept(keep, target, ignore_index, row, rows)
    mask = kept[None, :, None] & inside
    x, _ = capped(load(narrow_pointers(logits, offset, column, VECTOR), mask, -INF), softcap)
    w = class_weights(weight, column, mask)
    summary = absorb(empty(ROWS), by_middle(x), by_middle(w), by_middle(mask), NLL_SUM)
    picked = _target_logit(logits + offset, width, target, row, kept, softcap)
    store_stats(summary, picked, stats, count, rows, row, kept, NLL_SUM)
    clear_counter(scratch)


@triton.jit
def _absorb_tile(
    summary: tl.tuple, logits: tl.tensor, column: tl.tensor, mask: tl.tensor, weight: tl.tensor, softcap: tl.tensor,
    NLL_SUM: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    x, _ = capped(load(logits, mask, -INF), softcap)
    w = by_thread(class_weights(weight, column, mask), VECTOR, THREADS)
    return absorb(summary, by_thread(x, VECTOR, THREADS), w, by_thread(mask, VECTOR, THREADS), NLL_SUM)


@Kernel
def wide_stats_kernel(
    logits: tl.tensor, keep: tl.tensor, target: tl.tensor, weight: tl.tensor, stats: tl.tensor, scratch: tl.tensor,
    inner: tl.int64, outer_stride: tl.int64, inner_stride: tl.int64, rows: tl.int64, width: tl.int64,
    ignore_index: tl.int64, softcap: tl.tensor, count: tl.int32, NLL_SUM: tl.constexpr,
    segment: tl.int64, LOADS: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    VECTOR: tl.constexpr = vector_size(logits.dtype)
    TILE: tl.constexpr = LOADS * THREADS * VECTOR
    row, first, length = wide_segment(width, segment)
    logits += row_offset(row, inner, outer_stride, inner_stride)
    kept = is_kept(keep, target, ignore_index, row, rows)
    length = tl.where(kept, length, 0)
    head, body, edge = peel(logits + first, length, THREADS)

    summary = empty(THREADS)
    aligned = tl.multiple_of(logits + (first + head), VECTOR_BYTES)
    for start in range(0, body, TILE):
        i = start + tl.arange(0, TILE)
        column = first + head + i
        summary = _absorb_tile(summary, aligned + i, column, i < body, weight, softcap, NLL_SUM, VECTOR, THREADS)
    if body < length:
        ends = first + edge
        summary = _absorb_tile(summary, logits + ends, ends, edge < length, weight, softcap, NLL_SUM, 1, THREADS)
    summary = merge_all(summary)

    picked = _target_logit(logits, width, target, row, only_if(first == 0, kept), softcap)
    if tl.num_programs(1) == 1:
        store_stats(summary, picked, stats, count, rows, row, kept, NLL_SUM)
    else:
        store_segment(scratch, row * tl.num_programs(1) + tl.program_id(1), summary, picked)
    clear_counter(scratch)


class _Pass:
    """The launches that make `count` statistics and, unless it is None, a loss."""

    def __init__(self, rows: Rows, count: int, loss: ReducedLoss | None) -> None:
        device, tiling = rows.logits.device, tiling_for(rows.logits, rows.logits)
        self.read = Launch(
            wide_stats_kernel if tiling.is_wide else narrow_stats_kernel, device, tiling.grid, tiling.warps,
            *tiling.layout, rows.ignore_index, rows.softcap, count, count == 5, *tiling.tile,
        )  # fmt: skip
        self.finish, self.scratch_size = None, 0
        if loss is not None or tiling.grid[1] > 1:
            self.finish, self.scratch_size = plan_finish(rows, tiling, count, loss or ReducedLoss(mean=False))
        self.stats_size = count * tiling.rows + (0 if loss is None else FACTOR_COUNT)
        self.empty = functools.partial(torch.empty, dtype=torch.float32, device=device)
        self.nulls = null(torch.bool, device), null(torch.int64, device), null(torch.float32, device)

    def run(self, rows: Rows, weight: Tensor | None, loss: ReducedLoss | None) -> tuple[Tensor, Tensor | None, Tensor]:
        """Returns the results of `reduced_loss`, of which only the statistics mean anything without a loss."""
        no_keep, no_target, absent = self.nulls
        keep, target = no_keep if rows.keep is None else rows.keep, no_target if rows.target is None else rows.target
        stats, scratch = self.empty(self.stats_size), self.empty(self.scratch_size) if self.finish else absent
        value = self.empty(()) if loss else absent
        z_term = self.empty(()) if loss and loss.wants_z_term else None
        self.read(rows.logits, keep, target, weight, stats, scratch)
        if self.finish:
            z_weight = loss.z_weight if loss else None
            self.finish(keep, target, stats, scratch, value, absent if z_term is None else z_term, z_weight)
        return value, z_term, stats


def row_stats(rows: Rows, count: int) -> Tensor:
    _, _, stats = _Pass(rows, count, None).run(rows, rows.class_weight if count == 5 else None, None)
    return stats.view(count, -1)


def _plan_loss(rows: Rows, loss: ReducedLoss) -> _Pass:
    return _Pass(rows, loss.stat_count(rows), loss)


def reduced_loss(rows: Rows, loss: ReducedLoss) -> tuple[Tensor, Tensor | None, Tensor]:
    return planned(_plan_loss, rows, loss).run(rows, None, loss)
