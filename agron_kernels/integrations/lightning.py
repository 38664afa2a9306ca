"""A moving average of the weights, as a Lightning callback."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

if importlib.util.find_spec("lightning") is None:
    raise ModuleNotFoundError(
        "this integration needs Lightning: pip install 'agron-kernels[lightning]'", name="lightning"
    )

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, callbacks
from torch import nn

from .._core import checks
from .._core.fixed import FixedSettings
from ..ema import EMA
from ..ema._ema import has_other_weights, mark_weights, swapped_for_evaluation
from ._lightning_parts import Attachment, Relay, set_mode

__all__ = ["EMACallback"]

_VERSION = 1
# What belongs to a run in progress. Pickles of the release before have the last two.
_NOT_PICKLED = ("_attachment", "_while_evaluating", "_is_swapped", "_while_training", "_has_stepped")


class EMACallback(Callback, FixedSettings):
    """Keeps an average of the module's weights, evaluates and predicts with it, and saves it with each checkpoint.

    It moves once for each step of the optimizer, inside that step if the optimizer is one of this package. With several
    optimizers, it moves once for each batch in which any has stepped. A checkpoint's `state_dict` has the live weights.

    Args:
        decay: the weight of the old average, in [0, 1].
        **options: the keyword arguments of `agron_kernels.EMA`.

    Attributes:
        ema: the `agron_kernels.EMA`. It is None until a run has put the module on its device.

    Example:
        >>> import lightning as L
        >>> from agron_kernels.integrations.lightning import EMACallback
        >>> trainer = L.Trainer(callbacks=[EMACallback(0.999, warmup="ratio")], logger=False)
    """

    _fixed = ("decay", *EMA._fixed)

    def __init__(self, decay: float = 0.999, **options: Any) -> None:
        EMA(nn.LayerNorm(1), decay, **{k: v for k, v in options.items() if k != "device"})  # refuses bad settings now
        self._decay, self._options = decay, options
        self.ema: EMA | None = None
        self._module: LightningModule | None = None  # that `ema` follows
        self._loaded: dict[str, Any] | None = None  # a saved state that waits for the module to reach its device
        self._set_up_process()

    def _set_up_process(self) -> None:
        self._loaded_mark: Any = None  # of the weights that `_loaded` belongs to, if a worker has sent it
        self._attachment: Attachment | None = None  # while training
        self._relay, self._while_evaluating = Relay(), contextlib.ExitStack()
        self._is_swapped = self._saw_checkpoint = False

    def __getstate__(self) -> dict[str, Any]:
        self._receive()
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set_up_process()
        vars(self).update({name: value for name, value in state.items() if name not in _NOT_PICKLED})

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """What Lightning stores in a checkpoint. It has no average if the module was given other weights."""
        self._receive()
        ema = None if self.ema is None or has_other_weights(self.ema) else self.ema
        return {"version": _VERSION, "ema": self._loaded or (ema and ema.state_dict())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take a saved average. Lightning calls this before the module is on its device, so it is applied later."""
        checks.state("EMACallback", state_dict, _VERSION, ["ema"])
        self._receive()  # or that older average would arrive later, and replace this one
        self._loaded, self._loaded_mark = state_dict["ema"], None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Begin a run. Any checkpoint is loaded after this."""
        _refuse_second_swap(self, trainer)
        self._saw_checkpoint = False
        self._receive()
        strategy: Any = trainer.strategy
        if getattr(strategy.save_checkpoint, "func", None) is not _save_with_averages:
            strategy.save_checkpoint = functools.partial(_save_with_averages, trainer, strategy.save_checkpoint)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """End a run. A tuner's ends with a checkpoint loaded, whose average belongs to the present weights."""
        if self._loaded:
            self._current(pl_module, in_fit=False)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Put the live weights into a checkpoint that is saved in the middle of a validation."""
        if self._is_swapped:
            self._while_evaluating.close()
            checkpoint["state_dict"] = copy.deepcopy(trainer.strategy.lightning_module_state_dict())
            checkpoint["callbacks"][self.state_key] = copy.deepcopy(self.state_dict())
            self.on_validation_start(trainer, pl_module)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Forget the average of any earlier weights. If the checkpoint has none, one starts from its weights."""
        self.ema, self._loaded, self._loaded_mark, self._saw_checkpoint = None, None, None, True

    def _receive(self) -> None:
        """Take the average of a fit that has run in other processes."""
        if (sent := self._relay.receive()) is not None:
            self.ema, (self._loaded, self._loaded_mark) = None, sent

    # The average of a module

    def _make(self, module: LightningModule, state: dict[str, Any] | None) -> EMA:
        """A new average on the module's present device."""
        decay = self.ema.decay if self.ema is not None and self._module is module else self._decay
        with torch.inference_mode(False):  # one that is made for a validation may be trained on later
            ema = EMA(module, decay, **self._options)
            if state:
                ema.load_state_dict(state)
        self.ema, self._module, self._loaded, self._loaded_mark = ema, module, None, None
        return ema

    def _current(self, module: LightningModule, in_fit: bool = True) -> EMA | None:
        """The average that belongs to the module's weights, if there is one. In a fit, those are free to change."""
        if self._loaded:
            mark, ema = self._loaded_mark, self._make(module, self._loaded)
            if mark is not None or not in_fit:
                mark_weights(ema, mark)
        return self.ema if self.ema and self._module is module and not has_other_weights(self.ema) else None

    # Training

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Make the average, now that the module is on its device."""
        if self._loaded and self._loaded_mark is None:
            self._make(pl_module, self._loaded)
        elif (earlier := self._current(pl_module)) is not None:
            self._make(pl_module, earlier.state_dict())
        else:  # A later hook may still load pretrained weights, and the average then starts from those.
            mark_weights(self._make(pl_module, None))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        """Follow the trainer's optimizers. They, and the average, may be replaced at any time, as by a tuner."""
        set_mode(trainer, "train")
        attachment = self._attachment
        if self._loaded or not (attachment and self.ema and attachment.is_for(self.ema, trainer.optimizers)):
            if attachment is not None:
                attachment.end_batch()
            self._detach()
            self._attachment = Attachment(self._current(pl_module) or self._make(pl_module, None), trainer.optimizers)

    on_before_optimizer_step = on_train_batch_start

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        """Move the average, if several optimizers share the step."""
        if self._attachment is not None:
            self._attachment.end_batch()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Leave the optimizers as they were, and note which weights the average belongs to."""
        self._detach()
        if (ema := self._current(pl_module)) is not None:
            set_mode(trainer, "eval")
            mark = mark_weights(ema)
            if hasattr(trainer.strategy.launcher, "get_extra_results") and trainer.local_rank == 0:  # fork or spawn
                self._relay.send((ema.state_dict(), mark))

    def on_exception(self, *_: Any) -> None:
        """Give the live weights back, and leave the optimizers as they were."""
        self._while_evaluating.close()
        if self._attachment is not None and self.ema is not None:
            with contextlib.suppress(RuntimeError):  # A device that has failed must not hide the first error.
                mark_weights(self.ema)
        self._detach()

    def _detach(self) -> None:
        if self._attachment is not None:
            self._attachment.close()
        self._attachment = None

    # Evaluation

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Give the module the averaged weights, unless it was given other weights since they were averaged."""
        in_fit = trainer.state.fn == "fit"
        if trainer.ckpt_path is not None and not in_fit and not self._saw_checkpoint:
            self.on_load_checkpoint(trainer, pl_module, {})  # Lightning tells no callback of a file without states.
        if (ema := self._current(pl_module, in_fit)) is not None:
            set_mode(trainer, "eval")
            self._while_evaluating.enter_context(swapped_for_evaluation(ema))
            self._while_evaluating.callback(setattr, self, "_is_swapped", False)
            self._is_swapped = True

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Give it the live weights back. Lightning calls its checkpoint callbacks after all others."""
        self._while_evaluating.close()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end


def _refuse_second_swap(own: EMACallback, trainer: Any) -> None:
    """Lightning ends a validation in the order in which it began, so two swaps would leave an average in training."""
    for other in trainer.callbacks:
        if other is not own and isinstance(other, EMACallback | getattr(callbacks, "WeightAveraging", EMACallback)):
            raise ValueError(f"{type(own).__name__} and {type(other).__name__} both swap the weights; keep one of them")


def _save_with_averages(
    trainer: Any, save: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **kwargs: Any
) -> None:
    """Lightning asks no callback for a weights-only checkpoint, which would then lack the weights that were scored."""
    if "callbacks" not in checkpoint:
        averaging = [callback for callback in trainer.callbacks if isinstance(callback, EMACallback)]
        checkpoint["callbacks"] = {callback.state_key: callback.state_dict() for callback in averaging}
        for callback in averaging:
            callback.on_save_checkpoint(trainer, trainer.lightning_module, checkpoint)
    save(checkpoint, *args, **kwargs)
