"""Arithmetic on scalars that may be numbers or 0-d tensors, with no host sync."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._backends.protocol import Blend, Scalar, widest_dtype

T = TypeVar("T")

_NEVER_MOVED = frozenset({float, int, type(None), Blend})


def place(value: T, device: torch.device) -> T:
    """A scalar, a vector, or a named tuple of them, so that a kernel on `device` can read it without a host sync."""
    moved: Any = value
    if isinstance(value, Tensor):
        if value.device != device:
            if value.is_cpu and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise RuntimeError("a CUDA graph would freeze a CPU scalar or a CPU generator's key; use CUDA ones")
            moved = value.item() if value.is_cpu and not value.ndim else value.to(device)
    elif isinstance(value, tuple) and hasattr(value, "_make") and (fields := place_all(value, device)) is not value:
        moved = value._make(fields)
    return moved


def place_all(values: Sequence[Any], device: torch.device) -> Sequence[Any]:
    """`place` of each. Usually none has to move, and then these very `values` come back."""
    for value in values:
        if type(value) not in _NEVER_MOVED and (type(value) is not Tensor or value.device != device):
            placed = [place(value, device) for value in values]
            return values if all(map(operator.is_, placed, values)) else placed
    return values


def widen(value: Scalar) -> Scalar:
    """A tensor in float64, so that it computes as a Python number does."""
    return value.to(widest_dtype(value.device)) if isinstance(value, Tensor) else value


def as_tensor(value: Scalar, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A 0-d tensor on `device`, by default float64. `torch.as_tensor` would need a host sync to put a number there."""
    value, dtype = place(value, device), dtype or widest_dtype(device)
    return value.to(dtype) if isinstance(value, Tensor) else torch.full((), value, dtype=dtype, device=device)


def reciprocal_or_zero(value: Scalar) -> Scalar:
    if isinstance(value, Tensor):
        return torch.where(value == 0, 0, 1 / widen(value))
    return 1 / value if value else 0.0


def boxed(value: Scalar) -> Tensor:
    """A scalar as a tensor. `torch.tensor(value)` would make torch.compile compile again for each new value."""
    return value if isinstance(value, Tensor) else torch.ones((), dtype=torch.float64, device="cpu") * value
