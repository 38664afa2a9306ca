"""The same for logits and a second matrix. It is differentiable too, and float64 keeps small results right.

Wherever a probability or a weight is 0, so is its term. The direction of the gradient's `pull` is

    SOFT_TARGET: w        FORWARD_KL: p - q        REVERSE_KL: p * log(p / q)        MIXTURE: p * log(p / m)
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..loss_protocol import Kind, Loss, PairStat
from ..protocol import real_dtype, widest_dtype
from .rows import Terms, from_top, pulled, read, zero_left_out


def matrices(logits: Tensor, other: Tensor, loss: Loss) -> tuple[Tensor, Tensor | float, Tensor]:
    """The logits as [R, V], the slope of their scale and softcap, and the other matrix. Soft targets become w."""
    wide = widest_dtype(logits.device)
    x, slope = read(logits.to(wide), loss.keep, loss.scale, loss.softcap)
    y, _ = read(other.to(wide), loss.keep, loss.teacher_scale, loss.teacher_softcap)
    if loss.kind == Kind.SOFT_TARGET:
        y = (loss.hit * y + loss.spread / loss.classes) * (1 if loss.class_weight is None else loss.class_weight)
    return x, slope, y


def times(weight: Tensor, value: Tensor) -> Tensor:
    """`weight * value`, where 0 times anything is 0."""
    return weight * torch.where(weight == 0, 0, value)


def _divergence(log_weight: Tensor, log_other: Tensor) -> Tensor:
    return times(log_weight.exp(), log_weight - log_other).sum(1, keepdim=True).clamp(min=0)


def _stacked(logits: Tensor, loss: Loss, columns: list[Tensor]) -> Tensor:
    return zero_left_out(loss.keep, torch.cat(columns, 1)).T.to(real_dtype(logits.dtype)).contiguous()


def stats(logits: Tensor, other: Tensor, loss: Loss) -> Tensor:
    """A mixture's VALUE is that of FORWARD_KL until `mixture_sums` replaces it."""
    (x, _, y), dtype = matrices(logits, other, loss), real_dtype(logits.dtype)
    top, log_sum, log_p = from_top(x, dtype, loss.temperature)
    zero, own = torch.zeros_like(top), [top, log_sum, top / loss.temperature + log_sum]
    if loss.kind == Kind.SOFT_TARGET:
        value, mass = times(y, -log_p).sum(1, keepdim=True), y.sum(1, keepdim=True)
        return _stacked(logits, loss, [*own, value, mass, zero, zero, zero])
    other_top, other_log_sum, log_q = from_top(y, dtype, loss.temperature)
    value = _divergence(log_p, log_q) if loss.kind == Kind.REVERSE_KL else _divergence(log_q, log_p)
    rounding = (top.to(dtype) - other_top.to(dtype)).to(top.dtype) - (top - other_top)
    log_ratio = log_sum - other_log_sum - rounding.nan_to_num(0.0, 0.0, 0.0) / loss.temperature
    return _stacked(logits, loss, [*own, value, zero, other_top, other_log_sum, log_ratio])


class _Compared(NamedTuple):
    p: Tensor
    q: Tensor
    log_ratio: Tensor  # log(p / q), kept within a finite range


def _compared(x: Tensor, y: Tensor, stats: Tensor, temperature: float) -> _Compared:
    own = stats[:, :, None]
    p = ((x - own[PairStat.MAX]) / temperature - own[PairStat.LOG_SUM]).exp()
    q = ((y - own[PairStat.OTHER_MAX]) / temperature - own[PairStat.OTHER_LOG_SUM]).exp()
    log_ratio = ((x - y) - (own[PairStat.MAX] - own[PairStat.OTHER_MAX])) / temperature - own[PairStat.LOG_RATIO]
    return _Compared(p, q, torch.where((x == -math.inf) & (y == -math.inf), 0, log_ratio).clamp(-1e30, 1e30))


def _log_mixture_over(log_ratio: Tensor, share_of_other: float) -> Tensor:
    """log(m / p), given log(p / q) and the share of q in m."""
    below, above = log_ratio.clamp(max=0), torch.where(log_ratio > 0, log_ratio, 0)
    return (share_of_other * (-above).expm1()).log1p() + ((1 - share_of_other) * below.expm1()).log1p() - below


def with_mixture(logits: Tensor, other: Tensor, loss: Loss, stats: Tensor) -> Tensor:
    """The statistics with KL(p || m) and KL(q || m) in their places."""
    x, _, y = matrices(logits, other, loss)
    p, q, log_ratio = _compared(x, y, stats, loss.temperature)
    sums = []
    for own, u in ((p, _log_mixture_over(log_ratio, loss.spread)), (q, _log_mixture_over(-log_ratio, loss.hit))):
        near, far = own * (u.clamp(max=1).expm1() - u), loss.spread * q + loss.hit * p - own - own * u
        sums.append(torch.where(u < 1, near, far).sum(1, keepdim=True))
    return torch.cat([stats[: PairStat.VALUE], _stacked(logits, loss, sums), stats[PairStat.OTHER_MAX :]])


def gradient(logits: Tensor, other: Tensor, loss: Loss, stats: Tensor, terms: Terms) -> Tensor:
    x, slope, y = matrices(logits, other, loss)
    if loss.kind == Kind.SOFT_TARGET:  # The two terms cancel for a confident row, so both are rounded alike.
        log_p = x - stats[PairStat.MAX, :, None] - stats[PairStat.LOG_SUM, :, None]
        grad = pulled(terms.softmax, terms.pull * y.to(terms.pull.dtype), log_p)
    else:
        p, q, log_ratio = _compared(x, y, stats, loss.temperature)
        if loss.kind == Kind.FORWARD_KL:
            direction = torch.where(log_ratio.abs() < 1, q * log_ratio.clamp(max=1).expm1(), p - q)
        else:
            direction = p * (log_ratio if loss.kind == Kind.REVERSE_KL else -_log_mixture_over(log_ratio, loss.spread))
        grad = (terms.softmax * p + terms.pull * direction) / loss.temperature
    return zero_left_out(loss.keep, grad * slope).view(logits.shape)
