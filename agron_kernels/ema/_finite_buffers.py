"""Keeps the averages of buffers finite when one bad batch has put inf or NaN into a model's running statistics.

An optimizer skips such a batch, which protects the parameters. The buffers were already written in the forward pass.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import distributed
from ._averages import Averaging
from ._update import Update


class FiniteBuffers:
    """Stand-ins for a model's averaged buffers, which the update reads in their place.

    A stand-in has the buffer's value where that is finite, and elsewhere the average's, which therefore does not move.
    The stand-ins are views of flat tensors, so that the number of launches does not grow with the number of buffers.
    """

    def __init__(self, names: Sequence[str], shadow: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> None:
        groups = defaultdict(list)
        for name in names:
            groups[shadow[name].device, shadow[name].dtype].append(name)
        self.stand_ins: dict[str, Tensor] = {}
        self._flat: list[tuple[Tensor, Tensor]] = []
        average_copies: dict[str, Tensor] = {}
        for group in groups.values():
            averages = {name: shadow[name] for name in group}
            self._flat.append((_flat_views(averages, self.stand_ins), _flat_views(averages, average_copies)))
        self._averages = [shadow[name] for name in self.stand_ins]
        self._buffers = [tensors[name] for name in self.stand_ins]
        self._average_copies = list(average_copies.values())

    def plan(self, backend: str | None, fetch: bool) -> tuple[Averaging, Averaging]:
        """Check the copies into the flat tensors, and the copy back to the averages. Nothing is written."""
        flat_views = [*self.stand_ins.values(), *self._average_copies]
        gather = Averaging(flat_views, [*self._buffers, *self._averages], backend, fetch=fetch)
        return gather, Averaging(self._averages, self._average_copies, backend)

    def refresh(self, gather: Averaging, scatter: Averaging) -> None:
        """Fill the stand-ins. An average that is itself not finite starts again from the buffer's value."""
        gather.apply(1.0)
        for values, averages in self._flat:
            torch.where(averages.isfinite(), averages, values, out=averages)
            torch.where(values.isfinite(), values, averages, out=values)
        scatter.apply(1.0)


class UpdateWithFiniteBuffers(Update):
    """An update whose pairs hold the stand-ins of `buffers`."""

    def __init__(self, buffers: FiniteBuffers, copies: tuple[Averaging, Averaging], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._finite_buffers, self._buffer_copies = buffers, copies

    def finish(self, *args: Any, **kwargs: Any) -> None:
        self._finite_buffers.refresh(*self._buffer_copies)
        super().finish(*args, **kwargs)


def _flat_views(like: Mapping[str, Tensor], views: dict[str, Tensor]) -> Tensor:
    """A new flat tensor. For each tensor in `like`, a piece of it with that shape is added to `views`."""
    shards = [distributed.local(tensor) for tensor in like.values()]
    sizes = [shard.numel() for shard in shards]
    with torch.inference_mode(False):  # these tensors outlive the call, and are written in later ones
        flat = shards[0].new_zeros(sum(sizes))
        for (name, tensor), shard, piece in zip(like.items(), shards, flat.split(sizes), strict=True):
            views[name] = distributed.like(tensor, piece.view(shard.shape))
    return flat
