"""The table through which one launch reaches a whole list of tensors. `sweep` reads it on the device.

Tensors are cut into chunks, one to a program. The table is one int64 vector:

    items     one for each chunk, grouped by dtype: (offset of its tensor's record) << 32 | (its number in the tensor)
    records   one for each tensor: row number, numel, start in the noise stream, then the address of each column
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ..protocol import Batch
from .runtime import launch, on_device

ROW, NUMEL, NOISE_START, ADDRESSES = map(tl.constexpr, range(4))  # the fields of a record

MIN_CHUNK = 1 << 14  # elements; enough that a program's look-ups are a few percent of what it reads
MAX_FULL_CHUNKS = 1 << 14  # beyond this the chunks grow, and the table does not

_DTYPES = (tl.float32, tl.bfloat16, tl.float16)  # by dtype code


class Group(NamedTuple):
    """The chunks of one launch."""

    first: int
    chunks: int
    dtypes: tuple[Any, ...]  # of the first two columns; any others are float32


class Table(NamedTuple):
    words: Tensor
    chunk: int  # elements in a full chunk
    chunks: int  # and so the offset of the first record
    records: int
    groups: tuple[Group, ...]

    def launch(self, function: Any, *args: Any) -> None:
        """Run a kernel that takes `(table, first, chunk, *args, *dtypes)` on every chunk."""
        for first, chunks, dtypes in self.groups:
            launch(function, self.words.device, (chunks,), self.words, first, self.chunk, *args, *dtypes)


class _Cache:
    """The tables used last. The bound is in bytes: a step may need one large table, or a small one a parameter."""

    ENTRY_BYTES = 1024  # beyond the words: the allocator's rounding, and Python's objects

    def __init__(self, limit: int) -> None:
        self._room = limit
        self._tables: OrderedDict[Hashable, Table] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Table | None:
        with self._lock:
            if (table := self._tables.get(key)) is not None:
                self._tables.move_to_end(key)
            return table

    def put(self, key: Hashable, table: Table) -> Table:
        with self._lock:
            if self._tables.setdefault(key, table) is table:
                self._room -= self._cost(table)
            while self._room < 0 and len(self._tables) > 1:
                self._room += self._cost(self._tables.popitem(last=False)[1])
        return table

    def _cost(self, table: Table) -> int:
        return table.words.nbytes + self.ENTRY_BYTES


_cache = _Cache(16 << 20)
_captured: list[tuple[Table, Tensor]] = []


def table_of(batch: Batch, noise_starts: Sequence[int] | None = None) -> Table:
    """The batch's table, ready for kernels on the current stream. Never waits for the device."""
    device = batch.device
    contents = (batch.layout(), len(batch.columns), None if noise_starts is None else tuple(noise_starts))
    with on_device(device):
        if _is_capturing(device):
            # The copy becomes a node of the graph. It has not run yet, so no other launch may use this table, and it
            # runs again on each replay, so its source must stay as it is.
            table, source = _upload(_build(*contents), device)
            _captured.append((table, source))
            return table
        # Each stream has tables of its own, so its order alone puts a kernel after the upload and before any reuse.
        key = (contents, device, _current_stream(device))
        return _cache.get(key) or _cache.put(key, _upload(_build(*contents), device)[0])


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _current_stream(device: torch.device) -> int:
    return 0 if device.type == "cpu" else triton.runtime.driver.active.get_current_stream(device.index)


def _upload(table: Table, device: torch.device) -> tuple[Table, Tensor]:
    """The table on the device, and the source of the copy, which PyTorch will not reuse while the copy is pending."""
    source = table.words if device.type == "cpu" else table.words.pin_memory()
    return table._replace(words=source.to(device, non_blocking=True)), source


def _build(layout: bytes, columns: int, noise_starts: tuple[int, ...] | None) -> Table:
    """In whole-array steps, because gradients often move and this then runs on every step."""
    rows = np.frombuffer(layout, np.int64).reshape(-1, 2 + 2 * columns)
    codes = rows[:, 3::2][:, :2]
    kinds = codes[:, 0] * len(_DTYPES) + codes[:, -1]
    order = np.argsort(kinds, kind="stable")
    rows, codes, kinds = rows[order], codes[order], kinds[order]

    number, numel = rows[:, 0], rows[:, 1]
    starts = np.zeros_like(number) if noise_starts is None else np.array(noise_starts, np.int64)[number]
    records = np.column_stack([number, numel, starts, rows[:, 2::2]])

    chunk = MIN_CHUNK * max(1, -(-int(numel.sum()) // (MIN_CHUNK * MAX_FULL_CHUNKS)))
    counts = -(-numel // chunk)
    firsts = np.concatenate([[0], counts.cumsum()])
    chunks = int(firsts[-1])
    offsets = chunks + records.shape[1] * np.arange(len(records))
    items = np.repeat((offsets << 32) - firsts[:-1], counts) + np.arange(chunks)

    _, leaders = np.unique(kinds, return_index=True)
    bounds = [*firsts[leaders].tolist(), chunks]
    groups = tuple(
        Group(first, end - first, tuple(_DTYPES[code] for code in pair))
        for first, end, pair in zip(bounds, bounds[1:], codes[leaders].tolist(), strict=False)
        if end > first
    )
    return Table(torch.from_numpy(np.concatenate([items, records.ravel()])), chunk, chunks, len(records), groups)
