"""Chooses the schedule of a head, and the sizes of its buffers, from shapes alone.

| schedule  | forward                                           | backward                                | products |
|-----------|---------------------------------------------------|-----------------------------------------|----------|
| HOLD      | the gradient of all logits                        | scales its rows, and writes dW once     | 3        |
| CHUNKS    | all gradients, by chunks of rows into float32 dW  | scales them                             | 3        |
| RECOMPUTE | the statistics                                    | makes the logits again, a tile at a time | 4        |

Logits are float32, and exist a tile at a time. Their gradient has the dtype of the products. Where that is float32 too,
it takes their place.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from .._backends.loss_protocol import Kind, Loss
from .._backends.protocol import real_dtype
from ._layer import Layer

HOLD, CHUNKS, RECOMPUTE = "hold", "chunks", "recompute"

_TILE_BYTES = 128 << 20  # what a tile may always hold
_CHUNK_BYTES = 512 << 20
_FEWEST_ROWS = 1024  # in a chunk. With fewer, moving dW through memory takes longer than the products
_MOST_ROWS = 4096  # in a tile of a few classes. With more, so would moving the gradient of `hidden`
_GRAIN = 128  # a product's own tiles have about so many rows and columns
_SHARD_WIDTH = 1 << 17  # Shards may differ in width but must cut the same tiles, so all plan for this one.


class Plan(NamedTuple):
    schedule: str
    chunk_size: int | None
    recompute: bool
    needs_hidden: bool
    needs_weight: bool
    needs_bias: bool


def _parts(count: int, most: int) -> int:
    return (count + most - 1) // most


def _step(count: int, most: int) -> int:
    """The length of equal runs that cover `count`, so that the last is not tiny."""
    if count <= most or most < 1:
        return 1 if most < 1 else max(count, 1)
    step = _parts(count, _parts(count, most))
    whole_tiles = _parts(step, _GRAIN) * _GRAIN
    return whole_tiles if whole_tiles <= most else step


class Sizes:
    """The budget is a chunk of logits in the dtype of the products, and a tile. Until dW exists, its room is free."""

    def __init__(self, layer: Layer, teacher: Layer | None, loss: Loss, plan: Plan) -> None:
        self._rows, self._features = layer.hidden.shape
        self._width = width = layer.weight.shape[0] if loss.group is None else _SHARD_WIDTH
        self._plan, self._is_narrow = plan, layer.dtype.itemsize == 2
        dtypes = [layer.dtype] if teacher is None else [layer.dtype, teacher.dtype]
        self._has_tile = self._is_narrow or teacher is not None
        # In bytes for one logit: its place in a tile, and in the gradient if that has a buffer of its own.
        self._in_tile, self._in_gradient = sum([real_dtype(d).itemsize for d in dtypes]), 2 * self._is_narrow
        self._weight_bytes = width * self._features * layer.dtype.itemsize * plan.needs_weight
        row_bytes = width * sum([d.itemsize for d in dtypes])
        most = max(_FEWEST_ROWS, _CHUNK_BYTES // row_bytes) if plan.chunk_size is None else plan.chunk_size
        self._chunk_rows = self._rows if self._rows <= most else _parts(self._rows, _parts(self._rows, most))
        self._chunk_bytes = self._chunk_rows * row_bytes

    def can_hold(self) -> bool:
        """Whether HOLD holds no more than CHUNKS, whose float32 dW stands beside a chunk or beside its rounded copy."""
        if self._plan.chunk_size is not None:
            return self._rows <= self._plan.chunk_size
        if self._rows <= self._chunk_rows or not (self._is_narrow and self._plan.needs_weight):
            return self._rows <= self._chunk_rows
        return self._rows <= 2 * self._features or self._rows <= self._features + self._chunk_rows

    def _rows_in(self, budget: int, per_logit: int, count: int, per_feature: int = 0) -> int:
        most = budget // (self._width * per_logit + self._features * per_feature)
        return _step(count, most if self._plan.chunk_size is None else min(most, self._plan.chunk_size))

    def forward(self, count: int) -> tuple[int, int]:
        """How many of `count` rows have their gradient at a time, and how many of those their logits."""
        plan, free = self._plan, max(_TILE_BYTES, min(self._weight_bytes, _CHUNK_BYTES))
        budget = self._chunk_bytes + _TILE_BYTES * self._is_narrow
        if plan.schedule == RECOMPUTE:
            return (self._rows_in(free if plan.recompute else max(free, budget), self._in_tile, count),) * 2
        if plan.schedule == HOLD:
            return max(count, 1), self._rows_in(free, self._in_tile, count) if self._has_tile else max(count, 1)
        if not self._is_narrow:
            return (self._rows_in(budget + _TILE_BYTES // 2, self._in_tile, count, 4),) * 2
        budget = max(budget, self._weight_bytes)
        tile = max(_TILE_BYTES, budget // 3)  # A tile reads the weight, but a chunk also reads and writes dW.
        chunk = self._rows_in(budget - tile, self._in_gradient, count, 6)  # with its gradient of `hidden`, twice
        return chunk, self._rows_in(tile, self._in_tile, chunk)

    def backward(self, count: int, width: int) -> tuple[int, int]:
        """The rows and the classes of a tile that is made again.

        With few classes, the gradient of `hidden` needs a float32 sum. With all of them, dW does.
        """
        per_logit, hidden_sum = self._in_tile + self._in_gradient, 4 * count * self._features
        if self._is_narrow and not self._plan.recompute and hidden_sum > self._weight_bytes + self._chunk_bytes:
            return self._rows_in(self._chunk_bytes + _TILE_BYTES, per_logit, count, 2), max(width, 1)
        rows = _step(count, min(self._plan.chunk_size or _MOST_ROWS, _MOST_ROWS))
        classes = _TILE_BYTES // (rows * per_logit + 6 * self._features)  # with their part of dW and of the weight
        return rows, max(1, min(width, max(_GRAIN, classes // _GRAIN * _GRAIN)))


def plan_for(layer: Layer, teacher: Layer | None, loss: Loss, chunk_size: int | None, recompute: bool) -> Plan:
    """Among the schedules with the fewest products, the one that holds least."""
    hidden, weight, bias, dtype = layer
    needs = [t is not None and t.requires_grad and torch.is_grad_enabled() for t in (hidden, weight, bias)]
    plan = Plan(RECOMPUTE, chunk_size, recompute, *needs)
    # float16 needs its loss scale before a gradient is rounded. A compiled backward gets zeros for the statistics of
    # tokens that were not used, so it cannot tell that an early gradient would do.
    if recompute or not any(needs) or dtype is torch.float16:
        return plan
    if loss.kind == Kind.TOKENS and torch.compiler.is_compiling():
        return plan
    # Finished gradients can be scaled afterwards if the loss is a sum, and that of `hidden` also row by row.
    is_frozen = not (plan.needs_weight or plan.needs_bias)
    if is_frozen and loss.target_sets is None:
        return plan._replace(schedule=CHUNKS)
    must_chunk = chunk_size is not None and torch.compiler.is_compiling()  # One graph serves any number of rows.
    if not must_chunk and Sizes(layer, teacher, loss, plan).can_hold():
        return plan._replace(schedule=HOLD)
    return plan if loss.reduction == "none" else plan._replace(schedule=CHUNKS)
