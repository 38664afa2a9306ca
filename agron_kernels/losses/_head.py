"""Any loss with its output layer, as one autograd function."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from .._backends.loss_protocol import Finished, Kind, Loss, Upstream
from .._backends.protocol import real_dtype
from .._backends.reference.rows import kept_rows
from .._core import torch_compat
from . import _arguments, _passes, _records, _schedules
from ._layer import Layer
from ._layout import may_overwrite_saved
from ._logits import Outputs
from ._plan import CHUNKS, HOLD, RECOMPUTE, Plan, plan_for
from ._products import Products, scaled
from ._schedules import Gradients, Held

Function = TypeVar("Function", bound=Callable[..., Any])


class _Summary(NamedTuple):
    stats: Tensor
    factors: Tensor


def _without_autocast(function: Function) -> Function:
    @functools.wraps(function)
    def run(layer: Layer, *arguments: Any) -> Any:
        with torch.autocast("cpu" if layer.hidden.is_meta else layer.hidden.device.type, enabled=False):
            return function(layer, *arguments)

    return cast(Function, run)


def _empty_gradients(layer: Layer, plan: Plan, weight_dtype: torch.dtype) -> Gradients:
    hidden, weight, _, dtype = layer
    return Gradients(
        hidden.new_empty(hidden.shape) if plan.needs_hidden else None,
        hidden.new_empty(weight.shape, dtype=weight_dtype) if plan.needs_weight else None,
        hidden.new_empty(weight.shape[0], dtype=real_dtype(dtype)) if plan.needs_bias else None,
    )


def _empty_results(
    layer: Layer, teacher: Layer | None, loss: Loss, plan: Plan
) -> tuple[Finished, Gradients | None, Held | None]:
    like, rows, held = layer.hidden.new_empty(0, dtype=layer.dtype), layer.hidden.shape[0], None
    results = _passes.empty_results(like, rows, loss)
    if plan.schedule == HOLD:
        width = Products(_schedules.is_for_gpu(like, loss)).padded(layer.weight.shape[0])
        held = Held(like.new_empty((rows, width)), results.stats.new_empty(rows))
    return results, _empty_gradients(layer, plan, results.stats.dtype) if plan.schedule == CHUNKS else None, held


_forward = _records.operator("head_forward", _empty_results)(_without_autocast(_schedules.forward))
_backward = _records.operator(
    "head_backward", lambda layer, teacher, loss, plan, *_: (_empty_gradients(layer, plan, layer.weight.dtype),)
)(_without_autocast(_schedules.backward))


def _copy(t: Tensor | None) -> Tensor | None:
    return None if t is None else t.clone()


def _savable(t: Tensor) -> Tensor:
    """Autograd refuses to save what `inference_mode` has made, as the hidden states of a frozen body may be."""
    return t.clone() if not torch.compiler.is_compiling() and t.is_inference() else t


class _OnHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, teacher: Layer | None,
        loss: Loss, plan: Plan,
    ) -> Any:  # fmt: skip
        layer = Layer(hidden, weight, bias, dtype)
        results, early, held = _forward(layer, teacher, loss, plan)
        summary = _Summary(results.stats, results.factors)
        if type(loss.z_weight) is Tensor:  # The factors hold it, so a schedule may change it before backward.
            loss = loss._replace(z_weight=None)
        rows = Loss(loss.kind, keep=_copy(kept_rows(loss)), group=loss.group, backend=loss.backend)
        # Early gradients serve only the value, so the other statistics of tokens need the logits again.
        if plan.schedule == RECOMPUTE or loss.kind == Kind.TOKENS:
            _records.save(ctx, layer, teacher, loss, summary, early, held)
        elif plan.schedule == HOLD:
            _records.save(ctx, Layer(_savable(hidden), _savable(weight), None, dtype), None, rows, summary, None, held)
        else:
            _records.save(ctx, None, None, rows if loss.reduction == "none" else None, None, early, None)
        ctx.owns_saved = may_overwrite_saved()
        ctx.plan, ctx.weight_dtype = plan, weight.dtype
        ctx.set_materialize_grads(False)
        return results.value, results.logsumexp, results.entropy, results.z_term, results.is_top1, results.stats

    @staticmethod
    def backward(ctx: Any, value: Any, logsumexp: Any, entropy: Any, *_: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("the linear forms have no second derivative; use the logits for create_graph=True")
        layer, teacher, loss, summary, early, held = _records.saved(ctx)
        may_overwrite = ctx.owns_saved and not torch_compat.may_run_backward_again()
        if logsumexp is not None or entropy is not None:
            early = held = None
        elif value is None:
            return (None,) * 7
        if early is None:
            upstream = Upstream(value, logsumexp, entropy)
            (found,) = _backward(
                layer, teacher, loss, ctx.plan, summary.stats, summary.factors, held, upstream, may_overwrite
            )
            return *found, None, None, None, None
        if value.ndim and (keep := kept_rows(loss)) is not None:  # The upstream gradient of another row may be NaN.
            value = torch.where(keep, value, 0)
        dtypes = [None if t is None else ctx.weight_dtype if t is early.weight else t.dtype for t in early]
        pairs = zip(early, dtypes, strict=True)
        return *[dtype and scaled(t, value, dtype, may_overwrite) for t, dtype in pairs], None, None, None, None


def run(layer: Layer, teacher: Layer | None, loss: Loss, chunk_size: Any, recompute: Any) -> tuple[Outputs, Tensor]:
    """The results for flattened rows, and the detached statistics."""
    plan = plan_for(layer, teacher, loss, _arguments.checked_chunk_size(chunk_size), bool(recompute))
    *outputs, stats = _OnHead.apply(*layer, teacher, loss, plan)
    return Outputs(*outputs).with_detached_z(), stats.detach()
