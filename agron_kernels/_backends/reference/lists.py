"""The list primitives, one tensor at a time."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..protocol import CLIP_EPSILON, AdamWStep, Adjustment, Batch, Blend, Scalar, compute_dtype, widest_dtype
from .noise import standard_normal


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


def p_norm(x: Tensor, p: float) -> Tensor:
    """Powers are taken of x / max|x|, so none overflows, and none that matters underflows."""
    x = x.abs().to(widest_dtype(x.device))
    top = x.amax()
    if p == math.inf:
        return top
    unit = top.clamp(torch.finfo(x.dtype).tiny, torch.finfo(x.dtype).max)
    return unit * (x / unit).pow(p).sum().pow(1 / p)


def norm(batch: Batch, p: float) -> Tensor:
    norms = [p_norm(row[0], p) for _, row in batch.rows() if row[0].numel()]
    return p_norm(torch.stack(norms), p) if norms else _wide(0.0, batch.device)


def clip_coefficient(norm: Tensor, max_norm: Scalar) -> Tensor:
    return (max_norm / (_wide(norm, norm.device) + CLIP_EPSILON)).clamp(max=1)


def _adjusted(grad: Tensor, row: int, adjustment: Adjustment) -> Tensor:
    norm, max_norm, scale, clip_value, noise = adjustment
    g = _load(grad)
    g = (g.to(widest_dtype(g.device)) * (scale if norm is None else scale * clip_coefficient(norm, max_norm))).to(g)
    limit = _wide(clip_value, g.device).to(g.dtype)
    g = g.clamp(-limit, limit)
    return g if noise is None else g + noise.std * standard_normal(noise, row, g)


def scale_noise_(batch: Batch, adjustment: Adjustment) -> None:
    finite = None if adjustment.norm is None else adjustment.norm.isfinite()
    for i, (grad,) in batch.rows():
        _store(grad, _adjusted(grad, i, adjustment), finite)


def lerp(average: Tensor, value: Tensor, weight: Tensor) -> Tensor:
    """Weights 0 and 1 are exact. Where the difference is not finite the two-product form keeps infinities."""
    gap = value - average
    mixed = torch.where(gap.isfinite(), average + weight * gap, (1 - weight) * average + weight * value)
    return torch.where(weight == 0, average, torch.where(weight == 1, value, mixed))


def blend_(batch: Batch, mode: Blend, weight: Scalar) -> None:
    w = _wide(weight, batch.device)
    for _, (out, source) in batch.rows():
        x = _load(source.to(torch.promote_types(out.dtype, source.dtype)))
        if mode is Blend.LERP:
            _store(out, lerp(_load(out), x, w))
        else:
            term = torch.where(w == 0, 0, w * x)
            _store(out, term if mode is Blend.SCALE else _load(out) + term)


def adamw_(batch: Batch, steps: Batch, adjustment: Adjustment, step: AdamWStep) -> None:
    assert adjustment.norm is not None
    finite = adjustment.norm.isfinite()
    lr, ema_weight = _wide(step.lr, batch.device), _wide(step.ema_weight, batch.device)
    counts = dict(steps.rows())
    for i, (grad, param, exp_avg, exp_avg_sq, residual, average) in batch.rows():
        (count,) = counts[i]
        t = _wide(count, batch.device) + 1
        g = _adjusted(grad, i, adjustment)
        m = _load(exp_avg) + (1 - step.beta1) * (g - _load(exp_avg))
        v = step.beta2 * _load(exp_avg_sq) + (1 - step.beta2) * g * g
        update = lr / (1 - step.beta1**t) * m / (v.sqrt() / (1 - step.beta2**t).sqrt() + step.eps)
        p = _load(param)
        if residual is not None:
            p = torch.where((p + residual).to(param.dtype) == param, p + residual, p)
        p = p - (lr * step.weight_decay * p + update)
        for out, value in ((count, t), (exp_avg, m), (exp_avg_sq, v), (param, p)):
            _store(out, value, finite)
        if residual is not None:
            _store(residual, p - _load(param), finite)
        if average is not None:
            _store(average, lerp(_load(average), _load(param), ema_weight), finite)
