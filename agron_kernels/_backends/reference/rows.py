"""The row primitives in plain PyTorch. They are differentiable, which gives the losses their second derivatives."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..protocol import FACTOR_COUNT, Factor, ReducedLoss, Rows, Stat, Terms, real_dtype, widest_dtype


def kept_rows(rows: Rows) -> Tensor | None:
    """Which rows are kept, as a boolean [R]; None if all are."""
    keep = rows.target != rows.ignore_index if rows.keep is None and rows.target is not None else rows.keep
    return None if keep is None else keep.reshape(-1)


def only_where(rows: Rows, condition: Tensor) -> Rows:
    """The same rows, with those left out where the 0-d or [R] `condition` is false."""
    keep = kept_rows(rows)
    return rows._replace(keep=condition.expand(math.prod(rows.logits.shape[:-1])) if keep is None else keep & condition)


def _zero_left_out(rows: Rows, matrix: Tensor) -> Tensor:
    keep = kept_rows(rows)
    return matrix if keep is None else torch.where(keep[:, None], matrix, 0)


def _read(rows: Rows) -> tuple[Tensor, Tensor | float]:
    """The logits after the softcap as [R, V], and the slope of the softcap."""
    x = _zero_left_out(rows, rows.logits.reshape(-1, rows.logits.shape[-1]).to(real_dtype(rows.logits.dtype)))
    if rows.softcap is None:
        return x, 1.0
    tanh = torch.tanh(x / rows.softcap)
    return torch.where(x == -math.inf, x, rows.softcap * tanh), 1 - tanh * tanh


def _nan_if_outside(target: Tensor, width: int, matrix: Tensor) -> Tensor:
    return torch.where(((target >= 0) & (target < width)).reshape(-1, 1), matrix, math.nan)


def row_stats(rows: Rows, count: int) -> Tensor:
    x, _ = _read(rows)
    limit, width = torch.finfo(x.dtype).max, x.shape[1]
    top = x.detach().amax(1, keepdim=True).clamp(-limit, limit)
    shifted = x - top
    log_sum = shifted.exp().sum(1, keepdim=True).log()
    stats = [top, log_sum, top + log_sum]
    if rows.target is not None and count > Stat.NLL:
        picked = shifted.gather(1, rows.target.clamp(0, width - 1).reshape(-1, 1))
        stats.append(_nan_if_outside(rows.target, width, log_sum - picked))
    if count > Stat.NLL_SUM:
        nll = log_sum - shifted
        stats.append((nll if rows.class_weight is None else nll * rows.class_weight).sum(1, keepdim=True))
    return _zero_left_out(rows, torch.cat(stats, 1)).T.contiguous()


def gradient(rows: Rows, stats: Tensor, terms: Terms) -> Tensor:
    """What `row_grad` stores, before it is rounded to the dtype of the logits."""
    x, slope = _read(rows)
    width = x.shape[1]
    grad = terms.softmax.reshape(-1, 1) * ((x - stats[Stat.MAX, :, None]) - stats[Stat.LOG_SUM, :, None]).exp()
    if terms.onehot is not None and rows.target is not None:
        hit = torch.arange(width, device=rows.target.device) == rows.target.reshape(-1, 1)
        grad = _nan_if_outside(rows.target, width, torch.where(hit, grad + terms.onehot.reshape(-1, 1), grad))
    if terms.uniform is not None:
        grad = grad + terms.uniform.reshape(-1, 1) * (1 if rows.class_weight is None else rows.class_weight)
    return _zero_left_out(rows, grad * slope).view(rows.logits.shape)


def row_grad(rows: Rows, stats: Tensor, terms: Terms, out: Tensor) -> None:
    out.copy_(gradient(rows, stats, terms))


def reduced_loss(rows: Rows, loss: ReducedLoss) -> tuple[Tensor, Tensor | None, Tensor]:
    stats, keep = row_stats(rows, loss.stat_count(rows)), kept_rows(rows)
    wide = stats.to(widest_dtype(stats.device))
    share, zero = wide.new_ones(()), wide.new_zeros(())
    if loss.mean:
        share = share / (stats.shape[1] if keep is None else keep.count_nonzero().clamp(min=1))

    z_term = z_factor = zero
    if loss.z_weight is not None:
        z_term, z_factor = loss.z_weight * wide[Stat.LOGSUMEXP].square().sum() * share, 2 * share * loss.z_weight
    value, factors = z_term, [zero, z_factor, zero, zero]
    if rows.target is not None:
        hit, spread = 1 - loss.label_smoothing, loss.label_smoothing / rows.logits.shape[-1]
        value = value + hit * wide[Stat.NLL].sum() * share
        if loss.label_smoothing:
            value = value + spread * wide[Stat.NLL_SUM].sum() * share
        factors = [share, z_factor, -hit * share, -spread * share]
    saved = torch.cat([stats.flatten(), torch.stack(factors).to(stats.dtype)])
    return value.to(stats.dtype), z_term.to(stats.dtype, copy=True) if loss.wants_z_term else None, saved


def reduced_loss_terms(rows: Rows, saved: Tensor, stats: Tensor, upstream: Tensor) -> Terms:
    """The terms of a reduced loss. `stats` comes apart from `saved`, so that a caller can differentiate through it."""
    factors = saved[-FACTOR_COUNT:]
    z = factors[Factor.Z] * torch.where(factors[Factor.Z] == 0, 0, stats[Stat.LOGSUMEXP])
    onehot = None if rows.target is None else upstream * factors[Factor.ONEHOT]
    return Terms(upstream * (factors[Factor.SOFTMAX] + z), onehot, upstream * factors[Factor.UNIFORM])


def reduced_loss_grad(rows: Rows, saved: Tensor, upstream: Tensor, out: Tensor) -> None:
    stats = saved[:-FACTOR_COUNT].view(-1, rows.logits.numel() // rows.logits.shape[-1])
    rows = only_where(rows, upstream != 0)
    row_grad(rows, stats, reduced_loss_terms(rows, saved, stats, upstream), out)
