"""The sizes against which errors are judged, for one matrix of logits."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._backends.loss_protocol import Loss, Stat
from .._backends.reference.rows import Terms, read
from ._call import FLOAT32, NEGLIGIBLE

_ROUNDING = 4 * FLOAT32.eps  # of the difference of two shaped logits, as a share of their size


def growth(reach: Tensor | float) -> Any:
    """How much larger a softmax's errors are, if float32 has had to round logits of this size before it."""
    return 1 + reach / 32


def _growth(loss: Loss, top: Tensor) -> Any:
    """The scale and the softcap round each logit. That error is in an exponent, so near 1 it stops being linear."""
    reach = torch.full_like(top, loss.softcap or 0.0) if loss.softcap or loss.scale == 1 else top.abs()
    return growth((reach * _ROUNDING).clamp(max=200).expm1() / _ROUNDING)


def stat_sizes(logits: Tensor, loss: Loss, stats: Tensor) -> Tensor:
    """Most statistics keep their digits however small they are, and so they are their own size."""
    top, own = stats[Stat.MAX].abs(), stats.abs().nan_to_num(0.0, 0.0)
    sizes = own.clone()
    sizes[Stat.MAX] += (loss.softcap or 0.0) / 32
    sizes[Stat.LOG_SUM] += 1 if len(stats) <= Stat.NLL else (own[Stat.NLL] > 0.5).double()
    if len(stats) > Stat.NLL_SUM:
        weight = logits.shape[1] if loss.class_weight is None else loss.class_weight.abs().sum()
        sizes[Stat.NLL_SUM] += weight * growth(top)
    sizes[Stat.LOG_SUM :] *= _growth(loss, top)
    sizes[Stat.LOGSUMEXP] = (top + own[Stat.LOG_SUM] + 1) * growth(loss.softcap or 0.0)
    if len(stats) > Stat.IS_TOP1:
        sizes[Stat.IS_TOP1] = torch.where(_may_tie(logits, loss, stats[Stat.MAX]), math.inf, 1.0)
    # Of a row without a softmax, only the log-sum and the logsumexp are defined.
    sizes = torch.where(stats[Stat.LOG_SUM].isfinite() & ~(stats.isfinite() & (own > FLOAT32.max / 2)), sizes, math.inf)
    sizes[Stat.LOG_SUM : Stat.NLL] = sizes[Stat.LOG_SUM : Stat.NLL].where(stats[Stat.LOG_SUM].isfinite(), 0)
    if loss.softcap is not None and loss.scale > 1:  # A finite mask may overflow to -inf, which is not capped.
        sizes.masked_fill_((logits.nan_to_num(0.0, 0.0, 0.0).abs() * loss.scale > FLOAT32.max).any(1), math.inf)
    return sizes


def _may_tie(logits: Tensor, loss: Loss, top: Tensor) -> Tensor:
    """Whether the scale or the softcap may round two different logits to the same maximum."""
    if loss.scale == 1 and loss.softcap is None:
        return torch.zeros_like(top, dtype=torch.bool)
    margin = 8 * FLOAT32.eps * (top.abs() + (loss.softcap or 0.0))
    return (read(logits, loss.keep, loss.scale, loss.softcap)[0] >= (top - margin)[:, None]).sum(1) > 1


def gradient_size(logits: Tensor, loss: Loss, stats: Tensor, terms: Terms) -> Tensor:
    """The sum of the sizes of the terms. Each class has its own, so that an unlikely one is checked too."""
    softmax, pull, uniform, entropy = terms
    log_p = (
        read(logits, loss.keep, loss.scale, loss.softcap)[0] - stats[Stat.MAX, :, None] - stats[Stat.LOG_SUM, :, None]
    )
    if entropy is not None:
        softmax = softmax + entropy * (1 + log_p.abs().clamp(max=1e4) + stats[Stat.ENTROPY, :, None])
    size = softmax * (log_p.exp() + NEGLIGIBLE) * _growth(loss, stats[Stat.MAX, :, None])
    if loss.target is not None:
        size = size + pull * (torch.arange(size.shape[1], device=size.device) == loss.target[:, None])
    if uniform is not None:
        size = size + uniform * (1 if loss.class_weight is None else loss.class_weight.abs())
    # Beside a logit of +inf, the other classes may get 0 or NaN.
    size = size.nan_to_num(0.0, 0.0).masked_fill((stats[Stat.LOG_SUM, :, None] == math.inf) & ~log_p.isnan(), math.inf)
    return size * loss.scale
