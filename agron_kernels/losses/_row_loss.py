"""Any criterion on logits, as an autograd function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import Rows, Stat, Terms
from .._backends.reference import rows as reference
from . import _rows
from ._criterion import Criterion


class RowLoss(torch.autograd.Function):
    """Returns the loss and the statistics. Forward reads the logits once. Backward reads once and writes once."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, criterion: Criterion, inplace: bool, backend: str | None) -> Any:
        stats = criterion.stats(logits, backend)
        # The criterion may hold the user's own tensors. Saving them lets autograd refuse a change before backward.
        ctx.save_for_backward(logits, stats, *criterion.tensors())
        ctx.criterion, ctx.inplace, ctx.backend = criterion, inplace, backend
        ctx.mark_non_differentiable(stats)
        ctx.set_materialize_grads(False)
        return criterion.loss(stats), stats

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, _: Any) -> Any:
        logits, stats, *_ = ctx.saved_tensors
        criterion = ctx.criterion
        if upstream is None:
            return None, None, None, None
        if torch.is_grad_enabled() and criterion.shard is not None:
            raise RuntimeError("create_graph=True is not supported over a sharded vocabulary")
        grad = gradient(criterion.rows(logits), stats, upstream, criterion.terms, ctx.inplace, ctx.backend)
        return grad, None, None, None


def gradient(
    rows: Rows,
    stats: Tensor,
    upstream: Tensor,
    terms_of: Callable[[Tensor, Tensor], Terms],
    inplace: bool,
    backend: str | None,
) -> Tensor:
    """The gradient of the logits, whose terms are `terms_of(stats, upstream)`.

    It is 0 in rows whose upstream gradient is 0, even if their softmax is NaN. Under `create_graph=True` it is made of
    plain PyTorch ops, statistics included, so that autograd can record it.
    """
    _rows.check_storages(rows)
    if not (torch.compiler.is_compiling() or _rows.is_opaque(upstream)):
        _rows.readable("the upstream gradient", upstream)
    if not (torch.is_grad_enabled() and rows.logits.numel()):
        rows = reference.only_where(rows, upstream != 0)
        return _rows.row_grad(rows, stats, terms_of(stats, upstream), backend, inplace)
    # Finite rows stay in the graph, since the gradient's derivative with respect to an upstream gradient of 0 is not 0.
    rows = reference.only_where(rows, (upstream != 0) | stats[Stat.LOGSUMEXP].isfinite())
    stats = reference.row_stats(rows, Stat.LOGSUMEXP + 1)
    return reference.gradient(rows, stats, terms_of(stats, upstream)).to(rows.logits.dtype)
