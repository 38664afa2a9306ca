"""What the eight algorithms of this package share."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from .._core import checks, dispatch
from ._protocol import BaseAlgorithm

IGNORED_LABEL = -100
REAL = checks.Interval(-math.inf, math.inf, "[)")  # for an option that any value up to 0 switches off

_STATE_VERSION = 1


class Builtin(BaseAlgorithm):
    """Takes a back end, and saves a version. Agron's own states have none, and load too."""

    def __init__(self, backend: str | None, **config: Any) -> None:
        super().__init__(**config)
        dispatch.requested(backend)
        self.backend = backend

    def state_dict(self) -> dict[str, Any]:
        return {"version": _STATE_VERSION}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        checks.state(self.name, state, _STATE_VERSION, ())
