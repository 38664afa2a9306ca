"""Dynamic loss scaling."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from ._core import checks
from ._core.fixed import FixedSettings

__all__ = ["LossScale"]

_STATE_VERSION = 1
_LARGEST = torch.finfo(torch.float32).max


class LossScale(FixedSettings):
    """A dynamic loss scale for `TrainStep`, which keeps float16 gradients from underflowing.

    The loss is multiplied by `value` before the backward pass, and the gradients are divided by it afterwards.

        after an overflow:                                value = max(minimum, value / factor)
        after `window` micro-batches without an overflow: value = value * factor, if float32 can hold that

    Args:
        init: the first value.
        factor: what the value is multiplied or divided by. It must be above 1.
        window: how many micro-batches in a row must pass without an overflow before the value grows.
        minimum: the smallest value. An overflow at this value gives a warning.

    Attributes:
        value: the current scale, a float.

    Example:
        >>> model, scale = nn.Linear(3, 1), ak.LossScale(init=1024.0)
        >>> step = ak.TrainStep(model, ak.AdamW(model.parameters()), loss_scale=scale)
        >>> step(torch.full((3,), torch.inf)).overflow, scale.value
        (True, 512.0)
    """

    _fixed = ("init", "factor", "window", "minimum")

    def __init__(self, init: float = 65536.0, factor: float = 2.0, window: int = 2000, minimum: float = 1.0) -> None:
        self._minimum = checks.number("minimum", minimum, checks.POSITIVE)
        self._factor = checks.number("factor", factor, checks.Interval(1.0, math.inf, "()"))
        self._window = checks.integer("window", window, 1)
        self.value = checks.number("init", init, checks.Interval(self._minimum, _LARGEST, "[]"))
        self._clean = 0
        self._stuck = False

    def update(self, overflow: bool) -> None:
        """Record whether one micro-batch overflowed, and adjust the value. `TrainStep` calls this itself."""
        stuck = overflow and self.value <= self._minimum
        if stuck and not self._stuck:
            checks.warn(f"gradients overflow at the minimum loss scale, {self._minimum:g}, so scale is not the cause")
        value, clean = self.value, self._clean + 1
        if overflow:
            value, clean = max(self._minimum, value / self._factor), 0
        elif clean >= self._window:
            value, clean = value * self._factor if value * self._factor <= _LARGEST else value, 0
        vars(self).update(value=value, _clean=clean, _stuck=stuck)  # One call, so that no interrupt splits it.

    def state_dict(self) -> dict[str, Any]:
        """The value, and the number of micro-batches since it last changed."""
        return {"version": _STATE_VERSION, "value": self.value, "clean": self._clean}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned. A bad state raises, and nothing is changed."""
        checks.state("LossScale", state, _STATE_VERSION, ("value", "clean"))
        value = checks.number("value", state["value"], checks.Interval(0.0, _LARGEST, "(]"))
        vars(self).update(value=value, _clean=checks.integer("clean", state["clean"], 0))
