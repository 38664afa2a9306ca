"""The saved form of a window, and the checks that it must pass before it is loaded."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import checks, distributed, memory

_VERSION = 1


class Contents(NamedTuple):
    count: int  # type: ignore[assignment]
    weight: float
    sums: Mapping[str, Tensor]


def state_dict(contents: Contents, parameters: Mapping[str, Tensor], rank: list[int]) -> dict[str, Any]:
    """`rank` is this process's rank and the number of ranks."""
    return {
        "version": _VERSION,
        "count": contents.count,
        "weight": contents.weight,
        "rank": rank,
        "shapes": {name: list(p.shape) for name, p in parameters.items()},
        "sums": {name: value.clone() for name, value in contents.sums.items()},
        # A distributed checkpoint silently loads nothing into an empty dict. This list reveals that.
        "summed": list(contents.sums),
    }


def checked(state: Any, parameters: Mapping[str, Tensor], rank: list[int], most: int, finite: bool) -> Contents:
    """The contents of a saved window that holds at most `most` micro-batches.

    A window that has taken a bad batch holds sums that are not finite, and a run may be saved at that point. They are
    refused only if `finite` says that the owner lets no such batch in.
    """
    checks.state("a window", state, _VERSION, ("count", "weight", "rank", "shapes", "sums", "summed"))
    _check_containers(state)
    checks.same_shapes("the saved window", {name: p.shape for name, p in parameters.items()}, state["shapes"])
    count = checks.integer("count", state["count"], 0)
    weight = checks.number("weight", state["weight"], checks.NON_NEGATIVE)
    sums, summed = state["sums"], set(state["summed"])
    if count > most:
        raise ValueError(f"the saved window holds {count} micro-batches, but this one has room for {most}")
    if lost := [name for name in state["summed"] if name not in sums]:
        raise ValueError(
            f"the saved window has lost the sums of {', '.join(lost)}; save an open window with torch.save on "
            "each rank, not with torch.distributed.checkpoint"
        )
    if not count and (sums or weight):
        raise ValueError("the saved window has sums or a weight, but its count of micro-batches is 0")
    if count and list(state["rank"]) != rank:
        saved, here = ("rank {} of {}".format(*pair) for pair in (state["rank"], rank))
        raise ValueError(f"an open window belongs to one rank: it was saved on {saved}, and this is {here}")
    shards = {name: distributed.local(p) for name, p in parameters.items() if name in summed}
    checks.same_shapes("the saved window", *({name: t.shape for name, t in side.items()} for side in (shards, sums)))
    for name, value in sums.items():
        _check_sum(f"the saved sum of {name}", value, shards[name], finite)
    return Contents(count, weight, sums)


def _check_containers(state: Mapping[str, Any]) -> None:
    for key in ("shapes", "sums"):
        checks.instance(f'the saved "{key}"', state[key], Mapping)
    _check_list('the saved "summed"', state["summed"], str)
    _check_list('the saved "rank"', state["rank"], int)
    if len(state["rank"]) != 2:
        raise ValueError(f'the saved "rank" must be a rank and a number of ranks, got {state["rank"]}')
    for name, shape in state["shapes"].items():
        _check_list(f"the saved shape of {name}", shape, int)
    for name, value in state["sums"].items():
        checks.instance(f"the saved sum of {name}", value, Tensor)
        if value.layout not in (torch.strided, torch.sparse_coo) or value.is_nested or distributed.is_dtensor(value):
            raise TypeError(f"the saved sum of {name} must be a plain dense or sparse COO tensor")


def _check_list(name: str, values: Any, kind: type) -> None:
    if not isinstance(values, list | tuple) or not all(isinstance(value, kind) for value in values):
        raise TypeError(f"{name} must be a list of {kind.__name__}, got {values!r}")


def _check_sum(name: str, value: Tensor, parameter: Tensor, finite: bool) -> None:
    if not (value.is_complex() if parameter.is_complex() else value.is_floating_point()):
        raise TypeError(f"{name} is {value.dtype}, but its parameter is {parameter.dtype}")
    if value.is_meta:
        if not parameter.is_meta:
            raise ValueError(f"{name} is a meta tensor, which holds no values")
        return
    numbers = value.detach().coalesce().values() if value.is_sparse else value
    memory.check_storage(name, numbers)
    if finite and not numbers.isfinite().all():
        raise ValueError(f"{name} is not finite, which cannot happen under a loss scale")
