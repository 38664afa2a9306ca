"""LAMB. Its direction is the rule "lamb" of each back end, and the norms for its trust ratio are gathered here."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import Adjustment, Scalar, Step, real_dtype, widest_dtype
from .._core import distributed
from .._core.tensor_lists import Part, Plan
from ._frame import Averages, FusedOptimizer
from ._rule import BETAS, LR, MEAN, MEAN_SQUARE, WEIGHT_DECAY, Choice, Group, Hyperparameter, Preview, Rule
from ._saving import pack_settings, remark, unpack_settings
from ._stabilisers import Guard

_CHOICE = "always_adapt"


class _TrustRatios(Preview):
    """A pass that only reads measures each weight and its direction. The step then computes the direction again."""

    def run(self, plan: Plan, arguments: Mapping[Part, tuple[Adjustment, Step]]) -> Tensor:
        tensors, device = self._parameters.tensors, plan.parts[0].device
        norms = (torch.empty if plan.entries == len(tensors) else torch.zeros)(
            len(tensors), 2, dtype=widest_dtype(device), device=device
        )
        plan.collect(norms, lambda part, out: plan.run(part, "direction_norms", *arguments[part], out))
        if self._parameters.is_sharded:
            is_wide = any(real_dtype(p.dtype) is torch.float64 for p in tensors)
            norms = distributed.whole_norms(norms, tensors, 2.0, is_wide)
        return norms


def _refuse_amsgrad(group: Group) -> None:
    if group.get("amsgrad"):
        raise ValueError("LAMB has no amsgrad; are these settings of Adam?")


_RULE = Rule(
    "lamb",
    (MEAN, MEAN_SQUARE),
    (LR, *BETAS, Hyperparameter("eps"), WEIGHT_DECAY, Choice(_CHOICE)),
    preview=_TrustRatios,
    switches={"amsgrad": False},
    check_group=_refuse_amsgrad,
    own_keys=(_CHOICE,),
)


class LAMB(FusedOptimizer, rule=_RULE):
    """LAMB, with all that `AdamW` adds. Each tensor moves by `lr` times its own norm, in Adam's direction:

        u = (m / (1 - beta1 ** t)) / (sqrt(v / (1 - beta2 ** t)) + eps) + weight_decay * p
        p = p - lr * u * norm(p) / norm(u)

    The norms are those of the whole tensor, over all its shards. Where either is 0, their ratio is taken as 1. So it is
    in a group without weight decay, where a bias that starts at 0 would otherwise hardly move.

    Args:
        params, lr, betas, eps, weight_decay: as for `AdamW`.
        always_adapt: apply the ratio without weight decay too. Also a key of a group. A state that was saved
            before there was a choice loads with True.
        maximize, max_norm, clip, skip, noise_std, ema, state_dtype, generator, backend: as for `AdamW`.

    Example:
        >>> weight = nn.Parameter(torch.full((2,), 10.0))
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> ak.LAMB([weight], lr=0.1, weight_decay=0.0, always_adapt=True).step()
        >>> weight.detach().round()
        tensor([ 9., 11.])
    """

    def __init__(
        self, params: Iterable[Any], lr: Scalar = 1e-3, betas: tuple[Scalar, Scalar] = (0.9, 0.999), eps: float = 1e-6,
        weight_decay: Scalar = 1e-2, *, always_adapt: bool = False, maximize: bool = False,
        max_norm: Scalar | None = None, clip: Guard | None = None, skip: Guard | None = None, noise_std: Scalar = 0.0,
        ema: Averages = None, state_dtype: str = "float32",
        generator: torch.Generator | None = None, backend: str | None = None,
    ) -> None:  # fmt: skip
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        defaults[_CHOICE] = always_adapt
        super().__init__(params, defaults, max_norm, clip, skip, noise_std, ema, state_dtype, generator, backend)

    def _saved_form(self, saved: dict[str, Any]) -> dict[str, Any]:
        """A group that always adapts saves no choice, like those from before there was one."""
        groups = [
            group | {_CHOICE: remark("True")}
            if group.get(_CHOICE)
            else pack_settings(group | {_CHOICE: False}, [_CHOICE])
            for group in saved["param_groups"]
        ]
        return super()._saved_form(saved | {"param_groups": groups})

    def _loaded_group(self, group: dict[str, Any], is_ours: bool) -> dict[str, Any]:
        """A state of Adam leaves the choice as it is. Only its keys tell, as `get_state_dict` drops the version."""
        is_adams = _CHOICE not in group and ("amsgrad" in group or "decoupled_weight_decay" in group)
        return group if is_adams else {_CHOICE: True} | unpack_settings(group, [_CHOICE])

    def __setstate__(self, state: dict[str, Any]) -> None:
        for settings in (state["defaults"], *state["param_groups"]) if "defaults" in state else ():  # of a pickle
            settings.setdefault(_CHOICE, True)
        super().__setstate__(state)
