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
    """Move each average towards its tensor, in place and in one pass over the lists.

        average += (1 - decay) * (tensor - average)

    Integer and boolean tensors are copied. An average that equals its tensor stays equal, even if both are infinite.

    Args:
        averages: the tensors to update. Keep them in float32 for 16-bit weights: a 16-bit average would stall at a
            decay above 0.968 in bfloat16 or 0.996 in float16, which raises.
        tensors: the new values, one for each average and of the same shape. They are only read.
        decay: the weight of the old average, in [0, 1]: a number or a 0-d tensor.
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Example:
        >>> average = torch.zeros(2)
        >>> ak.ema_update_([average], [torch.tensor([4.0, 8.0])], decay=0.75)
        >>> average.tolist()
        [1.0, 2.0]
    """
    decay = checks.scalar("decay", decay, checks.UNIT)
    _ops.ema_update_(checks.as_list("averages", averages), checks.as_list("tensors", tensors), decay, backend)


def _multi_avg(decay: Scalar, backend: str | None, averages: list[Tensor], tensors: list[Tensor], _: Any) -> None:
    ema_update_(averages, tensors, decay, backend=backend)


def ema_multi_avg_fn(decay: Scalar, *, backend: str | None = None) -> Callable[[list[Tensor], list[Tensor], Any], None]:
    """Return a `multi_avg_fn` for `torch.optim.swa_utils.AveragedModel` that runs `ema_update_`.

        average += (1 - decay) * (weight - average)

    For a 16-bit model, call `.float()` on the `AveragedModel`. `ema_update_` refuses an average that would stall.

    Args:
        decay: the weight of the old average, in [0, 1]: a number or a 0-d tensor.
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Example:
        >>> model = nn.Linear(1, 1)
        >>> averaged = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=ak.ema_multi_avg_fn(0.75))
        >>> for value in (0.0, 4.0):  # the first update copies the weights
        ...     _ = nn.init.constant_(model.weight, value)
        ...     averaged.update_parameters(model)
        >>> averaged.module.weight.item()
        1.0
    """
    dispatch.requested(backend)
    return functools.partial(_multi_avg, checks.scalar("decay", decay, checks.UNIT), backend)
