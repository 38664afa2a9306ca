"""A moving average of the weights, as a Lightning callback."""

from __future__ import annotations

import contextlib
import copy
import importlib.util
from typing import Any

if importlib.util.find_spec("lightning") is None:
    raise ModuleNotFoundError(
        "this integration needs Lightning: pip install 'agron-kernels[lightning]'", name="lightning"
    )

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from .._core import checks
from ..ema import EMA
from ..ema._ema import is_beside_model
from ..optim._frame import FusedOptimizer

__all__ = ["EMACallback"]

_VERSION = 1


class EMACallback(Callback):
    """Keeps an average of the module's weights, validates and tests with it, and saves it with each checkpoint.

    It moves once for each batch in which an optimizer has stepped. If the only optimizer is one of this package, the
    average moves inside its step. A checkpoint's `state_dict` has the live weights.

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

    def __init__(self, decay: float = 0.999, **options: Any) -> None:
        EMA(nn.LayerNorm(1), decay, **{k: v for k, v in options.items() if k != "device"})  # refuses bad settings now
        self._decay, self._options = decay, options
        self.ema: EMA | None = None
        self._module: LightningModule | None = None  # that `ema` follows
        self._loaded: dict[str, Any] | None = None  # a saved state that waits for the module to reach its device
        self._has_stepped = self._is_swapped = self._saw_checkpoint = False
        self._while_training, self._while_evaluating = contextlib.ExitStack(), contextlib.ExitStack()

    def state_dict(self) -> dict[str, Any]:
        """What Lightning stores in a checkpoint."""
        return {"version": _VERSION, "ema": self._loaded or (self.ema and self.ema.state_dict())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take a saved average. Lightning calls this before the module is on its device, so it is applied later."""
        checks.state("EMACallback", state_dict, _VERSION, ["ema"])
        self._loaded = state_dict["ema"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Begin a run. Any checkpoint is loaded after this."""
        self._saw_checkpoint = False

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Put the live weights into a checkpoint that is saved in the middle of a validation."""
        if self._is_swapped:
            self._while_evaluating.close()
            checkpoint["state_dict"] = copy.deepcopy(trainer.strategy.lightning_module_state_dict())
            checkpoint["callbacks"][self.state_key] = copy.deepcopy(self.state_dict())
            self.on_validation_start(trainer, pl_module)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Forget the average of any earlier weights."""
        self.ema, self._loaded, self._saw_checkpoint = None, None, True
        if self.state_key not in checkpoint.get("callbacks", {}):
            checks.warn("the checkpoint has no state of EMACallback, so the average starts from its weights")

    def _make(self, module: LightningModule) -> EMA:
        """A new average on the module's present device, which goes on from a loaded or an earlier one."""
        earlier = self.ema if self._module is module else None
        with torch.inference_mode(False):  # one that is made for a validation may be trained on later
            ema = EMA(module, self._decay if earlier is None else earlier.decay, **self._options)
            if state := self._loaded or (earlier and earlier.state_dict()):
                ema.load_state_dict(state)
        self.ema, self._module, self._loaded = ema, module, None
        return ema

    def _current(self, module: LightningModule) -> EMA | None:
        return self._make(module) if self._loaded else self.ema if self._module is module else None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Make the average, now that the module is on its device."""
        self._make(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Hand the average to a fused optimizer, or else listen for the steps."""
        ema = self._current(pl_module) or self._make(pl_module)
        only = trainer.optimizers[0] if len(trainer.optimizers) == 1 else None
        if isinstance(only, FusedOptimizer) and only.ema is None and is_beside_model(ema):
            only.ema = ema
            self._while_training.callback(setattr, only, "ema", None)
            return
        for optimizer in trainer.optimizers:
            self._while_training.enter_context(optimizer.register_step_post_hook(self._note_step))

    def _note_step(self, optimizer: Any, *_: Any) -> None:
        """A loss scaler does not call a plain optimizer for a step that it skips. A fused one is called, and told."""
        skipped = optimizer.skipped if isinstance(optimizer, FusedOptimizer) else getattr(optimizer, "found_inf", False)
        self._has_stepped |= not skipped

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        """Move the average, unless the optimizer does."""
        if self._has_stepped and self.ema is not None:
            self.ema.update()
        self._has_stepped = False

    def on_train_end(self, *_: Any) -> None:
        """Leave the optimizers as they were."""
        self._while_training.close()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Give the module the averaged weights."""
        if trainer.ckpt_path is not None and trainer.state.fn != "fit" and not self._saw_checkpoint:
            self.on_load_checkpoint(trainer, pl_module, {})  # Lightning tells no callback of a weights-only file.
        if (ema := self._current(pl_module)) is not None:
            self._while_evaluating.enter_context(ema.swapped())
            self._while_evaluating.callback(setattr, self, "_is_swapped", False)
            self._is_swapped = True

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Give it the live weights back. Lightning calls its checkpoint callbacks after all others."""
        self._while_evaluating.close()

    on_test_start, on_test_end = on_validation_start, on_validation_end

    def on_exception(self, *_: Any) -> None:
        """Give the live weights back, and leave the optimizers as they were."""
        self._while_evaluating.close()
        self._while_training.close()
