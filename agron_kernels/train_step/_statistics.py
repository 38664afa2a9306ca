"""Keeps a bad batch out of the running statistics of BatchNorm and similar layers.

These layers update their statistics in the forward pass, before anything can know that the batch will be dropped. One
infinite input would leave them, and any average of them, non-finite for the rest of the run.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._backends.protocol import Blend
from .._core import distributed, snapshot, tensor_lists, torch_compat
from ..clip._gradients import Gradients, is_finite

_NAMES = ("running_mean", "running_var")
_COPY = tensor_lists.Signature(("running statistic {}", "running statistic {}"), (True, False))


class StatisticsGuard:
    """Copies the statistics before each micro-batch, and puts them back if it has made any of them non-finite.

    Other buffers are left alone, because they may be large or may hold infinities on purpose, as masks do.
    """

    def __init__(self, backend: str | None) -> None:
        self._backend = backend
        self._searched: tuple[nn.Module, snapshot.Snapshot] | None = None
        self._places: list[tuple[dict[str, Any], str]] = []  # a module's table of buffers, and a key of it
        self._copies: list[Tensor] = []

    @torch_compat.never_compiled
    def save(self, model: nn.Module) -> None:
        self._search(model)
        live = self._live()
        if not self._copies_fit(live):
            self._copies = [torch.empty_like(t) for t in live]
        if live:
            tensor_lists.plan([self._copies, live], _COPY, self._backend).update("blend_", Blend.SCALE, 1.0)

    @torch_compat.never_compiled
    def restore_if_spoilt(self) -> None:
        """On a GPU the choice is made by the kernel's weight, 0 or 1, so that there is no host sync."""
        live = self._live()
        if not live or not self._copies_fit(live):  # The forward pass has made or replaced a statistic.
            return
        finite = self._are_finite(live)
        if finite.is_cpu and finite:
            return
        # Statistics that were not finite to begin with are never put back. That would stop all others from moving.
        spoilt = self._are_finite(self._copies) > finite
        tensor_lists.plan([live, self._copies], _COPY, self._backend).update("blend_", Blend.LERP, spoilt.float())

    def _search(self, model: nn.Module) -> None:
        """Walking over all modules is slow, so it is repeated only after a submodule was added or replaced."""
        if self._searched is None or self._searched[0] is not model or not self._searched[1].holds():
            tables = [torch_compat.buffer_table(module) for module in model.modules()]
            self._places = [(table, name) for table in tables for name in _NAMES if name in table]
            self._searched = model, snapshot.take(map(torch_compat.child_table, model.modules()))

    def _live(self) -> list[Tensor]:
        """The statistics that exist now. A lazy layer has none before its first forward pass.

        Like BatchNorm's own kernel, a write through `.data` does not invalidate a graph that has saved them.
        """
        found = {id(t): t for table, name in self._places if name in table and (t := table[name]) is not None}
        plain = (t if type(t) is Tensor else distributed.local(t) for t in found.values())
        return [t.data for t in plain if type(t) is not nn.UninitializedBuffer and t.is_floating_point()]

    def _copies_fit(self, live: list[Tensor]) -> bool:
        return [(t.shape, t.dtype, t.device) for t in live] == [(t.shape, t.dtype, t.device) for t in self._copies]

    def _are_finite(self, tensors: list[Tensor]) -> Tensor:
        return is_finite(Gradients(tensors, self._backend).norm(math.inf))
