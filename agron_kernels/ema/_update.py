"""One update of an EMA, in the stages that let an optimizer do most of it inside its own kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._backends.protocol import Column, Scalar
from .._core import modules
from .._core.scalars import place, widen
from ._averages import Averaging, is_averaged


class Pairs:
    """The tensors that a model holds now, each with its average. An EMA keeps this while neither side changes."""

    def __init__(self, averages: Sequence[Tensor], tensors: Sequence[Tensor], copied: Sequence[bool]) -> None:
        """`copied` marks the tensors whose average is just their latest value."""
        self.averages, self.tensors, self.copied = averages, tensors, copied
        self._last: _Split | None = None

    def split(self, parameters: tuple[Tensor, ...]) -> _Split:
        """Divide the pairs into those of these parameters and all others. The answer for the last tuple is kept."""
        if self._last is None or self._last.parameters is not parameters:
            places: list[Any] = modules.look_up(parameters, self.tensors, range(len(self.tensors)), None)
            averages = tuple(None if i is None else self.averages[i] for i in places)
            others = sorted(set(range(len(self.tensors))).difference(places))
            self._last = _Split(parameters, places, averages, self.grouped(others))
        return self._last

    def grouped(self, places: Iterable[int]) -> list[_Group]:
        """These pairs, in lists that one kernel launch can each serve."""
        groups = defaultdict(list)
        for i in places:
            groups[self.copied[i], is_averaged(self.tensors[i])].append(i)
        return [
            _Group(copied, [self.averages[i] for i in members], [self.tensors[i] for i in members])
            for (copied, _), members in groups.items()
        ]


class _Group(NamedTuple):
    copied: bool
    averages: list[Tensor]
    tensors: list[Tensor]


class _Split(NamedTuple):
    parameters: tuple[Tensor, ...]
    places: list[int | None]  # where each parameter is among the pairs
    averages: Column  # the average of each parameter, or None
    others: list[_Group]


class Schedule(NamedTuple):
    """When an EMA updates and by how much. The counts are 0-d int64 tensors, so that no device has to be waited for."""

    weight: Scalar  # 1 - decay, for the next update
    update_every: int
    num_updates: Tensor
    calls_since_update: Tensor


class Update:
    """One call of `EMA.update()`. Nothing is written before `finish`.

    An optimizer passes its `parameters`. Its kernel then moves `averages` by `weight`, right after it has stepped each
    parameter, and `finish` does the rest: buffers, and parameters that the optimizer does not own or did not step.
    """

    def __init__(
        self, pairs: Pairs, schedule: Schedule, parameters: tuple[Tensor, ...], backend: str | None, fetch: bool
    ) -> None:
        self._pairs, self._schedule, self._backend, self._fetch = pairs, schedule, backend, fetch
        self._split = pairs.split(parameters)
        self._rest: list[tuple[bool, Averaging]] = []
        self._plan(self._split.others)

    @property
    def averages(self) -> Column:
        """The average of each of the optimizer's parameters, or None where the EMA keeps none."""
        return self._split.averages

    @property
    def weight(self) -> Scalar:
        """How far those averages move if the step is taken. It is 0 on a call that `update_every` passes over."""
        weight, update_every, _, calls = self._schedule
        return weight if update_every == 1 else widen(calls == update_every - 1) * place(weight, calls.device)

    @property
    def counter(self) -> Tensor | None:
        """The count that the optimizer may advance in its kernel, by 1 if the step is taken. None if there is none."""
        return self._schedule.num_updates if self._schedule.update_every == 1 else None

    def take_back(self, positions: Iterable[int]) -> None:
        """The optimizer will not step the parameters at these positions, so `finish` must average them."""
        places = (self._split.places[i] for i in positions)
        self._plan(self._pairs.grouped(i for i in places if i is not None))

    def finish(self, stepped: Callable[[], Tensor] | None = None, counted: bool = False) -> None:
        """Update all averages that the optimizer has not, and the counts.

        Args:
            stepped: gives a 0-d boolean, and where that is false nothing changes. It is called only if it is needed.
            counted: the optimizer has advanced `counter`.
        """
        if counted and not self._rest:
            return
        weight, update_every, num_updates, calls = self._schedule
        due = None if stepped is None else stepped().to(num_updates.device)
        if update_every > 1:
            calls += 1 if due is None else due
            due = calls == update_every
            calls %= update_every
        if not counted:
            num_updates += 1 if due is None else due
        for copied, averaging in self._rest:
            averaging.apply(1.0 if copied else weight, due)

    def _plan(self, groups: list[_Group]) -> None:
        for copied, averages, tensors in groups:
            self._rest.append((copied, Averaging(averages, tensors, self._backend, fetch=self._fetch)))
