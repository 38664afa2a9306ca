"""The list primitives, one tensor at a time."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..protocol import CLIP_EPSILON, Adjustment, Batch, Blend, Scalar, compute_dtype, widest_dtype
from .noise import standard_normal


def wide(value: Scalar, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(widest_dtype(device))
    return torch.full((), value, dtype=widest_dtype(device), device=device)


def _real(x: Tensor) -> Tensor:
    return torch.view_as_real(x) if x.is_complex() else x


def load(x: Tensor) -> Tensor:
    return _real(x.to(compute_dtype(x.dtype)).resolve_conj())


def store(out: Tensor, value: Tensor, when: Tensor | None = None) -> None:
    value = (torch.view_as_complex(value.contiguous()) if out.is_complex() else value).to(out.dtype)
    out.copy_(value if when is None else torch.where(when, value, out))


def _scaled(x: Tensor, factor: Scalar) -> Tensor:
    """The product is taken in float64, because the factor may be too small for float32."""
    return (x.to(widest_dtype(x.device)) * factor).to(x)


def p_norm(x: Tensor, p: float, dim: int | None = None) -> Tensor:
    """Over all elements, or along `dim`. Powers are taken of x / max|x|, so none overflows or wrongly underflows."""
    x = x.abs().to(widest_dtype(x.device))
    x = x.flatten() if dim is None else x.movedim(dim, 0)
    top = x.amax(0) if len(x) else x.sum(0)
    if p == math.inf:
        return top
    unit = top.clamp(torch.finfo(x.dtype).tiny, torch.finfo(x.dtype).max)
    return unit * (x / unit).pow(p).sum(0).pow(1 / p)


def norm(
    batch: Batch, p: float, scale: Scalar = 1.0, dtype: torch.dtype | None = None, each: Tensor | None = None
) -> Tensor:
    norms = {i: p_norm(entry[0], p) for i, entry in batch.entries()}
    if each is not None:
        for i, own in norms.items():
            each[i] = own * scale
    total = (p_norm(torch.stack(list(norms.values())), p) if norms else wide(0.0, batch.device)) * scale
    return total if dtype is None else total.to(dtype)


def clip_coefficient(norm: Tensor, max_norm: Scalar) -> Tensor:
    return (max_norm / (wide(norm, norm.device) + CLIP_EPSILON)).clamp(max=1)


def adjusted(grad: Tensor, position: int, adjustment: Adjustment) -> Tensor:
    norm, max_norm, scale, clip_value, noise, factors = adjustment
    if factors is not None:
        scale = scale * wide(factors[position], grad.device)
    g = _scaled(load(grad), scale if norm is None else scale * clip_coefficient(norm, max_norm))
    limit = wide(clip_value, g.device).to(g.dtype)
    g = g.clamp(-limit, limit)
    return g if noise is None else g + noise.std * standard_normal(noise, position, g)


def scale_noise_(batch: Batch, adjustment: Adjustment) -> None:
    finite = None if adjustment.norm is None else adjustment.norm.isfinite()
    for i, (grad,) in batch.entries():
        store(grad, adjusted(grad, i, adjustment), finite)


def lerp(average: Tensor, value: Tensor, weight: Tensor) -> Tensor:
    """`average + weight * (value - average)`. Weights 0 and 1 are exact, and an infinity does not turn into NaN."""
    gap = value - average
    mixed = torch.where(gap.isfinite(), average + weight * gap, (1 - weight) * average + weight * value)
    return torch.where(weight == 0, average, torch.where(weight == 1, value, mixed))


def blend_(batch: Batch, mode: Blend, weight: Scalar) -> None:
    w = wide(weight, batch.device)
    for _, (out, source) in batch.entries():
        x = load(source.to(torch.promote_types(out.dtype, source.dtype)))
        if mode is Blend.LERP:
            store(out, lerp(load(out), x, w))
        else:
            term = torch.where(w == 0, 0, _scaled(x, w))
            store(out, term if mode is Blend.SCALE else load(out) + term)
