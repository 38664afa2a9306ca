"""Gathers the tensors of a step into the columns that `Step` in protocol.py lists, and renews state that is stale."""

from __future__ import annotations

import operator
from array import array
from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any

from torch import Tensor

from .._backends.protocol import Attached, Column, kind_of
from .._core import distributed, memory
from .._core.tensor_lists import Scan, Signature
from . import _storage
from ._forms import RESIDUALS, all_keys, codes_key, scales_key
from ._parameters import Parameters
from ._rule import Group, Rule
from ._saving import as_live


class Columns:
    """Kept for as long as the parameters and the `shaping` of their groups stay the same. It holds no moment.

    Python checks a parameter's state once, and notes its kind: the dtypes of its tensors. From then on the extension's
    scan, which checks all memory on every step, only has to find the same kind.

    Attributes:
        slots: how many columns of slots there are. Those that no parameter uses at the end are left out.
    """

    def __init__(self, rule: Rule, parameters: Parameters, shaping: bytes) -> None:
        self.parameters, self.shaping, self._rule = parameters, shaping, rule
        self._counts: Column = [None] * len(parameters.tensors)  # the step counts that are known to share no memory
        self._lay_out(set())

    def _lay_out(self, used: set[str]) -> None:
        """Choose the columns for states that have these keys."""
        slots, self._used = list(self._rule.slots), used
        while slots and not used & {slots[-1].key, codes_key(slots[-1])}:
            slots.pop()
        options: list[Iterable[str]] = [*((slot.key, codes_key(slot)) for slot in slots), RESIDUALS]
        scales = [(scales_key(slot),) for slot in slots] if used.intersection(map(scales_key, slots)) else []
        self._keys = (*(tuple(key for key in keys if key in used) for keys in options), ("step",), *scales)
        self.slots, self._names = len(slots), [f"{key} of {{}}" for key in (*(slot.key for slot in slots), "residual")]
        self._kinds = array("q", [-1] * len(self.parameters.tensors)).tobytes()
        self._signatures: dict[tuple[bool, int, bool], Signature] = {}

    def scan(
        self, groups: Sequence[Group], state: MutableMapping[Tensor, Any],
        grads: Column, directions: Column | None, averages: list[Column], noisy: bool,
    ) -> Scan:  # fmt: skip
        scan, counts = self._scan(state, grads, directions, averages, noisy)
        if not all(map(operator.is_, counts, self._counts)):
            if self._separate_counts(groups, state, counts):
                scan, counts = self._scan(state, grads, directions, averages, noisy)
            self._counts = counts
        suspects = scan.odd
        for table in scan.tables:
            suspects = suspects + table.unfamiliar(scan.signature.typed, self._kinds)
        if not suspects:
            return scan
        if self._renew(groups, state, suspects, averages):
            scan, _ = self._scan(state, grads, directions, averages, noisy)
        kinds, typed = array("q", self._kinds), scan.columns[: scan.signature.typed]
        for i in suspects:
            kinds[i] = kind_of([column[i] if isinstance(column[i], Tensor) else None for column in typed])
        self._kinds = kinds.tobytes()
        return scan

    def _scan(
        self, state: MutableMapping[Tensor, Any],
        grads: Column, directions: Column | None, averages: list[Column], noisy: bool,
    ) -> tuple[Scan, Column]:  # fmt: skip
        parameters, end = self.parameters, self.slots + 1
        found = parameters.gather(state, self._keys)
        columns: list[Column] = [grads, parameters.tensors, *found[:end], *averages]
        scales: Sequence[Column] = found[end + 1 :]
        if directions is not None:
            columns.insert(2 + end, directions)
        if parameters.is_sharded:
            columns = [list(map(distributed.local, column)) for column in columns]
            scales = [list(map(distributed.local, column)) for column in scales]
        case = directions is not None, len(averages), noisy
        signature = self._signatures.get(case) or self._signature(*case)
        return Scan(columns, signature, Attached(found[end], scales)), found[end]

    def _separate_counts(self, groups: Sequence[Group], state: MutableMapping[Tensor, Any], counts: Column) -> bool:
        """Give each parameter a step count of its own, where several share one. Returns whether any did."""
        owners: dict[Any, Tensor] = {}
        shared = False
        for i, (p, count) in enumerate(zip(self.parameters.tensors, counts, strict=True)):
            address = count is not None and memory.is_addressable(count) and count.data_ptr()
            if address and owners.setdefault(address, p) is not p:
                group, name = groups[self.parameters.group(i)], self.parameters.label(i)
                own = as_live(name, state[p], p)
                _storage.fits(self._rule, group, p, own, name)  # raises for a state that has lost a part
                state[p], shared = _storage.made_for(self._rule, group, p, own), True
        return shared

    def _signature(self, has_directions: bool, averages: int, noisy: bool) -> Signature:
        typed = ("the gradient of {}", "{}", *self._names, *["the direction of {}"] * has_directions)
        names = (*typed, *["the average of {}"] * averages)
        written = (False, *[True] * (len(names) - 1))
        made = Signature(names, written, noisy, label=self.parameters.label, typed=len(typed))
        return self._signatures.setdefault((has_directions, averages, noisy), made)

    def _renew(
        self, groups: Sequence[Group], state: MutableMapping[Tensor, Any], positions: list[int], averages: list[Column]
    ) -> bool:
        """Give these parameters a state that fits them, with their old values. Returns whether to scan again."""
        rule, parameters, used, renewed = self._rule, self.parameters, set(self._used), False
        keys = all_keys(rule)
        for i in positions:
            p, name, group = parameters.tensors[i], parameters.label(i), groups[parameters.group(i)]
            if any(isinstance(average := column[i], Tensor) and average.element_size() < 4 for column in averages):
                raise TypeError(f"the average of {name} was cast to 16 bits, but must be float32")
            held = state.get(p, {})  # `ZeroRedundancyOptimizer` assigns a saved state as it is.
            if not _storage.fits(rule, group, p, own := as_live(name, held, p), name) or own is not held:
                own = state[p] = _storage.made_for(rule, group, p, own)
                renewed = True
            used.update(key for key in keys if own.get(key) is not None)
        if used == self._used:
            return renewed
        self._lay_out(used)
        return True
