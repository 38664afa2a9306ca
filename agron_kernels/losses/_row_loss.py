"""Any criterion on logits, as an autograd function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import Pair, PairStat, Rows, Stat
from .._backends.reference import pairs as reference_pairs
from .._backends.reference import rows as reference
from . import _objectives, _pairs, _rows
from ._criterion import Criterion
from ._objectives import Upstream


class RowLoss(torch.autograd.Function):
    """Returns the statistics, and then the criterion's outputs. `other` holds soft targets or a teacher's logits.

    Forward reads each matrix once. Backward reads them once more, and writes the gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, other: Tensor | None, criterion: Criterion, inplace: bool, backend: str | None
    ) -> Any:
        stats = criterion.stats(logits, other, backend)
        # The criterion may hold the user's own tensors. Saving them lets autograd refuse a change before backward.
        ctx.save_for_backward(logits, other, stats, *criterion.tensors())
        ctx.criterion, ctx.inplace, ctx.backend = criterion, inplace, backend
        ctx.mark_non_differentiable(stats)
        ctx.set_materialize_grads(False)
        return stats, *criterion.outputs(stats)

    @staticmethod
    def backward(ctx: Any, _: Any, *upstreams: Tensor | None) -> Any:
        logits, other, stats, *_ = ctx.saved_tensors
        criterion, upstream = ctx.criterion, _objectives.upstream_of(upstreams)
        if upstream is None:
            return None, None, None, None, None
        if torch.is_grad_enabled() and criterion.shard is not None:
            raise RuntimeError("create_graph=True is not supported over a sharded vocabulary")
        rows, of_logits, of_targets = criterion.rows(logits, other), None, None
        if ctx.needs_input_grad[1]:
            of_targets = _gradient_of_soft_targets(rows, stats, criterion.terms(stats, upstream).factor)
        if ctx.needs_input_grad[0]:
            of_logits = gradient(rows, stats, upstream, criterion.terms, ctx.inplace, ctx.backend)
        return of_logits, of_targets, None, None, None


def gradient(
    rows: Rows | Pair,
    stats: Tensor,
    upstream: Upstream,
    terms_of: Callable[[Tensor, Any], Any],
    inplace: bool,
    backend: str | None,
) -> Tensor:
    """The gradient of the logits, whose terms are `terms_of(stats, upstream)`.

    It is 0 in rows whose upstream gradient is 0, even if their softmax is NaN. Under `create_graph=True` it is made of
    plain PyTorch ops, statistics included, so that autograd can record it.
    """
    for name, t in _pairs.named_tensors(rows) if isinstance(rows, Pair) else _rows.named_tensors(rows):
        _rows.readable(name, t)
    for part in _objectives.parts_of(upstream):
        if not (torch.compiler.is_compiling() or _rows.is_opaque(part)):
            _rows.readable("the upstream gradient", part)
    matters = _objectives.matters(upstream)
    if not (torch.is_grad_enabled() and rows.logits.numel()):
        return write_gradient(_only_where(rows, matters), stats, terms_of(stats, upstream), backend, inplace)
    # Finite rows stay in the graph, since the gradient's derivative with respect to an upstream gradient of 0 is not 0.
    rows = _only_where(rows, matters | stats[Stat.LOGSUMEXP].isfinite())
    if isinstance(rows, Pair):
        stats = _recorded_stats(rows, len(stats))
        return reference_pairs.pair_gradient(rows, stats, *terms_of(stats, upstream)).to(rows.logits.dtype)
    stats = reference.row_stats(rows, len(stats), with_nll_sum=False)
    return reference.gradient(rows, stats, terms_of(stats, upstream)).to(rows.logits.dtype)


def write_gradient(rows: Rows | Pair, stats: Tensor, terms: Any, backend: str | None, overwrite: bool) -> Tensor:
    if isinstance(rows, Pair):
        return _pairs.pair_grad(rows, stats, terms, backend, overwrite)
    return _rows.row_grad(rows, stats, terms, backend, overwrite)


def _only_where(rows: Any, condition: Tensor) -> Any:
    if not isinstance(rows, Pair):
        return reference.only_where(rows, condition)
    return rows._replace(keep=reference.only_where(Rows(rows.logits, rows.keep), condition).keep)


def _recorded_stats(pair: Pair, count: int) -> Tensor:
    stats = reference_pairs.pair_stats(pair)
    return stats if count == len(stats) else torch.cat([stats, reference_pairs.mixture_sums(pair, stats)])


def _gradient_of_soft_targets(pair: Pair, stats: Tensor, factor: Tensor) -> Tensor:
    """Few programs want this, so it has no kernel."""
    if torch.is_grad_enabled() and pair.logits.numel():
        stats = reference_pairs.pair_stats(pair)
    x, _ = reference.read(Rows(pair.logits, softcap=pair.softcap))
    log_p, factor = x - stats[PairStat.MAX, :, None] - stats[PairStat.LOG_SUM, :, None], factor.reshape(-1, 1)
    grad = factor * pair.share * torch.where((factor == 0) & ~log_p.isfinite(), 0, log_p)
    return (grad if pair.class_weight is None else grad * pair.class_weight).view(pair.other.shape).to(pair.other.dtype)
