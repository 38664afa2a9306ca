"""Refuses a setting that is assigned as an attribute, where only the constructor reads it."""

from __future__ import annotations

from typing import Any, ClassVar

_PACKAGE = __name__.partition(".")[0] + "."


class FixedSettings:
    """A base class whose `_fixed` lists such names. A user's subclass may use them for attributes of its own."""

    _fixed: ClassVar[tuple[str, ...]] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fixed and type(self).__module__.startswith(_PACKAGE):
            raise AttributeError(f"assigning {name} would have no effect; pass it to {type(self).__name__}()")
        super().__setattr__(name, value)
