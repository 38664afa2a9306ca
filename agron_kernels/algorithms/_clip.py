"""Gradient clipping as an algorithm."""

from __future__ import annotations

import functools
import math

from .._core import checks
from ..clip import clip_grad_norm_
from ..optim._callers import refuse_clip_before_skip
from ._builtin import REAL, Builtin, parameters_if_any_gradient
from ._noise import noise_to_fuse
from ._protocol import AlgorithmContext


class GradientClip(Builtin):
    """Clips the global norm of the gradients, and then each value.

        g = clamp(g * min(1, max_norm / (norm + 1e-6)), -clip_values, clip_values)

    The norm before clipping is left in the context as `grad_norm`, a 0-d tensor. If it is not finite, the gradients
    stay as they are. A `GradientNoise` that is listed right after the clip runs in the same pass. Parameters that the
    optimizer steps outside the model are clipped by a norm of their own.

    Args:
        max_norm: the largest norm that is left unchanged.
        norm_type: the order of the norm: any positive number, or "inf".
        clip_values: the bound on each value. With 0 or less, values are not clipped.
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Example:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> model.weight.grad = torch.tensor([[3.0, 4.0]])
        >>> ctx = ak.algorithms.AlgorithmContext(model)
        >>> ak.algorithms.GradientClip(max_norm=1.0).on_before_optimizer_step(ctx)
        >>> ctx.get("grad_norm").item(), round(model.weight.grad.norm().item(), 4)
        (5.0, 1.0)
    """

    name = "gradient_clip"
    category = "stability"
    description = "Bounds the gradients' norm and values in one read and at most one write."

    def __init__(
        self, max_norm: float = 1.0, norm_type: float = 2.0, clip_values: float = 0.0, *, backend: str | None = None
    ) -> None:
        super().__init__(backend, max_norm=max_norm, norm_type=norm_type, clip_values=clip_values)
        self.max_norm = checks.number("max_norm", max_norm, checks.POSITIVE_OR_INF)
        self.norm_type = checks.number(
            "norm_type", math.inf if norm_type == "inf" else norm_type, checks.POSITIVE_OR_INF
        )
        self.clip_values = checks.number("clip_values", clip_values, REAL._replace(brackets="[]"))

    def on_before_optimizer_step(self, ctx: AlgorithmContext) -> None:
        """Clip the gradients, and set `grad_norm` in the context."""
        if not (parameters := parameters_if_any_gradient(ctx)):
            return
        if self.max_norm < math.inf:
            refuse_clip_before_skip(ctx.optimizer, self.name)
        clip = functools.partial(
            clip_grad_norm_,
            max_norm=self.max_norm,
            norm_type=self.norm_type,
            clip_value=self.clip_values if self.clip_values > 0 else None,
            backend=self.backend,
        )
        inside = len(list(ctx.model.parameters()))
        if outside := [p for p in parameters[inside:] if p.grad is not None]:
            # These gradients may differ between ranks. In the model's norm, they would make its replicas drift apart.
            norm = clip(outside)
            if any(p.grad is not None for p in parameters[:inside]):
                norm = clip(parameters[:inside])
        else:
            with noise_to_fuse(ctx, self) as (noise_std, stream):
                norm = clip(parameters, noise_std=noise_std, generator=stream)
        ctx.set("grad_norm", norm)
