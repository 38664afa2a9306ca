"""The arithmetic of KL divergences, written so that a small one keeps its digits.

For logits x and y, KL(q || p) is the difference of two numbers near log(classes), which float32 knows to 1e-6.
A student that nearly equals its teacher may have a divergence of 1e-8. So the sums here are of terms that are small.

With e = exp(y - other_top) and the gap d = (x - y) - (top - other_top), six numbers summarise any set of classes:

    top, other_top        the maxima of x and y, clamped to the finite range
    total, other_total    sum(exp(x - top)) and sum(e)
    linear, curved        sum(e * d) and sum(e * curve(d)), where curve(d) = exp(d) - 1 - d

Since total = other_total + linear + curved, the last two give both log(total / other_total) and the divergence without
cancellation. Where the two sides are far apart, nothing cancels, and the totals are used.
All differences are times `scale`.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .elements import FLOAT32_MAX
from .functions import LN_2, LOG2_E, coarse_log2, curve, exp, expm1, in_curve_range, log1p, polynomial, reciprocal

_TINY = tl.constexpr(2.0**-118)  # keeps a quotient or a logarithm finite, and their product too
_SERIES_RANGE = tl.constexpr(0.25)  # a ratio this near 1 takes a fitted polynomial, since `coarse_log2` fails there


@triton.jit
def no_classes(N: tl.constexpr) -> tl.tuple:
    top, zero = tl.full((N,), -FLOAT32_MAX, tl.float32), tl.zeros((N,), tl.float32)
    return top, top, zero, zero, zero, zero


@triton.jit
def _raised(summary: tl.tuple, top: tl.tensor, other_top: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """The four sums of the same classes, measured from higher tops. That moves every gap by one `shift`."""
    old_top, old_other_top, total, other_total, linear, curved = summary
    shrink, shift = exp((old_other_top - other_top) * scale), ((old_top - old_other_top) - (top - other_top)) * scale
    total, other_total = total * exp((old_top - top) * scale), other_total * shrink
    bend = curve(shift)
    near = shrink * (curved + (shift + bend) * (linear + curved)) + bend * other_total
    linear = tl.where(other_total > 0, shrink * linear + shift * other_total, 0.0)
    is_near = (other_total > 0) & in_curve_range(shift)
    return total, other_total, linear, tl.where(is_near, near, total - other_total - linear)


@triton.jit
def absorb_classes(summary: tl.tuple, x: tl.tensor, y: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """Add each `x[i]` and `y[i]` to summary i. Classes that do not exist are -inf in both."""
    top = tl.minimum(tl.maximum(summary[0], tl.max(x, 1)), FLOAT32_MAX)
    other_top = tl.minimum(tl.maximum(summary[1], tl.max(y, 1)), FLOAT32_MAX)
    total, other_total, linear, curved = _raised(summary, top, other_top, scale)
    rate = scale * LOG2_E
    p, q = tl.exp2((x - top[:, None]) * rate), tl.exp2((y - other_top[:, None]) * rate)
    gap = ((x - y) - (top - other_top)[:, None]) * scale
    first_order = tl.where(q > 0, q * gap, 0.0)
    curved += tl.sum(tl.where(in_curve_range(gap), q * curve(gap), p - q - first_order), 1)
    return top, other_top, total + tl.sum(p, 1), other_total + tl.sum(q, 1), linear + tl.sum(first_order, 1), curved


@triton.jit
def merge_classes(summaries: tl.tuple, scale: tl.tensor) -> tl.tuple:
    """Merge a vector of summaries into one."""
    top, other_top = tl.max(summaries[0], 0), tl.max(summaries[1], 0)
    total, other_total, linear, curved = _raised(summaries, top, other_top, scale)
    return top, other_top, tl.sum(total, 0), tl.sum(other_total, 0), tl.sum(linear, 0), tl.sum(curved, 0)


@triton.jit
def divergence_of(summary: tl.tuple) -> tl.tuple:
    """For whole rows: the logs of both totals, their difference, and KL(q || p)."""
    log_sum, other_log_sum = tl.log(summary[2]), tl.log(summary[3])
    linear, curved = summary[4] / summary[3], summary[5] / summary[3]
    is_close = curved < 0.0625  # which keeps the difference within the range of `curve`
    log_ratio = tl.where(is_close, log1p(linear + curved), log_sum - other_log_sum)
    value = tl.where(is_close, curved - curve(log_ratio), log_ratio - linear)
    return log_sum, other_log_sum, log_ratio, tl.where(value < 0, 0.0, value)


@triton.jit
def compared(x: tl.tensor, y: tl.tensor, row: tl.tuple, scale: tl.tensor) -> tl.tuple:
    """p, q and log(p / q), given the statistics of their row."""
    top, log_sum, other_top, other_log_sum, log_ratio = row
    p = tl.exp2(tl.fma(x - top, scale * LOG2_E, log_sum * -LOG2_E))
    q = tl.exp2(tl.fma(y - other_top, scale * LOG2_E, other_log_sum * -LOG2_E))
    return p, q, tl.fma((x - y) - (top - other_top), scale, -log_ratio)


@triton.jit
def difference(p: tl.tensor, q: tl.tensor, log_ratio: tl.tensor) -> tl.tensor:
    """p - q, without cancellation."""
    return tl.where(in_curve_range(log_ratio), q * expm1(log_ratio), p - q)


@triton.jit
def mixture(p: tl.tensor, q: tl.tensor, log_ratio: tl.tensor, beta: tl.tensor, rest: tl.tensor) -> tl.tuple:
    """m = beta * q + rest * p, its reciprocal, and the deficits 1 - p / m and 1 - q / m with all their digits."""
    mixed = tl.fma(beta, q, tl.fma(rest, p, _TINY))
    inverse = reciprocal(mixed)
    gap = difference(p, q, log_ratio) * inverse
    return mixed, inverse, -beta * gap, rest * gap


@triton.jit
def log_of_ratio(own: tl.tensor, inverse: tl.tensor, deficit: tl.tensor) -> tl.tensor:
    """log(own / m), to 2e-6 of the result."""
    near = deficit * polynomial(deficit, (-1.0, -0.50000208, -0.33307435, -0.24962464, -0.21314723, -0.18017242))
    is_near = deficit * deficit < _SERIES_RANGE * _SERIES_RANGE
    return tl.where(is_near, near, coarse_log2(tl.fma(own, inverse, _TINY)) * LN_2)


@triton.jit
def mixture_term(deficit: tl.tensor) -> tl.tensor:
    """r * log(r) + 1 - r for r = own / m. These are never negative, and their mean under m is KL(own || m)."""
    square, ratio = deficit * deficit, tl.maximum(1 - deficit, _TINY)
    near = square * polynomial(deficit, (0.5, 0.16666697, 0.083301414, 0.049953441, 0.034958752, 0.025366337))
    return tl.where(square < _SERIES_RANGE * _SERIES_RANGE, near, tl.fma(ratio * LN_2, coarse_log2(ratio), deficit))
