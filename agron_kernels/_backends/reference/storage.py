"""The definition of compact state: how slots and master weights are packed. Saved runs depend on it.

A slot is float32, bfloat16, or 8-bit codes with one float32 scale for each BLOCK along the last dimension:

    int8    scale * c / (254 - |c|)     for c in [-127, 127]; the steps are finest near 0, where most moments lie
    uint8   scale * (c / 255) ** 2      for a mean square, so that its root is spaced evenly

Narrow slots are rounded stochastically: to one of the two neighbours, with the odds that keep the mean exact. Rounding
to nearest would stall a moment that moves by a thousandth in a step.

A 16-bit weight has a residual, which keeps what rounding has lost. A float32 residual is added to it. An integer
one continues the weight's mantissa by 16 or 8 more bits, and is signed because the weight is rounded to nearest.

Words of 32 bits are held in int64, since PyTorch has little arithmetic for uint32.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..protocol import BLOCK

LEAST_SCALE, LARGEST_SCALE = 2.0**-110, 2.0**125  # between them, no decoded square is denormal and no quotient is 0
NEAREST = 0x8000  # in place of 16 random bits, this rounds to nearest

_WORD, _SIGN = 0xFFFFFFFF, 0x80000000


class Stored(NamedTuple):
    """A slot as it lies in memory."""

    values: Tensor
    scales: Tensor | None = None


def _mixed(x: Tensor) -> Tensor:
    """The finaliser of MurmurHash3."""
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD
    return x ^ x >> 16


def dither(t: Tensor, position: int, like: Tensor) -> Tensor:
    """32 random bits for each element on step `t`: the low half rounds the first slot, and the high half the others.

    The highest 8 also round an int8 residual. Only an element's own draws must be independent, from step to step.
    So one hash serves a whole tensor, and its elements differ by multiples of the golden ratio, which costs a kernel
    one addition.
    """
    seed = _mixed(_mixed(t.to(torch.int64)) + position & _WORD)
    return (seed + torch.arange(like.numel(), device=like.device).view(like.shape) * 0x9E3779B9) & _WORD


def _bits(x: Tensor) -> Tensor:
    return x.float().view(torch.int32).to(torch.int64) & _WORD


def _high_half(bits: Tensor, dtype: torch.dtype) -> Tensor:
    return (bits >> 16).to(torch.int16).view(dtype)


def decoded(slot: Stored) -> Tensor:
    if slot.scales is None:
        return slot.values
    c = slot.values.float().unflatten(-1, (slot.scales.shape[-1], BLOCK))
    share = c / (254 - c.abs()) if slot.values.dtype is torch.int8 else c * c / 255**2
    return (slot.scales[..., None] * share).flatten(-2)


def encoded(x: Tensor, dtype: torch.dtype, random: Tensor | int, is_signed: bool) -> Stored:
    """`x` in bfloat16 or in 8 bits, given 16 random bits for each element.

    A positive mean square stays positive, because the optimizer divides by it.
    """
    if dtype is torch.bfloat16:
        bits = _bits(x) + random
        return Stored(_high_half(bits if is_signed else torch.maximum(bits, (x > 0) * 0x10000), dtype))
    blocks = x.float().abs().clamp(max=LARGEST_SCALE).unflatten(-1, (x.shape[-1] // BLOCK, BLOCK))
    scales = blocks.amax(-1).clamp(min=LEAST_SCALE)
    share, chance = (blocks / scales[..., None]).flatten(-2), (random + 0.5) / 2**16
    if is_signed:
        low = (254 * share / (1 + share)).floor().clamp(max=126)
        codes = (low + (chance * 254 < (share * (254 - low) - low) * (253 - low))) * x.sign()
    else:
        low = (255 * share.sqrt()).floor().clamp(max=254)
        codes = torch.maximum(low + (chance * (2 * low + 1) < 255**2 * share - low * low), x > 0)
    return Stored(codes.to(dtype), scales)


def _extended(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` as the bits of a 16-bit float whose mantissa is 16 bits longer. For bfloat16, that is float32."""
    if dtype is torch.bfloat16:
        return torch.where(x.isnan(), 0x7FC00000, _bits(x))
    size = x.abs().clamp(max=2.0**16)
    magnitude = torch.where(size < 2.0**-14, (size * 2.0**40).to(torch.int64), (_bits(size) - (112 << 23)) << 3)
    return torch.where(x.isnan(), 0x7E000000, magnitude) | _bits(x) & _SIGN


def _from_extended(bits: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype is torch.float16:
        magnitude = bits & ~_SIGN
        normal = (magnitude >> 3) + torch.where(magnitude < 0x7C000000, 112 << 23, 224 << 23)
        bits = torch.where(magnitude < 1 << 26, _bits(magnitude * 2.0**-40), normal) | bits & _SIGN
    return bits.to(torch.int32).view(torch.float32)


def master_weight(weight: Tensor, residual: Tensor) -> Tensor:
    """Somebody may have overwritten the weight. The result still rounds to it."""
    if residual.is_floating_point():
        master = weight + residual
        return torch.where(master.to(weight.dtype) == weight, master, weight.float())
    bits = (weight.view(torch.int16).to(torch.int64) & 0xFFFF) << 16
    longer = bits + (residual.to(torch.int64) << 16 - 8 * residual.itemsize)
    return _from_extended(torch.where((longer ^ bits) & _SIGN != 0, bits, longer), weight.dtype)  # 0 cannot shrink


def split_weight(
    master: Tensor, dtype: torch.dtype, residual: torch.dtype, random: Tensor | int
) -> tuple[Tensor, Tensor]:
    """The weight and its residual. The 8 random bits round an int8 residual, so that even tiny steps add up."""
    if residual.is_floating_point:
        return master.to(dtype), master - master.to(dtype)
    bits = _extended(master, dtype) + (random if residual is torch.int8 else 0)
    return _high_half(bits + 0x8000, dtype), (bits >> 16 - 8 * residual.itemsize).to(residual)


def converted_residual(weight: Tensor, residual: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest residual of another dtype that leaves the weight as it is."""
    own = _extended(weight.float(), weight.dtype)
    # The two kinds of residual round a tie differently, so it is avoided.
    gap = (_extended(master_weight(weight, residual), weight.dtype) - own).clamp(-0x7FF8, 0x7FFF)
    if dtype.is_floating_point:
        return (_from_extended(own + gap, weight.dtype) - weight).nan_to_num(0.0, 0.0, 0.0)
    return (gap if dtype is torch.int16 else (gap + 0x80 >> 8).clamp(max=127)).to(dtype)
