"""The arithmetic of an online softmax.

Seven numbers summarise any set of logits, and the summaries of disjoint sets can be merged. Those that the first COUNT
of `Stat` do not need stay as they begin.

    top       the max, clamped to the finite range
    total     sum(exp(x - top))
    gap       sum(w * (top - x)), for class weights w; only NLL_SUM needs this and the next
    mass      sum(w)
    rest      total - 1, with all its digits. It is right only in a confident row, whose total is below _CONFIDENT
    tilt      sum(exp(x - top) * (top - x)), for the entropy
    earlier   the max of the classes before the target
"""

from __future__ import annotations

import triton
import triton.language as tl

from .elements import FLOAT32_MAX, INF
from .functions import LOG2_E, log1p

FIELDS = tl.constexpr(7)
_CONFIDENT = tl.constexpr(1.125)


@triton.jit
def empty(N: tl.constexpr) -> tl.tuple:
    """N summaries of no logits."""
    zero = tl.zeros((N,), tl.float32)
    return tl.full((N,), -FLOAT32_MAX, tl.float32), zero, zero, zero, zero, zero, tl.full((N,), -INF, tl.float32)


@triton.jit
def _raised(summary: tl.tuple, new_top: tl.tensor, COUNT: tl.constexpr, NLL_SUM: tl.constexpr) -> tl.tuple:
    """The five sums of the same logits, measured from a higher top."""
    top, total, gap, mass, rest, tilt = summary[:6]
    rise = new_top - top  # this may overflow to inf, and 0 times inf would be NaN
    shrink = tl.exp2(rise * -LOG2_E)
    total *= shrink
    if NLL_SUM:
        gap = tl.where(mass == 0, gap, tl.fma(mass, rise, gap))
    if COUNT > 3:
        rest = tl.where(rise > 0, total, rest)
    if COUNT > 5:
        tilt = tl.fma(total, tl.minimum(rise, FLOAT32_MAX), tilt * shrink)
    return total, gap, mass, rest, tilt


@triton.jit
def absorb(
    summary: tl.tuple, x: tl.tensor, w: tl.tensor, x_earlier: tl.tensor, COUNT: tl.constexpr, NLL_SUM: tl.constexpr
) -> tl.tuple:
    """Add each `x[i]` to summary i. The max skips a NaN, but the total does not.

    Where there is no class, `x` is -inf and `w` is 0. `x_earlier` is also -inf from the target on.
    """
    top = tl.minimum(tl.maximum(summary[0], tl.max(x, 1)), FLOAT32_MAX)
    total, gap, mass, rest, tilt = _raised(summary, top, COUNT, NLL_SUM)
    below = top[:, None] - x  # subtract before scaling, while the difference of two large logits is still exact
    e, earlier = tl.exp2(below * -LOG2_E), summary[6]
    if NLL_SUM:
        gap += tl.sum(tl.where(w != 0, w * below, 0.0), 1)
        mass += tl.sum(w, 1)
    if COUNT > 3:  # In a confident row the minimum is 0 for the top class, and e for every other.
        rest += tl.sum(tl.minimum(e, below), 1)
    if COUNT > 5:
        tilt += tl.sum(e * tl.minimum(below, FLOAT32_MAX), 1)
        earlier = tl.maximum(earlier, tl.max(x_earlier, 1))
    return top, total + tl.sum(e, 1), gap, mass, rest, tilt, earlier


@triton.jit
def merge_pairs(first: tl.tuple, second: tl.tuple, COUNT: tl.constexpr, NLL_SUM: tl.constexpr) -> tl.tuple:
    """Merge two vectors of summaries, element by element."""
    top = tl.maximum(first[0], second[0])
    a, b = _raised(first, top, COUNT, NLL_SUM), _raised(second, top, COUNT, NLL_SUM)
    return top, a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3], a[4] + b[4], tl.maximum(first[6], second[6])


@triton.jit
def merge_all(summaries: tl.tuple, COUNT: tl.constexpr, NLL_SUM: tl.constexpr) -> tl.tuple:
    """Merge a vector of summaries into one."""
    top = tl.max(summaries[0], 0)
    sums, unused = _raised(summaries, top, COUNT, NLL_SUM), tl.zeros_like(top)
    merged: tl.tuple = (top, tl.sum(sums[0], 0))
    merged += (tl.sum(sums[1], 0), tl.sum(sums[2], 0)) if NLL_SUM else (unused, unused)
    merged += (tl.sum(sums[3], 0),) if COUNT > 3 else (unused,)
    merged += (tl.sum(sums[4], 0), tl.max(summaries[6], 0)) if COUNT > 5 else (unused, unused)
    return merged


@triton.jit
def log_sum_of(summary: tl.tuple, COUNT: tl.constexpr) -> tl.tensor:
    total = summary[1]
    log_sum = tl.log(total)
    if COUNT > 3:
        log_sum = tl.where((total >= 1) & (total < _CONFIDENT), log1p(summary[4]), log_sum)
    return log_sum


@triton.jit
def store_stats(
    summary: tl.tuple, picked: tl.tensor, stats: tl.tensor, rows: tl.tensor, row: tl.tensor, kept: tl.tensor,
    COUNT: tl.constexpr, NLL_SUM: tl.constexpr,
) -> None:  # fmt: skip
    """Store the first COUNT of `Stat` for whole rows, whose target has the logit `picked`."""
    top, total, gap, mass, _, tilt, earlier = summary
    log_sum, zero = log_sum_of(summary, COUNT), tl.zeros_like(top)
    nll = (top - picked) + log_sum if COUNT > 3 else zero
    nll_sum = tl.fma(mass, log_sum, gap) if NLL_SUM else zero
    is_top1 = tl.where((picked >= top) & (picked > earlier), 1.0, 0.0)
    every = (top, log_sum, top + log_sum, nll, nll_sum, log_sum + tilt / total, is_top1)
    for k in tl.static_range(COUNT):
        tl.store(stats + k * rows + row, tl.where(kept, every[k], 0.0), row < rows)
