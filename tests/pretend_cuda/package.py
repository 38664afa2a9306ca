"""Every patch of agron_kernels itself. Its C++ sees only CPU memory, so it cannot tell the two devices apart."""

import shutil

import simulated_cuda
import torch
from torch import Tensor

from agron_kernels import _tensor_lists
from agron_kernels._backends import extension

from . import tags

_scan = _tensor_lists.scan


def _scan_on_one_device(columns, *args, **kwargs):
    """The extension's scan, which calls a list on several devices irregular."""
    places = {tags.on_gpu(tensor) for column in columns for tensor in column if isinstance(tensor, Tensor)}
    return None if len(places) > 1 else _scan(columns, *args, **kwargs)


def _cuda_launcher(device: torch.device) -> tuple[int, str | None]:
    if device.type != "cuda":
        return 0, "the CUDA kernel needs an NVIDIA GPU"
    if not (shutil.which("nvcc") and extension.module):
        return 0, "simulating the CUDA kernel needs nvcc and the extension"
    return simulated_cuda.launcher(device)


def install() -> None:
    _tensor_lists.scan = _scan_on_one_device
    extension.cuda_launcher = _cuda_launcher
    extension.expects_cuda_kernel = lambda device: _cuda_launcher(device)[1] is None
