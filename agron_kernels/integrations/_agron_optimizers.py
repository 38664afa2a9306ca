"""Our optimizers with the names, constructors and saved layout of Agron's.

A saved state is what Agron's class would save, with two more keys at the top, which that class ignores: "version", and
the "residuals" of 16-bit weights. Inside "state", Agron would round those to 16 bits and keep them as they went stale.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from .. import optim
from .._backends.protocol import Blend, Column
from .._core import checks
from ..algorithms._blending import blend_
from ..optim._frame import FusedOptimizer
from ..optim._matrices import LAYOUT_KEYS
from ..optim._muon import _RULE as _MUON
from ..optim._newton_schulz import Iteration
from ..optim._orthogonal import Orthogonalise
from ..optim._parameters import Parameters
from ..optim._rule import BETAS, Group, Hyperparameter

_VERSION = 1
_MOMENTS = {"exp_avg": "m", "exp_avg_sq": "v", "max_exp_avg_sq": "max_v"}

State = dict[str, Any]


class _AgronLayout(FusedOptimizer):
    """Saves and loads the state under Agron's keys."""

    _agron_keys: ClassVar[Mapping[str, str]] = _MOMENTS  # by our key

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters with hyperparameters of their own, as in `torch.optim.Optimizer`."""
        if isinstance(param_group, dict) and "state_dtype" in param_group:
            raise ValueError("Agron could not load compact state; for state_dtype, use the optimizers of agron_kernels")
        super().add_param_group(param_group)

    def _saved_form(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The state, in a form that Agron's own class loads."""
        saved, states, residuals = super()._saved_form(saved), {}, {}
        groups = {index: group for group in saved["param_groups"] for index in group["params"]}
        for index, ours in saved["state"].items():
            state = {self._agron_keys.get(key, key): value for key, value in ours.items()}
            if "residual" in state:
                residuals[index] = state.pop("residual")
            count = int(state.pop("step"))
            # Agron counts steps only beside a mean square. A count that it does not advance would come back stale.
            states[index] = self._exported(state | {"step": count} if "v" in state else state, groups[index])
        return saved | {"version": _VERSION, "state": states, "residuals": residuals}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this class or of Agron's, or raise with nothing changed."""
        checks.state(type(self).__name__, state_dict, _VERSION, ("state", "param_groups"))
        residuals, own_keys = state_dict.get("residuals", {}), {theirs: key for key, theirs in self._agron_keys.items()}
        checks.instance('the saved "state"', state_dict["state"], Mapping)
        checks.instance('the saved "residuals"', residuals, Mapping)
        states = {}
        for index, state in state_dict["state"].items():
            checks.instance(f"the saved state of parameter {index}", state, Mapping)
            states[index] = {own_keys.get(key, key): value for key, value in state.items()}
            if index in residuals:
                states[index]["residual"] = residuals[index]
        super().load_state_dict(self._imported({"state": states, "param_groups": state_dict["param_groups"]}))

    def _exported(self, state: State, group: Group) -> State:
        """The last changes to the state of a parameter of this group."""
        return state

    def _imported(self, saved: dict[str, Any]) -> dict[str, Any]:
        return saved


class Adam(_AgronLayout, optim.Adam):
    def __init__(
        self, params: Iterable[Any], lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0.0, amsgrad: bool = False,
    ) -> None:  # fmt: skip
        optim.Adam.__init__(self, params, lr, betas, eps, weight_decay, amsgrad)


class AdamW(_AgronLayout, optim.AdamW):
    def __init__(
        self, params: Iterable[Any], lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0.01, amsgrad: bool = False,
    ) -> None:  # fmt: skip
        optim.AdamW.__init__(self, params, lr, betas, eps, weight_decay, amsgrad)
        for settings in (self.defaults, *self.param_groups):  # Agron's class needs the key, which ours may leave out.
            settings.setdefault("amsgrad", amsgrad)

    def _saved_form(self, saved: dict[str, Any]) -> dict[str, Any]:
        saved = super()._saved_form(saved)
        for group in saved["param_groups"]:
            if isinstance(group.get("decoupled_weight_decay"), Mapping):  # a note that only PyTorch's Adam reads
                del group["decoupled_weight_decay"]
        return saved


class SGD(_AgronLayout, optim.SGD):
    def __init__(
        self, params: Iterable[Any], lr: float = 1e-2, momentum: float = 0.0, dampening: float = 0.0,
        weight_decay: float = 0.0, nesterov: bool = False,
    ) -> None:  # fmt: skip
        optim.SGD.__init__(self, params, lr, momentum, dampening, weight_decay, nesterov)


class Lion(_AgronLayout, optim.Lion):
    def __init__(
        self, params: Iterable[Any], lr: float = 1e-4, betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.01,
    ) -> None:  # fmt: skip
        optim.Lion.__init__(self, params, lr, betas, weight_decay)


class LAMB(_AgronLayout, optim.LAMB):
    def __init__(
        self, params: Iterable[Any], lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-6,
        weight_decay: float = 0.01,
    ) -> None:  # fmt: skip
        optim.LAMB.__init__(self, params, lr, betas, eps, weight_decay, always_adapt=True)


_MUON_MOMENTUM = checks.Interval(0.0, 1.0, "[)")
_LEAST_NORM = 1e-7  # of Agron's direction, before it is orthogonalised
_SCALE = "momentum_scale"  # the key of a group that tells our buffers' ratio to Agron's


def _scale_of(group: Group) -> float:
    """Agron sums the gradients, where our rule takes their moving mean. So our buffer is its buffer times this."""
    return 1 - checks.number("momentum", group.get("momentum"), _MUON_MOMENTUM)


def _with_our_eps(group: Group) -> Group:
    return {**group, "eps": _LEAST_NORM * _scale_of(group)}


def _check_muon_group(group: Group) -> None:
    Iteration.of(_with_our_eps(group))


class _Orthogonalise(Orthogonalise):
    dtype = torch.float32  # as Agron's. The iteration would amplify bfloat16's rounding of a gradient of low rank

    def __init__(self, parameters: Parameters, groups: Sequence[Group], grads: Column, replicas: Any) -> None:
        super().__init__(parameters, list(map(_with_our_eps, groups)), grads, replicas)


class _AdamEps(Hyperparameter):
    """In Agron's groups, "eps" is that of the parameters which take Adam."""

    key = "eps"


_MUON_SETTINGS = {beta.name: beta._replace(pair=("adam_betas", i)) for i, beta in enumerate(BETAS)}
_MUON_SETTINGS["adam_eps"] = _AdamEps("adam_eps")
_AGRON_MUON = _MUON._replace(
    settings=tuple(_MUON_SETTINGS.get(setting.name, setting) for setting in _MUON.settings),
    preview=_Orthogonalise,
    switches={},
    check_group=_check_muon_group,
    own_keys=LAYOUT_KEYS,
)


class Muon(_AgronLayout, rule=_AGRON_MUON):
    _agron_keys: ClassVar[Mapping[str, str]] = _MOMENTS | {"momentum_buffer": "momentum"}

    def __init__(
        self, params: Iterable[Any], lr: float = 0.02, momentum: float = 0.95, nesterov: bool = True,
        weight_decay: float = 0.0, ns_steps: int = 5, eps: float = 1e-8, adam_betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:  # fmt: skip
        defaults: dict[str, Any] = {"lr": lr, "momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay}
        defaults |= {"ns_steps": ns_steps, "eps": eps, "adam_betas": adam_betas}
        defaults["ns_coefficients"] = (3.4445, -4.775, 2.0315)
        super().__init__(
            params, defaults, max_norm=None, clip=None, skip=None, noise_std=0.0, ema=None, state_dtype="float32",
            generator=None, backend=None,
        )  # fmt: skip

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. If a scheduler has changed the momentum, the buffers are first brought to its scale."""
        for group, scale in [(group, _scale_of(group)) for group in self.param_groups]:
            if (old := group.get(_SCALE, scale)) != scale:
                states = [self.state.get(p, {}) for p in group["params"]]
                buffers = [state["momentum_buffer"] for state in states if "momentum_buffer" in state]
                blend_(buffers, buffers, Blend.SCALE, scale / old, None)
            group[_SCALE] = scale
        return super().step(closure)

    def _saved_form(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The momentum buffers in it are copies."""
        saved = super()._saved_form(saved)
        return saved | {"param_groups": [_in_agrons_keys(group) for group in saved["param_groups"]]}

    def _exported(self, state: State, group: Group) -> State:
        return state | {"momentum": state["momentum"] / group.get(_SCALE, 1.0)} if "momentum" in state else state

    def _imported(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Agron's buffers have the scale 1, which the next step corrects."""
        checks.instance('the saved "param_groups"', groups := saved["param_groups"], Sequence)
        return saved | {"param_groups": [{**g, _SCALE: 1.0} if isinstance(g, Mapping) else g for g in groups]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle that has stepped three dimensions without `flatten` is from when they were always flattened."""
        for group in state["param_groups"] if "defaults" in state else ():
            if any(p.ndim == 3 and state["state"].get(p, {}).get("step", 0) > 0 for p in group["params"]):
                group.setdefault("flatten", True)
        super().__setstate__(state)


def _in_agrons_keys(group: Group) -> dict[str, Any]:
    """The layout of the matrices is not saved, so a load keeps that of the live group."""
    return {key: value for key, value in group.items() if key not in (_SCALE, *LAYOUT_KEYS)}


CLASSES: dict[str, type[FusedOptimizer]] = {cls.__name__: cls for cls in (Adam, AdamW, SGD, Lion, LAMB, Muon)}
