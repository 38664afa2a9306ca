"""The hooks through which an engine runs algorithms, and the context that they share."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Batch = Mapping[str, Any]


@dataclasses.dataclass
class AlgorithmContext:
    """One run, as the engine and its algorithms see it. `step` counts finished optimizer steps."""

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
        return self.extra.get(key, default)

    def set(self, key: str, value: Any) -> None:
        self.extra[key] = value


class DefaultStep:
    """Engines tell a driver by a `train_step` that is not their base class's own.

    So the default stands in a class apart, in front of which `integrations.agron` can put Agron's.
    """

    def train_step(self, ctx: AlgorithmContext, batch: Batch) -> Tensor | None:
        """Run forward and backward, and return the loss. At most one algorithm of a run overrides this."""
        loss = forward(ctx, batch, driver=self)
        if loss is not None:
            loss.backward()
        return loss


class BaseAlgorithm(DefaultStep):
    """Hooks that do nothing, listed in the order in which an engine calls them. `config` holds the keywords."""

    name = "base"
    category = "misc"
    description = ""

    def __init__(self, **config: Any) -> None:
        self.config = config

    def on_train_begin(self, ctx: AlgorithmContext) -> None:
        """Once a run. A saved state is loaded before this."""

    def on_epoch_begin(self, ctx: AlgorithmContext) -> None:
        """Before each pass over the data."""

    def on_step_begin(self, ctx: AlgorithmContext, batch: Batch) -> Batch:
        """Return the micro-batch to train on."""
        return batch

    def compute_loss(self, ctx: AlgorithmContext, batch: Batch, outputs: Any, loss: Tensor | None) -> Tensor | None:
        """Return the loss to differentiate, given the one so far."""
        return loss

    def should_step(self, ctx: AlgorithmContext) -> bool:
        """False vetoes the optimizer step after this micro-batch. The gradients stay."""
        return True

    def on_before_optimizer_step(self, ctx: AlgorithmContext) -> None:
        """The gradients are complete, and may be changed."""

    def on_step_end(self, ctx: AlgorithmContext, loss: Tensor | None) -> None:
        """After the optimizer and the scheduler, and before `ctx.step` advances."""

    def on_train_end(self, ctx: AlgorithmContext) -> None:
        """Once a run."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` returned."""


def compose_loss(
    ctx: AlgorithmContext, batch: Batch, outputs: Any, loss: Tensor | None, skip: object = None
) -> Tensor | None:
    """Pass `loss` through the `compute_loss` of each of the context's `loss_hooks` but `skip`, in order."""
    for algorithm in ctx.get("loss_hooks") or ():
        if algorithm is not skip:
            loss = algorithm.compute_loss(ctx, batch, outputs, loss)
    return loss


def output(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def forward(ctx: AlgorithmContext, batch: Batch, driver: Any = None) -> Tensor | None:
    """The model's loss after all loss hooks, of which the driver's comes first."""
    outputs = ctx.model(**batch)
    loss = output(outputs, "loss")
    if driver is not None:
        loss = driver.compute_loss(ctx, batch, outputs, loss)
    return compose_loss(ctx, batch, outputs, loss, skip=driver)
