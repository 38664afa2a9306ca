"""`scale_noise_`, and the parts of an `Adjustment` that the optimizer step shares with it."""

from __future__ import annotations

from array import array
from typing import Any

import torch
import triton
import triton.language as tl

from ..protocol import CLIP_EPSILON, Adjustment, Batch, Noise
from .elements import INF, address, either, load, scalar, split_factor, store
from .noise import open_stream, standard_normal
from .runtime import Kernel, Own, integer_arguments, null, scalar_argument, wide_arguments
from .shapes import SHAPES
from .sweep import column, find_chunk, sweep
from .table import POSITION, Table, table_of
from .uploads import table_cache

_CLIP_EPSILON = tl.constexpr(CLIP_EPSILON)


def scaling_arguments(adjustment: Adjustment, device: torch.device) -> tuple[Any, ...]:
    """A kernel's `norm, max_norm, scale, scale_tensor, factors`."""
    factors = null(torch.float32, device) if adjustment.factors is None else adjustment.factors
    return adjustment.norm, scalar_argument(adjustment.max_norm), *wide_arguments(adjustment.scale), factors


def noise_arguments(noise: Noise | None, table: Table) -> tuple[Any, ...]:
    """A kernel's `std, key, key_tensor, first_position, starts`. A `std` of None compiles the noise away."""
    if noise is None:
        return None, 0, None, 0, None
    starts = null(torch.int64, table.destination[0])
    if noise.starts is not None:
        starts = table_cache.uploaded(array("q", noise.starts).tobytes(), table.destination).words
    return scalar_argument(noise.std), *integer_arguments(noise.key), noise.first_position, starts


@triton.jit
def is_finite(norm: tl.tensor) -> tl.tensor:
    return tl.abs(tl.load(norm)) < INF


@triton.jit
def coefficient(norm: tl.tensor, max_norm: tl.tensor, scale: tl.tensor, scale_tensor: tl.tensor) -> tl.tensor:
    """What all gradients are multiplied by. It is float64: a norm of 3e38 that is clipped to 1e-3 asks for 3e-42."""
    value = either(scale, scale_tensor, tl.float64)
    if norm is not None:
        ratio = scalar(max_norm, tl.float64) / (scalar(norm, tl.float64) + _CLIP_EPSILON)
        value *= tl.where(ratio > 1, 1.0, ratio)
    return value


@triton.jit
def open_noise(
    record: tl.tensor, offset: tl.tensor, std: tl.tensor, key: tl.tuple, step: tl.tuple, first_position: tl.tensor,
    starts: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """The `noise` of `adjusted`, which is empty without noise, and the lead that starts each tile on a Philox block."""
    noise: tl.tuple = ()
    lead = 0
    if std is not None:
        seed, count = either(key[0], key[1], tl.uint64), either(step[0], step[1], tl.uint32)
        stream, lead = open_stream(record, offset, seed, count, first_position, starts)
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
    pointers: tl.tuple, mask: tl.tensor, start: tl.tensor, operands: tl.tuple, carried: tl.tuple,
    FUNCTION: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    factors, limit, noise = operands
    store(pointers[0], adjusted(load(pointers[0], mask), start, factors, limit, noise), mask)
    return carried


@Kernel
def scale_noise_kernel(
    items: Own, records: Own, first: tl.int32, chunk: tl.int32,
    norm: tl.tensor, max_norm: tl.tensor, scale: tl.float64, scale_tensor: tl.tensor, own_factors: Own,
    std: tl.tensor, key: tl.int64, key_tensor: tl.tensor, first_position: tl.int64, starts: tl.tensor,
    step: tl.int64, step_tensor: tl.tensor, clip_value: tl.tensor,
    DTYPE: tl.constexpr, TILE: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    value = coefficient(norm, max_norm, scale, scale_tensor)
    if address(own_factors) != 0:
        value *= tl.load(own_factors + tl.load(find_chunk(items, records, first, chunk)[0] + POSITION))
    factors = split_factor(value)
    limit = scalar(clip_value)
    has_work = (factors[0] != 1) | (factors[1] != 1) | (limit != INF)
    if std is not None:
        has_work |= scalar(std) != 0
    if norm is not None:
        has_work &= is_finite(norm)
    if has_work:
        record, offset, length = find_chunk(items, records, first, chunk)
        noise, lead = open_noise(record, offset, std, (key, key_tensor), (step, step_tensor), first_position, starts)
        grad = column(record, 0, DTYPE) + offset
        sweep(_adjust_tile, (grad,), length, (factors, limit, noise), (), TILE, THREADS, lead)


def scale_noise_(batch: Batch, adjustment: Adjustment) -> None:
    table, noise = table_of(batch), adjustment.noise
    table.launch(
        scale_noise_kernel, SHAPES.adjust_warps, SHAPES.adjust_tile, 1,
        *scaling_arguments(adjustment, batch.device), *noise_arguments(noise, table),
        *integer_arguments(0 if noise is None else noise.step), scalar_argument(adjustment.clip_value),
    )  # fmt: skip
