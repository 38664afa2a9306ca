"""FusedTrainer's loss and head, which the model has only while this trainer runs it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers import Trainer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .._core import torch_compat
from . import _bypass, _forward, _trl_patch
from ._head import fusable_head, why_unfusable
from ._labels import hides_loss_from_compiler
from ._model_loss import ModelLoss, language_model, loss_of
from ._trainer_logs import FUSED, Tally
from ._trl_heads import PARTITIONED


class LossTrainer(Trainer):
    """Lends the model the fused loss for each step, so that another trainer of that model does not inherit it."""

    z_weight: float
    _backend: str | None
    _tally: Tally | None = None  # while training
    # Pickles of earlier releases do not have these.
    _fuse_linear = _recompute = False

    def _set_up_loss(self) -> None:
        """Refuse the options that cannot be applied, and take label smoothing over from Trainer."""
        if isinstance(self._plain_loss(), ModelLoss):
            self.label_smoother = None  # it would withhold the labels from the model, and compute its own loss
        self._fused_loss()
        options = self.z_weight or self.args.label_smoothing_factor or self._fuse_linear or self._recompute
        if options and _trl_patch.kind_of(self) and (misfit := _trl_patch.why_unpatchable()):
            raise RuntimeError(misfit)

    def _fused_loss(self) -> ModelLoss | str:
        """The model's loss with this trainer's options added, or the reason why the stock loss has to stay."""
        loss = self._plain_loss()
        own = {"z_weight": self.z_weight, "fuse_linear": self._fuse_linear, "recompute": self._recompute}
        if isinstance(loss, str):
            if given := [name for name, value in own.items() if value]:
                raise ValueError(f"{given[0]} cannot be applied: {loss}")
            return loss
        smoothing = self.args.label_smoothing_factor
        options: dict[str, Any] = own | {"label_smoothing": smoothing, "backend": self._backend}
        options = {name: value for name, value in options.items() if value}
        for name, value in options.items():
            if getattr(loss, name) not in (None, 0, value):
                raise ValueError(f"{name} is {getattr(loss, name)} from patch_loss but {value} here; set only one")
        if self._tally is not None:
            options["usage"] = self._tally.usage
            options["z_totals"] = self._tally.z_totals if self.z_weight or loss.z_weight else None
        loss = dataclasses.replace(loss, replaces_smoother=bool(smoothing), **options)
        if loss.fuse_linear:
            fusable_head(loss.model)
            if self.args.n_gpu > 1:
                raise ValueError(_forward.NO_DATA_PARALLEL)
        if loss.recompute and (reason := self._head_report(loss)) != FUSED:
            raise ValueError(f"recompute is a schedule of the fused head, but {reason}")
        return loss

    def _plain_loss(self) -> ModelLoss | str:
        if self.compute_loss_func is not None:
            return "compute_loss_func replaces the model's loss"
        try:
            loss = loss_of(language_model(self.model))
        except TypeError as reason:
            return str(reason)
        name = type(loss.model).__name__
        if loss.is_inline and self.args.label_smoothing_factor and name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
            return f"label_smoothing_factor shifts the labels, and {name} may not; give the smoothing to patch_loss"
        is_compiled = self.args.torch_compile or torch_compat.is_compiled(self.model)
        is_deferred = self._fuse_linear or loss.fuse_linear  # The placeholder breaks the graph, and so is seen.
        if loss.is_inline and is_compiled and not is_deferred and hides_loss_from_compiler(type(loss.model)):
            return f"torch.compile hides the nn.CrossEntropyLoss() of {name}.forward"
        return _forward.NO_DATA_PARALLEL if self.args.n_gpu > 1 and loss.is_inline else loss

    def _why_trl_stays(self) -> str | None:
        return _trl_patch.why_uncovered(self) or _trl_patch.why_unpatchable()

    def _loss_report(self) -> dict[str, str]:
        loss, kind = self._fused_loss(), _trl_patch.kind_of(self)
        head = self._head_report(loss)
        if isinstance(loss, str):
            return {"loss": loss, "head": head}
        if kind is None:
            return {"loss": FUSED, "head": head}
        return {"loss": head if _trl_patch.sums_its_tokens(self) else f"{kind} has a loss of its own", "head": head}

    def _head_report(self, loss: ModelLoss | str) -> str:
        if _trl_patch.kind_of(self) is not None:
            is_zero_3 = self.is_deepspeed_enabled and self.accelerator.state.deepspeed_plugin.zero_stage == 3
            is_partitioned = is_zero_3 and _trl_patch.is_a(self, "Distillation")
            return self._why_trl_stays() or (PARTITIONED if is_partitioned else FUSED)
        if isinstance(loss, str):
            return loss
        is_asked = loss.fuse_linear or self.args.use_liger_kernel or _forward.is_liger(loss.model)
        if self.args.use_liger_kernel and self._tally is not None:  # Liger has had its turn, and may have done nothing
            is_asked = loss.fuse_linear or _forward.is_liger(loss.model)
        return why_unfusable(loss.model) or (FUSED if is_asked else "fuse_linear is not set")

    @contextlib.contextmanager
    def _trl_in_place(self) -> Iterator[None]:
        """TRL's trainers never call the model's loss. They reach ours through the heads of `trl.patch`."""
        with contextlib.ExitStack() as stack:
            if _trl_patch.kind_of(self) is not None and self._why_trl_stays() is None:
                stack.enter_context(_trl_patch.installed(_trl_patch.Options(self._backend, self._recompute)))
            yield

    @contextlib.contextmanager
    def _loss_in_place(self) -> Iterator[None]:
        with self._trl_in_place(), contextlib.ExitStack() as stack:
            if isinstance(loss := self._fused_loss(), ModelLoss):
                stack.callback(_forward.lend_loss(loss.model, loss))
            yield

    def _watch_for_bypasses(self) -> list[Any]:
        """A subclass may compute a loss of its own. Returns the handles of the hooks that notice it."""
        loss = self._fused_loss()
        has_options = isinstance(loss, ModelLoss) and (loss.z_weight or loss.label_smoothing)
        return _bypass.watch(language_model(self.model)) if has_options else []

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """Run Trainer's forward and backward pass with the fused loss."""
        with self._loss_in_place():
            return super().training_step(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run Trainer's evaluation step with the fused loss."""
        with self._loss_in_place():
            return super().prediction_step(*args, **kwargs)
