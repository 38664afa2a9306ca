"""The arithmetic of each optimizer, in plain PyTorch. The other two back ends must agree with this.

A rule takes the gradient `g`, the weight `p`, its state and the step count `t`, which is 1 at the first step, and then
its hyperparameters by name. It returns what to subtract from the weight, and the new state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..protocol import Scalar

Result = tuple[Tensor, Sequence[Tensor]]


def adamw(
    g: Tensor, p: Tensor, state: Sequence[Tensor], t: Tensor, *,
    lr: Scalar, beta1: float, beta2: float, eps: float, weight_decay: float,
) -> Result:  # fmt: skip
    m, v = state
    m = m + (1 - beta1) * (g - m)
    v = beta2 * v + (1 - beta2) * g * g
    eps = max(eps, torch.finfo(v.dtype).tiny)  # a weight that has had no gradient gets 0 / eps, never 0 / 0
    update = lr / (1 - beta1**t) * m / (v.sqrt() / (1 - beta2**t).sqrt() + eps)
    return lr * weight_decay * p + update, (m, v)


RULES: dict[str, Callable[..., Result]] = {"adamw": adamw}
