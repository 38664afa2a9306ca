"""The operators through which torch.compile sees the norm and the clip."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import Column, Scalar, real_dtype
from .._core import library
from .._core.scalars import boxed
from .._core.tensor_lists import Scan, Signature
from . import _gradients

_ANY_ORDER = Signature(("parameters[{}].grad",), (True,))


def _fake_norm(grads: Sequence[Tensor], *_: Any) -> Tensor:
    wide = any(real_dtype(g.dtype) is torch.float64 for g in grads)
    return grads[0].new_empty((), dtype=torch.float64 if wide else torch.float32)


def grad_norm(grads: Column, p: float, backend: str | None) -> Tensor:
    if library.is_traced(grads):
        return library.ops.grad_norm([grads[i] for i in library.distinct_rows(grads)], p, backend)
    return library.eagerly(_gradients.measure)(grads, p, backend)


library.define(
    "grad_norm(Tensor[] grads, float p, str? backend) -> Tensor", _gradients.measure, _fake_norm, library.KEEPS_TABLES
)


def grad_norms(grads: Column, p: float, backend: str | None) -> Tensor:
    if library.is_traced(grads):
        return library.ops.grad_norms(grads, p, backend)
    return library.eagerly(_gradients.measure_each)(grads, p, backend)


library.define(
    "grad_norms(Tensor?[] grads, float p, str? backend) -> Tensor",
    _gradients.measure_each,
    lambda grads, *_: _fake_norm([g for g in grads if g is not None]).new_empty(len(grads)),
    library.KEEPS_TABLES,
)


def clip_(
    grads: Column, p: float | None, max_norm: Scalar, clip_value: Scalar, noise_std: Scalar, *rest: Any
) -> Tensor:
    if library.is_traced(grads) and (rest[0] is None or isinstance(rest[0], Tensor)):
        positions = library.distinct_rows(grads)
        scalars = boxed(max_norm), boxed(clip_value), boxed(noise_std)
        return library.ops.clip_([grads[i] for i in positions], positions, p, *scalars, *rest)
    return library.eagerly(_gradients.clip_)(grads, p, max_norm, clip_value, noise_std, *rest)


def _clip_at(grads: Sequence[Tensor], positions: Sequence[int], *rest: Any) -> Tensor:
    placed = dict(zip(positions, grads, strict=True))
    column = [placed.get(i) for i in range(max(positions) + 1)]
    if shared := _gradients.borrowers(
        column, Scan([column], _ANY_ORDER).odd
    ):  # compiled code cannot give a gradient new memory
        raise ValueError(f"parameters[{shared[0]}].grad shares its memory with another gradient; clone it first")
    return _gradients.clip_(column, *rest)


def _fake_clip(grads: Sequence[Tensor], positions: Any, p: float | None, *_: Any) -> Tensor:
    return torch.empty((), dtype=torch.float32, device="cpu") if p is None else _fake_norm(grads)


library.define(
    "clip_(Tensor(a!)[] grads, int[] positions, float? p, Tensor max_norm, Tensor clip_value, Tensor noise_std, "
    "Tensor? key, bool error_if_nonfinite, str? backend) -> Tensor",
    _clip_at,
    _fake_clip,
    library.KEEPS_TABLES,
)
