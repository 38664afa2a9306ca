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
    """Put this package's eight algorithms in place of Agron's, in its registry and in all its modules.

    Call it before you build a trainer, and before you import algorithm classes from Agron. The trainer then also
    accepts instances from `agron_kernels.algorithms`. A second call does nothing.

    Example:
        >>> from agron_kernels.integrations import agron
        >>> agron.patch()  # doctest: +SKIP
    """
    try:
        registry = importlib.import_module(f"{_HOST}.algorithms").ALGORITHMS
    except ModuleNotFoundError as error:
        if (error.name or "").split(".")[0] != _HOST:  # Agron is installed, but one of its imports is not
            raise
        raise ModuleNotFoundError(
            f"patch() needs Agron, but {_HOST} is not installed. It is not on PyPI: put a checkout of "
            "github.com/Njap-png/Agron on the path, or train without it through agron_kernels.algorithms.fit",
            name=_HOST,
        ) from None
    # Agron accepts only instances of its own base class, and takes any other train_step than that class's for an
    # override. Inheriting from it meets both rules, also for users' subclasses and for instances that already exist.
    BaseAlgorithm.__bases__ = (importlib.import_module(f"{_HOST}.algorithms.base").BaseAlgorithm, DefaultStep)
    _originals.update(_install(registry, CLASSES))


def unpatch() -> None:
    """Give Agron its own algorithms back. A trainer that was built while it was patched keeps ours, and still runs.

    Example:
        >>> from agron_kernels.integrations import agron
        >>> agron.unpatch()  # does nothing if Agron is not patched
    """
    if _originals and (algorithms := sys.modules.get(f"{_HOST}.algorithms")):
        _install(algorithms.ALGORITHMS, _originals)
    _originals.clear()


def _install(registry: Mapping[str, dict[str, Any]], classes: Mapping[str, type]) -> dict[str, type]:
    """Put `classes` into Agron under their names, and return the classes that they have replaced."""
    replaced = {
        name: entry["class"] for name, entry in registry.items() if name in classes and entry["class"] != classes[name]
    }
    successors = {id(old): classes[name] for name, old in replaced.items()}
    # Each module that ran `from ... import GradientClip` holds its own reference, which must be replaced too.
    namespaces = [vars(module) for name, module in list(sys.modules.items()) if module and name.split(".")[0] == _HOST]
    for namespace in (*registry.values(), *namespaces):
        namespace.update({key: successors[id(value)] for key, value in namespace.items() if id(value) in successors})
    return replaced
