"""Gradient accumulation as the driver of the step."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import Tensor, nn

from .. import _checks, _modules
from ..accumulate import GradAccumulator
from ..train_step import _find_ddp
from ._builtin import IGNORED_LABEL, Builtin, bare
from ._protocol import AlgorithmContext, Batch, forward


class GradientAccumulation(Builtin):
    """Steps on the mean gradient of `steps` micro-batches, summed in float32 and reduced over DDP's ranks once.

    With `weight_by_tokens`, each micro-batch counts by its number of targets, so that a window equals one large batch.
    The context's `accum_step` is the number of micro-batches in the open window.
    """

    name = "gradient_accumulation"
    category = "stability"
    description = "Averages several micro-batches in a float32 buffer before each optimizer step."

    def __init__(self, steps: int = 4, *, weight_by_tokens: bool = False, backend: str | None = None) -> None:
        super().__init__(backend, steps=steps, weight_by_tokens=weight_by_tokens)
        self.steps = max(1, _checks.integer("steps", steps))
        self.weight_by_tokens = bool(weight_by_tokens)
        self._window: _Window | None = None

    def on_train_begin(self, ctx: AlgorithmContext) -> None:
        self._drop_window(ctx)

    def on_train_end(self, ctx: AlgorithmContext) -> None:
        self._drop_window(ctx)

    def train_step(self, ctx: AlgorithmContext, batch: Batch) -> Tensor | None:
        weight = _count_targets(ctx.model, batch) if self.weight_by_tokens else 1.0
        window = self._window
        if window is None or (window.sums.count == 0 and window.sums.steps != self.steps):
            window = self._window = _Window(ctx, self.steps, self.backend)
        # DDP would reduce only what is in .grad. The window reduces its own buffer instead.
        with contextlib.nullcontext() if window.ddp is None else window.ddp.no_sync():
            loss = forward(ctx, batch, driver=self)
            window.add(loss, weight)
        ctx.set("accum_step", window.sums.count)
        return loss

    def should_step(self, ctx: AlgorithmContext) -> bool:
        return ctx.get("accum_step", 0) == 0

    def _drop_window(self, ctx: AlgorithmContext) -> None:
        self._window = None
        ctx.set("accum_step", 0)


class _Window:
    """Adds each window's mean to `.grad`, as that many backward passes of a divided loss would."""

    def __init__(self, ctx: AlgorithmContext, steps: int, backend: str | None) -> None:
        for module in _modules.fully_sharded(ctx.model):
            module.reshard()
        # The optimizer may train more than the model, such as a loss's temperature.
        optimized = [p for group in getattr(ctx.optimizer, "param_groups", ()) for p in group["params"]]
        self._parameters = list(dict.fromkeys([*ctx.model.parameters(), *optimized]))
        self._earlier: list[tuple[Tensor, Tensor]] = []
        self.ddp = _find_ddp(ctx.model)
        group = None if self.ddp is None else self.ddp.process_group
        self.sums = GradAccumulator(self._parameters, steps, process_group=group, backend=backend)

    def add(self, loss: Tensor | None, weight: Tensor | float) -> None:
        for p in self._parameters:  # what a vetoed step left behind is no part of this mean
            if p.grad is not None:
                self._earlier.append((p, p.grad))
                p.grad = None
        if self.sums.add(weight) if loss is None else self.sums._backward(loss, weight):
            self._close()

    def _close(self) -> None:
        self.sums.flush()
        while self._earlier:
            p, grad = self._earlier.pop()
            p.grad = grad if p.grad is None else p.grad + grad
        if self.ddp is not None:
            self.ddp.require_forward_param_sync = True  # as after a pass that syncs: broadcast the buffers next


def _count_targets(model: nn.Module, batch: Batch) -> Tensor:
    """The number of terms in the model's mean loss."""
    labels = batch.get("shift_labels")
    if labels is None:
        labels = batch.get("labels")
        _checks.instance('with weight_by_tokens, batch["labels"]', labels, Tensor)
        assert labels is not None
        if labels.ndim > 1 and _predicts_next_token(bare(model)):
            labels = labels[..., 1:]
    return (labels != IGNORED_LABEL).sum()


def _predicts_next_token(model: Any) -> bool:
    """True unless a Transformers model says that it does not."""
    causal = getattr(model, "loss_type", None) in (None, "ForCausalLM", "ForConditionalGeneration")
    return causal and not getattr(getattr(model, "config", None), "is_encoder_decoder", False)
