"""SWA and Lookahead, which both keep a float32 copy of the parameters and move it towards them now and then."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .._core import checks, distributed, modules
from ..ema import EMA
from ..ema._averages import is_averaged
from ._blending import copy_
from ._builtin import Builtin
from ._protocol import AlgorithmContext


class _SlowWeights(Builtin):
    """Keeps the copy, and the count of its moves. A run from step 0 starts afresh, unless a state was loaded."""

    def __init__(self, backend: str | None, **config: Any) -> None:
        super().__init__(backend, **config)
        self._model: nn.Module | None = None
        self._copy: EMA | None = None
        self._count = 0
        self._loaded: dict[str, Tensor] = {}  # the saved weights, until a run takes them

    def on_train_begin(self, ctx: AlgorithmContext) -> None:
        """Start afresh, or continue from the state that was loaded or that belongs to a resumed run."""
        weights = self._weights() if ctx.step > 0 else self._loaded
        copy = self._copy_of(ctx.model, weights) if weights else None
        vars(self).update(_model=ctx.model, _copy=copy, _count=0 if copy is None else self._count, _loaded={})

    def state_dict(self) -> dict[str, Any]:
        """Return the kept weights and their count of updates. As in `nn.Module.state_dict`, they are not copies."""
        return super().state_dict() | {"weights": dict(self._weights()), "count": self._count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state for the next run. Before the first run, names and shapes are checked at its start."""
        super().load_state_dict(state)
        if not state:  # Agron saves nothing.
            state = {"weights": {}, "count": 0}
        checks.state(self.name, state, 1, ("weights", "count"))
        weights, count = _checked_weights(state["weights"]), checks.integer("count", state["count"], 0)
        if weights and self._model is not None:
            weights = dict(self._copy_of(self._model, weights).shadow)
        else:
            weights = {name: value.detach().clone() for name, value in weights.items()}
        vars(self).update(_copy=None, _count=count if weights else 0, _loaded=weights)

    def _weights(self) -> Mapping[str, Tensor]:
        return self._loaded if self._copy is None else self._copy.shadow

    def _copy_of(self, model: nn.Module, weights: Mapping[str, Tensor]) -> EMA:
        """A copy that starts from `weights` or, if there are none, from the model's."""
        copy = EMA(model, buffers="ignore", backend=self.backend)
        if weights:
            copy.load_state_dict({"shadow": weights})
        return copy

    def _move(self, model: nn.Module, share: float) -> EMA:
        """`copy += share * (weight - copy)`."""
        if self._copy is None:
            vars(self).update(_copy=self._copy_of(model, self._loaded), _loaded={})
        assert self._copy is not None
        self._copy.decay = 1 - share
        self._copy.update()
        self._count += 1
        return self._copy


def _checked_weights(weights: Any) -> Mapping[str, Tensor]:
    checks.named_tensors("the saved weights", weights)
    for name, value in weights.items():
        if distributed.local(value).isnan().any():
            raise ValueError(f"{name} in the saved weights holds NaN")
    return weights


class SWA(_SlowWeights):
    """Keeps the float32 mean of the parameters after every `interval`-th step from `start_step` on.

    Steps count from 0, and one is taken if `step >= start_step` and `step % interval == 0`.

    Args:
        start_step: the first step that may be taken.
        interval: the distance between two that are taken. A value below 1 counts as 1.
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Example:
        >>> model, swa = nn.Linear(1, 1, bias=False), ak.algorithms.SWA(start_step=0, interval=1)
        >>> for step, value in enumerate([1.0, 2.0, 6.0]):
        ...     _ = nn.init.constant_(model.weight, value)  # stands for an optimizer step
        ...     swa.on_step_end(ak.algorithms.AlgorithmContext(model, step=step), None)
        >>> swa.apply_average(model), model.weight.item()
        (True, 3.0)
    """

    name = "swa"
    category = "averaging"
    description = "Keeps a float32 mean of the weights at regular steps late in the run."

    def __init__(self, start_step: float = 100, interval: int = 10, *, backend: str | None = None) -> None:
        super().__init__(backend, start_step=start_step, interval=interval)
        is_whole = isinstance(start_step, float) and start_step.is_integer()  # such as 0.75 * 100
        self.start_step = checks.integer("start_step", int(start_step) if is_whole else start_step)
        self.interval = max(1, checks.integer("interval", interval))

    def on_step_end(self, ctx: AlgorithmContext, loss: Tensor | None) -> None:
        """Take the weights into the mean, if this is one of the steps."""
        if ctx.step >= self.start_step and ctx.step % self.interval == 0:
            self._move(ctx.model, 1 / (self._count + 1))

    def apply_average(self, model: nn.Module) -> bool:
        """Overwrite a model's parameters with the mean. If no step has been taken, return False and change nothing.

        Args:
            model: the trained model, or one with the same names and shapes.
        """
        if not self._count:
            return False
        (self._copy_of(model, self._loaded) if self._copy is None else self._copy).copy_to(model)
        return True


class Lookahead(_SlowWeights):
    """After every `k` steps, moves float32 slow weights towards the model's, and restarts the model from them.

        slow += alpha * (weight - slow)
        weight = slow

    Args:
        k: the number of optimizer steps between two such moves. A value below 1 counts as 1.
        alpha: the share of the way that the slow weights go, in [0, 1].
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Example:
        >>> model, lookahead = nn.Linear(1, 1, bias=False), ak.algorithms.Lookahead(k=1, alpha=0.25)
        >>> ctx = ak.algorithms.AlgorithmContext(model)
        >>> _ = nn.init.zeros_(model.weight)
        >>> lookahead.on_train_begin(ctx)
        >>> _ = nn.init.constant_(model.weight, 4.0)  # stands for an optimizer step
        >>> lookahead.on_step_end(ctx, None)
        >>> model.weight.item()
        1.0
    """

    name = "lookahead"
    category = "optimisation"
    description = "Pulls the weights back towards a slow float32 copy every few steps."

    def __init__(self, k: int = 5, alpha: float = 0.5, *, backend: str | None = None) -> None:
        super().__init__(backend, k=k, alpha=alpha)
        self.k = max(1, checks.integer("k", k))
        self.alpha = checks.number("alpha", alpha, checks.UNIT)

    def on_train_begin(self, ctx: AlgorithmContext) -> None:
        """Start the slow weights from the model's, unless some were loaded."""
        super().on_train_begin(ctx)
        if self._copy is None:
            self._copy = self._copy_of(ctx.model, {})

    def on_step_end(self, ctx: AlgorithmContext, loss: Tensor | None) -> None:
        """Move both sets of weights, if this step is a `k`-th."""
        if (ctx.step + 1) % self.k == 0:
            shadow, slots = self._move(ctx.model, self.alpha).shadow, dict(modules.all_slots(ctx.model))
            names = [name for name, slow in shadow.items() if is_averaged(slow)]
            copy_([slots[name].tensor for name in names], [shadow[name] for name in names], self.backend)
