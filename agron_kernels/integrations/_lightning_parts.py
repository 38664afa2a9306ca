"""What `EMACallback` needs beyond Lightning's hooks: the steps of the optimizers, and a way out of a worker process."""

from __future__ import annotations

import contextlib
import multiprocessing.context
import os
import tempfile
import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ..ema import EMA
from ..ema._ema import driven_by, is_beside_model, update_as_driver
from ..ema._owners import emas_of
from ..optim._frame import FusedOptimizer


class Attachment:
    """Makes an average move once for each step of some optimizers. Several of them take one step a batch."""

    def __init__(self, ema: EMA, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self.ema, self._optimizers, self._is_due = ema, list(optimizers), False
        self._undo = contextlib.ExitStack()
        fused = [optimizer for optimizer in optimizers if isinstance(optimizer, FusedOptimizer)]
        if any(ema in emas_of(optimizer) for optimizer in fused):  # The user has seen to it.
            return
        if len(fused) == len(optimizers) == 1 and fused[0].ema is None and is_beside_model(ema):
            fused[0].ema = ema
            self._undo.callback(setattr, fused[0], "ema", None)
        else:
            for optimizer in optimizers:
                self._undo.enter_context(optimizer.register_step_post_hook(self._after_step))
        driven_by(self)

    def is_for(self, ema: EMA, optimizers: Sequence[torch.optim.Optimizer]) -> bool:
        return ema is self.ema and list(optimizers) == self._optimizers

    def end_batch(self) -> None:
        if self._is_due:
            self._is_due = False
            update_as_driver(self.ema)

    def close(self) -> None:
        self._undo.close()

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        """A loss scaler does not call a plain optimizer for a step that it skips. A fused one is called, and told."""
        skipped = optimizer.skipped if isinstance(optimizer, FusedOptimizer) else getattr(optimizer, "found_inf", False)
        self._is_due |= not skipped
        if len(self._optimizers) == 1:
            self.end_batch()


def set_mode(trainer: Any, mode: str) -> None:
    """A schedule-free optimizer changes the weights in `eval()`, which must come before a swap or a mark."""
    for optimizer in trainer.optimizers if trainer.state.fn == "fit" else ():
        if callable(switch := getattr(optimizer, mode, None)):
            switch()


class Relay:
    """A temporary file through which a forked or spawned worker leaves a value to its parent and to later workers.

    Lightning brings only the weights back from such a worker, and tells no callback in the parent.
    """

    def __init__(self, path: str | None = None) -> None:
        self._path = path or os.path.join(tempfile.gettempdir(), f"agron_kernels_{uuid.uuid4().hex}.pt")
        self._parent = None if path else os.getpid()
        self._reader: int | None = None  # the process that has last looked for the file
        if path is None:
            weakref.finalize(self, _remove, self._path, self._parent)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the copy that goes to a worker shares the file."""
        return Relay, () if multiprocessing.context.get_spawning_popen() is None else (self._path,)

    def send(self, value: Any) -> None:
        with open(self._path, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            torch.save(value, file)

    def receive(self) -> Any:
        """What was sent, or None. A worker looks only once, before any other can have begun to write."""
        has_looked, self._reader = self._reader == os.getpid() != self._parent, os.getpid()
        if has_looked or not os.path.exists(self._path):
            return None
        value = torch.load(self._path, map_location="cpu", weights_only=True)
        _remove(self._path, self._parent)
        return value


def _remove(path: str, parent: int | None) -> None:
    if os.getpid() == parent:
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)
