"""The hooks through which an engine runs algorithms, and the context that they share."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Batch = Mapping[str, Any]


@dataclasses.dataclass
class AlgorithmContext:
    """The state of one run, which the training loop shares with its algorithms.

    Args:
        model: the model that is trained, with its wrappers.
        optimizer: its optimizer.
        scheduler: its learning-rate scheduler, or None.
        device: where batches are sent.
        step: the number of finished optimizer steps.
        epoch: the number of finished passes over the data.
        max_steps: the number of optimizer steps in the whole run.
        world_size: the number of ranks.
        extra: any other values, by name. `get` and `set` read and write them.

    Example:
        >>> ctx = ak.algorithms.AlgorithmContext(max_steps=10)
        >>> ctx.set("best_loss", 0.5)
        >>> ctx.get("best_loss"), ctx.get("unknown", 0)
        (0.5, 0)
    """

    model: Any = None
    optimizer: Any = None
    scheduler: Any = None
    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))
    step: int = 0
    epoch: int = 0
    max_steps: int = 1000
    world_size: int = 1
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)

    def get(self, key: str, default: Any = None) -> Any:
        """Return `extra[key]`, or `default` if there is no such key."""
        return self.extra.get(key, default)

    def set(self, key: str, value: Any) -> None:
        """Store `value` as `extra[key]`."""
        self.extra[key] = value


class DefaultStep:
    """Holds the default `train_step`.

    An algorithm that overrides `train_step` is called the driver of the run. Agron takes any algorithm for a driver
    whose `train_step` is not that of Agron's own base class. With our default in a class of its own,
    `integrations.agron` can put Agron's base class in front of it.
    """

    def train_step(self, ctx: AlgorithmContext, batch: Batch) -> Tensor | None:
        """Run forward and backward, and return the loss. At most one algorithm of a run overrides this."""
        loss = forward(ctx, batch, driver=self)
        if loss is not None:
            loss.backward()
        return loss


class BaseAlgorithm(DefaultStep):
    """The base class of algorithms. Its hooks do nothing, and are listed in the order in which they are called.

    The engine calls each hook on all algorithms, in list order, except that `LabelSmoothing` sees the loss first:

        1. on_train_begin, and for each epoch on_epoch_begin
        2. for each micro-batch: on_step_begin, the model, compute_loss, backward
        3. if every should_step agrees: on_before_optimizer_step, the optimizer, the scheduler, on_step_end
        4. on_train_end

    One algorithm at most may run the model and backward itself, by overriding `train_step`. It applies the others' loss
    hooks with `compose_loss`. The context holds the run's algorithms under "algorithms" and "loss_hooks".

    Args:
        **config: the algorithm's settings, which are kept as `config`.

    Example:
        >>> class StepAfterWarmup(ak.algorithms.BaseAlgorithm):
        ...     def should_step(self, ctx):
        ...         return ctx.epoch >= self.config["epochs"]
        >>> StepAfterWarmup(epochs=1).should_step(ak.algorithms.AlgorithmContext())
        False
    """

    name = "base"
    category = "misc"
    description = ""

    def __init__(self, **config: Any) -> None:
        self.config = config

    def on_train_begin(self, ctx: AlgorithmContext) -> None:
        """Called at the start of a run, after any saved state has been loaded."""

    def on_epoch_begin(self, ctx: AlgorithmContext) -> None:
        """Called before each pass over the data."""

    def on_step_begin(self, ctx: AlgorithmContext, batch: Batch) -> Batch:
        """Return the micro-batch to train on."""
        return batch

    def compute_loss(self, ctx: AlgorithmContext, batch: Batch, outputs: Any, loss: Tensor | None) -> Tensor | None:
        """Return the loss to differentiate, given the one so far."""
        return loss

    def should_step(self, ctx: AlgorithmContext) -> bool:
        """Return False to prevent the optimizer step after this micro-batch. The gradients are then kept."""
        return True

    def on_before_optimizer_step(self, ctx: AlgorithmContext) -> None:
        """Called when the gradients are complete. It may change them."""

    def on_step_end(self, ctx: AlgorithmContext, loss: Tensor | None) -> None:
        """Called after the optimizer and the scheduler have stepped, and before `ctx.step` advances."""

    def on_train_end(self, ctx: AlgorithmContext) -> None:
        """Called at the end of a run."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned."""


def base_classes() -> tuple[type, ...]:
    """Our base class, and Agron's if the program has imported it."""
    host = sys.modules.get("agron_nets.algorithms.base")
    return (BaseAlgorithm,) if host is None else (BaseAlgorithm, host.BaseAlgorithm)


def overrides(algorithm: Any, hook: str) -> bool:
    """Whether an algorithm, ours or Agron's, has its own version of a hook."""
    return all(getattr(type(algorithm), hook) is not getattr(base, hook) for base in base_classes())


def compose_loss(
    ctx: AlgorithmContext, batch: Batch, outputs: Any, loss: Tensor | None, skip: object = None
) -> Tensor | None:
    """Pass a loss through the `compute_loss` of each algorithm in the context's `loss_hooks`, in order.

    An algorithm that overrides `train_step` calls this, so that the others still get to change the loss.

    Args:
        ctx: the context of the run.
        batch: the micro-batch.
        outputs: what the model returned for it.
        loss: the loss so far, or None.
        skip: an algorithm to leave out, usually the caller.

    Example:
        >>> ctx = ak.algorithms.AlgorithmContext(extra={"loss_hooks": [ak.algorithms.ZLoss(weight=0.5)]})
        >>> ak.algorithms.compose_loss(ctx, {}, {"logits": torch.tensor([[2.0]])}, torch.tensor(1.0)).item()
        3.0
    """
    for algorithm in ctx.get("loss_hooks") or ():
        if algorithm is not skip:
            loss = algorithm.compute_loss(ctx, batch, outputs, loss)
    return loss


def output(outputs: Any, name: str) -> Any:
    """A field of the model's outputs, which may be a dict or an object. None if there is no such field."""
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def forward(ctx: AlgorithmContext, batch: Batch, driver: Any = None) -> Tensor | None:
    """Run the model, and return its loss after all `compute_loss` hooks. The driver's hook runs first."""
    outputs = ctx.model(**batch)
    loss = output(outputs, "loss")
    if driver is not None:
        loss = driver.compute_loss(ctx, batch, outputs, loss)
    return compose_loss(ctx, batch, outputs, loss, skip=driver)
