"""Reads and checks the hyperparameters of all parameter groups. A scheduler may change them between steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._backends import extension
from .._backends.protocol import GroupSettings, Scalar
from .._core import checks
from .._core.scalars import place
from ._forms import STATE_DTYPES
from ._rule import Choice, Group, Hyperparameter, Rule

_WHOLE_STEP_OPTIONS = ("max_norm", "clip", "skip", "noise_std", "ema", "generator", "backend")
"""The constructor's options that hold for all groups together."""

_FRAME_SETTINGS = (Choice("maximize"), Choice("state_dtype", "float32", STATE_DTYPES))  # as in protocol.py

# A schedule that ends at 0 can overshoot it by a rounding error, as `LinearLR(end_factor=0)` does.
_ROUNDING_ERROR = 1e-12


class Reader:
    """The extension reads the groups that hold plain numbers in range. Python reads the others, and names the fault."""

    def __init__(self, rule: Rule) -> None:
        self._rule, self._settings = rule, (*_FRAME_SETTINGS, *rule.settings)
        self._names = tuple(setting.name for setting in self._settings)
        self._shaping = None if rule.shaping is None else self._names.index(rule.shaping)
        self._fast = None
        if extension.module is not None:
            switches = {**rule.switches, **dict.fromkeys(_WHOLE_STEP_OPTIONS, object()), "differentiable": False}
            self._fast = extension.module.GroupReader(list(map(_field, self._settings)), switches)

    def read(self, groups: list[dict[str, Any]], group_of: bytes, options: Callable[[], Group]) -> GroupSettings:
        """`options` gives those of the `_WHOLE_STEP_OPTIONS` that a group may repeat, with their values."""
        width = len(self._names)
        if self._fast is not None and isinstance(groups, list):
            values, unread = self._fast.read(groups)
        else:
            values, unread = bytes(8 * width * len(groups)), range(len(groups))
        if not unread:
            return GroupSettings(self._names, values, {}, group_of)
        found = {i: x for k in unread for i, x in enumerate(self.checked(groups[k], options()), k * width)}
        tensors = {i: x for i, x in found.items() if isinstance(x, Tensor)}
        numbers = {i: x for i, x in found.items() if not isinstance(x, Tensor)}
        return GroupSettings(self._names, values, tensors, group_of).with_numbers(numbers)

    def checked(self, group: Group, options: Group) -> Sequence[Scalar]:
        """The settings of one group, in the kernels' order."""
        self._rule.check_group(group)
        for key in filter(group.__contains__, _WHOLE_STEP_OPTIONS):
            if key not in options or not _is_same(group[key], options[key]):
                raise ValueError(
                    f"{key} is one setting for the whole optimizer; pass it there, not in a parameter group"
                )
        refuse_differentiable(group.get("differentiable"))
        return [_chosen(s, group) if isinstance(s, Choice) else _checked(s, group) for s in self._settings]

    def shaping(self, settings: GroupSettings) -> bytes:
        """All in these settings that decides which state a parameter has. Equal bytes mean equal forms."""
        values, width = memoryview(settings.values).cast("d"), len(self._names)
        state_dtypes = values[1::width].tobytes()
        return (
            state_dtypes if self._shaping is None else state_dtypes + bytes(map(bool, values[self._shaping :: width]))
        )


def refuse_differentiable(differentiable: Any) -> None:
    if differentiable:
        raise ValueError("differentiable=True is not supported: autograd cannot see inside the fused step")


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (not torch.is_tensor(a) and not torch.is_tensor(b) and a == b)


def drop_step_options(groups: Sequence[dict[str, Any]]) -> None:
    """Remove from stored groups what only the constructor decides, and what `Reader` would therefore refuse."""
    for group in groups:
        for key in _WHOLE_STEP_OPTIONS:
            group.pop(key, None)
        if "differentiable" in group:
            group["differentiable"] = False


def placed(settings: GroupSettings, device: torch.device) -> GroupSettings:
    """The settings with each tensor on `device`, or as a number where it lay on the CPU."""
    if not settings.tensors:
        return settings
    moved: dict[int, Any] = {i: place(tensor, device) for i, tensor in settings.tensors.items()}
    return settings._replace(tensors=moved).with_numbers({i: x for i, x in moved.items() if not torch.is_tensor(x)})


def _field(setting: Hyperparameter | Choice) -> Any:
    if isinstance(setting, Choice):
        key, values = None if setting.is_fixed else setting.name, setting.values
        return extension.module.NumberField(key, -1, 0, 0, len(values), values.index(setting.default), values)
    low, high, brackets = setting.interval
    return extension.module.NumberField(
        key=setting.key,
        index=-1 if setting.pair is None else setting.pair[1],
        length=2,
        low=low if brackets[0] == "[" else math.nextafter(low, high),
        high=high if brackets[1] == "]" else math.nextafter(high, low),
        if_missing=math.nan,
        choices=(),
    )


def _chosen(choice: Choice, group: Group) -> float:
    value = choice.default if choice.is_fixed else group.get(choice.name, choice.default)
    if not isinstance(choice.default, bool):
        return choice.values.index(checks.choice(choice.name, value, choice.values))
    if value is not None and not (isinstance(value, int | np.bool_) and value in (0, 1)):
        raise TypeError(f"{choice.name} must be True or False, got {value!r}")
    return float(bool(value))


def _checked(h: Hyperparameter, group: Group) -> Scalar:
    if h.key not in group:
        raise ValueError(f"a parameter group lacks {h.key!r}")
    name, value = h.key, group[h.key]
    if h.pair is not None:
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise TypeError(f"{name} must be two numbers, got {value!r}")
        name, value = f"{name}[{h.pair[1]}]", value[h.pair[1]]
    is_readable = isinstance(value, float) or (type(value) is Tensor and value.is_cpu and value.numel() == 1)
    if is_readable and h.interval.holds(0) and -_ROUNDING_ERROR < value.real < 0:
        return 0.0
    return (checks.scalar if h.may_be_tensor else checks.number)(name, value, h.interval)
