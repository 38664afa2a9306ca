"""The two ways in which `TrainStep` runs an optimizer: a fused one of this package, or a stock one."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._backends.protocol import Adjustment
from .._core import checks
from ..clip._gradients import Gradients
from ..clip._noise import NoiseStream
from ..ema._ema import is_beside_model
from ..optim._frame import FusedOptimizer
from ..optim._handover import StepInput, step_on
from ..optim._stabilisers import Stabilisers, noise_stream_of
from ._micro_batch import is_finite_on_host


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

    def step(self, given: StepInput, known_finite: bool) -> Outcome:
        """Unscale, clip, add noise and step, unless the norm is not finite. `known_finite` saves the host sync."""


def stepper_for(optimizer: torch.optim.Optimizer, backend: str | None) -> Stepper:
    return FusedStepper(optimizer) if isinstance(optimizer, FusedOptimizer) else StockStepper(optimizer, backend)


class StockStepper:
    """Unscales, clips and adds noise in `.grad`, and then calls the optimizer."""

    needs_grad_attribute = True

    def __init__(self, optimizer: torch.optim.Optimizer, backend: str | None) -> None:
        self.optimizer, self._backend = optimizer, backend

    def stabilisers(self, own: Stabilisers) -> Stabilisers:
        return own

    def noise_stream(self) -> None:
        return None

    def step(self, given: StepInput, known_finite: bool) -> Outcome:
        grads, scale, stabilisers, stream = given
        assert grads is not None
        gradients = Gradients(grads, self._backend, write=True, noisy=stream is not None)
        norm = gradients.norm(2.0, scale)
        if stepped := known_finite or is_finite_on_host(norm):
            noise = None if stream is None else gradients.noise(stabilisers.noise_std, stream)
            gradients.adjust_(Adjustment(norm, stabilisers.limit, scale, noise=noise))
            if stream is not None:
                stream.advance()
            self.optimizer.step()
        return Outcome(norm, stepped, updated_ema=False)


class FusedStepper:
    """Hands the gradients and the settings to the optimizer, whose kernels do everything."""

    needs_grad_attribute = False

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self.optimizer = optimizer

    def stabilisers(self, own: Stabilisers) -> Stabilisers:
        theirs = {name: value for name, value in Stabilisers.of(self.optimizer)._asdict().items() if _is_on(value)}
        if twice := [name for name in theirs if _is_on(getattr(own, name))]:
            raise ValueError(f"{twice[0]} is set on both the optimizer and the step; set it on one of them")
        return own._replace(**theirs)

    def noise_stream(self) -> NoiseStream | None:
        return noise_stream_of(self.optimizer)

    def step(self, given: StepInput, known_finite: bool) -> Outcome:
        ema = given.stabilisers.ema
        if ema is not None and not is_beside_model(ema):  # The kernel cannot reach averages on another device.
            given = given._replace(stabilisers=given.stabilisers._replace(ema=None))
        step_on(self.optimizer, given)
        norm = self.optimizer.grad_norm
        return Outcome(norm, known_finite or is_finite_on_host(norm), updated_ema=given.stabilisers.ema is not None)


def _is_on(option: Any) -> bool:
    return option is not None and not checks.is_zero(option)
