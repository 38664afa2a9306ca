"""The checks of the optimizer step and its two previews.

The reference steps the decoded state and the master weights in float64, and never rounds them. Stochastic rounding may
take either neighbour, so compact state is right if it lies within one step of that.

A rule can be discontinuous: Lion takes a sign, and Adam's first step nearly does. So the reference also runs with the
gradient a rounding error higher and lower, and whatever that changes is not held against the kernel.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import reference
from .._backends.protocol import BLOCK, Adjustment, Attached, Batch, Blend, Step
from .._backends.reference import storage
from .._backends.reference.lists import p_norm
from ._call import FLOAT32, Call, rounding, widened
from ._lists import adjusted_piece, alone, compare_blend, entries, flat, is_skipped, spans

_GRADIENT_ERROR = 8 * FLOAT32.eps
_FLUSHED = 1e-32  # A kernel may flush a denormal to 0, so that Lion sees no sign where float64 does.
_LARGEST_GRADIENT = 1e18  # The square of a larger one can overflow in float32.

Tensors = dict[str, Tensor]
"""Those of one entry, by the names that an error message uses."""


def _named(batch: Batch, step: Step) -> dict[int, Tensors]:
    names = ["gradient", "parameter", *(f"slot {k}" for k in range(step.slots)), "residual"]
    names += ["direction"] * step.has_directions + [f"average {k}" for k in range(len(step.ema_weights))]
    attached = ["count", *(f"scales of slot {k}" for k in range(len(batch.attached_columns) - 1))]
    return {
        i: {
            name: t
            for name, t in zip(names + attached, (*entry, *(c[i] for c in batch.attached_columns)), strict=True)
            if t is not None
        }
        for i, entry in entries(batch).items()
    }


def _master(own: Tensors, span: slice) -> Tensor:
    weight = own["parameter"][span]
    return storage.master_weight(weight, own["residual"][span]) if "residual" in own else weight


def _slot(own: Tensors, name: str, span: slice) -> Tensor:
    scales = own.get(f"scales of {name}")
    scales = None if scales is None else scales[span.start // BLOCK : span.stop // BLOCK]
    return storage.decoded(storage.Stored(own[name][span], scales))


class _Expected(NamedTuple):
    """A value, and how far a rounding error in the gradient moves it."""

    value: Tensor
    spread: Tensor

    @classmethod
    def of(cls, three: Tensor) -> _Expected:
        return cls(three[0], (three[1:] - three[0]).abs().amax(0).nan_to_num(0.0, 0.0))


class _Piece:
    """A piece of one entry in float64. Each tensor has three rows: for the gradient as it is, higher and lower."""

    def __init__(self, before: Tensors, position: int, span: slice, adjustment: Adjustment, step: Step) -> None:
        grad, noise_error = adjusted_piece(before["gradient"], position, span, adjustment)
        self.old_master = _master(before, span).double()
        names = [name for name in before if name.startswith("slot")]
        self.old_slots = {name: _slot(before, name, span).double() for name in names}
        first = self.old_slots[names[0]].abs().nan_to_num(0.0, 0.0) if names else 0.0
        error = _GRADIENT_ERROR * (grad.abs() + first) + noise_error + _FLUSHED
        self._grads = torch.stack([grad, grad + error, grad - error])
        self.master = self.old_master.repeat(3, 1)
        self.slots = {name: old.repeat(3, 1) for name, old in self.old_slots.items()}
        self.overflows = grad.abs() > _LARGEST_GRADIENT
        self._count = before["count"].double()
        self._step = step._replace(
            settings=step.settings._replace(group_of=step.settings.group_of[8 * position : 8 * position + 8]),
            slots=len(names),
            ema_weights=(0.0,),
            counters=(),
            has_directions=True,
            norms=None if step.norms is None else step.norms[position : position + 1],
        )

    def run(self, primitive: Any, direction: Tensor | None) -> None:
        batch = alone(self._grads, self.master, *self.slots.values(), None, direction, None, device=self.master.device)
        batch.attached = Attached([self._count])
        primitive(batch, Adjustment(torch.zeros_like(self._count[0])), self._step)

    def direction(self) -> _Expected:
        self.run(reference.directions_, three := torch.empty_like(self.master))
        return _Expected.of(three)

    def beyond_float32(self) -> Tensor:
        """Where a mean square is outside the range of float32, so that the direction may be anything."""
        if len(self.slots) < 2:
            return self.overflows
        mean, square, *_ = (three[0] for three in self.slots.values())
        return self.overflows | (square < FLOAT32.tiny) & ((mean != 0) | (self._grads[0] != 0))


class _Stepping:
    """Copies all that a step reads, and runs the kernel."""

    def __init__(self, call: Call, batch: Batch, adjustment: Adjustment, step: Step) -> None:
        self._call, self._tensors = call, _named(batch, step)
        self.adjustment, self.step = widened(adjustment), widened(step)
        self._before = {i: {name: flat(t).clone() for name, t in own.items()} for i, own in self._tensors.items()}
        self.skips = is_skipped(self.adjustment)
        call.run()

    def entries(self, written: Collection[str]) -> Iterator[tuple[int, Tensors, Tensors]]:
        """Each entry's flat tensors now and before. Those whose names do not start with `written` must be the same."""
        for i, own in self._tensors.items():
            self._call.about(own, f" of rule {self.step.rule!r} at position {i}")
            now = {name: flat(t) for name, t in own.items()}
            outputs = {t.data_ptr() for name, t in now.items() if name.startswith(tuple(written))}
            for name, t in now.items():
                if t.data_ptr() not in outputs:
                    self._call.unchanged(f"the {name}", t, self._before[i][name])
            yield i, now, self._before[i]

    def pieces(self, position: int) -> Iterator[tuple[slice, _Piece]]:
        before = self._before[position]
        for span in () if self.skips else spans(before["gradient"]):
            yield span, _Piece(before, position, span, self.adjustment, self.step)


def _slot_rounding(dtype: torch.dtype, value: Tensor, spread: Tensor) -> Tensor:
    """The distance between the two stored values around each of these."""
    size = value.abs() + spread
    if dtype.is_floating_point:
        return rounding(dtype, size, units=1.0)
    scale = size.view(-1, BLOCK).amax(1).clamp(min=storage.LEAST_SCALE).repeat_interleave(BLOCK)
    share = size / scale
    return scale * ((1 + share) ** 2 / 250 if dtype is torch.int8 else (2 * 255 * share.sqrt() + 1) / 250**2)


def _weight_rounding(own: Tensors, value: Tensor) -> Tensor:
    residual = own.get("residual")
    if residual is None or residual.is_floating_point():
        return rounding(torch.float32, value, units=0.0)
    return rounding(own["parameter"].dtype, value, units=2.0 ** (-8 * residual.itemsize))


def _compare_piece(call: Call, now: Tensors, span: slice, piece: _Piece) -> None:
    for name, three in piece.slots.items():
        want, spread = _Expected.of(three)
        size = (want.abs() + (want - piece.old_slots[name]).abs()).nan_to_num(0.0, 0.0)
        is_lost = piece.overflows
        if not now[name].is_floating_point():  # One such element spoils the scale of its block.
            is_lost = (is_lost | ~want.isfinite()).view(-1, BLOCK).any(1).repeat_interleave(BLOCK)
        slack = spread + _slot_rounding(now[name].dtype, want, spread)
        call.compare(f"the {name}", _slot(now, name, span), want, size.masked_fill(is_lost, math.inf), slack)
    (want, spread), is_lost = _Expected.of(piece.master), piece.beyond_float32()
    is_lost = is_lost | want.isfinite() & (want.abs() > torch.finfo(now["parameter"].dtype).max)
    update = (want - piece.old_master).abs().nan_to_num(0.0, 0.0).masked_fill(is_lost, 0)
    size = (update + update.mean()).masked_fill(is_lost, math.inf)
    call.compare("the weight", _master(now, span), want, size, spread + _weight_rounding(now, want))


def step_(call: Call, batch: Batch, adjustment: Adjustment, step: Step) -> None:
    stepping = _Stepping(call, batch, adjustment, step)
    written = () if stepping.skips else ("parameter", "slot", "scales", "residual", "average", "count")
    for i, now, before in stepping.entries(written):
        for span, piece in stepping.pieces(i):
            piece.run(reference.step_, before["direction"][span].double() if "direction" in before else None)
            _compare_piece(call, now, span, piece)
        for k, weight in enumerate(stepping.step.ema_weights):
            if (name := f"average {k}") in now and not stepping.skips:
                compare_blend(call, f"the {name}", now[name], before[name], now["parameter"], Blend.LERP, weight)
        _compare_count(call, "the count of steps", now["count"], before["count"], stepping.skips)
    for counter, old in zip(step.counters, stepping.step.counters, strict=True):
        _compare_count(call, "the count of an average or of the noise", counter, old, stepping.skips)


def _compare_count(call: Call, name: str, now: Tensor, before: Tensor, skips: bool) -> None:
    if not torch.equal(now, want := before + (not skips)):
        call.fail(f"{name} is {now.item()}, and should be {want.item()}")


def directions_(call: Call, batch: Batch, adjustment: Adjustment, step: Step) -> None:
    stepping = _Stepping(call, batch, adjustment, step)
    for i, now, _ in stepping.entries(["direction"]):
        for span, piece in stepping.pieces(i) if "direction" in now else ():
            (want, spread), got = piece.direction(), now["direction"][span]
            size = want.abs().masked_fill(piece.overflows, math.inf)
            call.compare("the direction", got, want, size, spread + rounding(got.dtype, want.abs() + spread))


def direction_norms(call: Call, batch: Batch, adjustment: Adjustment, step: Step, out: Tensor) -> None:
    stepping = _Stepping(call, batch, adjustment, step)
    for i, _, _ in stepping.entries(()):
        norms, is_lost = [], False
        for _, piece in stepping.pieces(i):
            norms.append(p_norm(torch.stack([piece.old_master, *piece.direction()]), 2.0, dim=1))
            piece.run(reference.step_, None)  # Only the new state tells whether float32 can hold it.
            is_lost = is_lost or bool(piece.beyond_float32().any())
        if norms:
            weight, direction, spread = p_norm(torch.stack(norms), 2.0, dim=0)
            call.compare("the weight's norm", out[i, 0], weight, weight)
            size = direction + (math.inf if is_lost else 0.0)
            call.compare("the direction's norm", out[i, 1], direction, size, spread)
