"""Gradient clipping and gradient noise, which run as one op where they are neighbours."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._core import checks
from ..clip import add_grad_noise_, clip_grad_norm_
from ..clip._noise import NoiseStream
from ._builtin import REAL, Builtin
from ._protocol import AlgorithmContext


def _parameters(ctx: AlgorithmContext) -> list[Tensor]:
    """All of them, since the noise goes by position; none if there is no gradient to change."""
    parameters = list(ctx.model.parameters())
    return parameters if any(p.grad is not None for p in parameters) else []


class GradientClip(Builtin):
    """Clips the global norm to `max_norm`, and then each value to `clip_values` if that is positive.

    Leaves the norm before clipping in the context, as the 0-d tensor `grad_norm`.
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
        if not (parameters := _parameters(ctx)):
            return
        noise = self._noise_to_fuse(ctx)
        norm = clip_grad_norm_(
            parameters,
            self.max_norm,
            self.norm_type,
            clip_value=self.clip_values if self.clip_values > 0 else None,
            noise_std=noise.sigma if noise else 0.0,
            generator=noise._source(ctx) if noise else None,
            backend=self.backend,
        )
        ctx.set("grad_norm", norm)
        if noise:
            noise._added_by_clip = True

    def _noise_to_fuse(self, ctx: AlgorithmContext) -> GradientNoise | None:
        after = next((b for a, b in itertools.pairwise(ctx.get("algorithms") or ()) if a is self), None)
        # A subclass with a hook of its own may mean other noise, or none.
        unchanged = getattr(type(after), "on_before_optimizer_step", None) is GradientNoise.on_before_optimizer_step
        return after if after and unchanged and after.sigma > 0 and after.backend == self.backend else None


class GradientNoise(Builtin):
    """Adds `sigma * N(0, 1)` to every gradient, the same on all ranks. Off at `sigma <= 0`.

    It regularises, and is not differential privacy: see `add_grad_noise_`.
    """

    name = "gradient_noise"
    category = "stability"
    description = "Perturbs the gradients with Gaussian noise that is made inside the kernel."

    def __init__(self, sigma: float = 1e-3, *, backend: str | None = None) -> None:
        super().__init__(backend, sigma=sigma)
        self.sigma = checks.number("sigma", sigma, REAL)
        self._stream: NoiseStream | None = None
        self._added_by_clip = False

    def on_train_begin(self, ctx: AlgorithmContext) -> None:
        self._added_by_clip = False
        if self.sigma > 0:
            self._source(ctx)  # now, while the key depends on the seed alone

    def on_before_optimizer_step(self, ctx: AlgorithmContext) -> None:
        if self._added_by_clip:
            self._added_by_clip = False
        elif self.sigma > 0 and (parameters := _parameters(ctx)):
            add_grad_noise_(parameters, self.sigma, generator=self._source(ctx), backend=self.backend)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"noise": self._stream and self._stream.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._stream = None if state.get("noise") is None else NoiseStream.from_state(state["noise"])

    def _source(self, ctx: AlgorithmContext) -> NoiseStream:
        if self._stream is None:  # counting from the run's step, a resume with no saved stream repeats no noise
            self._stream = NoiseStream.from_state(NoiseStream().state_dict() | {"count": ctx.step})
        return self._stream
