"""The C++ back end: unpacks the protocol's arguments for the extension, which checks every tensor again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import extension
from .protocol import CLIP_EPSILON, AdamWStep, Adjustment, Batch, Blend, Rows, Scalar

# A new Python thread does not inherit torch's OpenMP setting, so every call passes it.
_threads = torch.get_num_threads


def _rows(rows: Rows) -> tuple[Any, ...]:
    return rows.logits, rows.keep, rows.target, rows.class_weight, rows.softcap or 0.0


def row_stats(rows: Rows, count: int) -> Tensor:
    outer, inner, _ = rows.logits.shape
    stats = rows.logits.new_empty((count, outer * inner), dtype=torch.float32)
    extension.module.row_stats(*_rows(rows), stats, _threads())
    return stats


def row_grad(rows: Rows, stats: Tensor, a: Tensor, b: Tensor | None, c: Tensor | None, out: Tensor) -> None:
    extension.module.row_grad(*_rows(rows), stats, a, b, c, out, _threads())


def norm(batch: Batch, p: float) -> Tensor:
    value = extension.module.norm(batch.table, p, _threads())
    return torch.scalar_tensor(value, dtype=torch.float64, device=batch.device)


def _resolve(adjustment: Adjustment) -> Any:
    """The extension's `Adjustment`, or None where the norm forbids writing."""
    norm, max_norm, scale, clip_value, noise = adjustment
    coefficient = float(scale)
    if norm is not None:
        value = float(norm)
        if not value < float("inf"):
            return None
        coefficient *= min(1.0, float(max_norm) / (value + CLIP_EPSILON))
    if noise is None:
        return extension.module.Adjustment(coefficient, float(clip_value))
    stream = int(noise.key), int(noise.step), noise.first_position, noise.starts or ()
    return extension.module.Adjustment(coefficient, float(clip_value), float(noise.std), *stream)


def scale_noise_(batch: Batch, adjustment: Adjustment) -> None:
    if (resolved := _resolve(adjustment)) is not None:
        extension.module.scale_noise(batch.table, resolved, _threads())


def blend_(batch: Batch, mode: Blend, weight: Scalar) -> None:
    extension.module.blend(batch.table, int(mode), float(weight), _threads())


def adamw_(batch: Batch, steps: Batch, adjustment: Adjustment, step: AdamWStep) -> None:
    if (resolved := _resolve(adjustment)) is not None:
        extension.module.adamw(batch.table, steps.table, resolved, *map(float, step), _threads())
