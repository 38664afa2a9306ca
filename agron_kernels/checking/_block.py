"""Turns the checks on and off, and puts the right one around each kernel call."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._core import atomic, checks, dispatch
from . import _lists, _losses, _step
from ._call import Call, MismatchError
from ._report import Report

CHECKS: dict[str, tuple[Callable[..., None], str]] = {
    "loss_stats": (_losses.loss_stats, "the forward pass of any loss over its logits"),
    "mixture_sums": (_losses.mixture_sums, "forward of distillation_loss"),
    "loss_finish": (_losses.loss_finish, "the end of any loss's forward pass"),
    "loss_grad": (_losses.loss_grad, "the gradient of any loss"),
    "norm": (_lists.norm, "grad_norm, also in clip_grad_norm_ and an optimizer's step"),
    "scale_noise_": (_lists.scale_noise_, "clip_grad_norm_ or add_grad_noise_"),
    "blend_": (_lists.blend_, "an EMA's update, or accumulation"),
    "accumulate": (_lists.accumulate, "the buffer of GradAccumulator or TrainStep"),
    "step_": (_step.step_, "an optimizer's step"),
    "directions_": (_step.directions_, "Muon's step"),
    "direction_norms": (_step.direction_norms, "LAMB's step"),
}
"""For each kernel: its check, which takes a `Call` and the kernel's arguments, and the ops that it serves."""

# The blocks belong to the process and not to a thread, because autograd runs a GPU's backward pass on its own threads.
_reports: list[Report] = []
_lock = threading.RLock()


def _check(backend: str, name: str, kernel: Callable[[], Any], *arguments: Any, **keywords: Any) -> Any:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("ak.checked() and AGRON_CHECK read each result back, which CUDA graph capture forbids")
    check, serves = CHECKS[name]
    call = Call(f"{name} ({serves}) is wrong on back end {backend!r}", kernel)
    try:
        atomic.without_grad(functools.partial(check, call, *arguments, **keywords))
    except MismatchError:
        _record(name, backend, call)
        raise
    if call.result is not False:  # The accumulation buffer's kernel has declined, and `blend_` follows.
        _record(name, backend, call)
    return call.result


def _record(name: str, backend: str, call: Call) -> None:
    with _lock:
        for report in _reports:
            report.add(name, backend, call.worst)


def _switch(report: Report, on: bool) -> None:
    with _lock:
        _reports[:] = [other for other in _reports if other is not report] + [report] * on
        dispatch.checker = _check if _reports else None


@contextlib.contextmanager
def checked() -> Iterator[Report]:
    """Repeat every kernel call of the block in float64, on copies of its inputs, and raise if the two differ.

    The results stay those of the kernels, bit for bit. A difference raises `MismatchError` from the op that made it.
    The block covers all threads. It gives a report, whose `calls` counts the calls that were compared, and which prints
    as a table of each kernel's worst error. `AGRON_CHECK=1` does the same for a whole program.

    An element's error is its distance from float64, less the rounding of its dtype, divided by its size. That size is:

        a loss, statistic, norm or clipped gradient    its own value, or that of its terms where they can cancel
        a gradient of logits                           the terms of that one class, so unlikely classes count too
        a weight, an average, a sum of gradients       its update, so a step that is slightly too long is found
        optimizer state                                its value and its update

    NaN, inf and step counts must match exactly. Inputs, and all that a skipped step could touch, must keep their bits.
    Noise may differ by 1e-3 of its standard deviation. Compact state may be either neighbour of the exact value, so a
    bias in its rounding is not found. Nor are differences below 1e-30, or in elements whose arithmetic leaves float32's
    range. When the error is raised, the kernel has already written its outputs.

    Example:
        >>> logits = torch.randn(4, 10, requires_grad=True)
        >>> with ak.checked() as report:
        ...     ak.cross_entropy(logits, torch.tensor([1, 2, 3, 4])).backward()
        >>> report.calls
        3
    """
    report = Report()
    try:
        _switch(report, on=True)
        yield report
    finally:
        atomic.commit(functools.partial(_switch, report, on=False))


def check_program_if_asked() -> None:
    """Under AGRON_CHECK=1, check from now on and print the report when the program ends."""
    if checks.choice("AGRON_CHECK", os.environ.get("AGRON_CHECK") or "0", ("0", "1")) == "1":
        _switch(report := Report(), on=True)
        atexit.register(lambda: print(f"AGRON_CHECK=1\n{report}", file=sys.stderr))
