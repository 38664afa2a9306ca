"""Transformers' Trainer with the fused loss, clip and noise, and an EMA."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import transformers
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from .._core import checks, dispatch, distributed
from ..ema import EMA
from ..ema._ema import mark_weights
from ..optim._frame import FusedOptimizer
from ..optim._stabilisers import Guard
from . import _trainer_optimizer, _trainer_state
from ._trainer_average import AverageTrainer
from ._trainer_logs import FUSED, Tally
from ._trainer_loss import LossTrainer

_PRIVATE_HOOKS = ("_clip_grad_norm", "_get_grad_norm")
_logger = transformers.logging.get_logger("transformers.trainer")  # it follows `TrainingArguments.log_level`


class FusedTrainer(LossTrainer, AverageTrainer):
    """A `transformers.Trainer` with the fused gradient clip and, for a language model, the fused loss.

        g = g * min(1, max_grad_norm / (norm + 1e-6)) + noise_std * N(0, 1)

    A step whose gradient is not finite changes neither the weights nor the EMA. It runs on one device, under DDP and
    FSDP2, and with the loss and the head alone under DeepSpeed. List it before `Seq2SeqTrainer` or a trainer of TRL's
    to combine them. If its optimizer is one of this package with an `ema`, those averages are saved and resumed too.

    Its `evaluate` uses only the average of `ema_decay`. That starts from a checkpoint's weights if the checkpoint has
    none. A damaged file, an average that does not fit, and int8 or Muon state without its `fused_optimizer` raise
    ValueError before the weights load; with `model_init` or FSDP2, the average is checked when training begins.

    Under `fused_optimizer`, callbacks see the gradients before the clip, and may change `max_grad_norm` or the
    optimizer's `max_norm`. The norm then covers the optimizer's parameters.

    Args:
        *args: the positional arguments of `Trainer`.
        z_weight: the factor of the z-loss, which `eval_loss` leaves out. Options from `patch_loss` apply too,
            and raise ValueError if they conflict with those given here.
        noise_std: the standard deviation of the noise that is added after the clip, also at `max_grad_norm=0`.
        ema_decay: keep a moving average of the trained parameters, which `evaluate` and `predict` then use, and
            which `save_model` also writes as a model into `ema/`.
        ema_options: further keywords of `agron_kernels.EMA`. `trainable_only` is True unless `buffers` are asked for.
        backend: "triton", "native" or "reference". None chooses for each tensor.
        fuse_linear, recompute: as in `patch_loss`, compute the head inside the loss.
        fused_optimizer: True makes the optimizer that `args` describes from this package, with the clip, the noise and
            the average inside its step. `optim` may be "adamw_torch", "adamw_torch_fused", "sgd" or "lion_32bit".
            "muon" makes an `agron_kernels.Muon` on `muon_groups`, with AdamW's rate, decay, betas and eps.
        state_dtype, skip, clip: as for `agron_kernels.AdamW`. They need `fused_optimizer`.
        **kwargs: the keyword arguments of `Trainer`.

    Attributes:
        ema: that average, an `agron_kernels.EMA`, once training has begun. The model keeps the live weights, except
            that `load_best_model_at_end` leaves it the average that earned `best_metric` until it is trained again.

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
        ema_options: Mapping[str, Any] | None = None,
        backend: str | None = None,
        fuse_linear: bool = False,
        recompute: bool = False,
        fused_optimizer: bool | str = False,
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
        checks.instance("recompute", recompute, bool)
        checks.instance("ema_options", ema_options, Mapping, optional=True)
        self.z_weight = checks.number("z_weight", z_weight, checks.NON_NEGATIVE)
        self.noise_std = checks.number("noise_std", noise_std, checks.NON_NEGATIVE)
        self._ema_decay = None if ema_decay is None else checks.number("ema_decay", ema_decay, checks.UNIT)
        self._ema_options = dict(ema_options or {})
        if ema_options and (ema_decay is None or "decay" in ema_options):
            raise ValueError("ema_options needs ema_decay, which is also where the decay goes")
        if ema_options:
            EMA(nn.Linear(1, 1), **self._ema_options)  # refuses bad options now
        self._backend, self._fuse_linear, self._recompute = backend, bool(fuse_linear), recompute
        if isinstance(fused_optimizer, str) and fused_optimizer != "muon":
            raise ValueError(f'fused_optimizer must be True, False or "muon", got {fused_optimizer!r}')
        self._uses_muon = fused_optimizer == "muon"
        if fused_optimizer:
            self._step_options = {"state_dtype": state_dtype, "skip": skip, "clip": clip, "backend": backend}
        elif state_dtype != "float32" or skip is not None or clip is not None:
            raise ValueError("state_dtype, skip and clip are part of the fused step; set fused_optimizer=True")
        self.ema = self._noise = self._finite = None
        self._hooks: list[RemovableHandle] = []
        self._resumed: Mapping[str, Any] | None = None
        super().__init__(*args, **kwargs)
        self._refuse_sharding()
        self._set_up_step()
        self._set_up_loss()
        # This callback comes first, so that all others find the EMA up to date.
        events = _Events(self._begin, self._before_optimizer_step, self._after_optimizer_step, self._end)
        self.callback_handler.callbacks.insert(0, events)

    @property
    def fused(self) -> dict[str, str]:
        """For each of "loss", "head", "clip", "optimizer" and "ema", either "fused" or the reason why it is not."""
        ema = FUSED if self._ema_decay is not None or self._optimizer_emas() else "ema_decay is not set"
        return self._loss_report() | self._step_report() | {"ema": ema}

    def _refuse_sharding(self) -> None:
        kind = self.accelerator.distributed_type.value
        plugin: Any = getattr(self.accelerator.state, "fsdp_plugin", None)
        is_mixed = getattr(self.accelerator.parallelism_config, "non_data_parallel_size", 1) > 1
        if kind == "DEEPSPEED":
            self._refuse_step_options()
            kind = "tensor or sequence parallelism" if is_mixed else "NO"
        elif kind == "FSDP" and getattr(plugin, "fsdp_version", 1) == 2:
            is_offloaded = type(plugin.cpu_offload).__name__ == "CPUOffloadPolicy"
            kind = "CPU offload" if is_offloaded else "tensor or context parallelism" if is_mixed else "NO"
        elif distributed.any_dtensor(self.model.parameters()):
            kind = "a model of DTensors"
        elif transformers.utils.is_sagemaker_mp_enabled():
            kind = "SageMaker's model parallelism"
        if kind != "NO" and not kind.startswith("MULTI_"):
            raise ValueError(
                f"FusedTrainer runs on one device, under DDP, FSDP version 2 or DeepSpeed, not with {kind}, where "
                "Trainer leaves the gradients and checkpoints to that library; use patch_loss with the stock Trainer"
            )

    def _refuse_step_options(self) -> None:
        options: dict[str, Any] = {
            "noise_std": self.noise_std or None,
            "ema_decay": self._ema_decay,
            "fused_optimizer": self._step_options,
        }
        if isinstance(own := self.optimizer, FusedOptimizer):  # DeepSpeed would hand it one rank's flat partition
            options |= {f"the optimizer's {name}": getattr(own, name) for name in ("max_norm", "clip", "skip", "ema")}
            options["the optimizer's noise_std"] = None if checks.is_zero(own.noise_std) else own.noise_std
        if given := [name for name, value in options.items() if value is not None]:
            raise ValueError(f"DeepSpeed keeps the clip and the step, so {' and '.join(given)} cannot be applied")

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Train as Trainer does. A resumed run also continues the checkpoint's EMA and noise stream."""
        checkpoint: Any = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        saved = self._checked_checkpoint(checkpoint) if checkpoint else None
        self._return_to_live_weights()
        try:
            self._resumed = saved
            with self._trl_in_place():
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            has_begun, self._resumed, self._tally = self._tally is not None, None, None
            while self._hooks:
                self._hooks.pop().remove()
            if has_begun and self.ema is not None:
                self._settle_weights()
                mark_weights(self.ema)

    def _checked_checkpoint(self, directory: str) -> Mapping[str, Any]:
        """Our part of a checkpoint. What does not fit is refused now, before Trainer loads the weights."""
        saved = _trainer_state.load(directory)
        # Another optimizer that the user has given may be any class, so only the ones that we know are judged.
        if self._step_options is not None or self._is_stock_optimizer():
            _trainer_optimizer.check_checkpoint(directory, self._step_options is not None, self._uses_muon)
        if self.model_init is None and not self.is_fsdp_enabled:  # a model that is yet to be sharded has no room
            self._plan_loads(saved, self._new_ema())
        return saved

    def _begin(self) -> None:
        """Set up the noise stream and the EMA, now that the model is on its device and has its checkpoint loaded."""
        self._begin_steps(self._resumed)
        ema = self._new_ema()
        if self._resumed is not None:
            self._load_averages(self._resumed, ema)
        elif ema is not None:
            mark_weights(ema)  # A later callback may still load weights, and the average then starts from those.
        self.ema, self._tally = ema, Tally(self.args.device)
        self._hand_over_average()
        self._hooks += self._watch_for_bypasses()
        if self.args.should_log:  # as a warning, since Transformers hides anything lower by default
            _logger.warning("FusedTrainer: %s", "; ".join(f"{part}: {state}" for part, state in self.fused.items()))

    def _end(self) -> None:
        self._settle_weights()
        self._take_best_average()
        self._end_steps()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Log as Trainer does. Beside the training loss go "z_loss" and "skipped_steps", both since the last log."""
        if "loss" in logs and (tally := self._tally) is not None:
            has_z_term = getattr(self._fused_loss(), "z_weight", 0)
            if has_z_term and (z_loss := tally.take_z_loss(self.accelerator)) is not None:
                logs["z_loss"] = z_loss
            if (skipped := tally.take_skipped()) or self._step_options is not None:
                logs["skipped_steps"] = skipped
        super().log(logs, *args, **kwargs)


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
