"""Tools for proving that a call either completes or changes nothing: interrupts at every line, and corrupted states."""

import copy
import itertools
import math
import os
import sys

import torch

import agron_kernels as ak

PACKAGE = os.path.dirname(ak.__file__) + os.sep


class Interrupt(KeyboardInterrupt):
    """Stands for Ctrl-C. One that escapes from a test can be told from a real one."""


def interrupted_at(line, function, folders=(PACKAGE,)):
    """Call `function`, raising Interrupt just before the line-th line that it runs in these folders, counted from 0.

    Returns whether it got that far. An interrupt that the function swallows is an error.
    """
    lines, raised = itertools.count(), []

    def on_line(frame, event, _):
        if event == "line" and next(lines) == line:
            raised.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            raise Interrupt(raised[0])
        return on_line

    previous, grad_mode = sys.gettrace(), torch.is_grad_enabled()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(folders) else None)
    try:
        function()
    except Interrupt:
        return True
    finally:
        sys.settrace(previous)
        left_behind = torch.is_grad_enabled()
        torch.set_grad_enabled(grad_mode)
        assert left_behind == grad_mode, f"the interrupt at {raised} has changed the grad mode"
    assert not raised, f"the interrupt at {raised[0]} was swallowed"
    return False


def count_lines(function):
    """How many lines of the package a call runs."""
    lines = itertools.count()

    def on_line(frame, event, _):
        if event == "line":
            next(lines)
        return on_line

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(PACKAGE) else None)
    try:
        function()
    finally:
        sys.settrace(previous)
    return next(lines)


def each_interrupt(prepare, act, folders=(PACKAGE,)):
    """For every line of `act(subject)` in turn, yields a fresh `subject = prepare()` that was interrupted there."""
    for line in itertools.count():
        subject = prepare()
        if not interrupted_at(line, lambda subject=subject: act(subject), folders):
            assert line > 0, "no line of the package ran"
            return
        yield subject


def frozen(state):
    """A deep copy of nested states that can be compared with `==`, bit for bit."""
    if isinstance(state, torch.Tensor):
        values = state.detach().cpu()
        values = (values.to_dense() if values.is_sparse else values).flatten().clone().view(torch.uint8)
        return state.dtype, tuple(state.shape), values.numpy().tobytes()
    if isinstance(state, dict):
        return {key: frozen(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return [frozen(value) for value in state]
    return repr(state)


_MISSING = object()


def _bad_values(value):
    yield from (_MISSING, None, "text", [1.0, 2.0, 3.0], -1, math.nan)
    if isinstance(value, torch.Tensor):
        value = value.cpu()
        yield value.double().numpy()
        yield value.to("meta")
        yield value.to_sparse()
        yield value.to(torch.complex64)
        yield value.new_zeros(value.numel() + 1)
        yield torch.full_like(value, -1)
        yield torch.full_like(value, math.nan, dtype=torch.float32)


def _places(state, path=()):
    for key, value in state.items() if isinstance(state, dict) else enumerate(state):
        yield (*path, key), value
        if isinstance(value, dict | list):
            yield from _places(value, (*path, key))


def corrupted(state):
    """Yields (a description, a copy of `state` with one entry removed or replaced), for every entry at every depth.

    Some of these copies are still valid. A test asserts that each one either loads and works, or changes nothing.
    """
    for path, value in _places(state):
        for bad in _bad_values(value):
            parent = result = copy.deepcopy(state)
            for key in path[:-1]:
                parent = parent[key]
            if bad is _MISSING:
                del parent[path[-1]]
            else:
                parent[path[-1]] = bad
            yield f"{path} = {'missing' if bad is _MISSING else repr(bad)[:60]}", result
