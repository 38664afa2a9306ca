"""The sizes against which errors are judged, for logits and a second matrix."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._backends.loss_protocol import Kind, Loss, PairStat
from .._backends.reference import pairs as reference
from .._backends.reference.rows import Terms
from ._call import NEGLIGIBLE
from ._rows import growth

_HUGE = 1e20  # Larger log-ratios come from a mask in only one matrix, and float32 may overflow on them.


def _growth(loss: Loss, stats: Tensor) -> Tensor:
    tops = stats[PairStat.MAX].abs() + stats[PairStat.OTHER_MAX].abs()
    return growth(((loss.softcap or 0.0) + (loss.teacher_softcap or 0.0) + tops) / loss.temperature)


def _has_softmaxes(stats: Tensor) -> Tensor:
    return stats[PairStat.LOG_SUM].isfinite() & stats[PairStat.OTHER_LOG_SUM].isfinite()


def _divergence_size(value: Tensor, grown: Tensor) -> Tensor:
    """A small divergence is a mean of squared log-ratios, so an error in those counts in proportion to its root."""
    size = (value.abs() + value.abs().sqrt() / 8 + 1e-6) * grown
    return torch.where(value.isfinite() & (value > _HUGE), math.inf, size.nan_to_num(0.0, 0.0))


def _underflows(logits: Tensor, other: Tensor, loss: Loss, stats: Tensor) -> Tensor:
    """The rows whose divergence hangs on a probability too small for float32, at a class that the other side masks."""
    x, _, y = reference.matrices(logits, other, loss)
    log_p = (x - stats[PairStat.MAX, :, None]) / loss.temperature - stats[PairStat.LOG_SUM, :, None]
    log_q = (y - stats[PairStat.OTHER_MAX, :, None]) / loss.temperature - stats[PairStat.OTHER_LOG_SUM, :, None]
    log_weight, log_other = (log_p, log_q) if loss.kind == Kind.REVERSE_KL else (log_q, log_p)
    largest = torch.where(log_other < -_HUGE, log_weight, -math.inf).amax(1)
    return (largest < math.log(NEGLIGIBLE)) & (largest.exp() > 0)


def stat_sizes(logits: Tensor, other: Tensor, loss: Loss, stats: Tensor) -> Tensor:
    grown = _growth(loss, stats)
    sizes = (stats.abs().nan_to_num(0.0, 0.0) + 1) * grown
    sizes[PairStat.OTHER_VALUE] = stats[PairStat.OTHER_VALUE].abs()
    sizes[PairStat.VALUE] = _divergence_size(stats[PairStat.VALUE], grown)
    sizes[PairStat.LOG_RATIO] = sizes[PairStat.LOG_SUM] + sizes[PairStat.OTHER_LOG_SUM]
    sizes = torch.where(_has_softmaxes(stats), sizes, math.inf)
    sizes[PairStat.VALUE] = sizes[PairStat.VALUE].where(_has_softmaxes(stats) | stats[PairStat.VALUE].isfinite(), 0)
    if loss.kind != Kind.SOFT_TARGET:
        sizes[PairStat.VALUE].masked_fill_(_underflows(logits, other, loss, stats), math.inf)
    return sizes


def mixture_sizes(loss: Loss, stats: Tensor, sums: Tensor) -> Tensor:
    return torch.where(_has_softmaxes(stats), _divergence_size(sums, _growth(loss, stats)), math.inf)


def gradient_size(logits: Tensor, other: Tensor, loss: Loss, stats: Tensor, terms: Terms) -> Tensor:
    x, _, y = reference.matrices(logits, other, loss)
    p = ((x - stats[PairStat.MAX, :, None]) / loss.temperature - stats[PairStat.LOG_SUM, :, None]).exp()
    size = (terms.softmax.abs() + terms.pull.abs()) * (p + NEGLIGIBLE) / loss.temperature
    # The softcap's slope is left out, since where it saturates it has no relative accuracy.
    pulls = reference.gradient(x, other, loss._replace(scale=1.0, softcap=None), stats, terms._replace(softmax=0 * p))
    size = ((size + pulls.abs()) * loss.scale * _growth(loss, stats)[:, None]).nan_to_num(0.0, 0.0)
    if loss.kind == Kind.REVERSE_KL:  # The reference clamps the log-ratio of a class that the teacher masks.
        size = size.masked_fill((y < -_HUGE) & (p > 0), math.inf)
    return torch.where(_has_softmaxes(stats)[:, None], size, math.inf)
