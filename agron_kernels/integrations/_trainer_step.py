"""FusedTrainer's clip, noise and optimizer step."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from .._core import checks
from ..clip import clip_grad_norm_, grad_norm
from ..clip._noise import NoiseStream
from ..ema import EMA
from ..ema._ema import driven_by, is_beside_model
from ..optim._callers import refuse_clip_before_skip, unwrapped
from ..optim._frame import FusedOptimizer
from . import _trainer_optimizer
from ._trainer_logs import FUSED, Tally


class StepTrainer(Trainer):
    """Clips before a stock optimizer's step, or inside a fused one's. DeepSpeed does both itself."""

    model: nn.Module
    noise_std: float
    ema: EMA | None
    _backend: str | None
    _noise: NoiseStream | None  # a fused optimizer has its own
    _finite: bool | None  # whether this step's gradient is finite; None until it is clipped
    _tally: Tally | None = None  # while training
    # Pickles of earlier releases do not have these.
    _step_options: dict[str, Any] | None = None  # None without `fused_optimizer`
    _uses_muon = False
    _handed_over: Mapping[str, Any] = {}  # the clip and the noise that the fused optimizer was last given
    _handed_average: EMA | None = None  # and the average
    _unused_guards: Mapping[str, Any] | None = None  # their states before the first run

    def _set_up_step(self) -> None:
        """Refuse the settings that the fused optimizer cannot take."""
        if self._step_options is not None:
            if self.optimizer is not None or self.optimizer_cls_and_kwargs is not None:
                raise ValueError("fused_optimizer makes the optimizer itself, but one was given; leave out either")
            optimizer_class, options = self._optimizer_recipe()
            # A guard would follow this stand-in's parameter, and forget what the user has loaded into it.
            options |= dict.fromkeys(self._stateful_guards())
            optimizer_class([nn.Parameter(torch.zeros(1, 1))], **options)

    def _step_report(self) -> dict[str, str]:
        if self.is_deepspeed_enabled:
            return {"clip": "DeepSpeed keeps the clip", "optimizer": "DeepSpeed keeps the step"}
        is_own_clip = type(self)._clip_grad_norm is StepTrainer._clip_grad_norm
        is_fused = self._step_options is not None or isinstance(self._bare_optimizer(), FusedOptimizer)
        return {
            "clip": FUSED if is_own_clip else f"{type(self).__name__} overrides _clip_grad_norm",
            "optimizer": FUSED if is_fused else "fused_optimizer is not set",
        }

    # The optimizer

    def _optimizer_recipe(self) -> tuple[Any, dict[str, Any]]:
        optimizer_class, options = _trainer_optimizer.class_and_options(self.args, self._uses_muon)
        return optimizer_class, options | self._stabilisers() | (self._step_options or {})

    def _stabilisers(self) -> dict[str, Any]:
        return {
            "max_norm": self.args.max_grad_norm if self.args.max_grad_norm > 0 else None,
            "noise_std": self.noise_std,
        }

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        """Make the optimizer as Trainer does or, with `fused_optimizer`, this package's with the same weight decay."""
        if self._step_options is not None and self.optimizer is None:
            self._restart_guards()
            optimizer_class, options = self._optimizer_recipe()
            if self._uses_muon:
                owner = self.model if model is None else model
                options["params"] = _trainer_optimizer.muon_groups_of(owner, self.get_decay_parameter_names(owner))
            self.optimizer_cls_and_kwargs, self._handed_over = (optimizer_class, options), self._stabilisers()
        return super().create_optimizer() if model is None else super().create_optimizer(model)

    def _stateful_guards(self) -> dict[str, Any]:
        return {name: value for name, value in (self._step_options or {}).items() if hasattr(value, "load_state_dict")}

    def _restart_guards(self) -> None:
        """A new optimizer begins a new run, as in a hyperparameter search. Its guards must not know the last one."""
        guards = self._stateful_guards()
        if self._unused_guards is None:
            self._unused_guards = {name: copy.deepcopy(guard.state_dict()) for name, guard in guards.items()}
        else:
            for name, guard in guards.items():
                guard.load_state_dict(copy.deepcopy(self._unused_guards[name]))

    def _bare_optimizer(self) -> Any:
        return unwrapped(self.optimizer)

    def _is_stock_optimizer(self) -> bool:
        """Whether the optimizer is one of torch's, or is still to be made from `optim`."""
        if self.optimizer is not None and self.model_init is None:
            return type(self._bare_optimizer()).__module__.startswith("torch.")
        is_overridden = type(self).create_optimizer is not StepTrainer.create_optimizer
        return self.optimizer_cls_and_kwargs is None and not is_overridden

    def _optimizer_emas(self) -> tuple[EMA, ...]:
        """The averages that the user's own fused optimizer updates in its step."""
        optimizer = self._bare_optimizer() if self._step_options is None else None
        has_emas = isinstance(optimizer, FusedOptimizer) or isinstance(getattr(optimizer, "ema", None), EMA)
        return driven_by(optimizer) if has_emas else ()

    def _begin_steps(self, saved: Mapping[str, Any] | None) -> None:
        """Ready the optimizer or the noise stream, now that the model is wrapped and has its checkpoint loaded."""
        self._finite = None
        if self._step_options is not None:
            if not self._handed_over or not isinstance(self._bare_optimizer(), FusedOptimizer):
                raise ValueError(
                    "fused_optimizer is not applied: create_optimizer has made another optimizer, or one was set"
                )
            self._refuse_other_averages()
        elif saved is not None and saved["noise"] is not None:
            self._noise = NoiseStream.from_state(saved["noise"])
        elif saved is not None or self._noise is None or self.model_init is not None:
            fresh = NoiseStream(torch.Generator().manual_seed(self.args.seed))
            self._noise = NoiseStream.from_state(fresh.state_dict() | {"count": self.state.global_step})
        _trainer_optimizer.share_under_ddp(self._bare_optimizer(), self.model_wrapped)

    def _refuse_other_averages(self) -> None:
        """No checkpoint would hold them."""
        if any(ema not in (self.ema, self._handed_average) for ema in driven_by(self._bare_optimizer())):
            raise ValueError("with fused_optimizer, the trainer sets the optimizer's ema; pass ema_decay instead")

    def _hand_over_average(self) -> None:
        """The fused step moves an average that lies beside the weights. Any other is moved after the step."""
        if self._step_options is not None:
            self._handed_average = self.ema if self.ema is not None and is_beside_model(self.ema) else None
            self._bare_optimizer().ema = self._handed_average

    # One step

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """Run Trainer's forward and backward pass. A bad batch, whose step will be skipped, spoils no buffer."""
        if self._tally is None or self.is_deepspeed_enabled:
            return super().training_step(*args, **kwargs)
        self._tally.buffers.save(self.model)
        loss = super().training_step(*args, **kwargs)
        self._tally.buffers.restore_if_bad(loss)
        return loss

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        if self.is_deepspeed_enabled:
            return super()._clip_grad_norm(model)
        if self._step_options is not None and self._tally is not None:
            # Callbacks then see true gradients. It is the pass in which the scaler would look for an overflow anyway.
            if self.accelerator.scaler is not None and all(p.dtype is not torch.float16 for p in self._parameters()):
                self.accelerator.unscale_gradients()
            return self._tally.grad_norm
        if self.args.max_grad_norm > 0:
            refuse_clip_before_skip(self.optimizer, "max_grad_norm")
        self.accelerator.unscale_gradients()
        max_norm = self.args.max_grad_norm if self.args.max_grad_norm > 0 else math.inf
        norm = clip_grad_norm_(
            model.parameters(), max_norm, noise_std=self.noise_std, generator=self._noise, backend=self._backend
        )
        self._finite = math.isfinite(norm)
        if not self._finite:
            if self._tally is not None:
                self._tally.skipped += 1
            if not self._optimizer_will_skip():
                model.zero_grad()  # optimizers skip parameters that have no gradient
            if self.accelerator.scaler is None:  # under a loss scaler, overflows are routine
                checks.warn(f"skipped step {self.state.global_step + 1}, whose gradient is non-finite")
        return norm

    def _parameters(self) -> list[Tensor]:
        return [p for group in self._bare_optimizer().param_groups for p in group["params"]]

    def _optimizer_will_skip(self) -> bool:
        """Whether the optimizer has an EMA and will itself find a non-finite gradient.

        It must then get to see that gradient. A step without any gradients is not skipped, and would move its EMA.
        """
        return bool(self._optimizer_emas()) and not math.isfinite(grad_norm(self._parameters(), backend=self._backend))

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        """At `max_grad_norm=0`, Trainer calls this without `_clip_grad_norm`. The noise must still be added."""
        if self.is_deepspeed_enabled:
            return super()._get_grad_norm(model, grad_norm)
        return self._clip_grad_norm(model) if grad_norm is None else grad_norm

    def _before_optimizer_step(self) -> None:
        if self._step_options is not None:  # A callback may have changed a value here, or on the optimizer itself.
            self._refuse_other_averages()
            before, self._handed_over = self._handed_over, self._stabilisers()
            for name, value in self._handed_over.items():
                if value != before[name]:
                    setattr(self._bare_optimizer(), name, value)
        elif self._finite is None and self.noise_std:
            raise RuntimeError("no noise was added, as FusedTrainer._clip_grad_norm was not called; is it overridden?")

    def _after_optimizer_step(self) -> None:
        optimizer, finite, self._finite = self._bare_optimizer(), self._finite, None
        if self.is_deepspeed_enabled or self._tally is None:
            return
        is_fused, is_scaled = isinstance(optimizer, FusedOptimizer), self.accelerator.scaler is not None
        # Of a longer window that is skipped, nothing says that its last micro-batch was the bad one.
        if self.args.gradient_accumulation_steps == 1 and self._tally.buffers.has_state:
            self._tally.buffers.restore_if_bad(dropped=finite is False or (is_fused and optimizer.skipped))
        if self._step_options is not None:
            self._tally.note_step(optimizer.grad_norm, optimizer.skipped)
            if is_scaled and _trainer_optimizer.holds_scheduler(self.args, self._uses_muon):
                self._report_overflow(not math.isfinite(optimizer.grad_norm))
            if self.ema is not None and self.ema not in driven_by(optimizer) and not optimizer.skipped:
                self.ema.update()
            return
        if is_fused and is_scaled:
            self._report_overflow(finite is False)
        if finite and is_fused and optimizer.skipped:  # by its own guard
            finite = False
            self._tally.skipped += 1
        if self.ema is not None and finite is not False and not self.accelerator.optimizer_step_was_skipped:
            self.ema.update()

    def _report_overflow(self, overflowed: bool) -> None:
        """Trainer holds its scheduler for an overflow, which accelerate sees only if the scaler left out the step."""
        vars(self.optimizer)["_is_overflow"] = overflowed

    def _end_steps(self) -> None:
        if self._step_options is not None and self._tally is not None and (skipped := self._tally.take_skipped()):
            checks.warn(f"skipped {skipped} of the steps since the last log, for a non-finite gradient or a spike")
