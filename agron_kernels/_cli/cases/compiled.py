"""The torch.compile baselines.

A graph over hundreds of tensors takes minutes to compile, for every op and list. So the usual baseline compiles the op
for one tensor or a small group, and calls that repeatedly. It fuses as much as a whole-list graph would, but the extra
calls take a quarter of its time on GPT-2.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import torch_compat
from .work import Peers, Run, Shape, Work

COMPILED = "compile"  # the name of every compiled baseline starts with this
COMPILED_LIST = f"{COMPILED}, whole list"
_GROUP = 32
# The limit for one graph. On two cores, 740 tensors compile in two minutes, and 2,240 take more than ten.
_MOST_TENSORS = 900

# `sweep(kernel, *columns)` returns a function `f`. For each index `i`, `f(*arguments)` calls `kernel` with the
# `i`-th tensor of every column, followed by `arguments`.
Sweep = Callable[..., Callable[..., list[Any]]]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False)


def list_peers(work: Work, shapes: Sequence[Shape], make: Callable[[Sweep], Run]) -> Peers:
    """Return the compiled baselines of a list op. `make` builds the op from the sweep that it is given."""
    sweeps: dict[str, Sweep] = {}
    # With noise on a CPU, Inductor's random numbers take all the time, so fewer calls would gain nothing.
    calls_matter = not (work.noisy and work.device.type == "cpu")
    if calls_matter and len(set(shapes)) == 1 and len(shapes) % _GROUP == 0:
        sweeps[f"{COMPILED}, by {_GROUP}"] = functools.partial(_in_groups, _GROUP)
    else:
        sweeps[f"{COMPILED}, per tensor"] = functools.partial(_one_by_one, work)
    if calls_matter:
        sweeps[COMPILED_LIST] = functools.partial(_in_groups, len(shapes))
    return {name: functools.partial(make, sweep) for name, sweep in sweeps.items()}


def _in_groups(size: int, kernel: Callable[..., Any], *columns: Sequence[Tensor]) -> Callable[..., list[Any]]:
    if size * len(columns) > _MOST_TENSORS:
        raise NotImplementedError(f"a graph of over {_MOST_TENSORS} tensors takes too long to compile")
    rows = list(zip(*columns, strict=True))
    groups = [rows[first : first + size] for first in range(0, len(rows), size)]
    on_group = compiled(lambda group, *arguments: [kernel(*row, *arguments) for row in group])
    return lambda *arguments: [result for group in groups for result in on_group(group, *arguments)]


def _one_by_one(work: Work, kernel: Callable[..., Any], *columns: Sequence[Tensor]) -> Callable[..., list[Any]]:
    on_row = compiled(kernel)
    rows = [[_of_any_length(work.flat_alias(tensor)) for tensor in row] for row in zip(*columns, strict=True)]
    return lambda *arguments: [on_row(*row, *arguments) for row in rows]


def _of_any_length(flat: Tensor) -> Tensor:
    """Let one compiled kernel serve every length. `dynamic=True` would also turn its constants into variables."""
    torch_compat.mark_size_dynamic(flat, 0)
    return flat
