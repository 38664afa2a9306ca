"""The code of others around a fused optimizer's step: hooks, subclasses, wrappers and `GradScaler`."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._core import torch_compat
from ._guarding import GuardOwner
from ._stabilisers import Stabilisers

# The modules of the wrappers that keep what is assigned to them, each with the attribute that holds the optimizer.
_WRAPPERS = {"accelerate.optimizer": "optimizer", "torch.distributed.optim.zero_redundancy_optimizer": "optim"}


def is_observed(optimizer: torch.optim.Optimizer, fused_step: Callable[..., Any]) -> bool:
    """Whether a pre-hook, a subclass or a wrapper of `step` runs first. It must find the true gradient in `.grad`."""
    of_class = type(optimizer).step
    is_overridden = inspect.unwrap(of_class) is not inspect.unwrap(fused_step)
    is_wrapped = _below_bystanders(optimizer.step) is not of_class
    return is_overridden or is_wrapped or torch_compat.may_have_step_pre_hooks(optimizer)


def _below_bystanders(step: Any) -> Any:
    """Schedulers and Accelerate wrap `step` only to note that it was called, and torch.compile reads no gradient."""
    step = getattr(step, "__func__", step)
    match getattr(step, "__globals__", {}).get("__name__"):
        case "torch.optim.lr_scheduler" | "torch._dynamo.eval_frame":
            return _below_bystanders(getattr(step, "__wrapped__", None))
        case "accelerate.optimizer":
            return _below_bystanders(inspect.getclosurevars(step).nonlocals.get("method"))
    return step


def refuse_float16_gradients(parameters: Iterable[Tensor]) -> None:
    """As `GradScaler` does. Rounding the unscaled gradients to float16 would lose what the scale has rescued."""
    if any(p.requires_grad and (getattr(p, "grad_dtype", None) or p.dtype) is torch.float16 for p in parameters):
        raise ValueError(
            "a loss scale has no effect on float16 weights whose unscaled gradients must be written to .grad; use "
            "float32 weights under autocast, or an optimizer of agron_kernels with no step pre-hook or overridden step"
        )


def forget_scaler(optimizer: Any) -> None:
    """`GradScaler` leaves these behind after an error, and would multiply its next scale by the old one."""
    if vars(optimizer).pop("found_inf", None) is not None:
        vars(optimizer).pop("grad_scale", None)


def refuse_settings_on_wrappers() -> None:
    """From inside a step. Only the stack leads from an optimizer to the wrapper that has called it."""
    if sys.modules.keys().isdisjoint(_WRAPPERS):
        return
    for frame, _ in traceback.walk_stack(sys._getframe()):
        inner = _WRAPPERS.get(frame.f_globals.get("__name__", ""))
        if inner and isinstance(wrapper := frame.f_locals.get("self"), torch.optim.Optimizer):
            for name in vars(wrapper).keys() & Stabilisers._fields:
                raise ValueError(
                    f"{name} has no effect on {type(wrapper).__name__}; delete it there, and set it on its .{inner}"
                )


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside wrappers such as Accelerate's."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def refuse_other_scheduler(optimizer: torch.optim.Optimizer, scheduler: Any) -> None:
    """Refuse a scheduler that sets the rates of another optimizer. Either may be wrapped."""
    theirs = getattr(getattr(scheduler, "scheduler", scheduler), "optimizer", None)
    if not isinstance(theirs, torch.optim.Optimizer) or unwrapped(theirs) is unwrapped(optimizer):
        return
    if set(map(id, theirs.param_groups)).isdisjoint(map(id, optimizer.param_groups)):
        raise ValueError("scheduler sets the rates of another optimizer; make one for the optimizer that steps")


def refuse_clip_before_skip(optimizer: Any, clip: str) -> None:
    """`clip` names a setting that clips the gradients before this optimizer gets them."""
    inner = unwrapped(optimizer)
    if isinstance(inner, GuardOwner) and getattr(inner, "skip", None) is not None:
        raise ValueError(f"{clip} would hide spikes from the optimizer's skip; turn it off, and set max_norm there")
