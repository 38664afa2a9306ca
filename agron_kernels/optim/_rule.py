"""What the frame has to know about an optimizer. Its arithmetic is in each back end's `rules` file, under its name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .._core.checks import Interval


class Slot(NamedTuple):
    """One number of state for each weight, such as a moment. It starts at 0."""

    key: str  # in `optimizer.state[p]`
    non_negative: bool = False


class Hyperparameter(NamedTuple):
    """One number that each parameter group sets."""

    name: str  # as the reference back end's rule takes it
    interval: Interval
    pair: tuple[str, int] | None = None  # the group's key and the index, for one of two numbers such as `betas`
    may_be_tensor: bool = False

    @property
    def key(self) -> str:
        """Its key in a parameter group."""
        return self.name if self.pair is None else self.pair[0]


class Rule(NamedTuple):
    name: str
    slots: tuple[Slot, ...]
    hyperparameters: tuple[Hyperparameter, ...]  # in the order in which the tuned back ends take them
    # A group from a PyTorch checkpoint may hold switches that change the formula. These are their harmless values.
    switches: Mapping[str, bool] = {}
    # Raises for a group that the rule cannot follow. It sees every group in which a switch has another value.
    check_switches: Callable[[Mapping[str, Any]], None] = lambda group: None
