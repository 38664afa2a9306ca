"""AdamW. Its arithmetic is the rule "adamw" of each back end."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .._backends.protocol import Scalar
from .._core.checks import NON_NEGATIVE, Interval
from ..ema import EMA
from ._frame import FusedOptimizer
from ._rule import Hyperparameter, Rule, Slot

_BETA = Interval(0.0, 1.0, "[)")


def _check_switches(group: Mapping[str, Any]) -> None:
    for option in ("amsgrad", "maximize"):
        if group.get(option):
            raise ValueError(f"{option}=True is not supported")
    if not group.get("decoupled_weight_decay", True) and group.get("weight_decay"):
        raise ValueError("these are settings of Adam, whose weight decay is not that of AdamW")


_RULE = Rule(
    "adamw",
    slots=(Slot("exp_avg"), Slot("exp_avg_sq", non_negative=True)),
    hyperparameters=(
        Hyperparameter("lr", NON_NEGATIVE, may_be_tensor=True),
        Hyperparameter("beta1", _BETA, pair=("betas", 0)),
        Hyperparameter("beta2", _BETA, pair=("betas", 1)),
        Hyperparameter("eps", NON_NEGATIVE),
        Hyperparameter("weight_decay", NON_NEGATIVE),
    ),
    switches={"amsgrad": False, "maximize": False, "decoupled_weight_decay": True},
    check_switches=_check_switches,
)


class AdamW(FusedOptimizer, rule=_RULE):
    """`torch.optim.AdamW` with a global clip, gradient noise and an EMA, in two passes and with no host sync.

    On its step t = 1, 2, ..., a parameter p with gradient g becomes

        g = g * min(1, max_norm / (norm + 1e-6)) + noise_std * N(0, 1)
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        p = p - lr * weight_decay * p - lr * (m / (1 - beta1 ** t)) / (sqrt(v / (1 - beta2 ** t)) + eps)

    where `norm` is the 2-norm of the gradients of all groups together. The gradients are only read. If their norm is
    not finite, the step is skipped and changes nothing. A 16-bit parameter gets float32 moments, and a float32 residual
    that keeps what rounding would lose.

    Args:
        params: the parameters, or dictionaries of them with their own `lr`, `betas`, `eps` and `weight_decay`.
        lr: the learning rate, a number or a 0-d tensor.
        betas: `(beta1, beta2)`, how much of the mean `m` and of the mean square `v` each step keeps.
        eps: keeps the update finite where `v` is 0.
        weight_decay: the share of a weight, times `lr`, that each step takes away.
        max_norm: clip the norm to this. None does not clip.
        noise_std: the standard deviation of the noise that is added after the clip.
        ema: an `EMA` of the model, on its device, which each step updates. Do not call its `update()` as well.
        generator: the one key of the noise stream is drawn from this, or else from torch's default generator.
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Attributes:
        max_norm, noise_std: may be changed between steps.
        grad_norm: the last step's norm, unscaled and before clipping, as a 0-d tensor.

    Example:
        >>> weight = nn.Parameter(torch.ones(2))
        >>> optimizer = ak.AdamW([weight], lr=0.1, weight_decay=0.0, max_norm=1.0)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> optimizer.grad_norm, weight.detach()
        (tensor(5.), tensor([0.9000, 1.1000]))
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: Scalar = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_norm: Scalar | None = None,
        noise_std: Scalar = 0.0,
        ema: EMA | None = None,
        generator: torch.Generator | None = None,
        backend: str | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(
            params, defaults, max_norm=max_norm, noise_std=noise_std, ema=ema, generator=generator, backend=backend
        )
