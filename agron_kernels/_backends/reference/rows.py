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


def zero_left_out(rows: Rows, matrix: Tensor) -> Tensor:
    keep = kept_rows(rows)
    return matrix if keep is None else torch.where(keep[:, None], matrix, 0)


def read(rows: Rows) -> tuple[Tensor, Tensor | float]:
    """The logits after the scale and the softcap as [R, V], and the slope of those two."""
    x = zero_left_out(rows, rows.logits.reshape(-1, rows.logits.shape[-1]).to(real_dtype(rows.logits.dtype)))
    x = x if rows.scale == 1 else x * rows.scale
    if rows.softcap is None:
        return x, rows.scale
    tanh = torch.tanh(x / rows.softcap)
    return torch.where(x == -math.inf, x, rows.softcap * tanh), (1 - tanh * tanh) * rows.scale


def from_top(x: Tensor, dtype: torch.dtype, scale: float = 1.0) -> tuple[Tensor, Tensor, Tensor]:
    """The max within the range of `dtype`, the log-sum and the log-softmax. The top class is summed apart."""
    top, first = x.detach().max(1, keepdim=True)
    top = top.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    shifted = x - top if scale == 1 else (x - top) * scale
    log_sum = (shifted.exp().scatter(1, first, 0.0).sum(1, keepdim=True) + shifted.gather(1, first).expm1()).log1p()
    return top, log_sum, shifted - log_sum


def _nan_if_outside(target: Tensor, width: int, matrix: Tensor) -> Tensor:
    return torch.where(((target >= 0) & (target < width)).reshape(-1, 1), matrix, math.nan)


def _finite(log_p: Tensor) -> Tensor:
    """For a product with the probability, which is 0 wherever this changes anything."""
    return log_p.clamp(min=-1e4)


def row_stats(rows: Rows, count: int, with_nll_sum: bool = True) -> Tensor:
    x, _ = read(rows)
    (top, log_sum, log_p), width = from_top(x, x.dtype), x.shape[1]
    stats = [top, log_sum, top + log_sum]
    if rows.target is not None and count > Stat.NLL:
        picked = log_p.gather(1, rows.target.clamp(0, width - 1).reshape(-1, 1))
        stats.append(_nan_if_outside(rows.target, width, 0 - picked))
    if count > Stat.NLL_SUM:
        weight = rows.class_weight
        nll = -log_p if weight is None else torch.where(weight == 0, 0, -log_p) * weight
        stats.append(nll.sum(1, keepdim=True) if with_nll_sum else torch.zeros_like(top))
    if rows.target is not None and count > Stat.ENTROPY:
        stats.append(0 - (log_p.exp() * _finite(log_p)).sum(1, keepdim=True))
        stats.append((x.argmax(1) == rows.target.reshape(-1))[:, None].to(x.dtype))
    return zero_left_out(rows, torch.cat(stats, 1)).T.contiguous()


def gradient(rows: Rows, stats: Tensor, terms: Terms) -> Tensor:
    """What `row_grad` stores, before it is rounded to the dtype of the logits."""
    x, slope = read(rows)
    width, softmax = x.shape[1], terms.softmax.reshape(-1, 1)
    log_p = (x - stats[Stat.MAX, :, None]) - stats[Stat.LOG_SUM, :, None]
    grad = softmax * (p := log_p.exp())
    if terms.onehot is not None and rows.target is not None:
        target, onehot = rows.target.reshape(-1, 1), terms.onehot.reshape(-1, 1)
        own = log_p.gather(1, target.clamp(0, width - 1))
        at_target = torch.where(own > -0.5, (softmax + onehot) + softmax * own.expm1(), softmax * own.exp() + onehot)
        hit = torch.arange(width, device=target.device) == target
        grad = _nan_if_outside(rows.target, width, torch.where(hit, at_target, grad))
    if terms.uniform is not None:
        grad = grad + terms.uniform.reshape(-1, 1) * (1 if rows.class_weight is None else rows.class_weight)
    if terms.entropy is not None:
        grad = grad - terms.entropy.reshape(-1, 1) * p * (_finite(log_p) + stats[Stat.ENTROPY, :, None])
    return zero_left_out(rows, grad * slope).view(rows.logits.shape)


def row_grad(rows: Rows, stats: Tensor, terms: Terms, out: Tensor) -> None:
    out.copy_(gradient(rows, stats, terms))


def _target_weights(rows: Rows) -> Tensor:
    """Those of rows that are left out are 0."""
    assert rows.target is not None and rows.class_weight is not None
    weights, keep = rows.class_weight[rows.target.reshape(-1).clamp(0, len(rows.class_weight) - 1)], kept_rows(rows)
    return weights if keep is None else torch.where(keep, weights, 0)


def reduced_loss(rows: Rows, loss: ReducedLoss) -> tuple[Tensor, Tensor | None, Tensor]:
    return reduced_from(rows, loss, row_stats(rows, loss.stat_count(rows)))


def reduced_from(rows: Rows, loss: ReducedLoss, stats: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """What `reduced_loss` returns, given the statistics of its rows."""
    keep, wide = kept_rows(rows), stats.to(widest_dtype(stats.device))
    share, zero = wide.new_ones(()), wide.new_zeros(())
    if loss.mean:
        share = share / (stats.shape[1] if keep is None else keep.count_nonzero().clamp(min=1))

    z_terms, z_factor = torch.zeros_like(wide[0]), zero
    if loss.z_weight is not None:
        z_terms, z_factor = loss.z_weight * wide[Stat.LOGSUMEXP].square() * share, 2 * share * loss.z_weight
    values, factors = z_terms, [zero, z_factor, zero, zero]
    if rows.target is not None:
        hit, spread = 1 - loss.label_smoothing, loss.label_smoothing / rows.logits.shape[-1]
        nll, softmax = wide[Stat.NLL], share
        if rows.class_weight is not None:
            weights = _target_weights(rows).to(wide.dtype)
            share = torch.where(weights.sum() == 0, 0, 1 / weights.sum()) if loss.mean else share
            nll, softmax = nll * weights, spread * share * rows.class_weight.sum() if spread else zero
        values = values + (hit * nll + spread * wide[Stat.NLL_SUM] if spread else nll) * share
        factors = [softmax, z_factor, -hit * share, -spread * share]
    saved = torch.cat([stats.flatten(), torch.stack(factors).to(stats.dtype)])
    value = values.view(rows.logits.shape[:-1]) if loss.each else values.sum()
    return value.to(stats.dtype, copy=True), z_terms.sum().to(stats.dtype) if loss.wants_z_term else None, saved


def reduced_loss_terms(rows: Rows, saved: Tensor, stats: Tensor, upstream: Tensor) -> Terms:
    """The terms of a reduced loss. `stats` comes apart from `saved`, so that a caller can differentiate through it."""
    factors = saved[-FACTOR_COUNT:]
    z = factors[Factor.Z] * torch.where(factors[Factor.Z] == 0, 0, stats[Stat.LOGSUMEXP])
    softmax, onehot = factors[Factor.SOFTMAX], factors[Factor.ONEHOT]
    if rows.class_weight is not None:
        onehot = onehot * _target_weights(rows)
        softmax = softmax - onehot
    return Terms(
        upstream * (softmax + z), None if rows.target is None else upstream * onehot, upstream * factors[Factor.UNIFORM]
    )


def reduced_loss_grad(rows: Rows, saved: Tensor, upstream: Tensor, out: Tensor) -> None:
    stats = saved[:-FACTOR_COUNT].view(-1, rows.logits.numel() // rows.logits.shape[-1])
    upstream = upstream.flatten() if upstream.ndim else upstream
    rows = only_where(rows, upstream != 0)
    row_grad(rows, stats, reduced_loss_terms(rows, saved, stats, upstream), out)
