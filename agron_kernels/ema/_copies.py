"""Copies between two sets of named tensors, which either all happen or are refused before the first one."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._core import checks, distributed, memory


class Copies:
    """The constructor does all that can fail, and writes nothing. `run` only copies, and is safe to repeat."""

    def __init__(self, what: str, targets: Mapping[str, Tensor], values: Mapping[str, Any]) -> None:
        """`what` names the values in error messages, as in "the saved shadow"."""
        for name, value in values.items():
            checks.instance(f"{name} in {what}", value, Tensor)
        checks.same_shapes(what, shapes(targets), shapes(values))
        for name, target in targets.items():
            _check_writable(name, target)
            _check_value(f"{name} in {what}", values[name], target)
        written = {_storage(target) for target in targets.values()} - {None}
        self._pairs = [(target, _source(values[name], target, written)) for name, target in targets.items()]

    def run(self) -> None:
        for target, source in self._pairs:
            # An interrupt could leave torch.no_grad() switched on for good, so the target is detached instead.
            target.detach().copy_(source)
        torch.clear_autocast_cache()  # an open autocast block would otherwise keep using its casts of the old weights


def shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _check_storage(name: str, tensor: Tensor) -> None:
    if tensor.layout is torch.strided:
        memory.check_storage(name, distributed.local(tensor))


def _check_writable(name: str, target: Tensor) -> None:
    _check_storage(name, target)
    if target.layout is torch.strided and memory.surely_overlaps_itself(target):
        raise ValueError(f"{name} is an expanded view whose elements share memory, so it cannot be overwritten")
    if target.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{name} was made under inference_mode, and cannot be overwritten outside it")


def _kind(tensor: Tensor) -> str:
    """A copy between two tensors of one kind may round, but does not drop a fraction or an imaginary part."""
    if tensor.is_quantized:
        return "quantized"
    return "complex" if tensor.is_complex() else "floating-point" if tensor.is_floating_point() else "integer"


def _check_value(name: str, value: Tensor, target: Tensor) -> None:
    if value.layout is not target.layout:
        raise TypeError(f"{name} must have the layout {target.layout}, got {value.layout}")
    if _kind(value) != _kind(target):
        raise TypeError(f"{name} must be {_kind(target)}, got {value.dtype}")
    if value.is_meta != target.is_meta:
        raise ValueError(f"{name} cannot be copied from {value.device} to {target.device}: a meta tensor has no values")
    _check_storage(name, value)


def _storage(tensor: Tensor) -> Hashable:
    """Equal for tensors that share a storage, and None where that cannot be told."""
    tensor = distributed.local(tensor)
    if tensor.layout is torch.strided and memory.is_addressable(tensor):
        return tensor.device, tensor.untyped_storage().data_ptr()
    return None


def _source(value: Tensor, target: Tensor, written: set[Hashable]) -> Tensor:
    """`value` in a form that `copy_` reads without allocating, and that no other copy will overwrite."""
    source = distributed.distributed_like(target, value).detach()  # Detaching first would hide whose shard it is.
    if _storage(source) in written:
        in_place = memory.identity(distributed.local(source)) == memory.identity(distributed.local(target))
        source = source if in_place else source.clone()
    crosses_devices = source.device != target.device and source.layout is torch.strided
    if crosses_devices and (source.dtype, source.stride()) != (target.dtype, target.stride()):
        # Between devices, copy_ converts through a temporary tensor, for which there may be no memory later.
        source = torch.empty_like(target, device=source.device).copy_(source)
    return source
