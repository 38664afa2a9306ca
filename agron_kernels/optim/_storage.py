"""Makes the state of one parameter, converts it from any other form, and tells whether it still fits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import BLOCK
from .._backends.reference.storage import NEAREST, Stored, converted_residual, decoded, encoded
from .._core import atomic, checks, distributed, memory
from ._forms import RESIDUALS, Form, State, all_keys, codes_dtype, codes_key, scales_key, scales_shape, slots_in
from ._rule import Group, Rule, Slot

_PIECE_ELEMENTS = 1 << 20  # A conversion has many temporaries, so it takes about this much of a tensor at a time.


def made_for(rule: Rule, group: Group, p: Tensor, old: State) -> dict[str, Any]:
    """A new state that fits `p`, with the values that `old` has. Keys that a user has added keep their objects."""
    ours = {"step", *all_keys(rule)}
    added = {key: value for key, value in old.items() if key not in ours}
    if not torch.is_inference_mode_enabled():
        return atomic.without_grad(_allocate, rule, group, p, old) | added
    with torch.inference_mode(False), torch.no_grad():  # Later steps could not write to an inference tensor.
        return _allocate(rule, group, p, old) | added


def _allocate(rule: Rule, group: Group, p: Tensor, old: State) -> dict[str, Tensor]:
    if p.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph would reset the optimizer's state on every replay; take a step first")
    form, kept = Form.of(rule, group, p, old), slots_in(rule, old)
    state = {"step": torch.zeros((), dtype=torch.float32, device=p.device)}
    # The count is that of the steps that the first slot has seen.
    if old and (not form.slots or form.slots[0] in kept):
        count = 1 if old.get("step") is None else old["step"]
        state["step"].copy_(torch.as_tensor(count, device=getattr(count, "device", "cpu")).reshape(()))

    scales = set(map(scales_key, form.slots))
    for key, dtype in form.dtypes.items():
        if key in scales:
            shard = distributed.local(p)
            state[key] = distributed.like(p, shard.new_zeros(scales_shape(shard), dtype=dtype), shape=scales_shape(p))
        else:
            state[key] = torch.zeros_like(p, dtype=dtype)
    for slot in form.slots:
        if slot in kept and _stored(old, slot).values.shape == p.shape:
            _convert_slot(_stored(state, slot), _stored(old, slot), slot)
    residuals = [next((own[key] for key in RESIDUALS if own.get(key) is not None), None) for own in (state, old)]
    if residuals[0] is not None and residuals[1] is not None and residuals[1].shape == p.shape:
        _convert_residual(residuals[0], residuals[1], distributed.local(p))
    return state


def _stored(state: State, slot: Slot) -> Stored:
    plain = state.get(slot.key)
    return Stored(state[codes_key(slot)], state[scales_key(slot)]) if plain is None else Stored(plain)


def _convert_slot(new: Stored, old: Stored, slot: Slot) -> None:
    if old.scales is not None and new.scales is None:
        shards = Stored(*map(distributed.local, old))
        old = Stored(distributed.like(old.values, decoded(shards)))
    if new.scales is None or old.scales is not None:
        for out, source in zip(new, old, strict=True):
            if out is not None:
                out.copy_(distributed.distributed_like(out, source))
    elif not new.values.is_meta:
        codes, scales = (distributed.local(t).view(-1) for t in new)
        values = distributed.local(distributed.distributed_like(new.values, old.values)).reshape(-1)
        for start in range(0, len(codes), _PIECE_ELEMENTS):
            end = start + _PIECE_ELEMENTS
            piece: Any = encoded(values[start:end].to(codes.device), codes.dtype, NEAREST, not slot.non_negative)
            codes[start:end], scales[start // BLOCK : end // BLOCK] = piece


def _convert_residual(new: Tensor, old: Tensor, weight: Tensor) -> None:
    """An integer residual counts fractions of its weight's last bit, so the conversion reads the weight."""
    old = distributed.distributed_like(new, old)
    if new.dtype == old.dtype or (new.is_floating_point() and old.is_floating_point()):
        new.copy_(old)
    elif not new.is_meta:
        new, old = distributed.local(new), distributed.local(old)
        for rows in _pieces(weight):
            new[rows] = converted_residual(weight[rows], old[rows].to(weight.device), new.dtype)


def _pieces(t: Tensor) -> Iterator[Any]:
    if t.numel() <= _PIECE_ELEMENTS:
        yield ...
    else:
        rows = math.ceil(len(t) * _PIECE_ELEMENTS / t.numel())
        yield from (slice(start, start + rows) for start in range(0, len(t), rows))


def fits(rule: Rule, group: Group, p: Tensor, state: State, name: str) -> bool:
    """False for a state that `made_for` must renew: an empty one, one of another form, or one whose parameter moved.

    Raises for a state that has lost information.
    """
    if not state:
        return False
    form = Form.of(rule, group, p, state)
    if lost := form.lost(rule, state):
        raise ValueError(f"the state of {name} lacks {lost[0]!r}; clear it to start afresh")
    found = {key: state[key] for key in all_keys(rule) if state.get(key) is not None}
    for key, t in found.items():
        checks.instance(f"{key} of {name}", t, Tensor)
    check_compact_parts(rule, name, state)
    step, shard = state.get("step"), distributed.local(p)
    if not isinstance(step, Tensor) or (step.dtype, step.numel(), step.device) != (torch.float32, 1, p.device):
        return False
    memory.check_storage(f"the step count of {name}", step)
    if found.keys() != form.dtypes.keys():
        return False
    for key, t in found.items():
        if t.dtype != form.dtypes[key] and min(t.element_size(), form.dtypes[key].itemsize) < 4:
            if "state_dtype" not in group:
                raise TypeError(f"the state of {name} was cast to 16 bits, but must be float32")
            return False
    for scales in (distributed.local(found[key]) for key in map(scales_key, form.slots) if key in found):
        if scales.device != shard.device or not scales.is_contiguous():
            return False
        memory.check_storage(f"the scales of {name}", scales)

    first = distributed.local(next(iter(found.values()), p))
    if first.shape != shard.shape:  # state that has been learned is never dropped, so the step will raise
        return bool(step > 0)
    return not memory.is_dense(shard) or memory.same_order(first, shard)


def check_compact_parts(rule: Rule, name: str, state: State) -> None:
    """Refuse integers that were cast, and scales that are not those of their codes. The parts must be tensors."""
    wanted = {key: dtype for key, dtype in RESIDUALS.items() if not dtype.is_floating_point}
    for slot in rule.slots:
        if (codes := state.get(codes_key(slot))) is not None:
            wanted |= {codes_key(slot): codes_dtype(slot), scales_key(slot): torch.float32}
            scales = state.get(scales_key(slot))
            if not codes.ndim or codes.shape[-1] % BLOCK or getattr(scales, "shape", None) != scales_shape(codes):
                raise ValueError(f"{scales_key(slot)} of {name} must hold one scale for each {BLOCK} of its codes")
    for key, dtype in wanted.items():
        if state.get(key) is not None and state[key].dtype != dtype:
            raise TypeError(f"{key} of {name} was cast to {state[key].dtype}, but must be {dtype}")
