"""Lets a window reduce the gradients in place of DistributedDataParallel.

DDP reduces only what is in `.grad`, so it cannot see the float32 sums. Its own communication is therefore turned off.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._core import torch_compat

T = TypeVar("T")


def find(model: nn.Module) -> DistributedDataParallel | None:
    """The DDP wrapper of the model, or None. Raises for a set-up whose gradients a window cannot reduce as DDP does."""
    if any(map(torch_compat.is_composable_replica, model.modules())):
        raise ValueError("the composable replicate() is not supported; wrap the model in DistributedDataParallel")
    found = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    if not found:
        return None
    if len(found) > 1 or set(map(id, found[0].parameters())) != set(map(id, model.parameters())):
        raise ValueError("DistributedDataParallel must wrap the whole model, once")
    _refuse_options(found[0])
    return found[0]


def _refuse_options(ddp: DistributedDataParallel) -> None:
    trained = {name for name, p in ddp.module.named_parameters() if p.requires_grad} if ddp.parameters_to_ignore else ()
    options = {
        "static_graph": ddp.static_graph,
        "ignored parameters": ddp.parameters_to_ignore.intersection(trained),
        "a communication hook": torch_compat.has_communication_hook(ddp),
        "join()": torch_compat.is_joining(ddp),
    }
    for option, is_set in options.items():
        if is_set:
            raise ValueError(f"DDP with {option} is not supported, as the window reduces the gradients in place of DDP")


def unsynced(ddp: DistributedDataParallel | None, work: Callable[..., T], *args: Any) -> T:
    """Run `work(*args)` as under `no_sync`, so that ranks may run different numbers of micro-batches."""
    if ddp is None:
        return work(*args)
    _refuse_options(ddp)  # The user may have added a communication hook or entered join() since the last call.
    ddp.require_forward_param_sync = False
    return _with_flag(ddp, "require_backward_grad_sync", False, lambda: work(*args))


def sync_buffers(ddp: DistributedDataParallel) -> None:
    """Broadcast the model's buffers, as DDP would in its next forward pass.

    Doing it now, before the EMA reads the buffers, also keeps the EMAs of all ranks equal.
    """

    def broadcast() -> None:
        if ddp.will_sync_module_buffers():
            torch_compat.broadcast_buffers(ddp)

    ddp.require_forward_param_sync = False
    _with_flag(ddp, "require_forward_param_sync", True, broadcast)


def _with_flag(ddp: DistributedDataParallel, flag: str, value: bool, work: Callable[[], T]) -> T:
    """Set one of DDP's flags while `work` runs. A `with` block would leave it set if its exit were interrupted."""
    before = getattr(ddp, flag)
    try:
        setattr(ddp, flag, value)
        result = work()
        setattr(ddp, flag, before)
    except BaseException:
        setattr(ddp, flag, before)
        raise
    return result
