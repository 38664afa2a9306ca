"""The two ways in which `TrainStep` runs an optimizer: a fused one of this package, or a stock one."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._backends.protocol import Adjustment, Column
from .._core import checks, distributed
from ..clip._gradients import Gradients, Norms, is_finite
from ..clip._noise import NoiseStream
from ..ema import EMA
from ..ema._ema import is_beside_model, plan_update
from ..optim._callers import is_observed, refuse_clip_before_skip, unwrapped
from ..optim._frame import FusedOptimizer, record
from ..optim._guarding import adjustment_for
from ..optim._handover import StepInput, step_on
from ..optim._stabilisers import Stabilisers, noise_stream_of
from ._micro_batch import is_finite_on_host


class Origin(NamedTuple):
    """What is known about the gradients of a step."""

    loss_scale: float | None
    known_finite: bool  # Every micro-batch was checked, so the float32 sums are finite and need no host sync.


class Outcome(NamedTuple):
    norms: Norms  # of the unscaled gradients, before clipping
    stepped: bool
    overflow: bool  # the gradients were not finite. If neither is true, a guard has skipped the step
    updated: tuple[EMA, ...] = ()  # by the optimizer, in its own pass


class Stepper(Protocol):
    """All that `TrainStep` needs to know about its optimizer. A stepper has no state of its own."""

    @property
    def optimizer(self) -> torch.optim.Optimizer: ...

    @property
    def needs_grad_attribute(self) -> bool:
        """Whether the gradients must be in each parameter's `.grad`. Otherwise the float32 sums can be passed."""

    def stabilisers(self, own: Stabilisers) -> Stabilisers:
        """The settings in force: the `TrainStep`'s own, together with any that are set on the optimizer."""

    def noise_stream(self) -> NoiseStream | None:
        """The optimizer's stream, if noise is set on the optimizer."""

    def step(self, given: StepInput, origin: Origin) -> Outcome:
        """Unscale, clip, add noise and step, unless the gradients are not finite or a guard objects."""


def stepper_for(optimizer: torch.optim.Optimizer, backend: str | None) -> Stepper:
    return (
        FusedStepper(optimizer, backend) if isinstance(optimizer, FusedOptimizer) else StockStepper(optimizer, backend)
    )


class StockStepper:
    """Unscales, clips and adds noise in `.grad`, and then calls the optimizer. That may wrap a fused one."""

    needs_grad_attribute = True

    def __init__(self, optimizer: torch.optim.Optimizer, backend: str | None) -> None:
        self.optimizer, self._backend = optimizer, backend
        self._fused = inner if isinstance(inner := unwrapped(optimizer), FusedOptimizer) else None

    def stabilisers(self, own: Stabilisers) -> Stabilisers:
        if self._fused is not None:
            _joined(own, self._fused)  # It applies its own settings.
            if own.max_norm is not None:
                refuse_clip_before_skip(self._fused, "the step's max_norm")
        return own

    def noise_stream(self) -> None:
        return None

    def step(self, given: StepInput, origin: Origin) -> Outcome:
        for ema in given.stabilisers.ema:  # If an EMA cannot follow, that must show before any weight moves.
            plan_update(ema)
        outcome = _adjust_in_place(given, origin, self._backend)
        if outcome.stepped:
            if given.stream is not None:
                given.stream.advance()
            self.optimizer.step()
            if self._fused is not None and Stabilisers.of(self._fused).is_guarded and self._fused.skipped:
                return outcome._replace(stepped=False)
        return outcome


class FusedStepper:
    """Hands the gradients and the settings to the optimizer, whose kernels do everything.

    A step pre-hook, or the user's own `step`, must find the unscaled mean gradient in `.grad`, and may change it. Only
    for them is it written there.
    """

    def __init__(self, optimizer: FusedOptimizer, backend: str | None) -> None:
        self.optimizer, self._backend = optimizer, backend

    @property
    def needs_grad_attribute(self) -> bool:
        return is_observed(self.optimizer, FusedOptimizer.step)

    def stabilisers(self, own: Stabilisers) -> Stabilisers:
        return _joined(own, self.optimizer)

    def noise_stream(self) -> NoiseStream | None:
        return noise_stream_of(self.optimizer)

    def step(self, given: StepInput, origin: Origin) -> Outcome:
        optimizer, known_finite, stabilisers = self.optimizer, origin.known_finite, given.stabilisers
        if self.needs_grad_attribute:
            if (overflow := self._unscale_for_hooks(given, origin)) is not None:
                record(optimizer, overflow.norms)
                return overflow
            given, known_finite = given._replace(grads=None, scale=1.0), False  # A hook may write anything.
        fused = tuple(filter(is_beside_model, stabilisers.ema))  # The kernel cannot reach averages on another device.
        step_on(optimizer, given._replace(stabilisers=stabilisers._replace(ema=fused)))
        norms = Norms(optimizer.grad_norm, optimizer.grad_norms)
        if stabilisers.is_guarded:
            stepped = not optimizer.skipped.item()
            return Outcome(norms, stepped, not stepped and not is_finite_on_host(norms.total), fused)
        stepped = known_finite or is_finite_on_host(norms.total)
        return Outcome(norms, stepped, not stepped, fused)

    def _unscale_for_hooks(self, given: StepInput, origin: Origin) -> Outcome | None:
        """Returns the outcome if the norm is not finite. As with a stock optimizer, the hooks must not run then.

        A hook that replaces infinities would otherwise hide every overflow from the loss scale.
        """
        assert given.grads is not None
        if origin.loss_scale is None and distributed.any_dtensor(given.grads):
            # The norm of shards is a collective, which would hang if only some ranks have a hook, say for logging.
            # No scale has to be taken out here: the factor is 1, or 0 for a weight of 0.
            if isinstance(given.scale, Tensor):
                Gradients(given.grads, self._backend, write=True).adjust_(Adjustment(None, math.inf, given.scale))
            return None
        outcome = _adjust_in_place(given._replace(stabilisers=Stabilisers(), stream=None), origin, self._backend)
        return outcome if outcome.overflow else None


def _joined(own: Stabilisers, optimizer: FusedOptimizer) -> Stabilisers:
    theirs = {name: value for name, value in Stabilisers.of(optimizer)._asdict().items() if _is_on(value)}
    if twice := [name for name in theirs if _is_on(getattr(own, name))]:
        raise ValueError(f"{twice[0]} is set on both the optimizer and the step; set it on one of them")
    return own._replace(**theirs)


def _adjust_in_place(given: StepInput, origin: Origin, backend: str | None) -> Outcome:
    """Unscale, clip and add noise in `.grad`. The outcome is `stepped` if the optimizer should now step."""
    grads, scale, stabilisers, stream = given
    assert grads is not None
    gradients = Gradients(grads, backend, write=True, noisy=stream is not None)
    norms = gradients.norms(2.0, scale)
    noise = None if stream is None else gradients.noise(stabilisers.noise_std, stream)
    adjustment = adjustment_for(norms, scale, stabilisers, noise)
    gate: Any = adjustment.norm
    gradients.adjust_(adjustment)  # does nothing if the gate is not finite
    if origin.loss_scale is not None and origin.loss_scale < 1:  # Unscaling has enlarged them, perhaps too far.
        after = Gradients(grads, backend).norm(2.0)
        total, gate = (torch.where(is_finite(after), norm, after) for norm in (norms.total, gate))
        norms = norms._replace(total=total)
    elif origin.known_finite and not stabilisers.is_guarded and not _has_float16(grads):
        return Outcome(norms, True, False)  # Only float16 can be too narrow for a mean that is finite in float32.
    if is_finite_on_host(gate):
        return Outcome(norms, True, False)
    return Outcome(norms, False, not (stabilisers.is_guarded and is_finite_on_host(norms.total)))


def _has_float16(grads: Column) -> bool:
    return any(g is not None and g.dtype is torch.float16 for g in grads)


def _is_on(option: Any) -> bool:
    return bool(option) if isinstance(option, tuple) else option is not None and not checks.is_zero(option)
