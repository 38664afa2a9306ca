"""Describes the hardware and the installed versions, which every saved result records."""

from __future__ import annotations

import datetime
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

from .._backends import extension
from .._version import __version__

CPU = torch.device("cpu")
_SETTINGS = ("AGRON_BACKEND", "AGRON_ISA", "TRITON_INTERPRET", "OMP_NUM_THREADS", "THP_MEM_ALLOC_ENABLE")


def gpu() -> torch.device | None:
    for kind in ("cuda", "xpu"):
        if (module := torch.get_device_module(kind)).is_available():
            return torch.device(kind, module.current_device())
    return None


def memory(card: torch.device) -> int:
    """Return the size of a GPU's memory in bytes."""
    return torch.get_device_module(card).get_device_properties(card).total_memory


def device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_name(device)
    return _found("/proc/cpuinfo", r"model name\s*: (.+)") or platform.processor() or platform.machine()


def describe() -> dict[str, Any]:
    card, native = gpu(), extension.module
    return {
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "machine": {
            "system": f"{platform.system()} {platform.machine()}",
            "cpu": device_name(CPU),
            "gpu": card and device_name(card),
            "threads": torch.get_num_threads(),
            "instruction_set": native and native.instruction_set(),
            "huge_pages": _found("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]"),
            "environment": {name: os.environ[name] for name in _SETTINGS if name in os.environ},
        },
        "versions": {
            "agron_kernels": __version__,
            "python": platform.python_version(),
            "torch": torch.__version__,
            "triton": _installed("triton"),
            "cuda": torch.version.cuda,
            "hip": torch.version.hip,
            "liger_kernel": _installed("liger_kernel"),
        },
    }


def summary(described: dict[str, Any]) -> str:
    """Format the result of `describe` as one line."""
    machine = described["machine"]
    hardware = [machine["gpu"], machine["cpu"], machine["instruction_set"], f"threads: {machine['threads']}"]
    return f"{', '.join(filter(None, hardware))}; {versions(described)}"


def versions(described: dict[str, Any]) -> str:
    return ", ".join(f"{name} {version}" for name, version in described["versions"].items() if version)


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _found(path: str, pattern: str) -> str | None:
    try:
        match = re.search(pattern, Path(path).read_text())
    except OSError:
        return None
    return match and match[1]
