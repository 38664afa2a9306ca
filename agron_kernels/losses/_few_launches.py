"""Token statistics and the losses on two matrices, in three launches of Triton where their objectives take ten or more.

The calls are planned as in _reduced_loss.py. Any backward pass but the plainest goes back to the objective.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backends import extension
from .._backends.protocol import FACTOR_COUNT, Measure, Pair, PairStat, ReducedLoss, Rows, Stat
from .._core import dispatch, torch_compat
from . import _criterion, _objectives, _row_loss, _rows
from ._criterion import Criterion
from ._reduced_loss import LossPlan, backend_of, find_plan, is_recorded, outputs_of

_OF_TOKENS = ReducedLoss(mean=False, each=True, of_tokens=True)


def plan_tokens(
    plan: LossPlan, logits: Tensor, ignore_index: int, scale: float, softcap: float | None, backend: str | None
) -> bool:
    """Fill in a blank plan from checked arguments, if this path can take them."""
    if backend_of(plan, logits, backend) != "triton":
        return False
    width = logits.shape[-1]
    plan.criterion_for = lambda target: _criterion.for_token_stats(width, target, ignore_index, scale, softcap, None)
    plan.settings, plan.backend = (None, softcap, ignore_index, plan.memo, scale), backend
    plan.name = "triton"
    return True


class _Tokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, plan: LossPlan) -> Any:
        rows = Rows(logits, None, target, *plan.settings)
        outputs, _, saved = dispatch.implementation("triton").reduced_loss(rows, _OF_TOKENS)
        ctx.save_for_backward(logits, target, saved)
        return outputs_of(ctx, plan, outputs, None)

    @staticmethod
    def backward(ctx: Any, logprob: Any, entropy: Any, logsumexp: Any, _: Any) -> Any:
        (logits, target, saved), plan = ctx.saved_tensors, ctx.plan
        if logprob is not None and entropy is None and logsumexp is None and not is_recorded():
            if not logprob.is_contiguous() and not _rows.is_opaque(logprob):  # as after a sum
                logprob = _rows.readable("the upstream gradient", logprob).contiguous()
            if _signature(logits, None, target, None, saved, logprob) == plan.signature:
                grad, _ = _rows.gradient_memory(logits, logits, overwrite=False)
                rows = Rows(logits, None, target, *plan.settings)
                dispatch.implementation("triton").reduced_loss_grad(rows, saved, logprob, grad)
                return grad, None, None
        upstream = _objectives.upstream_of([g if g is None else g.reshape(-1) for g in (logprob, entropy, logsumexp)])
        return _by_objective(plan, plan.criterion_for(target), logits, None, saved, len(Stat), upstream), None, None


tokens = torch_compat.quick_apply(_Tokens)
"""`tokens(logits, target, plan)` gives the fields of `TokenStats`."""


def find_pair_plan(
    logits: Tensor, other: Any, mask: Any, weight: Any, z_weight: Any, backend: Any, *settings: Any
) -> LossPlan:
    """`find_plan` for two matrices, whose classes are last."""
    if (signature := _signature(other, None, None, None)) and other.shape == logits.shape:
        return find_plan(logits, mask, None, weight, None, z_weight, backend, signature, *settings)
    return LossPlan()


def plan_pair(
    plan: LossPlan, logits: Tensor, other: Tensor, criterion_for: Callable[[Tensor, Any, Any], Criterion],
    wants_z_term: bool, inplace: bool, backend: str | None,
) -> bool:  # fmt: skip
    """As `plan_tokens`. `criterion_for(logits, mask, weight)` is kept, so it must hold no tensor."""
    if backend_of(plan, logits, backend) != "triton":
        return False
    objective, reduction, *_ = criterion_for(logits, None, None)
    request: Any = objective.request()
    if reduction == "none" or request.measure is Measure.MIXTURE:
        return False
    plan.loss = ReducedLoss(reduction == "mean", getattr(objective, "z_weight", None), wants_z_term=wants_z_term)
    plan.settings, plan.criterion_for = (request[:-1], _signature(other, None, None, None)), criterion_for
    plan.inplace, plan.backend = inplace, backend
    plan.name = "triton"
    return True


class _PairLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, other: Tensor, call: tuple[LossPlan, Any, Any]) -> Any:
        plan, keep, weight = call
        pair = Pair(logits, other, keep, *plan.settings[0], weight, plan.memo)  # type: ignore[call-arg]
        value, z_term, saved = dispatch.implementation("triton").reduced_loss(pair, plan.loss)
        ctx.save_for_backward(logits, other, keep, weight, saved)
        return outputs_of(ctx, plan, value, z_term)

    @staticmethod
    def backward(ctx: Any, upstream: Any, *_: Any) -> Any:
        (logits, other, keep, weight, saved), plan = ctx.saved_tensors, ctx.plan
        request, of_other = plan.settings
        # The planned launch fits only the layouts that forward saw, and a storage may have been freed since.
        if (
            upstream is None
            or is_recorded()
            or _signature(logits, keep, None, None, weight, saved, upstream) != plan.signature
            or _signature(other, None, None, None) != of_other
            or (plan.inplace and logits.untyped_storage() is other.untyped_storage())  # it would spoil `other`
        ):
            criterion = plan.criterion_for(logits, keep, weight)
            return _by_objective(plan, criterion, logits, other, saved, len(PairStat), upstream), None, None
        grad, out = _rows.gradient_memory(logits, logits, plan.inplace)
        pair = Pair(logits, other, keep, *request, weight, plan.memo)  # type: ignore[call-arg]
        dispatch.implementation("triton").reduced_loss_grad(pair, saved, upstream, out)
        return grad, None, None


pair_loss = torch_compat.quick_apply(_PairLoss)
"""`pair_loss(logits, other, (plan, mask, class_weight))`. `other` must not require a gradient."""


def _signature(*tensors: Any) -> bytes | None:
    return None if extension.module is None else extension.module.rows_signature(*tensors)


def _by_objective(
    plan: LossPlan, criterion: Criterion, logits: Tensor, other: Any, saved: Tensor, count: int, upstream: Any
) -> Tensor | None:
    if upstream is None:
        return None
    rows, stats = criterion.rows(logits, other), saved[:-FACTOR_COUNT].reshape(count, -1)
    return _row_loss.gradient(rows, stats, upstream, criterion.terms, plan.inplace, plan.backend)
