"""The statistics of whole rows from those of each shard of the vocabulary, in one all-reduce.

Below, the first dimension of a statistic runs over the shards. A shard whose logits are all -inf is called void.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._backends.loss_protocol import Kind, Loss, PairStat, Stat
from .._backends.protocol import widest_dtype
from .._core import distributed


def _softmax_of_shards(tops: Tensor, log_sums: Tensor, scale: float = 1.0) -> tuple[Tensor, Tensor, Tensor]:
    """The max and log-sum of whole rows, and by how much each shard's own NLLs fall short of the true ones.

    The largest shard is summed apart, so that a confident row keeps its loss.
    """
    top = tops.amax(0)
    log_sums = (tops - top) * scale + log_sums
    largest, first = log_sums.max(0, keepdim=True)
    rest = (log_sums - largest.nan_to_num(0.0, 0.0, 0.0)).exp().scatter(0, first, 0.0).sum(0).log1p()
    return top, largest[0] + rest, (largest - log_sums) + rest


def _nll_sum(sums: Tensor, masses: Tensor, shift: Tensor) -> Tensor:
    """In a void shard, the true NLL of each class is inf."""
    return torch.where(masses == 0, 0, torch.where(shift == math.inf, math.inf, sums + masses * shift)).sum(0)


def merged(stats: Tensor, loss: Loss, width: int) -> Tensor:
    """`width` is the number of this shard's classes."""
    whole = torch.stack(_of_pair(stats, loss) if loss.is_pair else _of_logits(stats, loss, width)).to(stats.dtype)
    return whole if loss.keep is None else torch.where(loss.keep, whole, 0)


def _of_logits(stats: Tensor, loss: Loss, width: int) -> list[Tensor]:
    extras = [] if loss.target is None else [(loss.target >= 0) & (loss.target < width)]
    if len(stats) > Stat.NLL_SUM:  # which needs the sum of this shard's class weights
        extras.append(stats.new_full((), width) if loss.class_weight is None else loss.class_weight.sum())
    extras = [extra.to(stats.dtype).expand(1, stats.shape[1]) for extra in extras]
    parts = distributed.gather(torch.cat([stats, *extras]), loss.group).transpose(0, 1)
    top, log_sum, shift = _softmax_of_shards(parts[Stat.MAX], parts[Stat.LOG_SUM])
    merged = [top, log_sum, top + log_sum]
    if loss.target is not None:
        owners = parts[len(stats)] > 0
        nll = torch.where(owners, torch.where(shift == math.inf, math.inf, parts[Stat.NLL] + shift), 0).sum(0)
        merged.append(torch.where(owners.any(0), nll, math.nan))  # A target that no shard owns is out of range.
    if len(stats) > Stat.NLL_SUM:
        merged.append(_nll_sum(parts[Stat.NLL_SUM], parts[-1], shift))
    if len(stats) > Stat.ENTROPY:
        shares = (-shift).exp()
        merged.append(torch.where(shares == 0, 0, shares * (parts[Stat.ENTROPY] + shift)).sum(0))
        merged.append(parts[Stat.IS_TOP1].gather(0, parts[Stat.MAX].argmax(0, keepdim=True))[0])
    return merged


def _of_pair(stats: Tensor, loss: Loss) -> list[Tensor]:
    given = distributed.gather(stats, loss.group).transpose(0, 1)
    parts, scale = given.to(widest_dtype(stats.device)), 1 / loss.temperature
    top, log_sum, shift = _softmax_of_shards(parts[PairStat.MAX], parts[PairStat.LOG_SUM], scale)
    merged, zero = [top, log_sum, scale * top + log_sum], torch.zeros_like(top)
    if loss.kind == Kind.SOFT_TARGET:
        masses = parts[PairStat.OTHER_VALUE]
        return [*merged, _nll_sum(parts[PairStat.VALUE], masses, shift), masses.sum(0), zero, zero, zero]

    # By the chain rule, a divergence is the mean of those within the shards, plus that between the shards' shares.
    # Both need the gap between the two logsumexps, which each shard knows far better than either of them.
    other_top, other_log_sum, other_shift = _softmax_of_shards(
        parts[PairStat.OTHER_MAX], parts[PairStat.OTHER_LOG_SUM], scale
    )
    offset = scale * (top.to(stats.dtype) - other_top.to(stats.dtype)).to(top.dtype)
    gaps = scale * (given[PairStat.MAX] - given[PairStat.OTHER_MAX]).to(top.dtype) + parts[PairStat.LOG_RATIO]
    rough, sign = scale * (top - other_top) + (log_sum - other_log_sum), 1
    if loss.kind == Kind.REVERSE_KL:
        shift, other_shift, gaps, rough, sign = other_shift, shift, -gaps, -rough, -1
    shares = (-other_shift).exp()
    gap = torch.where(shares > 1e-30, gaps - other_shift, rough - shift).logsumexp(0)
    value = torch.where(shares == 0, 0, shares * (parts[PairStat.VALUE] + (gap - gaps))).sum(0).clamp(min=0)
    return [*merged, value, zero, other_top, other_log_sum, sign * gap - offset]
