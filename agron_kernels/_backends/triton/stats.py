"""`row_stats` and `reduced_loss`: an online softmax that reads each logit once.

Each thread keeps a summary of its own (see summary.py), so the loop over a wide row has no shuffle and no barrier.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..protocol import FACTOR_COUNT, Pair, ReducedLoss, Rows, Stat
from .elements import INF, VECTOR_BYTES, by_middle, by_thread, load, vector_size
from .finish import clear_counter, plan_each, plan_finish, store_segment
from .pair_loss import pair_loss
from .rows import (
    class_weights,
    kept_targets,
    narrow_pointers,
    narrow_tile,
    peel,
    planned,
    row_offset,
    shaped,
    shaping_arguments,
    tiling_for,
    wide_segment,
)
from .runtime import Kernel, Launch, null
from .summary import absorb, empty, merge_all, store_stats


@triton.jit
def _target_logit(
    logits: tl.tensor, width: tl.tensor, hit: tl.tensor, scale: tl.tensor, softcap: tl.tensor
) -> tl.tensor:
    """The target's logit, or NaN if there is no such class. `logits` points at the start of each row."""
    inside = (hit >= 0) & (hit < width)
    return tl.where(inside, shaped(load(logits + hit, inside), scale, softcap)[0], float("nan"))


@Kernel
def narrow_stats_kernel(
    logits: tl.tensor, keep: tl.tensor, target: tl.tensor, weight: tl.tensor, stats: tl.tensor, scratch: tl.tensor,
    inner: tl.int64, outer_stride: tl.int64, inner_stride: tl.int64, rows: tl.int64, width: tl.int64,
    ignore_index: tl.int64, scale: tl.tensor, softcap: tl.tensor, COUNT: tl.constexpr, NLL_SUM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = narrow_tile(width, ROWS, COLUMNS, VECTOR, THREADS)
    offset = row_offset(row, inner, outer_stride, inner_stride)
    kept, hit = kept_targets(keep, target, ignore_index, row, rows)
    mask = kept[None, :, None] & inside
    x, _ = shaped(load(narrow_pointers(logits, offset, column, VECTOR), mask, -INF), scale, softcap)
    w, x_earlier = class_weights(weight, column, mask), tl.where(column < hit.to(tl.int32)[None, :, None], x, -INF)
    summary = absorb(empty(ROWS), by_middle(x), by_middle(w), by_middle(x_earlier), COUNT, NLL_SUM)
    store_stats(
        summary, _target_logit(logits + offset, width, hit, scale, softcap), stats, rows, row, kept, COUNT, NLL_SUM
    )
    clear_counter(scratch)


@triton.jit
def _absorb_tile(
    summary: tl.tuple, logits: tl.tensor, first: tl.tensor, i: tl.tensor, mask: tl.tensor, hit: tl.tensor,
    weight: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    COUNT: tl.constexpr, NLL_SUM: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Absorb the columns `first + i`."""
    x, _ = shaped(load(logits, mask, -INF), scale, softcap)
    w = by_thread(class_weights(weight, first + i, mask), VECTOR, THREADS)
    x_earlier = by_thread(tl.where(i < (hit - first).to(tl.int32), x, -INF), VECTOR, THREADS)
    return absorb(summary, by_thread(x, VECTOR, THREADS), w, x_earlier, COUNT, NLL_SUM)


@Kernel
def wide_stats_kernel(
    logits: tl.tensor, keep: tl.tensor, target: tl.tensor, weight: tl.tensor, stats: tl.tensor, scratch: tl.tensor,
    inner: tl.int64, outer_stride: tl.int64, inner_stride: tl.int64, rows: tl.int64, width: tl.int64,
    ignore_index: tl.int64, scale: tl.tensor, softcap: tl.tensor, COUNT: tl.constexpr, NLL_SUM: tl.constexpr,
    segment: tl.int64, LOADS: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    VECTOR: tl.constexpr = vector_size(logits.dtype)
    TILE: tl.constexpr = LOADS * THREADS * VECTOR
    row, first, length = wide_segment(width, segment)
    logits += row_offset(row, inner, outer_stride, inner_stride)
    kept, hit = kept_targets(keep, target, ignore_index, row, rows)
    length = tl.where(kept, length, 0)
    head, body, edge = peel(logits + first, length, THREADS)

    summary = empty(THREADS)
    aligned = tl.multiple_of(logits + (first + head), VECTOR_BYTES)
    for start in range(0, body, TILE):
        i = start + tl.arange(0, TILE)
        summary = _absorb_tile(
            summary,
            aligned + i,
            first + head,
            i,
            i < body,
            hit,
            weight,
            scale,
            softcap,
            COUNT,
            NLL_SUM,
            VECTOR,
            THREADS,
        )
    if body < length:
        summary = _absorb_tile(
            summary,
            logits + first + edge,
            first,
            edge,
            edge < length,
            hit,
            weight,
            scale,
            softcap,
            COUNT,
            NLL_SUM,
            1,
            THREADS,
        )
    summary = merge_all(summary, COUNT, NLL_SUM)

    picked = _target_logit(logits, width, tl.where(first == 0, hit, -1), scale, softcap)
    if tl.num_programs(1) == 1:
        store_stats(summary, picked, stats, rows, row, kept, COUNT, NLL_SUM)
    else:
        store_segment(scratch, row * tl.num_programs(1) + tl.program_id(1), summary, picked)
    clear_counter(scratch)


class _Pass:
    """The launches that make `count` statistics and, unless it is None, a loss."""

    def __init__(self, rows: Rows, count: int, with_nll_sum: bool, loss: ReducedLoss | None) -> None:
        device, tiling = rows.logits.device, tiling_for(rows.logits)
        self.read = Launch(
            wide_stats_kernel if tiling.is_wide else narrow_stats_kernel, device, tiling.grid, tiling.warps,
            *tiling.layout, rows.ignore_index, *shaping_arguments(rows), count, with_nll_sum, *tiling.tile,
        )  # fmt: skip
        self.each = plan_each(rows, tiling, count, with_nll_sum, loss) if loss and loss.each else None
        self.finish, self.scratch_size = None, 0
        if (loss and not loss.each) or tiling.grid[1] > 1:
            self.finish, self.scratch_size = plan_finish(
                rows, tiling, count, with_nll_sum, loss or ReducedLoss(mean=False), count * tiling.rows
            )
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

    def run_for_each(self, rows: Rows, of_tokens: bool) -> tuple[Any, None, Tensor]:
        assert self.each is not None
        _, _, saved = self.run(rows, None, None)
        values = self.empty(rows.logits.shape[:-1])
        if not of_tokens:
            self.each(saved, values, values, values, self.nulls[0])
            return values, None, saved
        outputs = values, torch.empty_like(values), torch.empty_like(values), torch.empty_like(values, dtype=torch.bool)
        self.each(saved, *outputs)
        return outputs, None, saved


def row_stats(rows: Rows, count: int, with_nll_sum: bool = True) -> Tensor:
    with_nll_sum = with_nll_sum and count > Stat.NLL_SUM
    _, _, stats = _Pass(rows, count, with_nll_sum, None).run(rows, rows.class_weight if with_nll_sum else None, None)
    return stats.view(count, -1)


def _plan_loss(rows: Rows, loss: ReducedLoss) -> _Pass:
    return _Pass(rows, loss.stat_count(rows), bool(loss.label_smoothing) and rows.target is not None, loss)


def reduced_loss(rows: Rows | Pair, loss: ReducedLoss) -> tuple[Any, Tensor | None, Tensor]:
    if isinstance(rows, Pair):
        return pair_loss(rows, loss)
    plan = planned(_plan_loss, rows, loss)
    return plan.run_for_each(rows, loss.of_tokens) if loss.each else plan.run(rows, None, loss)
