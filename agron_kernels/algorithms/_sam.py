"""Sharpness-aware minimisation, as the algorithm that drives the step."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import Blend
from .._core import atomic, checks, distributed, modules
from ..clip import grad_norm
from ._blending import blend_, copy_
from ._builtin import Builtin, parameters_of
from ._protocol import AlgorithmContext, Batch, forward

_NORM_EPSILON = 1e-12


class SAM(Builtin):
    """Gives the optimizer the gradient of a nearby point, which lies uphill from the weights.

        nearby = weight + rho * gradient / (norm of all gradients + 1e-12)

    Each step runs forward and backward twice. The weights then return bit for bit from a copy, also after an error or
    Ctrl-C. If the first gradient is not finite, they do not move. 16-bit weights are rounded stochastically, unlike in
    Agron: in a large model, nearly every weight's share of the move is below half its spacing.

    Args:
        rho: the distance to the nearby point.
        adaptive: multiply each weight's move by its magnitude. As in Agron, the norm stays that of the gradients.
        backend: "triton", "native" or "reference". None chooses for each tensor.
        **kwargs: the settings of the run's other algorithms, since Agron's trainer hands one set of keywords to all.
            One that none of those has is refused when the run begins.

    Example:
        >>> class Model(nn.Linear):
        ...     def forward(self):
        ...         return {"loss": self.weight.square().sum()}
        >>> model = Model(1, 1, bias=False)
        >>> _ = nn.init.ones_(model.weight)
        >>> _ = ak.algorithms.SAM(rho=0.5).train_step(ak.algorithms.AlgorithmContext(model), {})
        >>> model.weight.item(), model.weight.grad.item()
        (1.0, 3.0)
    """

    name = "sam"
    category = "optimisation"
    description = "Descends by the gradient of a point uphill, and puts the weights back bit for bit."

    def __init__(self, rho: float = 0.05, adaptive: bool = False, *, backend: str | None = None, **kwargs: Any) -> None:
        super().__init__(backend, rho=rho, adaptive=adaptive, **kwargs)
        self.rho = checks.number("rho", rho, checks.NON_NEGATIVE)
        self.adaptive = bool(adaptive)

    def on_train_begin(self, ctx: AlgorithmContext) -> None:
        """Refuse a keyword that no algorithm of the run applies."""
        others = [getattr(other, "config", {}) for other in ctx.get("algorithms") or () if other is not self]
        if unused := set(self.config).difference(("rho", "adaptive"), *others):
            raise TypeError(f"neither sam nor another algorithm has a setting {', '.join(sorted(unused))}")

    def train_step(self, ctx: AlgorithmContext, batch: Batch) -> Tensor | None:
        """Add the gradient of the nearby point to `.grad`, and return the loss there."""
        earlier = {p: p.grad for p in parameters_of(ctx) if p.grad is not None}  # of steps that were vetoed
        for p in earlier:
            p.grad = None
        self._differentiate(ctx, batch)
        weights = [p for p in parameters_of(ctx) if p.grad is not None]
        originals = [torch.empty_like(p) for p in weights]
        copy_(originals, weights, self.backend)

        def put_back() -> None:
            modules.reshard(ctx.model)  # After a pass that raised, FSDP2 still holds the moved weights, gathered.
            copy_(weights, originals, self.backend)

        try:
            if weights:
                atomic.without_grad(self._climb, weights, ctx.step)
            (ctx.model if ctx.optimizer is None else ctx.optimizer).zero_grad(set_to_none=True)
            for p, gradient in earlier.items():
                p.grad = gradient
            loss = self._differentiate(ctx, batch)
            put_back()
        except BaseException:
            atomic.commit(put_back)
            raise
        return loss

    def _differentiate(self, ctx: AlgorithmContext, batch: Batch) -> Tensor:
        if (loss := forward(ctx, batch, driver=self)) is None:
            raise ValueError("sam needs a loss, and the model has returned none")
        loss.backward()
        return loss

    def _climb(self, weights: list[Any], step: int) -> None:
        norm = grad_norm(weights, backend=self.backend)
        scale = torch.where(norm.isfinite(), self.rho / (norm + _NORM_EPSILON), 0)
        slopes = distributed.aligned([p.grad.to_dense() if p.grad.is_sparse else p.grad for p in weights], weights)
        if not self.adaptive and all(p.element_size() > 2 for p in weights):
            blend_(weights, slopes, Blend.ADD, scale, self.backend)
            return
        # No primitive multiplies two lists or rounds stochastically. In float16, the product would underflow.
        for position, (p, slope) in enumerate(zip(weights, slopes, strict=True)):
            wide = distributed.local(p).to(torch.promote_types(p.dtype, torch.float32), copy=True)
            slope = distributed.local(slope).to(wide.dtype)
            blend_([wide], [wide.abs() * slope if self.adaptive else slope], Blend.ADD, scale, self.backend)
            if wide.dtype != p.dtype:
                wide = _rounded_stochastically(wide, p.dtype, seed=hash((step, position)))
            copy_([p], [distributed.like(p, wide)], self.backend)


def _rounded_stochastically(x: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """One of the two neighbours of `x`, with the odds that keep the mean. Torch's own generator is left as it is."""
    nearest = x.to(dtype)
    error = x - nearest
    other = nearest.nextafter(torch.full_like(nearest, math.inf).copysign(error).to(dtype))
    chance = torch.empty_like(x).uniform_(generator=torch.Generator(x.device).manual_seed(seed))
    return torch.where(chance < error / (other - nearest), other, nearest)
