"""The usual losses, which a back end computes from start to finish: see `ReducedLoss` in protocol.py.

An objective does the same arithmetic with about a dozen small tensor ops. Each of those is a launch on a GPU, and on
small logits they take several times as long as the kernels.

What is left is Python's time for checking the arguments, choosing a back end and planning the launches. All three
depend only on the settings and on the layout of the tensors, which a training loop repeats. So their outcome is kept in
a `LossPlan`. What can change under an equal layout (storage, targets, tracing) is still checked on every call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .._backends import extension
from .._backends.protocol import FACTOR_COUNT, ReducedLoss, Rows
from .._backends.reference import rows as reference
from .._core import dispatch, memory, torch_compat
from .._core.scalars import place
from . import _row_loss, _rows

_new_rows: Any = functools.partial(tuple.__new__, Rows)  # takes all the fields, and is quicker than `Rows(...)`


class LossPlan:
    """The checked settings of a loss, and the back end that runs it. It is blank until `run` has filled it in."""

    name: str | None = None  # of the back end
    loss: ReducedLoss
    softcap: float | None
    ignore_index: int
    inplace = False
    backend: str | None  # as the caller gave it
    settings: tuple[Any, ...]  # for _few_launches.py, with the next
    criterion_for: Callable[..., Any]

    def __init__(self, signature: Hashable = None) -> None:
        self.signature = signature  # from the extension; None for a plan that serves one call only
        self.memo: dict[Any, Any] | None = {} if signature else None


@functools.lru_cache(maxsize=1024, typed=True)
def _kept_plan(signature: Hashable, *settings: Hashable) -> LossPlan:
    return LossPlan(signature)


def find_plan(
    logits: Any, mask: Any, target: Any, weight: Any, ignore_index: Any, z_weight: Any, backend: Any, *rest: Any
) -> LossPlan:
    """The plan of earlier calls like this one, or a blank plan. `rest` are all the other settings.

    The arguments are unchecked. If the plan has a `name`, they are known to be valid and can go straight to `apply`.
    """
    module = extension.module
    if module is None or type(z_weight) is not float or torch_compat.is_make_fx_tracing():
        return LossPlan()
    if not (signature := module.rows_signature(logits, mask, target, ignore_index, weight)):
        return LossPlan()
    rest += (torch_compat.may_have_saved_tensor_hooks(),)  # see `backend_of`
    if weight is not None:
        rest += weight.shape, weight.requires_grad and torch.is_grad_enabled()
    try:
        return _kept_plan(signature, ignore_index, z_weight, backend or dispatch.requested(backend), *rest)
    except TypeError:  # an unhashable setting, which the checks will refuse
        return LossPlan()


def backend_of(plan: LossPlan, logits: Tensor, backend: str | None) -> str | None:
    """The back end of checked logits, for a path that only some layouts can take. None if it must not be taken.

    Activation checkpointing runs a forward pass twice, perhaps on inputs whose layout a hook has changed in between.
    Both runs must save the same tensors, so under saved-tensor hooks the layout may not choose the autograd function.
    """
    if not plan.signature or torch_compat.may_have_saved_tensor_hooks():
        return None
    return dispatch.choose(dispatch.requested(backend), logits, "logits")


def covers(plan: LossPlan, rows: Rows, loss: ReducedLoss, backend: str | None) -> bool:
    """Whether a loss without a sharded vocabulary can take this path."""
    if loss.each or rows.class_weight is not None:
        # The signature vouches that the weights are float32, and that nothing will be reshaped.
        takers = ("native", "triton") if rows.class_weight is None else ("native",)
        return backend_of(plan, rows.logits, backend) in takers and not (loss.each and loss.wants_z_term)
    is_plain = not isinstance(loss.z_weight, Tensor) or type(loss.z_weight) in dispatch.PLAIN_TYPES
    return is_plain and rows.logits.numel() > 0


def run(plan: LossPlan, rows: Rows, loss: ReducedLoss, inplace: bool, backend: str | None) -> Any:
    """Fill in a blank plan from checked arguments, and apply it."""
    if isinstance(loss.z_weight, Tensor):
        memory.check_storage("z_weight", loss.z_weight)
        loss = loss._replace(z_weight=place(loss.z_weight.resolve_neg(), rows.logits.device))
    plan.loss, plan.softcap, plan.ignore_index = loss, rows.softcap, rows.ignore_index
    plan.inplace, plan.backend = inplace, backend
    return _Function.apply(rows.logits, (plan, rows.keep, rows.target, rows.class_weight))


class _Function(torch.autograd.Function):
    """Returns the loss or, if its z term is wanted, both. Each argument costs host time, so most come in a tuple."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: tuple[LossPlan, Any, Any, Any]) -> Any:
        plan, keep, target, weight = call
        name, rows = (
            plan.name,
            _new_rows((logits, keep, target, weight, plan.softcap, plan.ignore_index, plan.memo, 1.0)),
        )
        if name is None:
            name, rows = _rows.prepare(rows, plan.backend, check_range=True)
            plan.name = None if name == "reference" else name  # a fallback is looked at again on each call
        value, z_term, saved = dispatch.implementation(name).reduced_loss(rows, plan.loss)
        ctx.save_for_backward(logits, rows.keep, rows.target, weight, saved)
        return outputs_of(ctx, plan, value, z_term)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: Any) -> Any:
        logits, keep, target, weight, saved = ctx.saved_tensors
        if upstream is None:
            return None, None
        plan = ctx.plan
        name, rows = (
            plan.name,
            _new_rows((logits, keep, target, weight, plan.softcap, plan.ignore_index, plan.memo, 1.0)),
        )
        if is_recorded():
            return _recordable_gradient(rows, saved, upstream, plan.backend), None
        # Saved-tensor hooks may have changed the layout since forward, and a storage may have been freed.
        module = extension.module if name and plan.signature else None
        if (
            module is None
            or module.rows_signature(logits, keep, target, None, weight, saved, upstream) != plan.signature
        ):
            if _rows.is_opaque(upstream):
                return _recordable_gradient(rows, saved, upstream, plan.backend), None
            memory.check_storage("the upstream gradient", upstream)
            if weight is not None:
                rows = rows._replace(class_weight=_rows.readable("weight", weight).to(upstream.dtype))
            name, rows = _rows.prepare(rows._replace(memo=None), plan.backend, check_range=False)
            saved, upstream = _rows.contiguous(saved.to(upstream.dtype)), _rows.contiguous(upstream)
        grad, out = _rows.gradient_memory(logits, rows.logits, plan.inplace)
        dispatch.implementation(name).reduced_loss_grad(rows, saved, upstream, out)
        return grad, None


apply = torch_compat.quick_apply(_Function)
"""`apply(logits, (plan, mask, target, class_weight))` runs a plan that has been filled in."""


def outputs_of(ctx: Any, plan: LossPlan, value: Any, z_term: Tensor | None) -> Any:
    """Note the plan for backward, and return what a forward pass does."""
    ctx.plan = plan
    ctx.set_materialize_grads(False)
    if z_term is None:
        return value
    ctx.mark_non_differentiable(z_term)
    return value, z_term


def is_recorded() -> bool:
    """Whether autograd or a tracer follows this backward pass."""
    return torch.is_grad_enabled() or torch.compiler.is_compiling() or torch_compat.is_make_fx_tracing()


def _recordable_gradient(rows: Rows, saved: Tensor, upstream: Tensor, backend: str | None) -> Tensor:
    """The gradient by way of its terms, from ops that autograd, `vmap` or a tracer can follow."""
    stats = saved[:-FACTOR_COUNT].view(-1, rows.logits.numel() // rows.logits.shape[-1])
    terms_of = functools.partial(reference.reduced_loss_terms, rows, saved)
    upstream = upstream.reshape(-1) if upstream.ndim > 1 else upstream
    return _row_loss.gradient(rows, stats, upstream, terms_of, inplace=False, backend=backend)
