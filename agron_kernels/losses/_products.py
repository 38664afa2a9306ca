"""The three matrix products of an output layer. Their results are float32 wherever a later product adds to them."""

from __future__ import annotations

import contextlib
import itertools

import torch
from torch import Tensor

from .._backends.extension import prefer_huge_pages
from .._backends.protocol import real_dtype
from .._core import precision, torch_compat
from ._layout import is_on_host, is_opaque, readable

_ALIGNED = 8  # elements: 16 bytes of a 16-bit operand, and a multiple of that of any other
_WIDENED = 1024  # the side of a block that is converted to float32 at a time


def runs(count: int, step: int, first: int = 0) -> list[slice]:
    return [slice(begin, min(begin + step, count)) for begin in range(first, count, step)]


class Products:
    """cuBLAS's fast kernels need each operand's address, row stride and row length to be multiples of 16 bytes.

    The logits or their gradient are an operand of all three products. So on a GPU their rows are padded, which aligns
    the stride, and the last few classes are multiplied apart, which aligns the length without a copy of the weight.
    """

    def __init__(self, is_for_gpu: bool) -> None:
        self._multiple = _ALIGNED if is_for_gpu else 1

    def padded(self, width: int) -> int:
        return (width + self._multiple - 1) // self._multiple * self._multiple

    def new_matrix(self, like: Tensor, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """Room for logits or their gradient. The first `width` columns are theirs."""
        return prefer_huge_pages(like.new_empty((rows, self.padded(width)), dtype=dtype))

    def _blocks(self, width: int) -> list[slice]:
        body = width - width % self._multiple
        return [slice(body, width), slice(0, body)] if 0 < body < width else [slice(0, width)]

    def write_logits_(self, out: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A weight of another dtype than `hidden` is cast a few classes at a time."""
        if bias is not None:
            out.copy_(bias)
        for block in self._blocks(len(weight)):
            is_cast = weight.dtype is hidden.dtype
            for part in [block] if is_cast else runs(block.stop, _WIDENED, block.start):
                _multiply_(out[:, part], hidden, weight[part].to(hidden.dtype).T, adds=bias is not None)
        return out

    def add_hidden_gradient_(self, out: Tensor, grad: Tensor, weight: Tensor, adds: bool) -> Tensor:
        """The small block comes first, so that the bulk of a 16-bit sum is rounded only once."""
        for number, block in enumerate(self._blocks(len(weight))):
            _multiply_(out, grad[:, block], weight[block], adds or number > 0)
        return out

    def hidden_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        """In float32, unless that would cost a CPU its 16-bit product."""
        dtype = grad.dtype if grad.is_cpu and _has_own_product(grad) else real_dtype(grad.dtype)
        return self.add_hidden_gradient_(grad.new_empty((len(grad), weight.shape[1]), dtype=dtype), grad, weight, False)

    def add_weight_gradient_(self, out: Tensor, grad: Tensor, hidden: Tensor, adds: bool) -> Tensor:
        for block in self._blocks(grad.shape[1]):
            _multiply_(out[block], grad[:, block].T, hidden, adds)
        return out

    def bias_gradient(self, grad: Tensor, scales: Tensor) -> Tensor:
        """`scales @ grad`. Two 16-bit numbers stand for each scale, or its rounding would be that of a whole sum."""
        high = scales.to(grad.dtype)
        parts = torch.stack([high, (scales - high).to(grad.dtype)], 1)
        return self.add_weight_gradient_(scales.new_empty((grad.shape[1], 2)), grad, parts, False).sum(1)


def _multiply_(out: Tensor, a: Tensor, b: Tensor, adds: bool) -> None:
    """`out = a @ b`, or `out += a @ b`. The factors have one dtype."""
    # PyTorch's settings for fast products would undo float16's extra bits, and refuse its float32 result.
    with precision.as_stated() if a.dtype is torch.float16 else contextlib.nullcontext():
        if not a.shape[1]:
            out.mul_(1) if adds else out.zero_()
        elif out.dtype == a.dtype and _has_own_product(a):
            torch.addmm(out, a, b, beta=int(adds), out=out)
        elif out.dtype is torch.float32 and _has_wide_product(a):
            torch.addmm(out, a, b, beta=int(adds), out_dtype=torch.float32, out=out)
        else:
            _multiply_widened_(out, a, b, adds)


def _multiply_widened_(out: Tensor, a: Tensor, b: Tensor, adds: bool) -> None:
    for rows, columns in itertools.product(runs(len(out), _WIDENED), runs(out.shape[1], _WIDENED)):
        total = out[rows, columns].float()
        for inner in runs(len(b), _WIDENED):
            beta = int(adds or inner.start > 0)
            torch.addmm(total, a[rows, inner].float(), b[inner, columns].float(), beta=beta, out=total)
        if out.dtype is not torch.float32:
            out[rows, columns] = total


def _has_own_product(a: Tensor) -> bool:
    return a.itemsize > 2 or not a.is_cpu or precision.cpu_multiplies(a.dtype)


def _has_wide_product(a: Tensor) -> bool:
    """Whether 16-bit factors can give a float32 result. `FlopCounterMode` fails on that form of `addmm`."""
    if not a.is_cuda or torch_compat.is_counting_flops():
        return False
    return a.dtype is torch.float16 or torch.cuda.get_device_capability(a.device)[0] >= 8


def scaled(t: Tensor, scales: Tensor, dtype: torch.dtype, in_place: bool = False) -> Tensor:
    """`t * scales` in `dtype`, and 0 for a scale of 0 whatever `t` holds. `scales` is 0-d, or has one for each row."""
    # A 0-d factor would not promote a 16-bit tensor, and a GPU would then round the factor first.
    is_shared, scales = not scales.ndim, scales.reshape(-1, *[1] * (t.ndim - 1))
    if torch.compiler.is_compiling() or is_opaque(scales, t):
        return torch.where(scales == 0, 0, t * scales).to(dtype)
    out = t.detach() if in_place and t.dtype is dtype else torch.empty_like(t, dtype=dtype)
    readable("the upstream gradient", scales)
    # One op scales and rounds. A CPU holds a float32 copy while it does, so it takes a few rows at a time.
    for rows in runs(len(t), _WIDENED if t.is_cpu else max(1, len(t))):
        torch.mul(t[rows], scales if is_shared else scales[rows], out=out[rows])
    return out if is_on_host(scales) and scales.all() else out.masked_fill_(scales == 0, 0)
