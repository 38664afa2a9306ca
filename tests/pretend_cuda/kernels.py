"""Runs the kernels on ptxsim, and refuses a CPU tensor in a Triton launch as Triton's real launcher does."""

import functools
from collections.abc import Callable
from typing import Any

import ptxsim
from ptxsim import driver
from torch import Tensor
from triton.runtime.jit import JITFunction

from . import tags


def _in_plain_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with tags.plain_torch():
            return function(*args, **kwargs)

    return call


def _checking_pointers(launch: Callable[..., None]) -> Callable[..., None]:
    def call(launcher: Any, *args: Any) -> None:
        pointers = [arg for arg in args if isinstance(arg, Tensor) and arg.data_ptr()]
        if not all(tags.on_gpu(pointer) or tags.is_unplaced(pointer) for pointer in pointers):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?) (pretend_cuda)")
        launch(launcher, *args)

    return call


def install() -> None:
    ptxsim.install()
    ptxsim.launch = _in_plain_torch(ptxsim.launch)
    driver.Driver.get_active_torch_device = lambda self: tags.CUDA
    driver._Launcher.__call__ = _checking_pointers(_in_plain_torch(driver._Launcher.__call__))
    JITFunction._do_compile = _in_plain_torch(JITFunction._do_compile)
