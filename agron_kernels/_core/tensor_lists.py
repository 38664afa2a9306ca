"""Turns parallel lists of any tensors into the batches that back ends take.

Each list is a column, and the tensors at one position are an entry. An entry is regular if its tensors are dense, have
one shape and memory order, and overlap nothing else. Nearly all are, and the extension proves that in one scan.
Only the odd entries take the slow path here, which names a bad tensor, drops repeats, chooses a back end for each, and
passes tensors with unusual strides through dense copies.

No check is remembered between calls, because a tensor's memory can move or be freed without notice.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import extension
from .._backends.protocol import KERNEL_DTYPES, Attached, Batch, Column
from . import atomic, checks, dispatch, memory
from .scalars import place_all
from .staging import Entries, Entry, Staging, fits_kernels

_COMPACT = (torch.int16, torch.int8, torch.uint8)


class Signature(NamedTuple):
    """What an op does with its columns."""

    names: tuple[str, ...]  # of each column in error messages, with a {} for the entry's label
    written: tuple[bool, ...]
    row_major: bool = False  # noise follows the logical index of an element, so memory must be in that order
    complete: bool = False  # None is an error
    fetch: bool = False  # a tensor that is only read may lie on another device
    label: Callable[[int], object] = str  # of the entry at a position
    typed: int = 2  # as in `Batch`. From the third on, these columns may hold the integers of compact state


@dataclasses.dataclass(slots=True, eq=False)
class Part:
    """Entries that one call of a primitive serves."""

    backend: str
    device: torch.device
    batch: Batch | None  # None if the entries first need dense copies
    odd: Entries  # empty if the extension's table has them


class Plan:
    """Checked work. Making a plan writes nothing, and running one raises no error about its input.

    Attributes:
        is_regular: whether no entry is odd.
    """

    def __init__(self, scan: Scan, parts: list[Part], staging: Staging | None) -> None:
        self.parts, self._scan, self._staging, self.is_regular = parts, scan, staging, not scan.odd

    @property
    def entries(self) -> int:
        """How many entries are present, repeats included."""
        return sum(map(len, self._scan.tables), len(self._scan.odd))

    def dtypes(self, column: int) -> set[torch.dtype]:
        """The dtypes that occur in this column, which must hold no None beside a tensor."""
        found: set[Any] = set()
        for table in self._scan.tables:
            for kind in table.kinds():
                found.add(KERNEL_DTYPES[kind[column]])
        for part in self.parts if self._scan.odd else ():
            found.update(entry[column].dtype for entry in part.odd.values())
        return found

    def update(self, primitive: str, *arguments: Any) -> None:
        """`run` on every part. Scalars that are tensors are first brought to each part's device."""
        work = {}
        for part in self.parts:
            work[part] = place_all(arguments, part.device)
        for part, placed in work.items():
            self.run(part, primitive, *placed)

    def run(self, part: Part, name: str, *arguments: Any) -> Any:
        """Call the back end's `name(batch, *arguments)` on one part. A name that ends in an underscore writes."""
        primitive, write = getattr(dispatch.implementation(part.backend), name), name[-1] == "_"
        batch, written = part.batch, self._scan.signature.written
        if write and part.odd:  # Kernels write through raw pointers, so autograd has to be told.
            tensors = (t for entry in part.odd.values() for t, flag in zip(entry, written, strict=True) if flag)
            torch.autograd.graph.increment_version([t for t in tensors if t is not None])
        elif write and batch is not None:
            batch.table.bump_versions(written)
        if batch is None:
            return atomic.without_grad(self._run_on_copies, part, primitive, arguments, write)
        if part.backend == "reference":
            return atomic.without_grad(primitive, batch, *arguments)
        return primitive(batch, *arguments)

    def collect(self, blank: Tensor, fill: Callable[[Part, Tensor], object]) -> Tensor:
        """Have `fill` write each part's positions of `blank`, which holds zeros, whatever device the part is on."""
        for part in self.parts:
            own = blank if part.device == blank.device else torch.zeros_like(blank, device=part.device)
            fill(part, own)
            if own is not blank:
                blank += own.to(blank.device)
        return blank

    def _run_on_copies(self, part: Part, primitive: Any, arguments: tuple[Any, ...], write: bool) -> Any:
        assert self._staging is not None
        copies = self._staging.copy_in(part.odd)
        result = primitive(self._scan.batch_of(copies, part.backend), *arguments)
        if write:
            self._staging.copy_back(part.odd, copies)
        return result


def scan_tables(columns: Sequence[Column], row_major: bool, attached: Attached | None) -> list[Any]:
    """The extension's tables of the regular entries, one for each device. Each lists the odd entries that it met."""
    tables = [extension.module.TensorTable.scan(columns, row_major, attached)]
    while elsewhere := tables[-1].elsewhere:
        tables.append(extension.module.TensorTable.scan(columns, row_major, attached, only=elsewhere))
    return tables


class Scan:
    """Lists whose regular entries have been found. A feature may look at the odd ones before it asks for the plan.

    Attributes:
        tables: the extension's tables, which hold the regular entries.
        odd: the positions of all other entries, in order. Without the extension, that is all of them.
    """

    def __init__(self, columns: Sequence[Column], signature: Signature, attached: Attached | None = None) -> None:
        self.columns, self.signature, self._attached = columns, signature, attached
        self.tables = [] if extension.module is None else scan_tables(columns, signature.row_major, attached)
        self.odd: list[int] = []
        for table in self.tables:
            self.odd += table.odd
            if signature.complete and table.has_none:  # the slow path names it
                self.tables = []
        if not self.tables:
            self.odd = [i for i, t in enumerate(columns[0]) if signature.complete or t is not None]
        elif self.odd:
            self._leave_out_neighbours()

    def _leave_out_neighbours(self) -> None:
        """A regular entry that lies in the memory of an odd one becomes odd too, so that the two are compared."""
        if any(self.tables):
            ranges = list(_address_ranges(column[i] for i in self.odd for column in self.columns))
            for table in self.tables:
                table.leave_out_overlaps(ranges)
        self.odd = sorted(i for table in self.tables for i in table.odd)

    def plan(self, backend: str | None) -> Plan:
        """Check the odd entries, choose the back ends, and allocate what the copies need."""
        checks.not_jit_traced()
        requested, signature = dispatch.requested(backend), self.signature
        parts, staging = self._odd_parts(requested) if self.odd else ([], None)
        for table in self.tables:
            if (i := table.first_position) is not None:
                first: Any = self.columns[0][i]
                batch = Batch(self.columns, first.device, table, self._attached, signature.typed)
                name = dispatch.usual_choice(requested, batch.device)
                name = name or dispatch.choose(requested, first, signature.names[0].format(signature.label(i)))
                if name == "reference" and (self.odd or len(self.tables) > 1):  # it reads the columns, not the table
                    batch = self.batch_of({i: self._entry(i) for i in table.positions}, name)
                    batch.table = table
                parts.append(Part(name, batch.device, batch, {}))
        return Plan(self, parts, staging)

    def batch_of(self, entries: Entries, backend: str) -> Batch:
        """A batch of just these entries, which are known to suit the back end."""
        columns: list[list[Any]] = [[None] * len(column) for column in self.columns]
        for i, entry in entries.items():
            for column, t in zip(columns, entry, strict=True):
                column[i] = t
        has_table = extension.module is not None and backend != "reference"
        table = extension.module.TensorTable(columns, False, self._attached) if has_table else None
        return Batch(columns, next(iter(entries.values()))[0].device, table, self._attached, self.signature.typed)

    def _entry(self, position: int) -> Entry:
        return tuple(column[position] for column in self.columns)

    def _odd_parts(self, requested: str | None) -> tuple[list[Part], Staging | None]:
        signature = self.signature
        groups: dict[tuple[str, torch.device, bool], Entries] = defaultdict(dict)
        seen, all_uses = set(), []
        for i in self.odd:
            entry = self._entry(i)
            uses = _checked_uses(i, entry, signature)
            identities = tuple(map(memory.identity, entry))
            if identities in seen:
                continue
            seen.add(identities)
            # A kernel may read the very tensor that it writes, since it treats each element on its own.
            outputs = {key for key, written in zip(identities, signature.written, strict=True) if written}
            all_uses += [use for use in uses if use.written or memory.identity(use.tensor) not in outputs]

            device = entry[0].device
            deciding = [use for use in uses if use.tensor.device == device and use.tensor.dtype not in _COMPACT]
            names = {dispatch.choose(requested, use.tensor, use.name) for use in deciding}
            is_tuned = len(names) == 1 and all(use.tensor.dtype in KERNEL_DTYPES for use in uses)
            name = names.pop() if is_tuned else "reference"
            if name == "reference":
                is_direct = all(use.tensor.device == device for use in uses)
            else:
                is_direct = fits_kernels(entry, signature.written, signature.row_major)
            groups[name, device, is_direct][i] = entry
        memory.check_disjoint(all_uses)

        parts, staging = [], Staging(signature.written, signature.row_major)
        for (name, device, is_direct), entries in groups.items():
            if is_direct:
                parts.append(Part(name, device, self.batch_of(entries, name), entries))
            else:
                parts += [Part(name, device, None, piece) for piece in staging.divide(entries)]
        staging.allocate()
        # The reference back end allocates as it goes. If memory runs out there, the other parts are still untouched.
        return sorted(parts, key=lambda part: part.backend != "reference"), staging


def gradients_of(parameters: Sequence[Tensor]) -> Column:
    """The `.grad` of each parameter. The extension reads it several times as fast as Python does."""
    if extension.module is None or torch.compiler.is_compiling():
        return [p.grad for p in parameters]
    return extension.module.gradients(parameters)


def plan(columns: Sequence[Column], signature: Signature, backend: str | None) -> Plan:
    return Scan(columns, signature).plan(backend)


def _address_ranges(tensors: Iterator[Any]) -> Iterator[tuple[int, int]]:
    for t in tensors:
        if memory.is_addressable(t) and t.layout is torch.strided:
            with contextlib.suppress(RuntimeError):  # it has no memory, and the checks will say so
                if t.numel():
                    yield memory.address_range(t)


def _checked_uses(position: int, entry: Entry, signature: Signature) -> list[memory.Use]:
    label = signature.label(position)
    uses = [
        memory.Use(name.format(label), position, written, t)
        for name, written, t in zip(signature.names, signature.written, entry, strict=True)
        if t is not None or signature.complete
    ]
    first, states = uses[0], list(map(id, entry[2 : signature.typed]))
    for name, _, written, t in uses:
        checks.instance(name, t, Tensor)
        if t.layout is not torch.strided or t.is_nested:
            raise TypeError(f"{name} must be dense, got a {'nested' if t.is_nested else t.layout} tensor")
        is_compact = t.dtype in _COMPACT and id(t) in states
        if not is_compact and (not (t.is_floating_point() or t.is_complex()) or t.element_size() == 1):
            raise TypeError(f"{name} must be a floating-point tensor of 16 bits or more, got {t.dtype}")
        if t.is_complex() != first.tensor.is_complex():
            raise TypeError(f"{name} is {t.dtype}, but {first.name} is {first.tensor.dtype}")
        check_pair(first.name, first.tensor, name, t, signature.fetch)
        if written and memory.surely_overlaps_itself(t):
            raise ValueError(
                f"{name} is an expanded view whose elements share memory, so it cannot be updated in place"
            )
        memory.check_storage(name, t)
    return uses


def check_pair(first_name: str, first: Tensor, name: str, t: Tensor, any_device: bool) -> None:
    """Refuse two tensors of an entry that differ in shape or, unless `any_device`, in their device."""
    if t.shape != first.shape:
        raise ValueError(f"{name} has shape {tuple(t.shape)}, but {first_name} has {tuple(first.shape)}")
    if t.device != first.device and not any_device:
        raise ValueError(f"{name} is on {t.device}, but {first_name} is on {first.device}")
