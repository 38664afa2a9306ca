"""Muon. Its momentum is the rule "muon" of each back end, and _orthogonal.py has what follows that."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends.protocol import Scalar
from ._frame import Averages, FusedOptimizer
from ._matrices import LAYOUT_KEYS, Layout, checked_keys
from ._newton_schulz import Iteration
from ._orthogonal import Orthogonalise, name_in, takes_muon
from ._rule import BETAS, LR, MEAN, MEAN_SQUARE, WEIGHT_DECAY, Choice, Group, Hyperparameter, Rule, Slot
from ._saving import needs_state, pack_settings, unpack_settings
from ._stabilisers import Guard

_SLOTS = (Slot("momentum_buffer"), MEAN, MEAN_SQUARE)


def _slots_for(group: Group, p: Tensor, kept: Collection[str]) -> tuple[Slot, ...]:
    return _SLOTS[:1] if takes_muon(group, p) else _SLOTS[1:]


def _check_group(group: Group) -> None:
    Iteration.of(group)
    checked_keys(group)
    if "process_group" in group:
        raise ValueError("process_group is one setting for the whole optimizer, and cannot be a key of a group")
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
    own_keys=("betas", "adam_eps", "use_muon", *LAYOUT_KEYS),
)


class Muon(FusedOptimizer, rule=_RULE):
    """`torch.optim.Muon` for matrices and AdamW for the rest, in one step with all that `AdamW` adds.

        m = momentum * m + (1 - momentum) * g
        u = orthogonalised(momentum * m + (1 - momentum) * g if nesterov else m)
        p = p - lr * weight_decay * p - lr * adjustment * u

    Parameters of fewer than two dimensions take AdamW, and so do groups with `"use_muon": False`, which is where
    embeddings and the output layer belong. `muon_groups` makes such groups.

    The iteration runs on the Gram matrix where one side is at least twice the other. A matrix with a side under 128 is
    multiplied in float32, and a float64 one in float64. Sharing matrices among ranks takes two collectives for each
    mesh dimension and 2^26 elements a rank. Experts that a rank holds whole never travel.

    Args:
        params, lr, weight_decay: as for `AdamW`.
        momentum: how much of `m` each step keeps.
        nesterov: look ahead along `m`.
        ns_coefficients: `(a, b, c)` of the Newton-Schulz iteration `x = a * x + (b * s + c * s @ s) @ x`,
            where `s = x @ x.T`; or a sequence of `ns_steps` such triples.
        eps: the least norm by which a matrix is divided before that iteration.
        ns_steps: how often it is applied.
        adjust_lr_fn: None or "original" for an adjustment of `sqrt(max(1, rows / columns))`, and "match_rms_adamw" for
            `0.2 * sqrt(max(rows, columns))`, which lets Muon and AdamW share a learning rate.
        betas, adam_eps: `betas` and `eps` of the parameters that take AdamW. A group that is given
            with `"use_muon": False` has its "eps" renamed to "adam_eps".
        flatten: how to read a parameter of over two dimensions. True: as one matrix of `shape[0]` rows, like a
            convolution's filters. False: as a stack of matrices in its last two dimensions, like experts. None
            flattens four dimensions or more, and refuses three. Also a key of a group.
        split: the rows of each matrix that a fused projection holds, such as `(q, k, v)`. Also a key of a group.
        process_group: ranks with equal weights and gradients, among which each matrix is orthogonalised once.
            `TrainStep` and `FusedTrainer` set it under DDP, and DTensors use their mesh. False keeps each replica to
            itself. It is an attribute too. No pickle or saved state holds the group.
        maximize, max_norm, clip, skip, noise_std, ema, state_dtype, generator, backend: as for `AdamW`.

    Example:
        >>> model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 4), nn.Linear(4, 10, bias=False))
        >>> optimizer = ak.Muon(ak.muon_groups(model), adjust_lr_fn="match_rms_adamw", max_norm=1.0)
        >>> model(torch.tensor([1, 2])).sum().backward()
        >>> optimizer.step()
        >>> ["momentum_buffer" in optimizer.state[p] for p in model.parameters()]
        [False, True, False, False]
    """

    _fixed = (*FusedOptimizer._fixed, *LAYOUT_KEYS)  # type: ignore[assignment]
    _partition: Any
    _process_group: Any

    def __init__(
        self, params: Iterable[Any], lr: Scalar = 1e-3, weight_decay: Scalar = 0.1, momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7, ns_steps: int = 5, adjust_lr_fn: str | None = None, *,
        betas: tuple[Scalar, Scalar] = (0.9, 0.95), adam_eps: float = 1e-8,
        flatten: bool | None = None, split: Sequence[int] | None = None, process_group: Any = None,
        maximize: bool = False,
        max_norm: Scalar | None = None, clip: Guard | None = None, skip: Guard | None = None, noise_std: Scalar = 0.0,
        ema: Averages = None, state_dtype: str = "float32",
        generator: torch.Generator | None = None, backend: str | None = None,
    ) -> None:  # fmt: skip
        defaults: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        defaults |= {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        defaults |= {"adam_betas": betas, "adam_eps": adam_eps, "maximize": maximize}
        defaults |= {key: value for key, value in (("flatten", flatten), ("split", split)) if value is not None}
        super().__init__(params, defaults, max_norm, clip, skip, noise_std, ema, state_dtype, generator, backend)
        self.process_group = False if process_group is None and self._partition is not None else process_group

    @property
    def process_group(self) -> Any:
        """The replicas that share the orthogonalisation: a process group, None or False."""
        return self._process_group

    @process_group.setter
    def process_group(self, group: Any) -> None:
        if group is not None and group is not False:
            if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
                raise TypeError(f"process_group must be a process group of this rank, None or False, got {group!r}")
            if self._partition is not None:
                raise ValueError("under ZeroRedundancyOptimizer the ranks step different parameters, and share none")
        vars(self._guarded_optimizer())["_process_group"] = group  # also through a wrapper, such as Lightning's

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters with hyperparameters of their own, as in `torch.optim.Optimizer`."""
        if isinstance(param_group, dict):
            # With "betas" among the defaults, PyTorch's cyclic schedulers would cycle them in place of the momentum.
            param_group.setdefault("betas", self.defaults["adam_betas"])
            if not param_group.get("use_muon", True) and "eps" in param_group:
                param_group.setdefault("adam_eps", param_group.pop("eps"))
        super().add_param_group(param_group)
        del param_group["adam_betas"]
        try:
            for p in _matrix_parameters(param_group):
                Layout.of(param_group, p, functools.partial(name_in, self.param_groups, p))
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def _saved_form(self, saved: dict[str, Any]) -> dict[str, Any]:
        groups = [pack_settings(group, LAYOUT_KEYS) for group in saved["param_groups"]]
        return super()._saved_form(saved | {"param_groups": groups})

    def _loaded_group(self, group: dict[str, Any], is_ours: bool) -> dict[str, Any]:
        return unpack_settings(group, LAYOUT_KEYS)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_process_group": False if self._process_group is False else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "defaults" in state and "_process_group" not in state:  # a pickle from before `flatten`, which always did
            state = state | {"_process_group": None}
            for group in state["param_groups"]:
                if any(p.ndim == 3 for p in _matrix_parameters(group)):
                    group["flatten"] = True
        super().__setstate__(state)


def _matrix_parameters(group: Group) -> list[Tensor]:
    return [p for p in group["params"] if needs_state(p) and takes_muon(group, p)]


def share_among_replicas(optimizer: torch.optim.Optimizer, group: Any) -> None:
    """Tell a `Muon` of DDP's process group, unless its user has chosen for it. Any other optimizer is left alone."""
    if isinstance(optimizer, Muon) and optimizer.process_group is None:
        optimizer.process_group = group
