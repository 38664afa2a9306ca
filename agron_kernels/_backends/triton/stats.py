"""`loss_stats`: an online softmax that reads each logit once.

Each thread keeps a summary of its own (see summary.py), so the loop over a wide row has no shuffle and no barrier.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..loss_protocol import Loss, Stats, new_stats
from .elements import INF, VECTOR_BYTES, by_middle, by_thread, load, store, vector_size
from .finish import clear_counter, merge_segments, new_scratch, store_segment
from .functions import exp
from .pairs import pair_stats
from .rows import (
    class_weights,
    draft_shift,
    kept_targets,
    narrow_pointers,
    narrow_tile,
    or_null,
    peel,
    row_offset,
    row_strides,
    shaped,
    shaped_at,
    shaping_arguments,
    tiling_for,
    wide_segment,
)
from .runtime import Kernel, Own
from .summary import absorb, empty, merge_all, store_stats


@Kernel
def narrow_stats_kernel(
    logits: tl.tensor, keep: Own, target: Own, weight: tl.tensor, stats: Own, scratch: Own,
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
    picked, _ = shaped_at(logits + offset, width, hit, scale, softcap)
    store_stats(summary, picked, stats, rows, row, kept, COUNT, NLL_SUM)
    clear_counter(scratch)


@triton.jit
def _absorb_tile(
    summary: tl.tuple, logits: tl.tensor, first: tl.tensor, i: tl.tensor, mask: tl.tensor, hit: tl.tensor,
    weight: tl.tensor, scale: tl.tensor, softcap: tl.tensor, draft: tl.tuple,
    COUNT: tl.constexpr, NLL_SUM: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Absorb the columns `first + i`. `logits` points at column `first`. `draft` is empty, or its row and shift."""
    x, slope = shaped(load(logits + i, mask, -INF), scale, softcap)
    if len(draft) > 0:
        out = tl.multiple_of(draft[0] + first, 2 * VECTOR)  # in bytes
        store(out + i, exp(x - draft[1]) * slope, mask)
    w = by_thread(class_weights(weight, first + i, mask), VECTOR, THREADS)
    x_earlier = by_thread(tl.where(i < (hit - first).to(tl.int32), x, -INF), VECTOR, THREADS)
    return absorb(summary, by_thread(x, VECTOR, THREADS), w, x_earlier, COUNT, NLL_SUM)


@Kernel
def wide_stats_kernel(
    logits: tl.tensor, keep: Own, target: Own, weight: tl.tensor, stats: Own, scratch: Own,
    inner: tl.int64, outer_stride: tl.int64, inner_stride: tl.int64, rows: tl.int64, width: tl.int64,
    ignore_index: tl.int64, scale: tl.tensor, softcap: tl.tensor, COUNT: tl.constexpr, NLL_SUM: tl.constexpr,
    draft: tl.tensor, draft_stride: tl.int64, segment: tl.int64, LOADS: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    VECTOR: tl.constexpr = vector_size(logits.dtype) if draft is None else vector_size(draft.dtype)
    TILE: tl.constexpr = LOADS * THREADS * VECTOR
    row, first, length = wide_segment(width, segment)
    logits += row_offset(row, inner, outer_stride, inner_stride)
    kept, hit = kept_targets(keep, target, ignore_index, row, rows)
    length = tl.where(kept, length, 0)
    own_draft: tl.tuple = ()
    if draft is None:
        head, body, edge = peel(logits + first, length, THREADS)
    else:  # Where the draft has whole vectors, so have the logits.
        head, body, edge = peel(draft + row * draft_stride + first, length, THREADS)
        own_draft = (draft + row * draft_stride, draft_shift(logits, width, hit, scale, softcap)[0])

    summary = empty(THREADS)
    aligned = tl.multiple_of(logits + (first + head), VECTOR_BYTES)
    for start in range(0, body, TILE):
        i = start + tl.arange(0, TILE)
        summary = _absorb_tile(
            summary, aligned, first + head, i, i < body, hit, weight, scale, softcap, own_draft,
            COUNT, NLL_SUM, VECTOR, THREADS,
        )  # fmt: skip
    if body < length:
        summary = _absorb_tile(
            summary, logits + first, first, edge, edge < length, hit, weight, scale, softcap, own_draft,
            COUNT, NLL_SUM, 1, THREADS,
        )  # fmt: skip
    summary = merge_all(summary, COUNT, NLL_SUM)

    picked = tl.zeros_like(summary[0])
    if first == 0:  # The merge takes it from the first segment.
        picked = shaped_at(logits, width, hit, scale, softcap)[0]
    if tl.num_programs(1) == 1:
        store_stats(summary, picked, stats, rows, row, kept, COUNT, NLL_SUM)
    else:
        store_segment(scratch, row * tl.num_programs(1) + tl.program_id(1), summary, picked)
    clear_counter(scratch)


def loss_stats(
    logits: Tensor, other: Tensor | None, loss: Loss, lazily: bool = False, draft: Tensor | None = None
) -> Stats:
    """Only wide rows get a draft. Narrow ones are few bytes beside the products of a head."""
    if other is not None:
        return pair_stats(logits, other, loss, lazily)
    device, tiling, values = logits.device, tiling_for(logits), new_stats(logits, loss)
    segments = tiling.grid[1]
    stats = Stats(values, new_scratch(values, segments) if lazily or segments > 1 else None, segments)
    (wide_stats_kernel if tiling.is_wide else narrow_stats_kernel).launch(
        device, tiling.grid, tiling.warps,
        logits, or_null(loss.keep, device, torch.bool), or_null(loss.target, device, torch.int64),
        loss.class_weight if loss.with_nll_sum else None, values, or_null(stats.scratch, device),
        *tiling.layout, loss.ignore_index, *shaping_arguments(loss.scale, loss.softcap), len(values), loss.with_nll_sum,
        *((draft, 0 if draft is None else row_strides(draft)[1]) if tiling.is_wide else ()), *tiling.tile,
    )  # fmt: skip
    if lazily or segments == 1:
        return stats
    merge_segments(stats, loss)
    return Stats(values)
