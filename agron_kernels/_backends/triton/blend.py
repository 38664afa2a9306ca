"""`blend_`: scale, add or lerp one list into another."""

from __future__ import annotations

import triton
import triton.language as tl

from ..protocol import Batch, Blend, Scalar
from .elements import INF, either, load, only_if, split_factor, store
from .runtime import Kernel, Own, wide_arguments
from .shapes import SHAPES
from .sweep import column, find_chunk, sweep
from .table import table_of

_SCALE = tl.constexpr(Blend.SCALE.value)
_ADD = tl.constexpr(Blend.ADD.value)
_LERP = tl.constexpr(Blend.LERP.value)


@triton.jit
def lerp(average: tl.tensor, value: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """`reference.lists.lerp` for 0 < weight < 1. At 0 a caller stores nothing, and at 1 it passes an average of 0."""
    gap = value - average
    return tl.where(tl.abs(gap) < INF, tl.fma(weight, gap, average), tl.fma(weight, value, (1 - weight) * average))


@triton.jit
def _blend_tile(
    pointers: tl.tuple, mask: tl.tensor, start: tl.tensor, operands: tl.tuple, carried: tl.tuple,
    FUNCTION: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    out, source = pointers
    mode, weight, prescale = operands
    x = load(source, only_if(weight != 0, mask))
    old = load(out, only_if(mode != _SCALE, mask))
    if mode == _SCALE:
        x = weight * (x * prescale)
    elif mode == _ADD:
        x = tl.fma(weight, x * prescale, old)
    else:
        x = lerp(old, x, weight)
    store(out, x, mask)
    return carried


@Kernel
def blend_kernel(
    items: Own, records: Own, first: tl.int32, chunk: tl.int32,
    mode: tl.int32, number: tl.float64, tensor: tl.tensor,
    OUT: tl.constexpr, SOURCE: tl.constexpr, TILE: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    wide = either(number, tensor, tl.float64)
    weight, prescale = split_factor(wide)
    weight = tl.where(mode == _LERP, wide.to(tl.float32), weight)
    mode = tl.where((mode == _LERP) & (weight == 1), _SCALE, mode)
    if (weight != 0) | (mode == _SCALE):
        record, offset, length = find_chunk(items, records, first, chunk)
        columns = (column(record, 0, OUT) + offset, column(record, 1, SOURCE) + offset)
        sweep(_blend_tile, columns, length, (mode, weight, prescale), (), TILE, THREADS)


def blend_(batch: Batch, mode: Blend, weight: Scalar) -> None:
    table_of(batch).launch(blend_kernel, SHAPES.blend_warps, SHAPES.blend_tile, 2, int(mode), *wide_arguments(weight))
