"""The whole training step for one micro-batch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._backends.protocol import Adjustment, Column, Scalar
from .._backends.reference.lists import clip_coefficient
from .._core import checks, modules, torch_compat
from .._core.scalars import widen
from ..accumulate import _ddp
from ..accumulate._window import Window, check_loss, checked_weight
from ..clip._gradients import Gradients, is_finite
from ..clip._noise import NoiseStream
from ..ema import EMA
from ..ema._ema import is_beside_model
from ..loss_scale import LossScale
from ..optim._frame import FusedOptimizer
from ..optim._handover import StepInput, step_on
from ..optim._stabilisers import NoiseOwner, Stabilisers, noise_stream_of

_STATE_VERSION = 1
_AFTER_STEP = frozenset({"scheduler", "ema"})


class StepResult(NamedTuple):
    """What one call of `TrainStep` did."""

    loss: Tensor | None  # unscaled and detached; None from flush()
    grad_norm: Tensor | None  # unscaled, before clipping; None from a call that neither ends a window nor clips
    stepped: bool  # whether the optimizer ran
    overflow: bool  # whether non-finite gradients were dropped


_NO_STEP = StepResult(None, None, False, False)


class TrainStep(NoiseOwner):
    """Forward, scaled backward and accumulation; at a window's end reduce, clip, noise, optimizer, scheduler and EMA.

    Args:
        model: plain, compiled, or under DDP or FSDP2.
        optimizer: any that needs no closure. `AdamW` of this package reads the float32 buffer directly. `max_norm`,
            `noise_std` and `ema` may be set on it or here, not on both.
        loss_fn: `loss_fn(model, *args, **kwargs)`. By default the model returns the loss: as a tensor, under the key
            "loss" or as `.loss`.
        accumulate: micro-batches a window.
        loss_scale: a fixed number or a `LossScale`. With one, an overflowing micro-batch is dropped alone and
            nothing advances. Without, a non-finite window is dropped whole.
        per_micro_batch: any of "clip", "ema" and "scheduler", to run on every micro-batch instead of once a window.

    Attributes:
        max_norm, noise_std: may be changed between calls.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        loss_fn: Callable[..., Any] | None = None,
        accumulate: int = 1,
        max_norm: Scalar | None = None,
        noise_std: Scalar = 0.0,
        ema: EMA | None = None,
        loss_scale: float | LossScale | None = None,
        scheduler: Any = None,
        per_micro_batch: Iterable[str] = (),
        generator: torch.Generator | None = None,
        backend: str | None = None,
    ) -> None:
        checks.instance("model", model, nn.Module)
        checks.instance("generator", generator, torch.Generator, optional=True)
        _check_parts(optimizer, scheduler, loss_fn)
        if loss_scale is not None and not isinstance(loss_scale, LossScale):
            loss_scale = checks.number("loss_scale", loss_scale, checks.POSITIVE)
        self.model, self.optimizer, self.scheduler, self.loss_scale = model, optimizer, scheduler, loss_scale
        self.max_norm, self.noise_std, self.ema = max_norm, noise_std, ema
        self._loss_fn, self._generator, self._backend = loss_fn, generator, backend
        self._per_micro_batch = _checked_stages(per_micro_batch)
        self._ddp = _ddp.find(model)
        group = None if self._ddp is None else self._ddp.process_group
        self._window = Window(self._parameters(), checks.integer("accumulate", accumulate, 1), group, backend)
        self._has_run = False
        self._stabilisers()
        noise_stream_of(self)

    def __call__(self, /, *args: Any, batch_weight: Scalar = 1.0, **kwargs: Any) -> StepResult:
        """Run one micro-batch. With its token count as `batch_weight`, a window equals one large batch."""
        weight, stabilisers = checked_weight("batch_weight", batch_weight), self._stabilisers()
        self._follow_optimizer()
        self._window.clear_gradients()
        with _ddp.unsynced(self._ddp):
            loss = self._forward(args, kwargs)
            if self._window.steps == 1 and self._ddp is None:
                result = self._step_unbuffered(loss, weight, stabilisers)
            else:
                result = self._accumulate(loss, weight, stabilisers)
        if not self._has_run:
            self._has_run = True
            self._warn_of_set_up()
        if isinstance(self.loss_scale, LossScale):
            self.loss_scale.update(result.overflow)
        if not result.stepped and not result.overflow:
            if not self._window.count:
                checks.warn("no parameter of the optimizer got a gradient; was it made for another model?")
            self._advance(self._per_micro_batch, stabilisers.ema)
        return result._replace(loss=loss.detach())

    def flush(self) -> StepResult:
        """End a short window, at the end of an epoch say. Does nothing on an empty one.

        Under DDP all ranks call it, and all step if the window of any holds a gradient.
        """
        stabilisers = self._stabilisers()
        self._follow_optimizer()
        if not self._window.count and self._ddp is None:
            return _NO_STEP
        self._window.clear_gradients()
        return self._end_window(stabilisers, _AFTER_STEP - self._per_micro_batch, known_finite=False)

    def state_dict(self) -> dict[str, Any]:
        """The open window, the loss scale and the noise stream. Model, optimizer, scheduler and EMA save their own."""
        self._follow_optimizer()
        return {
            "version": _STATE_VERSION,
            "window": self._window.state_dict(self._names()),
            "loss_scale": self.loss_scale.state_dict() if isinstance(self.loss_scale, LossScale) else None,
            "noise": None if self._stream is None else self._stream.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a saved state, or raise with nothing changed."""
        checks.state("TrainStep", state, _STATE_VERSION, ("window", "loss_scale", "noise"))
        self._follow_optimizer()
        dynamic = self.loss_scale if isinstance(self.loss_scale, LossScale) else None
        if (dynamic is None) != (state["loss_scale"] is None):
            raise ValueError("loss_scale must be a LossScale exactly if it was one when the state was saved")
        if dynamic is not None:
            copy.copy(dynamic).load_state_dict(state["loss_scale"])  # raises now, while nothing has changed
        stream = self._stream if state["noise"] is None else NoiseStream.from_state(state["noise"])
        self._window.load_state_dict(state["window"], self._names(), self._window.steps - 1)
        if dynamic is not None:
            dynamic.load_state_dict(state["loss_scale"])
        self._stream = stream

    def _warn_of_set_up(self) -> None:
        """After the first backward, which shows what gets a gradient."""
        if self.loss_scale is None and self._ddp is None:
            return
        if left := [name for name, p in self.model.named_parameters() if p.grad is not None]:
            checks.warn(f"{left[0]} is not in the optimizer, so its gradient is not unscaled, reduced or cleared")
        half = any(p.requires_grad and p.dtype is torch.float16 for p in self._window.parameters)
        if half and self.loss_scale is not None and not isinstance(self.optimizer, FusedOptimizer):
            checks.warn(
                "unscaled gradients are rounded to float16 for this optimizer, which loses the small ones again; "
                "use agron_kernels.AdamW, or float32 weights under autocast"
            )

    # One micro-batch

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        out = self.model(*args, **kwargs) if self._loss_fn is None else self._loss_fn(self.model, *args, **kwargs)
        loss = out.get("loss") if isinstance(out, Mapping) else getattr(out, "loss", out)
        if not isinstance(loss, Tensor):
            raise TypeError(f"found no loss in a {type(out).__name__}: return a tensor, ['loss'] or .loss")
        check_loss(loss)
        return loss

    def _step_unbuffered(self, loss: Tensor, weight: Scalar, stabilisers: Stabilisers) -> StepResult:
        """A window of one needs no buffer, and its norm is the overflow check."""
        scale = self._scale()
        weight = self._window.backward_whole(loss, weight, scale)
        grads = [p.grad for p in self._parameters()]
        if checks.is_zero(weight):  # as in the buffer, a weight of 0 hides even a NaN
            for grad in filter(torch.is_tensor, grads):
                grad.zero_()
        unscale = widen(weight > 0) / scale
        return self._step(grads, unscale, stabilisers, _AFTER_STEP, known_finite=False)

    def _accumulate(self, loss: Tensor, weight: Scalar, stabilisers: Stabilisers) -> StepResult:
        window, norm = self._window, None
        max_norm = stabilisers.max_norm if "clip" in self._per_micro_batch else None
        if self.loss_scale is None and max_norm is None:
            window.backward(loss, weight)
        else:  # the whole gradient must be seen before any of it is added
            window.make_room()
            scale = self._scale()
            weight = window.backward_whole(loss, weight, scale)
            norm = self._norm(Gradients([p.grad for p in window.parameters], self._backend), 1 / scale)
            if self.loss_scale is not None and not is_finite(bound := self._bound_of_sums(norm, weight)):
                window.clear_gradients()
                return StepResult(None, bound, False, True)
            clip = 1.0 if max_norm is None else _clip_or_nan(norm, max_norm)
            window.take(weight, _weighted(weight, clip / scale))
        result = _NO_STEP
        if window.count == window.steps:
            result = self._end_window(stabilisers, _AFTER_STEP, known_finite=self.loss_scale is not None)
        return result if max_norm is None else result._replace(grad_norm=norm)

    def _bound_of_sums(self, norm: Tensor, weight: Scalar) -> Tensor:
        """No sum of a window of such micro-batches, on all ranks, is larger.

        Where this was finite for each of them the window is too, so its end needs no second host read.
        """
        bound = (_weighted(weight, norm) * self._window.steps).to(norm.dtype)
        if self._ddp is not None:
            dist.all_reduce(bound, group=self._ddp.process_group)
        return bound

    # The end of a window

    def _end_window(self, stabilisers: Stabilisers, stages: frozenset[str], known_finite: bool) -> StepResult:
        window, parameters = self._window, self._parameters()
        if "clip" in self._per_micro_batch:
            stabilisers = stabilisers._replace(max_norm=None)
        if self._ddp is not None:
            _ddp.sync_buffers(self._ddp)
        if not isinstance(self.optimizer, FusedOptimizer):
            window.flush()
            return self._step([p.grad for p in parameters], 1.0, stabilisers, stages, known_finite)
        try:
            to_mean, sums = window.close(), window.sums()
            return self._step([sums.get(id(p)) for p in parameters], to_mean, stabilisers, stages, known_finite)
        finally:
            window.reset()

    def _step(
        self, grads: Column, scale: Scalar, stabilisers: Stabilisers, stages: frozenset[str], known_finite: bool
    ) -> StepResult:
        """Step on `scale` times these gradients, unless their norm is not finite, and then run `stages`."""
        if all(grad is None for grad in grads):
            return _NO_STEP
        ema = stabilisers.ema if "ema" in stages else None
        if isinstance(self.optimizer, FusedOptimizer):
            beside = ema is not None and is_beside_model(ema)
            fused_ema, ema = (ema, None) if beside else (None, ema)
            norm = self._step_fused(self.optimizer, grads, scale, stabilisers._replace(ema=fused_ema))
            stepped = known_finite or bool(is_finite(norm))
        else:
            stream = self._shared_stream(self)
            gradients = Gradients(grads, self._backend, write=True, noisy=stream is not None)
            norm = gradients.norm(2.0, scale)
            if stepped := known_finite or bool(is_finite(norm)):
                noise = None if stream is None else gradients.noise(stabilisers.noise_std, stream)
                gradients.adjust_(Adjustment(norm, stabilisers.limit, scale, noise=noise))
                if stream is not None:
                    stream.advance()
                self.optimizer.step()
        self._window.clear_gradients()
        if stepped:
            torch.clear_autocast_cache()  # an autocast block around the whole loop would keep the first weights
            self._advance(stages, ema)
        return StepResult(None, norm, stepped, not stepped)

    def _step_fused(self, optimizer: FusedOptimizer, grads: Column, scale: Scalar, stabilisers: Stabilisers) -> Tensor:
        """Goes through the public `step()`, which hooks and schedulers wrap."""
        stream = self._shared_stream(self) or self._shared_stream(optimizer)
        step_on(optimizer, StepInput(grads, scale, stabilisers, stream))
        return optimizer.grad_norm

    def _advance(self, stages: frozenset[str], ema: EMA | None) -> None:
        if self.scheduler is not None and "scheduler" in stages:
            # A scheduler warns if it runs before the optimizer has, which per_micro_batch asks for.
            torch_compat.silence_scheduler_order_warning(self.optimizer)
            self.scheduler.step()
        if ema is not None and "ema" in stages:
            ema.update()

    # What is in force now

    def _stabilisers(self) -> Stabilisers:
        """The options of this step, and those of a fused optimizer."""
        own = Stabilisers.of(self)
        if not isinstance(self.optimizer, FusedOptimizer):
            return own
        theirs = {name: value for name, value in Stabilisers.of(self.optimizer)._asdict().items() if _is_on(value)}
        if twice := [name for name in theirs if _is_on(getattr(own, name))]:
            raise ValueError(f"{twice[0]} is set on both the optimizer and the step; set it on one of them")
        return own._replace(**theirs)

    def _scale(self) -> float:
        return self.loss_scale.value if isinstance(self.loss_scale, LossScale) else self.loss_scale or 1.0

    def _shared_stream(self, owner: NoiseOwner) -> NoiseStream | None:
        stream = noise_stream_of(owner)
        if stream is not None:
            stream.agree(self._window.group)
        return stream

    def _norm(self, gradients: Gradients, scale: float) -> Tensor:
        if gradients.device is None:
            return torch.zeros((), dtype=torch.float32, device=self._window.parameters[0].device)
        return gradients.norm(2.0, scale)

    def _parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def _names(self) -> list[str]:
        names = modules.names(self.model)
        return [names.get(id(p), f"parameters[{i}]") for i, p in enumerate(self._window.parameters)]

    def _follow_optimizer(self) -> None:
        """Take in the groups that `add_param_group` has added."""
        window, parameters = self._window, self._parameters()
        if list(dict.fromkeys(map(id, parameters))) != list(map(id, window.parameters)):
            self._window = window.over(parameters)


def _check_parts(optimizer: Any, scheduler: Any, loss_fn: Any) -> None:
    checks.instance("optimizer", optimizer, torch.optim.Optimizer)
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError("optimizer must step without a closure, which LBFGS does not")
    checks.scheduler(scheduler)
    if loss_fn is not None and not callable(loss_fn):
        raise TypeError(f"loss_fn must be callable, got {type(loss_fn).__name__}")


def _checked_stages(stages: Any) -> frozenset[str]:
    if isinstance(stages, str) or not isinstance(stages, Iterable):
        stages = [stages]
    return frozenset(checks.choice("per_micro_batch", stage, ("clip", "ema", "scheduler")) for stage in stages)


def _is_on(option: Any) -> bool:
    return option is not None and not checks.is_zero(option)


def _clip_or_nan(norm: Tensor, max_norm: Scalar) -> Tensor:
    """An infinite norm would give a coefficient of 0, and vanish from the window that it should spoil."""
    return clip_coefficient(norm, max_norm) + 0 * norm


def _weighted(weight: Scalar, value: Any) -> Any:
    """`weight * value`, where a weight of 0 hides even a NaN."""
    if not isinstance(value, Tensor):
        return weight * value
    if isinstance(weight, Tensor):
        return torch.where(weight == 0, 0, weight * value)
    return weight * value if weight else torch.zeros_like(value)
