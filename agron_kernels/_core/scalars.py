"""Arithmetic on scalars that may be numbers or 0-d tensors, with no host sync."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor

from .._backends.protocol import Scalar, widest_dtype

T = TypeVar("T")

_NEVER_MOVED = frozenset({float, int, type(None)})


def place(value: T, device: torch.device) -> T:
    """A scalar, a vector, or a named tuple of them, so that a kernel on `device` can read it without a host sync."""
    moved: Any = value
    if isinstance(value, Tensor):
        if value.device != device:
            if value.is_cpu and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise RuntimeError("a CUDA graph would freeze a CPU scalar or a CPU generator's key; use CUDA ones")
            moved = value.item() if value.is_cpu and not value.ndim else value.to(device)
    elif isinstance(value, tuple) and hasattr(value, "_make"):
        for field in value:
            if type(field) not in _NEVER_MOVED and (type(field) is not Tensor or field.device != device):
                return value._make([place(field, device) for field in value])
    return moved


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
