"""How `TrainStep` runs a fused optimizer on gradients and settings of its own."""

from __future__ import annotations

import contextvars
from typing import Any, NamedTuple

import torch

from .._backends.protocol import Column, Scalar
from ..clip._noise import NoiseStream
from ._stabilisers import Stabilisers


class StepInput(NamedTuple):
    """What one step works on, in place of the parameters' `.grad` and the optimizer's own attributes."""

    grads: Column | None  # one for each parameter of each group, in order; None to read `.grad` after the hooks
    scale: Scalar  # the gradients are multiplied by this as they are read
    stabilisers: Stabilisers
    stream: NoiseStream | None


_current: contextvars.ContextVar[tuple[Any, StepInput] | None] = contextvars.ContextVar("step_input", default=None)


def step_on(optimizer: torch.optim.Optimizer, given: StepInput) -> None:
    """Call the public `step()`, which hooks, schedulers and subclasses wrap, and have it work on `given`.

    The input travels in a context of its own, so it is gone when the call ends, however that happens.
    """
    context = contextvars.copy_context()
    context.run(_current.set, (optimizer, given))
    context.run(optimizer.step)


def handed_to(optimizer: torch.optim.Optimizer) -> StepInput | None:
    """The input of the `step_on` that is running this optimizer, if there is one."""
    current = _current.get()
    return current[1] if current is not None and current[0] is optimizer else None
