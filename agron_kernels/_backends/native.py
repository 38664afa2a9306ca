"""The C++ back end: unpacks the protocol's arguments for the extension, which checks every tensor again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import extension
from .protocol import (
    CLIP_EPSILON,
    FACTOR_COUNT,
    Adjustment,
    Batch,
    Blend,
    Pair,
    PairStat,
    ReducedLoss,
    Rows,
    Scalar,
    Step,
    Terms,
)

# A new Python thread does not inherit torch's OpenMP setting, so every call passes it.
_threads = torch.get_num_threads
_CPU = torch.device("cpu")


def _for_each_row(logits: Tensor, count: int) -> Tensor:
    return torch.empty(count, logits.numel() // logits.shape[-1], dtype=torch.float32, device=_CPU)


def row_stats(rows: Rows, count: int, with_nll_sum: bool = True) -> Tensor:
    extension.module.row_stats(rows, stats := _for_each_row(rows.logits, count), _threads(), with_nll_sum)
    return stats


def row_grad(rows: Rows, stats: Tensor, terms: Terms, out: Tensor) -> None:
    extension.module.row_grad(rows, stats, terms, out, _threads())


def pair_stats(pair: Pair) -> Tensor:
    extension.module.pair_stats(pair, stats := _for_each_row(pair.logits, len(PairStat)), _threads())
    return stats


def mixture_sums(pair: Pair, stats: Tensor) -> Tensor:
    extension.module.mixture_sums(pair, stats, sums := _for_each_row(pair.logits, 2), _threads())
    return sums


def pair_grad(pair: Pair, stats: Tensor, softmax: Tensor, factor: Tensor, out: Tensor) -> None:
    extension.module.pair_grad(pair, stats, softmax, factor, out, _threads())


def reduced_loss(rows: Rows, loss: ReducedLoss) -> tuple[Tensor, Tensor | None, Tensor]:
    size = loss.stat_count(rows) * (rows.logits.numel() // rows.logits.shape[-1]) + FACTOR_COUNT
    saved = torch.empty(size, dtype=torch.float32, device=_CPU)
    each = torch.empty(rows.logits.shape[:-1], dtype=torch.float32, device=_CPU) if loss.each else None
    value, z_term = extension.module.reduced_loss(rows, loss, saved, each, _threads())
    if each is not None:
        return each, None, saved
    z_term = torch.scalar_tensor(z_term, dtype=torch.float32, device=_CPU) if loss.wants_z_term else None
    return torch.scalar_tensor(value, dtype=torch.float32, device=_CPU), z_term, saved


def reduced_loss_grad(rows: Rows, saved: Tensor, upstream: Tensor, out: Tensor) -> None:
    extension.module.reduced_loss_grad(rows, saved, upstream, out, _threads())


def norm(
    batch: Batch, p: float, scale: Scalar = 1.0, dtype: torch.dtype = torch.float64, each: Tensor | None = None
) -> Tensor:
    value = extension.module.norm(batch.table, p, float(scale), each, _threads())
    return torch.scalar_tensor(value, dtype=torch.float64, device=batch.device).to(dtype)


def _resolve(adjustment: Adjustment) -> Any:
    """The extension's `Adjustment`, or None if the norm is not finite and nothing may be written."""
    norm, max_norm, scale, clip_value, noise, factors = adjustment
    coefficient = float(scale)
    if norm is not None:
        value = float(norm)
        if not value < float("inf"):
            return None
        coefficient *= min(1.0, float(max_norm) / (value + CLIP_EPSILON))
    if noise is None:
        return extension.module.Adjustment(coefficient=coefficient, clip_value=float(clip_value), factors=factors)
    return extension.module.Adjustment(
        coefficient=coefficient,
        clip_value=float(clip_value),
        factors=factors,
        noise_std=float(noise.std),
        key=int(noise.key),
        count=int(noise.step),
        first_position=noise.first_position,
        starts=noise.starts or (),
    )


def scale_noise_(batch: Batch, adjustment: Adjustment) -> None:
    if (resolved := _resolve(adjustment)) is not None:
        extension.module.scale_noise(batch.table, resolved, _threads())


def blend_(batch: Batch, mode: Blend, weight: Scalar) -> None:
    extension.module.blend(batch.table, int(mode), float(weight), _threads())


def _read(step: Step) -> Any:
    settings = step.settings
    if settings.tensors:
        settings = settings.with_numbers({index: float(tensor) for index, tensor in settings.tensors.items()})
    return extension.module.Step(
        rule=step.rule,
        hyperparameters=settings.values,
        group_of=settings.group_of,
        slots=step.slots,
        ema_weights=list(map(float, step.ema_weights)),
        counters=step.counters,
        has_directions=step.has_directions,
        norms=step.norms,
    )


def step_(batch: Batch, adjustment: Adjustment, step: Step) -> None:
    if (resolved := _resolve(adjustment)) is not None:
        extension.module.step(batch.table, resolved, _read(step), _threads())


def directions_(batch: Batch, adjustment: Adjustment, step: Step) -> None:
    if (resolved := _resolve(adjustment)) is not None:
        extension.module.directions(batch.table, resolved, _read(step), _threads())


def direction_norms(batch: Batch, adjustment: Adjustment, step: Step, out: Tensor) -> None:
    if (resolved := _resolve(adjustment)) is not None:
        extension.module.direction_norms(batch.table, resolved, _read(step), out, _threads())
