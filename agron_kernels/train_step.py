"""The whole training step for one micro-batch."""

from __future__ import annotations

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import _checks, _distributed, _modules
from ._backends.protocol import Adjustment, Column, Scalar
from ._backends.reference.lists import clip_coefficient
from ._gradients import Gradients, is_finite
from ._noise import NoiseStream
from ._scalars import reciprocal_or_zero
from .accumulate import GradAccumulator
from .ema import EMA
from .loss_scale import LossScale
from .optim import AdamW, _Feed, _NoiseOwner, _Stabilisers

__all__ = ["StepResult", "TrainStep"]

_STATE_VERSION = 1


class StepResult(NamedTuple):
    """What one call of `TrainStep` did."""

    loss: Tensor | None  # unscaled and detached; None from flush()
    grad_norm: Tensor | None  # unscaled, before clipping; None from a call that neither ends a window nor clips
    stepped: bool  # whether the optimizer ran
    overflow: bool  # whether non-finite gradients were dropped


class TrainStep(_NoiseOwner):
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
        _checks.instance("model", model, nn.Module)
        _checks.instance("optimizer", optimizer, torch.optim.Optimizer)
        _checks.instance("generator", generator, torch.Generator, optional=True)
        if loss_fn is not None and not callable(loss_fn):
            raise TypeError(f"loss_fn must be callable, got {type(loss_fn).__name__}")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise TypeError("optimizer must step without a closure, which LBFGS does not")
        plateau = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        if scheduler is not None and (plateau or not hasattr(scheduler, "step")):
            raise TypeError(f"scheduler must have a step() that takes no argument, got {type(scheduler).__name__}")
        if loss_scale is not None and not isinstance(loss_scale, LossScale):
            loss_scale = _checks.number("loss_scale", loss_scale, _checks.POSITIVE)
        stages = [per_micro_batch] if isinstance(per_micro_batch, str) else per_micro_batch
        self._each = {_checks.choice("per_micro_batch", stage, ("clip", "ema", "scheduler")) for stage in stages}
        self.model, self.optimizer, self.scheduler, self.loss_scale = model, optimizer, scheduler, loss_scale
        self.max_norm, self.noise_std, self.ema = max_norm, noise_std, ema
        self._loss_fn, self._generator, self._backend = loss_fn, generator, backend
        self._ddp = _find_ddp(model)
        self._window = self._new_window(self._parameters(), _checks.integer("accumulate", accumulate, 1))
        self._stabilisers()
        self._noise_stream()

    def __call__(self, *args: Any, batch_weight: Scalar = 1.0, **kwargs: Any) -> StepResult:
        """Run one micro-batch. With its token count as `batch_weight`, a window equals one large batch."""
        weight = _checks.scalar("batch_weight", batch_weight, _checks.NON_NEGATIVE)
        stabilisers = self._stabilisers()
        self._follow_optimizer()
        self._clear_gradients()
        scale = self.loss_scale.value if isinstance(self.loss_scale, LossScale) else self.loss_scale
        # DDP would reduce only what is in .grad. The window reduces its own buffer instead, once.
        with contextlib.nullcontext() if self._ddp is None else self._ddp.no_sync():
            loss = self._loss(args, kwargs)
            if self._window.steps == 1 and self._ddp is None and self._window._mesh is None:
                result = self._step_directly(loss, weight, scale, stabilisers)
            else:
                result = self._accumulate(loss, weight, scale, stabilisers)
        if self._ddp is not None and result.stepped:
            self._ddp.require_forward_param_sync = True  # as after a pass that syncs: broadcast the buffers next
        if isinstance(self.loss_scale, LossScale):
            self.loss_scale.update(result.overflow)
        if not result.stepped and not result.overflow:
            self._after(self._each, stabilisers.ema)
        return result._replace(loss=loss.detach())

    def flush(self) -> StepResult:
        """End a short window, at the end of an epoch say. Does nothing on an empty one."""
        if not self._window.count:
            return StepResult(None, None, False, False)
        return self._close({"ema", "scheduler"} - self._each, self._stabilisers(), vetted=False)

    def state_dict(self) -> dict[str, Any]:
        """The open window, the loss scale and the noise stream. Model, optimizer, scheduler and EMA save their own."""
        self._follow_optimizer()
        return {
            "version": _STATE_VERSION,
            "window": self._window._state(self._names()),
            "loss_scale": self.loss_scale.state_dict() if isinstance(self.loss_scale, LossScale) else None,
            "noise": None if self._stream is None else self._stream.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _checks.state("TrainStep", state, _STATE_VERSION, ("window", "loss_scale", "noise"))
        self._follow_optimizer()
        dynamic = self.loss_scale if isinstance(self.loss_scale, LossScale) else None
        if (dynamic is None) != (state["loss_scale"] is None):
            raise ValueError("loss_scale must be a LossScale exactly if it was one when the state was saved")
        if dynamic is not None:
            copy.copy(dynamic).load_state_dict(state["loss_scale"])  # raises now, while nothing has changed
        stream = self._stream if state["noise"] is None else NoiseStream.from_state(state["noise"])
        self._window._load(state["window"], self._names())
        if dynamic is not None:
            dynamic.load_state_dict(state["loss_scale"])
        self._stream = stream

    def _parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def _names(self) -> list[str]:
        for module in _modules.fully_sharded(self.model):
            module.reshard()
        names = {id(slot.table[slot.key]): name for name, slot in _modules.slots(self.model).items()}
        return [names.get(id(p), f"parameters[{i}]") for i, p in enumerate(self._window._parameters)]

    def _new_window(self, parameters: list[Tensor], steps: int) -> GradAccumulator:
        group = None if self._ddp is None else self._ddp.process_group
        return GradAccumulator(parameters, steps, process_group=group, backend=self._backend)

    def _follow_optimizer(self) -> None:
        """Take in the groups that `add_param_group` has added."""
        parameters = self._parameters()
        if list(dict.fromkeys(map(id, parameters))) != list(map(id, self._window._parameters)):
            if self._window.count:
                raise RuntimeError("the optimizer's parameters changed inside a window; call flush() first")
            self._window = self._new_window(parameters, self._window.steps)

    def _clear_gradients(self) -> None:
        for p in self._window._parameters:
            p.grad = None

    def _stabilisers(self) -> _Stabilisers:
        """The options in force, from here and from a fused optimizer."""
        own = _Stabilisers.of(self)
        if not isinstance(self.optimizer, AdamW):
            return own
        merged = []
        for name, mine, theirs in zip(own._fields, own, _Stabilisers.of(self.optimizer), strict=True):
            here, there = (value is not None and not _checks.is_zero(value) for value in (mine, theirs))
            if here and there:
                raise ValueError(f"{name} is set on both the optimizer and the step; set it on one of them")
            merged.append(theirs if there else mine)
        return own._make(merged)

    def _loss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        out = self.model(*args, **kwargs) if self._loss_fn is None else self._loss_fn(self.model, *args, **kwargs)
        loss = (
            out
            if isinstance(out, Tensor)
            else out.get("loss")
            if isinstance(out, Mapping)
            else getattr(out, "loss", None)
        )
        if not isinstance(loss, Tensor):
            raise TypeError(
                f"found no loss in a {type(out).__name__}: return a tensor, ['loss'] or .loss, or set loss_fn"
            )
        if loss.numel() != 1:
            raise ValueError(f"the loss must be one number, got shape {tuple(loss.shape)}")
        return loss

    def _step_directly(
        self, loss: Tensor, weight: Scalar, scale: float | None, stabilisers: _Stabilisers
    ) -> StepResult:
        """A window of one needs no buffer, and its norm is the overflow check."""
        (loss if scale is None else loss * scale).backward()
        return self._step(None, (weight > 0) / (scale or 1.0), {"ema", "scheduler"}, stabilisers, vetted=False)

    def _accumulate(self, loss: Tensor, weight: Scalar, scale: float | None, stabilisers: _Stabilisers) -> StepResult:
        window, norm = self._window, None
        max_norm = stabilisers.max_norm if "clip" in self._each else None
        if scale is None and max_norm is None:
            window._backward(loss, weight)
        else:  # the whole gradient must be seen before any of it is added
            weight, unscale = window._begin(weight), 1 / (scale or 1.0)
            on_loss = window._mesh is not None  # FSDP2 averages the ranks during backward
            (loss * ((scale or 1.0) * (weight if on_loss else 1.0))).backward()
            factor = unscale if on_loss else unscale * weight
            if on_loss and max_norm is not None:
                unscale = unscale * reciprocal_or_zero(_distributed.gather_over(window._mesh, weight).mean())
            norm = self._norm(Gradients([p.grad for p in window._parameters], self._backend), unscale)
            if scale is not None and self._overflowed(norm if on_loss else norm * weight):
                self._clear_gradients()
                return StepResult(None, norm, False, True)
            if max_norm is not None:  # 0 * norm: an infinite norm must spoil the window, not vanish from it
                factor = factor * clip_coefficient(norm, max_norm) + 0 * norm
            window._take(factor, weight)
        result = StepResult(None, None, False, False)
        if window.count == window.steps:
            result = self._close({"ema", "scheduler"}, stabilisers, vetted=scale is not None)
        return result if max_norm is None else result._replace(grad_norm=norm)

    def _norm(self, gradients: Gradients, scale: Scalar) -> Tensor:
        if gradients.device is None:
            return torch.zeros((), dtype=torch.float32, device=self._window._parameters[0].device)
        return gradients.norm(2.0, scale)

    def _overflowed(self, weighted_norm: Tensor) -> bool:
        """Whether any rank overflowed, or could overflow the window's sum: so the sum needs no host read of its own."""
        bound = weighted_norm * self._window.steps
        if self._ddp is not None:
            dist.all_reduce(bound, group=self._ddp.process_group)
        return not is_finite(bound)

    def _close(self, stages: set[str], stabilisers: _Stabilisers, vetted: bool) -> StepResult:
        if "clip" in self._each:
            stabilisers = stabilisers._replace(max_norm=None)
        if not isinstance(self.optimizer, AdamW):
            self._window.flush()
            return self._step(None, 1.0, stages, stabilisers, vetted)
        try:
            scale, sums = self._window._close(), self._window._held()
            return self._step([sums.get(id(p)) for p in self._parameters()], scale, stages, stabilisers, vetted)
        finally:
            self._window.reset()

    def _step(
        self, grads: Column | None, scale: Scalar, stages: set[str], stabilisers: _Stabilisers, vetted: bool
    ) -> StepResult:
        """Step on `scale` times these gradients (None: `.grad`), then run `stages`. Vetted ones are known finite."""
        grads = [p.grad for p in self._parameters()] if grads is None else grads
        optimizer, stream, ema = self.optimizer, self._noise_stream(), stabilisers.ema
        if isinstance(optimizer, AdamW):
            fused = ema if ema is not None and "ema" in stages and ema._is_beside(ema._live()) else None
            optimizer._feed = _Feed(grads, scale, stabilisers._replace(ema=fused), stream or optimizer._noise_stream())
            try:
                optimizer.step()
            finally:
                optimizer._feed = None
            norm, ema = optimizer.grad_norm, ema if fused is None else None
            stepped = vetted or bool(is_finite(norm))
        else:
            gradients = Gradients(grads, self._backend, write=True, noisy=stream is not None)
            norm = self._norm(gradients, scale)
            if stepped := vetted or bool(is_finite(norm)):
                noise = stream and gradients.device and gradients.noise(stabilisers.noise_std, stream)
                gradients.adjust_(Adjustment(norm, stabilisers.limit, scale, math.inf, noise))
                if stream is not None:
                    stream.advance()
                optimizer.step()
        self._clear_gradients()
        if stepped:
            self._after(stages, ema)
        return StepResult(None, norm, stepped, not stepped)

    def _after(self, stages: set[str], ema: EMA | None) -> None:
        if self.scheduler is not None and "scheduler" in stages:
            if "scheduler" in self._each:
                with warnings.catch_warnings():  # stepping before the optimizer has is what was asked for
                    warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
                    self.scheduler.step()
            else:
                self.scheduler.step()
        if ema is not None and "ema" in stages:
            ema.update()


def _find_ddp(model: nn.Module) -> nn.parallel.DistributedDataParallel | None:
    found = [module for module in model.modules() if isinstance(module, nn.parallel.DistributedDataParallel)]
    if any(
        type(module).__name__.startswith("DDP") and "_replicate" in type(module).__module__
        for module in model.modules()
    ):
        raise ValueError("the composable replicate() is not supported; wrap the model in DistributedDataParallel")
    if not found:
        return None
    if len(found) > 1 or {id(p) for p in found[0].parameters()} != {id(p) for p in model.parameters()}:
        raise ValueError("DistributedDataParallel must wrap the whole model, once")
    if found[0].static_graph or found[0].parameters_to_ignore:
        raise ValueError("DistributedDataParallel with static_graph or ignored parameters is not supported")
    return found[0]
