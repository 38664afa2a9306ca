"""`scale_noise_`, and the parts of an `Adjustment` that AdamW shares with it."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from ..protocol import CLIP_EPSILON, Adjustment, Batch
from .elements import INF, load, scalar, store
from .noise import open_stream, standard_normal
from .runtime import kernel, scalar_argument
from .sweep import column, find_chunk, sweep
from .table import Table, table_of

TILE = tl.constexpr(2048)

_CLIP_EPSILON = tl.constexpr(CLIP_EPSILON)
_TINY = tl.constexpr(2.0**-100)


def table_and_arguments(batch: Batch, adjustment: Adjustment) -> tuple[Table, tuple[Any, ...]]:
    """The arguments are (norm, max_norm, scale, std, key, count, first_position); without noise, `std` is None."""
    norm, max_norm, scale, _, noise = adjustment
    scaling = (norm, scalar_argument(max_norm), scalar_argument(scale))
    if noise is None:
        return table_of(batch), (*scaling, None, None, None, 0)
    stream = (scalar_argument(noise.std), noise.key, noise.step, noise.first_position)
    return table_of(batch, noise.starts), (*scaling, *stream)


@triton.jit
def is_finite(norm: tl.tensor) -> tl.tensor:
    return tl.abs(tl.load(norm)) < INF


@triton.jit
def coefficient(norm: tl.tensor, max_norm: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """As two float32 factors, since one cannot hold it: a norm of 3e38 clipped to 1e-3 asks for 3e-42."""
    value = scalar(scale, tl.float64)
    if norm is not None:
        ratio = scalar(max_norm, tl.float64) / (scalar(norm, tl.float64) + _CLIP_EPSILON)
        value *= tl.where(ratio > 1, 1.0, ratio)
    is_tiny = tl.abs(value) < _TINY
    return tl.where(is_tiny, value * (1 / _TINY), value).to(tl.float32), tl.where(is_tiny, _TINY, 1.0)


@triton.jit
def open_noise(
    record: tl.tensor, offset: tl.tensor, std: tl.tensor, key: tl.tensor, count: tl.tensor, first_position: tl.tensor
) -> tl.tuple:
    """The operand of `adjusted`, empty without noise, and the lead that starts each tile on a Philox block."""
    noise: tl.tuple = ()
    lead = 0
    if std is not None:
        stream, lead = open_stream(record, offset, key, count, first_position)
        noise = (scalar(std), stream)
    return noise, lead


@triton.jit
def adjusted(g: tl.tensor, start: tl.tensor, factors: tl.tuple, limit: tl.tensor, noise: tl.tuple) -> tl.tensor:
    g = g * factors[0] * factors[1]
    if limit is not None:
        g = tl.clamp(g, -limit, limit, tl.PropagateNan.ALL)
    if len(noise) > 0:
        std, stream = noise
        g = tl.fma(standard_normal(stream, start, g.shape[0]), std, g)
    return g


@triton.jit
def _adjust_tile(
    pointers: tl.tuple, mask: tl.tensor, start: tl.tensor, operands: tl.tuple, state: tl.tuple, VECTOR: tl.constexpr
) -> tl.tuple:
    factors, limit, noise = operands
    store(pointers[0], adjusted(load(pointers[0], mask), start, factors, limit, noise), mask)
    return state


@kernel
def scale_noise_kernel(
    table: tl.tensor, first: tl.int32, chunk: tl.int32, norm: tl.tensor, max_norm: tl.tensor, scale: tl.tensor,
    std: tl.tensor, key: tl.tensor, count: tl.tensor, first_position: tl.int64, clip_value: tl.tensor,
    DTYPE: tl.constexpr,
) -> None:  # fmt: skip
    factors = coefficient(norm, max_norm, scale)
    limit = scalar(clip_value)
    has_work = (factors[0] != 1) | (factors[1] != 1) | (limit != INF)
    if std is not None:
        has_work |= scalar(std) != 0
    if norm is not None:
        has_work &= is_finite(norm)
    if has_work:
        record, offset, length = find_chunk(table, first, chunk)
        noise, lead = open_noise(record, offset, std, key, count, first_position)
        sweep(_adjust_tile, (column(record, 0, DTYPE) + offset,), length, (factors, limit, noise), (), TILE, lead)


def scale_noise_(batch: Batch, adjustment: Adjustment) -> None:
    table, arguments = table_and_arguments(batch, adjustment)
    table.launch(scale_noise_kernel, *arguments, scalar_argument(adjustment.clip_value))
