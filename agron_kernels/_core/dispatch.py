"""Chooses the back end for a tensor."""

from __future__ import annotations

import errno
import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backends import extension, native, reference
from .._backends.protocol import TUNED_DTYPES, Backend
from . import checks, torch_compat

NAMES = ("triton", "native", "reference")
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

checker: Callable[..., Any] | None = None
"""Set inside `ak.checked()`. `checker(backend, primitive, kernel, *arguments)` returns what `kernel()` does."""


def requested(backend: str | None) -> str | None:
    """The back end that the argument names, or else the environment. None stands for the automatic choice."""
    if backend is not None:
        return backend if type(backend) is str and backend in NAMES else checks.choice("backend", backend, NAMES)
    name = os.environ.get("AGRON_BACKEND")
    return checks.choice("AGRON_BACKEND", name, NAMES) if name else None


def _is_out_of_memory(error: Exception) -> bool:
    """Such a failure passes, as in a search for the batch size. So it is raised, and does not decide the back end."""
    is_named = isinstance(error, MemoryError | torch.OutOfMemoryError) or getattr(error, "errno", None) == errno.ENOMEM
    return is_named or "out of memory" in str(error).lower()  # as CUDA's runtime and Triton's launcher report it


@functools.cache
def _triton() -> tuple[Any, str | None]:
    try:
        return importlib.import_module("agron_kernels._backends.triton"), None
    except Exception as error:  # a Triton that does not match its torch fails in many ways
        if _is_out_of_memory(error):
            raise
        return None, f"Triton does not import ({type(error).__name__}: {error})"


def unavailable(name: str, device: torch.device) -> str | None:
    """Why a back end cannot run on a device; None if it can."""
    if name == "native":
        return extension.problem if device.type == "cpu" else "it takes CPU tensors"
    if name == "triton":
        module, problem = _triton()
        if module is not None and not module.accepts(device):
            return "it takes tensors on the GPU of Triton's active driver, or on the CPU under TRITON_INTERPRET=1"
        return problem
    return None


@functools.cache
def first_choice(device: torch.device) -> tuple[str, str | None]:
    """The automatic back end of a device. If a tuned one should run there but cannot, the reason comes second."""
    name = {"cpu": "native", "cuda": "triton", "xpu": "triton"}.get(device.type, "reference")
    problem = unavailable(name, device)
    if name == "triton" and problem is None:
        try:  # This finds a missing compiler or driver library before any op has written anything.
            _triton()[0].probe(device)
        except Exception as error:
            if _is_out_of_memory(error):
                raise
            problem = f"Triton fails to compile or launch ({type(error).__name__}: {error})"
    return ("reference", problem) if problem else (name, None)


def _untuned(tensor: Tensor) -> str | None:
    """Why the tuned kernels, which work on raw pointers, cannot take this tensor. None if they can."""
    if type(tensor) not in PLAIN_TYPES:
        return f"a {type(tensor).__name__}"
    if tensor.layout is not torch.strided:
        return f"a {tensor.layout} tensor"
    if tensor.dtype not in TUNED_DTYPES:
        return f"a {tensor.dtype} tensor"
    if not torch.compiler.is_compiling() and torch_compat.is_make_fx_tracing():
        return "being traced by make_fx"
    return None


def choose(name: str | None, tensor: Tensor, argument: str) -> str:
    """The back end for a tensor, given what `requested` returned. If a named one cannot run, this raises."""
    if name == "reference":
        return name
    untuned = _untuned(tensor)
    if name is None:
        name, problem = ("reference", None) if untuned else first_choice(tensor.device)
        if problem:
            checks.warn_once(f"agron_kernels uses plain PyTorch on {tensor.device}, which is slower: {problem}")
    elif untuned:
        raise TypeError(f"backend {name!r} takes dense float32, bfloat16 and float16, but {argument} is {untuned}")
    elif problem := unavailable(name, tensor.device):
        raise ValueError(f"backend {name!r} cannot run {argument} on {tensor.device}: {problem}")
    return name


def usual_choice(name: str | None, device: torch.device) -> str | None:
    """`choose` for a tensor that the extension has found regular. None if that has to look closer, or to complain."""
    if torch_compat.is_make_fx_tracing():
        return None
    if name is None:
        name, problem = first_choice(device)
        return None if problem else name
    return None if unavailable(name, device) else name


class _Checked:
    """A tuned back end whose every primitive runs through a checker."""

    def __init__(self, name: str, backend: Backend, check: Callable[..., Any]) -> None:
        self._name, self._backend, self._check = name, backend, check

    def __getattr__(self, primitive: str) -> Any:
        def run(*arguments: Any, **keywords: Any) -> Any:
            kernel = functools.partial(getattr(self._backend, primitive), *arguments, **keywords)
            return self._check(self._name, primitive, kernel, *arguments, **keywords)

        return run


def implementation(name: str) -> Backend:
    """Ask for it on each call and keep only the name, so that `ak.checked()` sees every kernel."""
    backend = _triton()[0] if name == "triton" else native if name == "native" else reference
    return backend if checker is None or backend is reference else _Checked(name, backend, checker)


def backend_for(tensor: Tensor) -> str:
    """The back end that `backend=None` gives this tensor: "triton", "native" or "reference".

    Args:
        tensor: any tensor. Its device, dtype and type decide, unless the variable AGRON_BACKEND names a back end.

    Example:
        >>> ak.backend_for(torch.ones(3, dtype=torch.float64))
        'reference'
    """
    checks.instance("tensor", tensor, Tensor)
    if hasattr(tensor, "to_local"):  # a DTensor's kernels run on its shard
        tensor = tensor.to_local()
    return choose(requested(None), tensor, "tensor")
