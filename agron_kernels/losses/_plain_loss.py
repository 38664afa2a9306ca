"""The usual losses on the CPU, in one call of the extension each way.

That is the mean or sum of `NLL + z_weight * logsumexp ** 2`, where either term may be missing. On small logits, the
dozen tensor ops of `Objective` take several times as long as the kernels.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._backends import extension
from .._core import dispatch, torch_compat
from . import _objective, _row_loss, _rows
from ._objective import Options

_CPU = torch.device("cpu")


class _PlainLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, mask: Tensor | None, target: Tensor | None, stats: Tensor, settings: Any
    ) -> Tensor:
        options, _, _ = ctx.settings = settings
        loss = extension.module.plain_loss(logits, mask, target, options, stats, torch.get_num_threads())
        if target is not None and math.isnan(loss):
            _rows.check_targets(target, target != options.ignore_index, logits.shape[-1])
        ctx.save_for_backward(logits, mask, target, stats)
        ctx.set_materialize_grads(False)
        return torch.scalar_tensor(loss, dtype=torch.float32, device=_CPU)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> Any:
        grad = None if upstream is None else _gradient(upstream, *ctx.saved_tensors, *ctx.settings)
        return grad, None, None, None, None


def _gradient(
    upstream: Tensor,
    logits: Tensor,
    mask: Tensor | None,
    target: Tensor | None,
    stats: Tensor,
    options: Any,
    inplace: bool,
    backend: str | None,
) -> Tensor:
    if not (inplace or torch.is_grad_enabled() or torch.compiler.is_compiling() or torch_compat.is_make_fx_tracing()):
        grad = extension.prefer_huge_pages(torch.empty_like(logits))
        try:
            extension.module.plain_loss_grad(
                logits, mask, target, options, stats, upstream, grad, torch.get_num_threads()
            )
            return grad
        except extension.module.Irregular:
            pass
    if target is None:
        objective = _objective.z_objective(logits, options.z_weight, mask, options.reduction, None)
    else:
        objective = _objective.cross_entropy_objective(logits, logits.shape[-1], target, None, options)
    return _row_loss.gradient(logits, objective, stats, upstream, inplace, backend)


def loss_and_stats(
    logits: Tensor, mask: Tensor | None, target: Tensor | None, options: Options, inplace: bool, backend: str | None
) -> tuple[Tensor, Tensor] | None:
    """As from `RowLoss`. None for a call that is not covered, or whose input is bad: that is for the general path."""
    if torch.compiler.is_compiling() or not (logits.is_cpu and logits.is_contiguous()):
        return None
    if options.reduction == "none" or options.label_smoothing or isinstance(options.z_weight, Tensor):
        return None
    if dispatch.choose(dispatch.requested(backend), logits, "logits") != "native":
        return None
    if mask is not None and not mask.is_contiguous():
        mask = _objective.readable("mask", mask).contiguous()
    if target is not None and not (target.dtype is torch.int64 and target.is_contiguous()):
        target = _objective.readable("target", target).long().contiguous()
    stats = torch.empty(
        3 if target is None else 4, logits.numel() // logits.shape[-1], dtype=torch.float32, device=_CPU
    )
    try:
        return _PlainLoss.apply(logits, mask, target, stats, (options, inplace, backend)), stats
    except extension.module.Irregular:
        return None
