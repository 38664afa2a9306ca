"""The ops on lists of tensors: norm, clip, noise, EMA and accumulation."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import agron_kernels as ak

from . import noise
from .compiled import Sweep, list_peers
from .work import Outputs, Peers, Run, Shape, Work, elements, exact

DECAY = 0.9  # low, so that the update is much larger than the rounding error of the average
_DENORMAL = 1e-40


def lerp_(averages: list[Tensor], weights: Sequence[Tensor], foreach: bool) -> None:
    """Update an EMA in PyTorch. Its lerp takes only one dtype, so mixed dtypes need other ops."""
    if not foreach:
        for average, weight in zip(averages, weights, strict=True):
            _lerp_(average, weight)
    elif averages[0].dtype == weights[0].dtype:
        torch._foreach_lerp_(averages, list(weights), 1 - DECAY)
    else:
        torch._foreach_mul_(averages, DECAY)
        torch._foreach_add_(averages, list(weights), alpha=1 - DECAY)


def _lerp_(average: Tensor, weight: Tensor) -> None:
    average.lerp_(weight.float(), 1 - DECAY)


def _sum_of_squares(grad: Tensor) -> Tensor:
    return grad.float().square().sum()


def _scale_(grad: Tensor, coefficient: Tensor) -> None:
    grad.mul_(coefficient)


def _scale_and_add_noise_(grad: Tensor, coefficient: Tensor) -> None:
    grad.copy_(grad * coefficient + noise.STD * torch.randn_like(grad))


def _add_(total: Tensor, grad: Tensor) -> None:
    total.add_(grad, alpha=Accumulate.WEIGHTS[1])


def exact_ema(averages: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    return [DECAY * a + (1 - DECAY) * w for a, w in zip(exact(averages), exact(weights), strict=True)]


def exact_norm(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([t.flatten() for t in exact(tensors)]).square().sum().sqrt()


class _ListWork(Work):
    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device, denormal: bool = False):
        super().__init__(dtype, device)
        self.shapes, self.count, self.magnitude = shapes, elements(shapes), _DENORMAL if denormal else 1.0
        self.size = self.count * dtype.itemsize

    def column(self, dtype: torch.dtype | None = None) -> list[Tensor]:
        return self.random(self.shapes, dtype, lambda normal: normal * self.magnitude)

    def compiled_peers(self, make: Callable[[Sweep], Run]) -> Peers:
        return list_peers(self, self.shapes, make)


class _Gradients(_ListWork):
    """The base of the ops that take parameters with gradients."""

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device, denormal: bool = False):
        super().__init__(shapes, dtype, device, denormal)
        self.grads = self.column()
        self.params = self.new_parameters()
        self.attach(self.grads)

    def new_parameters(self) -> list[Tensor]:
        """Make the parameters. Nothing reads their values, so they are left uninitialised."""
        return [nn.Parameter(torch.empty_like(grad)) for grad in self.grads]

    def gradients(self) -> Sequence[Tensor]:
        return self.grads

    def attach(self, grads: Sequence[Tensor | None]) -> None:
        for p, grad in zip(self.params, grads, strict=True):
            p.grad = grad

    def restore(self) -> None:
        super().restore()
        self.attach(self.grads)

    def compiled_norm(self, sweep: Sweep) -> Callable[[], Tensor]:
        squares = sweep(_sum_of_squares, self.grads)
        return lambda: torch.stack(squares()).sum().sqrt()


class GradNorm(_Gradients):
    def ours(self, backend: str | None) -> Run:
        return lambda: ak.grad_norm(self.params, backend=backend)

    def peers(self) -> Peers:
        def stock(foreach: bool) -> Run:
            return lambda: nn.utils.get_total_norm([p.grad for p in self.params], foreach=foreach)  # type: ignore[misc]

        return {
            "eager": lambda: stock(False),
            "foreach": lambda: stock(True),
            **self.compiled_peers(self.compiled_norm),
        }

    def truth(self) -> Outputs:
        return self.outputs(exact_norm(self.grads))

    def outputs(self, returned: Any) -> Outputs:
        return {"norm": [returned]}

    def traffic(self) -> dict[str, int]:
        return {"read": self.size}


class GradNorms(GradNorm):
    def ours(self, backend: str | None) -> Run:
        return lambda: ak.grad_norms(self.params, backend=backend)

    def peers(self) -> Peers:
        return {"eager": lambda: lambda: torch.stack([grad.norm() for grad in self.grads])}

    def truth(self) -> Outputs:
        return self.outputs(torch.stack([exact_norm([grad]) for grad in self.grads]))


class Noise(_Gradients):
    noisy = True

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device):
        super().__init__(shapes, dtype, device)
        self.written = {"gradients": self.grads}

    def ours(self, backend: str | None) -> Run:
        return functools.partial(ak.add_grad_noise_, self.params, noise.STD, generator=noise.seeded(), backend=backend)

    def peers(self) -> Peers:
        return {"eager": lambda: noise.through_scratch(self.grads)}

    def truth(self) -> Outputs:
        return {"gradients": noise.with_first_noise(exact(self.grads))}

    def traffic(self) -> dict[str, int]:
        return {"update": 2 * self.size}


class Clip(_Gradients):
    """Clips to half of the gradients' norm. If `loose`, the limit is far above the norm and nothing is clipped."""

    def __init__(
        self,
        shapes: Sequence[Shape],
        dtype: torch.dtype,
        device: torch.device,
        denormal: bool = False,
        loose: bool = False,
        noisy: bool = False,
    ):
        super().__init__(shapes, dtype, device, denormal)
        self.written = {"gradients": self.grads}
        self.max_norm = (100 if loose else 0.5) * (self.magnitude * math.sqrt(self.count) + 1e-6)
        self.loose, self.noisy, self.noise_std = loose, noisy, noise.STD if noisy else 0.0

    def ours(self, backend: str | None) -> Run:
        return functools.partial(ak.clip_grad_norm_, self.params, self.max_norm, **self.noise_options(backend))

    def peers(self) -> Peers:
        stock = {"eager": lambda: self.stock_clip(False), "foreach": lambda: self.stock_clip(True)}
        return {**stock, **self.compiled_peers(self._compiled)}

    def truth(self) -> Outputs:
        return self.exact_clip(self.grads)

    def outputs(self, returned: Any) -> Outputs:
        return {"norm": [returned], **self.written}

    def traffic(self) -> dict[str, int]:
        return {"read": self.size} | ({} if self.loose else {"update": 2 * self.size})

    def noise_options(self, backend: str | None) -> dict[str, Any]:
        return {"noise_std": self.noise_std, "generator": noise.seeded(), "backend": backend}

    def coefficient(self, norm: Tensor) -> Tensor:
        return (self.max_norm / (norm + 1e-6)).clamp(max=1)

    def exact_clip(self, grads: Sequence[Tensor]) -> Outputs:
        norm = exact_norm(grads)
        clipped = [g * self.coefficient(norm) for g in exact(grads)]
        return {"norm": [norm], "gradients": noise.with_first_noise(clipped) if self.noisy else clipped}

    def stock_clip(self, foreach: bool) -> Run:
        add_noise = noise.through_scratch(self.grads) if self.noisy else lambda: None

        def run() -> Tensor:
            norm = nn.utils.clip_grad_norm_(self.params, self.max_norm, foreach=foreach)
            add_noise()
            return norm

        return run

    def _compiled(self, sweep: Sweep) -> Run:
        measure, write = self.compiled_norm(sweep), sweep(_scale_and_add_noise_ if self.noisy else _scale_, self.grads)

        def run() -> Tensor:
            write(self.coefficient(norm := measure()))
            return norm

        return run


class EMA(_ListWork):
    """Updates float32 averages from weights of the given dtype."""

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device, denormal: bool = False):
        super().__init__(shapes, dtype, device, denormal)
        self.weights, self.averages = self.column(), self.column(torch.float32)
        self.written = {"averages": self.averages}

    def ours(self, backend: str | None) -> Run:
        return lambda: ak.ema_update_(self.averages, self.weights, DECAY, backend=backend)

    def peers(self) -> Peers:
        return {
            "eager": lambda: functools.partial(lerp_, self.averages, self.weights, foreach=False),
            "foreach": lambda: functools.partial(lerp_, self.averages, self.weights, foreach=True),
            **self.compiled_peers(lambda sweep: sweep(_lerp_, self.averages, self.weights)),
        }

    def truth(self) -> Outputs:
        return {"averages": exact_ema(self.averages, self.weights)}

    def traffic(self) -> dict[str, int]:
        return {"blend": self.size + 8 * self.count}


class Accumulate(_Gradients):
    """A run adds a window's second micro-batch to float32 sums, and returns a function that gives the window's mean."""

    WEIGHTS = (3.0, 5.0)

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device):
        super().__init__(shapes, dtype, device)
        self.earlier = self.column()

    def ours(self, backend: str | None) -> Run:
        window = ak.GradAccumulator(self.params, steps=2**62, backend=backend)
        self.attach(self.earlier)
        window.add(self.WEIGHTS[0])

        def mean() -> list[Any]:
            window.flush()
            return [p.grad for p in self.params]

        def run() -> Callable[[], list[Tensor]]:
            window.add(self.WEIGHTS[1])
            return mean

        return run

    def peers(self) -> Peers:
        def eager(sums: list[Tensor]) -> Run:
            return lambda: list(map(_add_, sums, self.grads))

        def foreach(sums: list[Tensor]) -> Run:
            return lambda: torch._foreach_add_(sums, self.grads, alpha=self.WEIGHTS[1])

        return {
            "eager": lambda: self._stock(eager),
            "foreach": lambda: self._stock(foreach),
            **self.compiled_peers(lambda sweep: self._stock(lambda sums: sweep(_add_, sums, self.grads))),
        }

    def truth(self) -> Outputs:
        return {"mean": weighted_mean(self.earlier, self.grads)}

    def outputs(self, returned: Any) -> Outputs:
        return {"mean": returned()}

    def traffic(self) -> dict[str, int]:
        return {"blend": self.size + 8 * self.count}

    def _stock(self, adding_into: Callable[[list[Tensor]], Run]) -> Run:
        sums = [self.WEIGHTS[0] * grad.float() for grad in self.earlier]
        add = adding_into(sums)

        def run() -> Callable[[], list[Tensor]]:
            add()
            self.attach([None] * len(sums))
            return lambda: [(total / sum(self.WEIGHTS)).to(self.dtype) for total in sums]

        return run


def weighted_mean(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    """Return the weighted mean of a window's two micro-batches, in float64."""
    u, v = Accumulate.WEIGHTS
    return [(u * a + v * b) / (u + v) for a, b in zip(exact(first), exact(second), strict=True)]
