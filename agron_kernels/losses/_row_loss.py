"""Any `Objective` on logits, as an autograd function."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import Rows
from .._backends.reference import rows as reference
from . import _ops, _rows
from ._objective import Objective, readable


class RowLoss(torch.autograd.Function):
    """Forward reads the logits once and keeps a few numbers a row. Backward reads once and writes once."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, objective: Objective, inplace: bool, backend: str | None) -> Any:
        stats = _ops.row_stats(logits, *objective.row_arguments(), objective.stat_count(), backend)
        stats = objective.merged(stats, logits.shape[-1])
        # The objective's tensors may be the caller's own. Saved, a change to them before backward is an error.
        ctx.save_for_backward(logits, stats, *[field for field in objective if isinstance(field, Tensor)])
        ctx.objective, ctx.inplace, ctx.backend = objective, inplace, backend
        ctx.mark_non_differentiable(stats)
        ctx.set_materialize_grads(False)
        return objective.reduce(objective.row_losses(stats)), stats

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, _: Any) -> Any:
        logits, stats, *_ = ctx.saved_tensors
        if upstream is None:
            return None, None, None, None
        return gradient(logits, ctx.objective, stats, upstream, ctx.inplace, ctx.backend), None, None, None


def gradient(
    logits: Tensor, objective: Objective, stats: Tensor, upstream: Tensor, inplace: bool, backend: str | None
) -> Tensor:
    if torch.is_grad_enabled() and (logits.numel() or objective.group is not None):
        return _differentiable_gradient(logits, objective, upstream)
    row_grad: Any = functools.partial(_rows.row_grad, overwrite=True) if inplace else _ops.row_grad
    return row_grad(logits, *objective.row_arguments(), stats, *objective.coefficients(stats, upstream), backend)


def _differentiable_gradient(logits: Tensor, objective: Objective, upstream: Tensor) -> Tensor:
    if objective.group is not None:
        raise RuntimeError("create_graph=True is not supported over a sharded vocabulary")
    for name, t in zip(("logits", "mask", "target", "weight"), (logits, *objective.row_arguments()[:3]), strict=True):
        if t is not None:
            readable(name, t)
    rows = Rows(logits.reshape(1, -1, logits.shape[-1]), *objective.row_arguments())
    stats = reference.row_stats(rows, 3)
    return reference.gradient(rows, stats, *objective.coefficients(stats, upstream)).view(logits.shape).to(logits.dtype)
