"""What FusedTrainer adds to Trainer's logs. The sums stay on the device until a log reads them."""

from __future__ import annotations

from typing import Any

import torch


class Tally:
    """Counts from one log to the next."""

    def __init__(self, device: torch.device) -> None:
        self.z_totals = torch.zeros(2, device=device)  # see `CausalLoss`
        self.skipped = torch.zeros((), dtype=torch.int64, device=device)
        self.grad_norm = torch.zeros((), device=device)  # Trainer takes this before the fused step, which fills it in

    def take_skipped(self) -> int:
        count = int(self.skipped)
        self.skipped.zero_()
        return count

    def take_z_loss(self, accelerator: Any) -> float | None:
        """The mean z term of a token, over all ranks. None if no token went through our loss."""
        total, tokens = accelerator.reduce(self.z_totals, "sum").tolist()
        self.z_totals.zero_()
        return total / tokens if tokens else None
