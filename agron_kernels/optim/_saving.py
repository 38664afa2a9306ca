"""The saved form of a fused optimizer: PyTorch's layout with a version, and its helpers' states in the first group.

The helpers are the noise stream, `skip` and `clip`. Version 2 adds compact state and the last two, and version 3 some
settings of LAMB and Muon. A state has the least version that holds it, so that earlier releases read what they can.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import checks, distributed, memory
from ..clip._noise import NoiseStream
from . import _storage
from ._forms import Form, State, all_keys, scales_key, slots_in
from ._guarding import STATE_KEYS, plan_guard_loads, saved_guards
from ._hyperparameters import drop_step_options
from ._rule import Group, Rule

VERSION = 3

_WORDS, _MOMENTUM = "residual_int16", "momentum_buffer"
_HELPERS = "_loaded_helpers"  # the key under which `Helpers` pass through PyTorch's `load_state_dict`


class Helpers(NamedTuple):
    """What a load changes besides the state and the groups. PyTorch makes a deep copy of it on the way."""

    stream: NoiseStream | None = None
    guards: Mapping[str, Any] = {}


def note_helpers(groups: Sequence[dict[str, Any]], stream: NoiseStream | None, guards: Mapping[str, Any]) -> None:
    """Write these states into the first group. A distributed checkpoint keeps only keys that the live groups have."""
    for key in STATE_KEYS.values():
        groups[0].pop(key, None)
    groups[0].update(guards)
    if stream is not None:
        noise = stream.state_dict()
        groups[0].update(noise_key=noise["key"], noise_count=noise["count"])


def take_helpers(groups: Sequence[dict[str, Any]]) -> Helpers:
    """What `Loader.converted` has put into these groups, if anything."""
    return groups[0].pop(_HELPERS, Helpers()) if groups else Helpers()


def version_of(groups: Sequence[Group]) -> int:
    if any(map(_riders, groups)):
        return 3
    return 2 if any(key in group for group in groups for key in ("state_dtype", *STATE_KEYS.values())) else 1


def remark(text: str) -> dict[str, Any]:
    """A value for a key that a saved state needs, but that checkpoints on disk lack. It counts as true.

    A distributed checkpoint must have every leaf of the state into which it is loaded. A nest of dictionaries has no
    leaf, and so is neither stored nor loaded.
    """
    return {text: {}}


def pack_settings(group: Group, keys: Sequence[str]) -> dict[str, Any]:
    """The saved form of a group with settings that checkpoints on disk lack: they ride as a third item of "betas".

    That is one leaf in every checkpoint, so a load replaces it with or without them, and a reader that knows nothing of
    them refuses it. The keys stay, since PyTorch's flattened layout looks up each key of the live group.
    """
    riders = {key: group[key] for key in keys if key in group}
    stubs = {key: remark('in "betas"') if value else {} for key, value in riders.items()}
    return {**group, **stubs, "betas": (*group["betas"], riders)} if riders else dict(group)


def unpack_settings(group: Group, keys: Sequence[str]) -> dict[str, Any]:
    """Undoes `pack_settings`. A setting that the checkpoint lacked is left out."""
    plain = {key: value for key, value in group.items() if not (key in keys and isinstance(value, Mapping))}
    riders = _riders(group)
    return {**riders, **plain, "betas": tuple(group["betas"][:2])} if riders and riders.keys() <= set(keys) else plain


def _riders(group: Group) -> Mapping[str, Any]:
    match group.get("betas"):
        case (_, _, Mapping() as riders):
            return riders
    return {}


def as_saved(state: Any) -> Any:
    """The saved form of one parameter's state, which shares its tensors.

    An int16 residual is viewed as int8, with a last dimension of 2: a checkpoint may have to gather its tensors, and
    neither NCCL nor gloo can send int16. PyTorch's SGD and Muon would take a missing buffer for a momentum of 0, so
    an 8-bit one leaves something in its place on which their step raises.
    """
    if not isinstance(state, Mapping):
        return state
    whole: Any = state.get(_WORDS)
    if getattr(whole, "dtype", None) is torch.int16:
        pairs = distributed.local(whole).unsqueeze(-1).view(torch.int8)
        state = {**state, _WORDS: distributed.like(whole, pairs, shape=torch.Size((*whole.shape, 2)))}
    if f"{_MOMENTUM}_codes" in state:
        state = {
            _MOMENTUM: remark('in 8 bits; to convert it, load it into agron_kernels with state_dtype="float32"'),
            **state,
        }
    return state


def as_live(name: str, state: State, p: Tensor) -> State:
    """Undoes `as_saved`. A state that needs no change is returned itself."""
    if f"{_MOMENTUM}_codes" in state and isinstance(state.get(_MOMENTUM), Mapping):
        state = {key: value for key, value in state.items() if key != _MOMENTUM}
    whole: Any = state.get(_WORDS)
    if getattr(whole, "dtype", None) is not torch.int8 or whole.shape[-1:] != (2,):
        return state
    _check_tensor(f"{_WORDS} of {name}", whole, p)
    words = distributed.local(whole).contiguous().view(torch.int16).squeeze(-1)
    return {**state, _WORDS: distributed.like(whole, words, shape=whole.shape[:-1])}


def needs_state(p: Tensor) -> bool:
    return p.requires_grad and not torch.nn.parameter.is_lazy(p)


class Loader(NamedTuple):
    optimizer: Any
    rule: Rule
    check_group: Callable[[Group], None]
    loaded_group: Callable[[dict[str, Any], bool], dict[str, Any]]

    @property
    def owner(self) -> str:
        return type(self.optimizer).__name__

    def converted(self, saved: Any, stream: NoiseStream | None) -> dict[str, Any]:
        """Check a saved state and allocate all of the new one, in a form that PyTorch's base class takes as it is.

        The base class would round the state to each parameter's dtype. It leaves state alone whose key is not one of
        the saved indices, so here the keys are the parameters themselves.
        """
        checks.state(self.owner, saved, VERSION, ("state", "param_groups"))
        checks.instance('the saved "state"', saved["state"], Mapping)
        own_groups = self.optimizer.param_groups
        groups = self._checked_groups(saved["param_groups"], own_groups, is_ours="version" in saved)
        key, count = groups[0].pop("noise_key", None), groups[0].pop("noise_count", 0)
        if key is not None:
            stream = NoiseStream.from_state({"key": key, "count": count}, replacing=stream)

        found = []
        for k, (group, own) in enumerate(zip(groups, own_groups, strict=True)):
            for i, (index, p) in enumerate(zip(group["params"], own["params"], strict=True)):
                name = own["param_names"][i] if "param_names" in own else f"param_groups[{k}]['params'][{i}]"
                state = saved["state"].get(index, {})
                checks.instance(f"the saved state of {name}", state, Mapping)
                if state := as_live(name, state, p):
                    self._check_state(name, state, group, p)
                    if self.rule.shaping not in saved["param_groups"][k]:
                        self._check_all_kept(name, state, group, p)
                if state or needs_state(p):
                    found.append((group, p, state))
        made: dict[Any, Any] = {p: self._made_for(group, p, state) for group, p, state in found}
        indices = {index for group in groups for index in group["params"]}
        made |= {key: value for key, value in saved["state"].items() if isinstance(key, str) and key not in indices}

        guards = saved_guards(self.optimizer) | {key: groups[0][key] for key in STATE_KEYS.values() if key in groups[0]}
        plan_guard_loads(self.optimizer, guards)  # raises for a state that a guard refuses
        note_helpers(groups, stream, guards)
        groups[0][_HELPERS] = Helpers(stream, guards)
        return {"state": made, "param_groups": groups}

    def _made_for(self, group: Group, p: Tensor, saved: State) -> dict[str, Any]:
        """As in PyTorch, a tensor that a subclass has added to the state goes to the device of its parameter."""
        state = _storage.made_for(self.rule, group, p, saved)
        if self.rule.slots[0].optional and _has_momentum(saved):  # PyTorch's SGD hands a count back as it got it.
            state["step"].clamp_(min=1)
        for key, value in saved.items():
            if state.get(key) is value and isinstance(value, Tensor):
                state[key] = value.to(p.device, copy=True)
        return state

    def _checked_groups(self, saved: Any, own_groups: Sequence[dict[str, Any]], is_ours: bool) -> list[dict[str, Any]]:
        checks.instance('the saved "param_groups"', saved, Sequence)
        for group in saved:
            checks.state(self.owner, group, VERSION, ["params"])
            if not isinstance(group["params"], list | tuple) or not all(
                isinstance(i, int | str) for i in group["params"]
            ):
                raise TypeError('"params" of a saved group must be a list of indices or names')
        sizes = [[len(group["params"]) for group in side] for side in (saved, own_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"the saved state has parameter groups of sizes {sizes[0]}, this optimizer of {sizes[1]}")
        groups = []
        for group, own in zip(saved, own_groups, strict=True):
            group = self.loaded_group(dict(group), is_ours)
            drop_step_options([group])
            merged = {key: own[key] for key in self.rule.own_keys if key in own} | dict(group)
            merged.pop("state_dtype", None)  # The state is converted to the form that this optimizer was given.
            groups.append(merged | {key: own[key] for key in ["state_dtype"] if key in own})
            self.check_group(groups[-1])
        return groups

    def _check_state(self, name: str, state: State, group: Group, p: Tensor) -> None:
        """Refuse a saved state that does not fit `p`, or that would turn its weights into NaN."""
        rule, step = self.rule, state.get("step", 0)
        if isinstance(step, Tensor) and not (step.is_meta and p.is_meta):
            if step.numel() != 1 or step.is_meta or step.layout is not torch.strided:
                raise ValueError(f"the step count of {name} must be one number")
            step = step.item()
        if not isinstance(step, Tensor):
            checks.number(f"the step count of {name}", step, checks.NON_NEGATIVE)
        checks.state(f"{self.owner} for {name}", state, 1, ())
        if lost := Form.of(rule, group, p, state).lost(rule, state):
            raise ValueError(f"not a state of {self.owner} for {name}: it lacks {', '.join(map(repr, lost))}")

        optional = {slot.key for slot in rule.slots if slot.optional}  # PyTorch's SGD may save None for its buffer
        parts = {
            key: state[key] for key in all_keys(rule) if key in state and not (key in optional and state[key] is None)
        }
        for key, value in parts.items():
            _check_tensor(f"{key} of {name}", value, p)
        _storage.check_compact_parts(rule, name, state)
        squares, scales = {s.key for s in rule.slots if s.non_negative}, set(map(scales_key, rule.slots))
        for key, value in parts.items():
            if not key.endswith(("_codes", "_int16", "_int8")):
                _check_values(f"{key} of {name}", value, p, key in squares | scales, may_overflow=key in squares)
        shapes = {f"{key} of {name}": value.shape for key, value in parts.items() if key not in scales}
        checks.same_shapes("the saved state", dict.fromkeys(shapes, p.shape), shapes)

    def _check_all_kept(self, name: str, state: State, group: Group, p: Tensor) -> None:
        """Refuse moments that this optimizer's group, which decides where the saved one is silent, would throw away."""
        kept, count = Form.of(self.rule, group, p, state).slots, state.get("step", 1)
        unused = [slot.key for slot in slots_in(self.rule, state) if slot not in kept]
        if unused and not getattr(count, "is_meta", False) and count != 0:
            raise ValueError(
                f"the saved state of {name} holds {unused[0]!r}, which it has no use for here; make the groups as they "
                f"were, with the same {self.rule.shaping}"
            )


def _has_momentum(state: State) -> bool:
    buffer = distributed.local(state.get(_MOMENTUM))
    return isinstance(buffer, Tensor) and not buffer.is_meta and bool(buffer.any())


def _check_tensor(what: str, value: Any, p: Tensor) -> None:
    checks.instance(what, value, Tensor)
    if value.layout is not torch.strided or value.is_nested or (value.is_meta and not p.is_meta):
        raise TypeError(f"{what} must be a dense tensor that holds values")
    memory.check_storage(what, distributed.local(value))


def _check_values(what: str, value: Tensor, p: Tensor, non_negative: bool, may_overflow: bool) -> None:
    """A sum of squares may overflow in a healthy run. It is a divisor, so that only stops its element from moving."""
    if value.is_complex() != p.is_complex() or not (value.is_floating_point() or value.is_complex()):
        raise TypeError(f"{what} is {value.dtype}, but its parameter is {p.dtype}")
    values = distributed.local(value).detach()
    if values.is_meta or not values.numel():
        return
    low, high = (bound.item() for bound in torch.aminmax(torch.view_as_real(values) if values.is_complex() else values))
    if math.isnan(high):
        raise ValueError(f"{what} holds NaN")
    if non_negative and low < 0:
        raise ValueError(f"{what} holds a negative value")
    if not may_overflow and (math.isinf(low) or math.isinf(high)):
        raise ValueError(f"{what} holds an infinity")
