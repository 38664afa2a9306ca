"""One suite for all back ends. Without a GPU, the compiled GPU kernels run on ptxsim.

The fixtures mark each variant that runs on the GPU, so that `-m gpu` selects exactly those.
"""

import importlib.util
import os
import shutil
import sys

import deselection
import devices
import pytest
import simulated_cuda
import torch
from devices import CUDA_KERNEL, HAS_GPU, TRITON

from agron_kernels._backends import extension
from agron_kernels._core import checks

HAS_TRITON = importlib.util.find_spec("triton") is not None
INSTRUCTION_SETS = extension.module.instruction_sets() if extension.module else []
VARIANTS = ["reference", *(f"native-{name}" for name in INSTRUCTION_SETS), TRITON]

os.environ.pop("AGRON_BACKEND", None)
if HAS_TRITON and not HAS_GPU and not os.environ.get("TRITON_INTERPRET"):
    import ptxsim

    ptxsim.install()
if not HAS_TRITON:
    collect_ignore = ["ptxsim", "triton_backend"]


def pytest_configure(config):
    config.pluginmanager.register(deselection)


def pytest_report_header():
    if devices.IS_PRETEND:
        gpu = "ptxsim, behind a pretend device"
    else:
        gpu = torch.cuda.get_device_name() if HAS_GPU else "ptxsim" if HAS_TRITON else "nothing (no Triton)"
    return f"GPU kernels run on {gpu}; CPU kernels: {', '.join(INSTRUCTION_SETS) or extension.problem}"


@pytest.fixture(autouse=True)
def _repeatable():
    torch.manual_seed(0)
    checks._warned.clear()
    if uploads := sys.modules.get("agron_kernels._backends.triton.uploads"):
        uploads.table_cache.clear()  # at each launch, ptxsim goes through all tensors that are alive
        uploads.settings_cache.clear()


def _use(variant):
    """Yields the back end's name, with new tensors on its device and its instruction set in force."""
    name, _, instruction_set = variant.partition("-")
    if name == "triton" and not HAS_TRITON:
        pytest.skip("Triton is not installed")
    if name == "native" and not extension.module:
        pytest.skip(extension.problem)
    if instruction_set:
        before = extension.module.instruction_set()
        extension.module.use_instruction_set(instruction_set)
        yield name
        extension.module.use_instruction_set(before)
    elif name == "triton" and HAS_GPU:
        with devices.gpu_by_default():
            yield name
    else:
        yield name


@pytest.fixture(params=VARIANTS)
def backend(request):
    """Every back end, and every instruction set of the native one."""
    yield from _use(request.param)


@pytest.fixture(params=["reference", "native", TRITON])
def any_backend(request):
    """Every back end once, for tests of what lies above the kernels."""
    yield from _use(request.param)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(params=[*VARIANTS, CUDA_KERNEL])
def buffer_backend(request, monkeypatch):
    """As `backend`, plus the accumulation buffer's CUDA kernel, which is the native back end of a GPU."""
    if request.param != "cuda":
        yield from _use(request.param)
    elif HAS_GPU:
        if problem := extension.cuda_launcher(torch.device("cuda"))[1]:
            pytest.skip(problem)
        with devices.gpu_by_default():
            yield "native"
    else:
        if not (shutil.which("nvcc") and HAS_TRITON and extension.module):
            pytest.skip("simulating the CUDA kernel needs nvcc, Triton and the extension")
        monkeypatch.setattr(extension, "cuda_launcher", simulated_cuda.launcher)
        yield "native"
