"""Turns parallel lists of any tensors into the regular batches that back ends take.

Nearly every real list is regular already, and the extension proves that in one scan. Any other list takes the
thorough path, which names a bad tensor, drops repeats, splits by device and back end, and passes tensors with
odd strides through dense copies.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._backends import extension
from .._backends.protocol import TUNED_DTYPES, Backend, Batch, Column
from . import checks, dispatch, memory

_STAGED_ELEMENTS = 1 << 22  # how much of a list is held in dense copies at once, unless one tensor is larger

Row = tuple[Any, ...]
T = TypeVar("T")


class Signature(NamedTuple):
    """What an op does with its columns."""

    names: tuple[str, ...]  # each with a {} for the row
    written: tuple[bool, ...]
    row_major: bool = False  # noise follows the logical index, so memory order must be that order
    complete: bool = False  # None is an error
    fetch: bool = False  # a tensor that is only read may lie on another device


def batch(columns: Sequence[Column], device: torch.device, tuned: bool) -> Batch:
    """A batch of columns that are known to be regular."""
    table = extension.module.TensorTable(columns, False) if tuned and extension.module else None
    return Batch(columns, device, table)


def scan(columns: Sequence[Column], row_major: bool = False) -> Any:
    """The extension's table of these columns; None if they are not regular, or without the extension."""
    if extension.module is None:
        return None
    try:
        return extension.module.TensorTable(columns, row_major)
    except extension.module.Irregular:
        return None


class Plan:
    """Checked work: making a plan writes nothing, and running one raises no error about its input."""

    def __init__(self, columns: Sequence[Column], signature: Signature, table: Any = None) -> None:
        checks.not_jit_traced()
        self._columns = columns
        self._signature = signature
        self._direct: list[tuple[str, Batch]] = []
        self._staged: list[tuple[str, dict[int, Row]]] = []
        self.table = table  # the extension's, if the columns are regular

    def dtypes(self, column: int) -> set[torch.dtype]:
        if self.table is not None:
            return {TUNED_DTYPES[kind[column]] for kind in self.table.kinds() if kind[column] >= 0}
        return {t.dtype for t in self._tensors(column)}

    def part(self, begin: int, end: int, signature: Signature | None = None) -> Plan:
        """The plan of some rows, and of the signature's columns. This one must be from `regular`, and have a row."""
        (name, whole), signature = self._direct[0], signature or self._signature
        piece = whole.part(begin, end, len(signature.names))
        result = Plan(piece.columns, signature, piece.table)
        if piece.table.first_row is not None:
            result._direct.append((name, piece))
        return result

    def measure(self, primitive: Callable[[Backend, Batch], T]) -> list[T]:
        with torch.no_grad():
            return [primitive(dispatch.implementation(name), part) for name, part in self._batches(False)]

    def update(self, primitive: Callable[[Backend, Batch], None]) -> None:
        for column, written in enumerate(self._signature.written):
            if written and self.table is not None:  # kernels write behind autograd's back
                self.table.bump_versions(column)
            elif written:
                torch.autograd.graph.increment_version(self._tensors(column))
        with torch.no_grad():
            for name, part in self._batches(True):
                primitive(dispatch.implementation(name), part)

    def _tensors(self, column: int) -> list[Tensor]:
        rows = zip(self._columns[0], self._columns[column], strict=True)
        return [t for first, t in rows if first is not None and t is not None]

    def _batches(self, write_back: bool) -> Iterator[tuple[str, Batch]]:
        yield from self._direct
        for name, rows in self._staged:
            copies = {i: _densified(row, self._signature) for i, row in rows.items()}
            yield name, self._gather(name, copies)
            for i, row in rows.items() if write_back else ():
                for original, copy, written in zip(row, copies[i], self._signature.written, strict=True):
                    if written and copy is not original:
                        original.copy_(copy)

    def _gather(self, name: str, rows: dict[int, Row]) -> Batch:
        absent = (None,) * len(self._columns)
        columns = [list(column) for column in zip(*(rows.get(i, absent) for i in range(max(rows) + 1)), strict=True)]
        return batch(columns, next(iter(rows.values()))[0].device, name != "reference")


def plan(columns: Sequence[Column], signature: Signature, backend: str | None) -> Plan:
    return regular(columns, signature, backend) or thorough(columns, signature, backend)


def regular(columns: Sequence[Column], signature: Signature, backend: str | None) -> Plan | None:
    """The plan of lists that are one batch as they stand; None for all others."""
    name = dispatch.requested(backend)
    table = scan(columns, signature.row_major)
    if table is None or not table.is_disjoint() or (signature.complete and not table.complete):
        return None
    result = Plan(columns, signature, table)
    if (row := table.first_row) is not None:
        first = columns[0][row]
        name = dispatch.choose(name, first, signature.names[0].format(row))
        result._direct.append((name, Batch(columns, first.device, table)))
    return result


def thorough(columns: Sequence[Column], signature: Signature, backend: str | None) -> Plan:
    requested = dispatch.requested(backend)
    groups: dict[tuple[str, torch.device, bool], dict[int, Row]] = defaultdict(dict)
    seen, uses = set(), []
    for i, row in enumerate(zip(*columns, strict=True)):
        if row[0] is None and not signature.complete:
            continue
        present = [
            memory.Use(name.format(i), i, written, t)
            for name, written, t in zip(signature.names, signature.written, row, strict=True)
            if t is not None or signature.complete
        ]
        for use in present:
            _check(use, present[0], signature)
        if (key := tuple(map(memory.identity, row))) in seen:
            continue
        seen.add(key)
        uses += present
        names = {dispatch.choose(requested, use.tensor, use.name) for use in present if _beside(use.tensor, row)}
        tuned = all(use.tensor.dtype in TUNED_DTYPES for use in present)
        name = names.pop() if len(names) == 1 and tuned else "reference"
        fit = _beside if name == "reference" else lambda t, row: _fits(t, row, _model(row, signature))
        groups[name, row[0].device, all(fit(use.tensor, row) for use in present)][i] = row
    memory.check_disjoint(uses)

    result = Plan(columns, signature)
    for (name, _, direct), rows in groups.items():
        if direct:
            result._direct.append((name, result._gather(name, rows)))
        else:
            result._staged += [(name, piece) for piece in _pieces(rows)]
    return result


def _check(use: memory.Use, first: memory.Use, signature: Signature) -> None:
    name, t = use.name, use.tensor
    checks.instance(name, t, Tensor)
    if t.layout is not torch.strided or t.is_nested:
        raise TypeError(f"{name} must be dense, got a {'nested' if t.is_nested else t.layout} tensor")
    if not (t.is_floating_point() or t.is_complex()) or t.element_size() == 1:
        raise TypeError(f"{name} must be a floating-point tensor of 16 bits or more, got {t.dtype}")
    if t.is_complex() != first.tensor.is_complex():
        raise TypeError(f"{name} is {t.dtype}, but {first.name} is {first.tensor.dtype}")
    check_pair(first.name, first.tensor, name, t, signature.fetch)
    if use.written and memory.surely_overlaps_itself(t):
        raise ValueError(f"{name} is an expanded view whose elements share memory, so it cannot be updated in place")
    memory.check_storage(name, t)


def check_pair(first_name: str, first: Tensor, name: str, t: Tensor, any_device: bool) -> None:
    if t.shape != first.shape:
        raise ValueError(f"{name} has shape {tuple(t.shape)}, but {first_name} has {tuple(first.shape)}")
    if t.device != first.device and not any_device:
        raise ValueError(f"{name} is on {t.device}, but {first_name} is on {first.device}")


def _beside(t: Tensor, row: Row) -> bool:
    return t.device == row[0].device


def _model(row: Row, signature: Signature) -> Tensor | None:
    """The tensor whose memory order the row takes; None for row-major."""
    t = row[signature.written.index(True) if any(signature.written) else 0]
    return t if not signature.row_major and memory.is_dense(t) else None


def _fits(t: Tensor, row: Row, model: Tensor | None) -> bool:
    in_order = t.is_contiguous() if model is None else memory.same_order(t, model)
    return in_order and _beside(t, row) and not t.is_neg()


def _densified(row: Row, signature: Signature) -> Row:
    model = _model(row, signature)

    def copy(t: Tensor) -> Tensor:
        blank = row[0].new_empty(t.shape, dtype=t.dtype) if model is None else torch.empty_like(model, dtype=t.dtype)
        return blank.copy_(t)

    return tuple(t if t is None or _fits(t, row, model) else copy(t) for t in row)


def _pieces(rows: dict[int, Row]) -> Iterator[dict[int, Row]]:
    piece: dict[int, Row] = {}
    elements = 0
    for i, row in rows.items():
        if piece and elements + row[0].numel() > _STAGED_ELEMENTS:
            yield piece
            piece, elements = {}, 0
        piece[i] = row
        elements += row[0].numel()
    yield piece
