"""Extra calls of a model, which show how it works and leave no trace in the run."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from .._core import torch_compat
from .._core.modules import bare, evaluating
from ._protocol import Batch


@contextlib.contextmanager
def probing(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Without gradients or dropout. The random numbers, and what a module carries from call to call, are put back."""
    plain = [module for module in model.modules() if not isinstance(module, LazyModuleMixin | torch.jit.ScriptModule)]
    tables = [(table, dict(table)) for module in plain for table in (vars(module), torch_compat.buffer_table(module))]
    buffers = [t for module in plain for t in module.buffers(recurse=False) if not t.is_inference()]
    random = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    with random, torch.no_grad(), evaluating(model):
        copies = [(t, torch_compat.version_of(t), t.clone()) for t in buffers]
        try:
            yield
        finally:
            for table, contents in tables:
                table.update(contents)
                for key in table.keys() - contents.keys():
                    del table[key]
            torch.clear_autocast_cache()  # An open autocast block would otherwise reuse casts that have no graph.
            for t, version, copy in copies:
                if torch_compat.version_of(t) != version:  # A needless write would fail a pending backward pass.
                    t.copy_(copy)


def taken_by(model: Any, batch: Batch) -> dict[str, Any]:
    """The part of a batch that the model's `forward` has arguments for."""
    parameters = _signature(model).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {key: value for key, value in batch.items() if takes_all or key in parameters}


def can_call(model: Any, inputs: Batch) -> bool:
    try:
        _signature(model).bind(**inputs)
    except TypeError:
        return False
    return True


def _signature(model: Any) -> inspect.Signature:
    forward = bare(model).forward
    if not isinstance(bare(model), torch.jit.ScriptModule):
        return inspect.signature(forward)
    keyword, empty = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.empty  # Python cannot read TorchScript's.
    return inspect.Signature(
        [
            inspect.Parameter(argument.name, keyword, default=None if argument.has_default_value() else empty)
            for argument in forward.schema.arguments[1:]
        ]
    )
