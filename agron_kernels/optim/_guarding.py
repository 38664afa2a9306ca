"""How a step consults its `skip` and `clip`, and how it saves them."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._backends.protocol import Adjustment, Noise, Scalar
from .._backends.reference.lists import clip_coefficient
from .._core import checks
from .._core.fixed import FixedSettings
from .._core.scalars import place
from ..clip._gradients import Norms, is_finite
from ..clip._guards import attach, has_history
from ._stabilisers import Stabilisers, check_guard

STATE_KEYS = {"skip": "skip_state", "clip": "clip_state"}


def adjustment_for(norms: Norms, scale: Scalar, stabilisers: Stabilisers, noise: Noise | None) -> Adjustment:
    """What becomes of the gradients. For a spike the adjustment's norm is infinite, so that no kernel writes."""
    gate, factors, (_, _, _, clip, skip) = norms.total, None, stabilisers
    if skip is not None:
        gate = torch.where(_checked_verdict(skip(norms.total), gate.device), math.inf, gate)
    if clip is not None and (not gate.is_cpu or is_finite(gate)):
        # On a GPU nobody knows yet whether the step is taken. If it is not, `0 * gate` tells the clip by a NaN.
        left = norms.each * (clip_coefficient(gate, place(stabilisers.limit, gate.device)) + 0 * gate)
        factors = _factors(clip(left), left)
        is_sound = is_finite(factors.sum()) & (factors.min() >= 0)
        if gate.is_cpu and not is_sound:
            raise ValueError("clip returned a factor that is negative or not finite")
        gate = gate if gate.is_cpu else torch.where(is_sound, gate, math.inf)
    return Adjustment(gate, stabilisers.limit, scale, math.inf, noise, factors)


def _checked_verdict(is_spike: Any, device: torch.device) -> Tensor:
    if isinstance(is_spike, bool | np.bool_):
        return torch.full((), bool(is_spike), device=device)
    if not isinstance(is_spike, Tensor) or is_spike.dtype is not torch.bool or is_spike.numel() != 1:
        raise TypeError(f"skip must return one boolean, got {is_spike!r}")
    return is_spike.reshape(()).to(device)


def _factors(returned: Any, norms: Tensor) -> Tensor:
    """A float32 vector. A gradient of 0 gets the factor 1, so that a clip may divide by the norms without a guard."""
    if not isinstance(returned, Tensor):
        returned = checks.number("the factor that clip returns", returned, checks.NON_NEGATIVE)
    elif returned.shape not in ((), norms.shape) or returned.is_complex():
        raise ValueError(f"clip must return one real factor or {len(norms)} of them, got shape {list(returned.shape)}")
    else:
        returned = returned.detach().to(norms.device)
    return torch.where(norms > 0, returned, torch.ones_like(norms)).float()


class GuardOwner(FixedSettings):
    """A base for classes with a `skip` and a `clip`. A loaded state of either waits until that guard is assigned."""

    _waiting: dict[str, Any]  # by the key in a saved state

    def _guarded_optimizer(self) -> Any:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if name in STATE_KEYS and (key := STATE_KEYS[name]) in (waiting := getattr(self, "_waiting", {})):
            check_guard(name, value)
            if hasattr(value, "load_state_dict") and not has_history(value):
                try:
                    copy.deepcopy(value).load_state_dict(waiting[key])
                except (ValueError, TypeError, KeyError) as error:
                    raise ValueError(
                        f"the loaded state is another {name}'s; to drop it, first set {name} = None"
                    ) from error
                attach(self._guarded_optimizer(), value)
                value.load_state_dict(waiting[key])
            self._waiting = {other: state for other, state in waiting.items() if other != key}
        super().__setattr__(name, value)
        if name in STATE_KEYS:
            attach(self._guarded_optimizer(), value)


def saved_guards(owner: Any) -> dict[str, Any]:
    """The states of `owner.skip` and `owner.clip`, for those that have one, and any that waits for its guard."""
    guards = {key: getattr(owner, name) for name, key in STATE_KEYS.items()}
    states = {key: guard.state_dict() for key, guard in guards.items() if hasattr(guard, "state_dict")}
    return copy.deepcopy(owner._waiting | states)


def plan_guard_loads(owner: Any, saved: Mapping[str, Any]) -> list[Callable[[], object]]:
    """Try the saved states on copies of the guards, and return the functions that load them."""
    loads: list[Callable[[], object]] = []
    waiting = {}
    for name, key in STATE_KEYS.items():
        if key in saved and (guard := getattr(owner, name)) is None:
            waiting[key] = copy.deepcopy(saved[key])
        elif key in saved and hasattr(guard, "load_state_dict"):
            copy.deepcopy(guard).load_state_dict(saved[key])
            loads.append(functools.partial(guard.load_state_dict, saved[key]))
    if waiting:
        loads.append(functools.partial(setattr, owner, "_waiting", owner._waiting | waiting))
    return loads
