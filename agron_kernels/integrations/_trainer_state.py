"""What FusedTrainer keeps besides Trainer's own state: the noise stream and the EMA, and their file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .._core import checks, modules
from ..clip._noise import NoiseStream
from ..ema import EMA

FILE_NAME = "agron_kernels.pt"
_VERSION = 1


class TrainedEMA(EMA):
    """Averages only the parameters that require a gradient when it is made. A frozen one is its own average."""

    def __init__(self, model: nn.Module, decay: float, backend: str | None) -> None:
        self._trained = {name for name, (table, key, _) in modules.slots(model).items() if table[key].requires_grad}
        super().__init__(model, decay, buffers="ignore", backend=backend)

    def _slots_of(self, model: nn.Module) -> dict[str, modules.Slot]:
        return {name: slot for name, slot in super()._slots_of(model).items() if name in self._trained}


def save(directory: str, noise: NoiseStream | None, ema: EMA | None) -> None:
    state = {"version": _VERSION, "noise": noise and noise.state_dict(), "ema": ema and ema.state_dict()}
    os.makedirs(directory, exist_ok=True)
    torch.save(state, os.path.join(directory, FILE_NAME))


def load(directory: str) -> Mapping[str, Any]:
    """Read the file in a checkpoint. One from the stock Trainer has no such file, and gives None for each part."""
    if not os.path.isfile(path := os.path.join(directory, FILE_NAME)):
        return {"noise": None, "ema": None}
    state = torch.load(path, map_location="cpu", weights_only=True)
    checks.state("FusedTrainer", state, _VERSION, ("noise", "ema"))
    return state
