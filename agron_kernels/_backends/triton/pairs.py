"""The three passes over two matrices: `pair_stats`, `mixture_sums` and `pair_grad`.

One kernel runs them all. A pass is a function that visits a tile, in the form that `sweep` calls. A program takes
either one tile of narrow rows, or one wide row. Only the gradient cuts wide rows into segments.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..protocol import Measure, Pair, PairStat
from .divergence import absorb_classes, compared, divergence_of, merge_classes, mixture, mixture_term, no_classes
from .elements import INF, address, by_middle, by_thread, load, only_if, scalar, store
from .finish import clear_counter
from .functions import CURVE_RANGE, curve, exp
from .rows import (
    narrow_pointers,
    narrow_tile,
    peel,
    row_offset,
    row_strides,
    shaped,
    tiling_for,
    wide_segment,
    with_upstream,
)
from .runtime import Kernel, Launch, null
from .shapes import SHAPES
from .summary import absorb, empty, log_sum_of, merge_all
from .sweep import sweep

STATS, MIXTURE_SUMS, GRADIENT = map(tl.constexpr, range(3))  # what a pass makes
_SOFT_TARGET, _FORWARD_KL, _REVERSE_KL, _MIXTURE = (tl.constexpr(int(measure)) for measure in Measure)
_LOGSUMEXP, _VALUE = tl.constexpr(int(PairStat.LOGSUMEXP)), tl.constexpr(int(PairStat.VALUE))
_MASS, _OTHER_MAX = tl.constexpr(int(PairStat.MASS)), tl.constexpr(int(PairStat.OTHER_MAX))


@triton.jit
def _grouped(x: tl.tensor, VECTOR: tl.constexpr, THREADS: tl.constexpr) -> tl.tensor:
    """A tile with one line for each summary: that of a narrow row, or of a thread in a wide row."""
    return by_middle(x) if len(x.shape) == 3 else by_thread(x, VECTOR, THREADS)


@triton.jit
def _read(pointers: tl.tuple, mask: tl.tensor, start: tl.tensor, settings: tl.tuple, MEASURE: tl.constexpr) -> tl.tuple:
    """The logits, the slope of their softcap, and the other matrix. Soft targets become the weights of the classes."""
    kept, share, spread, _, softcap, weight = settings
    mask = only_if(kept, mask)
    x = load(pointers[0], mask, -INF)
    slope = tl.full(x.shape, 1.0, tl.float32)
    if MEASURE == _SOFT_TARGET:
        y = tl.where(mask, tl.fma(load(pointers[1], mask), share, spread), 0.0)
        if address(weight) != 0:
            column = start if len(x.shape) == 3 else start + tl.arange(0, x.shape[0])
            y *= tl.load(weight + tl.broadcast_to(column, x.shape), mask, 0.0)
        if softcap != 0:
            x, slope = shaped(x, None, softcap)
    else:
        y = load(pointers[1], mask, -INF)
    return x, slope, y


@triton.jit
def _summarise(
    pointers: tl.tuple, mask: tl.tensor, start: tl.tensor, operands: tl.tuple, summary: tl.tuple,
    MEASURE: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    x, _, y = _read(pointers, mask, start, operands[0], MEASURE)
    x, y, scale = _grouped(x, VECTOR, THREADS), _grouped(y, VECTOR, THREADS), operands[0][3]
    if MEASURE == _SOFT_TARGET:
        summary = absorb(summary, x, y, x, 5, True)
    elif MEASURE == _REVERSE_KL:
        summary = absorb_classes(summary, y, x, scale)
    else:
        summary = absorb_classes(summary, x, y, scale)
    return summary


@triton.jit
def _add_mixture(
    pointers: tl.tuple, mask: tl.tensor, start: tl.tensor, operands: tl.tuple, sums: tl.tuple,
    MEASURE: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    x, _, y = _read(pointers, mask, start, operands[0], MEASURE)
    beta, rest, scale = operands[0][1:4]
    p, q, log_ratio = compared(x, y, operands[1], scale)
    over_p, over_q = mixture(log_ratio, beta, rest)
    mixed = beta * q + rest * p
    of_p = _grouped(mixture_term(p, mixed, over_p), VECTOR, THREADS)
    return sums[0] + tl.sum(of_p, 1), sums[1] + tl.sum(_grouped(mixture_term(q, mixed, over_q), VECTOR, THREADS), 1)


@triton.jit
def _write_gradient(
    pointers: tl.tuple, mask: tl.tensor, start: tl.tensor, operands: tl.tuple, carried: tl.tuple,
    MEASURE: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    settings, row, softmax, factor = operands
    x, slope, y = _read(pointers, mask, start, settings, MEASURE)
    if MEASURE == _SOFT_TARGET:
        top, log_sum = row[:2]
        peak = (softmax + factor * y) + softmax * (curve(-log_sum) - log_sum)
        is_peak = only_if(log_sum < CURVE_RANGE, x == top)
        grad = tl.where(is_peak, peak, softmax * exp((x - top) - log_sum) + factor * y) * slope
    else:
        p, q, log_ratio = compared(x, y, row, settings[3])
        if MEASURE == _FORWARD_KL:
            direction = tl.where(tl.abs(log_ratio) < CURVE_RANGE, q * (log_ratio + curve(log_ratio)), p - q)
        elif MEASURE == _REVERSE_KL:
            direction = tl.where(p > 0, p * log_ratio, 0.0)
        else:
            direction = -p * mixture(log_ratio, settings[1], settings[2])[0]
        grad = (softmax * settings[3]) * p + (factor * settings[3]) * direction
    store(pointers[2], grad, mask)
    return carried


@triton.jit
def _stats_of(summary: tl.tuple, scale: tl.tensor, MEASURE: tl.constexpr, IS_WIDE: tl.constexpr) -> tl.tuple:
    """All of `PairStat`."""
    if MEASURE == _SOFT_TARGET:
        whole = merge_all(summary, 5, True) if IS_WIDE else summary
        top, log_sum, mass, zero = whole[0], log_sum_of(whole, 5), whole[3], tl.zeros_like(whole[0])
        stats = top, log_sum, top + log_sum, tl.fma(mass, log_sum, whole[2]), mass, zero, zero, zero
    else:
        whole = merge_classes(summary, scale) if IS_WIDE else summary
        top, other_top = whole[0], whole[1]
        log_sum, other_log_sum, log_ratio, value = divergence_of(whole)
        if MEASURE == _REVERSE_KL:
            top, other_top, log_sum, other_log_sum, log_ratio = other_top, top, other_log_sum, log_sum, -log_ratio
        stats = top, log_sum, top * scale + log_sum, value, tl.zeros_like(top), other_top, other_log_sum, log_ratio
    return stats


@triton.jit
def _loss_terms(
    upstream: tl.tensor, own: tl.tensor, rows: tl.tensor, kept: tl.tensor, factors: tl.tensor, MEASURE: tl.constexpr
) -> tl.tuple:
    """`reference.pairs.reduced_loss_terms`. `own` points at the first statistic of each row."""
    share, z = tl.load(factors), tl.load(factors + 1)
    softmax, factor = tl.zeros_like(upstream), upstream * share
    if MEASURE == _SOFT_TARGET:
        logsumexp = tl.load(own + _LOGSUMEXP * rows, only_if(z != 0, kept), 0.0)
        softmax, factor = factor * tl.load(own + _MASS * rows, kept, 0.0) + upstream * z * logsumexp, -factor
    elif MEASURE == _REVERSE_KL:
        softmax = -factor * tl.load(own + _VALUE * rows, kept, 0.0)
    return softmax, factor


@Kernel
def pair_kernel(
    logits: tl.tensor, other: tl.tensor, out: tl.tensor, keep: tl.tensor, weight: tl.tensor, stats: tl.tensor,
    softmax: tl.tensor, factor: tl.tensor, softmax_stride: tl.int32, factor_stride: tl.int32, factors_at: tl.int64,
    inner: tl.int64, outer_stride: tl.int64, inner_stride: tl.int64, rows: tl.int64, width: tl.int64,
    other_inner: tl.int64, other_outer_stride: tl.int64, other_inner_stride: tl.int64,
    out_outer_stride: tl.int64, out_inner_stride: tl.int64, segment: tl.int64,
    share: tl.float32, spread: tl.float32, scale: tl.float32, softcap: tl.float32,
    MAKES: tl.constexpr, VISIT: tl.constexpr, MEASURE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    """ROWS is 0 for wide rows, whose tile then has COLUMNS elements. `out` gets what the pass makes.

    The pass that makes the statistics takes the scratch vector of finish.py as `stats`, or null. For the gradient of a
    reduced loss both terms point at the upstream gradient, and `factors_at` is as in gradient.py.
    """
    IS_WIDE: tl.constexpr = ROWS == 0
    if IS_WIDE:
        row, first, length = wide_segment(width, segment)
        tile_row = row
    else:
        row, column, inside = narrow_tile(width, ROWS, COLUMNS, VECTOR, THREADS)
        first, tile_row = 0, row[None, :, None]
    kept = only_if(tile_row < rows, tl.load(keep + tile_row, only_if(address(keep) != 0, tile_row < rows), 1) != 0)
    if MAKES == GRADIENT:
        kept = with_upstream(kept, softmax + tile_row * softmax_stride, factors_at)

    known: tl.tuple = ()
    if MAKES == STATS:
        clear_counter(stats)
    else:
        for k in tl.static_range(5):  # MAX, LOG_SUM, OTHER_MAX, OTHER_LOG_SUM and LOG_RATIO
            known += (tl.load(stats + (k if k < 2 else _OTHER_MAX + k - 2) * rows + tile_row, kept, 0.0),)
    rest: tl.tuple = (known,)
    matrices: tl.tuple = (logits, other)
    offsets: tl.tuple = (
        row_offset(row, inner, outer_stride, inner_stride),
        row_offset(row, other_inner, other_outer_stride, other_inner_stride),
    )
    SUMMARIES: tl.constexpr = THREADS if IS_WIDE else ROWS
    if MAKES == GRADIENT:
        a = tl.load(softmax + tile_row * softmax_stride, kept, 0.0)
        b = tl.load(factor + tile_row * factor_stride, kept, 0.0)
        if factors_at != 0:
            a, b = _loss_terms(a, stats + tile_row, rows, kept, stats + factors_at, MEASURE)
        rest += (a, b)
        matrices += (out,)
        offsets += (row_offset(row, inner, out_outer_stride, out_inner_stride),)
        carried: tl.tuple = ()
    elif MAKES == MIXTURE_SUMS:
        carried = (tl.zeros((SUMMARIES,), tl.float32), tl.zeros((SUMMARIES,), tl.float32))
    else:
        carried = empty(SUMMARIES) if MEASURE == _SOFT_TARGET else no_classes(SUMMARIES)

    numbers = (kept, scalar(share), scalar(spread), scalar(scale), scalar(softcap))
    pointers: tl.tuple = ()
    if IS_WIDE:
        for k in tl.static_range(len(matrices)):
            pointers += (matrices[k] + offsets[k] + first,)
        head, lane = peel(pointers[0], length, THREADS)[0], tl.arange(0, 2 * THREADS)
        step = tl.where(address(weight) != 0, 1, 0)  # a null pointer stays null
        operands = (numbers + (weight + step * first,),) + rest  # noqa: RUF005
        carried = VISIT([p + lane for p in pointers], lane < head, 0, operands, carried, MEASURE, 1, THREADS)
        operands = (numbers + (weight + step * (first + head),),) + rest  # noqa: RUF005
        carried = sweep(
            VISIT, [p + head for p in pointers], length - head, operands, carried, COLUMNS, THREADS, 0, MEASURE
        )
    else:
        for k in tl.static_range(len(matrices)):
            pointers += (narrow_pointers(matrices[k], offsets[k], column, VECTOR),)
        operands = (numbers + (weight,),) + rest  # noqa: RUF005
        carried = VISIT(pointers, (tile_row < rows) & inside, column, operands, carried, MEASURE, VECTOR, THREADS)

    if MAKES != GRADIENT:
        if MAKES == STATS:
            results = _stats_of(carried, numbers[3], MEASURE, IS_WIDE)
        else:
            results = (tl.sum(carried[0], 0), tl.sum(carried[1], 0)) if IS_WIDE else carried
        is_kept = kept if IS_WIDE else tl.reshape(kept, (ROWS,))
        for k in tl.static_range(len(results)):
            tl.store(out + k * rows + row, tl.where(is_kept, results[k], 0.0), row < rows)


_VISITS = (_summarise, _add_mixture, _write_gradient)


def plan_pass(
    pair: Pair, makes: tl.constexpr, written: Tensor, term_strides: tuple[int, int] = (0, 0), factors_at: int = 0
) -> Callable[..., None]:
    """A pass, which takes the pair and then the kernel's `out, stats, softmax, factor`."""
    logits, other, device = pair.logits, pair.other, written.device
    tiling = tiling_for(logits, other, written)
    grid, segment, tile = tiling.grid, logits.shape[-1], tiling.tile
    if tiling.is_wide:
        grid, segment = (grid, tile[0]) if makes is GRADIENT else ((grid[0], 1), segment)
        tile = 0, SHAPES.pair_loads * 32 * tiling.warps * 16 // logits.itemsize, 0
    launch = Launch(
        pair_kernel, device, grid, tiling.warps, *term_strides, factors_at,
        *tiling.layout, other.shape[1] if other.ndim == 3 else tiling.rows, *row_strides(other), *row_strides(written),
        segment, pair.share, pair.spread, pair.scale, pair.softcap or 0.0,
        makes.value, _VISITS[makes.value], int(pair.measure), *tile,
    )  # fmt: skip
    no_keep, no_weight = null(torch.bool, device), null(torch.float32, device)

    def run(pair: Pair, out: Tensor, *rest: Tensor) -> None:
        keep, weight = pair.keep, pair.class_weight
        launch(
            pair.logits,
            pair.other,
            out,
            no_keep if keep is None else keep,
            no_weight if weight is None else weight,
            *rest,
        )

    return run


def _new(pair: Pair, count: int) -> Tensor:
    return pair.logits.new_empty((count, pair.logits.numel() // pair.logits.shape[-1]), dtype=torch.float32)


def pair_stats(pair: Pair) -> Tensor:
    stats = _new(pair, len(PairStat))
    plan_pass(pair, STATS, pair.logits)(pair, stats, null(torch.float32, stats.device), stats, stats)
    return stats


def mixture_sums(pair: Pair, stats: Tensor) -> Tensor:
    plan_pass(pair, MIXTURE_SUMS, pair.logits)(pair, sums := _new(pair, 2), stats, stats, stats)
    return sums


def pair_grad(pair: Pair, stats: Tensor, softmax: Tensor, factor: Tensor, out: Tensor) -> None:
    plan_pass(pair, GRADIENT, out, (softmax.ndim, factor.ndim))(pair, out, stats, softmax, factor)
