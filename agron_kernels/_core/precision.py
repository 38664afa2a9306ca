"""What PyTorch's matrix products can do in 16 bits, and the global settings that would make them coarser."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch


@functools.cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether the CPU has instructions for this 16-bit dtype. Without them it is many times slower than float32."""
    name = "bf16" if dtype is torch.bfloat16 else "fp16"
    return any(torch.cpu.get_capabilities().get(feature) for feature in (f"avx512_{name}", f"amx_{name}", name))


@contextlib.contextmanager
def as_stated() -> Iterator[None]:
    """Suspend the settings under which cuBLAS sums in float16, and oneDNN rounds float32 factors to bfloat16."""
    with contextlib.ExitStack() as undo:
        for owner, name, coarse, fine in (
            (torch.backends.cuda.matmul, "allow_fp16_accumulation", True, False),
            (torch.backends.mkldnn.matmul, "fp32_precision", "bf16", "ieee"),  # type: ignore[attr-defined]
        ):
            if getattr(owner, name) == coarse:
                undo.callback(setattr, owner, name, coarse)
                setattr(owner, name, fine)
        yield
