"""Loads and stores of master weights and slots. reference/storage.py defines the compact forms.

A GPU converts between floats and integers eight times as slowly as it multiplies, which would limit the 8-bit form. So
these functions add a power of two that leaves the integer in the low bits of a float.

The definition finds the two neighbouring codes and compares a draw with the odds between them. Solved for the code,
that is one rounding to nearest. For a share s of the block's scale, and a draw 1/2 + e:

    uint8   sqrt(255^2 s + e^2 - 1/4) - e                       exactly
    int8    s / w + (e^2 - 1/4) w - e, where w = (1 + s) / 254    to 6e-6 of a code, below the draws' spacing
"""

from __future__ import annotations

import triton
import triton.language as tl

from .. import protocol
from ..reference import storage
from .elements import load, rounded, store, widen
from .functions import reciprocal

BLOCK = tl.constexpr(protocol.BLOCK)
GOLDEN_RATIO = tl.constexpr(0x9E3779B9)

_LEAST_SCALE, _LARGEST_SCALE = tl.constexpr(storage.LEAST_SCALE), tl.constexpr(storage.LARGEST_SCALE)
_INTEGER_SHIFT = tl.constexpr(1.5 * 2**23)  # from 2^23 to 2^24, a float32 has no fraction
_SIGN = tl.constexpr(0x80000000)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32, bitcast=True)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _high_half(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return (bits >> 16).to(tl.uint16).to(dtype, bitcast=True)


@triton.jit
def _mixed(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def first_dither(t: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The random bits of a tensor's first element. Each next one has GOLDEN_RATIO more."""
    return _mixed(_mixed(t.to(tl.uint32)) + position.to(tl.uint32))


@triton.jit
def _times_blocks(x: tl.tensor, factors: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.reshape(x, (factors.shape[0], BLOCK)) * factors[:, None], x.shape)


@triton.jit
def load_slot(values: tl.tensor, mask: tl.tensor, scales: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """`scales` points at those of the tile, of which so many `blocks` exist. Only 8-bit codes use them."""
    if values.dtype.element_ty.is_floating():
        x = load(values, mask)
    else:
        block = tl.arange(0, values.shape[0] // BLOCK)
        scale = tl.load(scales + block, block < blocks, 0.0)
        c = _float(tl.load(values, mask, 0).to(tl.int32) + 0x4B400000) - _INTEGER_SHIFT
        if values.dtype.element_ty == tl.int8:
            x = _times_blocks(c * reciprocal(254 - tl.abs(c)), scale)
        else:
            x = _times_blocks(c * c, scale * (1 / 255**2))
    return x


@triton.jit
def store_slot(
    values: tl.tensor, x: tl.tensor, mask: tl.tensor, scales: tl.tensor, blocks: tl.tensor, dither: tl.tensor,
    IS_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    """Only the first slot may be negative, and it takes the low half of the dither."""
    random = dither & 0xFFFF if IS_FIRST else dither >> 16
    if values.dtype.element_ty == tl.float32:
        tl.store(values, x, mask)
    elif values.dtype.element_ty == tl.bfloat16:
        bits = _bits(x) + random
        tl.store(
            values, _high_half(bits if IS_FIRST else tl.maximum(bits, (x > 0).to(tl.uint32) << 16), tl.bfloat16), mask
        )
    else:
        block = tl.arange(0, values.shape[0] // BLOCK)
        sizes = tl.abs(x) if IS_FIRST else x
        scale = tl.clamp(tl.max(tl.reshape(sizes, (block.shape[0], BLOCK)), 1), _LEAST_SCALE, _LARGEST_SCALE)
        e = _float(random | 0x43000000) - 128.5 + 2.0**-17  # the last 16 bits of 128 are its fraction
        bend = tl.fma(e, e, -0.25)
        if IS_FIRST:
            share = _times_blocks(sizes, 1 / scale)
            w = tl.fma(share, 1 / 254, 1 / 254)
            size = tl.minimum(tl.fma(bend, w, share * reciprocal(w) - e), 127.0)
            code = _float(_bits(size) ^ _bits(x) & _SIGN)
        else:
            root = tl.sqrt(tl.maximum(_times_blocks(x, 255**2 / scale) + bend, 1.0))
            code = tl.where(x > 0, tl.minimum(root - e, 255.0), 0.0)
        tl.store(values, _bits(code + _INTEGER_SHIFT).to(values.dtype.element_ty), mask)
        tl.debug_barrier()  # several threads read each scale, and all must have done so before one replaces it
        tl.store(scales + block, scale, block < blocks)


@triton.jit
def _extended(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.bfloat16:
        bits = tl.where(x == x, _bits(x), 0x7FC00000)
    else:
        size = tl.minimum(tl.abs(x), 2.0**16)
        magnitude = tl.where(size < 2.0**-14, (size * 2.0**40).to(tl.uint32), (_bits(size) - (112 << 23)) << 3)
        bits = tl.where(x == x, magnitude, 0x7E000000) | _bits(x) & _SIGN
    return bits


@triton.jit
def _from_extended(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.float16:
        magnitude = bits & 0x7FFFFFFF
        normal = (magnitude >> 3) + tl.where(magnitude < 0x7C000000, 112 << 23, 224 << 23).to(tl.uint32)
        bits = tl.where(magnitude < 1 << 26, _bits(magnitude.to(tl.float32) * 2.0**-40), normal) | bits & _SIGN
    return _float(bits)


@triton.jit
def load_weights(param: tl.tensor, residual: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The master weights."""
    PARAM: tl.constexpr = param.dtype.element_ty
    RESIDUAL: tl.constexpr = residual.dtype.element_ty
    if tl.float32 == PARAM:
        master = load(param, mask)
    elif RESIDUAL.is_floating():
        p = load(param, mask)
        master = p + load(residual, mask)
        master = tl.where(widen(rounded(master, PARAM)) == p, master, p)  # else it has been overwritten
    else:
        bits = tl.load(param, mask, 0.0).to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        longer = bits + _bits(tl.load(residual, mask, 0).to(tl.int32) << 16 - RESIDUAL.primitive_bitwidth)
        master = _from_extended(tl.where((longer ^ bits) >= _SIGN, bits, longer), PARAM)  # 0 cannot shrink
    return master


@triton.jit
def store_weights(
    param: tl.tensor, residual: tl.tensor, master: tl.tensor, mask: tl.tensor, dither: tl.tensor
) -> tl.tensor:
    """Returns the weights as the model now sees them."""
    PARAM: tl.constexpr = param.dtype.element_ty
    RESIDUAL: tl.constexpr = residual.dtype.element_ty
    if RESIDUAL.is_floating():
        stored = rounded(master, PARAM)
        if tl.float32 != PARAM:
            store(residual, master - widen(stored), mask)
    else:
        bits = _extended(master, PARAM)
        if tl.int8 == RESIDUAL:
            bits += dither >> 24
        stored = _high_half(bits + 0x8000, PARAM)
        tl.store(residual, (bits >> 16 - RESIDUAL.primitive_bitwidth).to(RESIDUAL), mask)
    tl.store(param, stored, mask)
    return widen(stored)
