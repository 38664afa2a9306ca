"""Checks of what the user gives to `TrainStep`, and of what the model returns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._core import checks
from ..accumulate._window import check_loss
from ..loss_scale import LossScale


def checked_part(name: str, value: Any) -> Any:
    """The value for one of `TrainStep`'s attributes, from its constructor or from a later assignment."""
    if name == "model":
        checks.instance(name, value, nn.Module)
    elif name == "optimizer":
        checks.instance(name, value, torch.optim.Optimizer)
        if isinstance(value, torch.optim.LBFGS):
            raise TypeError("optimizer must step without a closure, which LBFGS does not")
    elif name == "scheduler":
        checks.scheduler(value)
    elif name == "loss_scale" and value is not None and not isinstance(value, LossScale):
        return checks.number(name, value, checks.POSITIVE)
    return value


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
