"""The arithmetic of each optimizer, in plain PyTorch. The other two back ends must agree with this.

A rule takes the gradient `g`, the weight `p`, its state and the step count `t`, which is 1 at the first step, and then
its hyperparameters by name. It returns what to subtract from the weight, and the new state.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..protocol import Scalar

Result = tuple[Tensor, Sequence[Tensor]]


def _least_root(dtype: torch.dtype) -> float:
    """The floor of the denominator, which avoids 0 / 0 when `v` and `eps` are 0: the root of the smallest number."""
    return math.sqrt(torch.finfo(dtype).tiny) * math.sqrt(torch.finfo(dtype).eps)


def adamw(
    g: Tensor, p: Tensor, state: Sequence[Tensor], t: Tensor, *,
    lr: Scalar, beta1: float, beta2: float, eps: float, weight_decay: float,
) -> Result:  # fmt: skip
    m, v = state
    m = m + (1 - beta1) * (g - m)
    v = beta2 * v + (1 - beta2) * g * g
    denominator = (v.sqrt() / (1 - beta2**t).sqrt() + eps).clamp(min=_least_root(v.dtype))
    return lr * weight_decay * p + lr / (1 - beta1**t) * m / denominator, (m, v)


RULES: dict[str, Callable[..., Result]] = {"adamw": adamw}
