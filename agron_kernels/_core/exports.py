"""Gives public classes and functions the name of their public module."""

from __future__ import annotations

import sys


def publish(module: str) -> None:
    """Make everything in the module's `__all__` say that it lives there.

    A pickle names a class by its `__module__`. With the public name in it, the private file can move.
    """
    namespace = vars(sys.modules[module])
    for name in namespace["__all__"]:
        namespace[name].__module__ = module
