"""Checks of what the user gives to `TrainStep`, and of what the model returns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._core import checks
from ..accumulate._window import check_loss


def check_parts(optimizer: Any, scheduler: Any, loss_fn: Any) -> None:
    checks.instance("optimizer", optimizer, torch.optim.Optimizer)
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError("optimizer must step without a closure, which LBFGS does not")
    checks.scheduler(scheduler)
    if loss_fn is not None and not callable(loss_fn):
        raise TypeError(f"loss_fn must be callable, got {type(loss_fn).__name__}")


def checked_stages(stages: Any) -> frozenset[str]:
    """The names in `per_micro_batch`, which may also be a single name."""
    if isinstance(stages, str) or not isinstance(stages, Iterable):
        stages = [stages]
    return frozenset(checks.choice("per_micro_batch", stage, ("clip", "ema", "scheduler")) for stage in stages)


def loss_in(output: Any) -> Tensor:
    """The loss in the output of a model or a `loss_fn`: the output itself, its key "loss" or its attribute `loss`."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if not isinstance(loss, Tensor):
        raise TypeError(f"found no loss in a {type(output).__name__}: return a tensor, ['loss'] or .loss")
    check_loss(loss)
    return loss
