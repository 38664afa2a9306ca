"""Notices when any of many dictionaries and lists has changed, far faster than reading them again.

An update needs thousands of tensors that live in a model's dictionaries. With a snapshot, the lists
of those tensors can be kept from step to step. Only which objects they are is kept: their memory is checked every time.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any, Protocol

from .._backends import extension


class Snapshot(Protocol):
    def holds(self) -> bool:
        """Whether every container still has the very same keys and values, in the same order."""


def take(containers: Iterable[Any]) -> Snapshot:
    """A snapshot of dictionaries and lists. It keeps their contents alive, and cannot be pickled or copied."""
    held = list(containers)
    if extension.module is not None and all(isinstance(container, dict | list) for container in held):
        return extension.module.Snapshot(held)
    return _PythonSnapshot(held)


class _PythonSnapshot:
    def __init__(self, containers: list[Any]) -> None:
        self._parts = [*containers, *(c.values() for c in containers if hasattr(c, "values"))]
        self._lengths, self._items = list(map(len, self._parts)), list(itertools.chain.from_iterable(self._parts))

    def holds(self) -> bool:
        items = itertools.chain.from_iterable(self._parts)
        return list(map(len, self._parts)) == self._lengths and all(map(operator.is_, items, self._items))
