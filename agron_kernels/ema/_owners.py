"""Who moves an EMA. It moves once for each step of its model, so whatever would move it a second time is refused."""

from __future__ import annotations

import gc
import itertools
import weakref
from typing import Any


class Owners:
    """The optimizers and steps that have had one EMA as their `ema`. Each counts for as long as it still has it."""

    def __init__(self) -> None:
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def add(self, owner: Any) -> None:
        self._seen[id(owner)] = owner

    def refuse_any(self, ema: object) -> None:
        """For a call of `update()` by the user."""
        if self._holding(ema) and self._holding(ema, collect=True):
            kind = type(self._holding(ema)[0]).__name__
            raise RuntimeError(
                f"this EMA moves in each step of the {kind} that was given it, so update() would move it a second "
                "time; leave out the call or, if that one no longer steps, set its `ema` to None"
            )

    def refuse_shared_step(self, ema: object) -> None:
        """Owners that share a parameter take turns, and each turn is a step. Those that share none split one step."""
        if len(self._seen) > 1 and _split_a_step(self._holding(ema)) and _split_a_step(self._holding(ema, True)):
            raise RuntimeError(
                "this EMA is given to optimizers of different parameters, so it would move several times a step; give "
                "it only to the one that steps last, which averages the whole model, and set the others' `ema` to None"
            )

    def _holding(self, ema: object, collect: bool = False) -> list[Any]:
        if collect:  # An owner that the program has dropped may linger in a reference cycle.
            gc.collect()
        return [owner for owner in list(self._seen.values()) if any(held is ema for held in emas_of(owner))]


def emas_of(owner: Any) -> tuple[Any, ...]:
    held = owner.ema
    return () if held is None else tuple(held) if isinstance(held, list | tuple) else (held,)


def _split_a_step(owners: list[Any]) -> bool:
    if len(owners) < 2:
        return False
    groups = (getattr(getattr(owner, "optimizer", owner), "param_groups", ()) for owner in owners)
    stepped = [{id(p) for group in own for p in group["params"]} for own in groups]
    return any(a and b and a.isdisjoint(b) for a, b in itertools.combinations(stepped, 2))
