"""What the row kernels share: how rows are dealt to programs, and how a logit is read.

Narrow rows go many to a program, as one tile. A wide row is cut into segments, one to a program,
which streams through it in 16-byte accesses. Where there are rows enough to fill the GPU, a segment is a whole row.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from .elements import INF, VECTOR_BYTES, address, only_if, vector_size
from .runtime import THREADS

LOG2_E = tl.constexpr(math.log2(math.e))

NARROW_WIDTHS = (16, 64, 256, 1024)  # each is a kernel to compile, so they are few
NARROW_TILE = 2048  # elements
WIDE_ACCESSES = tl.constexpr(4)  # 16-byte loads that a thread has in flight
MIN_PROGRAMS = tl.constexpr(256)  # about two for each multiprocessor of the largest GPUs

# Whole memory sectors, but no more than every PyTorch allocator aligns to. The head decides the order of the sums,
# which must not depend on where a tensor happened to be allocated.
_BODY_ALIGNMENT = tl.constexpr(64)


def is_narrow(logits: Tensor) -> bool:
    return logits.shape[2] <= NARROW_WIDTHS[-1]


def narrow_plan(*matrices: Tensor) -> tuple[tuple[int], dict[str, int]]:
    """The grid and the constants for narrow rows. Accesses are 16 bytes wide if every row of every matrix allows it."""
    outer, inner, width = matrices[0].shape
    columns = next(n for n in NARROW_WIDTHS if n >= width)
    vector = VECTOR_BYTES.value // matrices[0].element_size()
    if any(m.data_ptr() % VECTOR_BYTES.value or math.gcd(width, *strides(m)) % vector for m in matrices):
        vector = 1
    # With one column to an access, the compiler would spread the threads along the wrong axis of `narrow_tile`.
    rows = min(NARROW_TILE // columns, THREADS.value * vector // 2)
    return (-(-outer * inner // rows),), {"ROWS": rows, "COLUMNS": columns, "VECTOR": vector}


def wide_plan(logits: Tensor) -> tuple[tuple[int, int], int]:
    """The grid (rows, segments) and the length of a segment.

    The cut follows from the shape and not from the GPU, because it decides the order of the sums.
    """
    outer, inner, width = logits.shape
    tile = WIDE_ACCESSES.value * THREADS.value * VECTOR_BYTES.value // logits.element_size()
    wanted = -(-MIN_PROGRAMS.value // (outer * inner))
    segment = -(-width // (wanted * tile)) * tile
    return (outer * inner, -(-width // segment)), segment


def strides(matrix: Tensor) -> tuple[int, int]:
    """The two leading strides. That of a dimension of size 1 is arbitrary, and must not spoil the alignment."""
    outer, inner, _ = matrix.shape
    return matrix.stride(0) if outer > 1 else 0, matrix.stride(1) if inner > 1 else 0


@triton.jit
def row_offset(row: tl.tensor, inner: tl.tensor, outer_stride: tl.tensor, inner_stride: tl.tensor) -> tl.tensor:
    return row // inner * outer_stride + row % inner * inner_stride


@triton.jit
def is_kept(keep: tl.tensor, row: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return exists & (tl.load(keep + row, only_if(address(keep) != 0, exists), 1) != 0)


@triton.jit
def narrow_tile(width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr) -> tl.tuple:
    """This program's row numbers, the column numbers, and which of those exist.

    The tile is [accesses, rows, columns of one access]. Its last two axes hold one access for each thread, so all of a
    thread's elements lie in one row, and it does the work that a row needs (a division, a logarithm) only once.
    """
    STEP: tl.constexpr = THREADS // ROWS * VECTOR
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS // STEP)[:, None, None] * STEP + tl.arange(0, STEP)[None, None, :]
    return row, column, column < width.to(tl.int32) // VECTOR * VECTOR  # shows that no vector is masked in part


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
def peel(pointer: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Split a segment into a head, an aligned body of whole vectors, and a tail.

    Returns the lengths of head and body, and one tile of indices for head and tail together, to be masked by `length`.
    """
    VECTOR: tl.constexpr = vector_size(pointer.dtype)
    head_bytes = (-address(pointer) & (_BODY_ALIGNMENT - 1)).to(tl.int32)
    head = tl.minimum(head_bytes // (VECTOR_BYTES // VECTOR), length)
    body = (length - head) // VECTOR * VECTOR
    lane = tl.arange(0, THREADS)
    return head, body, tl.where(lane < head, lane, lane + body)


@triton.jit
def class_weights(weight: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """In the shape of `mask`, and 0 outside it."""
    if weight is None:  # noqa: SIM108
        w = tl.where(mask, 1.0, 0.0)
    else:
        w = tl.load(weight + tl.broadcast_to(column, mask.shape), mask, 0.0)
    return w


@triton.jit
def _tanh(y: tl.tensor) -> tl.tensor:
    """To a few ulp. The GPU's own tanh has 11 bits, and the softcap multiplies its error by 30 or 50."""
    s = y * y  # near 0 the quotient below cancels, so a polynomial, fitted on |y| < 0.625, stands in
    series = tl.fma(tl.fma(tl.fma(tl.fma(s, -0.005691936, 0.020626249), s, -0.053735305), s, 0.1333138), s, -0.3333328)
    e = tl.exp2(tl.abs(y) * (-2 * LOG2_E))
    far = (1 - e) / (1 + e)
    return tl.where(s < 0.625 * 0.625, tl.fma(y * s, series, y), tl.where(y < 0, -far, far))


@triton.jit
def capped(x: tl.tensor, softcap: tl.tensor) -> tl.tuple:
    """The logits after the softcap, if there is one, and its slope."""
    slope = 1.0
    if softcap is not None:
        tanh = _tanh(x * tl.div_rn(1.0, softcap))
        x = tl.where(x == -INF, x, softcap * tanh)
        slope = tl.fma(tanh, -tanh, 1.0)
    return x, slope
