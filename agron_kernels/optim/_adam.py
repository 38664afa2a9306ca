"""AdamW and Adam. Their arithmetic is the rule "adam" of each back end."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import Scalar
from ._frame import Averages, FusedOptimizer
from ._rule import BETAS, LR, MEAN, MEAN_SQUARE, WEIGHT_DECAY, Choice, Group, Hyperparameter, Rule, Slot
from ._saving import remark
from ._stabilisers import Guard

_DECOUPLED = "decoupled_weight_decay"
_SLOTS = (MEAN, MEAN_SQUARE, Slot("max_exp_avg_sq", non_negative=True, optional=True))
_SETTINGS: tuple[Hyperparameter | Choice, ...] = (LR, *BETAS, Hyperparameter("eps"), WEIGHT_DECAY, Choice("amsgrad"))


def _slots_for(group: Group, p: Tensor, kept: Collection[str]) -> tuple[Slot, ...]:
    return _SLOTS if group.get("amsgrad") or _SLOTS[2].key in kept else _SLOTS[:2]


_FOREIGN_KEYS = {"adam_eps": "Muon", "always_adapt": "LAMB"}  # Their states have the same moments, and would load.


def _refuse_foreign_keys(group: Group) -> None:
    for key, name in _FOREIGN_KEYS.items():
        if group.get(key) is not None:
            raise ValueError(f"{key} is a setting of {name}, whose steps are not those of Adam")


def _refuse_coupled_decay(group: Group) -> None:
    _refuse_foreign_keys(group)
    decay = group.get("weight_decay")
    if not group.get(_DECOUPLED, True) and (isinstance(decay, Tensor) or decay):
        raise ValueError("these are settings of Adam, whose weight decay is not that of AdamW")


_ADAM = Rule("adam", _SLOTS, (*_SETTINGS, Choice(_DECOUPLED)), _slots_for, shaping="amsgrad")
_ADAM = _ADAM._replace(own_keys=(_DECOUPLED,), switches=dict.fromkeys(_FOREIGN_KEYS), check_group=_refuse_foreign_keys)
_ADAMW = _ADAM._replace(
    own_keys=(),
    settings=(*_SETTINGS, Choice(_DECOUPLED, True, is_fixed=True)),
    switches={_DECOUPLED: True, **_ADAM.switches},
    check_group=_refuse_coupled_decay,
)


class AdamW(FusedOptimizer, rule=_ADAMW):
    """`torch.optim.AdamW` with clipping, spike skipping, noise and moving averages, in two passes and no host sync.

    On its step t = 1, 2, ..., a parameter p with gradient g becomes

        g = g * min(1, max_norm / (norm + 1e-6)) * factor + noise_std * N(0, 1)
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        p = p - lr * weight_decay * p - lr * (m / (1 - beta1 ** t)) / (sqrt(v / (1 - beta2 ** t)) + eps)

    where `norm` is the 2-norm of the gradients of all groups together, and `factor` comes from `clip`. The gradients
    are only read, unless a `GradScaler` has left their unscaling to the step. If their norm is not finite, the step is
    skipped and changes nothing. A 16-bit parameter has a residual in the state, which keeps what rounding would lose.

    The optimizers of this package keep these keys in `state[p]`, which is allocated on first use:

        exp_avg, exp_avg_sq,              a moment, under PyTorch's name
        max_exp_avg_sq, momentum_buffer
        the same + _codes and _scales     its 8-bit form. A signed code c means scale * c / (254 - abs(c)),
                                          and an unsigned one scale * (c / 255) ** 2
        residual                          what to add to the weight
        residual_int16, residual_int8     a signed share, out of 65,536 or 256, of the way to the weight's next
                                          value; positive is away from 0. The first is saved as pairs of int8

    A saved `momentum_buffer` of 8-bit state is a placeholder, so that PyTorch's classes raise instead of losing it.
    Loading refuses a negative or non-finite step count, a NaN moment, an infinite first moment and a negative second
    one. A learning rate that has rounded to just below 0, down to -1e-12, counts as 0. Up to four EMAs move in the
    step's own pass, and each further one takes another.

    A guard of your own is saved if it has a `state_dict`. One that is assigned after `load_state_dict` gets its loaded
    state, unless it has a history already. On a skipped step, `clip` is not called on a CPU; on a GPU it gets NaN, and
    must keep its state. A factor that is negative or not finite raises on a CPU, and skips the step on a GPU. A zero
    gradient keeps the factor 1.

    Args:
        params: the parameters, or dictionaries of them with their own values of the arguments up to `maximize`, and
            of `state_dtype`.
        lr: the learning rate, a number or a 0-d tensor.
        betas: `(beta1, beta2)`, how much of the mean `m` and of the mean square `v` each step keeps.
        eps: keeps the update finite where `v` is 0.
        weight_decay: the share of a weight, times `lr`, that each step takes away.
        amsgrad: divide by the largest `v` so far.
        maximize: step along the gradient, and not against it.
        max_norm: clip the norm to this. None does not clip.
        clip: an `AdaGC`, or any function from the tensors' norms after `max_norm` to one factor, or one for each.
        skip: a `SpikeSkip`, or any function from the norm to a boolean. Where it is true, the step changes nothing.
        noise_std: the standard deviation of the noise that is added after the clip.
        ema: an `EMA` of the model, on its device, or a list of them. Each step updates them, so do not call `update()`.
        state_dtype: "float32", "bfloat16" or "int8". For a bfloat16 weight the state takes 12, 6 or 3.25 bytes.
        generator: the one key of the noise stream is drawn from this, or else from torch's default generator.
        backend: "triton", "native" or "reference". None chooses for each tensor.
        foreach, fused, capturable: ignored, since every step is fused and can be captured.
        differentiable: must be False.

    Attributes:
        max_norm, clip, skip, noise_std: may be changed between steps.
        grad_norm: the last step's norm, unscaled and before clipping, as a 0-d tensor.
        grad_norms: the same for each parameter, in the order of the groups; 0 where there was no gradient.

    Example:
        >>> weight = nn.Parameter(torch.ones(2))
        >>> optimizer = ak.AdamW([weight], lr=0.1, weight_decay=0.0, max_norm=1.0)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> optimizer.grad_norm, weight.detach()
        (tensor(5.), tensor([0.9000, 1.1000]))
    """

    def __init__(
        self, params: Iterable[Any], lr: Scalar = 1e-3, betas: tuple[Scalar, Scalar] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: Scalar = 1e-2, amsgrad: bool = False, *, maximize: bool = False,
        max_norm: Scalar | None = None, clip: Guard | None = None, skip: Guard | None = None, noise_std: Scalar = 0.0,
        ema: Averages = None, state_dtype: str = "float32",
        generator: torch.Generator | None = None, backend: str | None = None,
        foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False,
    ) -> None:  # fmt: skip
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        # A distributed checkpoint must have every key of the live groups, and those of version 1 lack these two.
        defaults |= {key: value for key, value in [("amsgrad", amsgrad), ("maximize", maximize)] if value is not False}
        super().__init__(
            params, defaults, max_norm, clip, skip, noise_std, ema, state_dtype, generator, backend, differentiable
        )

    def _saved_form(self, saved: dict[str, Any]) -> dict[str, Any]:
        """PyTorch's Adam takes the decay of a group that is silent on the matter for an L2 penalty."""
        groups = [{_DECOUPLED: remark("AdamW")} | group for group in saved["param_groups"]]
        return super()._saved_form(saved | {"param_groups": groups})

    def _loaded_group(self, group: dict[str, Any], is_ours: bool) -> dict[str, Any]:
        if isinstance(group.get(_DECOUPLED), Mapping):
            del group[_DECOUPLED]
        return group


class Adam(FusedOptimizer, rule=_ADAM):
    """`torch.optim.Adam`, with all that `AdamW` adds. Its weight decay goes into the gradient, after clip and noise:

        g = g + weight_decay * p

    Args:
        params, lr, betas, eps, amsgrad: as for `AdamW`.
        weight_decay: the factor of the L2 penalty.
        decoupled_weight_decay: decay the weights as `AdamW` does.
        maximize, max_norm, clip, skip, noise_std, ema, state_dtype, generator, backend: as for `AdamW`.
        foreach, fused, capturable, differentiable: as for `AdamW`.

    Example:
        >>> weight = nn.Parameter(torch.ones(2))
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> ak.Adam([weight], lr=0.1).step()
        >>> weight.detach()
        tensor([0.9000, 1.1000])
    """

    def __init__(
        self, params: Iterable[Any], lr: Scalar = 1e-3, betas: tuple[Scalar, Scalar] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: Scalar = 0.0, amsgrad: bool = False, *, decoupled_weight_decay: bool = False,
        maximize: bool = False,
        max_norm: Scalar | None = None, clip: Guard | None = None, skip: Guard | None = None, noise_std: Scalar = 0.0,
        ema: Averages = None, state_dtype: str = "float32",
        generator: torch.Generator | None = None, backend: str | None = None,
        foreach: bool | None = None, fused: bool | None = None, capturable: bool = False, differentiable: bool = False,
    ) -> None:  # fmt: skip
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        defaults |= {"maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(
            params, defaults, max_norm, clip, skip, noise_std, ema, state_dtype, generator, backend, differentiable
        )

    def _loaded_group(self, group: dict[str, Any], is_ours: bool) -> dict[str, Any]:
        """This class always saves the key. Of ours, only those that decouple their decay may leave it out."""
        is_decoupled = isinstance(group[_DECOUPLED], Mapping) if _DECOUPLED in group else is_ours
        return group | {_DECOUPLED: True} if is_decoupled else group
