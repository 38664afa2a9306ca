"""Guards against gradient spikes. Each is a function of norms that a step has anyway, and keeps a little state.

They are written in tensor operations that change their state in place, so they need no host sync and can be part of a
CUDA graph. They save their vectors as JSON text, because a distributed checkpoint cannot load a tensor or a list into
one of another length.
"""

from __future__ import annotations

import json
import math
import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import widest_dtype
from .._core import checks
from .._core.fixed import FixedSettings

_WARMUP_RATE = 0.2  # A level then forgets its start within the warm-up, whatever the first gradient was.
_LEAST_EXCESS = 0.6  # A level falls slowly, so that tiny norms between the usual ones do not drag it down.
_LARGEST_EXCESS = 1e30


class _Guard(FixedSettings):
    """What it has learnt holds for one optimizer only."""

    _optimizer: weakref.ref[torch.optim.Optimizer] | None = None  # whose norms this gets. Copies leave it out

    def __getstate__(self) -> dict[str, Any]:
        self._follow_parameters()
        return {name: value for name, value in vars(self).items() if name not in ("_optimizer", "_tensors")}

    def _parameters(self) -> list[Tensor] | None:
        return _parameters_of(self._optimizer and self._optimizer())

    def _follow_parameters(self) -> None:
        """For a guard that keeps state for each tensor."""


class SpikeSkip(_Guard):
    """Skips a step whose gradient norm stands out from the recent ones. Give it to an optimizer as `skip`.

        skip if norm > mean + sigmas * std        of the last `window` norms before this one

    `std` is the sample standard deviation. So that one spike cannot hide the next, the largest sixteenth of the window
    counts as at most twice the largest of the rest. Skipped norms enter the window too, so a lasting rise is accepted
    once it fills more than that sixteenth. Nothing is skipped until the window is half full.

    Args:
        sigmas: how many standard deviations above the mean a spike begins.
        window: how many norms it remembers, at least 4. A norm that is 0 or not finite is not remembered.

    Example:
        >>> skip = ak.SpikeSkip(window=4)
        >>> [bool(skip(torch.tensor(norm))) for norm in (1.0, 1.2, 1.1, 9.0)]
        [False, False, False, True]
    """

    _fixed = ("sigmas", "window")

    def __init__(self, sigmas: float = 6.0, window: int = 128) -> None:
        self._sigmas = checks.number("sigmas", sigmas, checks.POSITIVE)
        self._norms = _vector([math.nan] * checks.integer("window", window, 4))  # the newest last; NaN is no norm yet

    def __call__(self, norm: Tensor) -> Tensor:
        """Whether this 0-d norm is a spike, as a 0-d boolean. One that is not finite is none."""
        _check_norms("norm", norm, dimensions=0)
        self._norms = norms = _beside(norm, self._norms)
        norm, window = norm.detach().to(norms.dtype), len(norms)
        counts, count = (norm > 0) & (norm < math.inf), (norms == norms).sum()
        cap = 2 * norms.nan_to_num(0.0).topk(max(1, window // 16) + 1).values[-1]
        gaps = norm - norms.minimum(cap)  # exactly 0 for a constant norm, which a rounded mean would not give
        lead = gaps.nansum() / count
        spread = ((gaps - lead).square().nansum() / (count - 1)).sqrt()
        is_spike = counts & (count >= window // 2) & (lead > self._sigmas * spread)
        torch.where(counts, torch.cat([norms[1:], norm[None]]), norms, out=norms)
        return is_spike

    def state_dict(self) -> dict[str, Any]:
        """The remembered norms as JSON text, oldest first."""
        norms = [norm for norm in self._norms.tolist() if not math.isnan(norm)]
        return {"version": 1, "norms": json.dumps(norms)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned, for any `window`."""
        checks.state("SpikeSkip", state, 1, ["norms"])
        window = len(self._norms)
        self._norms = _vector(([math.nan] * window + _saved_numbers("norms", state["norms"]))[-window:])


class AdaGC(_Guard):
    """Clips each tensor's gradient to a little above its own usual norm. Give it to an optimizer as `clip`.

        factor = min(1, ratio * level / norm)
        level = level * max(norm / level, 0.6) ** (1 - decay)

    The level is a moving average of the logarithm of the unclipped norm. At the defaults, a lone 100-fold spike lifts
    it by 10%, and a lasting rise of any size is accepted within 400 steps. The paper's level averages the clipped
    norms, from the least of the warm-up. That grows by 0.1% a step at most, and so stalls tensors that start at 0.

    Each tensor has its own warm-up, which begins with its first gradient. It is not clipped then, and its level moves
    with a `decay` of at most 0.8. A gradient that is zero or missing changes nothing.

    Args:
        ratio: how far above its level a norm may be, at least 1.
        decay: how much of a level each step keeps.
        warmup_steps: the length of the warm-up, in which `max_norm` is the only clip.

    Example:
        >>> clip = ak.AdaGC(ratio=2.0, warmup_steps=1)
        >>> clip(torch.tensor([1.0, 1.0]))
        tensor([1., 1.])
        >>> clip(torch.tensor([1.5, 8.0]))
        tensor([1.0000, 0.2500])
    """

    _fixed = ("ratio", "decay", "warmup_steps")

    _tensors: list[Tensor] | None = None  # the parameter of each level. Copies leave them out

    def __init__(self, ratio: float = 1.05, decay: float = 0.98, warmup_steps: int = 100) -> None:
        self._ratio = checks.number("ratio", ratio, checks.Interval(1.0, math.inf, "[)"))
        self._decay = checks.number("decay", decay, checks.UNIT)
        self._warmup_steps = checks.integer("warmup_steps", warmup_steps, 0)
        self._levels, self._steps = _vector([]), _vector([])  # both 0 before a tensor's first gradient

    def __call__(self, norms: Tensor) -> Tensor:
        """The factor for each of these norms. If any is not finite, all factors are 1 and the state stays."""
        _check_norms("norms", norms, dimensions=1)
        self._follow_parameters()
        if (known := len(self._levels)) > len(norms):
            raise ValueError(f"this AdaGC has levels for {known} tensors, but got {len(norms)} norms")
        if known < len(norms):
            self._rearrange([*range(known), *[-1] * (len(norms) - known)], self._tensors)
        levels, steps = _beside(norms, self._levels), _beside(norms, self._steps)
        vars(self).update(_levels=levels, _steps=steps)

        sizes, rate = norms.detach().to(levels.dtype), 1 - self._decay
        counts, is_early = (sizes > 0) & (sizes.sum() < math.inf), steps < self._warmup_steps
        old = torch.where(levels > 0, levels, sizes)
        excess = sizes / old
        factors = torch.where(counts > is_early, self._ratio / excess, 1).clamp(max=1)
        excess = excess.clamp(_LEAST_EXCESS, _LARGEST_EXCESS)
        growth = torch.where(is_early, excess ** max(rate, _WARMUP_RATE), excess**rate)
        torch.where(counts, old * growth, levels, out=levels)
        steps += counts
        return factors.to(norms.dtype)

    def state_dict(self) -> dict[str, Any]:
        """The levels as JSON text, and their counts of steps: one number if all agree, and in version 2 each."""
        self._follow_parameters()
        levels, steps = json.dumps(self._levels.tolist()), list(map(int, self._steps.tolist()))
        if len(set(steps) - {0}) > 1:
            return {"version": 2, "levels": levels, "steps": json.dumps(steps)}
        return {"version": 1, "levels": levels, "steps": max(steps, default=0)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned."""
        checks.state("AdaGC", state, 2, ["levels", "steps"])
        levels = _saved_numbers("levels", state["levels"])
        if state.get("version") == 2:
            steps = _saved_numbers("steps", state["steps"])
        else:
            steps = [checks.integer("steps", state["steps"], 0) * (level > 0) for level in levels]
        if len(steps) != len(levels):
            raise ValueError(f"this state of AdaGC has {len(levels)} levels, but {len(steps)} counts of steps")
        vars(self).update(_levels=_vector(levels), _steps=_vector(steps), _tensors=self._parameters())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with torch.inference_mode(False):  # A pickle may hold one count for all levels, and inference tensors.
            self._levels, self._steps = self._levels.clone(), self._steps * (self._levels > 0)

    def _follow_parameters(self) -> None:
        """Keep each level with its tensor when parameters are added, removed or reordered."""
        old, new = self._tensors, self._parameters()
        if new is None or (old is not None and len(old) == len(new) and all(map(operator.is_, old, new))):
            return
        if old is not None and len(self._levels):
            positions = dict(zip(map(id, old), range(len(self._levels)), strict=False))
            self._rearrange([positions.get(id(p), -1) for p in new], new)
        self._tensors = new

    def _rearrange(self, positions: list[int], tensors: list[Tensor] | None) -> None:
        """Take the state of each tensor from this old position. -1 starts afresh."""
        with torch.inference_mode(False):
            index = _beside(self._levels, _vector(positions)).long()
            levels, steps = (torch.cat([t, t.new_zeros(1)])[index] for t in (self._levels, self._steps))
        vars(self).update(_levels=levels, _steps=steps, _tensors=tensors)


def has_history(guard: Any) -> bool:
    """Whether this is one of the two guards above, and has seen a norm or loaded one."""
    if isinstance(guard, SpikeSkip):
        return not guard._norms.isnan().all()
    return isinstance(guard, AdaGC) and bool(guard._steps.any())


def attach(optimizer: torch.optim.Optimizer, *guards: Any) -> None:
    """Tell the guards above that their norms are those of this optimizer's parameters from now on."""
    for guard in guards:
        if isinstance(guard, _Guard):
            guard._follow_parameters()
            guard._optimizer = weakref.ref(optimizer)
            guard._follow_parameters()


def require_attached(optimizer: torch.optim.Optimizer, *guards: Any) -> None:
    """Refuse a guard that has since been given to an optimizer of other parameters, whose norms it now follows."""
    for guard in guards:
        if isinstance(guard, _Guard) and not (guard._optimizer and guard._optimizer() is optimizer):
            others = set(map(id, guard._parameters() or ()))
            if others and others.isdisjoint(map(id, _parameters_of(optimizer) or ())):
                raise ValueError(f"there is one {type(guard).__name__} for two optimizers; give each its own")
            attach(optimizer, guard)


def _parameters_of(optimizer: Any) -> list[Tensor] | None:
    """None also for an optimizer that is still being built or unpickled."""
    groups = getattr(optimizer, "param_groups", None)
    return None if groups is None else [p for group in groups for p in group["params"]]


def _vector(values: Sequence[float]) -> Tensor:
    with torch.inference_mode(False):  # It is changed in place in later calls.
        return torch.tensor(values, dtype=torch.float64, device="cpu")


def _beside(norms: Tensor, state: Tensor) -> Tensor:
    if state.device == norms.device:
        return state
    if norms.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph would reset the state of skip or clip on every replay; take a step first")
    with torch.inference_mode(False):
        return state.to(norms.device, widest_dtype(norms.device), non_blocking=state.is_cpu)


def _check_norms(name: str, value: Any, dimensions: int) -> None:
    checks.instance(name, value, Tensor)
    if value.ndim != dimensions or not value.is_floating_point():
        raise ValueError(
            f"{name} must be a {dimensions}-d floating-point tensor, got {value.dtype} {list(value.shape)}"
        )


def _saved_numbers(name: str, text: Any) -> list[float]:
    checks.instance(name, text, str)
    checks.instance(name, values := json.loads(text), list)
    return [checks.number(f"{name}[{i}]", value, checks.NON_NEGATIVE) for i, value in enumerate(values)]
