"""What the row kernels share: how rows are assigned to programs, and how a logit is read.

A program takes many narrow rows at once, as one tile. It streams through a wide row in 16-byte accesses. If there are
too few wide rows to fill the GPU, each is cut into segments, and each segment gets a program of its own.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .elements import INF, VECTOR_BYTES, address, load, vector_size
from .functions import tanh
from .runtime import null
from .shapes import SHAPES

_NARROW_WIDTHS = (16, 64, 256, 1024)  # each is a kernel to compile, so there are few

# The main loop over a wide row starts at a multiple of this many bytes. That covers whole memory sectors, but is no
# more than every PyTorch allocator guarantees: the start decides the order of the sums, and that order must not depend
# on where a tensor happened to be allocated.
_BODY_ALIGNMENT = tl.constexpr(64)
_MOST_EDGE_ELEMENTS = tl.constexpr(64)  # before and after the main loop, rounded up to a power of two


class Tiling(NamedTuple):
    """How a kernel covers a matrix of logits."""

    is_wide: bool
    grid: tuple[int, int]  # for wide rows: the rows, and the segments of each
    warps: int
    rows: int
    layout: tuple[int, ...]  # the kernel's arguments `inner`, `outer_stride`, `inner_stride`, `rows` and `width`
    tile: tuple[int, ...]  # the kernel's last arguments: `segment` and LOADS, or ROWS, COLUMNS and VECTOR


def tiling_for(logits: Tensor, *others: Tensor) -> Tiling:
    """For a kernel that reads `logits`, and reads or writes other matrices of that size."""
    shape, strides, vector = logits.shape, row_strides(logits), VECTOR_BYTES.value // logits.itemsize
    rows, width = shape[:-1].numel(), shape[-1]
    layout = (shape[1] if len(shape) == 3 else rows, *strides, rows, width)

    if width > _NARROW_WIDTHS[-1]:
        # The cut depends on the shape of the logits and not on the GPU, because it decides the order of the sums.
        tile = SHAPES.wide_loads * 32 * SHAPES.wide_warps * vector
        segment = math.ceil(width / (math.ceil(SHAPES.wide_programs / rows) * tile)) * tile
        grid = rows, math.ceil(width / segment)
        return Tiling(True, grid, SHAPES.wide_warps, rows, layout, (segment, SHAPES.wide_loads))

    for matrix in (logits, *others):
        is_alike = matrix.itemsize == logits.itemsize and not matrix.data_ptr() % VECTOR_BYTES.value
        if not is_alike or math.gcd(width, *row_strides(matrix)) % vector:
            vector = 1
    threads, columns = 32 * SHAPES.narrow_warps, next(n for n in _NARROW_WIDTHS if n >= width)
    # Each thread needs at least one access, and works on one row only. Without vectors a row gets at least two threads,
    # since otherwise the compiler would spread the threads along the wrong axis of `narrow_tile`.
    tile = max(SHAPES.narrow_tile, threads * vector, columns)
    tile_rows = min(tile // columns, threads if vector > 1 else threads // 2)
    grid = math.ceil(rows / tile_rows), 1
    return Tiling(False, grid, SHAPES.narrow_warps, rows, layout, (tile_rows, columns, vector))


def row_strides(matrix: Tensor) -> tuple[int, int]:
    """The two strides of the rows. That of a dimension of size 1 is arbitrary, and must not look misaligned."""
    shape, strides = matrix.shape, matrix.stride()
    if len(shape) != 3:
        return 0, shape[-1]
    return strides[0] if shape[0] > 1 else 0, strides[1] if shape[1] > 1 else 0


def or_null(t: Tensor | None, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """An optional vector as the kernels take it: a null pointer needs no variant of its own."""
    return null(dtype, device) if t is None else t


@triton.jit
def optional(vector: tl.tensor, index: tl.tensor, mask: tl.tensor, default: tl.constexpr) -> tl.tensor:
    """`vector[index]`, or the default where the mask is false or the vector is null."""
    value = tl.full(mask.shape, default, vector.dtype.element_ty)
    if address(vector) != 0:
        value = tl.load(vector + index, mask, default)
    return value


@triton.jit
def row_offset(row: tl.tensor, inner: tl.tensor, outer_stride: tl.tensor, inner_stride: tl.tensor) -> tl.tensor:
    return row // inner * outer_stride + row % inner * inner_stride


@triton.jit
def kept_targets(
    keep: tl.tensor, target: tl.tensor, ignore_index: tl.tensor, row: tl.tensor, rows: tl.tensor
) -> tl.tuple:
    """Whether these rows exist and are kept, by the rule of `Loss`, and the target of each kept row or else -1.

    `keep` and `target` may be null.
    """
    kept, hit = row < rows, tl.full(row.shape, -1, tl.int64)
    if address(keep) != 0:
        kept = tl.load(keep + row, kept, 0) != 0
    if address(target) != 0:
        hit = tl.load(target + row, kept, -1)
        if address(keep) == 0:
            kept = kept & (hit != ignore_index)
            hit = tl.where(kept, hit, -1)
    return kept, hit


@triton.jit
def narrow_tile(
    width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr
) -> tl.tuple:
    """This program's row numbers, the column numbers, and which of those columns exist.

    The tile is [accesses, rows, columns of one access]. Its last two axes hold one access for each thread, so all of a
    thread's elements lie in one row, and it does the work that a row needs (a division, a logarithm) only once.
    """
    STEP: tl.constexpr = THREADS // ROWS * VECTOR
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS // STEP)[:, None, None] * STEP + tl.arange(0, STEP)[None, None, :]
    # The width is a multiple of VECTOR already. Rounding it tells the compiler that no vector is masked in part.
    return row, column, column < width.to(tl.int32) // VECTOR * VECTOR


@triton.jit
def narrow_pointers(matrix: tl.tensor, offset: tl.tensor, column: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    starts = matrix + offset
    if VECTOR > 1:
        starts = tl.multiple_of(starts, VECTOR_BYTES)
    return starts[None, :, None] + column


@triton.jit
def wide_segment(width: tl.tensor, segment: tl.tensor) -> tl.tuple:
    """This program's row number, first column and length."""
    first = tl.program_id(1).to(tl.int64) * segment
    return tl.program_id(0).to(tl.int64), first, tl.minimum(width - first, segment).to(tl.int32)


@triton.jit
def peel(pointer: tl.tensor, length: tl.tensor, THREADS: tl.constexpr) -> tl.tuple:
    """Split a segment into a head, an aligned body of whole vectors, and a tail.

    Returns the lengths of head and body, and one tile of indices for head and tail together, to be masked by `length`.
    """
    VECTOR: tl.constexpr = vector_size(pointer.dtype)
    head_bytes = (-address(pointer) & (_BODY_ALIGNMENT - 1)).to(tl.int32)
    head = tl.minimum(head_bytes // (VECTOR_BYTES // VECTOR), length)
    body = (length - head) // VECTOR * VECTOR
    lane = tl.arange(0, THREADS if THREADS > _MOST_EDGE_ELEMENTS else _MOST_EDGE_ELEMENTS)
    return head, body, tl.where(lane < head, lane, lane + body)


@triton.jit
def class_weights(weight: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The weights of these columns (ones if there are none), in the shape of `mask` and 0 outside it."""
    if weight is None:  # noqa: SIM108
        w = tl.where(mask, 1.0, 0.0)
    else:
        w = tl.load(weight + tl.broadcast_to(column, mask.shape), mask, 0.0)
    return w


@triton.jit
def shaped(x: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tuple:
    """The logits after the scale and the softcap, of which either may be None, and the slope of both."""
    slope = 1.0
    if scale is not None:
        x, slope = x * scale, scale
    if softcap is not None:
        t = tanh(x * tl.div_rn(1.0, softcap))
        x = tl.where(x == -INF, x, softcap * t)
        slope = tl.fma(t, -t, 1.0) * slope
    return x, slope


@triton.jit
def shaped_at(logits: tl.tensor, width: tl.tensor, column: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tuple:
    """`shaped` of one logit in each row, which is NaN if there is no such column. `logits` points at the rows."""
    inside = (column >= 0) & (column < width)
    return shaped(tl.where(inside, load(logits + column, inside), float("nan")), scale, softcap)


@triton.jit
def draft_shift(logits: tl.tensor, width: tl.tensor, hit: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tuple:
    """A draft of a row's gradient is `exp(x - shift) * slope`. The shift has to be known before the row is read, and
    near its max, so it is the target's logit. In a shard without the target it is the first logit."""
    return shaped_at(logits, width, tl.where((hit >= 0) & (hit < width), hit, 0), scale, softcap)


def shaping_arguments(scale: float, softcap: float | None) -> tuple[float | None, float | None]:
    """The arguments of `shaped`."""
    return None if scale == 1 else scale, softcap
