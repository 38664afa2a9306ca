"""Elementary functions that keep their digits near 0."""

from __future__ import annotations

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
CURVE_RANGE = tl.constexpr(0.5)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)


@triton.jit
def curve(x: tl.tensor) -> tl.tensor:
    """exp(x) - 1 - x for |x| < CURVE_RANGE, by a fitted polynomial that is right to 1e-6 of the result."""
    return x * x * tl.fma(tl.fma(tl.fma(tl.fma(x, 0.0013976, 0.00839556), x, 0.04166599), x, 0.16666277), x, 0.5)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """For |x| < 0.5. The second term is what rounding 1 + x has lost."""
    return tl.log(1 + x) + (x - ((1 + x) - 1))


@triton.jit
def tanh(y: tl.tensor) -> tl.tensor:
    """To a few ulp. The GPU's own has only 11 bits, and a softcap of 30 or 50 would multiply that error."""
    # Near 0 the quotient below loses its digits to cancellation, so a polynomial is used where |y| < 0.625.
    s = y * y
    series = tl.fma(tl.fma(tl.fma(tl.fma(s, -0.005691936, 0.020626249), s, -0.053735305), s, 0.1333138), s, -0.3333328)
    e = tl.exp2(tl.abs(y) * (-2 * LOG2_E))
    far = (1 - e) / (1 + e)
    return tl.where(s < 0.625 * 0.625, tl.fma(y * s, series, y), tl.where(y < 0, -far, far))
