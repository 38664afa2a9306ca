"""How kernels are declared and launched, and on which devices."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import operator
import warnings
from collections.abc import Callable, Hashable, Iterator
from itertools import repeat
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..protocol import Scalar
from .direct import DirectCall, direct_call, has_launch_hooks

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))  # `triton.jit` also reads this only on import

Own = tl.tensor
"""Annotates a kernel's pointer whose dtype never varies, such as that of a table. A launch need not look at it."""

_DTYPE = repeat("dtype")
_driver = triton.runtime.driver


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
    dtype, and `Own` or a type such as `tl.int32` not at all. The last parameter must be `THREADS: tl.constexpr`.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = list(inspect.signature(function).parameters.values())
        self.jit = triton.jit(
            function, do_not_specialize=[p.name for p in parameters if p.annotation != "tl.constexpr"]
        )
        self._constants, self._typed = (_picker(parameters, kind) for kind in ("tl.constexpr", "tl.tensor"))
        self._variants: dict[Hashable, DirectCall | None] = {}
        self._last: tuple[Hashable, DirectCall | None] = None, None
        self._kept: set[Any] = set()  # the compiled kernels that the direct calls point into

    def launch(self, device: torch.device, grid: tuple[int, int], warps: int, *args: Any) -> None:
        """Run `grid[0] * grid[1]` programs of `warps` warps on the current stream of `device`. THREADS is appended.

        A program's shape affects only its speed, so AMD's wider warps give right results too.
        """
        args += (32 * warps,)
        if INTERPRETED.value:
            with _without_warnings():
                self.jit[grid](*args)
            return
        driver = _driver.active
        current = driver.get_current_device()
        if device.index not in (None, current):  # Triton launches on the current device
            with on_device(device):
                return self.launch(device, grid, warps, *args[:-1])
        typed = self._typed(args)
        key = current, self._constants(args), typed and tuple(map(getattr, typed, _DTYPE, map(type, typed)))
        last_key, call = self._last
        if key != last_key:  # comparing is quicker than hashing, which Triton's objects do in Python
            call = self._variants.get(key)
            self._last = (None, None) if call is None else (key, call)
        if call is not None and not has_launch_hooks():
            call(grid[0], grid[1], driver.get_current_stream(current), args)
            return
        # Only an explicit `tl.fma` may be fused. Otherwise the compiler could round the 16-byte path of a kernel
        # differently from its element-wise path, and a value would depend on its address.
        # The hashes wrap around on purpose, which TRITON_DEBUG=1 would otherwise turn into a failed assertion.
        compiled = self.jit[grid](*args, num_warps=warps, enable_fp_fusion=False, sanitize_overflow=False)
        if int not in map(type, typed):  # Triton's type for an int depends on its value
            self._kept.add(compiled)
            self._variants[key] = direct_call(compiled)


def _picker(parameters: list[inspect.Parameter], annotation: str) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """A function that picks the arguments with this annotation, always as a tuple."""
    at = [i for i, p in enumerate(parameters) if p.annotation == annotation]
    return operator.itemgetter(*at) if len(at) > 1 else operator.itemgetter(slice(at[0], at[0] + 1) if at else slice(0))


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
    return _drives(driver, device)


@functools.cache
def _drives(driver: Any, device: torch.device) -> bool:
    return device.type == driver.get_active_torch_device().type


@Kernel
def probe_kernel(out: tl.tensor, THREADS: tl.constexpr) -> None:
    tl.store(out, 1)


def probe(device: torch.device) -> None:
    """Compile and launch a trivial kernel, raising whatever stands in the way, such as a missing C compiler."""
    probe_kernel.launch(device, (1, 1), 1, torch.empty(1, dtype=torch.int32, device=device))
