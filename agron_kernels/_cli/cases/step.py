"""The whole optimizer step: clip, noise, AdamW and EMA."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import agron_kernels as ak

from . import noise
from .compiled import Sweep
from .lists import DECAY, Accumulate, Clip, exact_ema, lerp_, weighted_mean
from .work import Outputs, Peers, Run, Shape, exact

_LR, _BETAS, _EPS, _WEIGHT_DECAY = 0.25, (0.9, 0.95), 1e-8, 0.1  # large enough to change a 16-bit weight
_ADAMW: dict[str, Any] = {"lr": _LR, "betas": _BETAS, "eps": _EPS, "weight_decay": _WEIGHT_DECAY}
_STEPS_TAKEN = 10  # a first step is only the gradient's sign, which would hide the clip
_DEBIAS = tuple(1 / (1 - beta ** (_STEPS_TAKEN + 1)) for beta in _BETAS)


def _adamw_(grad: Tensor, weight: Tensor, mean: Tensor, square: Tensor) -> None:
    mean.lerp_(grad, 1 - _BETAS[0])
    square.lerp_(grad * grad, 1 - _BETAS[1])
    direction = mean * _DEBIAS[0] / ((square * _DEBIAS[1]).sqrt() + _EPS)
    weight.mul_(1 - _LR * _WEIGHT_DECAY).sub_(_LR * direction)


def _whole_step_(
    grad: Tensor, weight: Tensor, mean: Tensor, square: Tensor, average: Tensor, coefficient: Tensor, noisy: bool
) -> None:
    grad = grad.float() * coefficient
    _adamw_(grad + noise.STD * torch.randn_like(grad) if noisy else grad, weight, mean, square)
    average.lerp_(weight.float(), 1 - DECAY)


class Model(Clip):
    """Extends the clip's inputs with real weights and their float32 averages."""

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device, **options: bool):
        super().__init__(shapes, dtype, device, **options)
        self.model, self.averages = nn.ParameterList(self.params), self.column(torch.float32)
        self.written |= {"averages": self.averages}

    def new_parameters(self) -> list[Tensor]:
        self.weights = self.column()
        return [nn.Parameter(weight) for weight in self.weights]

    def share_averages(self, shadow: dict[str, Tensor]) -> None:
        shadow.update(zip(list(shadow), self.averages, strict=True))


class FusedStep(Model):
    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device, **options: bool):
        super().__init__(shapes, dtype, device, **options)
        self.means = self.column(torch.float32)
        self.squares = self.random(shapes, torch.float32, lambda normal: (0.5 + normal.abs()) * self.magnitude)
        self.written |= {"weights": self.weights, "first moments": self.means, "second moments": self.squares}

    def ours(self, backend: str | None) -> Run:
        optimizer = self.resumed(ak.AdamW(self.params, **_ADAMW, **self.stabilisers(backend)))

        def run() -> Tensor:
            optimizer.step()
            return optimizer.grad_norm

        return run

    def peers(self) -> Peers:
        stock = {"eager": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
        peers: Peers = {name: functools.partial(self.stock_step, **how) for name, how in stock.items()}
        return peers | self.compiled_peers(self._compiled)

    def truth(self) -> Outputs:
        return self.exact_step(self.grads)

    def outputs(self, returned: Any) -> Outputs:
        # Ours only reads the gradients and PyTorch clips them in place, so they are not compared.
        return {name: tensors for name, tensors in super().outputs(returned).items() if name != "gradients"}

    def tolerance(self, output: str) -> float:
        rounded_weights = (
            torch.finfo(self.dtype).eps if output == "averages" else 0.0
        )  # the average is of rounded weights
        return super().tolerance(output) + rounded_weights

    def traffic(self) -> dict[str, int]:
        residual = 8 * self.count if self.dtype.itemsize < 4 else 0
        return {"read": self.size, "blend": 3 * self.size, "update": 24 * self.count + residual}

    def stabilisers(self, backend: str | None) -> dict[str, Any]:
        ema = ak.EMA(self.model, DECAY, backend=backend)
        self.share_averages(ema.shadow)
        return {"max_norm": self.max_norm, "ema": ema, **self.noise_options(backend)}

    def resumed(self, optimizer: Any, dtype: torch.dtype = torch.float32, count_on: Any = None) -> Any:
        """Give the optimizer this case's moments as its state. In float32 they are shared, and otherwise copied."""
        for p, mean, square in zip(self.params, self.means, self.squares, strict=True):
            count = torch.tensor(float(_STEPS_TAKEN), device=count_on or self.device)
            optimizer.state[p].update(step=count, exp_avg=mean.to(dtype), exp_avg_sq=square.to(dtype))
        return optimizer

    def exact_step(self, grads: Sequence[Tensor]) -> Outputs:
        clipped = self.exact_clip(grads)
        weights, means, squares = map(exact, (self.weights, self.means, self.squares))
        for row in zip(clipped["gradients"], weights, means, squares, strict=True):
            _adamw_(*row)
        state = {"weights": weights, "first moments": means, "second moments": squares}
        return {"norm": clipped["norm"], "averages": exact_ema(self.averages, weights), **state}

    def stock_step(self, **how: Any) -> Run:
        foreach, optimizer = any(how.values()), torch.optim.AdamW(self.params, **_ADAMW, **how)
        self.resumed(optimizer, self.dtype, count_on=None if "fused" in how else "cpu")
        clip = self.stock_clip(foreach)

        def run() -> Tensor:
            norm = clip()
            optimizer.step()
            lerp_(self.averages, self.weights, foreach)
            if self.dtype is not torch.float32:  # the optimizer has updated 16-bit copies of the moments
                for key, moments in (("exp_avg", self.means), ("exp_avg_sq", self.squares)):
                    torch._foreach_copy_(moments, [optimizer.state[p][key] for p in self.params])
            return norm

        return run

    def _compiled(self, sweep: Sweep) -> Run:
        measure = self.compiled_norm(sweep)
        write = sweep(_whole_step_, self.grads, self.weights, self.means, self.squares, self.averages)

        def run() -> Tensor:
            write(self.coefficient(norm := measure()), self.noisy)
            return norm

        return run


def _loss_with_gradients(model: nn.Module, grads: Sequence[Tensor]) -> Tensor:
    return torch.stack([(p.float() * g).sum() for p, g in zip(model.parameters(), grads, strict=True)]).sum()


class TrainStep(FusedStep):
    """A window of two weighted micro-batches under a loss scale, on a loss whose gradients are known exactly."""

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device, **options: bool):
        super().__init__(shapes, dtype, device, **options)
        self.window = list(zip((self.column(), self.column()), Accumulate.WEIGHTS, strict=True))

    def ours(self, backend: str | None) -> Run:
        optimizer = self.resumed(ak.AdamW(self.params, **_ADAMW, backend=backend))
        options = {"loss_fn": _loss_with_gradients, "accumulate": 2, "loss_scale": 8.0, **self.stabilisers(backend)}
        step = ak.TrainStep(self.model, optimizer, **options)
        return lambda: [step(grads, batch_weight=weight) for grads, weight in self.window][-1].grad_norm

    def peers(self) -> Peers:
        return {"eager": self._stock_window}

    def truth(self) -> Outputs:
        return self.exact_step(weighted_mean(*(grads for grads, _ in self.window)))

    def _stock_window(self) -> Run:
        step = self.stock_step(foreach=False)

        def run() -> Tensor:
            self.model.zero_grad(set_to_none=False)
            for grads, weight in self.window:
                (_loss_with_gradients(self.model, grads) * weight / sum(Accumulate.WEIGHTS)).backward()
            return step()

        return run
