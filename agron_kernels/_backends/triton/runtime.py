"""How kernels are declared and launched, and on which devices."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator
from itertools import compress, repeat
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..protocol import Scalar

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))  # `triton.jit` too decides once, on import

# In these releases the arguments of `CompiledKernel.run` are known. Any other takes Triton's own, slower path.
_CAN_CALL_DIRECTLY = triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))
_DTYPE = repeat("dtype")
_driver, _knobs = triton.runtime.driver, triton.knobs.runtime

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


class Kernel:
    """A Triton kernel that is cheap to launch.

    Triton's own `function[grid](...)` works out again on every call which compiled variant to run, and that takes
    several times as long as the launch. This class asks Triton once for each device, set of constants and set of
    argument types, and from then on calls the compiled kernel directly. That is safe because no variant depends on the
    value or the alignment of an argument: the kernels find out for themselves where they may use 16-byte accesses.

    An argument's annotation says how it selects a variant: `tl.constexpr` by its value, `tl.tensor` by its type or
    dtype, and a fixed type such as `tl.int32` not at all. The last parameter must be `THREADS: tl.constexpr`.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = list(inspect.signature(function).parameters.values())
        self.jit = triton.jit(
            function, do_not_specialize=[p.name for p in parameters if p.annotation != "tl.constexpr"]
        )
        self._is_constant = [p.annotation == "tl.constexpr" for p in parameters]
        self._is_typed = [p.annotation == "tl.tensor" for p in parameters]
        self._compiled: dict[Hashable, Any] = {}
        self._last: tuple[Hashable, Any] = None, None

    def launch(self, device: torch.device, grid: tuple[int, int], warps: int, *args: Any) -> Any:
        """Run `grid[0] * grid[1]` programs of `warps` warps on the current stream of `device`. THREADS is appended.

        Returns the compiled kernel if that may be called directly, and otherwise None.
        """
        if INTERPRETED.value:
            with _without_warnings():
                self.jit[grid](*args, 32 * warps)
            return None
        driver = _driver.active
        current = driver.get_current_device()
        if device.index is not None and device.index != current:  # Triton launches on the current device
            with on_device(device):
                return self.launch(device, grid, warps, *args)
        typed = tuple(compress(args, self._is_typed))
        key = (current, warps, *map(getattr, typed, _DTYPE, map(type, typed)), *compress(args, self._is_constant))
        last_key, compiled = self._last
        if key != last_key:  # comparing is quicker than hashing, which Triton's objects do in Python
            compiled = self._compiled.get(key)
            self._last = (None, None) if compiled is None else (key, compiled)
        if compiled is None or _has_launch_hooks():
            # Only an explicit `tl.fma` may be fused. Otherwise the compiler could round the 16-byte path of a kernel
            # differently from its element-wise path, and a value would depend on its address.
            compiled = self.jit[grid](*args, 32 * warps, num_warps=warps, enable_fp_fusion=False)
            if _CAN_CALL_DIRECTLY and int not in map(type, typed):  # Triton's type for an int depends on its value
                self._compiled[key] = compiled
            return self._compiled.get(key)
        stream, no_hooks = driver.get_current_stream(current), (None, None, None)
        compiled.run(*grid, 1, stream, compiled.function, compiled.packed_metadata, *no_hooks, *args, 32 * warps)
        return compiled


class Launch:
    """A launch that is repeated with other leading arguments of the same types, so its variant is looked up once."""

    def __init__(self, kernel: Kernel, device: torch.device, grid: tuple[int, int], warps: int, *rest: Any) -> None:
        self._kernel, self._device, self._grid, self._warps, self._rest = kernel, device, grid, warps, rest
        self._direct: Any = None

    def __call__(self, *args: Any) -> None:
        if self._direct and not _has_launch_hooks():
            driver, index, run, handles, rest = self._direct
            if driver is _driver.active and driver.get_current_device() == index:
                run(*self._grid, 1, driver.get_current_stream(index), *handles, *args, *rest)
                return
        compiled = self._kernel.launch(self._device, self._grid, self._warps, *args, *self._rest)
        if compiled is not None:
            handles = compiled.function, compiled.packed_metadata, None, None, None
            index = self._device.index or 0
            self._direct = _driver.active, index, compiled.run, handles, (*self._rest, 32 * self._warps)


def _has_launch_hooks() -> bool:
    """Whether a profiler wants to hear of each launch, for which it needs what Triton's own path gathers."""
    enter, leave = _knobs.launch_enter_hook, _knobs.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


kernel = Kernel


def launch(function: Any, device: torch.device, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    with _without_warnings() if INTERPRETED else on_device(device):
        function.jit[grid](*args, **constants, num_warps=WARPS, enable_fp_fusion=False)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes `device` the current one for the length of a `with` block."""
    return contextlib.nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index)


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """The interpreter computes with NumPy, which warns of the infinities and NaNs that the kernels count on."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


def scalar_argument(value: Scalar) -> Scalar:
    """A scalar as the argument that `elements.scalar` reads. An int becomes a float, or it would be a new variant."""
    return value if isinstance(value, Tensor) else float(value)


def wide_arguments(value: Scalar) -> tuple[float, Tensor | None]:
    """A scalar as two arguments, of type `tl.float64` and `tl.tensor`. Triton would round a lone float to float32."""
    return (0.0, value) if isinstance(value, Tensor) else (float(value), None)


def integer_arguments(value: int | Tensor) -> tuple[int, Tensor | None]:
    """The same for an integer, whose first argument has the type `tl.int64`."""
    return (0, value) if isinstance(value, Tensor) else (value, None)


@functools.cache
def null(dtype: torch.dtype, device: torch.device) -> Tensor:
    """A null pointer for an optional argument. None would compile another variant, but this is tested at run time."""
    return torch.empty(0, dtype=dtype, device=device)


def accepts(device: torch.device) -> bool:
    """Whether the kernels can run on tensors of this device."""
    if INTERPRETED.value:
        return device.type == "cpu"
    try:
        driver = _driver.active
    except RuntimeError:  # no GPU, or GPUs of two makes
        return False
    return device.type == _device_type(driver)


@functools.cache
def _device_type(driver: Any) -> str:
    return driver.get_active_torch_device().type


@Kernel
def probe_kernel(out: tl.tensor, THREADS: tl.constexpr) -> None:
    tl.store(out, 1)


def probe(device: torch.device) -> None:
    """Compile and launch a trivial kernel, raising whatever stands in the way, such as a missing C compiler."""
    probe_kernel.launch(device, (1, 1), 1, torch.empty(1, dtype=torch.int32, device=device))
