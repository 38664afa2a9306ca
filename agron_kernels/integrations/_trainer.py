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
from ..optim._stabilisers import Guard
from . import _bypass, _trainer_optimizer, _trainer_state
from ._causal_loss import CausalLoss, defer_logits, language_model, why_unpatchable
from ._trainer_logs import Tally

_PRIVATE_HOOKS = ("_clip_grad_norm", "_get_grad_norm")


class FusedTrainer(Trainer):
    """A `transformers.Trainer` with the fused gradient clip and, for a causal language model, the fused loss.

        g = g * min(1, max_grad_norm / (norm + 1e-6)) + noise_std * N(0, 1)

    A step whose gradient is not finite changes neither the weights nor the EMA. It runs on one device, under DDP and
    under FSDP2. If its optimizer is one of this package with an `ema`, those averages are saved and resumed too.

    Args:
        *args: the positional arguments of `Trainer`.
        z_weight: the factor of the z-loss, which `eval_loss` leaves out. Options from `patch_loss` apply too.
        noise_std: the standard deviation of the noise that is added after the clip, also at `max_grad_norm=0`.
        ema_decay: keep a moving average of the trained parameters, which `evaluate` and `predict` then use.
        backend: "triton", "native" or "reference". None chooses for each tensor.
        fuse_linear: as in `patch_loss`, compute the head inside the loss, so that training never holds all logits.
        fused_optimizer: make the optimizer that `args` describes from this package, with the clip, the noise and the
            average inside its step. `optim` may be "adamw_torch", "adamw_torch_fused", "sgd" or "lion_32bit".
        state_dtype, skip, clip: as for `agron_kernels.AdamW`. They need `fused_optimizer`.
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
    # Pickles of earlier releases do not have these.
    _fuse_linear = False
    _step_options: dict[str, Any] | None = None  # None without `fused_optimizer`
    _tally: Tally | None = None  # while training
    _handed_over: Mapping[str, Any] = {}  # the clip and the noise that the fused optimizer was last given

    def __init__(
        self,
        *args: Any,
        z_weight: float = 0.0,
        noise_std: float = 0.0,
        ema_decay: float | None = None,
        backend: str | None = None,
        fuse_linear: bool = False,
        fused_optimizer: bool = False,
        state_dtype: str = "float32",
        skip: Guard | None = None,
        clip: Guard | None = None,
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
        self._backend, self._fuse_linear = backend, bool(fuse_linear)
        if fused_optimizer:
            self._step_options = {"state_dtype": state_dtype, "skip": skip, "clip": clip, "backend": backend}
        elif state_dtype != "float32" or skip is not None or clip is not None:
            raise ValueError("state_dtype, skip and clip are part of the fused step; set fused_optimizer=True")
        self.ema: EMA | None = None
        self._noise: NoiseStream | None = None
        self._hooks: list[RemovableHandle] = []
        self._resumed: Mapping[str, Any] | None = None
        self._finite: bool | None = None  # whether this step's gradient is finite; None until it is clipped
        super().__init__(*args, **kwargs)
        self._refuse_sharding()
        if fused_optimizer:
            if self.optimizer is not None or self.optimizer_cls_and_kwargs is not None:
                raise ValueError("fused_optimizer=True makes the optimizer itself, but one was given; leave out either")
            optimizer_class, options = self._optimizer_recipe()
            optimizer_class([nn.Parameter(torch.zeros(1))], **options)  # refuses bad settings now
        if self._fused_loss() is not None:
            self.label_smoother = None  # it would withhold the labels from the model, and compute its own loss
        # This callback comes first, so that all others find the EMA up to date.
        events = _Events(self._begin, self._before_optimizer_step, self._after_optimizer_step, self._end)
        self.callback_handler.callbacks.insert(0, events)

    def _refuse_sharding(self) -> None:
        kind = self.accelerator.distributed_type.value
        plugin: Any = getattr(self.accelerator.state, "fsdp_plugin", None)
        if kind == "FSDP" and getattr(plugin, "fsdp_version", 1) == 2:
            is_offloaded = type(plugin.cpu_offload).__name__ == "CPUOffloadPolicy"
            is_mixed = getattr(self.accelerator.parallelism_config, "non_data_parallel_size", 1) > 1
            kind = "CPU offload" if is_offloaded else "tensor or context parallelism" if is_mixed else "NO"
        elif distributed.any_dtensor(self.model.parameters()):
            kind = "a model of DTensors"
        elif transformers.utils.is_sagemaker_mp_enabled():
            kind = "SageMaker's model parallelism"
        if kind != "NO" and not kind.startswith("MULTI_"):
            raise ValueError(
                f"FusedTrainer runs on one device, under DDP or under FSDP version 2, not with {kind}, where Trainer "
                "leaves the gradients and checkpoints to that library; use patch_loss with the stock Trainer"
            )

    # The loss

    def _fused_loss(self) -> CausalLoss | None:
        """The model's loss with this trainer's options added; None where the stock loss has to stay."""
        model = language_model(self.model)
        reason = "compute_loss_func replaces the model's loss" if self.compute_loss_func else why_unpatchable(model)
        if reason is not None:
            if self.z_weight or self._fuse_linear:
                raise ValueError(f"{'z_weight' if self.z_weight else 'fuse_linear'} cannot be applied: {reason}")
            return None
        loss = model.loss_function
        if not isinstance(loss, CausalLoss):
            loss = CausalLoss(model, backend=self._backend)
        if self._fuse_linear:
            defer_logits(model)
            loss = dataclasses.replace(loss, fuse_linear=True)
        if loss.fuse_linear and self.args.n_gpu > 1:
            raise ValueError("fuse_linear=True does not run under DataParallel; launch one process a GPU with torchrun")
        options: dict[str, Any] = {"z_weight": self.z_weight, "label_smoothing": self.args.label_smoothing_factor}
        for name, value in options.items():
            if value and getattr(loss, name) not in (0, value):
                raise ValueError(f"{name} is {getattr(loss, name)} from patch_loss but {value} here; set only one")
        loss = dataclasses.replace(loss, **{name: value for name, value in options.items() if value})
        return dataclasses.replace(loss, z_totals=self._tally.z_totals) if loss.z_weight and self._tally else loss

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

    def _optimizer_recipe(self) -> tuple[Any, dict[str, Any]]:
        optimizer_class, options = _trainer_optimizer.class_and_options(self.args)
        return optimizer_class, options | self._stabilisers() | (self._step_options or {})

    def _stabilisers(self) -> dict[str, Any]:
        return {
            "max_norm": self.args.max_grad_norm if self.args.max_grad_norm > 0 else None,
            "noise_std": self.noise_std,
        }

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Make the optimizer as Trainer does or, with `fused_optimizer`, this package's with the same groups."""
        if self._step_options is not None:
            self.optimizer_cls_and_kwargs = self._optimizer_recipe()
            if self.optimizer is None:
                self._handed_over = self._stabilisers()
        return super().create_optimizer(*args, **kwargs)

    def _bare_optimizer(self) -> Any:
        optimizer: Any = self.optimizer
        while hasattr(optimizer, "optimizer"):  # accelerate wraps it
            optimizer = optimizer.optimizer
        return optimizer

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        if self._step_options is not None and self._tally is not None:
            return self._tally.grad_norm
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
        if self._step_options is not None:  # A callback may have changed a value here, or on the optimizer itself.
            before, self._handed_over = self._handed_over, self._stabilisers()
            for name, value in self._handed_over.items():
                if value != before[name]:
                    setattr(self._bare_optimizer(), name, value)
        elif self._finite is None and self.noise_std:
            raise RuntimeError("no noise was added, as FusedTrainer._clip_grad_norm was not called; is it overridden?")

    def _after_optimizer_step(self) -> None:
        if self._step_options is not None and self._tally is not None:
            optimizer = self._bare_optimizer()
            self._tally.grad_norm.copy_(optimizer.grad_norm)
            self._tally.skipped += optimizer.skipped
            return
        # Accelerate does not notice when a fused optimizer skips a step, so the norm and its guard are consulted too.
        optimizer = self._bare_optimizer()
        if self._finite and self._tally is not None and isinstance(optimizer, FusedOptimizer) and optimizer.skipped:
            self._finite = False
            self._tally.skipped += 1
        if self.ema is not None and self._finite is not False and not self.accelerator.optimizer_step_was_skipped:
            self.ema.update()
        self._finite = None

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Log as Trainer does. Beside the training loss go "z_loss" and "skipped_steps", both since the last log."""
        if "loss" in logs and (tally := self._tally) is not None:
            has_z_term = (loss := self._fused_loss()) is not None and loss.z_weight
            if has_z_term and (z_loss := tally.take_z_loss(self.accelerator)) is not None:
                logs["z_loss"] = z_loss
            if (skipped := tally.take_skipped()) or self._step_options is not None:
                logs["skipped_steps"] = skipped
        super().log(logs, *args, **kwargs)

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
        # Refuse a bad average before Trainer loads the weights. A model that is yet to be sharded has no room for one.
        if saved is not None and self.model_init is None and not self.is_fsdp_enabled:
            self._plan_loads(saved, self._new_ema())
        try:
            self._resumed = saved
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._resumed = self._tally = None
            while self._hooks:
                self._hooks.pop().remove()

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Save the live weights and, beside them, the EMA and the noise stream. Checkpoints are saved by this too."""
        directory = output_dir or str(self.args.output_dir)
        if self.ema or self.noise_std:
            _trainer_state.save(directory, self._noise, self.ema, self.args.should_save)
        if emas := self._optimizer_emas():
            _trainer_state.save_optimizer_emas(directory, emas, self.args.should_save)
        super().save_model(output_dir, *args, **kwargs)

    def _begin(self) -> None:
        """Set up the noise stream and the EMA, now that the model is on its device and has its checkpoint loaded."""
        if self.args.label_smoothing_factor and self.label_smoother is None and _bypass.is_unpatched_sft(type(self)):
            raise ValueError("FusedTrainer applies label_smoothing_factor to TRL's SFT only after trl.patch()")
        saved, self._finite, self._tally = self._resumed, None, Tally(self.args.device)
        if self._step_options is not None:  # the stream is then part of the optimizer's state
            if not self._handed_over or not isinstance(self._bare_optimizer(), FusedOptimizer):
                raise ValueError(
                    "fused_optimizer=True is not applied: create_optimizer has made another optimizer, or one was set"
                )
        elif saved is not None and saved["noise"] is not None:
            self._noise = NoiseStream.from_state(saved["noise"])
        elif saved is not None or self._noise is None:
            fresh = NoiseStream(torch.Generator().manual_seed(self.args.seed))
            self._noise = NoiseStream.from_state(fresh.state_dict() | {"count": self.state.global_step})
        ema = self._new_ema()
        if saved is not None:
            self._load_averages(saved, ema)
        self.ema = ema
        if self._step_options is not None:
            self._bare_optimizer().ema = ema
        if (loss := self._fused_loss()) is not None and (loss.z_weight or loss.label_smoothing):
            self._hooks += _bypass.watch(loss.model)  # a subclass may compute a loss of its own

    def _end(self) -> None:
        """If Trainer has loaded the best checkpoint, load its EMA too, since that is what was evaluated."""
        if self._step_options is not None and self._tally is not None and (skipped := self._tally.take_skipped()):
            checks.warn(f"skipped {skipped} of the steps since the last log, for a non-finite gradient or a spike")
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint is not None:
            self._load_averages(_trainer_state.load(self.state.best_model_checkpoint), self.ema)

    def _new_ema(self) -> EMA | None:
        if self._ema_decay is None:
            return None
        return EMA(self.model, self._ema_decay, trainable_only=True, backend=self._backend)

    def _optimizer_emas(self) -> tuple[EMA, ...]:
        """The averages that the user's own fused optimizer updates in its step."""
        optimizer = self._bare_optimizer() if self._step_options is None else None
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
