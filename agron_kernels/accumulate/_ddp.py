"""Takes the reduction over from DistributedDataParallel, which reduces only what is in `.grad`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._core import torch_compat


def find(model: nn.Module) -> DistributedDataParallel | None:
    """The DDP that holds all of the model, if any. Raises for replicas that a window cannot reduce as DDP would."""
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


@contextlib.contextmanager
def unsynced(ddp: DistributedDataParallel | None) -> Iterator[None]:
    """A forward and a backward without a collective, so that ranks may run different numbers of them."""
    if ddp is None:
        yield
        return
    _refuse_options(ddp)  # a hook or join() may have come since
    ddp.require_forward_param_sync = False
    with ddp.no_sync():
        yield


def sync_buffers(ddp: DistributedDataParallel) -> None:
    """The broadcast that DDP would make in its next forward. Made now, it also keeps the ranks' EMAs equal."""
    ddp.require_forward_param_sync = True
    if ddp.will_sync_module_buffers():
        torch_compat.broadcast_buffers(ddp)
    ddp.require_forward_param_sync = False
