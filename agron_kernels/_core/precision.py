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
    cublas, onednn = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    sums_in_float16, rounds_factors = cublas.allow_fp16_accumulation, onednn.fp32_precision == "bf16"
    try:
        if sums_in_float16:
            cublas.allow_fp16_accumulation = False
        if rounds_factors:
            onednn.fp32_precision = "ieee"
        yield
    finally:
        if sums_in_float16:
            cublas.allow_fp16_accumulation = True
        if rounds_factors:
            onednn.fp32_precision = "none"  # A value that it has inherited must go on following its source.
            if onednn.fp32_precision != "bf16":
                onednn.fp32_precision = "bf16"
