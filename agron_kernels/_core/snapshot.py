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
    """A snapshot of lists, and of dictionaries with names as keys. It keeps their contents alive and has no pickle."""
    held = list(containers)
    if extension.module is not None and all(isinstance(container, dict | list) for container in held):
        return extension.module.Snapshot(held)
    return _PythonSnapshot(held)


class _PythonSnapshot:
    """Also serves the tables of TorchScript modules, which offer only `keys()` and `values()`, each as a new list."""

    def __init__(self, containers: list[Any]) -> None:
        self._lists = [container for container in containers if isinstance(container, list)]
        self._tables = [container for container in containers if not isinstance(container, list)]
        self._layout, self._values = self._read()

    def holds(self) -> bool:
        layout, values = self._read()
        return layout == self._layout and all(map(operator.is_, values, self._values))

    def _read(self) -> tuple[list[Any], list[Any]]:
        layout = [*map(len, self._lists), *(list(table.keys()) for table in self._tables)]
        return layout, list(itertools.chain(*self._lists, *(table.values() for table in self._tables)))
