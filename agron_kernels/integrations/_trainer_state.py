"""What FusedTrainer keeps besides Trainer's own state: the noise stream and the EMA, and their files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .._core import checks, modules
from ..clip._noise import NoiseStream
from ..ema import EMA

FILE_NAME = "agron_kernels.pt"
OPTIMIZER_EMA_FILE_NAME = "agron_kernels_optimizer_ema.pt"  # holds an `EMA.state_dict()`, which has its own version
_VERSION = 1


class TrainedEMA(EMA):
    """Averages only the parameters that require a gradient when it is made. A frozen one is its own average."""

    _frozen: set[str] | None = None  # pickles of the first release do not have it

    def __init__(self, model: nn.Module, decay: float, backend: str | None) -> None:
        slots = modules.slots(model)
        self._trained = {name for name, slot in slots.items() if slot.tensor.requires_grad}
        self._frozen = set(slots) - self._trained
        super().__init__(model, decay, buffers="ignore", backend=backend)

    def _slots_of(self, model: nn.Module) -> dict[str, modules.Slot]:
        """A trainable parameter with a new name is included, so that it is refused as one that has no average."""
        slots = super()._slots_of(model)
        trainable = {name for name, slot in slots.items() if slot.tensor.requires_grad} - self._trained
        new = set() if self._frozen is None else trainable - self._frozen
        if model is self._model and (unfrozen := sorted(trainable - new)):
            checks.warn_once(f"the EMA keeps no average of what was frozen when training began: {', '.join(unfrozen)}")
        return {name: slot for name, slot in slots.items() if name in self._trained or name in new}


def save(directory: str, noise: NoiseStream | None, ema: EMA | None) -> None:
    state = {"version": _VERSION, "noise": noise and noise.state_dict(), "ema": ema and ema.state_dict()}
    _write(state, os.path.join(directory, FILE_NAME))


def save_optimizer_ema(directory: str, ema: EMA) -> None:
    _write(ema.state_dict(), os.path.join(directory, OPTIMIZER_EMA_FILE_NAME))


def load(directory: str) -> Mapping[str, Any]:
    """The "noise", "ema" and "optimizer_ema" of a checkpoint. A part that was not saved is None."""
    state = _read(os.path.join(directory, FILE_NAME), {"noise": None, "ema": None})
    checks.state("FusedTrainer", state, _VERSION, ("noise", "ema"))
    if state["noise"] is not None:
        NoiseStream.from_state(state["noise"])  # refuses a bad one now, before Trainer loads the weights
    return {**state, "optimizer_ema": _read(os.path.join(directory, OPTIMIZER_EMA_FILE_NAME), None)}


def _write(state: Mapping[str, Any], path: str) -> None:
    """If the write fails or is interrupted, an earlier file at this path stays whole."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    unfinished = f"{path}.unfinished"
    try:
        torch.save(state, unfinished)
        os.replace(unfinished, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(unfinished)


def _read(path: str, if_missing: Any) -> Any:
    if not os.path.isfile(path):
        return if_missing
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can make torch.load raise nearly anything
        raise ValueError(f"cannot read {path} ({type(error).__name__}: {error})") from error
