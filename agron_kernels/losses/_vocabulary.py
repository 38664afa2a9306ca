"""Logits whose classes are split over the ranks of a process group."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends.protocol import Stat
from .._core import distributed
from ._rows import check_targets


def unwrap(logits: Any, group: Any) -> tuple[Tensor, Any]:
    """The local logits, and the group over which their classes are split (None for none)."""
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"vocab_group must be a process group that holds this rank, got {type(group).__name__}")
    if not distributed.is_dtensor(logits):
        return logits, group
    if group is not None:
        raise ValueError("logits is a DTensor, which names its own group; leave vocab_group unset")
    split = [dim for dim, p in enumerate(logits.placements) if not p.is_replicate()]
    if len(split) > 1 or not all(distributed.is_chunked(logits.placements[dim], logits.ndim - 1) for dim in split):
        raise ValueError(f"logits may be sharded on its last dimension only, and once; got {logits.placements}")
    return logits.to_local(), logits.device_mesh.get_group(split[0]) if split else None


def whole(t: Any) -> Any:
    return t.full_tensor() if distributed.is_dtensor(t) else t


def own_weights(weight: Any, logits: Tensor, local: Tensor, group: Any) -> Any:
    """This rank's class weights. Beside DTensor logits they may also be given for all classes."""
    weight = whole(weight)
    if local is logits or group is None or not isinstance(weight, Tensor) or weight.shape != logits.shape[-1:]:
        return weight
    chunk = math.ceil(len(weight) / dist.get_world_size(group))
    return weight[dist.get_rank(group) * chunk :][:chunk]


class Targets(NamedTuple):
    """Global targets, as one shard sees them."""

    local: Tensor  # an index into this shard, 0 where the target lies elsewhere
    owned: Tensor  # whether it lies here
    classes: Tensor  # how many all shards have


def locate(target: Tensor, keep: Tensor | None, width: int, group: Any) -> Targets:
    widths = distributed.gather(target.new_full((), width), group)
    if not torch.compiler.is_compiling():  # a graph cannot look, so there a bad target gives NaN, as on a GPU
        check_targets(target, keep, widths.sum())
    local = target - widths[: dist.get_rank(group)].sum()
    owned = (local >= 0) & (local < width)
    return Targets(local * owned, owned, widths.sum())


def total(value: Tensor, group: Any) -> Tensor:
    """The sum over the shards, if there are any."""
    return value if group is None else distributed.gather(value, group).sum(0)


def merge(stats: Tensor, keep: Tensor | None, owned: Tensor | None, mass: Tensor | None, group: Any) -> Tensor:
    """The statistics of whole rows from those of each shard, in one all-reduce. `mass` sums this shard's weights."""
    extras = [extra.to(stats.dtype).expand(1, stats.shape[1]) for extra in (owned, mass) if extra is not None]
    parts = distributed.gather(torch.cat([stats, *extras]), group).transpose(0, 1)
    top = parts[Stat.MAX].amax(0)
    log_sums = (parts[Stat.MAX] - top) + parts[Stat.LOG_SUM]
    log_sum = log_sums.logsumexp(0)
    merged = [top, log_sum, top + log_sum]
    # A shard's NLLs are against its own normaliser, and grow by this much. One that is all -inf has none.
    shift, void = log_sum - log_sums, parts[Stat.LOG_SUM] == -math.inf
    if owned is not None:
        owners = parts[len(stats)] > 0
        nll = torch.where(owners, torch.where(void, math.inf, parts[Stat.NLL] + shift), 0).sum(0)
        outside = torch.where(owners.any(0), 0, math.nan)  # spoils the gradient too, as without shards
        merged = [top, log_sum + outside, top + log_sum, nll + outside]
    if mass is not None:
        sums = torch.where(void, math.inf, parts[Stat.NLL_SUM] + parts[-1] * shift)
        merged.append(torch.where(parts[-1] == 0, 0, sums).sum(0))
    return torch.stack(merged) if keep is None else torch.where(keep, torch.stack(merged), 0)
