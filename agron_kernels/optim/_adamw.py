"""AdamW with unscaling, overflow check, clip, noise and EMA in the same two passes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import AdamWStep, Adjustment, Column, Scalar
from .._core import checks, dispatch, distributed
from .._core.scalars import widen
from ..clip._gradients import is_finite
from ..clip._noise import NoiseStream
from ..ema import EMA
from ..ema._ema import plan_update
from . import _adamw_plan, _adamw_state
from ._frame import FusedOptimizer
from ._handover import StepInput, handed_to
from ._stabilisers import Stabilisers, noise_stream_of

_STATE_VERSION = 1
_BETA = checks.Interval(0.0, 1.0, "[)")


class AdamW(FusedOptimizer):
    """`torch.optim.AdamW` with global clipping, gradient noise and an EMA, in two passes and with no host read.

    Gradients are only read. If their norm is not finite the step is skipped: weights, moments, step counts and EMA
    keep their bits. 16-bit parameters get float32 moments and a float32 residual that keeps what rounding loses.

    Args:
        max_norm: clip the 2-norm over all parameter groups to this.
        noise_std: add Gaussian noise after clipping, from one key drawn from `generator`.
        ema: an `EMA` of the model, on its device, which each step updates. Do not call its `update()` too.

    Attributes:
        max_norm, noise_std: may be changed between steps.
        grad_norm: the last step's norm, unscaled and before clipping, as a 0-d tensor.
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
        self.max_norm, self.noise_std, self.ema = max_norm, noise_std, ema
        self._generator, self._backend = generator, backend
        Stabilisers.of(self)
        checks.instance("generator", generator, torch.Generator, optional=True)
        dispatch.requested(backend)
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        if ema is not None:
            plan_update(ema, tuple(self._parameters()))
        noise_stream_of(self)
        self._note_stream()
        self.grad_norm = self._zero_norm()

    @property
    def skipped(self) -> Tensor:
        """Whether the last step was skipped, as a 0-d boolean tensor."""
        return ~is_finite(self.grad_norm)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        checks.instance("param_group", param_group, dict)
        _hyperparameters(self.defaults | param_group)
        super().add_param_group(param_group)
        distributed.refuse_hidden_shards(param_group["params"])
        self._fill_state(param_group["params"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        params, feed = self._parameters(), handed_to(self)
        if feed is None:
            grad_scale = getattr(self, "grad_scale", None)
            scale = 1.0 if grad_scale is None else 1 / widen(grad_scale.reshape(()))
            feed = StepInput([p.grad for p in params], scale, Stabilisers.of(self), noise_stream_of(self))
        with torch.no_grad():
            self._step(params, feed)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with the noise stream in the first group."""
        self._note_stream()
        return {"version": _STATE_VERSION, **super().state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this class or of `torch.optim.AdamW`."""
        # The base class would round the moments to each parameter's dtype. So the last hook before it takes them
        # out, and the first hook after it puts them in, and a user's hooks see the whole state.
        taken: list[Any] = []

        def take_out(_: Any, state: dict[str, Any]) -> dict[str, Any]:
            groups, *taken[:] = self._checked(state)
            return {"state": {}, "param_groups": groups}

        def put_in(_: Any) -> None:
            saved, self._stream = taken
            self.state.update({p: _adamw_state.made_for(p, state) for p, state in saved.items()})
            self._fill_state(self._parameters())
            self._note_stream()

        checks.instance("state_dict", state_dict, dict)
        with self.register_load_state_dict_pre_hook(take_out), self.register_load_state_dict_post_hook(put_in, True):
            super().load_state_dict(state_dict)

    def _checked(self, state_dict: dict[str, Any]) -> tuple[list[Any], dict[Tensor, Any], NoiseStream | None]:
        """The groups, each parameter's state and the noise stream of a saved state."""
        checks.state("AdamW", state_dict, _STATE_VERSION, ("state", "param_groups"))
        groups = [dict(group) for group in state_dict["param_groups"]]
        sizes = [[len(group["params"]) for group in side] for side in (groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"the saved state has parameter groups of sizes {sizes[0]}, this optimizer of {sizes[1]}")
        key, count = groups[0].pop("noise_key", None), groups[0].pop("noise_count", 0)
        stream = self._stream if key is None else NoiseStream.from_state({"key": key, "count": count})
        saved = {}
        for k, (group, own) in enumerate(zip(groups, self.param_groups, strict=True)):
            checks.state("AdamW", group, _STATE_VERSION, ("lr", "betas", "eps", "weight_decay"))
            _hyperparameters(group)
            for i, (index, p) in enumerate(zip(group["params"], own["params"], strict=True)):
                if state := state_dict["state"].get(index):
                    name = own["param_names"][i] if "param_names" in own else _adamw_plan.name(k).format(i)
                    _adamw_state.check(name, state, p)
                    saved[p] = state
        return groups, saved, stream

    def __getstate__(self) -> dict[str, Any]:
        own = ("max_norm", "noise_std", "ema", "grad_norm", "_generator", "_backend", "_stream")
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def _note_stream(self) -> None:
        """Distributed checkpoints keep nothing but the parameters' state and the keys that the live groups have."""
        if self._stream is not None:
            noise = self._stream.state_dict()
            self.param_groups[0].update(noise_key=noise["key"], noise_count=noise["count"])

    def _parameters(self) -> list[Tensor]:
        return list(itertools.chain.from_iterable(group["params"] for group in self.param_groups))

    def _zero_norm(self) -> Tensor:
        return torch.zeros((), dtype=torch.float32, device=next((p.device for p in self._parameters()), None))

    def _fill_state(self, params: Iterable[Tensor]) -> None:
        """The state exists from the start: a distributed checkpoint loads nothing into an empty one."""
        for p in params:
            if p.requires_grad and not self.state.get(p) and not torch.nn.parameter.is_lazy(p):
                self.state[p] = _adamw_state.made_for(p, {})

    def _step(self, params: list[Tensor], feed: StepInput) -> None:
        grads, scale, stabilisers, stream = feed
        grads = [p.grad for p in params] if grads is None else grads
        sharded = distributed.any_dtensor(params)
        if sharded:
            grads = distributed.aligned(grads, params)
        stepping = [None if grad is None else p for p, grad in zip(params, grads, strict=True)]
        ema = stabilisers.ema
        update_ema = None if ema is None else plan_update(ema, tuple(params))
        averages: Column = [None] * len(params)
        if update_ema is not None:
            averages = [None if p is None else a for p, a in zip(stepping, update_ema.averages, strict=True)]
            update_ema.take_back(i for i, p in enumerate(stepping) if p is None)
        settings = [_hyperparameters(group) for group in self.param_groups]
        sizes = [len(group["params"]) for group in self.param_groups]
        planner = _adamw_plan.Planner(self.state, sharded, stream is not None, self._backend)
        gradients, groups = planner.plan(grads, stepping, averages, sizes)

        if gradients.device is None:
            stream = None
        norm = self._zero_norm() if gradients.device is None else gradients.norm(2.0, scale)
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            norm = torch.where(torch.as_tensor(found_inf, device=norm.device).reshape(()) > 0, math.inf, norm)
        noise = None if stream is None else gradients.noise(stabilisers.noise_std, stream)
        stepped = None if update_ema is None and noise is None else is_finite(norm)
        adjustment = Adjustment(norm, stabilisers.limit, scale, noise=noise)

        def update(ema_weight: Scalar) -> None:
            for group, step in zip(groups, settings, strict=True):
                group.run(adjustment, step._replace(ema_weight=ema_weight))

        if update_ema is None:
            update(0.0)
        else:
            update(update_ema.weight)
            update_ema.finish(lambda: is_finite(norm))
        if sharded:
            distributed.mark_written([*stepping, *averages])
        if stream is not None:
            stream.advance(stepped)
        self.grad_norm = norm


def _hyperparameters(group: dict[str, Any]) -> AdamWStep:
    for option in ("amsgrad", "maximize"):
        if group.get(option):
            raise ValueError(f"{option}=True is not supported")
    if not group.get("decoupled_weight_decay", True) and group["weight_decay"]:
        raise ValueError("these are settings of Adam, whose weight decay is not that of AdamW")
    if not isinstance(group["betas"], tuple | list) or len(group["betas"]) != 2:
        raise TypeError(f"betas must be two numbers, got {group['betas']!r}")
    return AdamWStep(
        checks.scalar("lr", group["lr"], checks.NON_NEGATIVE),
        checks.number("betas[0]", group["betas"][0], _BETA),
        checks.number("betas[1]", group["betas"][1], _BETA),
        checks.number("eps", group["eps"], checks.NON_NEGATIVE),
        checks.number("weight_decay", group["weight_decay"], checks.NON_NEGATIVE),
    )
