"""Moves a list of averages towards a list of tensors of any kind."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import Blend, Scalar
from .._core import checks, distributed, memory, tensor_lists
from .._core.scalars import place, widen
from .._core.tensor_lists import Scan, Signature

_SIGNATURE = Signature(("averages[{}]", "tensors[{}]"), (True, False), complete=True)


def is_averaged(t: Tensor) -> bool:
    return t.is_floating_point() or t.is_complex()


class Averaging:
    """Checked pairs of averages and tensors. With `fetch`, a tensor may lie on another device than its average."""

    def __init__(
        self, averages: Sequence[Tensor], tensors: Sequence[Tensor], backend: str | None, *, fetch: bool = False
    ) -> None:
        if len(averages) != len(tensors):
            raise ValueError(f"averages has {len(averages)} entries, but tensors has {len(tensors)}")
        self._copied: list[tuple[Tensor, Tensor]] = []  # the pairs of integers and booleans
        self._sharded: list[Tensor] = []
        scan = Scan([averages, tensors], _SIGNATURE)
        if scan.odd:
            columns: list[list[Any]] = [list(averages), list(tensors)]
            for i in scan.odd:
                columns[0][i], columns[1][i] = self._unwrapped(i, averages[i], tensors[i], fetch)
            scan = Scan(columns, _SIGNATURE._replace(complete=False, fetch=fetch))
        self.plan = scan.plan(backend)

    def _unwrapped(self, i: int, average: Tensor, tensor: Tensor, fetch: bool) -> tuple[Tensor | None, Tensor | None]:
        """What the kernels get of one pair: the shards of DTensors, and nothing of a pair that is only copied."""
        first, second = (name.format(i) for name in _SIGNATURE.names)
        checks.instance(first, average, Tensor)
        checks.instance(second, tensor, Tensor)
        if distributed.spread(average) != distributed.spread(tensor) or distributed.is_partial(tensor):
            raise ValueError(f"{first} and {second} must have the same mesh and placements, none of them Partial")
        if distributed.is_dtensor(average):
            self._sharded.append(average)
            average, tensor = distributed.local(average), distributed.local(tensor)
        if is_averaged(tensor):
            return average, tensor
        tensor_lists.check_pair(first, average, second, tensor, fetch)
        memory.check_storage(first, average)
        memory.check_storage(second, tensor)
        if memory.surely_overlaps_itself(average):
            raise ValueError(f"{first} is an expanded view whose elements share memory")
        self._copied.append((average, tensor))
        return None, None

    def apply(self, weight: Scalar, when: Tensor | None = None) -> None:
        """`average += weight * (tensor - average)`, unless the 0-d boolean `when` is false."""
        if when is not None and when.is_cpu:
            if not when:
                return
            when = None
        if when is not None:
            weight = widen(when) * place(weight, when.device)
        self.plan.update("blend_", Blend.LERP, weight)
        if self._sharded:
            distributed.mark_written(self._sharded)
        for average, tensor in self._copied:
            value = tensor if when is None else torch.where(when.to(average.device), tensor.to(average), average)
            average.detach().copy_(value)


def update_(averages: Sequence[Tensor], tensors: Sequence[Tensor], decay: Scalar, backend: str | None) -> None:
    averaging = Averaging(averages, tensors, backend)
    weight = 1 - widen(decay)
    for dtype in averaging.plan.dtypes(0):
        if dtype.itemsize == 2:
            _refuse_stalling(dtype, weight)
    averaging.apply(weight)


def _refuse_stalling(dtype: torch.dtype, weight: Scalar) -> None:
    """With a weight below 4 eps, an average stops moving while it is still an eighth away from its tensor."""
    least, cure = 4 * torch.finfo(dtype).eps, "keep the averages in float32, as agron_kernels.EMA does"
    if isinstance(weight, Tensor) and not weight.is_cpu:
        raise TypeError(f"a {dtype} average may stall, and a decay on {weight.device} cannot be checked; {cure}")
    if 0 < weight < least:
        raise ValueError(f"a {dtype} average stalls at a decay above {1 - least:.4f}, as updates round away; {cure}")
