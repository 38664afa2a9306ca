"""The two ways in which `TrainStep` runs an optimizer: a fused one of this package, or a stock one."""

from __future__ import annotations

import inspect
import math
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._backends.protocol import Adjustment
from .._core import checks, distributed, torch_compat
from ..clip._gradients import Gradients, is_finite
from ..clip._noise import NoiseStream
from ..ema._ema import is_beside_model, plan_update
from ..optim._frame import FusedOptimizer
from ..optim._handover import StepInput, step_on
from ..optim._stabilisers import Stabilisers, noise_stream_of
from ._micro_batch import is_finite_on_host


class Origin(NamedTuple):
    """What is known about the gradients of a step."""

    loss_scale: float | None
    known_finite: bool  # Every micro-batch was checked, so the float32 sums are finite and need no host sync.


class Outcome(NamedTuple):
    norm: Tensor  # of the unscaled gradients, before clipping
    stepped: bool  # False if the gradients were not finite
    updated_ema: bool  # whether the optimizer has updated the EMA in the same pass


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
        """Unscale, clip, add noise and step, unless the gradients are not finite."""


def stepper_for(optimizer: torch.optim.Optimizer, backend: str | None) -> Stepper:
    return (
        FusedStepper(optimizer, backend) if isinstance(optimizer, FusedOptimizer) else StockStepper(optimizer, backend)
    )


class StockStepper:
    """Unscales, clips and adds noise in `.grad`, and then calls the optimizer."""

    needs_grad_attribute = True

    def __init__(self, optimizer: torch.optim.Optimizer, backend: str | None) -> None:
        self.optimizer, self._backend = optimizer, backend

    def stabilisers(self, own: Stabilisers) -> Stabilisers:
        return own

    def noise_stream(self) -> None:
        return None

    def step(self, given: StepInput, origin: Origin) -> Outcome:
        if given.stabilisers.ema is not None:  # If the EMA cannot follow, that must show before any weight moves.
            plan_update(given.stabilisers.ema)
        norm, finite = _adjust_in_place(given, origin, self._backend)
        if finite:
            if given.stream is not None:
                given.stream.advance()
            self.optimizer.step()
        return Outcome(norm, finite, updated_ema=False)


class FusedStepper:
    """Hands the gradients and the settings to the optimizer, whose kernels do everything.

    A step pre-hook, or the `step` of a subclass, must find the unscaled mean gradient in `.grad`, and may change it.
    Only for them is it written there.
    """

    def __init__(self, optimizer: FusedOptimizer, backend: str | None) -> None:
        self.optimizer, self._backend = optimizer, backend

    @property
    def needs_grad_attribute(self) -> bool:
        overridden = inspect.unwrap(type(self.optimizer).step) is not inspect.unwrap(FusedOptimizer.step)
        return overridden or torch_compat.may_have_step_pre_hooks(self.optimizer)

    def stabilisers(self, own: Stabilisers) -> Stabilisers:
        theirs = {name: value for name, value in Stabilisers.of(self.optimizer)._asdict().items() if _is_on(value)}
        if twice := [name for name in theirs if _is_on(getattr(own, name))]:
            raise ValueError(f"{twice[0]} is set on both the optimizer and the step; set it on one of them")
        return own._replace(**theirs)

    def noise_stream(self) -> NoiseStream | None:
        return noise_stream_of(self.optimizer)

    def step(self, given: StepInput, origin: Origin) -> Outcome:
        known_finite, ema = origin.known_finite, given.stabilisers.ema
        if self.needs_grad_attribute:
            if (overflow := self._unscale_for_hooks(given, origin)) is not None:
                self.optimizer.grad_norm = overflow
                return Outcome(overflow, stepped=False, updated_ema=False)
            given, known_finite = given._replace(grads=None, scale=1.0), False  # A hook may write anything.
        if ema is not None and not is_beside_model(ema):  # The kernel cannot reach averages on another device.
            given = given._replace(stabilisers=given.stabilisers._replace(ema=None))
        step_on(self.optimizer, given)
        norm = self.optimizer.grad_norm
        return Outcome(norm, known_finite or is_finite_on_host(norm), updated_ema=given.stabilisers.ema is not None)

    def _unscale_for_hooks(self, given: StepInput, origin: Origin) -> Tensor | None:
        """Returns the norm if it is not finite. As with a stock optimizer, the hooks must not run then.

        A hook that replaces infinities would otherwise hide every overflow from the loss scale.
        """
        assert given.grads is not None
        if origin.loss_scale is None and distributed.any_dtensor(given.grads):
            # The norm of shards is a collective, which would hang if only some ranks have a hook, say for logging.
            # No scale has to be taken out here: the factor is 1, or 0 for a weight of 0.
            if isinstance(given.scale, Tensor):
                Gradients(given.grads, self._backend, write=True).adjust_(Adjustment(None, math.inf, given.scale))
            return None
        only_unscale = given._replace(stabilisers=Stabilisers(None, 0.0, None), stream=None)
        norm, finite = _adjust_in_place(only_unscale, origin, self._backend)
        return None if finite else norm


def _adjust_in_place(given: StepInput, origin: Origin, backend: str | None) -> tuple[Tensor, bool]:
    """Unscale, clip and add noise in `.grad`. Returns the norm, and whether the gradients are finite afterwards."""
    grads, scale, stabilisers, stream = given
    assert grads is not None
    gradients = Gradients(grads, backend, write=True, noisy=stream is not None)
    norm = gradients.norm(2.0, scale)
    noise = None if stream is None else gradients.noise(stabilisers.noise_std, stream)
    gradients.adjust_(Adjustment(norm, stabilisers.limit, scale, noise=noise))  # does nothing if the norm is not finite
    if origin.loss_scale is not None and origin.loss_scale < 1:  # Unscaling has enlarged them, perhaps too far.
        after = Gradients(grads, backend).norm(2.0)
        norm = torch.where(is_finite(after), norm, after)
    elif origin.known_finite and not any(g is not None and g.dtype is torch.float16 for g in grads):
        return norm, True  # Only float16 can be too narrow for a mean that is finite in float32.
    return norm, is_finite_on_host(norm)


def _is_on(option: Any) -> bool:
    return option is not None and not checks.is_zero(option)
