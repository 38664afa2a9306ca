"""One step of a fused optimizer: gather and check all tensors, measure the norm, and only then write."""

from __future__ import annotations

import functools
import math
from collections.abc import MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.protocol import Adjustment, Column, GroupSettings, Step
from .._backends.reference.lists import p_norm
from .._core import distributed
from .._core.scalars import place, widen
from .._core.tensor_lists import Plan, Scan, Signature, gradients_of
from ..clip._gradients import Gradients, is_finite
from ..clip._noise import NoiseStream
from ..ema._ema import plan_update
from ..ema._update import Update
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

    _write(setup, plan, adjustment, ema_update, stream)
    if parameters.is_sharded:
        pairs = zip(grads, parameters.tensors, averages, strict=True)
        distributed.mark_written(t for grad, *written in pairs if grad is not None for t in written)
    return norm


def _write(
    setup: Setup, plan: Plan, adjustment: Adjustment, ema_update: Update | None, stream: NoiseStream | None
) -> None:
    """Run the kernels. The last one also advances the counts of the EMA and the noise, if those lie on its device."""
    norm, noise, last = adjustment.norm, adjustment.noise, plan.parts[-1] if plan.parts else None
    assert norm is not None
    ema_weight, ema_count = (0.0, None) if ema_update is None else (ema_update.weight, ema_update.counter)
    noise_count: Any = None if noise is None else noise.step
    counts_ema = ema_count is not None and last is not None and ema_count.device == last.device
    counts_noise = noise_count is not None and last is not None and noise_count.device == last.device
    counters: Any = [ema_count] * counts_ema + [noise_count] * counts_noise

    work = []  # Placing a scalar may raise, so all of that comes before the first write.
    for part in plan.parts:
        settings, weight = placed(setup.settings, part.device), place(ema_weight, part.device)
        step = Step(setup.rule, settings, weight, counters if part is last else ())
        work.append((part, place(adjustment, part.device), step))
    for part, own_adjustment, step in work:
        plan.run(part, "step_", own_adjustment, step)
    if ema_update is not None:
        ema_update.finish(functools.partial(is_finite, norm), counted=counts_ema)
    if stream is not None and noise is not None and not counts_noise:
        stream.advance(is_finite(norm))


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


def _plan(setup: Setup, grads: Column, averages: Column, noisy: bool) -> Plan:
    scan = _scan(setup, grads, averages, noisy)
    suspects = scan.odd
    for table in scan.tables:
        for _, *codes, average in table.kinds():
            if average > 0 or not setup.storage.suits_kernels(codes):  # an average must be None or float32
                suspects = [i for i, grad in enumerate(grads) if grad is not None]
    if suspects and _renew_state(setup, suspects, averages):
        scan = _scan(setup, grads, averages, noisy)
    return scan.plan(setup.backend)


def _scan(setup: Setup, grads: Column, averages: Column, noisy: bool) -> Scan:
    parameters, keys = setup.parameters, setup.storage.keys
    *state, counts = parameters.gather(setup.state, (*keys, "step"))
    columns = [grads, parameters.tensors, *state, averages]
    if parameters.is_sharded:
        columns = [list(map(distributed.local, column)) for column in columns]
    return Scan(columns, Signature(*_columns(keys), noisy, label=parameters.label), counts)


@functools.cache
def _columns(keys: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[bool, ...]]:
    """The name of each column, and whether it is written."""
    written = "{}", *(f"{key} of {{}}" for key in keys), "the average of {}"
    return ("the gradient of {}", *written), (False, *[True] * len(written))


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
