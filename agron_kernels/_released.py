"""Keeps pickles of earlier releases loading, by answering to the private names that they contain.

When a private class or function that can end up in a pickle moves, add its old name here. When its attributes change,
give it a `__setstate__` that takes the old ones. tests/test_pickles.py holds both to the fixtures of each release.
"""

from __future__ import annotations

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from . import losses
from ._core.dispatch import backend_for
from ._core.modules import Slot
from .accumulate._gradient_sums import GradientSums
from .accumulate._window import Window
from .algorithms import GradientClip, GradientNoise
from .clip._noise import NoiseStream
from .ema._functions import _multi_avg

_OLD_NAMES: dict[str, dict[str, Any]] = {
    "_dispatch": {"backend_for": backend_for},
    "_gradient_sums": {"GradientSums": GradientSums},
    "_modules": {"Outline": SimpleNamespace, "Slot": Slot},  # an EMA discards its outline when it is loaded
    "_noise": {"NoiseStream": NoiseStream},
    "_window": {"Window": Window},
    "algorithms._clip_and_noise": {"GradientClip": GradientClip, "GradientNoise": GradientNoise},
    "ema": {"_multi_avg": _multi_avg},
    "linear_loss": {name: getattr(losses, name) for name in losses.__all__ if name.lower().startswith("linear")},
}


def install() -> None:
    for old, members in _OLD_NAMES.items():
        name = f"{__package__}.{old}"
        vars(sys.modules.setdefault(name, ModuleType(name, __doc__))).update(members)
