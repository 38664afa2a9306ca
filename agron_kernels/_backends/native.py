"""The C++ back end: unpacks the protocol's arguments for the extension, which checks every tensor again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import extension
from .loss_protocol import Finished, Loss, Stats, Upstream, new_results, new_stats
from .protocol import CLIP_EPSILON, Adjustment, Batch, Blend, Scalar, Step

# A new Python thread does not inherit torch's OpenMP setting, so every call passes it.
_threads = torch.get_num_threads


def loss_stats(
    logits: Tensor, other: Tensor | None, loss: Loss, lazily: bool = False, draft: Tensor | None = None
) -> Stats:
    stats = new_stats(logits, loss)
    if other is None:
        extension.module.row_stats(logits, loss, stats, _threads())
    else:
        extension.module.pair_stats(logits, other, loss, stats, _threads())
    return Stats(stats)


def mixture_sums(logits: Tensor, other: Tensor, loss: Loss, stats: Tensor) -> None:
    extension.module.mixture_sums(logits, other, loss, stats, _threads())


def loss_finish(stats: Stats, loss: Loss) -> Finished:
    extension.module.finish(loss, results := new_results(stats.values, loss))
    return results


def loss_grad(
    logits: Tensor, other: Tensor | None, loss: Loss, stats: Tensor, factors: Tensor, upstream: Upstream, out: Tensor,
    row_scales: Tensor | None = None,
) -> None:  # fmt: skip
    if other is None:
        extension.module.row_grad(logits, loss, stats, factors, upstream, out, _threads())
    else:
        extension.module.pair_grad(logits, other, loss, stats, factors, upstream, out, _threads())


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
