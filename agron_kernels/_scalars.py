"""Scalars that may be numbers or 0-d tensors."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor

from ._backends.protocol import Scalar, widest_dtype

T = TypeVar("T")


def place(value: T, device: torch.device) -> T:
    """A scalar, or a named tuple of them, in a form that a kernel on `device` can read without waiting."""
    moved: Any = value
    if isinstance(value, Tensor):
        if value.device != device:
            moved = value.item() if value.is_cpu else value.to(device)
    elif isinstance(value, tuple) and hasattr(value, "_make"):
        moved = value._make([place(field, device) for field in value])
    return moved


def widen(value: Scalar) -> Scalar:
    return value.to(widest_dtype(value.device)) if isinstance(value, Tensor) else value


def reciprocal_or_zero(value: Scalar) -> Scalar:
    if isinstance(value, Tensor):
        return torch.where(value == 0, 0, 1 / widen(value))
    return 1 / value if value else 0.0


def boxed(value: Scalar) -> Tensor:
    """A scalar as a tensor. Unlike `torch.tensor`, the product leaves a float symbolic under torch.compile."""
    return value if isinstance(value, Tensor) else torch.ones((), dtype=torch.float64, device="cpu") * value
