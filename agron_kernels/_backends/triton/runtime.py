"""How kernels are declared and launched, and on which devices."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..protocol import Scalar

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))  # `triton.jit` too decides once, on import

WARPS = 4
THREADS = tl.constexpr(32 * WARPS)  # shapes tiles for speed only, so AMD's wider warps are just as right


def _mend_interpreter() -> None:
    """Triton 3.6 takes `int()` of a one-element array for a loop bound, which NumPy 2.4 refuses."""
    interpreter: Any = importlib.import_module("triton.runtime.interpreter")
    patch = interpreter._patch_lang_tensor

    def mended(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = mended


if INTERPRETED and triton.__version__.startswith("3.6."):
    _mend_interpreter()


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, compiling once for all values and alignments of the run-time arguments.

    The kernels find out for themselves where they may use 16-byte accesses.
    """
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[p.name for p in parameters if p.annotation != "tl.constexpr"])


def launch(function: Any, device: torch.device, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run a kernel on the current stream of `device`.

    Only an explicit `tl.fma` is fused. Otherwise the compiler could round the 16-byte path of a kernel differently
    from its element-wise path, and a value would depend on its address.
    """
    with _without_warnings() if INTERPRETED else on_device(device):
        function[grid](*args, **constants, num_warps=WARPS, enable_fp_fusion=False)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the arguments are."""
    return contextlib.nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index)


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """The interpreter computes with NumPy, which warns of the infinities and NaNs that the kernels count on."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


def scalar_argument(value: Scalar) -> Scalar:
    """What `elements.scalar` takes. An int would have the kernel compiled again."""
    return value if isinstance(value, Tensor) else float(value)


@functools.cache
def null(dtype: torch.dtype, device: torch.device) -> Tensor:
    """A null pointer. Unlike None it is tested at run time, so the kernel is the same with and without the operand."""
    return torch.empty(0, dtype=dtype, device=device)


def accepts(device: torch.device) -> bool:
    """Whether the kernels can run on tensors of this device."""
    if INTERPRETED:
        return device.type == "cpu"
    try:
        driver = triton.runtime.driver.active
    except RuntimeError:  # no GPU, or GPUs of two makes
        return False
    return device.type == _device_type(driver)


@functools.cache
def _device_type(driver: Any) -> str:
    return driver.get_active_torch_device().type


@kernel
def probe_kernel(out: tl.tensor) -> None:
    tl.store(out, 1)


def probe(device: torch.device) -> None:
    """Compile and launch a trivial kernel, raising whatever stands in the way, such as a missing C compiler."""
    launch(probe_kernel, device, (1,), torch.empty(1, dtype=torch.int32, device=device))
