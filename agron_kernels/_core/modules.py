"""Finds a model's tensors under the wrappers that training puts around it."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import operator
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import nn

from . import torch_compat

T = TypeVar("T")


def bare(model: Any) -> Any:
    """The model without the wrappers of DDP, DataParallel, torch.compile and checkpoint_wrapper."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return bare(model.module)
    children = torch_compat.child_table(model) if isinstance(model, nn.Module) else {}
    return next((bare(children[name]) for name in torch_compat.WRAPPED_CHILD_NAMES if name in children), model)


def forwards_of(model_class: type) -> list[Any]:
    """The `forward` of the class and those of its bases, without their decorators."""
    return [inspect.unwrap(vars(cls)["forward"]) for cls in model_class.__mro__ if "forward" in vars(cls)]


def _walk(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    module = bare(module)
    yield prefix, module
    for name, child in module.named_children():
        yield from _walk(child, f"{prefix}{name}.")


class Slot(NamedTuple):
    """Where a module keeps a tensor: `table[key]`. `.to()` and assignment may put another tensor in the same slot."""

    table: dict[str, Any]
    key: str
    is_buffer: bool

    @property
    def tensor(self) -> Any:
        return self.table[self.key]


def all_slots(model: nn.Module) -> Iterator[tuple[str, Slot]]:
    """The parameters and persistent buffers with their names in the bare model. A tied tensor comes once for each."""
    for prefix, module in _walk(model, ""):
        for table, is_buffer in (
            (torch_compat.parameter_table(module), False),
            (torch_compat.buffer_table(module), True),
        ):
            for key, tensor in table.items():
                if tensor is not None and key not in torch_compat.non_persistent_buffers(module):
                    yield prefix + key, Slot(table, key, is_buffer)


def slots(model: nn.Module) -> dict[str, Slot]:
    """As `all_slots`, but a tied tensor has only its first name."""
    found: dict[int, tuple[str, Slot]] = {}
    for name, slot in all_slots(model):
        found.setdefault(id(slot.tensor), (name, slot))
    return dict(found.values())


def tables(model: nn.Module) -> list[dict[str, Any]]:
    """The dictionaries in which all modules of a model keep their children, parameters and buffers."""
    getters = torch_compat.child_table, torch_compat.parameter_table, torch_compat.buffer_table
    return [get(module) for module in model.modules() for get in getters]


def look_up(wanted: Sequence[Any], keys: Collection[Any], values: Iterable[T], missing: T) -> list[T]:
    """The value of each wanted key, or `missing`. Keys are compared by identity, as hashing a tensor is slow."""
    if len(wanted) == len(keys) and all(map(operator.is_, wanted, keys)):
        return list(values)
    return list(map(dict(zip(map(id, keys), values, strict=True)).get, map(id, wanted), itertools.repeat(missing)))


def names(model: nn.Module) -> dict[int, str]:
    """Maps the id of each tensor in `slots` to its name. Under FSDP2 these are the sharded tensors."""
    reshard(model)
    return {id(table[key]): name for name, (table, key, _) in slots(model).items()}


def fully_sharded(model: nn.Module) -> list[Any]:
    """The model's FSDP2 modules. After a forward pass without a backward pass, they may hold gathered weights."""
    api = sys.modules.get("torch.distributed.fsdp")
    return [] if api is None else [module for module in model.modules() if isinstance(module, api.FSDPModule)]


def reshard(model: nn.Module) -> None:
    """Make the model's FSDP2 modules hold their shards, also after a forward pass that raised."""
    sharded = fully_sharded(model)
    torch_compat.end_failed_fsdp_forward(sharded)
    for module in sharded:
        module.reshard()


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Switches dropout off for a while. A reference or a teacher may share modules with the model that trains."""
    training = [module for module in model.modules() if module.training] if isinstance(model, nn.Module) else []
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
