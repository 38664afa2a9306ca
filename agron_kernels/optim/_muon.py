"""Muon. Its momentum is the rule "muon" of each back end, and _orthogonal.py has its matrix products."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import Scalar
from ._frame import Averages, FusedOptimizer
from ._orthogonal import Iteration, Orthogonalise, takes_muon
from ._rule import BETAS, LR, MEAN, MEAN_SQUARE, WEIGHT_DECAY, Choice, Group, Hyperparameter, Rule, Slot
from ._stabilisers import Guard

_SLOTS = (Slot("momentum_buffer"), MEAN, MEAN_SQUARE)


def _slots_for(group: Group, p: Tensor, kept: Collection[str]) -> tuple[Slot, ...]:
    return _SLOTS[:1] if takes_muon(group, p) else _SLOTS[1:]


def _check_group(group: Group) -> None:
    Iteration.of(group)
    if group.get("amsgrad"):
        raise ValueError("Muon's AdamW has no amsgrad")


_RULE = Rule(
    "muon",
    _SLOTS,
    (
        LR,
        *BETAS,
        Hyperparameter("adam_eps"),
        WEIGHT_DECAY,
        Hyperparameter("momentum"),
        Choice("nesterov", True),
        Choice("use_muon", True),
    ),
    _slots_for,
    shaping="use_muon",
    preview=Orthogonalise,
    switches={"amsgrad": False},
    check_group=_check_group,
    own_keys=("betas", "adam_eps", "use_muon"),
)


class Muon(FusedOptimizer, rule=_RULE):
    """`torch.optim.Muon` for matrices and AdamW for the rest, in one step with all that `AdamW` adds.

        m = momentum * m + (1 - momentum) * g
        u = orthogonalised(momentum * m + (1 - momentum) * g if nesterov else m)
        p = p - lr * weight_decay * p - lr * adjustment * u

    A tensor of more dimensions is taken as a matrix of `shape[0]` rows. Parameters of fewer than two dimensions take
    AdamW, and so do groups with `"use_muon": False`, which is where embeddings and the output layer belong.

    Args:
        params, lr, weight_decay: as for `AdamW`.
        momentum: how much of `m` each step keeps.
        nesterov: look ahead along `m`.
        ns_coefficients: `(a, b, c)` of the Newton-Schulz iteration `x = a * x + (b * s + c * s @ s) @ x`,
            where `s = x @ x.T`.
        eps: the least norm by which a matrix is divided before that iteration.
        ns_steps: how often it is applied.
        adjust_lr_fn: None or "original" for an adjustment of `sqrt(max(1, rows / columns))`, and "match_rms_adamw" for
            `0.2 * sqrt(max(rows, columns))`, which lets Muon and AdamW share a learning rate.
        betas, adam_eps: `betas` and `eps` of the parameters that take AdamW. In a group with
            `"use_muon": False`, "eps" means `adam_eps`.
        maximize, max_norm, clip, skip, noise_std, ema, state_dtype, generator, backend: as for `AdamW`.

    Example:
        >>> model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 4))
        >>> groups = [{"params": model[0].parameters(), "use_muon": False}, {"params": model[1].parameters()}]
        >>> optimizer = ak.Muon(groups, adjust_lr_fn="match_rms_adamw", max_norm=1.0)
        >>> model(torch.tensor([1, 2])).sum().backward()
        >>> optimizer.step()
        >>> ["momentum_buffer" in optimizer.state[p] for p in model.parameters()]
        [False, True, False]
    """

    def __init__(
        self, params: Iterable[Any], lr: Scalar = 1e-3, weight_decay: Scalar = 0.1, momentum: float = 0.95,
        nesterov: bool = True, ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7, ns_steps: int = 5, adjust_lr_fn: str | None = None, *,
        betas: tuple[Scalar, Scalar] = (0.9, 0.95), adam_eps: float = 1e-8, maximize: bool = False,
        max_norm: Scalar | None = None, clip: Guard | None = None, skip: Guard | None = None, noise_std: Scalar = 0.0,
        ema: Averages = None, state_dtype: str = "float32",
        generator: torch.Generator | None = None, backend: str | None = None,
    ) -> None:  # fmt: skip
        defaults: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        defaults |= {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        defaults |= {"adam_betas": betas, "adam_eps": adam_eps, "maximize": maximize}
        super().__init__(params, defaults, max_norm, clip, skip, noise_std, ema, state_dtype, generator, backend)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters with hyperparameters of their own, as in `torch.optim.Optimizer`."""
        if isinstance(param_group, dict):
            # With "betas" among the defaults, PyTorch's cyclic schedulers would cycle them in place of the momentum.
            param_group.setdefault("betas", self.defaults["adam_betas"])
            if not param_group.get("use_muon", True) and "eps" in param_group:
                param_group.setdefault("adam_eps", param_group.pop("eps"))
        super().add_param_group(param_group)
        del param_group["adam_betas"]
