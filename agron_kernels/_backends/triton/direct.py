"""Calls a kernel that Triton has compiled, without the Python that Triton puts in front of it.

Only this file knows the insides of Triton's launchers. benchmarks/host_cost.py runs it against the real ones.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import triton

DirectCall = Callable[[int, int, int, tuple[Any, ...]], None]
"""Takes the two sizes of the grid, the stream, and all of the kernel's arguments, constants included."""

IS_KNOWN_RELEASE = triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))

_knobs = triton.knobs.runtime


def direct_call(compiled: Any) -> DirectCall | None:
    """The quickest way to launch this `CompiledKernel` on the current device. None if this Triton is not known.

    The caller must keep `compiled` alive, because newer releases unload its code when it is freed.
    """
    if compiled is None or not IS_KNOWN_RELEASE:
        return None
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    is_nvidia = type(run).__module__ == "triton.backends.nvidia.driver"
    if not is_nvidia or run.global_scratch_size or run.profile_scratch_size or getattr(run, "gsan_enabled", False):
        return lambda x, y, stream, args: run(x, y, 1, stream, function, metadata, None, None, None, *args)

    # NVIDIA's launcher adds only scratch memory to its C function. The Nones stand for that, and for the launch hooks.
    launch, options = run.launch, (function, run.launch_cooperative_grid, run.launch_pdl)
    if triton.__version__.startswith("3.6."):
        fixed: tuple[Any, ...] = (*options, None, None, metadata, None, None, None)
        return lambda x, y, stream, args: launch(x, y, 1, stream, *fixed, *args)
    fixed = (*options, metadata, None, None, None, None, None, run.arg_annotations, run.kernel_signature)
    return lambda x, y, stream, args: launch(x, y, 1, stream, *fixed, args)


def has_launch_hooks() -> bool:
    """Whether a profiler wants to hear of each launch, for which it needs what Triton's own path gathers."""
    enter, leave = _knobs.launch_enter_hook, _knobs.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))
