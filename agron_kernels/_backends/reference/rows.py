"""The row primitives. They are differentiable, which gives the losses their second derivatives."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..protocol import Rows, Stat, real_dtype


def _read(rows: Rows) -> tuple[Tensor, Tensor | float]:
    """The capped logits as [R, V], and the slope of the cap."""
    x = _kept(rows, rows.logits.flatten(0, 1).to(real_dtype(rows.logits.dtype)))
    if rows.softcap is None:
        return x, 1.0
    tanh = torch.tanh(x / rows.softcap)
    return torch.where(x == -math.inf, x, rows.softcap * tanh), 1 - tanh * tanh


def _kept(rows: Rows, matrix: Tensor) -> Tensor:
    return matrix if rows.keep is None else torch.where(rows.keep[:, None], matrix, 0)


def _nan_if_outside(target: Tensor, width: int, matrix: Tensor) -> Tensor:
    return torch.where(((target >= 0) & (target < width))[:, None], matrix, math.nan)


def row_stats(rows: Rows, count: int) -> Tensor:
    x, _ = _read(rows)
    limit, width = torch.finfo(x.dtype).max, x.shape[1]
    top = x.detach().amax(1, keepdim=True).clamp(-limit, limit)
    shifted = x - top
    log_sum = shifted.exp().sum(1, keepdim=True).log()
    stats = [top, log_sum, top + log_sum]
    if rows.target is not None and count > Stat.NLL:
        picked = shifted.gather(1, rows.target.clamp(0, width - 1)[:, None])
        stats.append(_nan_if_outside(rows.target, width, log_sum - picked))
    if count > Stat.NLL_SUM:
        nll = log_sum - shifted
        stats.append((nll if rows.class_weight is None else nll * rows.class_weight).sum(1, keepdim=True))
    return _kept(rows, torch.cat(stats, 1)).T.contiguous()


def gradient(rows: Rows, stats: Tensor, a: Tensor, b: Tensor | None, c: Tensor | None) -> Tensor:
    """What `row_grad` stores, before rounding."""
    x, slope = _read(rows)
    width = x.shape[1]
    grad = a.reshape(-1, 1) * ((x - stats[Stat.MAX, :, None]) - stats[Stat.LOG_SUM, :, None]).exp()
    if b is not None and rows.target is not None:
        hit = torch.arange(width, device=x.device) == rows.target[:, None]
        grad = _nan_if_outside(rows.target, width, torch.where(hit, grad + b.reshape(-1, 1), grad))
    if c is not None:
        grad = grad + c.reshape(-1, 1) * (1 if rows.class_weight is None else rows.class_weight)
    return _kept(rows, grad * slope).view(rows.logits.shape)


def row_grad(rows: Rows, stats: Tensor, a: Tensor, b: Tensor | None, c: Tensor | None, out: Tensor) -> None:
    out.copy_(gradient(rows, stats, a, b, c))
