"""Elementary functions that keep their digits near 0."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from .runtime import INTERPRETED

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
CURVE_RANGE = tl.constexpr(0.5)


@triton.jit
def approximate(NAME: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """One instruction of an NVIDIA GPU's special function unit. It takes a denormal for 0."""
    return tl.inline_asm_elementwise(NAME + ".approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """To 1 ulp, where both x and the result are normal. A division spends several instructions on other cases."""
    return approximate("rcp", x) if not INTERPRETED and is_cuda() else 1 / x


@triton.jit
def coarse_log2(x: tl.tensor) -> tl.tensor:
    """For normal x. Its error stays at 2e-7 where the result nears 0. `tl.log2` takes about 25 instructions."""
    return approximate("lg2", x) if not INTERPRETED and is_cuda() else tl.log2(x)


@triton.jit
def polynomial(x: tl.tensor, coefficients: tl.tuple) -> tl.tensor:
    """c0 + c1 x + c2 x^2 + ..."""
    total = tl.full(x.shape, coefficients[len(coefficients) - 1], tl.float32)
    for k in tl.static_range(len(coefficients) - 2, -1, -1):
        total = tl.fma(total, x, coefficients[k])
    return total


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)


@triton.jit
def _curve_over_square(x: tl.tensor) -> tl.tensor:
    return polynomial(x, (0.5, 0.16666277, 0.04166599, 0.00839556, 0.0013976))


@triton.jit
def curve(x: tl.tensor) -> tl.tensor:
    """exp(x) - 1 - x for |x| < CURVE_RANGE, by a fitted polynomial that is right to 1e-6 of the result."""
    return x * x * _curve_over_square(x)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """For |x| < CURVE_RANGE."""
    return tl.fma(x * x, _curve_over_square(x), x)


@triton.jit
def in_curve_range(x: tl.tensor) -> tl.tensor:
    """It tests the square, which `curve` and `expm1` need anyway."""
    return x * x < CURVE_RANGE * CURVE_RANGE


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """For |x| < 0.5. The second term is what rounding 1 + x has lost."""
    return tl.log(1 + x) + (x - ((1 + x) - 1))


@triton.jit
def tanh(y: tl.tensor) -> tl.tensor:
    """To a few ulp. The GPU's own has only 11 bits, and a softcap of 30 or 50 would multiply that error."""
    # Near 0 the quotient below loses its digits to cancellation, so a polynomial is used where |y| < 0.625.
    s = y * y
    series = polynomial(s, (-0.3333328, 0.1333138, -0.053735305, 0.020626249, -0.005691936))
    e = tl.exp2(tl.abs(y) * (-2 * LOG2_E))
    far = (1 - e) / (1 + e)
    return tl.where(s < 0.625 * 0.625, tl.fma(y * s, series, y), tl.where(y < 0, -far, far))
