"""Copies between the host and the pretend device: `to`, `cpu`, `cuda`, `numpy`, `tolist` and `deepcopy`."""

from typing import Any

import torch
from torch import Tensor

from . import tags
from .tags import Base, on_gpu, state

_deepcopy, _repr = Tensor.__deepcopy__, Tensor.__repr__


class _Transfer(torch.autograd.Function):
    """A copy to the other device, whose gradient travels back."""

    @staticmethod
    def forward(ctx, tensor, to_gpu):
        ctx.to_gpu = to_gpu
        with tags.changed(to_gpu=to_gpu):
            return Base.clone(tensor)

    @staticmethod
    def backward(ctx, grad):
        with tags.changed(to_gpu=not ctx.to_gpu):
            return Base.clone(grad), None


def _to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if state.suspended:
        return Base.to(tensor, *args, **kwargs)
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    is_positional = bool(args) and isinstance(args[0], str | torch.device)
    device = args[0] if is_positional else kwargs.get("device")
    to_gpu = tags.names_gpu(device)
    if to_gpu and is_positional:
        args = ("cpu", *args[1:])
    elif to_gpu:
        kwargs["device"] = "cpu"
    if device is not None and str(device) != "meta" and to_gpu != on_gpu(tensor):
        if not (kwargs.get("non_blocking") or any(arg is True for arg in args)):
            tags.host_sync("a blocking copy")
        tensor = _Transfer.apply(tensor, to_gpu)
    return Base.to(tensor, *args, **kwargs)


def _numpy(tensor: Tensor, **options: Any) -> Any:
    if tensor.is_cuda:
        raise TypeError("can't convert cuda:0 device type tensor to numpy (pretend_cuda)")
    with tags.plain_torch():
        return Base.numpy(tensor, **options)


def _tolist(tensor: Tensor) -> Any:
    if tensor.is_cuda:
        tags.host_sync("tolist")
    with tags.plain_torch():
        return Base.tolist(tensor)


def _copy_on_same_device(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    with tags.changed(suspended=True):
        copy = _deepcopy(tensor, memo)
    return tags.put_on_gpu(copy) if on_gpu(tensor) else copy


def _printed(tensor: Tensor, **options: Any) -> str:
    with tags.changed(suspended=True):
        return _repr(tensor, **options)


def install() -> None:
    Tensor.to = _to
    Tensor.cpu = lambda tensor: _to(tensor, "cpu")
    Tensor.cuda = lambda tensor: _to(tensor, "cuda")
    Tensor.pin_memory = lambda tensor: tensor.clone()
    Tensor.numpy, Tensor.tolist = _numpy, _tolist
    Tensor.__deepcopy__, Tensor.__repr__ = _copy_on_same_device, _printed
