"""The statistics and the gradient of one matrix of logits. They are differentiable, for second derivatives."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..loss_protocol import Loss, Stat
from ..protocol import real_dtype


class Terms(NamedTuple):
    """The coefficients of a gradient, each [R, 1] or [1, 1]. With p = softmax(x), it is

        softmax * p + pull * direction + uniform * class_weight - entropy * p * (log(p) + ENTROPY)

    For one matrix, the direction is the target's one-hot vector. pairs.py has the others.
    """

    softmax: Tensor
    pull: Tensor
    uniform: Tensor | None = None
    entropy: Tensor | None = None


def kept_rows(loss: Loss) -> Tensor | None:
    """Which rows are kept, as a boolean [R]; None if all are."""
    return loss.target != loss.ignore_index if loss.keep is None and loss.target is not None else loss.keep


def zero_left_out(keep: Tensor | None, matrix: Tensor) -> Tensor:
    return matrix if keep is None else torch.where(keep[:, None], matrix, 0)


def read(
    logits: Tensor, keep: Tensor | None, scale: float = 1.0, softcap: float | None = None
) -> tuple[Tensor, Tensor | float]:
    """The logits after the scale and the softcap as [R, V], and the slope of those two."""
    x = zero_left_out(keep, logits.reshape(-1, logits.shape[-1]).to(real_dtype(logits.dtype)))
    x = x if scale == 1 else x * scale
    if softcap is None:
        return x, scale
    tanh = torch.tanh(x / softcap)
    return torch.where(x == -math.inf, x, softcap * tanh), (1 - tanh * tanh) * scale


def from_top(x: Tensor, dtype: torch.dtype, temperature: float = 1.0) -> tuple[Tensor, Tensor, Tensor]:
    """The max within the range of `dtype`, the log-sum and the log-softmax. The top class is summed apart."""
    top, first = x.detach().max(1, keepdim=True)
    top = top.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    shifted = x - top if temperature == 1 else (x - top) / temperature
    log_sum = (shifted.exp().scatter(1, first, 0.0).sum(1, keepdim=True) + shifted.gather(1, first).expm1()).log1p()
    return top, log_sum, shifted - log_sum


def stats(logits: Tensor, loss: Loss) -> Tensor:
    x, _ = read(logits, keep := kept_rows(loss), loss.scale, loss.softcap)
    (top, log_sum, log_p), width = from_top(x, x.dtype), x.shape[1]
    columns = [top, log_sum, top + log_sum]
    if loss.target is not None:
        target = loss.target[:, None]
        picked = log_p.gather(1, target.clamp(0, width - 1))
        columns.append(torch.where((target >= 0) & (target < width), 0 - picked, math.nan))
        if loss.with_nll_sum:
            weight = loss.class_weight
            nll = -log_p if weight is None else torch.where(weight == 0, 0, -log_p) * weight
            columns.append(nll.sum(1, keepdim=True))
        elif loss.with_entropy:
            columns.append(torch.zeros_like(top))
        if loss.with_entropy:
            columns.append(0 - (log_p.exp() * _finite(log_p)).sum(1, keepdim=True))
            columns.append((x.argmax(1, keepdim=True) == target).to(x.dtype))
    return zero_left_out(keep, torch.cat(columns, 1)).T.contiguous()


def _finite(log_p: Tensor) -> Tensor:
    """For a product with the probability, which is 0 wherever this changes anything."""
    return log_p.clamp(min=-1e4)


def pulled(softmax: Tensor, pull: Tensor, log_p: Tensor) -> Tensor:
    """`softmax * p + pull`. Where p is nearly 1 the two cancel first, so that the rest keeps its digits."""
    return torch.where(log_p > -0.5, (softmax + pull) + softmax * log_p.expm1(), softmax * log_p.exp() + pull)


def entropy_slope(log_p: Tensor, stats: Tensor) -> Tensor:
    return -log_p.exp() * (_finite(log_p) + stats[Stat.ENTROPY, :, None])


def gradient(logits: Tensor, loss: Loss, stats: Tensor, terms: Terms) -> Tensor:
    x, slope = read(logits, keep := kept_rows(loss), loss.scale, loss.softcap)
    log_p = (x - stats[Stat.MAX, :, None]) - stats[Stat.LOG_SUM, :, None]
    grad = terms.softmax * log_p.exp()
    if loss.target is not None:
        nll, is_target = stats[Stat.NLL, :, None], torch.arange(x.shape[1], device=stats.device) == loss.target[:, None]
        grad = torch.where(is_target | nll.isnan(), pulled(terms.softmax, terms.pull, -nll), grad)
    if terms.uniform is not None:
        grad = grad + terms.uniform * (1 if loss.class_weight is None else loss.class_weight)
    if terms.entropy is not None:
        grad = grad + terms.entropy * entropy_slope(log_p, stats)
    return zero_left_out(keep, grad * slope).view(logits.shape)
