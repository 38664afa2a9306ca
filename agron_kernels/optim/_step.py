"""One step of a fused optimizer: gather and check all tensors, measure the norm, and only then write."""

from __future__ import annotations

import functools
import math
from collections.abc import MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.protocol import Adjustment, Backend, Batch, Column, GroupSettings, Step
from .._backends.reference.lists import p_norm
from .._core import distributed
from .._core.scalars import place, widen
from .._core.tensor_lists import Plan, Scan, Signature, gradients_of
from ..clip._gradients import Gradients, is_finite
from ..ema._ema import plan_update
from ._handover import StepInput
from ._hyperparameters import placed
from ._parameters import Parameters
from ._storage import Float32Storage


class Setup(NamedTuple):
    """The optimizer as one step sees it."""

    rule: str
    storage: Float32Storage
    parameters: Parameters
    state: MutableMapping[Tensor, Any]  # a step renews the state of a parameter that was moved, cast or unfrozen
    settings: GroupSettings
    backend: str | None
    found_inf: Any  # from a GradScaler, which may have seen an overflow elsewhere; None without one
    partition: Any  # the process group whose ranks each step other parameters, or None


def take_step(setup: Setup, given: StepInput) -> Tensor:
    """Step, unless the gradients' norm is not finite. Returns that norm."""
    parameters, (grads, scale, stabilisers, stream) = setup.parameters, given
    if grads is None:
        grads = gradients_of(parameters.tensors)
    if parameters.is_sharded:
        grads = distributed.aligned(grads, parameters.tensors)

    ema_update = None if stabilisers.ema is None else plan_update(stabilisers.ema, parameters.tensors)
    averages = (None,) * len(grads) if ema_update is None else ema_update.averages
    plan = _plan(setup, grads, averages, noisy=stream is not None)
    if ema_update is not None and plan.entries < len(grads):
        ema_update.take_back(i for i, grad in enumerate(grads) if grad is None)

    # The norm shares the step's scan and tables, unless some gradient needs summing, copying or counting apart.
    gradients = Gradients(grads, setup.backend, plan=plan if plan.is_regular and not parameters.is_sharded else None)
    norm = _norm(setup, gradients, scale)
    noise = None if stream is None or gradients.device is None else gradients.noise(stabilisers.noise_std, stream)
    adjustment = Adjustment(norm, stabilisers.limit, scale, math.inf, noise)

    # The last kernel also advances the counts of the EMA and of the noise stream, if they lie on its device.
    counters = [None if ema_update is None else ema_update.counter, None if noise is None else noise.step]
    last_device = plan.parts[-1].device if plan.parts else None
    ema_counted, noise_counted = fused = [isinstance(c, Tensor) and c.device == last_device for c in counters]
    ema_weight, launches = 0.0 if ema_update is None else ema_update.weight, []
    for part in plan.parts:
        own: Any = [c for c, counted in zip(counters, fused, strict=True) if counted and part is plan.parts[-1]]
        step = Step(setup.rule, placed(setup.settings, part.device), place(ema_weight, part.device), own)
        launches.append((part, functools.partial(_launch, place(adjustment, part.device), step)))

    for part, launch in launches:
        plan.update_part(part, launch)
    if ema_update is not None:
        ema_update.finish(functools.partial(is_finite, norm), counted=ema_counted)
    if stream is not None and noise is not None and not noise_counted:
        stream.advance(is_finite(norm))
    if parameters.is_sharded:
        pairs = zip(grads, parameters.tensors, averages, strict=True)
        distributed.mark_written(t for grad, *written in pairs if grad is not None for t in written)
    return norm


def _launch(adjustment: Adjustment, step: Step, backend: Backend, batch: Batch) -> None:
    backend.step_(batch, adjustment, step)


def _norm(setup: Setup, gradients: Gradients, scale: Any) -> Tensor:
    norm = zero_norm(setup.parameters) if gradients.device is None else gradients.norm(2.0, scale)
    if setup.found_inf is not None:
        norm = torch.where(torch.as_tensor(setup.found_inf, device=norm.device).reshape(()) > 0, math.inf, norm)
    if setup.partition is not None:
        wide: Any = widen(norm)
        norm = p_norm(distributed.gather(wide, setup.partition), 2.0).to(norm.dtype)
    return norm


def zero_norm(parameters: Parameters) -> Tensor:
    return torch.zeros((), dtype=torch.float32, device=parameters.tensors[0].device if parameters.tensors else None)


@functools.cache
def _column_names(keys: tuple[str, ...]) -> tuple[str, ...]:
    return "the gradient of {}", "{}", *(f"{key} of {{}}" for key in keys), "the average of {}"


def _plan(setup: Setup, grads: Column, averages: Column, noisy: bool) -> Plan:
    parameters, storage = setup.parameters, setup.storage
    names = _column_names(storage.keys)
    signature = Signature(names, (False, *[True] * (len(names) - 1)), noisy, label=parameters.label)

    def scan() -> Scan:
        *state, counts = parameters.gather(setup.state, (*storage.keys, "step"))
        columns = [grads, parameters.tensors, *state, averages]
        if parameters.is_sharded:
            columns = [list(map(distributed.local, column)) for column in columns]
        return Scan(columns, signature, counts)

    found = scan()
    kinds = [kind for table in found.tables for kind in table.kinds()]
    if all(storage.suits_kernels(kind[1:-1]) and kind[-1] <= 0 for kind in kinds):  # an average is None or float32
        suspects = found.odd
    else:
        suspects = [i for i, grad in enumerate(grads) if grad is not None]
    if suspects and _renew_state(setup, suspects, averages):
        found = scan()
    return found.plan(setup.backend)


def _renew_state(setup: Setup, positions: list[int], averages: Column) -> bool:
    """Give these parameters a state that fits them, with the values that they had. Returns whether any needed one."""
    renewed = False
    for i in positions:
        p, name, average = setup.parameters.tensors[i], setup.parameters.label(i), averages[i]
        if isinstance(average, Tensor) and average.element_size() < 4:
            raise TypeError(f"the average of {name} was cast to 16 bits, but must be float32")
        if not setup.storage.fits(name, state := setup.state.get(p, {}), p):
            setup.state[p], renewed = setup.storage.made_for(p, state), True
    return renewed
