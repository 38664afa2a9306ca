"""The parts of `torch.cuda` and of autocast that the package and its tests use. There is one device and one stream."""

import contextlib

import torch

from .tags import state


def _set_sync_debug_mode(mode: str) -> None:
    state.syncs_raise = mode == "error"


def _use_the_cpus_autocast() -> None:
    """The ops run on the CPU, so only the CPU's autocast can reach them."""
    init, is_enabled, get_dtype = torch.autocast.__init__, torch.is_autocast_enabled, torch.get_autocast_dtype
    torch.autocast.__init__ = lambda self, device_type, *args, **kwargs: init(self, "cpu", *args, **kwargs)
    torch.is_autocast_enabled = lambda device_type="cpu": is_enabled("cpu")
    torch.get_autocast_dtype = lambda device_type: get_dtype("cpu")


def install() -> None:
    _use_the_cpus_autocast()
    torch.cuda.set_sync_debug_mode = _set_sync_debug_mode
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.device_of = lambda tensor: contextlib.nullcontext()
    torch.accelerator.device_index = lambda index: contextlib.nullcontext()
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
