"""Gathers and checks the tensors of one AdamW step.

Nothing is remembered between steps: users move, cast, offload and replace state, and a stale pointer would be silent.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._backends.protocol import AdamWStep, Adjustment, Backend, Batch, Column
from .._core import distributed, modules, tensor_lists
from .._core.scalars import place
from .._core.tensor_lists import Plan, Signature
from ..clip._gradients import Gradients
from . import _adamw_state

_COLUMNS = ("the gradient of {}", "{}", "exp_avg of {}", "exp_avg_sq of {}", "residual of {}", "the average of {}")
_KEYS = (*_adamw_state.MOMENTS, "residual", "step")


def name(group: int) -> str:
    return f"param_groups[{group}]['params'][{{}}]"


class Group(NamedTuple):
    """The checked work of a parameter group."""

    first: int  # the position of its first parameter among all
    plan: Plan
    counts_of: Callable[[Batch], Batch]

    def run(self, adjustment: Adjustment, step: AdamWStep) -> None:
        if noise := adjustment.noise:
            shifted = noise._replace(first_position=self.first, starts=noise.starts and noise.starts[self.first :])
            adjustment = adjustment._replace(noise=shifted)

        def launch(backend: Backend, batch: Batch) -> None:
            backend.adamw_(batch, self.counts_of(batch), place(adjustment, batch.device), place(step, batch.device))

        self.plan.update(launch)


class Planner(NamedTuple):
    state: dict[Tensor, Any]  # the optimizer's, which is mended where it no longer fits
    sharded: bool
    noisy: bool
    backend: str | None

    def plan(
        self, grads: Column, params: Column, averages: Column, sizes: Sequence[int]
    ) -> tuple[Gradients, list[Group]]:
        """The columns run through all groups, which have these sizes. They hold None where there is no gradient."""
        bounds = list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))
        if not self.sharded and (whole := self._in_one_scan(grads, params, averages)):
            plan, counts = whole
            groups = [Group(a, plan.part(a, b), _always(counts.part(a, b))) for a, b in bounds]
            return Gradients(grads, self.backend, leading=plan), groups
        groups = [self._group(k, a, grads[a:b], params[a:b], averages[a:b]) for k, (a, b) in enumerate(bounds)]
        return Gradients(grads, self.backend), groups

    def _signature(self, group: int) -> Signature:
        return Signature(tuple(column.format(name(group)) for column in _COLUMNS), (False, *[True] * 5), self.noisy)

    def _in_one_scan(self, grads: Column, params: Column, averages: Column) -> tuple[Plan, Batch] | None:
        """The usual step, in which all tensors are regular and all state fits. None for any other."""
        states: list[Any] = modules.look_up(params, self.state.keys(), self.state.values(), {})
        try:  # dict.get at C speed: a comprehension takes twice as long
            *kept, counts = (list(map(dict.get, states, itertools.repeat(key))) for key in _KEYS)
            plan = tensor_lists.regular([grads, params, *kept, averages], self._signature(0), self.backend)
        except (TypeError, ValueError):  # a state that is no dict, or a refusal whose message would name group 0
            return None
        if (
            plan is None
            or plan.table.first_row is None
            or not all(itertools.starmap(_adamw_state.codes_fit, plan.table.kinds()))
        ):
            return None
        table = tensor_lists.scan([counts])
        if table is None or not table.holds_scalars_for(plan.table):
            return None
        return plan, Batch([counts], counts[table.first_row].device, table)

    def _group(self, k: int, first: int, grads: Column, params: Column, averages: Column) -> Group:
        def gather(fits: Callable[[Any, Tensor], bool]) -> tuple[list[Column], Column]:
            states = [{} if p is None else self._state_of(k, i, p, fits) for i, p in enumerate(params)]
            *kept, counts = ([state.get(key) for state in states] for key in _KEYS)
            columns = [grads, params, *kept, averages]
            return [list(map(distributed.local, column)) for column in columns] if self.sharded else columns, counts

        def counts_of(batch: Batch) -> Batch:
            own = [None if grad is None else count for grad, count in zip(batch.columns[0], counts, strict=False)]
            return tensor_lists.batch([own], batch.device, batch.table is not None)

        columns, counts = gather(_adamw_state.fits)
        if (plan := tensor_lists.regular(columns, self._signature(k), self.backend)) is None:
            columns, counts = gather(_adamw_state.fits_layout)
            plan = tensor_lists.thorough(columns, self._signature(k), self.backend)
        if any(dtype.itemsize < 4 for column in range(2, 6) for dtype in plan.dtypes(column)):
            raise TypeError(f"the state or the averages of param_groups[{k}] were cast to 16 bits, but must be float32")
        return Group(first, plan, counts_of)

    def _state_of(self, k: int, i: int, p: Tensor, fits: Callable[[Any, Tensor], bool]) -> dict[str, Any]:
        state = self.state[p]
        if state and (lost := [key for key in (*_adamw_state.MOMENTS, "step") if state.get(key) is None]):
            raise ValueError(f"the state of {name(k).format(i)} lacks {lost[0]!r}; clear it to start afresh")
        if not fits(state, p):
            state = self.state[p] = _adamw_state.made_for(p, state)
        return state


def _always(counts: Batch) -> Callable[[Batch], Batch]:
    return lambda _: counts
