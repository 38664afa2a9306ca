"""Moves a list of averages towards a list of tensors of any kind."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import Blend, Scalar
from .._core import checks, distributed, memory, tensor_lists
from .._core.scalars import place, widen
from .._core.tensor_lists import Plan, Signature

_SIGNATURE = Signature(("averages[{}]", "tensors[{}]"), (True, False), complete=True)


def is_averaged(t: Tensor) -> bool:
    return t.is_floating_point() or t.is_complex()


class Averaging:
    """Checked pairs. With `fetch`, a tensor may lie on another device than its average."""

    def __init__(
        self, averages: Sequence[Tensor], tensors: Sequence[Tensor], backend: str | None, *, fetch: bool = False
    ) -> None:
        if len(averages) != len(tensors):
            raise ValueError(f"averages has {len(averages)} entries, but tensors has {len(tensors)}")
        self._copied: list[tuple[Tensor, Tensor]] = []
        self._sharded: list[Tensor] = []
        plan = tensor_lists.regular([averages, tensors], _SIGNATURE, backend)
        self.plan = plan or self._unwrap(averages, tensors, backend, fetch)

    def _unwrap(self, averages: Sequence[Tensor], tensors: Sequence[Tensor], backend: str | None, fetch: bool) -> Plan:
        checks.tensors("averages", averages)
        checks.tensors("tensors", tensors)
        columns: list[list[Any]] = [[None] * len(averages), [None] * len(tensors)]
        for i, (average, tensor) in enumerate(zip(averages, tensors, strict=True)):
            first, second = (name.format(i) for name in _SIGNATURE.names)
            if distributed.spread(average) != distributed.spread(tensor) or distributed.is_partial(tensor):
                raise ValueError(f"{first} and {second} must have the same mesh and placements, none of them Partial")
            if distributed.is_dtensor(average):
                self._sharded.append(average)
                average, tensor = distributed.local(average), distributed.local(tensor)
            if is_averaged(tensor):
                columns[0][i], columns[1][i] = average, tensor
                continue
            tensor_lists.check_pair(first, average, second, tensor, fetch)
            memory.check_storage(first, average)
            memory.check_storage(second, tensor)
            if memory.surely_overlaps_itself(average):
                raise ValueError(f"{first} is an expanded view whose elements share memory")
            self._copied.append((average, tensor))
        return tensor_lists.plan(columns, _SIGNATURE._replace(complete=False, fetch=fetch), backend)

    def apply(self, weight: Scalar, when: Tensor | None = None) -> None:
        """`average += weight * (tensor - average)`, unless the 0-d boolean `when` is false."""
        if when is not None and when.is_cpu:
            if not when:
                return
            when = None
        if when is not None:
            weight = widen(when) * place(weight, when.device)
        self.plan.update(lambda backend, batch: backend.blend_(batch, Blend.LERP, place(weight, batch.device)))
        if self._sharded:
            distributed.mark_written(self._sharded)
        for average, tensor in self._copied:
            value = tensor if when is None else torch.where(when.to(average.device), tensor.to(average), average)
            average.detach().copy_(value)


def update_(averages: Sequence[Tensor], tensors: Sequence[Tensor], decay: Scalar, backend: str | None) -> None:
    averaging = Averaging(averages, tensors, backend)
    weight = 1 - widen(decay)
    if not isinstance(weight, Tensor) or weight.is_cpu:
        for dtype in averaging.plan.dtypes(0):
            # Below 4 eps, a gap of up to an eighth of the value no longer moves the average.
            if dtype.itemsize == 2 and 0 < weight < 4 * torch.finfo(dtype).eps:
                checks.warn_once(f"a {dtype} average stalls at this decay, as its updates round away; use float32")
    averaging.apply(weight)
