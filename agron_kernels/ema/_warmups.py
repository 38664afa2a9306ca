"""Schedules that lower the decay early in a run, so that an average forgets the initial weights sooner."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import Scalar, widest_dtype
from .._core import checks
from .._core.scalars import place, widen

Warmup = Callable[[Any, Tensor], Scalar]

BY_NAME: dict[str, Warmup] = {
    "exponential": lambda decay, t: decay * -torch.expm1(t / -2000),
    "ratio": lambda decay, t: ((1 + t) / (10 + t)).clamp(max=decay),
    "power": lambda decay, t: (1 - (1 + t) ** (-2 / 3)).clamp(max=decay),
    # At decay 1 the quotient is 0 / 0. Its limit, 1 / t, gives the plain mean of all updates.
    "debias": lambda decay, t: 1 - torch.where(decay**t == 1, 1 / t, (1 - decay) / (1 - decay**t)),
}


def next_decay(warmup: str | Warmup | None, decay: Scalar, num_updates: Tensor, start_after: int = 0) -> Scalar:
    """The decay of the next update. It is computed on the device of `num_updates`, which avoids a host sync."""
    device = num_updates.device
    if start_after:  # Until then the decay is 0, which copies. The warm-up begins afterwards.
        later = next_decay(warmup, decay, (num_updates - start_after).clamp(min=0))
        return widen(num_updates >= start_after) * place(later, device)
    if warmup is None:
        return decay
    schedule = BY_NAME[warmup] if isinstance(warmup, str) else warmup
    warmed = schedule(place(decay, device), num_updates.to(widest_dtype(device)) + 1)
    return widen(checks.scalar("the decay from warmup", warmed, checks.UNIT))
