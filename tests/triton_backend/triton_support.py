"""What the tests of the Triton back end share.

Each new mix of dtypes and options is a kernel to compile, so the tests vary sizes and values freely and little else.
"""

from __future__ import annotations

import pytest
import torch
from torch import Tensor

from agron_kernels._backends.protocol import Attached, Batch

pytest.importorskip("triton")

from agron_kernels._backends import triton as kernels

__all__ = ["DEVICE", "assert_close", "assert_same", "batch", "kernels", "needs_ptxsim", "randn", "tensor"]

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
needs_ptxsim = pytest.mark.skipif(torch.cuda.is_available(), reason="needs ptxsim")

_generator = torch.Generator()


def randn(*shape: int, dtype: torch.dtype = torch.float32, shift: int = 0, seed: int = 0) -> Tensor:
    """Starts `shift` elements past an aligned address, and ends with its storage so that ptxsim sees any overrun."""
    values = torch.randn(torch.Size(shape).numel(), generator=_generator.manual_seed(seed + sum(shape)))
    return torch.empty(shift + len(values), dtype=dtype, device=DEVICE)[shift:].copy_(values).view(shape)


def tensor(values, dtype: torch.dtype | None = None) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def batch(*columns, counts=None) -> Batch:
    """With step counts, the last column is the average of an optimizer step."""
    if counts is None:
        return Batch(columns, DEVICE)
    return Batch(columns, DEVICE, attached=Attached(counts), typed=len(columns) - 1)


def assert_close(actual: Tensor, truth: Tensor, atol: float = 1e-6, rtol: float = 2e-6) -> None:
    """Equal to a float64 truth, but for float32 arithmetic and one rounding to nearest."""
    rtol += torch.finfo(actual.dtype).eps / 2
    torch.testing.assert_close(actual.double(), truth.double(), rtol=rtol, atol=atol, equal_nan=True)


def assert_same(actual, expected) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
