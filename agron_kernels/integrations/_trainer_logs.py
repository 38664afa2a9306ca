"""What FusedTrainer adds to Trainer's logs. The sums stay on the device until a log reads them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..train_step._buffers import BufferGuard
from ._bypass import Usage

FUSED = "fused"  # in `trainer.fused`, where any other text says why not


class Tally:
    """What lasts for one call of `train`. The counts run from one log to the next."""

    def __init__(self, device: torch.device) -> None:
        self.usage = Usage()  # one for the whole run, since a compiled model is tied to it
        self.buffers = BufferGuard()
        self.z_totals = torch.zeros(2, device=device)  # see `ModelLoss`
        self.skipped = torch.zeros((), dtype=torch.int64, device=device)
        self.grad_norm = torch.zeros((), device=device)  # Trainer takes this before the fused step, which fills it in

    def note_step(self, grad_norm: Tensor, skipped: Tensor) -> None:
        """Under a device map, the optimizer's results are on the device of its first parameter."""
        self.grad_norm.copy_(grad_norm)
        self.skipped += skipped.to(self.skipped.device)

    def take_skipped(self) -> int:
        count = int(self.skipped)
        self.skipped.zero_()
        return count

    def take_z_loss(self, accelerator: Any) -> float | None:
        """The mean z term of a token, over all ranks. None if no token went through our loss."""
        total, tokens = accelerator.reduce(self.z_totals, "sum").tolist()
        self.z_totals.zero_()
        return total / tokens if tokens else None
