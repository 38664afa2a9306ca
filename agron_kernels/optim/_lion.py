"""Lion. Its arithmetic is the rule "lion" of each back end."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from .._backends.protocol import Scalar
from ._frame import Averages, FusedOptimizer
from ._rule import BETAS, LR, MEAN, WEIGHT_DECAY, Group, Rule
from ._stabilisers import Guard


def _refuse_eps(group: Group) -> None:
    """A state of Adam has all that Lion's has, and would otherwise load."""
    if group.get("eps") is not None:
        raise ValueError("Lion has no eps; are these settings of Adam?")


_RULE = Rule("lion", (MEAN,), (LR, *BETAS, WEIGHT_DECAY), switches={"eps": None}, check_group=_refuse_eps)


class Lion(FusedOptimizer, rule=_RULE):
    """Lion, with all that `AdamW` adds. Every weight moves by the same amount, and there is only one moment:

        p = p - lr * (sign(beta1 * m + (1 - beta1) * g) + weight_decay * p)
        m = beta2 * m + (1 - beta2) * g

    Args:
        params, weight_decay: as for `AdamW`.
        lr: the learning rate. It is usually 3 to 10 times lower than AdamW's, with a weight decay that much higher.
        betas: `(beta1, beta2)`, how much of `m` goes into the update, and how much of it each step keeps.
        maximize, max_norm, clip, skip, noise_std, ema, state_dtype, generator, backend: as for `AdamW`.

    Example:
        >>> weight = nn.Parameter(torch.ones(2))
        >>> weight.grad = torch.tensor([0.003, -4.0])
        >>> ak.Lion([weight], lr=0.25).step()
        >>> weight.detach()
        tensor([0.7500, 1.2500])
    """

    def __init__(
        self, params: Iterable[Any], lr: Scalar = 1e-4, betas: tuple[Scalar, Scalar] = (0.9, 0.99),
        weight_decay: Scalar = 0.0, *, maximize: bool = False,
        max_norm: Scalar | None = None, clip: Guard | None = None, skip: Guard | None = None, noise_std: Scalar = 0.0,
        ema: Averages = None, state_dtype: str = "float32",
        generator: torch.Generator | None = None, backend: str | None = None,
    ) -> None:  # fmt: skip
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults, max_norm, clip, skip, noise_std, ema, state_dtype, generator, backend)
