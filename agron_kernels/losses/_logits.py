"""Any loss on logits, as one autograd function. Forward reads each matrix once, and so does backward."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.loss_protocol import Finished, Loss, PairStat, Upstream
from .._backends.protocol import real_dtype
from .._backends.reference import losses as formulas
from .._backends.reference import pairs, rows
from . import _passes, _records
from ._layout import as_matrix, contiguous, gradient_memory


class Saved(NamedTuple):
    logits: Tensor
    other: Tensor | None  # soft targets, or a teacher's logits
    stats: Tensor
    factors: Tensor


def _empty_results(logits: Tensor, other: Tensor | None, loss: Loss) -> tuple[Finished]:
    return (_passes.empty_results(logits, math.prod(logits.shape[:-1]), loss),)


@_records.operator("logits_forward", _empty_results)
def _forward(logits: Tensor, other: Tensor | None, loss: Loss) -> tuple[Finished]:
    kernels, loss = _passes.validate(logits, other, loss)
    _passes.check_range(loss, logits.shape[-1])
    stats = _passes.stats(kernels, as_matrix(logits), as_matrix(other), loss, lazily=True)
    return (_passes.finish(kernels, stats, loss),)


@_records.operator("logits_backward", lambda saved, *_: saved.logits.new_empty(saved.logits.shape))
def _backward(saved: Saved, loss: Loss, upstream: Upstream, overwrite: bool) -> Tensor:
    logits, other, stats, factors = saved
    kernels, loss = _passes.validate(logits, other, loss)
    if not logits.numel():
        return logits.new_empty(logits.shape)
    if torch.is_grad_enabled() or _passes.needs_plain_ops(upstream, stats):
        return _passes.grad_by_plain_ops(logits, other, loss, stats, factors, upstream).to(logits.dtype)
    dtype, matrix = real_dtype(logits.dtype), as_matrix(logits)
    overwrite = overwrite and (other is None or other.untyped_storage() is not logits.untyped_storage())
    stats, factors, upstream = contiguous(stats, dtype), contiguous(factors, dtype), _passes.dense(upstream, dtype)
    grad, out = gradient_memory(logits, matrix, overwrite)
    _passes.grad(kernels, matrix, as_matrix(other), loss, stats, factors, upstream, out)
    return grad


def _gradient_of_soft_targets(saved: Saved, loss: Loss, upstream: Upstream) -> Tensor:
    """Few programs want this, so it has no kernel."""
    logits, other, stats, factors = saved
    assert other is not None
    if torch.is_grad_enabled() and logits.numel():
        stats = pairs.stats(logits, other, loss)
    x, _ = rows.read(logits, None, softcap=loss.softcap)
    log_p = x - stats[PairStat.MAX, :, None] - stats[PairStat.LOG_SUM, :, None]
    pull = formulas.terms_of(loss, stats, factors, upstream).pull
    grad = pull * loss.hit * torch.where((pull == 0) & ~log_p.isfinite(), 0, log_p)
    return (grad if loss.class_weight is None else grad * loss.class_weight).view(other.shape).to(other.dtype)


class _OnLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, other: Tensor | None, loss: Loss, overwrite: bool) -> Any:
        (results,) = _forward(logits, other, loss)
        if type(loss.z_weight) is Tensor:  # The factors hold it, so a schedule may change it before backward.
            loss = loss._replace(z_weight=None)
        _records.save(ctx, Saved(logits, other, results.stats, results.factors), loss)
        ctx.overwrite = overwrite
        ctx.set_materialize_grads(False)
        return results.value, results.logsumexp, results.entropy, results.z_term, results.is_top1

    @staticmethod
    def backward(ctx: Any, value: Any, logsumexp: Any, entropy: Any, *_: Any) -> Any:
        (saved, loss), upstream = _records.saved(ctx), Upstream(value, logsumexp, entropy)
        of_logits = of_other = None
        if value is None and logsumexp is None and entropy is None:
            return None, None, None, None
        if torch.is_grad_enabled() and loss.group is not None:
            raise RuntimeError("create_graph=True is not supported over a sharded vocabulary")
        if ctx.needs_input_grad[1]:
            of_other = _gradient_of_soft_targets(saved, loss, upstream)
        if ctx.needs_input_grad[0]:
            of_logits = _backward(saved, loss, upstream, ctx.overwrite)
        return of_logits, of_other, None, None


class Outputs(NamedTuple):
    """The results of `Finished` for flattened rows. The first three are differentiable."""

    value: Tensor
    logsumexp: Any
    entropy: Any
    z_term: Any
    is_top1: Any

    def with_detached_z(self) -> Outputs:
        """This takes the place of `mark_non_differentiable`, which torch.compile can lose."""
        return self if self.z_term is None else Outputs(*self[:3], self.z_term.detach(), self.is_top1)


def run(logits: Tensor, other: Tensor | None, loss: Loss, overwrite: bool = False) -> Outputs:
    """With `overwrite`, backward may write the gradient over the logits."""
    return Outputs(*_OnLogits.apply(logits, other, loss, overwrite)).with_detached_z()
