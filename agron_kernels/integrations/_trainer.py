"""Transformers' Trainer with the fused loss, clip and noise, and an EMA."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from .._core import atomic, checks, dispatch, distributed
from ..clip import clip_grad_norm_, grad_norm
from ..clip._noise import NoiseStream
from ..ema import EMA
from ..ema._ema import driven_by, plan_load
from ..optim._frame import FusedOptimizer
from . import _bypass, _trainer_state
from ._causal_loss import CausalLoss, language_model, why_unpatchable

_PRIVATE_HOOKS = ("_clip_grad_norm", "_get_grad_norm")


class FusedTrainer(Trainer):
    """A `transformers.Trainer` with the fused gradient clip and, for a causal language model, the fused loss.

        g = g * min(1, max_grad_norm / (norm + 1e-6)) + noise_std * N(0, 1)

    A step whose gradient is not finite changes neither the weights nor the EMA. It runs on one device or under DDP.
    If its optimizer is one of this package with an `ema`, those averages are saved and resumed with each checkpoint.

    Args:
        *args: the positional arguments of `Trainer`.
        z_weight: the factor of the z-loss, which `eval_loss` leaves out. Options from `patch_loss` apply too.
        noise_std: the standard deviation of the noise that is added after the clip, also at `max_grad_norm=0`.
        ema_decay: keep a moving average of the trained parameters, which `evaluate` and `predict` then use.
        backend: "triton", "native" or "reference". None chooses for each tensor.
        **kwargs: the keyword arguments of `Trainer`.

    Attributes:
        ema: that average, an `agron_kernels.EMA`, once training has begun. The model keeps the live weights.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> from agron_kernels.integrations.transformers import FusedTrainer
        >>> config = GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
        >>> ids = torch.randint(16, (2, 5))
        >>> from transformers import TrainingArguments
        >>> dataset = [{"input_ids": row, "labels": row} for row in ids]
        >>> import contextlib, io, tempfile
        >>> with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        ...     arguments = TrainingArguments(folder, max_steps=2, use_cpu=True, disable_tqdm=True)
        ...     trainer = FusedTrainer(GPT2LMHeadModel(config), arguments, train_dataset=dataset, ema_decay=0.9)
        ...     _ = trainer.train()
        >>> trainer.ema.num_updates.item()
        2
    """

    model: nn.Module

    def __init__(
        self,
        *args: Any,
        z_weight: float = 0.0,
        noise_std: float = 0.0,
        ema_decay: float | None = None,
        backend: str | None = None,
        **kwargs: Any,
    ) -> None:
        if missing := [name for name in _PRIVATE_HOOKS if not hasattr(Trainer, name)]:
            raise RuntimeError(
                f"FusedTrainer overrides Trainer.{missing[0]}, which transformers {transformers.__version__} does not "
                "have. It is tested with 5.17 and 5.27; patch_loss works with the stock Trainer"
            )
        dispatch.requested(backend)
        self.z_weight = checks.number("z_weight", z_weight, checks.NON_NEGATIVE)
        self.noise_std = checks.number("noise_std", noise_std, checks.NON_NEGATIVE)
        self._ema_decay = None if ema_decay is None else checks.number("ema_decay", ema_decay, checks.UNIT)
        self._backend = backend
        self.ema: EMA | None = None
        self._noise: NoiseStream | None = None
        self._hooks: list[RemovableHandle] = []
        self._resumed: Mapping[str, Any] | None = None
        self._finite: bool | None = None  # whether this step's gradient is finite; None until it is clipped
        super().__init__(*args, **kwargs)
        self._refuse_sharding()
        if self._fused_loss() is not None:
            self.label_smoother = None  # it would withhold the labels from the model, and compute its own loss
        # This callback comes first, so that all others find the EMA up to date.
        events = _Events(self._begin, self._before_optimizer_step, self._after_optimizer_step, self._end)
        self.callback_handler.callbacks.insert(0, events)

    def _refuse_sharding(self) -> None:
        kind = self.accelerator.distributed_type.value
        if distributed.any_dtensor(self.model.parameters()):
            kind = "a model of DTensors"
        elif transformers.utils.is_sagemaker_mp_enabled():
            kind = "SageMaker's model parallelism"
        if kind != "NO" and not kind.startswith("MULTI_"):
            raise ValueError(
                f"FusedTrainer runs on one device or under DDP, not with {kind}, where Trainer leaves the gradients "
                "and checkpoints to that library; use patch_loss with the stock Trainer"
            )

    # The loss

    def _fused_loss(self) -> CausalLoss | None:
        """The model's loss with this trainer's options added; None where the stock loss has to stay."""
        model = language_model(self.model)
        reason = "compute_loss_func replaces the model's loss" if self.compute_loss_func else why_unpatchable(model)
        if reason is not None:
            if self.z_weight:
                raise ValueError(f"z_weight cannot be applied: {reason}")
            return None
        loss = model.loss_function
        if not isinstance(loss, CausalLoss):
            loss = CausalLoss(model, backend=self._backend)
        if loss.fuse_linear and self.args.n_gpu > 1:
            raise ValueError("fuse_linear=True does not run under DataParallel; launch one process a GPU with torchrun")
        options: dict[str, Any] = {"z_weight": self.z_weight, "label_smoothing": self.args.label_smoothing_factor}
        for name, value in options.items():
            if value and getattr(loss, name) not in (0, value):
                raise ValueError(f"{name} is {getattr(loss, name)} from patch_loss but {value} here; set only one")
        return dataclasses.replace(loss, **{name: value for name, value in options.items() if value})

    @contextlib.contextmanager
    def _loss_in_place(self) -> Iterator[None]:
        """Sets the model's loss for one step only, so that another trainer of the model does not inherit it."""
        with contextlib.ExitStack() as undo:
            if (loss := self._fused_loss()) is not None:
                model: Any = loss.model
                undo.callback(setattr, model, "loss_function", model.loss_function)
                model.loss_function = loss
            yield

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """Run Trainer's forward and backward pass with the fused loss."""
        with self._loss_in_place():
            return super().training_step(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run Trainer's evaluation step with the fused loss."""
        with self._loss_in_place():
            return super().prediction_step(*args, **kwargs)

    # The optimizer step

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        self.accelerator.unscale_gradients()
        max_norm = self.args.max_grad_norm if self.args.max_grad_norm > 0 else math.inf
        norm = clip_grad_norm_(
            model.parameters(), max_norm, noise_std=self.noise_std, generator=self._noise, backend=self._backend
        )
        self._finite = math.isfinite(norm)
        if not self._finite:
            if not self._optimizer_will_skip():
                model.zero_grad()  # optimizers skip parameters that have no gradient
            if self.accelerator.scaler is None:  # under a loss scaler, overflows are routine
                checks.warn(f"skipped step {self.state.global_step + 1}, whose gradient is non-finite")
        return norm

    def _optimizer_will_skip(self) -> bool:
        """Whether the optimizer has an EMA and will itself find a non-finite gradient.

        It must then get to see that gradient. A step without any gradients is not skipped, and would move its EMA.
        """
        if self.optimizer is None or not self._optimizer_emas():
            return False
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        return not math.isfinite(grad_norm(parameters, backend=self._backend))

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        """At `max_grad_norm=0`, Trainer calls this without `_clip_grad_norm`. The noise must still be added."""
        return self._clip_grad_norm(model) if grad_norm is None else grad_norm

    def _before_optimizer_step(self) -> None:
        if self._finite is None and self.noise_std:
            raise RuntimeError("no noise was added, as FusedTrainer._clip_grad_norm was not called; is it overridden?")

    def _after_optimizer_step(self) -> None:
        # Accelerate does not notice when a fused optimizer skips a step, so the norm is consulted too.
        if self.ema is not None and self._finite is not False and not self.accelerator.optimizer_step_was_skipped:
            self.ema.update()
        self._finite = None

    # The EMA and checkpoints

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Run Trainer's evaluation, with the averaged weights if `ema_decay` is set."""
        if self.ema is None:
            return super().evaluation_loop(*args, **kwargs)
        # A schedule-free optimizer changes the weights in eval(), which Trainer would call while they are swapped.
        if callable(to_evaluation_mode := getattr(self.optimizer, "eval", None)):
            to_evaluation_mode()
        with self.ema.swapped():
            return super().evaluation_loop(*args, **kwargs)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Train as Trainer does. A resumed run also continues the checkpoint's EMA and noise stream."""
        checkpoint: Any = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        saved = _trainer_state.load(checkpoint) if checkpoint else None
        if saved is not None and self.model_init is None:  # refuse a bad average before Trainer loads the weights
            self._plan_loads(saved, self._new_ema())
        try:
            self._resumed = saved
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._resumed = None
            while self._hooks:
                self._hooks.pop().remove()

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Save the live weights and, beside them, the EMA and the noise stream. Checkpoints are saved by this too."""
        directory = output_dir or str(self.args.output_dir)
        if self.args.should_save and (self.ema or self.noise_std):
            _trainer_state.save(directory, self._noise, self.ema)
        if self.args.should_save and (emas := self._optimizer_emas()):
            _trainer_state.save_optimizer_emas(directory, emas)
        super().save_model(output_dir, *args, **kwargs)

    def _begin(self) -> None:
        """Set up the noise stream and the EMA, now that the model is on its device and has its checkpoint loaded."""
        saved, self._finite = self._resumed, None
        if saved is not None and saved["noise"] is not None:
            self._noise = NoiseStream.from_state(saved["noise"])
        elif saved is not None or self._noise is None:
            fresh = NoiseStream(torch.Generator().manual_seed(self.args.seed))
            self._noise = NoiseStream.from_state(fresh.state_dict() | {"count": self.state.global_step})
        ema = self._new_ema()
        if saved is not None:
            self._load_averages(saved, ema)
        self.ema = ema
        if (loss := self._fused_loss()) is not None and (loss.z_weight or loss.label_smoothing):
            self._hooks += _bypass.watch(loss.model)  # a subclass may compute a loss of its own

    def _end(self) -> None:
        """If Trainer has loaded the best checkpoint, load its EMA too, since that is what was evaluated."""
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint is not None:
            self._load_averages(_trainer_state.load(self.state.best_model_checkpoint), self.ema)

    def _new_ema(self) -> EMA | None:
        if self._ema_decay is None:
            return None
        return EMA(self.model, self._ema_decay, trainable_only=True, backend=self._backend)

    def _optimizer_emas(self) -> tuple[EMA, ...]:
        """The averages that a fused optimizer updates in its step."""
        optimizer: Any = self.optimizer
        while hasattr(optimizer, "optimizer"):  # accelerate wraps it
            optimizer = optimizer.optimizer
        has_emas = isinstance(optimizer, FusedOptimizer) or isinstance(getattr(optimizer, "ema", None), EMA)
        return driven_by(optimizer) if has_emas else ()

    def _plan_loads(self, saved: Mapping[str, Any], ema: EMA | None) -> tuple[list[Callable[[], None]], list[str]]:
        """Check the saved averages. Returns the functions that load those in use, and the files that lack one."""
        parts = {
            _trainer_state.FILE_NAME: (() if ema is None else (ema,), saved["ema"]),
            _trainer_state.OPTIMIZER_EMA_FILE_NAME: (self._optimizer_emas(), saved["optimizer_ema"]),
        }
        loads: list[Callable[[], None]] = []
        lacking = []
        for file, (emas, states) in parts.items():
            if emas and states is None:
                lacking.append(file)
            elif emas:
                states = states if isinstance(states, list) else [states]
                if len(states) != len(emas):
                    raise ValueError(f"{file} holds {len(states)} averages, but {len(emas)} are in use")
                loads += map(plan_load, emas, states)
        return loads, lacking

    def _load_averages(self, saved: Mapping[str, Any], ema: EMA | None) -> None:
        loads, lacking = self._plan_loads(saved, ema)
        for file in lacking:
            checks.warn(f"the checkpoint has no EMA in {file}, so none is loaded")
        atomic.commit(lambda: [load() for load in loads])


@dataclasses.dataclass(eq=False)
class _Events(TrainerCallback):
    """Calls back at the points of the training loop for which Trainer has no method to override."""

    begin: Callable[[], None]
    before_optimizer_step: Callable[[], None]
    after_optimizer_step: Callable[[], None]
    end: Callable[[], None]

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.begin()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.before_optimizer_step()

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.after_optimizer_step()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.end()
