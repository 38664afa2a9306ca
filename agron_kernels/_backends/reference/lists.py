"""The list primitives, one tensor at a time."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..protocol import CLIP_EPSILON, Adjustment, Batch, Blend, Scalar, Step, compute_dtype, widest_dtype
from .noise import standard_normal
from .rules import RULES


def _wide(value: Scalar, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(widest_dtype(device))
    return torch.full((), value, dtype=widest_dtype(device), device=device)


def _real(x: Tensor) -> Tensor:
    return torch.view_as_real(x) if x.is_complex() else x


def _load(x: Tensor) -> Tensor:
    return _real(x.to(compute_dtype(x.dtype)).resolve_conj())


def _store(out: Tensor, value: Tensor, when: Tensor | None = None) -> None:
    value = (torch.view_as_complex(value.contiguous()) if out.is_complex() else value).to(out.dtype)
    out.copy_(value if when is None else torch.where(when, value, out))


def _scaled(x: Tensor, factor: Scalar) -> Tensor:
    """The product is taken in float64, because the factor may be too small for float32."""
    return (x.to(widest_dtype(x.device)) * factor).to(x)


def p_norm(x: Tensor, p: float) -> Tensor:
    """Powers are taken of x / max|x|, so none overflows, and none that matters underflows."""
    x = x.abs().to(widest_dtype(x.device))
    top = x.amax()
    if p == math.inf:
        return top
    unit = top.clamp(torch.finfo(x.dtype).tiny, torch.finfo(x.dtype).max)
    return unit * (x / unit).pow(p).sum().pow(1 / p)


def norm(batch: Batch, p: float, scale: Scalar = 1.0, dtype: torch.dtype | None = None) -> Tensor:
    norms = [p_norm(entry[0], p) for _, entry in batch.entries() if entry[0].numel()]
    total = (p_norm(torch.stack(norms), p) if norms else _wide(0.0, batch.device)) * scale
    return total if dtype is None else total.to(dtype)


def clip_coefficient(norm: Tensor, max_norm: Scalar) -> Tensor:
    return (max_norm / (_wide(norm, norm.device) + CLIP_EPSILON)).clamp(max=1)


def _adjusted(grad: Tensor, position: int, adjustment: Adjustment) -> Tensor:
    norm, max_norm, scale, clip_value, noise = adjustment
    g = _scaled(_load(grad), scale if norm is None else scale * clip_coefficient(norm, max_norm))
    limit = _wide(clip_value, g.device).to(g.dtype)
    g = g.clamp(-limit, limit)
    return g if noise is None else g + noise.std * standard_normal(noise, position, g)


def scale_noise_(batch: Batch, adjustment: Adjustment) -> None:
    finite = None if adjustment.norm is None else adjustment.norm.isfinite()
    for i, (grad,) in batch.entries():
        _store(grad, _adjusted(grad, i, adjustment), finite)


def lerp(average: Tensor, value: Tensor, weight: Tensor) -> Tensor:
    """`average + weight * (value - average)`. Weights 0 and 1 are exact, and an infinity does not turn into NaN."""
    gap = value - average
    mixed = torch.where(gap.isfinite(), average + weight * gap, (1 - weight) * average + weight * value)
    return torch.where(weight == 0, average, torch.where(weight == 1, value, mixed))


def blend_(batch: Batch, mode: Blend, weight: Scalar) -> None:
    w = _wide(weight, batch.device)
    for _, (out, source) in batch.entries():
        x = _load(source.to(torch.promote_types(out.dtype, source.dtype)))
        if mode is Blend.LERP:
            _store(out, lerp(_load(out), x, w))
        else:
            term = torch.where(w == 0, 0, _scaled(x, w))
            _store(out, term if mode is Blend.SCALE else _load(out) + term)


def step_(batch: Batch, adjustment: Adjustment, step: Step) -> None:
    assert adjustment.norm is not None and batch.scalars is not None
    finite, ema_weight = adjustment.norm.isfinite(), _wide(step.ema_weight, batch.device)
    for i, (grad, param, *slots, residual, average) in batch.entries():
        count: Any = batch.scalars[i]
        t = _wide(count, batch.device).reshape(()) + 1
        p = _load(param)
        if residual is not None:
            p = torch.where((p + residual).to(param.dtype) == param, p + residual, p)
        settings = {
            name: _wide(x, batch.device) if torch.is_tensor(x) else x for name, x in step.settings.at(i).items()
        }
        delta, state = RULES[step.rule](_adjusted(grad, i, adjustment), p, list(map(_load, slots)), t, **settings)
        p = p - delta
        for out, value in (*zip(slots, state, strict=True), (param, p), (count, t)):
            _store(out, value, finite)
        if residual is not None:
            _store(residual, p - _load(param), finite)
        if average is not None:
            _store(average, lerp(_load(average), _load(param), ema_weight), finite)
    for counter in step.counters:
        counter += finite
