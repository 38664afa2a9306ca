"""The arithmetic of each optimizer, in plain PyTorch. The other two back ends must agree with this.

A rule takes the gradient `g`, the weight `p`, the slots of state that this weight has, and the step count `t`, which is
1 at the first step. Then come its hyperparameters by name.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..protocol import Scalar

State = Sequence[Tensor]


class Move(NamedTuple):
    """The weight becomes `p - decay * p - rate * direction`."""

    direction: Tensor
    state: State
    rate: Scalar
    decay: Scalar = 0.0
    adapts: Tensor | bool = True  # whether the ratio of the step's `norms` multiplies the rate


def _least_root(dtype: torch.dtype) -> float:
    """The floor of the denominator, which avoids 0 / 0 when `v` and `eps` are 0: the root of the smallest number."""
    return math.sqrt(torch.finfo(dtype).tiny) * math.sqrt(torch.finfo(dtype).eps)


def adam(
    g: Tensor, p: Tensor, state: State, t: Tensor, *, lr: Scalar, beta1: Scalar, beta2: Scalar, eps: float,
    weight_decay: Scalar, amsgrad: float = False, decoupled_weight_decay: float = True,
) -> Move:  # fmt: skip
    m, v, *peak = state
    if not decoupled_weight_decay:
        g, weight_decay = g + weight_decay * p, 0.0
    m = m + (1 - beta1) * (g - m)
    v = divisor = beta2 * v + (1 - beta2) * g * g
    if amsgrad:
        divisor = peak[0] = torch.maximum(peak[0], v)
    denominator = (divisor.sqrt() / (1 - beta2**t).sqrt() + eps).clamp(min=_least_root(v.dtype))
    return Move(m / denominator, (m, v, *peak), lr / (1 - beta1**t), lr * weight_decay)


def sgd(
    g: Tensor, p: Tensor, state: State, t: Tensor, *,
    lr: Scalar, momentum: float, dampening: float, weight_decay: Scalar, nesterov: float,
) -> Move:  # fmt: skip
    g = g + weight_decay * p
    if not momentum:
        return Move(g, state, lr)
    m = momentum * state[0] + torch.where(t == 1, g, (1 - dampening) * g)
    return Move(g + momentum * m if nesterov else m, (m,), lr)


def lion(
    g: Tensor, p: Tensor, state: State, t: Tensor, *, lr: Scalar, beta1: Scalar, beta2: Scalar, weight_decay: Scalar
) -> Move:
    (m,) = state
    return Move((beta1 * m + (1 - beta1) * g).sign(), (beta2 * m + (1 - beta2) * g,), lr, lr * weight_decay)


def lamb(
    g: Tensor, p: Tensor, state: State, t: Tensor, *,
    lr: Scalar, beta1: Scalar, beta2: Scalar, eps: float, weight_decay: Scalar, always_adapt: float,
) -> Move:  # fmt: skip
    u, state, rate, *_ = adam(g, p, state, t, lr=1.0, beta1=beta1, beta2=beta2, eps=eps, weight_decay=0.0)
    return Move(rate * u + weight_decay * p, state, lr, adapts=bool(always_adapt) or weight_decay != 0)


def muon(
    g: Tensor, p: Tensor, state: State, t: Tensor, *, lr: Scalar, beta1: Scalar, beta2: Scalar, adam_eps: float,
    weight_decay: Scalar, momentum: float, nesterov: float, use_muon: float,
) -> Move:  # fmt: skip
    """A weight with two slots takes AdamW. The direction of the others is orthogonalised before it is used."""
    if len(state) == 2:
        return adam(g, p, state, t, lr=lr, beta1=beta1, beta2=beta2, eps=adam_eps, weight_decay=weight_decay)
    m = momentum * state[0] + (1 - momentum) * g
    return Move(momentum * m + (1 - momentum) * g if nesterov else m, (m,), lr, lr * weight_decay)


RULES: dict[str, Callable[..., Move]] = {"adam": adam, "sgd": sgd, "lion": lion, "lamb": lamb, "muon": muon}
