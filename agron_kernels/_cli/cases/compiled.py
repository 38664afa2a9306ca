"""torch.compile as a peer.

A graph over hundreds of tensors takes minutes to compile, for every op and list. So the usual peer compiles a piece
that repeats. It fuses as much as the whole would, but pays for more calls, which on GPT-2 is a quarter of its time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import torch_compat
from .work import Peers, Run, Shape, Work

COMPILED = "compile"  # starts the name of every such peer
COMPILED_LIST = f"{COMPILED}, whole list"
_GROUP = 32
_MOST_TENSORS = 900  # in one graph. 740 compile in two minutes on two cores, and 2,240 had not after ten

# `sweep(kernel, *columns)` returns a function that calls `kernel(*row, *its_own_arguments)` on every row.
Sweep = Callable[..., Callable[..., list[Any]]]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False)


def list_peers(work: Work, shapes: Sequence[Shape], make: Callable[[Sweep], Run]) -> Peers:
    """The ways to compile an op on a list, which `make` writes in terms of a sweep."""
    sweeps: dict[str, Sweep] = {}
    calls_matter = not (work.noisy and work.device.type == "cpu")  # there, Inductor's random numbers take all the time
    if calls_matter and len(set(shapes)) == 1 and len(shapes) % _GROUP == 0:
        sweeps[f"{COMPILED}, by {_GROUP}"] = functools.partial(_in_groups, _GROUP)
    else:
        sweeps[f"{COMPILED}, per tensor"] = _one_by_one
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


def _one_by_one(kernel: Callable[..., Any], *columns: Sequence[Tensor]) -> Callable[..., list[Any]]:
    on_row, rows = compiled(kernel), [list(map(_of_any_length, row)) for row in zip(*columns, strict=True)]
    return lambda *arguments: [on_row(*row, *arguments) for row in rows]


def _of_any_length(tensor: Tensor) -> Tensor:
    """A flat alias, so that one kernel serves all. `dynamic=True` would make its constants variables too."""
    flat = tensor.view(-1).data
    torch_compat.mark_size_dynamic(flat, 0)
    return flat
