"""The moving average as functions on lists of tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from .._backends.protocol import Scalar
from .._core import checks, dispatch
from . import _ops


def ema_update_(
    averages: Tensor | Iterable[Tensor],
    tensors: Tensor | Iterable[Tensor],
    decay: Scalar,
    *,
    backend: str | None = None,
) -> None:
    """`average += (1 - decay) * (tensor - average)` for each pair, in one pass.

    An average may be float32 while its tensor is 16-bit, and should be: in 16 bits small updates round away.
    Integer and boolean tensors are copied. Equal values stay equal, infinities included.
    """
    decay = checks.scalar("decay", decay, checks.UNIT)
    _ops.ema_update_(checks.as_list("averages", averages), checks.as_list("tensors", tensors), decay, backend)


def _multi_avg(decay: Scalar, backend: str | None, averages: list[Tensor], tensors: list[Tensor], _: Any) -> None:
    ema_update_(averages, tensors, decay, backend=backend)


def ema_multi_avg_fn(decay: Scalar, *, backend: str | None = None) -> Callable[[list[Tensor], list[Tensor], Any], None]:
    """The `multi_avg_fn` of a `torch.optim.swa_utils.AveragedModel`. Call `.float()` on that of a 16-bit model."""
    dispatch.requested(backend)
    return functools.partial(_multi_avg, checks.scalar("decay", decay, checks.UNIT), backend)
