"""Logits whose classes are split over the ranks of a process group."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._core import distributed
from ._arguments import check_companion, check_logits
from ._layout import is_on_host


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


def check_targets(target: Tensor, ignore_index: int, classes: int | Tensor) -> None:
    """Raise for a target out of range, unless that needs a host sync. On a GPU, its loss becomes NaN instead."""
    if is_on_host(target):
        values = np.from_dlpack(target.resolve_neg())  # `numpy()` would forbid the user to free this storage.
        outside = (values.view(np.uint64) >= int(classes)) & (values != ignore_index)
        if np.count_nonzero(outside):
            raise ValueError(f"target holds {values[outside][0]}, which is no class in [0, {int(classes)})")


def locate(target: Tensor, ignore_index: int, width: int, group: Any) -> tuple[Tensor, Tensor]:
    """The targets as counted from the first of this rank's `width` classes, and the number of classes of all ranks."""
    widths = distributed.gather(target.new_full((), width), group)
    if not torch.compiler.is_compiling():  # a graph cannot raise, so there a bad target gives NaN, as on a GPU
        check_targets(target, ignore_index, widths.sum())
    return target - widths[: dist.get_rank(group)].sum(), widths.sum()
