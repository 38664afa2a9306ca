"""Makes the noise stream of reference/noise.py in registers, so that the noise never touches memory."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from .elements import address
from .functions import LN_2, approximate
from .runtime import INTERPRETED
from .table import POSITION

_PI = tl.constexpr(math.pi)


@triton.jit
def _box_muller(first: tl.tensor, second: tl.tensor) -> tl.tuple:
    uniform = tl.fma((first >> 8).to(tl.float32), 2.0**-24, 2.0**-24)
    angle = second.to(tl.int32, bitcast=True).to(tl.float32) * (_PI * 2.0**-31)
    if not INTERPRETED and is_cuda():  # one instruction each; the exact functions would make the kernel compute-bound
        log2, cos, sin = approximate("lg2", uniform), approximate("cos", angle), approximate("sin", angle)
    else:
        log2, cos, sin = tl.log2(uniform), tl.cos(angle), tl.sin(angle)
    radius = tl.sqrt(tl.maximum(log2 * (-2 * LN_2), 0.0))  # near 1 the approximate logarithm can be positive
    return radius * cos, radius * sin


@triton.jit
def open_stream(
    record: tl.tensor, offset: tl.tensor, key: tl.tensor, count: tl.tensor, first_position: tl.tensor, starts: tl.tensor
) -> tl.tuple:
    """The stream at the start of a chunk, and how far that start lies into a Philox block."""
    own = tl.load(record + POSITION)
    index = tl.load(starts + own, address(starts) != 0, 0) + offset
    position = (first_position + own).to(tl.uint32)
    return (index, position, count, key), (index & 3).to(tl.int32)


@triton.jit
def standard_normal(stream: tl.tuple, start: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """SIZE numbers from `start` on, which must be the start of a Philox block. All four words of a block are used."""
    index, position, count, key = stream
    block = ((index + start) >> 2) + tl.arange(0, SIZE // 4)
    w0, w1, w2, w3 = tl.philox(key, block.to(tl.uint32), (block >> 32).to(tl.uint32), position, count)
    n0, n1 = _box_muller(w0, w1)
    n2, n3 = _box_muller(w2, w3)
    return tl.reshape(tl.join(tl.join(n0, n2), tl.join(n1, n3)), (SIZE,))
