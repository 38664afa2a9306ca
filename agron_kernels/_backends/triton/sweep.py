"""How a program of a list kernel finds its chunk in the table and walks through it."""

from __future__ import annotations

import triton
import triton.language as tl

from .elements import VECTOR_BYTES, address, vector_size
from .runtime import THREADS
from .table import ADDRESSES, NUMEL

PLAIN_TILE = tl.constexpr(4 * THREADS)


@triton.jit
def find_chunk(table: tl.tensor, first: tl.tensor, chunk: tl.tensor) -> tl.tuple:
    """This program's tensor, as a pointer to its record, and the offset and length of the chunk in it."""
    item = tl.load(table + first + tl.program_id(0))
    record = table + (item >> 32)
    offset = item.to(tl.int32).to(tl.int64) * chunk
    return record, offset, tl.minimum(tl.load(record + NUMEL) - offset, chunk).to(tl.int32)


@triton.jit
def column(record: tl.tensor, INDEX: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return tl.load(record + ADDRESSES + INDEX).to(tl.pointer_type(dtype))


@triton.jit
def sweep(
    visit: tl.constexpr, columns: tl.tuple, length: tl.tensor, operands: tl.tuple, state: tl.tuple,
    TILE: tl.constexpr, lead: tl.tensor = 0,
) -> tl.tuple:  # fmt: skip
    """`state = visit(pointers, mask, start, operands, state, VECTOR)` over tiles that cover `length` elements.

    Where all columns are aligned, the whole vectors go first, TILE elements at a time in 16-byte accesses. What is left
    goes element by element, still coalesced. With a `lead`, tiles start that many masked elements early.
    """
    bits = 0
    for k in tl.static_range(len(columns)):
        bits |= address(columns[k]).to(tl.int32)
    # A multiple of 8 is whole vectors of any dtype. The compiler sees that, and so can mask a vector at a time.
    body = tl.where((lead == 0) & (bits % VECTOR_BYTES == 0), length, 0) // 8 * 8

    i = tl.arange(0, TILE)
    for start in range(0, body, TILE):
        # The hint sticks to the value it is given, so it must get one that the loop below does not share.
        vectors = [tl.multiple_of(pointer + start, VECTOR_BYTES) + i for pointer in columns]
        state = visit(vectors, i < body - start, start, operands, state, vector_size(columns[0].dtype))
    for start in range(body - lead, length, PLAIN_TILE):
        j = start + tl.arange(0, PLAIN_TILE)
        state = visit([pointer + j for pointer in columns], (j >= 0) & (j < length), start, operands, state, 1)
    return state
