"""The usual losses on the CPU, in one call of the extension each way.

That is the mean or sum of `NLL + z_weight * logsumexp ** 2`, where either term may be missing. On small logits, the
dozen tensor ops of `Objective` take ten times as long as the kernels. Each function returns None for a call that it
does not cover, or whose input is bad, and leaves that to the general path.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from . import _dispatch, _rows
from ._backends import extension
from ._objective import Objective


def _is_plain(objective: Objective) -> bool:
    reduced = objective.reduction != "none" and objective.group is None
    return reduced and objective.hit is None and not isinstance(objective.z_weight, Tensor)


def _is_native(logits: Tensor, backend: str | None) -> bool:
    if torch.compiler.is_compiling() or not (logits.is_cpu and logits.is_contiguous()):
        return False
    return _dispatch.choose(_dispatch.requested(backend), logits, "logits") == "native"


def _settings(objective: Objective) -> tuple[Any, ...]:
    divisor = 1 if objective.divisor is None else int(objective.divisor)
    return objective.keep, objective.target, objective.softcap or 0.0, objective.z_weight, divisor


def forward(logits: Tensor, objective: Objective, backend: str | None) -> tuple[Tensor, Tensor] | None:
    """The loss, and the result of `row_stats`."""
    if not (_is_plain(objective) and _is_native(logits, backend)):
        return None
    width, target = logits.shape[-1], objective.target
    stats = logits.new_empty((objective.stat_count(), logits.numel() // width), dtype=torch.float32)
    try:
        loss = extension.module.plain_loss(logits, *_settings(objective), stats, torch.get_num_threads())
    except extension.module.Irregular:
        return None
    if target is not None and math.isnan(loss):
        _rows.check_targets(target, objective.keep, width)
    return torch.scalar_tensor(loss, dtype=torch.float32, device="cpu"), stats


def backward(
    logits: Tensor, objective: Objective, stats: Tensor, upstream: Tensor, backend: str | None
) -> Tensor | None:
    if not _is_native(logits, backend):
        return None
    grad = extension.prefer_huge_pages(torch.empty_like(logits))
    try:
        extension.module.plain_loss_grad(logits, *_settings(objective), stats, upstream, grad, torch.get_num_threads())
    except extension.module.Irregular:
        return None
    return grad
