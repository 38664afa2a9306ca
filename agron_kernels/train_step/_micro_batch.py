"""The backward pass of one micro-batch, in the cases where its whole gradient must be in `.grad` at once."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends.protocol import Scalar
from .._backends.reference.lists import clip_coefficient
from .._core import checks
from .._core.scalars import widen
from ..accumulate._window import Window
from ..clip._gradients import Gradients, Norms


class Measured(NamedTuple):
    norm: Tensor  # of the micro-batch's unscaled gradient; not finite if it was dropped
    dropped: bool
    each: Tensor  # the norm for each of the window's parameters


def refuse_early_backward(window: Window, weight: Scalar, loss_scale: float | None) -> None:
    """The loss scale, and on a mesh the weight, go on the loss. A `backward()` in the forward pass has had neither."""
    is_weighted = window.mesh is not None and (isinstance(weight, Tensor) or weight != 1)
    if (is_weighted or loss_scale not in (None, 1)) and any(p.grad is not None for p in window.parameters):
        raise RuntimeError(
            "the forward pass has called backward(), whose gradients lack the loss scale, or the batch_weight of a "
            "sharded model; return the sum of all losses instead"
        )


def backward_unbuffered(window: Window, loss: Tensor, weight: Scalar, loss_scale: float) -> Scalar:
    """Leave the scaled gradient of a window of one micro-batch in `.grad`. Returns the factor that unscales it."""
    weight = window.backward_whole(loss, weight, loss_scale)
    if checks.is_zero(weight):  # The buffer ignores a gradient of weight 0 even if it is NaN, and so must this path.
        for p in window.parameters:
            if p.grad is not None:
                p.grad.zero_()
    counts = widen(weight > 0)
    return counts if loss_scale == 1 else counts / loss_scale


def backward_measured(
    window: Window, loss: Tensor, weight: Scalar, loss_scale: float | None, max_norm: Scalar | None, backend: str | None
) -> Measured:
    """Measure the micro-batch's gradient, and then add it to the window, unscaled and clipped to `max_norm`.

    Under a loss scale, a gradient that has overflowed is dropped instead. Finding that out takes one host sync.
    """
    scale = loss_scale or 1.0
    weight = window.backward_whole(loss, weight, scale)
    norm, each = _norms(window, 1 / scale, backend)
    if loss_scale is not None and not is_finite_on_host(bound := _bound_of_sums(window, norm, weight)):
        window.clear_gradients()
        return Measured(bound, True, each)
    clip = 1.0 if max_norm is None else _clip_or_nan(norm, max_norm)
    window.take(weight, _weighted(weight, clip / scale))
    return Measured(norm, False, each)


def is_finite_on_host(norm: Tensor) -> bool:
    """This is a host sync, but it launches no kernel."""
    return math.isfinite(norm.item())


def _norms(window: Window, unscale: float, backend: str | None) -> Norms:
    gradients = Gradients([p.grad for p in window.parameters], backend)
    if gradients.device is None:
        return Norms.of_nothing(len(window.parameters), window.parameters[0].device)
    return gradients.norms(2.0, unscale)


def _bound_of_sums(window: Window, norm: Tensor, weight: Scalar) -> Tensor:
    """An upper bound on the sums of a window that is filled with micro-batches like this one, on all ranks.

    If it was finite for every micro-batch, then the window's sums are finite, and its end needs no second host sync.
    """
    bound = _weighted(weight * window.steps, norm).to(norm.dtype)
    if window.group is not None:
        dist.all_reduce(bound, group=window.group)
    return bound


def _clip_or_nan(norm: Tensor, max_norm: Scalar) -> Tensor:
    """The clip coefficient, or NaN for an infinite norm.

    The coefficient of an infinite norm is 0. That would remove the bad micro-batch, and its window would look healthy.
    """
    return clip_coefficient(norm, max_norm) + 0 * norm


def _weighted(weight: Scalar, value: Any) -> Any:
    """`weight * value`, except that a weight of 0 gives 0 even if the value is NaN."""
    if not isinstance(value, Tensor):
        return weight * value
    if isinstance(weight, Tensor):
        return torch.where(weight == 0, 0, weight * value)
    return weight * value if weight else torch.zeros_like(value)
