"""Makes torch's factory functions accept `device="cuda"` and follow the default device."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import tags
from .tags import state

_FILLED = ("empty", "zeros", "ones", "full")
_FOLLOW_THE_DEFAULT = (
    *_FILLED,
    *("tensor", "as_tensor", "scalar_tensor", "empty_strided", "arange", "linspace", "logspace", "eye"),
    *("rand", "randn", "randint", "randperm"),
)
_UPLOAD_THEIR_DATA = ("tensor", "as_tensor", "new_tensor")
_torchs_set_default_device = torch.set_default_device


def gpu_by_default() -> contextlib.AbstractContextManager[None]:
    """Stands for `with torch.device("cuda")`, which torch handles in C++."""
    return tags.changed(gpu_by_default=True)


def _set_default_device(device: torch.device | str | None) -> None:
    state.gpu_by_default = tags.names_gpu(device)
    _torchs_set_default_device(None if state.gpu_by_default else device)


def _patched(factory: Callable[..., Tensor], follows_default: bool) -> Callable[..., Tensor]:
    name = factory.__name__

    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> Tensor:
        if state.suspended:
            return factory(*args, **kwargs)
        device = kwargs.get("device")
        if device is None and follows_default and state.gpu_by_default:
            device = tags.CUDA
        source = args[0] if args and isinstance(args[0], Tensor) else None
        if name == "as_tensor" and source is not None:
            return source.to(device=device or source.device, dtype=kwargs.get("dtype") or source.dtype)
        if device is None and name.startswith("new_"):
            device = source.device
        if device is None:
            return factory(*args, **kwargs)
        to_gpu = tags.names_gpu(device)
        if to_gpu and name in _UPLOAD_THEIR_DATA:
            tags.host_sync(f"the upload in {name}")
        with tags.changed(to_gpu=to_gpu):
            made = factory(*args, **kwargs | {"device": "cpu" if to_gpu else device})
        return tags.put_on_gpu(made) if to_gpu else made

    return make


def install() -> None:
    torch.set_default_device = _set_default_device
    for name in _FOLLOW_THE_DEFAULT:
        setattr(torch, name, _patched(getattr(torch, name), follows_default=True))
    for name in (*(f"{stem}_like" for stem in (*_FILLED, "rand", "randn")), "_efficientzerotensor"):
        setattr(torch, name, _patched(getattr(torch, name), follows_default=False))
    for name in (f"new_{stem}" for stem in (*_FILLED, "tensor")):
        setattr(Tensor, name, _patched(getattr(tags.Base, name), follows_default=False))
