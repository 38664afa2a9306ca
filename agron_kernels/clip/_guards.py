"""Guards against gradient spikes. Each is a function of norms that a step has anyway, and keeps a little state.

They are written in tensor operations that change their state in place, so they need no host sync and can be part of a
CUDA graph. They save their vectors as JSON text, because a distributed checkpoint cannot load a tensor or a list into
one of another length.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import widest_dtype
from .._core import checks

_STATE_VERSION = 1


class SpikeSkip:
    """Skips a step whose gradient norm stands out from the recent ones. Give it to an optimizer as `skip`.

        skip if norm > mean + sigmas * std        of the last `window` finite norms before this one

    It skips nothing until it has seen `window // 2` norms. A skipped norm enters the window too, so a lasting change
    is accepted after a few steps. `std` is the sample standard deviation.

    Args:
        sigmas: how many standard deviations above the mean a spike begins.
        window: how many norms it remembers, at least 4.

    Example:
        >>> skip = ak.SpikeSkip(window=4)
        >>> [bool(skip(torch.tensor(norm))) for norm in (1.0, 1.2, 1.1, 9.0)]
        [False, False, False, True]
    """

    def __init__(self, sigmas: float = 6.0, window: int = 128) -> None:
        self._sigmas = checks.number("sigmas", sigmas, checks.POSITIVE)
        self._norms = _vector([math.nan] * checks.integer("window", window, 4))  # the newest last; NaN is no norm yet

    def __call__(self, norm: Tensor) -> Tensor:
        """Whether this 0-d norm is a spike, as a 0-d boolean. One that is not finite is none, and is not remembered."""
        _check_norms("norm", norm, dimensions=0)
        self._norms = norms = _beside(norm, self._norms)
        norm, window = norm.detach().to(norms.dtype), len(norms)
        is_finite, count = norm < math.inf, (norms == norms).sum()
        gaps = norm - norms  # These are exactly 0 for a constant norm, which a rounded mean would not give.
        lead = gaps.nansum() / count
        spread = ((gaps - lead).square().nansum() / (count - 1)).sqrt()
        is_spike = is_finite & (count >= window // 2) & (lead > self._sigmas * spread)
        torch.where(is_finite, torch.cat([norms[1:], norm[None]]), norms, out=norms)
        return is_spike

    def state_dict(self) -> dict[str, Any]:
        """The remembered norms as JSON text, oldest first."""
        norms = [norm for norm in self._norms.tolist() if not math.isnan(norm)]
        return {"version": _STATE_VERSION, "norms": json.dumps(norms)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned, for any `window`."""
        checks.state("SpikeSkip", state, _STATE_VERSION, ["norms"])
        window = len(self._norms)
        self._norms = _vector(([math.nan] * window + _saved_norms("norms", state["norms"]))[-window:])


class AdaGC:
    """Clips each tensor's gradient to a little above its own usual norm. Give it to an optimizer as `clip`.

        factor = min(1, ratio * level / norm)
        level = decay * level + (1 - decay) * factor * norm

    During the warm-up nothing is clipped, and the level is the least norm so far. A gradient that is zero or missing
    leaves the level alone. A tensor that has no level yet is not clipped, and takes its first norm.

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

    def __init__(self, ratio: float = 1.05, decay: float = 0.98, warmup_steps: int = 100) -> None:
        self._ratio = checks.number("ratio", ratio, checks.Interval(1.0, math.inf, "[)"))
        self._decay = checks.number("decay", decay, checks.UNIT)
        self._warmup_steps = checks.integer("warmup_steps", warmup_steps, 0)
        self._levels = _vector([])  # 0 is no level yet
        self._steps = _vector([0])

    def __call__(self, norms: Tensor) -> Tensor:
        """The factor for each of these norms. If any is not finite, all factors are 1 and the state stays."""
        _check_norms("norms", norms, dimensions=1)
        levels, steps = _beside(norms, self._levels), _beside(norms, self._steps)
        if len(levels) > len(norms):
            raise ValueError(f"this AdaGC has levels for {len(levels)} tensors, but got {len(norms)} norms")
        if len(levels) < len(norms):  # parameters were added
            levels = torch.cat([levels, levels.new_zeros(len(norms) - len(levels))])
        self._levels, self._steps = levels, steps

        sizes = norms.detach().to(levels.dtype)
        is_finite, is_early = sizes.sum() < math.inf, steps < self._warmup_steps
        counts, old = is_finite & (sizes > 0), torch.where(levels > 0, levels, sizes)
        clipped = torch.minimum(sizes, self._ratio * old)
        factors = torch.where(counts & ~is_early, clipped / sizes, 1)
        new = torch.where(is_early, torch.minimum(old, sizes), clipped.lerp(old, self._decay))
        torch.where(counts, new, levels, out=levels)
        steps += is_finite
        return factors.to(norms.dtype)

    def state_dict(self) -> dict[str, Any]:
        """The levels as JSON text, and the count of steps."""
        return {"version": _STATE_VERSION, "levels": json.dumps(self._levels.tolist()), "steps": int(self._steps)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned."""
        checks.state("AdaGC", state, _STATE_VERSION, ["levels", "steps"])
        levels, steps = _saved_norms("levels", state["levels"]), checks.integer("steps", state["steps"], 0)
        self._levels, self._steps = _vector(levels), _vector([steps])


def _vector(values: Sequence[float]) -> Tensor:
    with torch.inference_mode(False):  # It is changed in place in later calls.
        return torch.tensor(values, dtype=torch.float64, device="cpu")


def _beside(norms: Tensor, state: Tensor) -> Tensor:
    if state.device == norms.device:
        return state
    if norms.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph would reset the state of skip or clip on every replay; take a step first")
    return state.to(norms.device, widest_dtype(norms.device), non_blocking=state.is_cpu)


def _check_norms(name: str, value: Any, dimensions: int) -> None:
    checks.instance(name, value, Tensor)
    if value.ndim != dimensions or not value.is_floating_point():
        raise ValueError(
            f"{name} must be a {dimensions}-d floating-point tensor, got {value.dtype} {list(value.shape)}"
        )


def _saved_norms(name: str, text: Any) -> list[float]:
    checks.instance(name, text, str)
    checks.instance(name, values := json.loads(text), list)
    return [checks.number(f"{name}[{i}]", value, checks.NON_NEGATIVE) for i, value in enumerate(values)]
