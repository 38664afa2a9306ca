"""Which matrices a parameter holds for Muon, and how the ranks cut each of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._core import checks, distributed
from ._newton_schulz import Iteration
from ._rule import Group

LAYOUT_KEYS = ("flatten", "split")  # of a parameter group
_STACK, _ROWS, _COLUMNS = range(3)  # the axes of a stack of matrices


class Cut(NamedTuple):
    """How the ranks of one process group share a matrix."""

    axis: int | None  # None if each holds a replica
    sizes: tuple[int, ...] = ()  # of each rank's piece along that axis


class Matrices(NamedTuple):
    """This rank's piece of one or more equal matrices."""

    stack: Tensor  # [count, rows, columns] of the piece
    shape: tuple[int, int]  # of a whole matrix
    iteration: Iteration
    cuts: tuple[Cut, ...]  # one for each process group that shares them. Undoing them in order makes them whole


class Layout(NamedTuple):
    """How a parameter is read as matrices."""

    first: int  # the dimension of the rows. Those before it count matrices, and those after it columns
    parts: tuple[int, ...]  # the rows of each matrix of a fused projection

    @classmethod
    def of(cls, group: Group, p: Tensor, name: Callable[[], str]) -> Layout:
        flatten, split = checked_keys(group)
        if p.is_complex():
            raise TypeError(f'{name()} is complex, so its group needs "use_muon": False')
        if p.ndim == 3 and flatten is None:
            raise ValueError(
                f"{name()} has shape {tuple(p.shape)}, which Muon can read in two ways. Set flatten=False for a stack "
                f"of {len(p)} matrices, such as experts, or flatten=True for one matrix of {len(p)} rows, such as a "
                "convolution's filters. muon_groups(model) chooses for each parameter"
            )
        first = p.ndim - 2 if flatten is False else 0
        if split is not None and sum(split) != p.shape[first]:
            raise ValueError(
                f"split={split} adds up to {sum(split)} rows, but {name()} has {p.shape[first]}; "
                "give each kind of fused projection a group of its own"
            )
        return cls(first, split or (p.shape[first],))

    def stack_shape(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        return math.prod(shape[: self.first]), shape[self.first], math.prod(shape[self.first + 1 :])


def checked_keys(group: Group) -> tuple[bool | None, tuple[int, ...] | None]:
    """A group's `flatten` and `split`."""
    flatten, split = group.get("flatten"), group.get("split")
    checks.instance("flatten", flatten, bool, optional=True)
    if split is not None and not (isinstance(split, tuple | list) and split):
        raise TypeError(f"split must be the number of rows of each part, got {split!r}")
    return flatten, split and tuple(checks.integer("each part of split", rows, 1) for rows in split)


def matrices_of(
    p: Any, direction: Tensor, layout: Layout, iteration: Iteration, replicas: Any
) -> tuple[tuple[Any, ...], list[Matrices]]:
    """The process groups that share a parameter's matrices, and a view of this rank's `direction` for each part."""
    stack = direction.permute(_memory_order(direction, layout)).view(layout.stack_shape(direction.shape))
    if distributed.is_dtensor(p):
        mesh, where = p.device_mesh, tuple(distributed.coordinate(p.device_mesh))
        shared, pieces = _geometry(p.shape, layout, tuple(p.placements), mesh.shape, where, replicas is not False)
        groups = tuple(map(mesh.get_group, shared))
    else:
        groups = (replicas,) if replicas else ()
        pieces = [(rows, (Cut(None),) * len(groups)) for rows in layout.parts]
    views = stack.split([rows for rows, _ in pieces], _ROWS) if len(pieces) > 1 else [stack]
    columns = layout.stack_shape(p.shape)[_COLUMNS]
    parts = zip(views, layout.parts, pieces, strict=True)
    return groups, [Matrices(view, (rows, columns), iteration, cuts) for view, rows, (_, cuts) in parts]


def _memory_order(direction: Tensor, layout: Layout) -> list[int]:
    """The order of a matrix's columns does not matter to the iteration, so a channels-last weight needs no copy."""
    columns = range(layout.first + 1, direction.ndim)
    return [*range(layout.first + 1), *sorted(columns, key=direction.stride, reverse=True)]


@functools.lru_cache(4096)
def _geometry(
    shape: tuple[int, ...], layout: Layout, placements: tuple[Any, ...], mesh: tuple[int, ...],
    here: tuple[int, ...], shares_replicas: bool,
) -> tuple[list[int], list[tuple[int, tuple[Cut, ...]]]]:  # fmt: skip
    """The dimensions of the mesh that share a DTensor's matrices; and for each part, its rows here and its cuts.

    The iteration commutes with any permutation of rows or columns. So pieces are joined in rank order, whichever
    elements they hold, and only their sizes matter.
    """
    dims = [None if placement.is_replicate() else placement.dim % len(shape) for placement in placements]
    axes = [None if dim is None else _ROWS + int(np.sign(dim - layout.first)) for dim in dims]
    shared = [k for k, axis in enumerate(axes) if mesh[k] > 1 and (shares_replicas if axis is None else axis != _STACK)]

    rows, columns = np.zeros((len(layout.parts), *mesh), int), np.zeros(mesh, int)
    bounds = np.cumsum([0, *layout.parts])
    for rank in np.ndindex(mesh):
        own_rows, *own_columns = (
            distributed.held_indices(shape, dim, placements, mesh, rank) for dim in range(layout.first, len(shape))
        )
        rows[(..., *rank)] = np.diff(np.searchsorted(own_rows, bounds))
        columns[rank] = math.prod(map(len, own_columns))

    def cuts(sizes: dict[int, Any]) -> Iterator[Cut]:
        for k in shared:
            if (axis := axes[k]) is None:
                yield Cut(None)
            else:
                yield Cut(axis, tuple(sizes[axis][(*here[:k], slice(None), *here[k + 1 :])].tolist()))
                sizes[axis] = np.broadcast_to(sizes[axis].sum(k, keepdims=True), mesh)

    return shared, [(int(own[here]), tuple(cuts({_ROWS: own, _COLUMNS: columns}))) for own in rows]
