"""The settings that belong to a whole step and not to a parameter group: the clip, the noise and the average."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from .._backends.protocol import Scalar
from .._core import checks
from ..clip._noise import NoiseStream
from ..ema import EMA


class Stabilisers(NamedTuple):
    """What a step does besides updating the weights. Optimizers and `TrainStep` have attributes of these names."""

    max_norm: Scalar | None
    noise_std: Scalar
    ema: EMA | None

    @classmethod
    def of(cls, owner: Any) -> Stabilisers:
        """The checked attributes of `owner`, which a user may have changed since the last step."""
        checks.instance("ema", owner.ema, EMA, optional=True)
        max_norm = None if owner.max_norm is None else checks.scalar("max_norm", owner.max_norm, checks.POSITIVE_OR_INF)
        return cls(max_norm, checks.scalar("noise_std", owner.noise_std, checks.NON_NEGATIVE), owner.ema)

    @property
    def limit(self) -> Scalar:
        """`max_norm`, with infinity for no clip."""
        return math.inf if self.max_norm is None else self.max_norm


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
