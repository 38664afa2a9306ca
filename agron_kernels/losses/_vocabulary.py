"""Logits whose classes are split over the ranks of a process group."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends.protocol import Terms
from .._core import distributed
from ._arguments import check_companion, check_logits
from ._rows import check_targets


def check_group(group: Any) -> None:
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"vocab_group must be a process group that holds this rank, got {type(group).__name__}")


def local_logits(name: str, logits: Any, group: Any) -> tuple[Tensor, Any]:
    """This rank's checked logits, and the group over which their classes are split (None for none)."""
    check_logits(name, logits)
    check_group(group)
    logits, group = _unwrap(logits, group)
    if group is None and logits.shape[-1] == 0:
        raise ValueError(f"{name} has no classes: that dimension is 0")
    return logits, group


def local_like(name: str, other: Any, logits: Any, local: Tensor) -> Tensor:
    """This rank's checked part of a second matrix. Beside DTensor logits, a plain tensor holds all classes."""
    check_logits(name, other)
    if distributed.is_dtensor(logits):
        check_companion(name, other, logits.shape, other.device, "that of the logits")
        other = distributed.as_dtensor(other, logits).to_local()
    other = whole(other)
    check_companion(name, other, local.shape, local.device, "that of the logits, with the classes last")
    return other


def _unwrap(logits: Any, group: Any) -> tuple[Tensor, Any]:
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


def own_weights(weight: Any, classes: int, own_classes: int, group: Any) -> Any:
    """This rank's class weights. Where a DTensor splits the classes, the user may also have given those of all."""
    weight = whole(weight)
    if classes == own_classes or group is None or not isinstance(weight, Tensor) or weight.shape != (classes,):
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
        return terms._replace(onehot=terms.onehot * self.owned)


def locate(target: Tensor, keep: Tensor | None, width: int, group: Any) -> Shard:
    """The shard of a rank that has `width` classes, for targets that are indices into all classes."""
    widths = distributed.gather(target.new_full((), width), group)
    if not torch.compiler.is_compiling():  # a graph cannot raise, so there a bad target gives NaN, as on a GPU
        check_targets(target, keep, widths.sum())
    local = target - widths[: dist.get_rank(group)].sum()
    owned = (local >= 0) & (local < width)
    return Shard(group, local * owned, owned, widths.sum())
