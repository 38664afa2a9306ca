"""`TrainStep`: the order of the stages of a training step, and its saved state."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._backends.protocol import Column, Scalar
from .._core import atomic, checks, modules, torch_compat
from ..accumulate import _ddp
from ..accumulate._window import Window
from ..clip._guards import attach, require_attached
from ..clip._noise import NoiseStream
from ..ema import EMA
from ..ema._ema import require_follows, update_as_driver
from ..loss_scale import LossScale
from ..optim._callers import refuse_float16_gradients, refuse_other_scheduler
from ..optim._frame import Averages
from ..optim._guarding import GuardOwner, plan_guard_loads, saved_guards
from ..optim._handover import StepInput
from ..optim._muon import share_among_replicas
from ..optim._skips import SkipWatch
from ..optim._stabilisers import Guard, NoiseOwner, Stabilisers, noise_stream_of, refuse_stray_generator
from . import _arguments, _micro_batch
from ._buffers import BufferGuard
from ._outsiders import Outsiders
from ._result import StepResult
from ._steppers import Origin, stepper_for

_STATE_VERSION = 2  # adds the states of `skip` and `clip`. Without those, version 1 is written
_AFTER_STEP = frozenset({"scheduler", "ema"})
_HELPERS = ("_stepper", "_buffers", "_outsiders", "_watch")
_NO_STEP = StepResult(None, None, False, False)


class TrainStep(GuardOwner, NoiseOwner):
    """The whole training step. Each call runs the forward and the backward pass of one micro-batch.

    A window is `accumulate` micro-batches. Its last call runs the optimizer, the scheduler and the EMA, on

        mean = sum(batch_weight * gradient) / sum(batch_weight)        over the window, on all ranks
        g = mean * min(1, max_norm / (norm(mean) + 1e-6)) * factor + noise_std * N(0, 1)

    After a bad micro-batch, persistent buffers are restored from a copy, and other buffers only if it has spoilt one. A
    buffer of over 2^24 floats or 2^16 integers, and a frozen parameter, is guarded from the second micro-batch on, if
    the first has written to it; if the first spoils it, the call raises. A step pre-hook does not run on an overflow,
    except on DTensors without a loss scale. Our optimizers clip after it, and others before. A `batch_weight` of 0 that
    is a GPU tensor, with `accumulate=1` and no DDP, skips the step if the gradient is NaN. Under DDP, a clip per
    micro-batch sees only the rank's own gradient, and sparse gradients travel densely.

    A call takes one host sync at most. A window's end takes more with a pre-hook, when a guard stops the step, under a
    loss scale below 1, to write float16 gradients, and under DDP with noise or a parameter without a dense gradient. So
    do a buffer that changes shape, and the first call on a model with such a large buffer or frozen parameter.

    Args:
        model: a module, which may be compiled or wrapped in DDP or FSDP2.
        optimizer: any optimizer that needs no closure. One of this package reads the float32 sums directly.
            The options from `max_norm` to `ema` may each be set on such an optimizer or here, but not on both.
        loss_fn: called as `loss_fn(model, *args, **kwargs)`. By default the model itself is called. Either returns
            the loss as a tensor, under the key "loss" or as the attribute `loss`. `loss_fn` may also return
            `(loss, anything)`, whose second part becomes the result's `aux`.
        accumulate: the number of micro-batches in a window.
        max_norm: clip the 2-norm over all parameters to this.
        clip: an `AdaGC`, or any function from the tensors' norms after `max_norm` to one `factor`, or one for each.
        skip: a `SpikeSkip`, or any function from the window's norm to a boolean. Where it is true, nothing advances.
        noise_std: the standard deviation of the Gaussian noise that is added after clipping.
        ema: an `EMA` of the model or a list of them, to update after each optimizer step.
        loss_scale: a fixed number or a `LossScale`. With a loss scale, a micro-batch whose gradient is not finite is
            dropped alone and nothing advances. Without one, its whole window is dropped.
        scheduler: a learning-rate scheduler, or anything else whose `step()` takes no argument.
        per_micro_batch: any of "clip", "ema" and "scheduler", to run on every micro-batch and not once a window.
        generator: the key of the noise is drawn from this, once. By default it is drawn from torch's own generator.
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Attributes:
        model, optimizer, scheduler, ema, loss_scale, max_norm, clip, skip, noise_std: may be changed between calls.

    Example:
        >>> model = nn.Linear(3, 2)
        >>> def loss_fn(model, x, y):
        ...     return ak.cross_entropy(model(x), y)
        >>> step = ak.TrainStep(model, ak.AdamW(model.parameters()), loss_fn=loss_fn, accumulate=2, max_norm=1.0)
        >>> x, y = torch.randn(4, 3), torch.tensor([0, 1, 1, 0])
        >>> [step(x, y, batch_weight=len(y)).stepped for _ in range(3)]
        [False, True, False]
        >>> step.flush().stepped
        True
    """

    _fixed = ("loss_fn", "accumulate", "per_micro_batch", "generator", "backend")
    _stream: NoiseStream | None = None  # made when noise is first on
    clip: Guard | None = None  # Pickles of earlier releases lack these two.
    skip: Guard | None = None

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        loss_fn: Callable[..., Any] | None = None,
        accumulate: int = 1,
        max_norm: Scalar | None = None,
        clip: Guard | None = None,
        skip: Guard | None = None,
        noise_std: Scalar = 0.0,
        ema: Averages = None,
        loss_scale: float | LossScale | None = None,
        scheduler: Any = None,
        per_micro_batch: Iterable[str] = (),
        generator: torch.Generator | None = None,
        backend: str | None = None,
    ) -> None:
        checks.instance("generator", generator, torch.Generator, optional=True)
        if loss_fn is not None and not callable(loss_fn):
            raise TypeError(f"loss_fn must be callable, got {type(loss_fn).__name__}")
        self.model, self.optimizer, self.scheduler, self.loss_scale = model, optimizer, scheduler, loss_scale
        self.max_norm, self.noise_std, self.ema, self._waiting = max_norm, noise_std, ema, {}
        vars(self).update(clip=clip, skip=skip)  # They are attached only once nothing can raise.
        self._loss_fn, self._generator, self._backend = loss_fn, generator, backend
        self._per_micro_batch = _arguments.checked_stages(per_micro_batch)
        self._ddp = _ddp.find(model)
        group = None if self._ddp is None else self._ddp.process_group
        self._window = Window(self._parameters(), checks.integer("accumulate", accumulate, 1), group, backend)
        self._make_helpers()
        self._stabilisers()  # Bad settings raise now, not at the first call.
        attach(optimizer, clip, skip)
        self._follow_optimizer()
        noise_stream_of(self)

    def __setattr__(self, name: str, value: Any) -> None:
        value = _arguments.checked_part(name, value)
        if name == "model" and "_ddp" in vars(self) and _ddp.find(value) is not self._ddp:
            raise ValueError("model must keep its DistributedDataParallel, or its lack of one; make a new TrainStep")
        super().__setattr__(name, value)

    def __call__(self, /, *args: Any, batch_weight: Scalar = 1.0, **kwargs: Any) -> StepResult:
        """Run one micro-batch, and end the window if that fills it.

        Args:
            *args, **kwargs: passed to the model, or to `loss_fn` after the model.
            batch_weight: the micro-batch's weight in the mean. With token counts, a window equals one large batch.

        If the forward pass raises, the window stays as it was. If the backward pass or the optimizer raises, the
        gradients of the whole window are dropped.
        """
        weight, stabilisers = self._prepare(batch_weight)
        try:
            result = _ddp.unsynced(self._ddp, self._run, args, kwargs, weight, stabilisers)
        except BaseException:
            self._outsiders.finish(dropped=True)
            self._buffers.restore_if_bad()
            raise
        return self._conclude(result, stabilisers)

    @torch_compat.never_compiled
    def flush(self) -> StepResult:
        """End a window that is not full, for example at the end of an epoch. An empty window is left alone.

        Under DDP every rank must call this, and all of them step if the window of any rank holds a gradient.
        """
        self._follow_optimizer()
        stabilisers = self._stabilisers()
        if not self._window.count and self._ddp is None:
            return _NO_STEP
        self._window.clear_gradients()
        stages = _AFTER_STEP - self._per_micro_batch
        return self._window.or_drop(self._end_window, stabilisers, stages, Origin(self._scale(), known_finite=False))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the open window, the loss scale, the noise stream, and the states of `skip` and `clip`.

        The model, the optimizer, the scheduler and the EMA have state dicts of their own.
        """
        self._follow_optimizer()
        guards = saved_guards(self)
        return {
            "version": _STATE_VERSION if guards else 1,
            "window": self._window.state_dict(self._names()),
            "loss_scale": self.loss_scale.state_dict() if isinstance(self.loss_scale, LossScale) else None,
            "noise": None if self._stream is None else self._stream.state_dict(),
            **guards,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned. A state that does not fit raises, and nothing is changed."""
        checks.state("TrainStep", state, _STATE_VERSION, ("window", "loss_scale", "noise"))
        self._follow_optimizer()
        dynamic = self.loss_scale if isinstance(self.loss_scale, LossScale) else None
        if (dynamic is None) != (state["loss_scale"] is None):
            raise ValueError("loss_scale must be a LossScale exactly if it was one when the state was saved")
        if dynamic is not None:
            copy.copy(dynamic).load_state_dict(state["loss_scale"])  # This raises while nothing has changed yet.
        stream = self._stream if state["noise"] is None else NoiseStream.from_state(state["noise"], self._stream)
        most, finite = self._window.steps - 1, self.loss_scale is not None
        load_window = self._window.prepare_load(state["window"], self._names(), most, finite)
        guard_loads = plan_guard_loads(self, state)

        def load() -> None:
            for load_part in (load_window, *guard_loads):
                load_part()
            if dynamic is not None:
                dynamic.load_state_dict(state["loss_scale"])
            self._stream = stream

        atomic.commit(load)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _HELPERS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_waiting": {}} | state)
        self._make_helpers()
        attach(self.optimizer, self.clip, self.skip)

    def _make_helpers(self) -> None:
        """These keep nothing that a later call depends on, so pickles leave them out."""
        self._stepper = stepper_for(self.optimizer, self._backend)
        self._buffers, self._outsiders, self._watch = BufferGuard(), Outsiders(), SkipWatch()

    def _guarded_optimizer(self) -> Any:
        return self.optimizer

    # One micro-batch

    @torch_compat.never_compiled
    def _prepare(self, batch_weight: Scalar) -> tuple[Scalar, Stabilisers]:
        self._follow_optimizer()
        weight, stabilisers = self._window.checked_weight("batch_weight", batch_weight), self._stabilisers()
        self._window.clear_gradients()
        if self._minds_outsiders:
            self._outsiders.search(self.model, self._window)
        self._buffers.save(self.model)
        return weight, stabilisers

    @torch_compat.never_compiled
    def _conclude(self, result: StepResult, stabilisers: Stabilisers) -> StepResult:
        is_spike = result.grad_norms is not None and not result.stepped and not result.overflow
        self._outsiders.finish(dropped=result.overflow or is_spike)
        # Of a longer window that is dropped as a whole, nothing says that this last micro-batch was the bad one.
        if (result.overflow or is_spike) and (self._window.steps == 1 or result.grad_norms is None):
            self._buffers.restore_if_bad(dropped=True)
        if is_spike:
            return result  # Nothing advances.
        if isinstance(self.loss_scale, LossScale):
            self.loss_scale.update(result.overflow)
        if not result.stepped and not result.overflow:
            if not self._window.count:
                self._report_no_gradient()
            self._advance(self._per_micro_batch, stabilisers.ema)
        return result

    def _run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], weight: Scalar, stabilisers: Stabilisers
    ) -> StepResult:
        output = self.model(*args, **kwargs) if self._loss_fn is None else self._loss_fn(self.model, *args, **kwargs)
        is_pair = self._loss_fn is not None and type(output) is tuple and len(output) == 2
        loss, aux = _arguments.loss_in(output[0] if is_pair else output), output[1] if is_pair else None
        del output  # It may hold the logits, which must not stay alive through the backward pass.
        _micro_batch.refuse_early_backward(self._window, weight, self._scale())
        if self._minds_outsiders:
            self._outsiders.set_aside(loss, self._window, self._scale())
        rest = self._step_unbuffered if self._window.steps == 1 and self._ddp is None else self._accumulate
        return self._window.or_drop(rest, loss, weight, stabilisers)._replace(loss=loss.detach(), aux=aux)

    def _step_unbuffered(self, loss: Tensor, weight: Scalar, stabilisers: Stabilisers) -> StepResult:
        """A window of one micro-batch needs no buffer, and the norm for the clip also shows an overflow."""
        origin = Origin(self._scale(), known_finite=False)
        unscale = _micro_batch.backward_unbuffered(self._window, loss, weight, origin.loss_scale or 1.0)
        self._after_backward(loss)
        grads = [p.grad for p in self._parameters()]
        if origin.loss_scale is not None and not self._stepper.needs_grad_attribute:
            self._window.clear_gradients()  # A step post-hook must not find them with the loss scale still in.
        return self._step(grads, unscale, stabilisers, _AFTER_STEP, origin)

    def _accumulate(self, loss: Tensor, weight: Scalar, stabilisers: Stabilisers) -> StepResult:
        window, scale, norm, dropped = self._window, self._scale(), None, False
        max_norm = stabilisers.max_norm if "clip" in self._per_micro_batch else None
        window.make_room()
        if scale is None and max_norm is None:
            window.backward(loss, weight)
        else:
            norm, dropped, each = _micro_batch.backward_measured(window, loss, weight, scale, max_norm, self._backend)
            if scale is not None:
                self._watch_for_stall(not dropped, each, window.parameters)
        self._after_backward(loss)
        if dropped:
            return StepResult(None, norm, False, True)
        result = _NO_STEP
        if window.count == window.steps:
            result = self._end_window(stabilisers, _AFTER_STEP, Origin(scale, known_finite=scale is not None))
        return result if max_norm is None or result.overflow else result._replace(grad_norm=norm)

    def _after_backward(self, loss: Tensor) -> None:
        self._outsiders.add_up(self._scale() or 1.0, is_replica=self._ddp is not None)
        self._buffers.restore_if_bad(loss)

    def _watch_for_stall(self, is_taken: bool, norms: Tensor, parameters: Sequence[Tensor]) -> None:
        def name_at(i: int) -> str:
            return modules.names(self.model).get(id(parameters[i]), f"parameters[{i}]")

        self._watch.note(0.0 if is_taken else math.inf, norms, name_at)

    def _report_no_gradient(self) -> None:
        if set(self._window.parameters).isdisjoint(self.model.parameters()):
            raise ValueError("no parameter of the optimizer got a gradient or is in the model; is it another model's?")
        checks.warn("skipped a step, as no parameter of the optimizer got a gradient")

    # The end of a window

    def _end_window(self, stabilisers: Stabilisers, stages: frozenset[str], origin: Origin) -> StepResult:
        window, parameters = self._window, self._parameters()
        if "clip" in self._per_micro_batch:
            stabilisers = stabilisers._replace(max_norm=None)
        to_mean = self._reduce()
        if self._stepper.needs_grad_attribute:
            # A loss scale below 1 stays on until the clip, because without it the mean may not fit into float16.
            kept = min(origin.loss_scale or 1.0, 1.0)
            window.write_out(to_mean if kept == 1 else to_mean * kept)
            return self._step([p.grad for p in parameters], 1 / kept, stabilisers, stages, origin)
        try:
            return self._step(window.sums(parameters), to_mean, stabilisers, stages, origin)
        finally:
            window.reset()

    def _reduce(self) -> Scalar:
        """Make the ranks agree on buffers, sums and noise. Returns the factor that turns the sums into the mean."""
        if self._ddp is not None:
            _ddp.sync_buffers(self._ddp)
        # A rank may have loaded a state alone. It then tells the others, and all of them agree on the stream again.
        stream = self._noise_stream()
        to_mean, alarm = self._window.close(alarm=None if stream is None else stream.may_differ)
        if stream is not None and alarm:
            stream.agree(self._window.group, again=True)
        return to_mean

    def _step(
        self, grads: Column, scale: Scalar, stabilisers: Stabilisers, stages: frozenset[str], origin: Origin
    ) -> StepResult:
        """Step on `scale` times these gradients, unless their norm is not finite or a spike, and then run `stages`."""
        if all(grad is None for grad in grads):
            return _NO_STEP
        for ema in stabilisers.ema:
            require_follows(ema, self._window.parameters, self.model)
        if "ema" not in stages:
            stabilisers = stabilisers._replace(ema=())
        try:
            outcome = self._stepper.step(StepInput(grads, scale, stabilisers, self._noise_stream()), origin)
        finally:
            torch.clear_autocast_cache()  # An autocast block around the whole loop would keep using the old weights.
        self._window.clear_gradients()
        self._watch_for_stall(outcome.stepped, outcome.norms.each, self._parameters())
        if outcome.stepped:
            self._advance(stages, [ema for ema in stabilisers.ema if ema not in outcome.updated])
        return StepResult(None, outcome.norms.total, outcome.stepped, outcome.overflow, grad_norms=outcome.norms.each)

    def _advance(self, stages: frozenset[str], emas: Iterable[EMA]) -> None:
        if self.scheduler is not None and "scheduler" in stages:
            # A scheduler warns if it runs before the optimizer has, but `per_micro_batch` asks for exactly that.
            torch_compat.silence_scheduler_order_warning(self.optimizer)
            self.scheduler.step()
        for ema in emas if "ema" in stages else ():
            update_as_driver(ema)

    # The current settings, which the user may change between calls

    def _stabilisers(self) -> Stabilisers:
        found = self._stepper.stabilisers(Stabilisers.of(self))
        if found.is_guarded and found.max_norm is not None and "clip" in self._per_micro_batch:
            raise ValueError('skip and clip need unclipped gradients, so "clip" cannot be in per_micro_batch')
        if (self._scale() or 1.0) > 1 and self._stepper.needs_grad_attribute:
            refuse_float16_gradients(self._window.parameters)
        refuse_stray_generator([self, self.optimizer])
        return found

    def _noise_stream(self) -> NoiseStream | None:
        return noise_stream_of(self) or self._stepper.noise_stream()

    @property
    def _minds_outsiders(self) -> bool:
        return self.loss_scale is not None or self._ddp is not None

    def _scale(self) -> float | None:
        return self.loss_scale.value if isinstance(self.loss_scale, LossScale) else self.loss_scale

    def _parameters(self) -> list[Tensor]:
        return list(itertools.chain.from_iterable(group["params"] for group in self.optimizer.param_groups))

    def _names(self) -> list[str]:
        names = modules.names(self.model)
        return [names.get(id(p), f"parameters[{i}]") for i, p in enumerate(self._window.parameters)]

    def _follow_optimizer(self) -> None:
        """Notice a new parameter group, or another optimizer that was assigned to the attribute."""
        if self._stepper.optimizer is not self.optimizer:
            self._stepper = stepper_for(self.optimizer, self._backend)
            attach(self.optimizer, self.clip, self.skip)
        require_attached(self.optimizer, self.clip, self.skip)
        refuse_other_scheduler(self.optimizer, self.scheduler)
        if self._ddp is not None:
            share_among_replicas(self.optimizer, self._ddp.process_group)
        self._window = self._window.over(self._parameters())
