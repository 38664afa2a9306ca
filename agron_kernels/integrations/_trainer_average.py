"""FusedTrainer's average of the weights: what is evaluated, saved, resumed and kept as the best model."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from .._core import atomic, checks, distributed, modules
from ..ema import EMA
from ..ema._ema import belongs_to, has_other_weights, plan_load, plan_restart, swapped_for_evaluation
from . import _trainer_state
from ._trainer_step import StepTrainer

FOLDER = "ema"


class AverageTrainer(StepTrainer):
    """Keeps `self.ema`, and the averages of the user's own fused optimizer, with the weights that they belong to."""

    _ema_decay: float | None
    # Pickles of earlier releases do not have these.
    _ema_options: Mapping[str, Any] = {}
    _live: dict[str, Tensor] | None = None  # the best checkpoint's own weights, while the model holds their average

    def _new_ema(self) -> EMA | None:
        if self._ema_decay is None:
            return None
        defaults = {"trainable_only": self._ema_options.get("buffers", "ignore") == "ignore", "backend": self._backend}
        return EMA(self.model, self._ema_decay, **defaults | dict(self._ema_options))

    def _current_ema(self) -> EMA | None:
        """The average, unless the trainer has been given other weights or another model since it was trained."""
        return self.ema if self.ema is not None and belongs_to(self.ema, self.model) else None

    def _before_optimizer_step(self) -> None:
        super()._before_optimizer_step()
        if self.ema is not None and has_other_weights(self.ema):
            atomic.commit(plan_restart(self.ema))

    def _settle_weights(self) -> None:
        """A schedule-free optimizer changes the weights in `eval()`. After training, they would pass for others."""
        if self.ema is not None and callable(to_evaluation_mode := getattr(self.optimizer, "eval", None)):
            to_evaluation_mode()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Run Trainer's evaluation, with the averaged weights if `ema_decay` is set."""
        if (ema := self._current_ema()) is None:
            return super().evaluation_loop(*args, **kwargs)
        self._settle_weights()  # Trainer would do it while they are swapped.
        with swapped_for_evaluation(ema):
            return super().evaluation_loop(*args, **kwargs)

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model and, beside it, the averages and the noise stream. `ema/` gets the average as a model."""
        directory, ema, writes = output_dir or str(self.args.output_dir), self._current_ema(), self.args.should_save
        is_checkpoint = _internal_call and output_dir is not None  # it needs the average only once
        if ema is not None and not is_checkpoint and FOLDER in getattr(self.model, "peft_config", ()):
            raise ValueError(f"the average is saved in {FOLDER}/, where peft saves the adapter of that name")
        if writes:
            self._clear_earlier_averages(directory, has_average=ema is not None, is_checkpoint=is_checkpoint)
        if ema is not None or self.noise_std:
            _trainer_state.save(directory, self._noise, ema, writes)
        if emas := self._optimizer_emas():
            _trainer_state.save_optimizer_emas(directory, emas, writes)
        if ema is not None and not is_checkpoint:
            with swapped_for_evaluation(ema):
                super().save_model(os.path.join(directory, FOLDER), _internal_call=True)
        super().save_model(output_dir, _internal_call)

    def _clear_earlier_averages(self, directory: str, has_average: bool, is_checkpoint: bool) -> None:
        """What this save does not replace would pass for its own average. Only that of a checkpoint is deleted."""
        found = set(os.listdir(directory)) if os.path.isdir(directory) else set()
        stale = set() if self._optimizer_emas() else found & {_trainer_state.OPTIMIZER_EMA_FILE_NAME}
        if not has_average and _trainer_state.FILE_NAME in found and (FOLDER in found or not self.noise_std):
            stale |= found & {_trainer_state.FILE_NAME, *[FOLDER] * (not is_checkpoint)}
        if is_checkpoint:
            for name in stale:
                os.remove(os.path.join(directory, name))
        elif stale:
            aside = tempfile.mkdtemp(prefix="_earlier-", dir=directory)  # `push_to_hub` leaves out such a name
            for name in stale:
                os.replace(os.path.join(directory, name), os.path.join(aside, name))
            checks.warn(f"an earlier save's {' and '.join(sorted(stale))} may not fit these weights; moved to {aside}")

    # Loading

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Trainer takes any folder with an adapter in it, as `ema/` is under peft, for one more adapter."""
        model: Any = self.model
        had_one = FOLDER in getattr(model, "peft_config", ())
        super()._load_from_checkpoint(*args, **kwargs)
        if FOLDER in getattr(model, "peft_config", ()) and not had_one:
            model.delete_adapter(FOLDER)

    def _plan_loads(self, saved: Mapping[str, Any], ema: EMA | None) -> list[Callable[[], None]]:
        """Check the saved averages. One that was not saved starts again, from the weights that are loaded."""
        parts = {
            _trainer_state.FILE_NAME: (() if ema is None else (ema,), saved["ema"]),
            _trainer_state.OPTIMIZER_EMA_FILE_NAME: (self._optimizer_emas(), saved["optimizer_ema"]),
        }
        loads: list[Callable[[], None]] = []
        for file, (emas, states) in parts.items():
            if states is None:
                loads += map(plan_restart, emas)
            elif emas:
                states = states if isinstance(states, list) else [states]
                if len(states) != len(emas):
                    raise ValueError(f"{file} holds {len(states)} averages, but {len(emas)} are in use")
                loads += map(plan_load, emas, states)
        return loads

    def _load_averages(self, saved: Mapping[str, Any], ema: EMA | None) -> None:
        loads = self._plan_loads(saved, ema)
        atomic.commit(lambda: [load() for load in loads])

    def _take_best_average(self) -> None:
        """Trainer has loaded the best checkpoint's live weights, but it is their average that earned the metric."""
        if not self.args.load_best_model_at_end or self.state.best_model_checkpoint is None:
            return
        self._load_averages(_trainer_state.load(self.state.best_model_checkpoint), self.ema)
        if self.ema is not None:
            self._live = {name: t.to("cpu", copy=True) for name, t in self._averaged_tensors(self.ema).items()}
            self.ema.copy_to(self.model)

    def _return_to_live_weights(self) -> None:
        """Training goes on from the best checkpoint's live weights, unless the user has loaded others since."""
        if (live := self._live) is not None and self.model_init is None and (ema := self._current_ema()) is not None:
            tensors = self._averaged_tensors(ema)
            atomic.commit(lambda: [tensors[name].copy_(value) for name, value in live.items()])
        self._live = None

    def _averaged_tensors(self, ema: EMA) -> dict[str, Tensor]:
        """This rank's part of each of the model's tensors that has an average."""
        modules.reshard(self.model)
        slots = modules.all_slots(self.model)
        return {name: distributed.local(slot.tensor.detach()) for name, slot in slots if name in ema.shadow}
