"""Keeps pickles of earlier releases loading, by answering to the private names that they contain.

When a private class or function that can end up in a pickle moves, add its old name here. When its attributes change,
give it a `__setstate__` that takes the old ones. tests/test_pickles.py holds both to the fixtures of each release.
"""

from __future__ import annotations

import functools
import pkgutil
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
# These import Transformers, so they are looked up only when a pickle asks for them.
_OLD_NAMES_OF_INTEGRATIONS = {
    "_causal_loss": {
        "CausalLoss": "_model_loss:ModelLoss",
        "_warn_if_bypassed": "_forward:keep_patched",
        "patch_loss": "_patch_loss:patch_loss",
    },
    "_deferred_logits": {"DeferringForward": "_forward:PatchedForward"},
}


def _look_up(places: dict[str, str], name: str) -> Any:
    if name not in places:
        raise AttributeError(name)
    return pkgutil.resolve_name(f"{__package__}.integrations.{places[name]}")


def install() -> None:
    lazy = {
        f"integrations.{old}": {"__getattr__": functools.partial(_look_up, places)}
        for old, places in _OLD_NAMES_OF_INTEGRATIONS.items()
    }
    for old, members in (_OLD_NAMES | lazy).items():
        name = f"{__package__}.{old}"
        vars(sys.modules.setdefault(name, ModuleType(name, __doc__))).update(members)
