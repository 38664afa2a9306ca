"""The whole optimizer step: clip, noise, any rule of rules.py, and the EMA."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import agron_kernels as ak

from ..._backends.reference.storage import Stored, decoded
from . import noise, rules
from .compiled import Sweep
from .lists import DECAY, Accumulate, Clip, exact_ema, exact_norm, lerp_, weighted_mean
from .rules import Optimizers, Rule
from .work import Outputs, Peers, Run, Shape, exact

_SLOT_NAMES = ("first moments", "second moments")
# For each `state_dtype`: the bytes of a slot and of a residual, and the relative error of storing a slot twice.
_STORAGES = {"float32": (4, 4, 0.0), "bfloat16": (2, 2, 0.015), "int8": (1.125, 1, 0.03)}
_BFLOAT16_PRODUCTS = 0.1  # the error of Muon's iteration, as a share of its largest update


def _whole_step_(update_: Callable[..., None], grad: Tensor, weight: Tensor, average: Tensor, *rest: Any) -> None:
    *slots, coefficient, noisy = rest
    grad = grad.float() * coefficient
    update_(grad + noise.STD * torch.randn_like(grad) if noisy else grad, weight, *slots)
    average.lerp_(weight.float(), 1 - DECAY)


class Model(Clip):
    """Extends the clip's inputs with real weights and, if `averaged`, their float32 averages."""

    def __init__(
        self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device, averaged: bool = True, **options: bool
    ):
        super().__init__(shapes, dtype, device, **options)
        self.model, self.averages = nn.ParameterList(self.params), self.column(torch.float32) if averaged else []
        self.written |= {"averages": self.averages} if averaged else {}

    def new_parameters(self) -> list[Tensor]:
        self.weights = self.column()
        return [nn.Parameter(weight) for weight in self.weights]

    def share_averages(self, shadow: dict[str, Tensor]) -> None:
        shadow.update(zip(list(shadow), self.averages, strict=True))


class FusedStep(Model):
    """If `guarded`, our step also consults a `SpikeSkip`, and an `AdaGC` whose levels halve the clipped gradients."""

    def __init__(
        self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device,
        rule: Rule = rules.ADAMW, state_dtype: str = "float32", guarded: bool = False, **options: bool,
    ):  # fmt: skip
        super().__init__(shapes, dtype, device, **options)
        self.rule, self.state_dtype, self.guarded = rule, state_dtype, guarded
        self.slots = [self.column(torch.float32)]
        if len(rule.keys) == 2:
            self.slots.append(self.random(shapes, torch.float32, lambda normal: (0.5 + normal.abs()) * self.magnitude))
        self.written |= {"weights": self.weights, **dict(zip(_SLOT_NAMES, self.slots, strict=False))}
        self._optimizers: dict[str, Optimizers] = {}  # by the name of the variant, the latest last

    def ours(self, backend: str | None) -> Run:
        optimizer = self.rule.ours(self.params, state_dtype=self.state_dtype, **self.stabilisers(backend))
        self.resume("ours", [optimizer])

        def run() -> Tensor:
            optimizer.step()
            return optimizer.grad_norm

        return run

    def peers(self) -> Peers:
        peers: Peers = {name: functools.partial(self.stock_step, name) for name in self.rule.stock}
        # Compiled code has no 8-bit state, and would add nothing to Muon's matrix products.
        is_compiled = self.averages and self.state_dtype == "float32" and self.rule is not rules.MUON
        return peers | (self.compiled_peers(self._compiled) if is_compiled and not self.guarded else {})

    def truth(self) -> Outputs:
        return self.exact_step(self.grads)

    def outputs(self, returned: Any) -> Outputs:
        # Ours only reads the gradients and PyTorch clips them in place, so they are not compared.
        found = {name: tensors for name, tensors in super().outputs(returned).items() if name != "gradients"}
        latest = next(reversed(self._optimizers.values()), ())
        states = {p: state for optimizer in latest for p, state in optimizer.state.items()}
        for k, (name, column) in enumerate(zip(_SLOT_NAMES, self.slots, strict=False)):
            found[name] = [self._slot(states.get(p), p, k, own) for p, own in zip(self.params, column, strict=True)]
        return found

    def _slot(self, state: dict[str, Tensor] | None, p: Tensor, k: int, shared: Tensor) -> Tensor:
        if state is None or k >= len(keys := self.rule.keys_of(p)):
            return shared
        key = keys[k]
        return state[key].float() if key in state else decoded(Stored(state[f"{key}_codes"], state[f"{key}_scales"]))

    def tolerance(self, output: str) -> float:
        allowed = super().tolerance(output)
        if output != "norm":
            allowed += _STORAGES[self.state_dtype][2] * (10 if output in _SLOT_NAMES else 1)  # slots move by a tenth
        if output in ("weights", "averages") and self.rule is rules.MUON:
            allowed += _BFLOAT16_PRODUCTS
        return allowed + (torch.finfo(self.dtype).eps if output == "averages" else 0.0)  # it is of rounded weights

    def traffic(self) -> dict[str, int]:
        if self.rule is rules.MUON:
            return {}  # the matrix products limit it
        slot, residual, _ = _STORAGES[self.state_dtype]
        state = int(self.count * (slot * len(self.slots) + residual * (self.dtype.itemsize < 4)))
        preview = 2 * self.size + state if self.rule is rules.LAMB else 0
        return {
            "read": self.size + preview,
            "blend": 3 * self.size,
            "update": 2 * state + 8 * self.count * bool(self.averages),
        }

    def state_bytes(self) -> dict[str, float]:
        return {
            name: sum(t.nbytes for own in optimizers for state in own.state.values() for t in state.values())
            / self.count
            for name, optimizers in self._optimizers.items()
            if optimizers
        }

    def stabilisers(self, backend: str | None) -> dict[str, Any]:
        options = {"max_norm": self.max_norm, **self.noise_options(backend)}
        if self.averages:
            options["ema"] = ak.EMA(self.model, DECAY, backend=backend)
            self.share_averages(options["ema"].shadow)
        if self.guarded:
            options |= {"skip": ak.SpikeSkip(), "clip": ak.AdaGC(ratio=1.0, decay=1.0, warmup_steps=0)}
            norms = torch.stack([exact_norm([grad]) for grad in self.grads])
            options["clip"](0.5 * norms * self.coefficient(exact_norm([norms])))
        return options

    def resume(self, name: str, optimizers: Optimizers, dtype: torch.dtype = torch.float32) -> None:
        """Give the optimizers this case's slots as their state. In float32 they are shared, and otherwise copied."""
        self._optimizers.pop(name, None)
        self._optimizers[name] = optimizers
        slots = dict(zip(self.params, zip(*self.slots, strict=True), strict=True))
        for optimizer in optimizers:
            for p in (p for group in optimizer.param_groups for p in group["params"]):
                count = torch.tensor(
                    float(rules.STEPS_TAKEN), device=self.device if name in ("ours", "fused") else "cpu"
                )
                own = zip(self.rule.keys_of(p), slots[p], strict=False)
                optimizer.state[p] = {"step": count, **{key: slot.to(dtype) for key, slot in own}}

    def exact_step(self, grads: Sequence[Tensor]) -> Outputs:
        clipped = self.exact_clip(grads)
        weights, *slots = map(exact, (self.weights, *self.slots))
        for grad, *entry in zip(clipped["gradients"], weights, *slots, strict=True):
            self.rule.update_(0.5 * grad if self.guarded else grad, *entry)
        averages = {"averages": exact_ema(self.averages, weights)} if self.averages else {}
        return {"norm": clipped["norm"], "weights": weights, **averages, **dict(zip(_SLOT_NAMES, slots, strict=False))}

    def stock_step(self, name: str) -> Run:
        foreach, optimizers = name != "eager", self.rule.stock[name](self.params)
        self.resume(name, optimizers, self.dtype)
        clip = self.stock_clip(foreach)

        def run() -> Tensor:
            norm = clip()
            if self.guarded:
                torch._foreach_mul_(self.grads, 0.5)
            for optimizer in optimizers:
                optimizer.step()
            if self.averages:
                lerp_(self.averages, self.weights, foreach)
            return norm

        return run

    def _compiled(self, sweep: Sweep) -> Run:
        self.resume("compile", [])
        measure, whole_step_ = self.compiled_norm(sweep), functools.partial(_whole_step_, self.rule.update_)
        write = sweep(whole_step_, self.grads, self.weights, self.averages, *self.slots)

        def run() -> Tensor:
            write(self.coefficient(norm := measure()), self.noisy)
            return norm

        return run


def _loss_with_gradients(model: nn.Module, grads: Sequence[Tensor]) -> Tensor:
    return torch.stack([(p.float() * g).sum() for p, g in zip(model.parameters(), grads, strict=True)]).sum()


class TrainStep(FusedStep):
    """A window of two weighted micro-batches under a loss scale, on a loss whose gradients are known exactly."""

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device):
        super().__init__(shapes, dtype, device)
        self.window = list(zip((self.column(), self.column()), Accumulate.WEIGHTS, strict=True))

    def ours(self, backend: str | None) -> Run:
        self.resume("ours", [optimizer := self.rule.ours(self.params, backend=backend)])
        options = {"loss_fn": _loss_with_gradients, "accumulate": 2, "loss_scale": 8.0, **self.stabilisers(backend)}
        step = ak.TrainStep(self.model, optimizer, **options)
        return lambda: [step(grads, batch_weight=weight) for grads, weight in self.window][-1].grad_norm

    def peers(self) -> Peers:
        return {"eager": self._stock_window}

    def truth(self) -> Outputs:
        return self.exact_step(weighted_mean(*(grads for grads, _ in self.window)))

    def _stock_window(self) -> Run:
        step = self.stock_step("eager")

        def run() -> Tensor:
            self.model.zero_grad(set_to_none=False)
            for grads, weight in self.window:
                (_loss_with_gradients(self.model, grads) * weight / sum(Accumulate.WEIGHTS)).backward()
            return step()

        return run
