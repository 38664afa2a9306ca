"""Any `Objective` on logits, as an autograd function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import Rows, Terms
from .._backends.reference import rows as reference
from . import _ops, _rows
from ._objective import Objective, readable


class RowLoss(torch.autograd.Function):
    """Forward reads the logits once and keeps a few numbers a row. Backward reads once and writes once."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, objective: Objective, inplace: bool, backend: str | None) -> Any:
        stats = _ops.row_stats(objective.rows(logits), objective.stat_count(), backend)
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
        objective = ctx.objective
        if torch.is_grad_enabled() and objective.group is not None:
            raise RuntimeError("create_graph=True is not supported over a sharded vocabulary")
        rows = objective.rows(logits)
        grad = gradient(rows, stats, lambda stats: objective.coefficients(stats, upstream), ctx.inplace, ctx.backend)
        return grad, None, None, None


def gradient(
    rows: Rows, stats: Tensor, terms_of: Callable[[Tensor], Terms], inplace: bool, backend: str | None
) -> Tensor:
    if not (torch.is_grad_enabled() and rows.logits.numel()):
        return _ops.row_grad(rows, stats, terms_of(stats), backend, inplace)
    for name, t in _rows.named_tensors(rows):
        readable(name, t)
    stats = reference.row_stats(rows, 3)
    return reference.gradient(rows, stats, terms_of(stats)).to(rows.logits.dtype)
