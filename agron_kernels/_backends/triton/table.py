"""The tables through which one launch reaches a whole list of tensors. sweep.py reads them on the device.

Tensors are cut into chunks, one for each program. There are two int64 vectors:

    records   one for each entry of the list: its position, its number of elements, and the address of each tensor
    items     one for each chunk, grouped by dtype: (the offset of its record) << 32 | (its number within the tensor)
              and after those, one for each entry: (its first chunk) << 32 | (how many it has)

They are kept apart because gradients often get new addresses from one step to the next, while their sizes stay. The
records then have to be uploaded again, but they are the batch's layout just as it is, and nothing has to be built.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from ..protocol import CODE_BITS, KIND_BITS, KIND_COLUMNS, Batch
from .runtime import Kernel
from .shapes import SHAPES
from .uploads import Destination, destination, table_cache

POSITION, NUMEL, ADDRESSES = map(tl.constexpr, range(3))  # the fields of a record

_DTYPES = (None, tl.float32, tl.bfloat16, tl.float16, tl.int16, tl.int8, tl.uint8)  # as KERNEL_DTYPES


class Group(NamedTuple):
    """The chunks of one launch."""

    first: int
    chunks: int
    dtypes: tuple[Any, ...]  # of the leading columns; None where the entries hold None
    has_codes: bool  # whether any of those is int8


class Table(NamedTuple):
    destination: Destination
    items: Tensor
    records: Tensor
    entries: int
    record_words: int
    chunk: int  # the elements in a full chunk
    chunks: int
    groups: tuple[tuple[Group, ...], ...]  # groups[k] are the runs of chunks whose first k columns are alike
    spare: dict[tuple[int, torch.dtype], Tensor]

    def borrow(self, size: int, dtype: torch.dtype) -> Tensor:
        """Memory that passes results from one launch to the next. Allocating it costs as much as a launch.

        Put it into `spare` after the last launch that uses it. The next borrower is on the same stream, and so has to
        wait for that launch. Until then, another thread gets memory of its own.
        """
        found = self.spare.pop((size, dtype), None)
        return self.items.new_empty(size, dtype=dtype) if found is None else found

    def launch(self, kernel: Kernel, warps: int, tile: int, typed_columns: int, *args: Any) -> None:
        """Run a kernel that takes `(items, records, first, chunk, *args, *dtypes, TILE, THREADS)` on every chunk."""
        (device, _), items, records, _, _, chunk, _, groups, _ = self
        for first, chunks, dtypes, _ in groups[typed_columns]:
            kernel.launch(device, (chunks, 1), warps, items, records, first, chunk, *args, *dtypes, tile)


def table_of(batch: Batch) -> Table:
    """The batch's table, ready for kernels on the current stream. It never waits for the device."""
    if batch.kept is None:
        to, (sizes, records) = destination(batch.device), batch.layout()
        _, on_card, notes = table_cache.uploaded(records, to)
        cut = sizes, batch.attached is not None, SHAPES.chunk, SHAPES.most_chunks
        last_cut, table = notes.get("table", (None, None))
        if cut != last_cut:
            words = ADDRESSES.value + len(batch.columns) + len(batch.attached_columns)
            _, items, rest = table_cache.uploaded(sizes, to, _build_items, words, *cut[1:])
            table = Table(to, items, on_card, len(sizes) // 8, words, *rest)
            notes["table"] = cut, table
        batch.kept = table
    return batch.kept


def _build_items(
    sizes: bytes, record_words: int, visit_empty: bool, least_chunk: int, most_chunks: int
) -> tuple[np.ndarray, tuple[Any, ...]]:
    """The items, and the last fields of a `Table`. With `visit_empty`, a tensor without elements gets a program too."""
    words = np.frombuffer(sizes, np.int64)
    order = np.argsort(words % (1 << KIND_BITS), kind="stable")
    numel, kinds = np.divmod(words[order], 1 << KIND_BITS)

    chunk = least_chunk * max(1, -(-int(numel.sum()) // (least_chunk * most_chunks)))
    counts = np.maximum(-(-numel // chunk), visit_empty)
    firsts = np.concatenate([[0], counts.cumsum()])
    chunks = int(firsts[-1])
    items = np.repeat((order.astype(np.int64) * record_words << 32) - firsts[:-1], counts) + np.arange(chunks)
    spans = np.empty_like(counts)
    spans[order] = firsts[:-1] << 32 | counts
    groups = tuple(_groups(kinds, firsts, columns) for columns in range(KIND_COLUMNS + 1))
    return np.concatenate([items, spans]), (chunk, chunks, groups, {})


def _groups(kinds: np.ndarray, firsts: np.ndarray, columns: int) -> tuple[Group, ...]:
    present, leaders = np.unique(kinds >> KIND_BITS - CODE_BITS * columns, return_index=True)
    bounds = [*firsts[leaders].tolist(), int(firsts[-1])]
    shifts = range(CODE_BITS * (columns - 1), -1, -CODE_BITS)
    dtypes = [tuple(_DTYPES[(kind >> shift) % (1 << CODE_BITS)] for shift in shifts) for kind in present.tolist()]
    return tuple(
        Group(first, end - first, own, tl.int8 in own)
        for first, end, own in zip(bounds, bounds[1:], dtypes, strict=False)
        if end > first
    )
