"""The three passes over two matrices: their statistics, the sums of a mixture, and the gradient.

One kernel runs them all. A pass is a function that visits a tile, in the form that `sweep` calls. A program takes
either one tile of narrow rows, or one wide row. Only the gradient cuts wide rows into segments.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..loss_protocol import Kind, Loss, PairStat, Stats, Upstream, new_stats
from .divergence import (
    absorb_classes,
    compared,
    difference,
    divergence_of,
    log_of_ratio,
    merge_classes,
    mixture,
    mixture_term,
    no_classes,
)
from .elements import INF, address, by_middle, by_thread, load, only_if, scalar, store
from .finish import HIT, clear_counter, new_scratch, z_slope
from .functions import CURVE_RANGE, exp, expm1
from .rows import (
    narrow_pointers,
    narrow_tile,
    optional,
    or_null,
    peel,
    row_offset,
    row_strides,
    shaped,
    tiling_for,
    wide_segment,
)
from .runtime import Kernel, Own
from .shapes import SHAPES
from .summary import absorb, empty, log_sum_of, merge_all
from .sweep import sweep

_STATS, _MIXTURE_SUMS, _GRADIENT = map(tl.constexpr, range(3))  # what a pass makes
_SOFT_TARGET, _FORWARD_KL, _REVERSE_KL = (
    tl.constexpr(int(k)) for k in (Kind.SOFT_TARGET, Kind.FORWARD_KL, Kind.REVERSE_KL)
)
_VALUE, _OTHER_VALUE = tl.constexpr(int(PairStat.VALUE)), tl.constexpr(int(PairStat.OTHER_VALUE))
_OTHER_MAX = tl.constexpr(int(PairStat.OTHER_MAX))


@triton.jit
def _grouped(x: tl.tensor, VECTOR: tl.constexpr, THREADS: tl.constexpr) -> tl.tensor:
    """A tile with one line for each summary: that of a narrow row, or of a thread in a wide row."""
    return by_middle(x) if len(x.shape) == 3 else by_thread(x, VECTOR, THREADS)


@triton.jit
def _shaped_at_run_time(x: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tuple:
    """`shaped` with 0 for no softcap, so that the four settings of two matrices make one variant and not fifteen."""
    x, slope = x * scale, tl.full(x.shape, 1.0, tl.float32)
    if softcap != 0:
        x, slope = shaped(x, None, softcap)
    return x, slope * scale


@triton.jit
def _read(pointers: tl.tuple, mask: tl.tensor, start: tl.tensor, settings: tl.tuple, KIND: tl.constexpr) -> tl.tuple:
    """The logits, the slope of their scale and softcap, and the other matrix. Soft targets become class weights."""
    kept, hit, spread, _, shaping, weight = settings
    mask = only_if(kept, mask)
    x, slope = load(pointers[0], mask, -INF), 1.0
    y = load(pointers[1], mask, 0.0 if KIND == _SOFT_TARGET else -INF)
    if len(shaping) > 0:
        x, slope = _shaped_at_run_time(x, shaping[0], shaping[1])
        if KIND != _SOFT_TARGET:
            y = _shaped_at_run_time(y, shaping[2], shaping[3])[0]
    if KIND == _SOFT_TARGET:
        y = tl.where(mask, tl.fma(y, hit, spread), 0.0)
        if address(weight) != 0:
            column = start if len(x.shape) == 3 else start + tl.arange(0, x.shape[0])
            y *= tl.load(weight + tl.broadcast_to(column, x.shape), mask, 0.0)
    return x, slope, y


@triton.jit
def _summarise(
    pointers: tl.tuple, mask: tl.tensor, start: tl.tensor, operands: tl.tuple, summary: tl.tuple,
    KIND: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    x, _, y = _read(pointers, mask, start, operands[0], KIND)
    x, y, scale = _grouped(x, VECTOR, THREADS), _grouped(y, VECTOR, THREADS), operands[0][3]
    if KIND == _SOFT_TARGET:
        summary = absorb(summary, x, y, x, 5, True)
    elif KIND == _REVERSE_KL:
        summary = absorb_classes(summary, y, x, scale)
    else:
        summary = absorb_classes(summary, x, y, scale)
    return summary


@triton.jit
def _add_mixture(
    pointers: tl.tuple, mask: tl.tensor, start: tl.tensor, operands: tl.tuple, sums: tl.tuple,
    KIND: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    x, _, y = _read(pointers, mask, start, operands[0], KIND)
    _, rest, beta, scale, _, _ = operands[0]
    p, q, log_ratio = compared(x, y, operands[1], scale)
    mixed, _, deficit, other_deficit = mixture(p, q, log_ratio, beta, rest)
    of_p = _grouped(mixed * mixture_term(deficit), VECTOR, THREADS)
    of_q = _grouped(mixed * mixture_term(other_deficit), VECTOR, THREADS)
    return sums[0] + tl.sum(of_p, 1), sums[1] + tl.sum(of_q, 1)


@triton.jit
def _write_gradient(
    pointers: tl.tuple, mask: tl.tensor, start: tl.tensor, operands: tl.tuple, carried: tl.tuple,
    KIND: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    settings, row, softmax, pull = operands
    _, rest, beta, scale, _, _ = settings
    x, slope, y = _read(pointers, mask, start, settings, KIND)
    if KIND == _SOFT_TARGET:
        top, log_sum = row[:2]
        peak = (softmax + pull * y) + softmax * expm1(-log_sum)
        is_peak = only_if(log_sum < CURVE_RANGE, x == top)
        grad = tl.where(is_peak, peak, softmax * exp((x - top) - log_sum) + pull * y)
    else:
        p, q, log_ratio = compared(x, y, row, scale)
        if KIND == _FORWARD_KL:
            direction = difference(p, q, log_ratio)
        elif KIND == _REVERSE_KL:
            direction = tl.where(p > 0, p * log_ratio, 0.0)
        else:
            inverse, deficit = mixture(p, q, log_ratio, beta, rest)[1:3]
            direction = p * log_of_ratio(p, inverse, deficit)
        grad = tl.fma(softmax * scale, p, (pull * scale) * direction)
    store(pointers[2], grad * slope, mask)
    return carried


@triton.jit
def _stats_of(summary: tl.tuple, scale: tl.tensor, KIND: tl.constexpr, IS_WIDE: tl.constexpr) -> tl.tuple:
    """All of `PairStat`."""
    if KIND == _SOFT_TARGET:
        whole = merge_all(summary, 5, True) if IS_WIDE else summary
        top, log_sum, mass, zero = whole[0], log_sum_of(whole, 5), whole[3], tl.zeros_like(whole[0])
        stats = top, log_sum, top + log_sum, tl.fma(mass, log_sum, whole[2]), mass, zero, zero, zero
    else:
        whole = merge_classes(summary, scale) if IS_WIDE else summary
        top, other_top = whole[0], whole[1]
        log_sum, other_log_sum, log_ratio, value = divergence_of(whole)
        if KIND == _REVERSE_KL:
            top, other_top, log_sum, other_log_sum, log_ratio = other_top, top, other_log_sum, log_sum, -log_ratio
        stats = top, log_sum, top * scale + log_sum, value, tl.zeros_like(top), other_top, other_log_sum, log_ratio
    return stats


@triton.jit
def _terms(
    upstream: tl.tensor, own: tl.tensor, rows: tl.tensor, kept: tl.tensor, factors: tl.tensor, KIND: tl.constexpr
) -> tl.tuple:
    """The `softmax` and `pull` of `reference.losses.terms_of`. `own` points at the first statistic of each row."""
    softmax, pull = tl.zeros_like(upstream), upstream * tl.load(factors + HIT)
    if KIND == _SOFT_TARGET:
        mass = tl.load(own + _OTHER_VALUE * rows, kept, 0.0)
        softmax, pull = pull * mass + upstream * z_slope(factors, own, rows, kept), -pull
    elif KIND != _FORWARD_KL:
        softmax = -pull * tl.load(own + _VALUE * rows, kept, 0.0)
    return softmax, pull


@Kernel
def pair_kernel(
    logits: tl.tensor, other: tl.tensor, out: tl.tensor, keep: Own, weight: Own, stats: Own, scratch: Own,
    factors: Own, upstream: Own, upstream_stride: tl.int32,
    inner: tl.int64, outer_stride: tl.int64, inner_stride: tl.int64, rows: tl.int64, width: tl.int64,
    other_inner: tl.int64, other_outer_stride: tl.int64, other_inner_stride: tl.int64,
    out_outer_stride: tl.int64, out_inner_stride: tl.int64, segment: tl.int64,
    hit: tl.float32, spread: tl.float32, inverse_temperature: tl.float32,
    scale: tl.float32, softcap: tl.float32, other_scale: tl.float32, other_softcap: tl.float32,
    SHAPED: tl.constexpr, MAKES: tl.constexpr, VISIT: tl.constexpr, KIND: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    """ROWS is 0 for wide rows, whose tile then has COLUMNS elements. Only the gradient uses `out`."""
    IS_WIDE: tl.constexpr = ROWS == 0
    if IS_WIDE:
        row, first, length = wide_segment(width, segment)
        tile_row = row
    else:
        row, column, inside = narrow_tile(width, ROWS, COLUMNS, VECTOR, THREADS)
        first, tile_row = 0, row[None, :, None]
    kept = only_if(tile_row < rows, optional(keep, tile_row, tile_row < rows, 1) != 0)
    if MAKES == _GRADIENT:
        of_row = tl.load(upstream + tile_row * upstream_stride, kept, 0.0)
        kept = of_row != 0

    known: tl.tuple = ()
    if MAKES == _STATS:
        clear_counter(scratch)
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
    if MAKES == _GRADIENT:
        rest += _terms(of_row, stats + tile_row, rows, kept, factors, KIND)
        matrices += (out,)
        offsets += (row_offset(row, inner, out_outer_stride, out_inner_stride),)
        carried: tl.tuple = ()
    elif MAKES == _MIXTURE_SUMS:
        carried = (tl.zeros((SUMMARIES,), tl.float32), tl.zeros((SUMMARIES,), tl.float32))
    else:
        carried = empty(SUMMARIES) if KIND == _SOFT_TARGET else no_classes(SUMMARIES)

    shaping: tl.tuple = ()
    if SHAPED:
        shaping = (scalar(scale), scalar(softcap), scalar(other_scale), scalar(other_softcap))
    numbers = (kept, scalar(hit), scalar(spread), scalar(inverse_temperature), shaping)
    pointers: tl.tuple = ()
    if IS_WIDE:
        for k in tl.static_range(len(matrices)):
            pointers += (matrices[k] + offsets[k] + first,)
        head, lane = peel(pointers[0], length, THREADS)[0], tl.arange(0, 2 * THREADS)
        step = tl.where(address(weight) != 0, 1, 0)  # a null pointer stays null
        operands = (numbers + (weight + step * first,),) + rest  # noqa: RUF005
        carried = VISIT([p + lane for p in pointers], lane < head, 0, operands, carried, KIND, 1, THREADS)
        operands = (numbers + (weight + step * (first + head),),) + rest  # noqa: RUF005
        carried = sweep(
            VISIT, [p + head for p in pointers], length - head, operands, carried, COLUMNS, THREADS, 0, KIND
        )
    else:
        for k in tl.static_range(len(matrices)):
            pointers += (narrow_pointers(matrices[k], offsets[k], column, VECTOR),)
        operands = (numbers + (weight,),) + rest  # noqa: RUF005
        carried = VISIT(pointers, (tile_row < rows) & inside, column, operands, carried, KIND, VECTOR, THREADS)

    if MAKES != _GRADIENT:
        if MAKES == _STATS:
            results = _stats_of(carried, numbers[3], KIND, IS_WIDE)
        else:
            results = (tl.sum(carried[0], 0), tl.sum(carried[1], 0)) if IS_WIDE else carried
            stats += _VALUE * rows
        is_kept = kept if IS_WIDE else tl.reshape(kept, (ROWS,))
        for k in tl.static_range(len(results)):
            tl.store(stats + k * rows + row, tl.where(is_kept, results[k], 0.0), row < rows)


_VISITS = (_summarise, _add_mixture, _write_gradient)


def _launch(
    makes: tl.constexpr, logits: Tensor, other: Tensor, loss: Loss, stats: Tensor, scratch: Tensor | None = None,
    factors: Tensor | None = None, upstream: Tensor | None = None, out: Tensor | None = None,
) -> None:  # fmt: skip
    device, out = logits.device, logits if out is None else out
    tiling = tiling_for(logits, other, out)
    grid, segment, tile = tiling.grid, logits.shape[-1], tiling.tile
    if tiling.is_wide:
        grid, segment = (grid, tile[0]) if makes is _GRADIENT else ((grid[0], 1), segment)
        tile = 0, SHAPES.pair_loads * 32 * tiling.warps * 16 // logits.itemsize, 0
    shaping = loss.scale, loss.softcap or 0.0, loss.teacher_scale, loss.teacher_softcap or 0.0
    pair_kernel.launch(
        device, grid, tiling.warps,
        logits, other, out, or_null(loss.keep, device, torch.bool), or_null(loss.class_weight, device), stats,
        or_null(scratch, device), or_null(factors, device), or_null(upstream, device),
        0 if upstream is None else upstream.ndim,
        *tiling.layout, other.shape[1] if other.ndim == 3 else tiling.rows, *row_strides(other), *row_strides(out),
        segment, loss.hit, loss.spread / loss.classes, 1 / loss.temperature,
        *shaping, shaping != (1, 0, 1, 0), makes.value, _VISITS[makes.value], int(loss.kind), *tile,
    )  # fmt: skip


def pair_stats(logits: Tensor, other: Tensor, loss: Loss, lazily: bool) -> Stats:
    stats = new_stats(logits, loss)
    scratch = new_scratch(stats, segments=1) if lazily else None
    _launch(_STATS, logits, other, loss, stats, scratch)
    return Stats(stats, scratch)


def mixture_sums(logits: Tensor, other: Tensor, loss: Loss, stats: Tensor) -> None:
    _launch(_MIXTURE_SUMS, logits, other, loss, stats)


def pair_grad(
    logits: Tensor, other: Tensor, loss: Loss, stats: Tensor, factors: Tensor, upstream: Upstream, out: Tensor
) -> None:
    _launch(_GRADIENT, logits, other, loss, stats, None, factors, upstream.value, out)
