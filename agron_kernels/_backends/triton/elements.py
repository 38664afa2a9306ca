"""Helpers that move values between memory, where they have any dtype, and registers, where they are float32."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from .runtime import INTERPRETED

INF = tl.constexpr(float("inf"))
FLOAT32_MAX = tl.constexpr(torch.finfo(torch.float32).max)
_SMALL = tl.constexpr(2.0**-100)

VECTOR_BYTES = tl.constexpr(16)  # the widest access that a thread can make


@triton.constexpr_function
def vector_size(pointer_type: tl.dtype) -> int:
    """How many elements one 16-byte access moves."""
    return 128 // pointer_type.element_ty.primitive_bitwidth


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Converts a 16-bit float to float32, and leaves anything else as it is."""
    if INTERPRETED and x.dtype == tl.bfloat16:  # the interpreter's own conversion mangles subnormals
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype == tl.bfloat16 or x.dtype == tl.float16:
        x = x.to(tl.float32)
    return x


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds float32 to the nearest value of `dtype`, with ties to even."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter's own conversion truncates
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor, other: tl.constexpr = 0.0) -> tl.tensor:
    return widen(tl.load(pointers, mask, other))


@triton.jit
def store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, rounded(x, pointers.dtype.element_ty), mask)


@triton.jit
def only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`condition & mask`. Triton's interpreter fails on `&` where a scalar condition has to be broadcast."""
    return tl.where(condition, mask, False)


@triton.jit
def scalar(value: tl.tensor, dtype: tl.constexpr = tl.float32) -> tl.tensor:
    """The value of a kernel argument that is either a number or a pointer to one."""
    if not isinstance(value, tl.tensor):  # the interpreter leaves floats as they are
        value = tl.full((), value, dtype)
    elif value.dtype.is_ptr():
        value = widen(tl.load(value))
    return value.to(dtype)


@triton.jit
def either(number: tl.tensor, tensor: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The value of the two kernel arguments that `runtime.wide_arguments` or `runtime.integer_arguments` makes."""
    if tensor is None:  # noqa: SIM108
        value = scalar(number, dtype)
    else:
        value = scalar(tensor, dtype)
    return value


@triton.jit
def split_factor(value: tl.tensor) -> tl.tuple:
    """A float64 as the product of two float32, which keeps all its digits where one float32 would be too small."""
    is_small = tl.abs(value) < _SMALL
    return tl.where(is_small, value * (1 / _SMALL), value).to(tl.float32), tl.where(is_small, _SMALL, 1.0)


@triton.jit
def exact_sqrt(x: tl.tensor) -> tl.tensor:
    """The correctly rounded root. On NVIDIA, Triton's own takes an `x` below 1.2e-38 for zero."""
    if not INTERPRETED and is_cuda():
        root = tl.inline_asm_elementwise("sqrt.rn.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        root = tl.sqrt_rn(x)
    return root


@triton.jit
def address(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64, bitcast=True)


@triton.jit
def by_middle(x: tl.tensor) -> tl.tensor:
    """Reshapes [a, b, c] to [b, a * c]. No data moves, because each thread keeps its elements."""
    return tl.reshape(tl.permute(x, (1, 0, 2)), (x.shape[1], x.shape[0] * x.shape[2]))


@triton.jit
def by_thread(x: tl.tensor, VECTOR: tl.constexpr, THREADS: tl.constexpr) -> tl.tensor:
    """A flat tile, loaded VECTOR elements at a time, as [THREADS, the elements that each thread holds].

    Reducing the second axis takes no shuffle or barrier.
    """
    return by_middle(tl.reshape(x, (x.shape[0] // (THREADS * VECTOR), THREADS, VECTOR)))
