"""The usual losses on the CPU, in one call of the extension each way.

That is the mean or sum of `NLL + z_weight * logsumexp ** 2`, where either term may be missing. On small logits, the
dozen tensor ops of `Objective` take several times as long as the kernels. Each function returns None for a call that it
does not cover, or whose input is bad, and leaves that to the general path.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _dispatch, _rows
from ._backends import extension
from ._objective import Objective


class Forward(NamedTuple):
    loss: Tensor
    stats: Tensor  # as from `row_stats`
    settings: tuple[Any, ...]  # for `backward`


def _covers(logits: Tensor, objective: Objective, backend: str | None) -> bool:
    if torch.compiler.is_compiling() or not (logits.is_cpu and logits.is_contiguous()):
        return False
    reduced = objective.reduction != "none" and objective.group is None
    plain = reduced and objective.hit is None and not isinstance(objective.z_weight, Tensor)
    return plain and _dispatch.choose(_dispatch.requested(backend), logits, "logits") == "native"


def forward(logits: Tensor, objective: Objective, backend: str | None) -> Forward | None:
    if not _covers(logits, objective, backend):
        return None
    width, divisor = logits.shape[-1], 1 if objective.divisor is None else int(objective.divisor)
    settings = objective.keep, objective.target, objective.softcap or 0.0, objective.z_weight, divisor
    stats = logits.new_empty((objective.stat_count(), logits.numel() // width), dtype=torch.float32)
    try:
        loss = extension.module.plain_loss(logits, *settings, stats, torch.get_num_threads())
    except extension.module.Irregular:
        return None
    if objective.target is not None and math.isnan(loss):
        _rows.check_targets(objective.target, objective.keep, width)
    return Forward(torch.scalar_tensor(loss, dtype=torch.float32, device=logits.device), stats, settings)


def backward(logits: Tensor, settings: tuple[Any, ...], stats: Tensor, upstream: Tensor) -> Tensor | None:
    if torch.compiler.is_compiling() or _dispatch.is_recorded():
        return None
    grad = extension.prefer_huge_pages(torch.empty_like(logits))
    try:
        extension.module.plain_loss_grad(logits, *settings, stats, upstream, grad, torch.get_num_threads())
    except extension.module.Irregular:
        return None
    return grad
