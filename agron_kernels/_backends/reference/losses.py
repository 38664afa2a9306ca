"""The primitives of the losses in plain PyTorch: the formula of each loss, and the terms of its gradient."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ..loss_protocol import Factor, Finished, Kind, Loss, PairStat, Stat, Stats, Upstream
from ..protocol import widest_dtype
from . import pairs, rows
from .pairs import times
from .rows import Terms, kept_rows


def loss_stats(
    logits: Tensor, other: Tensor | None, loss: Loss, lazily: bool = False, draft: Tensor | None = None
) -> Stats:
    return Stats(rows.stats(logits, loss) if other is None else pairs.stats(logits, other, loss))


def mixture_sums(logits: Tensor, other: Tensor, loss: Loss, stats: Tensor) -> None:
    stats.copy_(pairs.with_mixture(logits, other, loss, stats))


def loss_finish(stats: Stats, loss: Loss) -> Finished:
    values, keep = stats.values, kept_rows(loss)
    wide, (hit, spread) = values.to(widest_dtype(values.device)), loss.coefficients
    counted = torch.ones_like(wide[0]) if keep is None else keep.to(wide.dtype)
    weights = counted if loss.target_weight is None else times(counted, loss.target_weight)
    share = z_share = wide.new_ones(())
    if loss.reduction == "mean":
        share, z_share = (torch.where(total == 0, 0, 1 / total) for total in (weights.sum(), counted.sum()))

    own = z_terms = torch.zeros_like(counted)
    if loss.kind > Kind.Z_LOSS:
        own = own + hit * weights * wide[Stat.NLL] + (spread * wide[Stat.NLL_SUM] if spread else 0)
    if loss.z_weight is not None:
        z_terms = loss.z_weight * wide[Stat.LOGSUMEXP].square()
    if loss.row_weight is not None:
        own, z_terms = times(loss.row_weight, own), times(loss.row_weight, z_terms)
    if loss.reduction != "none":
        own, z_terms = own.sum() * share, z_terms.sum() * z_share

    mass, z_weight = loss.classes if loss.mass is None else loss.mass, 0 if loss.z_weight is None else loss.z_weight
    factors = torch.stack([hit * share, spread * share, spread * share * mass, 2 * z_share * z_weight])
    of_tokens = loss.kind == Kind.TOKENS
    return Finished(
        values,
        factors.to(values.dtype),
        value=(own + z_terms).to(values.dtype),
        z_term=z_terms.to(values.dtype) if loss.with_z_term else None,
        logsumexp=values[Stat.LOGSUMEXP].clone() if of_tokens or loss.kind == Kind.LOGSUMEXP else None,
        entropy=values[Stat.ENTROPY].clone() if of_tokens else None,
        is_top1=values[Stat.IS_TOP1] > 0 if of_tokens else None,
    )


def live_rows(loss: Loss, upstream: Upstream, count: int) -> Tensor:
    """The rows that have a gradient, as a boolean [R]. That of any other is 0, even if its softmax is NaN."""
    parts = [(part != 0).any(1) if part.ndim == 2 else part != 0 for part in upstream if part is not None]
    live = functools.reduce(torch.logical_or, parts).expand(count).contiguous()
    live = live if loss.row_weight is None else live & (loss.row_weight != 0)
    return live if (keep := kept_rows(loss)) is None else live & keep


def terms_of(loss: Loss, stats: Tensor, factors: Tensor, upstream: Upstream) -> Terms:
    g = stats.new_zeros(()) if upstream.value is None else upstream.value
    g = g if loss.row_weight is None else g * loss.row_weight
    hit = g * factors[Factor.HIT] * (1 if loss.target_weight is None else loss.target_weight)
    softmax, pull, uniform = g * times(factors[Factor.Z], stats[Stat.LOGSUMEXP]), hit, None
    if loss.kind in (Kind.REVERSE_KL, Kind.MIXTURE):
        softmax = -hit * stats[PairStat.VALUE]
    elif loss.kind == Kind.SOFT_TARGET:
        softmax, pull = softmax + hit * stats[PairStat.OTHER_VALUE], -hit
    elif not loss.is_pair:
        softmax, pull = softmax + g * factors[Factor.SPREAD_MASS] + hit, -hit
        softmax = softmax if upstream.logsumexp is None else softmax + upstream.logsumexp
        uniform = -g * factors[Factor.SPREAD] if loss.spread else None
    softmax, pull = softmax.reshape(-1, 1), pull.reshape(-1, 1)
    return Terms(softmax, pull, *(None if t is None else t.reshape(-1, 1) for t in (uniform, upstream.entropy)))


def gradient(logits: Tensor, other: Tensor | None, loss: Loss, stats: Tensor, terms: Terms) -> Tensor:
    """What `loss_grad` stores, before it is rounded."""
    if other is None:
        return rows.gradient(logits, loss, stats, terms)
    return pairs.gradient(logits, other, loss, stats, terms)


def loss_grad(
    logits: Tensor, other: Tensor | None, loss: Loss, stats: Tensor, factors: Tensor, upstream: Upstream, out: Tensor,
    row_scales: Tensor | None = None,
) -> None:  # fmt: skip
    live = loss._replace(keep=live_rows(loss, upstream, stats.shape[1]))
    out.copy_(gradient(logits, other, live, stats, terms_of(loss, stats, factors, upstream)))
