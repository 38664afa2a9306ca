"""SGD with momentum. Its arithmetic is the rule "sgd" of each back end."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import Scalar
from .._core import distributed, torch_compat
from .._core.checks import UNIT
from ._frame import Averages, FusedOptimizer
from ._rule import LR, WEIGHT_DECAY, Choice, Group, Hyperparameter, Rule, Slot
from ._stabilisers import Guard

_SLOTS = (Slot("momentum_buffer", optional=True),)
_SETTINGS = (LR, Hyperparameter("momentum"), Hyperparameter("dampening", UNIT), WEIGHT_DECAY, Choice("nesterov"))


def _slots_for(group: Group, p: Tensor, kept: Collection[str]) -> tuple[Slot, ...]:
    return _SLOTS if group["momentum"] or kept else ()


class SGD(FusedOptimizer, rule=Rule("sgd", _SLOTS, _SETTINGS, _slots_for, shaping="momentum")):
    """`torch.optim.SGD`, with all that `AdamW` adds. After the clip and the noise:

        g = g + weight_decay * p
        m = momentum * m + (1 - dampening) * g        (m = g on the first step)
        p = p - lr * (g + momentum * m if nesterov else m)

    Args:
        params, lr: as for `AdamW`.
        momentum: how much of `m` each step keeps. At 0 there is no `m`, and `p = p - lr * g`.
        dampening: the share of each gradient that `m` leaves out.
        weight_decay: the factor of the L2 penalty.
        nesterov: look ahead along `m`. It needs momentum, and no dampening.
        maximize, max_norm, clip, skip, noise_std, ema, state_dtype, generator, backend: as for `AdamW`.
        foreach, fused, capturable, differentiable: as for `AdamW`.

    Example:
        >>> weight = nn.Parameter(torch.ones(2))
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> ak.SGD([weight], lr=0.5, momentum=0.9, max_norm=1.0).step()
        >>> weight.detach()
        tensor([0.7000, 1.4000])
    """

    def __init__(
        self, params: Iterable[Any], lr: Scalar = 1e-3, momentum: float = 0.0, dampening: float = 0.0,
        weight_decay: Scalar = 0.0, nesterov: bool = False, *, maximize: bool = False,
        max_norm: Scalar | None = None, clip: Guard | None = None, skip: Guard | None = None, noise_std: Scalar = 0.0,
        ema: Averages = None, state_dtype: str = "float32",
        generator: torch.Generator | None = None, backend: str | None = None,
        foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False,
    ) -> None:  # fmt: skip
        if nesterov and (not momentum or dampening):
            raise ValueError("nesterov=True needs a momentum, and no dampening")
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        defaults |= {"nesterov": nesterov, "maximize": maximize}
        super().__init__(
            params, defaults, max_norm, clip, skip, noise_std, ema, state_dtype, generator, backend, differentiable
        )

    def _saved_form(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The first step is not dampened, and PyTorch knows it by a buffer of None.

        A distributed checkpoint needs a tensor to load into, so there the zeros stay.
        """
        saved = super()._saved_form(saved)
        dampened = [index for group in saved["param_groups"] if group["dampening"] for index in group["params"]]
        for index in dampened if not torch_compat.is_called_by_distributed_checkpoint() else ():
            state = saved["state"].get(index, {})
            count = state.get("step")
            is_first = isinstance(count, Tensor) and not count.is_meta and count == 0
            if is_first and "momentum_buffer" in state and not distributed.any_dtensor(state.values()):
                rest = {key: value for key, value in state.items() if not key.startswith("momentum_buffer")}
                saved["state"][index] = rest | {"momentum_buffer": None}
        return saved
