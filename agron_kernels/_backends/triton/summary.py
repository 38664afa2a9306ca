"""The arithmetic of an online softmax.

Four numbers summarise any set of logits, and the summaries of disjoint sets can be merged:

    top     the max, clamped to the finite range
    total   sum(exp(x - top))
    gap     sum(w * (top - x)), for class weights w; only NLL_SUM needs this and the next
    mass    sum(w)
"""

from __future__ import annotations

import triton
import triton.language as tl

from .elements import FLOAT32_MAX
from .rows import LOG2_E


@triton.jit
def empty(N: tl.constexpr) -> tl.tuple:
    """N summaries of no logits."""
    zero = tl.zeros((N,), tl.float32)
    return tl.full((N,), -FLOAT32_MAX, tl.float32), zero, zero, zero


@triton.jit
def _raised(summary: tl.tuple, new_top: tl.tensor) -> tl.tuple:
    """The total, gap and mass of the same logits, measured from a higher top."""
    top, total, gap, mass = summary
    rise = new_top - top  # this may overflow to inf, and a mass of 0 times inf would be NaN
    return total * tl.exp2(rise * -LOG2_E), tl.where(mass == 0, gap, tl.fma(mass, rise, gap)), mass


@triton.jit
def absorb(summary: tl.tuple, x: tl.tensor, w: tl.tensor, mask: tl.tensor, NLL_SUM: tl.constexpr) -> tl.tuple:
    """Add each `x[i]`, which is -inf outside `mask`, to summary i. The max skips a NaN, but the total does not."""
    top = tl.minimum(tl.maximum(summary[0], tl.max(x, 1)), FLOAT32_MAX)
    total, gap, mass = _raised(summary, top)
    below = top[:, None] - x  # subtract before scaling, while the difference of two large logits is still exact
    total += tl.sum(tl.exp2(below * -LOG2_E), 1)
    if NLL_SUM:
        gap += tl.sum(tl.where(mask, w * below, 0.0), 1)
        mass += tl.sum(w, 1)
    return top, total, gap, mass


@triton.jit
def merge_pairs(first: tl.tuple, second: tl.tuple) -> tl.tuple:
    """Merge two vectors of summaries, element by element."""
    top = tl.maximum(first[0], second[0])
    a, b = _raised(first, top), _raised(second, top)
    return top, a[0] + b[0], a[1] + b[1], a[2] + b[2]


@triton.jit
def merge_all(summaries: tl.tuple) -> tl.tuple:
    """Merge a vector of summaries into one."""
    top = tl.max(summaries[0], 0)
    total, gap, mass = _raised(summaries, top)
    return top, tl.sum(total, 0), tl.sum(gap, 0), tl.sum(mass, 0)


@triton.jit
def store_stats(
    summary: tl.tuple, picked: tl.tensor, stats: tl.tensor, count: tl.tensor, rows: tl.tensor, row: tl.tensor,
    kept: tl.tensor, NLL_SUM: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Store the first `count` of `Stat` for whole rows, whose target has the logit `picked`.

    Returns LOGSUMEXP, NLL and NLL_SUM, with 0 for a statistic that is not stored.
    """
    top, total, gap, mass = summary
    log_sum = tl.log(total)
    exists = row < rows
    stats += row
    logsumexp = tl.where(kept, top + log_sum, 0.0)
    nll, nll_sum = tl.zeros_like(logsumexp), tl.zeros_like(logsumexp)
    tl.store(stats, tl.where(kept, top, 0.0), exists)
    tl.store(stats + rows, tl.where(kept, log_sum, 0.0), exists)
    tl.store(stats + 2 * rows, logsumexp, exists)
    if count > 3:
        nll = tl.where(kept, (top - picked) + log_sum, 0.0)
        tl.store(stats + 3 * rows, nll, exists)
    if NLL_SUM:
        nll_sum = tl.where(kept, tl.fma(mass, log_sum, gap), 0.0)
        tl.store(stats + 4 * rows, nll_sum, exists)
    return logsumexp, nll, nll_sum
