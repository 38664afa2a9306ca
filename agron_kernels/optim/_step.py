"""One step of a fused optimizer: gather and check all tensors, measure the norms, and only then write."""

from __future__ import annotations

import math
from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.protocol import MOST_AVERAGES, Adjustment, GroupSettings, Step
from .._backends.reference.lists import p_norm
from .._core import distributed
from .._core.scalars import place, place_all, widen
from .._core.tensor_lists import Plan, gradients_of
from ..clip._gradients import Gradients, Norms, is_finite
from ..clip._noise import NoiseStream
from ..ema._ema import plan_update, require_follows
from ..ema._update import Update
from ._columns import Columns
from ._guarding import adjustment_for
from ._handover import StepInput
from ._hyperparameters import placed
from ._parameters import Parameters
from ._rule import Group, Preview, Rule


class Setup(NamedTuple):
    """The optimizer as one step sees it."""

    rule: Rule
    columns: Columns
    groups: Sequence[Group]
    state: MutableMapping[Tensor, Any]  # a step renews the state of a parameter that was moved, cast or unfrozen
    settings: GroupSettings
    backend: str | None
    found_inf: Any  # from a GradScaler, which may have seen an overflow elsewhere; None without one
    partition: Any  # the process group whose ranks each step other parameters, or None
    replicas: Any  # the process group whose ranks have equal gradients; None if unknown, False to share no work


def take_step(setup: Setup, given: StepInput) -> tuple[Norms, Tensor | None]:
    """Step, unless the gradients' norm is not finite or a guard objects.

    Returns the norms, and the norm of the `Adjustment`, which is finite exactly if the step was taken.
    """
    parameters, (grads, scale, stabilisers, stream) = setup.columns.parameters, given
    if grads is None:
        grads = gradients_of(parameters.tensors)
    if parameters.is_sharded:
        grads = distributed.aligned(grads, parameters.tensors)

    for ema in stabilisers.ema:
        require_follows(ema, parameters.tensors)
    # The kernel moves the first few averages. Any others get a pass of their own.
    updates, averages = [], []
    for ema in stabilisers.ema[:MOST_AVERAGES]:
        updates.append(update := plan_update(ema, parameters.tensors))
        averages.append(update.averages)
    updates += map(plan_update, stabilisers.ema[MOST_AVERAGES:])
    averages = averages or [(None,) * len(grads)]
    preview = setup.rule.preview(parameters, setup.groups, grads, setup.replicas) if setup.rule.preview else None
    directions = None if preview is None else preview.directions
    scan = setup.columns.scan(setup.groups, setup.state, grads, directions, averages, noisy=stream is not None)
    plan = scan.plan(setup.backend)
    for update in updates[:MOST_AVERAGES] if plan.entries < len(grads) else ():
        update.take_back(i for i, grad in enumerate(grads) if grad is None)

    # The norms share the step's scan and tables, unless some gradient needs summing, copying or counting apart.
    gradients = Gradients(grads, setup.backend, plan=plan if plan.is_regular and not parameters.is_sharded else None)
    norms = _norms(setup, gradients, scale)
    noise = None if stream is None or gradients.device is None else gradients.noise(stabilisers.noise_std, stream)
    if stabilisers.is_guarded and gradients.device is not None:
        adjustment = adjustment_for(norms, scale, stabilisers, noise)
    else:
        adjustment = Adjustment(norms.total, stabilisers.limit, scale, math.inf, noise)

    _write(setup, plan, adjustment, preview, updates, stream)
    if parameters.is_sharded:
        entries = zip(grads, parameters.tensors, *averages, strict=True)
        distributed.mark_written(t for grad, *written in entries if grad is not None for t in written)
    return norms, adjustment.norm


def _write(
    setup: Setup, plan: Plan, adjustment: Adjustment,
    preview: Preview | None, updates: list[Update], stream: NoiseStream | None,
) -> None:  # fmt: skip
    """Run the kernels. The last one also advances the counts of the EMAs and the noise, if those lie on its device."""
    gate, noise, last = adjustment.norm, adjustment.noise, plan.parts[-1] if plan.parts else None
    assert gate is not None
    counters: dict[Any, Tensor] = {}  # those that the kernel advances, by their owner
    weights, device = [], None if last is None else last.device
    for update in updates[:MOST_AVERAGES]:
        weights.append(update.weight)
        if (count := update.counter) is not None and count.device == device:
            counters[update] = count
    if noise is not None and isinstance(noise.step, Tensor) and noise.step.device == device:
        counters[stream] = noise.step
    rule, slots, has_directions = setup.rule.name, setup.columns.slots, bool(preview and preview.directions is not None)

    work = {}  # Placing a scalar may raise, so all of that comes before the first write.
    for part in plan.parts:
        settings, own_weights = placed(setup.settings, part.device), place_all(weights or [0.0], part.device)
        step = Step(rule, settings, slots, own_weights, [*counters.values()] if part is last else [], has_directions)
        work[part] = place(adjustment, part.device), step
    if preview and work and (norms := preview.run(plan, work)) is not None:
        work = {part: (own, step._replace(norms=norms.to(part.device))) for part, (own, step) in work.items()}

    for part, arguments in work.items():
        plan.run(part, "step_", *arguments)
    for update in updates:
        update.finish(lambda: is_finite(gate), counted=update in counters)
    if stream is not None and noise is not None and stream not in counters:
        stream.advance(is_finite(gate))


def _norms(setup: Setup, gradients: Gradients, scale: Any) -> Norms:
    norms = no_norms(setup.columns.parameters) if gradients.device is None else gradients.norms(2.0, scale)
    if setup.found_inf is None and setup.partition is None:
        return norms
    norm = norms.total
    if setup.found_inf is not None:
        norm = torch.where(torch.as_tensor(setup.found_inf, device=norm.device).reshape(()) > 0, math.inf, norm)
    if setup.partition is not None:
        wide: Any = widen(norm)
        norm = p_norm(distributed.gather(wide, setup.partition), 2.0).to(norm.dtype)
    return norms._replace(total=norm)


def no_norms(parameters: Parameters) -> Norms:
    return Norms.of_nothing(len(parameters.tensors), parameters.tensors[0].device if parameters.tensors else None)
