"""The definition of the noise stream. Saved runs depend on it, so it never changes.

Element i of the tensor at position p, on step n, is normal number i % 4 of the Philox4x32-10 block with counter
(i // 4 as two words, p, n) and the key as two words, low word first. Box-Muller turns words 0 and 1 into
numbers 0 and 1, and words 2 and 3 into numbers 2 and 3.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..protocol import Noise

_WORD = 0xFFFFFFFF
_PIECE = 1 << 18  # elements at a time, to keep the int64 temporaries in cache


def philox(counter: tuple[Any, Any, Any, Any], key: int | Tensor) -> tuple[Any, Any, Any, Any]:
    """Philox4x32-10 (Salmon et al., 2011) on 32-bit words held in int64, where products wrap harmlessly."""
    c0, c1, c2, c3 = counter
    k0, k1 = key & _WORD, (key >> 32) & _WORD
    for _ in range(10):
        p0, p1 = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = ((p1 >> 32) ^ c1 ^ k0) & _WORD, p1 & _WORD, ((p0 >> 32) ^ c3 ^ k1) & _WORD, p0 & _WORD
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0, c1, c2, c3


def _box_muller(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    radius = (((first >> 8) + 1).float() * 2**-24).log().mul(-2).sqrt()
    angle = second.to(torch.int32).float() * (math.pi * 2**-31)  # signed: in [-pi, pi]
    return radius * angle.cos(), radius * angle.sin()


def standard_normal(noise: Noise, position: int, like: Tensor) -> Tensor:
    """The float32 stream of the batch's entry at this position, in the shape of `like`."""
    start = 0 if noise.starts is None else noise.starts[position]
    out = torch.empty(like.numel(), dtype=torch.float32, device=like.device)
    for piece in out.split(_PIECE):
        end = start + len(piece)
        block = torch.arange(start // 4, (end + 3) // 4, device=like.device)
        positions = torch.full_like(block, noise.first_position + position)
        w0, w1, w2, w3 = philox((block & _WORD, block >> 32, positions, noise.step & _WORD), noise.key)
        normals = torch.stack([*_box_muller(w0, w1), *_box_muller(w2, w3)], 1).flatten()
        piece.copy_(normals[start % 4 :][: len(piece)])
        start = end
    return out.view(like.shape)
