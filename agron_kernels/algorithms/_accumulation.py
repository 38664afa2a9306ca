"""Gradient accumulation, as the algorithm that runs the forward and backward pass of each micro-batch."""

from __future__ import annotations

from torch import Tensor, nn

from .._backends.protocol import Scalar
from .._core import checks, modules
from ..accumulate import _ddp
from ..accumulate._window import Window, check_loss
from ._builtin import IGNORED_LABEL, Builtin, parameters_of
from ._next_token import predicts_next_token
from ._protocol import AlgorithmContext, Batch, forward


class GradientAccumulation(Builtin):
    """Lets the optimizer step once for every `steps` micro-batches, on their mean gradient.

        p.grad = sum(weight * gradient) / sum(weight)

    The sum is kept in float32, and under DDP it is reduced over the ranks once for each window. The context's
    `accum_step` is the number of micro-batches in the open window.

    The sum takes 4 bytes a parameter, and `.grad` is None until the window is full. A partial window at the end of a
    run is dropped, where Agron's leaks into the next run. DDP with `static_graph`, communication hooks, `join()` or
    ignored parameters is refused.

    Targets are the `shift_labels`, or else the `labels`, that are not -100. The first label of each row is left out,
    unless the model's own loss does not shift the labels.

    Args:
        steps: the number of micro-batches in a window. A value below 1 counts as 1.
        weight_by_tokens: weight each micro-batch by its number of targets, so that a window equals one large batch.
            Otherwise every weight is 1.
        backend: "triton", "native" or "reference". None chooses for each device.

    Example:
        >>> class Model(nn.Linear):
        ...     def forward(self, x):
        ...         return {"loss": super().forward(x).square().mean()}
        >>> model, data = Model(3, 1), [{"x": torch.randn(2, 3)} for _ in range(8)]
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> losses = ak.algorithms.fit(model, optimizer, data, [ak.algorithms.GradientAccumulation(4)], max_steps=2)
        >>> len(losses)
        2
    """

    name = "gradient_accumulation"
    category = "stability"
    description = "Averages several micro-batches in a float32 buffer before each optimizer step."

    def __init__(self, steps: int = 4, *, weight_by_tokens: bool = False, backend: str | None = None) -> None:
        super().__init__(backend, steps=steps, weight_by_tokens=weight_by_tokens)
        self.steps = max(1, checks.integer("steps", steps))
        self.weight_by_tokens = bool(weight_by_tokens)
        self._accumulator: _Accumulator | None = None

    def on_train_begin(self, ctx: AlgorithmContext) -> None:
        """Start with an empty window."""
        self._drop_window(ctx)

    def on_train_end(self, ctx: AlgorithmContext) -> None:
        """Drop a window that is not full, and free the buffer."""
        self._drop_window(ctx)

    def train_step(self, ctx: AlgorithmContext, batch: Batch) -> Tensor | None:
        """Add one micro-batch to the window, and return its loss. A full window's mean is put into `.grad`."""
        count = _count_targets(ctx.model, batch) if self.weight_by_tokens else 1.0
        accumulator = self._accumulator = self._accumulator or _Accumulator(ctx, self.steps, self.backend)
        if accumulator.window.count == 0:
            accumulator.window.steps = self.steps  # The user may have changed it since the last window.
        weight = accumulator.window.checked_weight("weight", count)
        loss = _ddp.unsynced(accumulator.ddp, lambda: accumulator.add(forward(ctx, batch, driver=self), weight))
        ctx.set("accum_step", accumulator.window.count)
        return loss

    def should_step(self, ctx: AlgorithmContext) -> bool:
        """Whether a window has just ended."""
        return ctx.get("accum_step", 0) == 0

    def _drop_window(self, ctx: AlgorithmContext) -> None:
        self._accumulator = None
        ctx.set("accum_step", 0)


class _Accumulator:
    """Adds each window's mean to `.grad`, as the backward passes of `loss / steps` would."""

    def __init__(self, ctx: AlgorithmContext, steps: int, backend: str | None) -> None:
        for module in modules.fully_sharded(ctx.model):
            module.reshard()
        self.ddp = _ddp.find(ctx.model)
        group = None if self.ddp is None else self.ddp.process_group
        self.window = Window(parameters_of(ctx), steps, group, backend)
        self._earlier: list[tuple[Tensor, Tensor]] = []

    def add(self, loss: Tensor | None, weight: Scalar) -> Tensor | None:
        """Add a micro-batch, and return its loss."""
        window = self.window
        if loss is not None:
            check_loss(loss)
        # If another algorithm vetoed the last step, its gradients are still here. They must stay out of this mean.
        self._earlier += [(p, p.grad) for p in window.parameters if p.grad is not None]
        window.clear_gradients()
        window.make_room()
        window.or_drop(self._add_and_close, loss, weight)
        return loss

    def _add_and_close(self, loss: Tensor | None, weight: Scalar) -> None:
        window = self.window
        if loss is None:
            window.take(weight)
        else:
            window.backward(loss, weight)
        if window.count == window.steps:
            self._close()

    def _close(self) -> None:
        self.window.flush()
        while self._earlier:
            p, grad = self._earlier.pop()
            p.grad = grad if p.grad is None else p.grad + grad
        if self.ddp is not None:
            _ddp.sync_buffers(self.ddp)


def _count_targets(model: nn.Module, batch: Batch) -> Tensor:
    """The number of terms in the model's mean loss."""
    labels = batch.get("shift_labels")
    if labels is None:
        labels = batch.get("labels")
        checks.instance('with weight_by_tokens, batch["labels"]', labels, Tensor)
        assert labels is not None
        if labels.ndim > 1 and predicts_next_token(model, batch):
            labels = labels[..., 1:]
    return (labels != IGNORED_LABEL).sum()
