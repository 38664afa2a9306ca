"""`norm`: the norm of each chunk, then the norm of all those and of each entry's, in float64 and in a fixed order."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..protocol import Batch, Scalar
from .elements import INF, by_thread, either, load, scalar
from .runtime import Kernel, Own, wide_arguments
from .shapes import SHAPES
from .sweep import column, find_chunk, find_entry, sweep
from .table import table_of

# While the largest magnitude is within this factor of 1, no float32 square overflows and none that matters underflows.
_SAFE_RANGE = tl.constexpr(2.0**40)


@triton.jit
def _add_tile(
    pointers: tl.tuple, mask: tl.tensor, start: tl.tensor, operands: tl.tuple, carried: tl.tuple,
    FUNCTION: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Only the sum of a thread's few elements is widened, because most GPUs are slow at float64."""
    (is_one,) = operands
    top, total = carried
    x = tl.abs(by_thread(load(pointers[0], mask), VECTOR, THREADS))
    powers = tl.where(is_one, tl.sum(x, 1), tl.sum(x * x, 1))
    return tl.maximum(top, tl.max(x, 1)), total + powers.to(tl.float64)


@triton.jit
def _power(part: tl.tensor, whole: tl.tensor, p: tl.tensor) -> tl.tensor:
    """(part / whole) ** p for part <= whole, taking 0 / 0 and inf / inf as 1."""
    return tl.where(part == whole, 1.0, tl.exp(p * tl.log(part / whole)))


@triton.jit
def _scaled_norm(x: tl.tensor, length: tl.tensor, p: tl.tensor, THREADS: tl.constexpr) -> tl.tensor:
    """For any finite p and any magnitudes: powers are taken in float64, of each element over the largest so far."""
    top = tl.zeros((THREADS,), tl.float64)
    total = tl.zeros((THREADS,), tl.float64)
    for start in range(0, length, THREADS):
        i = start + tl.arange(0, THREADS)
        size = tl.abs(load(x + i, i < length)).to(tl.float64)
        grows = size > top
        power = _power(tl.where(grows, top, size), tl.where(grows, size, top), p)
        total = tl.where(grows, total * power + 1, total + power)
        top = tl.where(grows, size, top)
    largest = tl.max(top, 0)
    total = tl.sum(total * _power(top, largest, p), 0)
    return tl.where(largest == 0, total * 0, largest * tl.exp(tl.log(total) / p))  # `total` carries any NaN


@triton.jit
def _norm(x: tl.tensor, length: tl.tensor, p: tl.tensor, TILE: tl.constexpr, THREADS: tl.constexpr) -> tl.tensor:
    """Orders 1, 2 and inf take a plain sum. Other orders, and values at the ends of the range, take the scaled norm."""
    p = scalar(p, tl.float64)
    result = tl.zeros((), tl.float64)
    is_right = (p == 1) | (p == 2) | (p == INF)
    if is_right:
        zeros = tl.zeros((THREADS,), tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32)
        tops, totals = sweep(_add_tile, (x,), length, (p == 1,), (zeros, zeros.to(tl.float64)), TILE, THREADS)
        top, total = tl.max(tops, 0), tl.sum(totals, 0)
        result = tl.where(p == 2, tl.sqrt(total), total)
        result = tl.where((p == INF) & (total == total), top, result)  # the max skips a NaN; the sum does not
        in_range = (top > 1 / _SAFE_RANGE) & (top < _SAFE_RANGE)
        is_right = in_range | (top == 0) | (top == INF) | (p == INF)
    if not is_right:
        result = _scaled_norm(x, length, p, THREADS)
    return result


@Kernel
def chunk_norm_kernel(
    items: Own, records: Own, first: tl.int32, chunk: tl.int32, norms: Own, p: tl.float64,
    DTYPE: tl.constexpr, TILE: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    record, offset, length = find_chunk(items, records, first, chunk)
    tl.store(norms + first + tl.program_id(0), _norm(column(record, 0, DTYPE) + offset, length, p, TILE, THREADS))


@Kernel
def total_norm_kernel(
    norms: Own, chunks: tl.int32, out: tl.tensor, p: tl.float64, scale: tl.float64, scale_tensor: tl.tensor,
    items: Own, records: Own, record_words: tl.int32, each: tl.tensor,
    TILE: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    """The first program writes the norm of the whole list to `out`. Any others each write one entry's to `each`."""
    entry, count = tl.program_id(0) - 1, chunks
    if entry >= 0:
        position, first, count = find_entry(items, chunks, records + entry * record_words, entry)
        norms, out = norms + first, each + position
    total = _norm(norms, count, p, TILE, THREADS) * either(scale, scale_tensor, tl.float64)
    tl.store(out, total.to(out.dtype.element_ty))


def norm(
    batch: Batch, p: float, scale: Scalar = 1.0, dtype: torch.dtype = torch.float64, each: Tensor | None = None
) -> Tensor:
    table, device, warps, tile = table_of(batch), batch.device, SHAPES.norm_warps, SHAPES.norm_tile
    norms = table.borrow(table.chunks, torch.float64)
    out = torch.empty((), dtype=dtype, device=device)
    table.launch(chunk_norm_kernel, warps, tile, 1, norms, float(p))
    total_norm_kernel.launch(
        device, (1 if each is None else 1 + table.entries, 1), warps,
        norms, table.chunks, out, float(p), *wide_arguments(scale),
        table.items, table.records, table.record_words, out if each is None else each, tile,
    )  # fmt: skip
    table.spare[table.chunks, torch.float64] = norms
    return out
