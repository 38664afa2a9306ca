"""The primitives on two matrices, in plain PyTorch. They are differentiable, and float64 keeps small results right."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..protocol import FACTOR_COUNT, Factor, Measure, Pair, PairStat, Rows, real_dtype, widest_dtype
from .rows import from_top, read, zero_left_out


def _matrices(pair: Pair) -> tuple[Tensor, Tensor | float, Tensor]:
    """The logits as [R, V], the slope of their softcap, and the other matrix. Soft targets become class weights."""
    wide = widest_dtype(pair.logits.device)
    x, slope = read(Rows(pair.logits.to(wide), pair.keep, softcap=pair.softcap))
    y, _ = read(Rows(pair.other.to(wide), pair.keep))
    if pair.measure is Measure.SOFT_TARGET:
        y = (pair.share * y + pair.spread) * (1 if pair.class_weight is None else pair.class_weight)
    return x, slope, y


def _times(weight: Tensor, value: Tensor) -> Tensor:
    """`weight * value`, where 0 times anything is 0."""
    return weight * torch.where(weight == 0, 0, value)


def _divergence(log_weight: Tensor, log_other: Tensor) -> Tensor:
    return _times(log_weight.exp(), log_weight - log_other).sum(1, keepdim=True).clamp(min=0)


def _stacked(pair: Pair, columns: list[Tensor]) -> Tensor:
    stats = zero_left_out(Rows(pair.logits, pair.keep), torch.cat(columns, 1))
    return stats.T.to(real_dtype(pair.logits.dtype)).contiguous()


def pair_stats(pair: Pair) -> Tensor:
    (x, _, y), dtype = _matrices(pair), real_dtype(pair.logits.dtype)
    top, log_sum, log_p = from_top(x, dtype, pair.scale)
    zero, first = torch.zeros_like(top), [top, log_sum, pair.scale * top + log_sum]
    if pair.measure is Measure.SOFT_TARGET:
        return _stacked(pair, [*first, _times(y, -log_p).sum(1, keepdim=True), y.sum(1, keepdim=True), *[zero] * 3])
    other_top, other_log_sum, log_q = from_top(y, dtype, pair.scale)
    value = _divergence(log_p, log_q) if pair.measure is Measure.REVERSE_KL else _divergence(log_q, log_p)
    rounding = (top.to(dtype) - other_top.to(dtype)).to(top.dtype) - (top - other_top)
    log_ratio = log_sum - other_log_sum - pair.scale * rounding.nan_to_num(0.0, 0.0, 0.0)
    return _stacked(pair, [*first, value, zero, other_top, other_log_sum, log_ratio])


class _Compared(NamedTuple):
    p: Tensor
    q: Tensor
    log_ratio: Tensor  # log(p / q), kept within a finite range


def _compared(pair: Pair, x: Tensor, y: Tensor, stats: Tensor) -> _Compared:
    own = stats[:, :, None]
    p = ((x - own[PairStat.MAX]) * pair.scale - own[PairStat.LOG_SUM]).exp()
    q = ((y - own[PairStat.OTHER_MAX]) * pair.scale - own[PairStat.OTHER_LOG_SUM]).exp()
    log_ratio = ((x - y) - (own[PairStat.MAX] - own[PairStat.OTHER_MAX])) * pair.scale - own[PairStat.LOG_RATIO]
    return _Compared(p, q, torch.where((x == -math.inf) & (y == -math.inf), 0, log_ratio).clamp(-1e30, 1e30))


def _log_mixture_over(log_ratio: Tensor, share_of_other: float) -> Tensor:
    """log(m / p), given log(p / q) and the share of q in m."""
    below, above = log_ratio.clamp(max=0), torch.where(log_ratio > 0, log_ratio, 0)
    return (share_of_other * (-above).expm1()).log1p() + ((1 - share_of_other) * below.expm1()).log1p() - below


def mixture_sums(pair: Pair, stats: Tensor) -> Tensor:
    x, _, y = _matrices(pair)
    p, q, log_ratio = _compared(pair, x, y, stats)
    sums = []
    for own, u in ((p, _log_mixture_over(log_ratio, pair.share)), (q, _log_mixture_over(-log_ratio, pair.spread))):
        near, far = own * (u.clamp(max=1).expm1() - u), pair.share * q + pair.spread * p - own - own * u
        sums.append(torch.where(u < 1, near, far).sum(1, keepdim=True))
    return _stacked(pair, sums)


def pair_gradient(pair: Pair, stats: Tensor, softmax: Tensor, factor: Tensor) -> Tensor:
    """What `pair_grad` stores, before it is rounded to the dtype of the logits."""
    (x, slope, y), softmax, factor = _matrices(pair), softmax.reshape(-1, 1), factor.reshape(-1, 1)
    if pair.measure is Measure.SOFT_TARGET:
        log_p = x - stats[PairStat.MAX, :, None] - stats[PairStat.LOG_SUM, :, None]
        grad = (softmax * log_p.exp() + factor * y) * slope
        peak = softmax + factor * y.to(softmax.dtype)  # They cancel for a confident row, so both are rounded alike.
        grad = torch.where(log_p > -0.5, (peak + softmax * log_p.expm1()) * slope, grad)
    else:
        p, q, log_ratio = _compared(pair, x, y, stats)
        if pair.measure is Measure.FORWARD_KL:
            direction = torch.where(log_ratio.abs() < 1, q * log_ratio.clamp(max=1).expm1(), p - q)
        else:
            direction = p * (
                log_ratio if pair.measure is Measure.REVERSE_KL else -_log_mixture_over(log_ratio, pair.share)
            )
        grad = (softmax * p + factor * direction) * pair.scale
    return zero_left_out(Rows(pair.logits, pair.keep), grad).view(pair.logits.shape)


def pair_grad(pair: Pair, stats: Tensor, softmax: Tensor, factor: Tensor, out: Tensor) -> None:
    out.copy_(pair_gradient(pair, stats, softmax, factor))


def reduced_loss_terms(pair: Pair, saved: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    """The `softmax` and `factor` of a `ReducedLoss` on a pair. Its SOFTMAX is the share of one row."""
    stats, factors = saved[:-FACTOR_COUNT].view(len(PairStat), -1), saved[-FACTOR_COUNT:]
    share = upstream * factors[Factor.SOFTMAX]
    if pair.measure is Measure.SOFT_TARGET:
        z = _times(factors[Factor.Z], stats[PairStat.LOGSUMEXP])
        return share * stats[PairStat.MASS] + upstream * z, -share
    return -share * stats[PairStat.VALUE] if pair.measure is Measure.REVERSE_KL else torch.zeros_like(share), share
