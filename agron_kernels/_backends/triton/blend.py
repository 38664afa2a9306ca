"""`blend_`: scale, add or lerp one list into another."""

from __future__ import annotations

import triton
import triton.language as tl

from ..protocol import Batch, Blend, Scalar
from .elements import INF, load, only_if, scalar, store
from .runtime import kernel, scalar_argument
from .sweep import column, find_chunk, sweep
from .table import table_of

TILE = tl.constexpr(2048)

_SCALE = tl.constexpr(Blend.SCALE.value)
_ADD = tl.constexpr(Blend.ADD.value)
_LERP = tl.constexpr(Blend.LERP.value)


@triton.jit
def lerp(average: tl.tensor, value: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """`reference.lists.lerp` for 0 < weight < 1. At 0 callers store nothing, and at 1 they do not load the average."""
    gap = value - average
    return tl.where(tl.abs(gap) < INF, tl.fma(weight, gap, average), tl.fma(weight, value, (1 - weight) * average))


@triton.jit
def _blend_tile(
    pointers: tl.tuple, mask: tl.tensor, start: tl.tensor, operands: tl.tuple, state: tl.tuple, VECTOR: tl.constexpr
) -> tl.tuple:
    out, source = pointers
    mode, weight = operands
    x = load(source, only_if(weight != 0, mask))
    old = load(out, only_if(mode != _SCALE, mask))
    if mode == _SCALE:
        x *= weight
    elif mode == _ADD:
        x = tl.fma(weight, x, old)
    else:
        x = lerp(old, x, weight)
    store(out, x, mask)
    return state


@kernel
def blend_kernel(
    table: tl.tensor, first: tl.int32, chunk: tl.int32, mode: tl.int32, weight: tl.tensor,
    OUT: tl.constexpr, SOURCE: tl.constexpr,
) -> None:  # fmt: skip
    weight = scalar(weight)
    mode = tl.where((mode == _LERP) & (weight == 1), _SCALE, mode)
    if (weight != 0) | (mode == _SCALE):
        record, offset, length = find_chunk(table, first, chunk)
        columns = (column(record, 0, OUT) + offset, column(record, 1, SOURCE) + offset)
        sweep(_blend_tile, columns, length, (mode, weight), (), TILE)


def blend_(batch: Batch, mode: Blend, weight: Scalar) -> None:
    table_of(batch).launch(blend_kernel, mode.value, scalar_argument(weight))
