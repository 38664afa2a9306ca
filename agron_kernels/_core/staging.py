"""Dense copies of the tensors that a kernel cannot take as they are, such as views with gaps.

The copies are made a piece of the list at a time, in scratch memory that is allocated before any kernel runs. So the
extra memory is bounded, and running out of it changes nothing.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import memory

Entry = tuple[Any, ...]
"""The tensors at one position of an op's parallel lists. Any but the first may be None."""

Entries = dict[int, Entry]
"""Entries by their position."""

_PIECE_ELEMENTS = 1 << 21  # how much of each list is copied at once, unless one tensor is larger
_ALIGNMENT = 64  # bytes

_Area = tuple[torch.device, int, torch.dtype]  # the scratch memory for one column's tensors of one dtype


def _model(entry: Entry, written: Sequence[bool], row_major: bool) -> Tensor | None:
    """The tensor whose memory order all of the entry must take. None stands for row-major order."""
    t = entry[written.index(True) if any(written) else 0]
    return t if not row_major and memory.is_dense(t) else None


def _misfits(entry: Entry, model: Tensor | None) -> Iterator[int]:
    """The columns whose tensor needs a copy."""
    for column, t in enumerate(entry):
        if t is not None:
            in_order = t.is_contiguous() if model is None else memory.same_order(t, model)
            if not in_order or t.device != entry[0].device or t.is_neg():
                yield column


def fits_kernels(entry: Entry, written: Sequence[bool], row_major: bool) -> bool:
    """Whether a tuned back end can take this entry without copies."""
    return next(_misfits(entry, _model(entry, written, row_major)), None) is None


class Staging:
    """Call `divide` for all entries that need copies, then `allocate`, and then `copy_in` for one piece at a time."""

    def __init__(self, written: Sequence[bool], row_major: bool) -> None:
        self._written, self._row_major = written, row_major
        self._needed: Counter[_Area] = Counter()
        self._scratch: dict[_Area, Tensor] = {}

    def divide(self, entries: Entries) -> list[Entries]:
        """Cut these entries into pieces, and note how much scratch memory the largest needs."""
        pieces: list[Entries] = []
        room = 0
        for i, entry in entries.items():
            if not pieces or entry[0].numel() > room:
                pieces.append({})
                room = _PIECE_ELEMENTS
            pieces[-1][i] = entry
            room -= entry[0].numel()
        for piece in pieces:
            self._needed |= self._lay_out(piece)[1]
        return pieces

    def allocate(self) -> None:
        for (device, column, dtype), size in self._needed.items():
            self._scratch[device, column, dtype] = torch.empty(size, dtype=dtype, device=device)

    def copy_in(self, piece: Entries) -> Entries:
        """The piece with dense copies in place of its unsuitable tensors. They last until the next call."""
        copies = {i: list(entry) for i, entry in piece.items()}
        for i, area, offset, model in self._lay_out(piece)[0]:
            t = piece[i][area[1]]
            flat = self._scratch[area][offset : offset + t.numel()]
            blank = flat.view(t.shape) if model is None else flat.as_strided(t.shape, model.stride())
            copies[i][area[1]] = blank.copy_(t)
        return {i: tuple(entry) for i, entry in copies.items()}

    def copy_back(self, piece: Entries, copies: Entries) -> None:
        for i, entry in piece.items():
            for original, copy, written in zip(entry, copies[i], self._written, strict=True):
                if written and copy is not original:
                    original.copy_(copy)

    def _lay_out(self, piece: Entries) -> tuple[list[tuple[int, _Area, int, Tensor | None]], Counter[_Area]]:
        """Where each copy of a piece goes, and how many elements of each area they fill."""
        places, used = [], Counter[_Area]()
        for i, entry in piece.items():
            model = _model(entry, self._written, self._row_major)
            for column in _misfits(entry, model):
                t = entry[column]
                area, step = (entry[0].device, column, t.dtype), _ALIGNMENT // t.element_size()
                places.append((i, area, used[area], model))
                used[area] += max(1, -(-t.numel() // step)) * step
        return places, used
