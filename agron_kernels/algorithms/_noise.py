"""Gradient noise as an algorithm, and the way in which a clip just before it takes over its work."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from .._core import checks
from ..clip import add_grad_noise_
from ..clip._noise import NoiseStream
from ._builtin import REAL, Builtin, parameters_if_any_gradient
from ._protocol import AlgorithmContext


class GradientNoise(Builtin):
    """Adds Gaussian noise to every gradient. All ranks add the same noise.

        g += sigma * N(0, 1)

    This regularises training. It is not differential privacy: see `add_grad_noise_`.

    One draw from torch's generator keys the stream, so later dropout masks differ from those under Agron's class. A
    resumed run continues the stream, also from one of Agron's checkpoints.

    Args:
        sigma: the standard deviation. With 0 or less, no noise is added.
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Example:
        >>> model = nn.Linear(100, 100, bias=False)
        >>> model.weight.grad = torch.zeros(100, 100)
        >>> ak.algorithms.GradientNoise(sigma=0.5).on_before_optimizer_step(ak.algorithms.AlgorithmContext(model))
        >>> round(model.weight.grad.std().item(), 1)
        0.5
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
        """Start the noise stream, unless one was loaded or an earlier run has started it."""
        self._added_by_clip = False
        if self.sigma > 0:
            self._source(ctx)  # draws the key now, before training has used any other random numbers

    def on_before_optimizer_step(self, ctx: AlgorithmContext) -> None:
        """Add the noise, unless the clip has just added it in its own pass."""
        if self._added_by_clip:
            self._added_by_clip = False
        elif self.sigma > 0 and (parameters := parameters_if_any_gradient(ctx)):
            add_grad_noise_(parameters, self.sigma, generator=self._source(ctx), backend=self.backend)

    def state_dict(self) -> dict[str, Any]:
        """Return the key of the noise stream and its count of steps."""
        return super().state_dict() | {"noise": self._stream and self._stream.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the saved noise stream. After one of Agron's states, which has none, a new stream starts."""
        super().load_state_dict(state)
        self._stream = None if state.get("noise") is None else NoiseStream.from_state(state["noise"], self._stream)

    def _source(self, ctx: AlgorithmContext) -> NoiseStream:
        if self._stream is None:
            # The count starts at the run's step, so a run that resumes without a saved stream repeats no noise.
            self._stream = NoiseStream.from_state(NoiseStream().state_dict() | {"count": ctx.step})
        return self._stream


@contextlib.contextmanager
def noise_to_fuse(ctx: AlgorithmContext, caller: Builtin) -> Iterator[tuple[float, NoiseStream | None]]:
    """Yields the standard deviation and the stream of a `GradientNoise` that is listed right after `caller`.

    The block must add that noise, because the `GradientNoise` then adds none on this step. Where there is nothing to
    take over, this yields `(0.0, None)`.
    """
    after = next((b for a, b in itertools.pairwise(ctx.get("algorithms") or ()) if a is caller), None)
    # A subclass that overrides the hook may add another kind of noise, or none.
    unchanged = getattr(type(after), "on_before_optimizer_step", None) is GradientNoise.on_before_optimizer_step
    if after and unchanged and after.sigma > 0 and after.backend == caller.backend:
        yield after.sigma, after._source(ctx)
        after._added_by_clip = True
    else:
        yield 0.0, None
