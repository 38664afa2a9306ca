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
from .functions import CURVE_RANGE, LOG2_E, curve, exp, log1p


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
    is_near = (other_total > 0) & (tl.abs(shift) < CURVE_RANGE)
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
    curved += tl.sum(tl.where(tl.abs(gap) < CURVE_RANGE, q * curve(gap), p - q - first_order), 1)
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
    return p, q, ((x - y) - (top - other_top)) * scale - log_ratio


@triton.jit
def mixture(log_ratio: tl.tensor, beta: tl.tensor, rest: tl.tensor) -> tl.tuple:
    """log(m / p) and log(m / q) for m = beta * q + rest * p. It starts from the larger of the two."""
    p_is_larger, distance = log_ratio > 0, tl.where(tl.abs(log_ratio) < FLOAT32_MAX, tl.abs(log_ratio), FLOAT32_MAX)
    smaller, share = exp(-distance), tl.where(p_is_larger, beta, rest)
    loss = share * tl.where(distance < CURVE_RANGE, curve(-distance) - distance, smaller - 1)
    is_near = loss > -0.5
    ratio = tl.where(is_near, 1 + loss, tl.fma(share, smaller, tl.where(p_is_larger, rest, beta)))
    over_larger = tl.log(ratio) + tl.where(is_near, loss - (ratio - 1), 0.0)
    return over_larger + tl.where(p_is_larger, 0.0, distance), over_larger + tl.where(p_is_larger, distance, 0.0)


@triton.jit
def mixture_term(own: tl.tensor, mixed: tl.tensor, log_ratio: tl.tensor) -> tl.tensor:
    """own * log(own / mixed) + mixed - own. These are never negative, and add up to KL(own || mixed)."""
    return tl.where(tl.abs(log_ratio) < CURVE_RANGE, own * curve(log_ratio), tl.fma(-own, log_ratio, mixed - own))
