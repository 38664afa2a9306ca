"""Every patch of agron_kernels itself. Its C++ sees only CPU memory, so it cannot tell the two devices apart."""

import shutil

import simulated_cuda
import torch
from torch import Tensor

from agron_kernels._backends import extension
from agron_kernels._core import tensor_lists, torch_compat

from . import tags


def _scan_tables(columns, row_major, attached):
    """A table for each device. If the tensors of some entry are on both, there is none, and all entries are odd."""
    positions = {False: [], True: []}
    others = () if attached is None else (attached.counts, *attached.scales)
    for i, entry in enumerate(zip(*columns, *others, strict=True)):
        places = {tags.on_gpu(tensor) for tensor in entry if isinstance(tensor, Tensor)}
        if entry[0] is not None and len(places) > 1:
            return []
        positions[any(places)].append(i)
    return [
        extension.module.TensorTable.scan(columns, row_major, attached, only)
        for only in sorted(positions.values())
        if only
    ]


def _cuda_launcher(device: torch.device) -> tuple[int, str | None]:
    if device.type != "cuda":
        return 0, "the CUDA kernel needs an NVIDIA GPU"
    if not (shutil.which("nvcc") and extension.module):
        return 0, "simulating the CUDA kernel needs nvcc and the extension"
    return simulated_cuda.launcher(device)


def install() -> None:
    tensor_lists.scan_tables = _scan_tables
    torch_compat.current_cuda_stream = lambda device: 0
    extension.cuda_launcher = _cuda_launcher
    extension.expects_cuda_kernel = lambda device: _cuda_launcher(device)[1] is None
