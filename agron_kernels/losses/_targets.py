"""Several targets a row, on top of kernels that know one.

The kernels get each row's likeliest target, so that a confident row keeps its digits. The others differ from it by the
gap between their logits, which are gathered and follow the statistics as [k, R]. In the gradient, the kernels write the
softmax of the whole row, and the k entries at the targets are then replaced, so that each is rounded only once.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._backends.loss_protocol import Finished, Loss, Stat, Upstream
from .._backends.protocol import real_dtype
from .._backends.reference import losses as formulas
from .._backends.reference import rows
from .._core import distributed

IGNORED = -(2**62)  # in `Loss.target_sets`. It stays recognisable when a shard's first class is subtracted


def counted(targets: Tensor) -> Tensor:
    return targets > IGNORED // 2


def _targets_of(loss: Loss) -> Tensor:
    assert loss.target_sets is not None
    return loss.target_sets


def picked_logits(logits: Tensor, loss: Loss) -> Tensor:
    """The logit of each target as [k, R]: 0 if it is ignored, and NaN if there is no such class."""
    targets, width = _targets_of(loss), logits.shape[-1]
    picked = logits.new_zeros(targets.shape, dtype=real_dtype(logits.dtype))
    if logits.numel():
        gathered = logits.gather(-1, targets.clamp(0, width - 1).view(*logits.shape[:-1], -1))
        picked, _ = rows.read(gathered, loss.keep, loss.scale, loss.softcap)
    picked = torch.where((targets >= 0) & (targets < width), picked, math.nan)
    if loss.group is not None:
        shards = distributed.gather(picked, loss.group)
        picked = torch.where(shards.isnan().all(0), math.nan, shards.nansum(0))
    return torch.where(counted(targets), picked, 0).T


def _picked(loss: Loss, stats: Tensor) -> Tensor:
    return stats[-_targets_of(loss).shape[1] :].T


def likeliest(loss: Loss, stats: Tensor) -> Loss:
    """The loss with one target a row: the first class among its likeliest. One that is out of range goes before all."""
    targets = _targets_of(loss)
    scores = torch.where(counted(targets), _picked(loss, stats).nan_to_num(math.inf, math.inf, -math.inf), -math.inf)
    is_best = counted(targets) & (scores == scores.amax(1, keepdim=True))
    return loss._replace(target=torch.where(is_best, targets, -IGNORED).amin(1), target_sets=None)


def _is_best(loss: Loss, best: Loss) -> Tensor:
    assert best.target is not None
    return _targets_of(loss) == best.target[:, None]


def _logprobs(loss: Loss, best: Loss, stats: Tensor) -> Tensor:
    picked = _picked(loss, stats)
    top = picked.gather(1, _is_best(loss, best).byte().argmax(1, keepdim=True))
    gaps = torch.where((picked == -math.inf) & (top == -math.inf), 0, picked - top)
    return torch.where(counted(_targets_of(loss)), gaps - stats[Stat.NLL, :, None], 0).contiguous()


def for_each_target(results: Finished, loss: Loss, best: Loss) -> Finished:
    """The results of all targets, given those of the `best`."""
    assert results.is_top1 is not None
    is_top1 = _is_best(loss, best) & results.is_top1[:, None]
    return results._replace(value=_logprobs(loss, best, results.stats), is_top1=is_top1)


def of_counted(loss: Loss, upstream: Tensor) -> Tensor:
    return torch.where(counted(_targets_of(loss)), upstream, 0)


def summed(loss: Loss, upstream: Upstream) -> Upstream:
    """The upstream gradient of one target that gives all classes but the targets their right gradient."""
    if upstream.value is None:
        return upstream
    return upstream._replace(value=of_counted(loss, upstream.value).sum(1))


def write_entries_(out: Tensor, loss: Loss, stats: Tensor, upstream: Upstream, scales: Tensor | None = None) -> None:
    """Replace the entries of `out` [R, V] at the targets by their gradient, divided by the scale of their row."""
    if upstream.value is None:
        return
    targets, order = _targets_of(loss).sort(dim=1)
    log_p, picked = (t.gather(1, order) for t in (_logprobs(loss, likeliest(loss, stats), stats), _picked(loss, stats)))
    # A class that is listed more than once gets all its upstream gradients at its first place.
    first = torch.searchsorted(targets, targets)
    pull = torch.where(counted(targets), upstream.value.gather(1, order), 0)
    pull = torch.zeros_like(pull).scatter_add(1, first, pull)

    softmax = -pull.sum(1) if upstream.logsumexp is None else upstream.logsumexp - pull.sum(1)
    entries = rows.pulled(softmax[:, None], pull, log_p)
    if upstream.entropy is not None:
        entries = entries + upstream.entropy.reshape(-1, 1) * rows.entropy_slope(log_p, stats)
    slope = loss.scale * (1 if loss.softcap is None else 1 - (picked / loss.softcap).clamp(-1, 1).square())
    entries = entries * slope if scales is None else entries * slope / scales[:, None]

    # Adding, unlike assigning, lets the places that write nothing point anywhere.
    writes = (first == torch.arange(first.shape[1], device=first.device)) & (targets >= 0) & (targets < out.shape[1])
    if not torch.is_grad_enabled():
        writes = writes & formulas.live_rows(loss, upstream, len(out))[:, None]
    columns = targets.clamp(0, out.shape[1] - 1)
    present = out[torch.arange(len(out), device=out.device)[:, None], columns]
    out.scatter_add_(1, columns, torch.where(writes & present.isfinite(), -present, 0))
    out.scatter_add_(1, columns, torch.where(writes, entries, 0).to(out.dtype))
