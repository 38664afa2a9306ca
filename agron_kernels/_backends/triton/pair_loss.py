"""A `ReducedLoss` on a `Pair`. Its VALUE lies where NLL would, so finish.py adds it up as a cross-entropy."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..protocol import FACTOR_COUNT, Pair, PairStat, ReducedLoss, Rows, Stat
from .finish import plan_finish
from .pairs import GRADIENT, STATS, plan_pass
from .rows import planned, tiling_for
from .runtime import null


class _Loss:
    """The two launches of the forward pass."""

    def __init__(self, pair: Pair, loss: ReducedLoss) -> None:
        device, tiling = pair.logits.device, tiling_for(pair.logits)
        self.read, factors_at = plan_pass(pair, STATS, pair.logits), len(PairStat) * tiling.rows
        whole_rows = tiling._replace(grid=(tiling.grid[0], 1))
        self.finish, self.scratch_size = plan_finish(
            Rows(pair.logits), whole_rows, Stat.NLL + 1, False, loss, factors_at
        )
        self.saved_size = factors_at + FACTOR_COUNT
        self.empty = functools.partial(torch.empty, dtype=torch.float32, device=device)
        self.nulls = null(torch.bool, device), null(torch.int64, device), null(torch.float32, device)

    def run(self, pair: Pair, loss: ReducedLoss) -> tuple[Tensor, Tensor | None, Tensor]:
        no_keep, no_target, absent = self.nulls
        saved, scratch, value = self.empty(self.saved_size), self.empty(self.scratch_size), self.empty(())
        z_term = self.empty(()) if loss.wants_z_term else None
        self.read(pair, saved, scratch, saved, saved)
        keep = no_keep if pair.keep is None else pair.keep
        self.finish(keep, no_target, saved, scratch, value, absent if z_term is None else z_term, loss.z_weight)
        return value, z_term, saved


def pair_loss(pair: Pair, loss: ReducedLoss) -> tuple[Tensor, Tensor | None, Tensor]:
    return planned(_Loss, pair, loss).run(pair, loss)


def _plan_loss_grad(pair: Pair, saved: Tensor, out: Tensor) -> Callable[..., None]:
    return plan_pass(pair, GRADIENT, out, factors_at=saved.numel() - FACTOR_COUNT)


def pair_loss_grad(pair: Pair, saved: Tensor, upstream: Tensor, out: Tensor) -> None:
    planned(_plan_loss_grad, pair, saved, out)(pair, out, saved, upstream, upstream)
