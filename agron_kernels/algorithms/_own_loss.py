"""For algorithms that make the loss themselves: keeps the terms that the model and the other algorithms ask for."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._core.modules import bare
from ..losses import cross_entropy
from ._probing import taken_by
from ._protocol import AlgorithmContext, Batch, output

SMOOTHING = "label_smoothing"
_TOKENS = ("input_ids", "inputs_embeds", "labels", "shift_labels")
_ROUNDING = 2e-6  # between two float32 means of the same losses, relative to their size
_ROUTER_WEIGHTS = ("router_aux_loss_coef", "aux_loss_coef")  # as Transformers names them


def smoothing_in(ctx: AlgorithmContext) -> float:
    """The run's label smoothing, which a driver applies in its own cross-entropy."""
    return sum(hook.epsilon for hook in ctx.get("loss_hooks") or () if hook.name == SMOOTHING)


def other_inputs(model: Any, batch: Batch) -> dict[str, Any]:
    """What a model takes from a batch besides tokens and labels, such as the positions of packed sequences."""
    inputs = {key: value for key, value in taken_by(model, batch).items() if key not in _TOKENS}
    return {"attention_mask": batch.get("attention_mask")} | inputs


def with_hooks(ctx: AlgorithmContext, batch: Batch, outputs: Any, loss: Tensor, driver: Any) -> Tensor:
    """A driver's loss after all `compute_loss` hooks but that of label smoothing. The driver's hook runs first."""
    others = [hook for hook in ctx.get("loss_hooks") or () if hook is not driver and hook.name != SMOOTHING]
    for hook in (driver, *others):
        loss = hook.compute_loss(ctx, batch, outputs, loss)
    return loss


def beyond_cross_entropy(loss: Tensor | None, logits: Tensor, targets: Tensor, backend: str | None) -> Tensor | float:
    """What has been added to the plain cross-entropy to give `loss`, such as a router's term.

    Usually that is nothing. One read of the logits and a host sync find that out, and spare two backward passes.
    """
    if loss is None:
        return 0.0
    plain = cross_entropy(logits, targets, dim=-1, backend=backend)
    added = loss - plain
    is_empty_mean = (plain == 0) & added.isnan()  # PyTorch's mean over no targets
    return 0.0 if (added.abs() <= _ROUNDING * plain) | is_empty_mean else added


def router_term(model: Any, outputs: Any) -> Tensor | float:
    """What a mixture of experts adds to its loss, for a call without labels, in which it makes no loss."""
    if not isinstance(term := output(outputs, "aux_loss"), Tensor):
        return 0.0
    config = getattr(model := bare(model), "config", None)
    for holder in (model, config, getattr(config, "text_config", None)):
        for name in _ROUTER_WEIGHTS:
            if hasattr(holder, name):
                return getattr(holder, name) * term
    raise ValueError(f"{type(model).__name__} returns an aux_loss; give it a {_ROUTER_WEIGHTS[0]} to weight that by")
