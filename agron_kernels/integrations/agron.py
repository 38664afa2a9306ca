"""Makes Agron's trainer use the algorithms of this package."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from typing import Any

from ..algorithms._protocol import BaseAlgorithm, DefaultStep
from ..algorithms._registry import CLASSES

__all__ = ["patch", "unpatch"]

_HOST = "agron_nets"
_originals: dict[str, type] = {}


def patch() -> None:
    """Put our eight algorithms in place of Agron's, in its registry and wherever its modules name them.

    Call it before building a trainer, and before importing algorithm classes from Agron. The trainer then also takes
    instances from `agron_kernels.algorithms`. A second call does nothing.
    """
    try:
        registry = importlib.import_module(f"{_HOST}.algorithms").ALGORITHMS
    except ModuleNotFoundError as error:
        if (error.name or "").split(".")[0] != _HOST:  # it is there, but something that it imports is not
            raise
        raise ModuleNotFoundError(
            f"patch() needs Agron, but {_HOST} is not installed. It is not on PyPI: put a checkout of "
            "github.com/Njap-png/Agron on the path, or train without it through agron_kernels.algorithms.fit",
            name=_HOST,
        ) from None
    # Agron takes only instances of its own base class, and counts any train_step but that class's as a driver.
    # Inheriting from it settles both, for users' subclasses and for instances that exist already too.
    BaseAlgorithm.__bases__ = (importlib.import_module(f"{_HOST}.algorithms.base").BaseAlgorithm, DefaultStep)
    _originals.update(_install(registry, CLASSES))


def unpatch() -> None:
    """Give Agron its own algorithms back. A trainer that was built in between keeps ours, and still runs."""
    if _originals and (algorithms := sys.modules.get(f"{_HOST}.algorithms")):
        _install(algorithms.ALGORITHMS, _originals)
    _originals.clear()


def _install(registry: Mapping[str, dict[str, Any]], classes: Mapping[str, type]) -> dict[str, type]:
    """Returns the classes that these have replaced."""
    replaced = {
        name: entry["class"] for name, entry in registry.items() if name in classes and entry["class"] != classes[name]
    }
    successors = {id(old): classes[name] for name, old in replaced.items()}
    # Each `from ... import GradientClip` has made a reference of its own.
    namespaces = [vars(module) for name, module in list(sys.modules.items()) if module and name.split(".")[0] == _HOST]
    for namespace in (*registry.values(), *namespaces):
        namespace.update({key: successors[id(value)] for key, value in namespace.items() if id(value) in successors})
    return replaced
