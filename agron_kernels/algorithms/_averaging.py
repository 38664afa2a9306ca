"""The moving average of the weights as an algorithm."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from .. import ema
from .._core import atomic, checks, modules
from .._core.modules import bare
from ..ema._ema import plan_swap
from ..ema._swap import Swap
from ._builtin import Builtin, was_skipped
from ._protocol import AlgorithmContext, Batch


class EMA(Builtin):
    """Keeps a float32 moving average of the parameters, and updates it after each optimizer step.

        average += (1 - decay) * (weight - average)

    A run that begins at step 0 starts a new average, unless a state was loaded for it.

    Unlike Agron's, it has names without DDP's prefix, and only persistent buffers, which `apply_shadow` swaps too.
    `restore` undoes any number of such calls, by the rules of `agron_kernels.EMA.swapped`. Training on before `restore`
    raises.

    Args:
        decay: the weight of the old average, in [0, 1].
        warmup_steps: any positive value caps the decay at `(1 + t) / (10 + t)`, with `t = ctx.step + 1`.
        use_buffers: also keep a copy of the model's persistent buffers.
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Attributes:
        shadow: the averages by name.

    Example:
        >>> model, ema = nn.Linear(1, 1, bias=False), ak.algorithms.EMA(decay=0.75)
        >>> ctx = ak.algorithms.AlgorithmContext(model)
        >>> _ = nn.init.zeros_(model.weight)
        >>> ema.on_train_begin(ctx)
        >>> _ = nn.init.constant_(model.weight, 4.0)  # stands for an optimizer step
        >>> ema.on_step_end(ctx, None)
        >>> ema.apply_shadow(model)
        >>> model.weight.item()
        1.0
        >>> ema.restore(model)
        >>> model.weight.item()
        4.0
    """

    name = "ema"
    category = "averaging"
    description = "Follows the weights with a float32 moving average, updated in one pass."

    def __init__(
        self, decay: float = 0.999, warmup_steps: int = 0, use_buffers: bool = False, *, backend: str | None = None
    ) -> None:
        super().__init__(backend, decay=decay, warmup_steps=warmup_steps, use_buffers=use_buffers)
        self.decay = checks.number("decay", decay, checks.UNIT)
        self.warmup_steps = checks.integer("warmup_steps", warmup_steps)
        self.use_buffers = bool(use_buffers)
        self.shadow: dict[str, Tensor] = {}
        self._loaded = False
        self._model: nn.Module | None = None
        self._average: ema.EMA | None = None
        self._restorers: dict[nn.Module, Callable[[], None]] = {}  # for each model that holds the averages

    def on_train_begin(self, ctx: AlgorithmContext) -> None:
        """Start a new average, or continue the one that was loaded or that belongs to a resumed run."""
        self._refuse_training(ctx.model)
        if sum(algorithm is self for algorithm in ctx.get("algorithms") or ()) > 1:
            raise ValueError("the same EMA is listed twice, so it would move twice a step")
        try:
            average = self._average_of(ctx.model, self.shadow if self._loaded or ctx.step > 0 else {})
        except ValueError as error:
            raise ValueError(f"{error}; to start a new average, set `shadow = {{}}`") from None
        self._follow(ctx.model, average, loaded=False)

    def on_step_begin(self, ctx: AlgorithmContext, batch: Batch) -> Batch:
        """Refuse to train a model that holds the averages."""
        self._refuse_training(ctx.model)
        return batch

    def on_before_optimizer_step(self, ctx: AlgorithmContext) -> None:
        """Refuse to step a model that holds the averages."""
        self._refuse_training(ctx.model)

    def on_step_end(self, ctx: AlgorithmContext, loss: Tensor | None) -> None:
        """Move the averages towards the weights, unless the optimizer has skipped the step."""
        self._refuse_training(ctx.model)
        if was_skipped(ctx):
            return
        average, t = self._bound(), ctx.step + 1
        if average is None:
            self._follow(ctx.model, average := self._average_of(ctx.model, self.shadow), loaded=False)
        average.decay = min(self.decay, (1 + t) / (10 + t)) if self.warmup_steps > 0 else self.decay
        average.update()
        self._loaded = False

    def apply_shadow(self, model: nn.Module) -> None:
        """Give a model the averages, until `restore`. If this raises, it does not leave any of them in the model.

        Args:
            model: the trained model, or one with the same names and shapes. It may already hold the averages.
        """
        if not self.shadow:
            raise RuntimeError("there is no average yet: train first, or load a state")
        swap = plan_swap(self._bound() or self._average_of(model, self.shadow), model)
        try:
            self.restore(model)
            self._restorers[bare(model)] = swap.end
            swap.begin()
        except BaseException:
            self.restore(model)
            raise

    def restore(self, model: nn.Module) -> None:
        """Undo `apply_shadow`, bit for bit.

        Args:
            model: the model that was given the averages. Nothing happens to one that holds its own weights.
        """

        def change() -> None:
            if bare(model) in self._restorers:
                self._restorers[bare(model)]()
                del self._restorers[bare(model)]

        swap = getattr(self._restorers.get(bare(model)), "__self__", None)
        atomic.commit(change)
        if isinstance(swap, Swap):
            swap.report()

    def state_dict(self) -> dict[str, Any]:
        """Return the averages. As in `nn.Module.state_dict`, the tensors are not copies."""
        return super().state_dict() | {"shadow": dict(self.shadow)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load saved averages. Before the first run there is no model, so names and shapes are checked at its start."""
        super().load_state_dict(state)
        shadow: Any = state.get("shadow")
        checks.named_tensors("the saved shadow", shadow)
        if self._model is None:
            self._assign(shadow={name: value.detach().clone() for name, value in shadow.items()}, _loaded=bool(shadow))
        else:
            self._follow(self._model, self._average_of(self._model, shadow), loaded=bool(shadow))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release kept a swapped model's own weights as the shadow of a second EMA.
        restorers = {model: functools.partial(old.copy_to, model) for model, old in state.get("_backups", {}).items()}
        vars(self).update({"_restorers": restorers} | {key: state[key] for key in state if key != "_backups"})

    def _refuse_training(self, model: nn.Module) -> None:
        if bare(model) in self._restorers:
            raise RuntimeError("the model holds the averages of apply_shadow(); call restore(model) before training")

    def _copy_of(self, model: nn.Module) -> ema.EMA:
        return ema.EMA(model, buffers="copy" if self.use_buffers else "ignore", backend=self.backend)

    def _average_of(self, model: nn.Module, shadow: Mapping[str, Tensor]) -> ema.EMA:
        """A new average of `model`. It starts from `shadow` or, if that is empty, from the weights."""
        average = self._copy_of(model)
        _load(average, shadow, model)
        return average

    def _follow(self, model: nn.Module, average: ema.EMA, loaded: bool) -> None:
        self._assign(_model=model, _average=average, shadow=average.shadow, _loaded=loaded)

    def _assign(self, **attributes: Any) -> None:
        """Set several attributes in one call, so that an interrupt cannot come between them."""
        vars(self).update(attributes)

    def _bound(self) -> ema.EMA | None:
        """The average that owns `shadow`. There is none before a run, or once somebody has assigned to `shadow`."""
        return self._average if self._average is not None and self._average.shadow is self.shadow else None


def _load(average: ema.EMA, shadow: Mapping[str, Tensor], model: nn.Module) -> None:
    if shadow:
        average.load_state_dict({"shadow": _renamed(shadow, model, average)})


def _renamed(shadow: Mapping[str, Tensor], model: nn.Module, average: ema.EMA) -> dict[str, Tensor]:
    """Converts a shadow that Agron saved: removes the prefixes of wrappers, and the buffers that are not kept here."""
    own = modules.names(model)
    names = {name: own.get(id(t)) for name, t in (*model.named_parameters(), *model.named_buffers())}
    unused = {name for name, t in model.named_buffers() if own.get(id(t)) not in average.shadow}
    return {names.get(name) or name: value for name, value in shadow.items() if name not in unused}
