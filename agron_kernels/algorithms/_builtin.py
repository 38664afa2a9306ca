"""What the algorithms of this package share."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._core import checks, dispatch
from ..optim._frame import FusedOptimizer
from ._protocol import AlgorithmContext, BaseAlgorithm

IGNORED_LABEL = -100
REAL = checks.Interval(-math.inf, math.inf, "[)")  # for options that 0 or any negative value switches off

_STATE_VERSION = 1


class Builtin(BaseAlgorithm):
    """Adds a `backend` argument, and a version to the saved state. Agron's states have no version, and load too."""

    def __init__(self, backend: str | None, **config: Any) -> None:
        super().__init__(**config)
        dispatch.requested(backend)
        self.backend = backend

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs. For an algorithm without state, that is only the format's version."""
        return {"version": _STATE_VERSION}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned. A state from a newer release is refused."""
        checks.state(self.name, state, _STATE_VERSION, ())


def parameters_of(ctx: AlgorithmContext) -> list[Tensor]:
    """The model's parameters, and after them any others that the optimizer steps, such as a loss's temperature."""
    stepped = [p for group in getattr(ctx.optimizer, "param_groups", ()) for p in group["params"]]
    return list({id(p): p for p in (*ctx.model.parameters(), *stepped)}.values())


def parameters_if_any_gradient(ctx: AlgorithmContext) -> list[Tensor]:
    """The run's parameters, or an empty list if none of them has a gradient.

    Those without a gradient stay in the list, because the noise of a parameter depends on its position.
    """
    parameters = parameters_of(ctx)
    return parameters if any(p.grad is not None for p in parameters) else []


def was_skipped(ctx: AlgorithmContext) -> bool:
    """Whether a fused optimizer has refused its last step, for a spike or a gradient that is not finite."""
    return isinstance(ctx.optimizer, FusedOptimizer) and bool(ctx.optimizer.skipped)
