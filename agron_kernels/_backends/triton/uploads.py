"""Gets small tables of 64-bit words from the host to the device, without waiting and without repeating an upload."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from .. import extension
from .runtime import on_device


class _Upload(NamedTuple):
    data: bytes  # what it was made from
    words: Tensor
    notes: Any


Builder = Callable[..., tuple[np.ndarray, Any]]
"""Turns some bytes and further arguments into the words to upload, and any notes to keep beside them."""


Destination = tuple[torch.device, int | None]
"""A device and its current stream. None in place of the stream means that a CUDA graph is being captured."""


def _as_they_are(data: bytes) -> tuple[np.ndarray, dict[str, Any]]:
    """The notes are for the caller to fill."""
    return np.frombuffer(bytearray(data), np.int64), {}


class Cache:
    """The uploads that were used last. The bound is in bytes, as a step may need one large table or many small ones.

    It leaves out what an upload's notes hold, such as a table's scratch memory, which is of about the same size.
    """

    ENTRY_BYTES = 1024  # what an upload costs beyond its words: the allocator's rounding, and Python's objects

    def __init__(self, limit: int) -> None:
        self._limit = self._room = limit
        self._uploads: OrderedDict[Hashable, _Upload] = OrderedDict()
        self._lock = threading.RLock()
        self._newest: Any = None, None  # the last item of `_uploads`, without its digest

    def __len__(self) -> int:
        return len(self._uploads)

    def clear(self) -> None:
        with self._lock:
            self._uploads.clear()
            self._room, self._newest = self._limit, (None, None)

    def uploaded(self, data: bytes, to: Destination, build: Builder = _as_they_are, *arguments: Hashable) -> _Upload:
        """The upload of these bytes, or of `build(data, *arguments)`. It is made only if no equal one is at hand."""
        device, stream = to
        if stream is None:
            # The copy becomes a node of the CUDA graph. It has not run yet, so no other launch may use its result.
            # Nothing is kept: each replay copies again, and PyTorch never reuses pinned memory that a capture has read.
            return _upload(build, data, arguments, device)
        # Each stream has uploads of its own, so its order alone puts a kernel after the copy and before any reuse.
        purpose, (last_purpose, found) = (build, arguments, to), self._newest
        if purpose == last_purpose and found.data == data:
            return found
        key = extension.module.digest(data) if extension.module else hash(data), purpose
        with self._lock:
            found = self._uploads.get(key)
            if found is not None and found.data == data:
                self._uploads.move_to_end(key)
                self._newest = purpose, found
                return found
            upload = _upload(build, data, arguments, device)
            self._room += self._cost(self._uploads.pop(key, None)) - self._cost(upload)
            self._uploads[key], self._newest = upload, (purpose, upload)
            while self._room < 0 and len(self._uploads) > 1:
                self._room += self._cost(self._uploads.popitem(last=False)[1])
            return upload

    def _cost(self, upload: _Upload | None) -> int:
        return 0 if upload is None else upload.words.nbytes + self.ENTRY_BYTES


table_cache = Cache(16 << 20)
settings_cache = Cache(256 << 10)  # apart, because a learning-rate schedule makes a new upload on every step


def _upload(build: Builder, data: bytes, arguments: tuple[Any, ...], device: torch.device) -> _Upload:
    """The source of the copy is pinned, so PyTorch will not reuse it while the copy is pending."""
    words, notes = build(data, *arguments)
    on_card = torch.from_numpy(words)
    if device.type != "cpu":
        with on_device(device):
            on_card = on_card.pin_memory().to(device, non_blocking=True)
    return _Upload(data, on_card, notes)


def destination(device: torch.device) -> Destination:
    if device.index is None:  # the CPU, under Triton's interpreter or a simulator
        return device, 0
    driver = triton.runtime.driver.active
    if device.index != driver.get_current_device():
        with on_device(device):
            return destination(device)
    is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return device, None if is_capturing else driver.get_current_stream(device.index)
