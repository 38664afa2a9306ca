"""Loads the compiled parts, and keeps the reason where one is missing."""

from __future__ import annotations

import ctypes
import functools
import importlib
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_PACKAGE = Path(__file__).parent.parent
_CUDA_LIBRARY = _PACKAGE / "libagron_cuda.so"
_HUGE_PAGE_THRESHOLD = 8 << 20


def _why_not_built(part: str) -> str:
    notes = _PACKAGE / "_build_notes.json"  # written by setup.py
    return (json.loads(notes.read_text()).get(part) if notes.exists() else None) or "it was not built"


def _load() -> tuple[Any, str | None]:
    try:  # after torch, so that the module binds to torch's OpenMP runtime and shares its threads
        return importlib.import_module("agron_kernels._C"), None
    except ModuleNotFoundError:
        return None, f"the C++ extension is missing: {_why_not_built('native')}"
    except ImportError as error:
        return None, f"the C++ extension does not load: {error}"


module, problem = _load()


def prefer_huge_pages(fresh: Tensor) -> Tensor:
    """Faulting in a large new CPU tensor 4 KiB at a time costs more than the kernel that fills it."""
    if module is not None and type(fresh) is Tensor and fresh.is_cpu and fresh.nbytes >= _HUGE_PAGE_THRESHOLD:
        module.prefer_huge_pages(fresh)
    return fresh


def _is_nvidia_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None and torch.cuda.is_available()


def expects_cuda_kernel(device: torch.device) -> bool:
    """Whether the CUDA kernel was built and the device is an NVIDIA GPU. If it then does not run, that is a fault."""
    return module is not None and _is_nvidia_gpu(device) and _CUDA_LIBRARY.exists()


@functools.cache
def cuda_launcher(device: torch.device) -> tuple[int, str | None]:
    """The address of the function that launches the accumulation buffer's CUDA kernel, or 0 and the reason."""
    if module is None:
        return 0, problem
    if not _CUDA_LIBRARY.exists():
        return 0, f"the CUDA kernel is missing: {_why_not_built('cuda')}"
    if not _is_nvidia_gpu(device):
        return 0, "the CUDA kernel needs an NVIDIA GPU"
    try:
        library = ctypes.CDLL(str(_CUDA_LIBRARY))
    except OSError as error:
        return 0, f"the CUDA kernel does not load: {error}"
    library.agron_probe.restype = ctypes.c_char_p
    with torch.cuda.device(device):
        failure = library.agron_probe(torch.cuda.current_device())
    if failure and b"out of memory" in failure:  # That passes, so it is raised and not remembered.
        raise torch.OutOfMemoryError(f"the CUDA kernel cannot be loaded on {device}: {failure.decode()}")
    if failure:
        return 0, f"the CUDA kernel does not run on {device}: {failure.decode()}"
    return ctypes.cast(library.agron_launch, ctypes.c_void_p).value or 0, None
