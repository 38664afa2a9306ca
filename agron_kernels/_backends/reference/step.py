"""The optimizer step for any rule of rules.py, one tensor at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..protocol import Adjustment, Batch, Step
from . import storage
from .lists import adjusted, lerp, load, p_norm, store, wide
from .rules import RULES, Move


class _Entry(NamedTuple):
    """The tensors of one parameter, and what its rule makes of them."""

    position: int
    param: Tensor
    slots: Sequence[storage.Stored]
    residual: Tensor | None
    direction: Tensor | None
    averages: Sequence[Tensor | None]
    steps: Tensor
    master: Tensor
    move: Move


def _entries(batch: Batch, adjustment: Adjustment, step: Step) -> Iterator[_Entry]:
    assert batch.attached is not None
    counts: Any = batch.attached.counts
    for i, (grad, param, *rest) in batch.entries():
        scales = [column[i] for column in batch.attached.scales] or [None] * step.slots
        slots = [storage.Stored(t, own) for t, own in zip(rest, scales, strict=False) if t is not None]
        residual, *averages = rest[step.slots :]
        direction = averages.pop(0) if step.has_directions else None

        settings: Any = {n: wide(x, batch.device) if torch.is_tensor(x) else x for n, x in step.settings.at(i).items()}
        del settings["state_dtype"]
        g = adjusted(grad, i, adjustment) * (-1 if settings.pop("maximize") else 1)
        master = load(param) if residual is None else storage.master_weight(param, residual)
        state = [load(storage.decoded(slot)).to(master.dtype) for slot in slots]
        move = RULES[step.rule](g, master, state, wide(counts[i], batch.device).reshape(()) + 1, **settings)
        yield _Entry(i, param, slots, residual, direction, averages, counts[i], master, move)


def _outputs(entry: _Entry, master: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor that the step writes before the averages, with its new value."""
    dtypes = [slot.values.dtype for slot in entry.slots] + ([] if entry.residual is None else [entry.residual.dtype])
    is_compact = any(dtype.itemsize < 4 for dtype in dtypes)
    dither = storage.dither(entry.steps.reshape(()) + 1, entry.position, master) if is_compact else 0
    for k, (slot, value) in enumerate(zip(entry.slots, entry.move.state, strict=True)):
        if slot.values.dtype.itemsize >= 4:
            yield slot.values, value
        else:
            new = storage.encoded(value, slot.values.dtype, dither >> 16 if k else dither & 0xFFFF, is_signed=k == 0)
            yield from ((out, x) for out, x in zip(slot, new, strict=True) if out is not None and x is not None)
    if entry.residual is None:
        yield entry.param, master
    else:
        parts = storage.split_weight(master, entry.param.dtype, entry.residual.dtype, dither >> 24)
        yield from zip((entry.param, entry.residual), parts, strict=True)
    yield entry.steps, entry.steps + 1


def step_(batch: Batch, adjustment: Adjustment, step: Step) -> None:
    assert adjustment.norm is not None
    finite, ema_weights = adjustment.norm.isfinite(), [wide(weight, batch.device) for weight in step.ema_weights]
    for entry in _entries(batch, adjustment, step):
        p, (u, _, rate, decay, adapts) = entry.master, entry.move
        if entry.direction is not None:
            u = load(entry.direction).to(p.dtype)
        if step.norms is not None:
            norms = step.norms[entry.position]
            rate = rate * torch.where((norms.min() > 0) & adapts, norms[0] / norms[1], 1)
        for out, value in list(_outputs(entry, p - (decay * p + rate * u))):
            store(out, value, finite)
        for average, weight in zip(entry.averages, ema_weights, strict=True):
            if average is not None:
                store(average, lerp(load(average), load(entry.param), weight), finite)
    for counter in step.counters:
        counter += finite


def directions_(batch: Batch, adjustment: Adjustment, step: Step) -> None:
    for entry in _entries(batch, adjustment, step):
        if entry.direction is not None:
            store(entry.direction, entry.move.direction)


def direction_norms(batch: Batch, adjustment: Adjustment, step: Step, out: Tensor) -> None:
    for entry in _entries(batch, adjustment, step):
        out[entry.position] = torch.stack([p_norm(entry.master, 2.0), p_norm(entry.move.direction, 2.0)])
