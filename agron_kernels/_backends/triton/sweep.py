"""How a program of a list kernel finds its chunk in the table and walks through it."""

from __future__ import annotations

import triton
import triton.language as tl

from .elements import VECTOR_BYTES, address, vector_size
from .table import ADDRESSES, NUMEL, POSITION


@triton.jit
def find_chunk(items: tl.tensor, records: tl.tensor, first: tl.tensor, chunk: tl.tensor) -> tl.tuple:
    """A pointer to the record of this program's tensor, and the offset and length of its chunk in that tensor."""
    item = tl.load(items + first + tl.program_id(0))
    record = records + (item >> 32)
    offset = item.to(tl.int32).to(tl.int64) * chunk
    return record, offset, tl.minimum(tl.load(record + NUMEL) - offset, chunk).to(tl.int32)


@triton.jit
def find_entry(items: tl.tensor, chunks: tl.tensor, record: tl.tensor, entry: tl.tensor) -> tl.tuple:
    """The position of an entry, its first chunk and how many it has."""
    span = tl.load(items + chunks + entry)
    return tl.load(record + POSITION), (span >> 32).to(tl.int32), span.to(tl.int32)


@triton.jit
def column(record: tl.tensor, INDEX: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """A pointer to the start of the entry's tensor in this column."""
    return tl.load(record + ADDRESSES + INDEX).to(tl.pointer_type(dtype))


@triton.jit
def sweep(
    visit: tl.constexpr, columns: tl.tuple, length: tl.tensor, operands: tl.tuple, carried: tl.tuple,
    TILE: tl.constexpr, THREADS: tl.constexpr, lead: tl.tensor = 0, FUNCTION: tl.constexpr = None,
    GRAIN: tl.constexpr = 8,
) -> tl.tuple:  # fmt: skip
    """Visit tiles that cover `length` elements of each column, and return what the last visit has passed on:

        carried = visit(pointers, mask, start, operands, carried, FUNCTION, VECTOR, THREADS)

    Where all columns are aligned, the whole vectors go first, TILE elements at a time in 16-byte accesses. What is left
    goes element by element, still coalesced. With a `lead`, the tiles start that many masked elements early.
    """
    bits = 0
    for k in tl.static_range(len(columns)):
        bits |= address(columns[k]).to(tl.int32)
    # A multiple of GRAIN elements is whole vectors in each column. The compiler sees that, and masks by vectors.
    body = tl.where((lead == 0) & (bits % VECTOR_BYTES == 0), length, 0) // GRAIN * GRAIN

    VECTOR: tl.constexpr = min(vector_size(columns[0].dtype), TILE // THREADS)
    i = tl.arange(0, TILE)
    for start in range(0, body, TILE):
        # The alignment hint sticks to the value that it is given, so the loop below must not share that value.
        vectors = [tl.multiple_of(pointer + start, VECTOR_BYTES) + i for pointer in columns]
        carried = visit(vectors, i < body - start, start, operands, carried, FUNCTION, VECTOR, THREADS)
    for start in range(body - lead, length, 4 * THREADS):
        j = start + tl.arange(0, 4 * THREADS)
        mask = (j >= 0) & (j < length)
        carried = visit([pointer + j for pointer in columns], mask, start, operands, carried, FUNCTION, 1, THREADS)
    return carried
