"""The settings that belong to a whole step and not to a parameter group: clips, skip, noise and averages."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.protocol import Scalar
from .._core import checks
from ..clip import AdaGC, SpikeSkip
from ..clip._noise import NoiseStream
from ..ema import EMA
from ..ema._ema import driven_by

Guard = Callable[[Tensor], Any]


class Stabilisers(NamedTuple):
    """What a step does besides updating the weights. Optimizers and `TrainStep` have attributes of these names."""

    max_norm: Scalar | None = None
    noise_std: Scalar = 0.0
    ema: tuple[EMA, ...] = ()
    clip: Guard | None = None
    skip: Guard | None = None

    @classmethod
    def of(cls, owner: Any) -> Stabilisers:
        """The checked attributes of `owner`, which a user may have changed since the last step."""
        max_norm = None if owner.max_norm is None else checks.scalar("max_norm", owner.max_norm, checks.POSITIVE_OR_INF)
        noise_std, clip, skip = checks.scalar("noise_std", owner.noise_std, checks.NON_NEGATIVE), owner.clip, owner.skip
        if clip is not None or skip is not None:
            check_guard("clip", clip)
            check_guard("skip", skip)
        return cls(max_norm, noise_std, driven_by(owner), clip, skip)

    @property
    def is_guarded(self) -> bool:
        """Whether a step may be skipped although its gradients are finite."""
        return self.clip is not None or self.skip is not None

    @property
    def limit(self) -> Scalar:
        """`max_norm`, with infinity for no clip."""
        return math.inf if self.max_norm is None else self.max_norm


def check_guard(name: str, guard: Any) -> None:
    misplaced = SpikeSkip if name == "clip" else AdaGC
    if guard is not None and (not callable(guard) or isinstance(guard, type | misplaced)):
        example = "AdaGC()" if name == "clip" else "SpikeSkip()"
        raise TypeError(f"{name} must be a function of gradient norms, such as ak.{example}, got {guard!r}")


class NoiseOwner:
    """A base for classes that have a `noise_std`, and keep one noise stream for all their steps."""

    noise_std: Scalar
    _generator: torch.Generator | None
    _stream: NoiseStream | None


def noise_stream_of(owner: NoiseOwner) -> NoiseStream | None:
    """The owner's stream, or None while its noise is off.

    The key is drawn only once noise is on, so a run without noise leaves torch's random numbers as they were.
    """
    if checks.is_zero(owner.noise_std):
        return None
    if owner._stream is None:
        owner._stream = NoiseStream(owner._generator)
    return owner._stream


def refuse_stray_generator(owners: Sequence[Any]) -> None:
    """The key of the noise comes from the generator of whichever of these has the `noise_std`."""
    given = [owner._generator for owner in owners if isinstance(owner, NoiseOwner) and owner._generator is not None]
    for owner in owners if given else ():
        if isinstance(owner, NoiseOwner) and owner._generator is None and not checks.is_zero(owner.noise_std):
            raise ValueError(f"generator must be given where noise_std is set, which is the {type(owner).__name__}")
