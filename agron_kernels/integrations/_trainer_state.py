"""What FusedTrainer keeps besides Trainer's own state: the noise stream and the EMA, and their files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._core import checks, distributed
from ..clip._noise import NoiseStream
from ..ema import EMA

FILE_NAME = "agron_kernels.pt"
OPTIMIZER_EMA_FILE_NAME = "agron_kernels_optimizer_ema.pt"  # an `EMA.state_dict()`, or a list of several
_VERSION = 1


class TrainedEMA(EMA):
    """Pickled trainers of earlier releases name this class."""


def save(directory: str, noise: NoiseStream | None, ema: EMA | None, writes: bool) -> None:
    """All ranks call this, since a sharded average has to be gathered. Only one of them `writes`."""
    state = {"version": _VERSION, "noise": noise and noise.state_dict(), "ema": ema and _whole_state(ema, writes)}
    if writes:
        _write(state, os.path.join(directory, FILE_NAME))


def save_optimizer_emas(directory: str, emas: Sequence[EMA], writes: bool) -> None:
    states = [_whole_state(ema, writes) for ema in emas]
    if writes:
        _write(states[0] if len(states) == 1 else states, os.path.join(directory, OPTIMIZER_EMA_FILE_NAME))


def _whole_state(ema: EMA, keeps: bool) -> dict[str, Any]:
    """The state without shards, so that it loads on any number of ranks. A device holds one whole tensor at a time."""
    state = ema.state_dict()
    for name, average in state["shadow"].items():
        if distributed.is_dtensor(average):
            whole = average.full_tensor()
            state["shadow"][name] = whole.cpu() if keeps else None
    return state


def load(directory: str) -> Mapping[str, Any]:
    """The "noise", "ema" and "optimizer_ema" of a checkpoint. A part that was not saved is None."""
    state = read(os.path.join(directory, FILE_NAME), {"noise": None, "ema": None})
    checks.state("FusedTrainer", state, _VERSION, ("noise", "ema"))
    if state["noise"] is not None:
        NoiseStream.from_state(state["noise"])  # refuses a bad one now, before Trainer loads the weights
    return {**state, "optimizer_ema": read(os.path.join(directory, OPTIMIZER_EMA_FILE_NAME), None)}


def _write(state: Any, path: str) -> None:
    """If the write fails or is interrupted, an earlier file at this path stays whole."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    unfinished = f"{path}.unfinished"
    try:
        torch.save(state, unfinished)
        os.replace(unfinished, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(unfinished)


def read(path: str, if_missing: Any) -> Any:
    if not os.path.isfile(path):
        return if_missing
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)  # ranks share one copy
    except Exception as error:  # a damaged file can make torch.load raise nearly anything
        raise ValueError(f"cannot read {path} ({type(error).__name__}: {error})") from error
