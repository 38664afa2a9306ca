"""Checks of arguments and saved states, and warnings. A check names the argument in its error."""

from __future__ import annotations

import inspect
import math
import numbers
import os
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.protocol import Scalar


class Interval(NamedTuple):
    """A range of numbers. `brackets` says which ends belong to it, as in "[)"."""

    low: float
    high: float
    brackets: str

    def holds(self, x: float) -> bool:
        low, high, brackets = self
        return low < x < high or (x == low and brackets[0] == "[") or (x == high and brackets[1] == "]")

    def __str__(self) -> str:
        return f"{self.brackets[0]}{self.low:g}, {self.high:g}{self.brackets[1]}"


_HAS_JIT_TRACER = hasattr(torch.jit, "trace")  # torch 2.16 has dropped it

UNIT = Interval(0.0, 1.0, "[]")
NON_NEGATIVE = Interval(0.0, math.inf, "[)")
POSITIVE = Interval(0.0, math.inf, "()")
POSITIVE_OR_INF = Interval(0.0, math.inf, "(]")


def number(name: str, value: Any, interval: Interval) -> float:
    # A float is not converted. Under torch.compile it may be symbolic, and float() would tie the graph to its value.
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        value = float(value)
    if not interval.holds(value):
        raise ValueError(f"{name} must lie in {interval}, got {value}")
    return value


def scalar(name: str, value: Any, interval: Interval) -> Scalar:
    """A number or a 0-d tensor. The range of a tensor is checked only where reading it needs no host sync."""
    if type(value) is float and interval.holds(value):
        return value
    if not isinstance(value, Tensor):
        return number(name, value, interval)
    if value.numel() != 1 or value.is_complex():
        raise ValueError(f"{name} must be one real number, got a {value.dtype} tensor of shape {tuple(value.shape)}")
    constant(name, value)
    if type(value) is Tensor and value.is_cpu and not torch.compiler.is_compiling():
        number(name, float(value), interval)
    return value.reshape(()) if value.ndim else value


def constant(name: str, tensor: Tensor) -> None:
    """Refuse a tensor that expects a gradient where the op gives it none."""
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad, but gets no gradient here; pass {name}.detach()")


def not_jit_traced() -> None:
    if _HAS_JIT_TRACER and torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace cannot record this op of agron_kernels; use torch.compile")


def is_zero(value: Scalar) -> bool:
    """Whether a value is known to be 0. A tensor never is, because reading it could need a host sync."""
    return not isinstance(value, Tensor) and value == 0


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def instance(name: str, value: Any, kind: type, *, optional: bool = False) -> None:
    if not isinstance(value, kind) and not (optional and value is None):
        raise TypeError(f"{name} must be a {kind.__name__}{' or None' if optional else ''}, got {type(value).__name__}")


def scheduler(value: Any) -> None:
    """Refuse a scheduler whose `step` needs an argument, as those of timm and `ReduceLROnPlateau` do."""
    if value is not None and not _is_callable_without_arguments(getattr(value, "step", None)):
        raise TypeError(f"scheduler must have a step() that takes no argument, got {type(value).__name__}")


def _is_callable_without_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    except ValueError:  # Some built-in functions do not tell their signature.
        pass
    return True


def as_list(name: str, tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """One tensor or many as a list, which may be the caller's own. The scan of the list will check its items."""
    if type(tensors) is list:
        return tensors
    if isinstance(tensors, Tensor):
        return [tensors]
    if not isinstance(tensors, Iterable):
        raise TypeError(f"{name} must be a tensor or an iterable of tensors, got {type(tensors).__name__}")
    return list(tensors)


def tensors(name: str, values: Sequence[Any]) -> None:
    for i, value in enumerate(values):
        instance(f"{name}[{i}]", value, Tensor)


def state(owner: str, saved: Any, version: int, keys: Iterable[str]) -> None:
    """Refuse `saved` unless it is a mapping with these keys, in a format no newer than `version`."""
    instance(f"the state of {owner}", saved, Mapping)
    if integer("version", saved.get("version", version)) > version:
        raise ValueError(f"this state of {owner} has version {saved['version']}; upgrade agron_kernels to load it")
    if missing := [key for key in keys if key not in saved]:
        raise ValueError(f"not a state of {owner}: it lacks {', '.join(map(repr, missing))}")


def same_shapes(what: str, expected: Mapping[str, Sequence[int]], found: Mapping[str, Sequence[int]]) -> None:
    """Refuse `found`, with the names that differ, unless it has just the expected names and shapes."""
    differences = {
        "missing": [str(name) for name in expected if name not in found],
        "unexpected": [str(name) for name in found if name not in expected],
        "other shape": [
            f"{name} {tuple(found[name])} instead of {tuple(shape)}"
            for name, shape in expected.items()
            if name in found and tuple(found[name]) != tuple(shape)
        ],
    }
    if report := "; ".join(f"{kind}: {', '.join(names)}" for kind, names in differences.items() if names):
        raise ValueError(f"{what} does not fit ({report})")


_LIBRARY_FOLDERS = os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(torch.__file__) + os.sep
_warned: set[str] = set()


def warn(message: str) -> None:
    """Warn at the line of the nearest caller outside this package and PyTorch."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def named_tensors(what: str, tensors: Any) -> None:
    """That a saved mapping has names as its keys, and dense tensors with data as its values."""
    instance(what, tensors, Mapping)
    for name, value in tensors.items():
        instance(f"a name in {what}", name, str)
        instance(f"{name} in {what}", value, Tensor)
        if value.is_meta or value.layout is not torch.strided:
            raise TypeError(f"{name} in {what} must be a dense tensor with values, got {value!r}")


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warn(message)
