"""Logits whose classes are split over the ranks of a process group."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends.protocol import Rows, Stat, Terms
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
    """A DTensor as a plain tensor with all its elements. Anything else stays as it is."""
    return t.full_tensor() if distributed.is_dtensor(t) else t


def own_weights(weight: Any, logits: Tensor, local: Tensor, group: Any) -> Any:
    """This rank's class weights. With DTensor logits, the user may also have given those of all classes."""
    weight = whole(weight)
    if local is logits or group is None or not isinstance(weight, Tensor) or weight.shape != logits.shape[-1:]:
        return weight
    chunk = math.ceil(len(weight) / dist.get_world_size(group))
    return weight[dist.get_rank(group) * chunk :][:chunk]


def total(value: Tensor, group: Any) -> Tensor:
    """The sum over all ranks of the group, or the value itself without one."""
    return value if group is None else distributed.gather(value, group).sum(0)


class Shard(NamedTuple):
    """This rank's part of the classes. It works on statistics and terms, and so serves any objective.

    The last three fields are None for an objective without targets.
    """

    group: Any
    target: Tensor | None = None  # [R], as an index into this shard; 0 where the target lies in another
    owned: Tensor | None = None  # [R], whether the target lies in this shard
    classes: Tensor | None = None  # how many all shards have together

    def own_part(self, terms: Terms) -> Terms:
        """Only the shard that holds a row's target adds its one-hot term."""
        if terms.onehot is None or self.owned is None:
            return terms
        return Terms(terms.softmax, terms.onehot * self.owned, terms.uniform)

    def merge(self, stats: Tensor, rows: Rows) -> Tensor:
        """The statistics of whole rows from the `stats` of each shard's `rows`, in one all-reduce."""
        mass, weight = None, rows.class_weight  # the sum of this shard's class weights, which NLL_SUM needs
        if len(stats) > Stat.NLL_SUM:
            mass = stats.new_full((), rows.logits.shape[-1]) if weight is None else weight.sum()
        extras = [extra.to(stats.dtype).expand(1, stats.shape[1]) for extra in (self.owned, mass) if extra is not None]
        parts = distributed.gather(torch.cat([stats, *extras]), self.group).transpose(0, 1)
        top = parts[Stat.MAX].amax(0)
        log_sums = (parts[Stat.MAX] - top) + parts[Stat.LOG_SUM]
        log_sum = log_sums.logsumexp(0)
        merged = [top, log_sum, top + log_sum]

        # A shard's NLLs come from a softmax over its own classes, and over all classes they are larger by `shift`.
        # A shard whose logits are all -inf has no softmax, and the true NLL of each of its classes is inf.
        shift, is_void = log_sum - log_sums, parts[Stat.LOG_SUM] == -math.inf
        if self.owned is not None:
            owners = parts[len(stats)] > 0
            nll = torch.where(owners, torch.where(is_void, math.inf, parts[Stat.NLL] + shift), 0).sum(0)
            # A target that no shard owns is out of range. As without shards, its loss and gradient become NaN.
            outside = torch.where(owners.any(0), 0, math.nan)
            merged = [top, log_sum + outside, top + log_sum, nll + outside]
        if mass is not None:
            masses = parts[-1]
            sums = torch.where(is_void, math.inf, parts[Stat.NLL_SUM] + masses * shift)
            merged.append(torch.where(masses == 0, 0, sums).sum(0))
        return torch.stack(merged) if rows.keep is None else torch.where(rows.keep, torch.stack(merged), 0)


def locate(target: Tensor, keep: Tensor | None, width: int, group: Any) -> Shard:
    """The shard of a rank that has `width` classes, for targets that are indices into all classes."""
    widths = distributed.gather(target.new_full((), width), group)
    if not torch.compiler.is_compiling():  # a graph cannot raise, so there a bad target gives NaN, as on a GPU
        check_targets(target, keep, widths.sum())
    local = target - widths[: dist.get_rank(group)].sum()
    owned = (local >= 0) & (local < width)
    return Shard(group, local * owned, owned, widths.sum())
