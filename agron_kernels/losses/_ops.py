"""The operators through which torch.compile sees the losses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import Rows, Terms, real_dtype
from .._core import library
from .._core.scalars import boxed
from . import _chunks, _rows

_ROWS = "Tensor logits, Tensor? keep, Tensor? target, Tensor? class_weight, float? softcap"


def row_stats(rows: Rows, count: int, backend: str | None) -> Tensor:
    if not torch.compiler.is_compiling():
        return _rows.row_stats(rows, count, backend)
    return library.ops.row_stats(rows.logits, rows.keep, rows.target, rows.class_weight, rows.softcap, count, backend)


def _row_stats(logits: Tensor, keep: Any, target: Any, weight: Any, softcap: Any, count: int, backend: Any) -> Tensor:
    return _rows.row_stats(Rows(logits, keep, target, weight, softcap), count, backend)


def _fake_row_stats(logits: Tensor, keep: Any, target: Any, weight: Any, softcap: Any, count: int, _: Any) -> Tensor:
    return logits.new_empty((count, logits.numel() // logits.shape[-1]), dtype=real_dtype(logits.dtype))


library.define(f"row_stats({_ROWS}, int count, str? backend) -> Tensor", _row_stats, _fake_row_stats)


def row_grad(rows: Rows, stats: Tensor, terms: Terms, backend: str | None, overwrite: bool) -> Tensor:
    if not torch.compiler.is_compiling():
        return _rows.row_grad(rows, stats, terms, backend, overwrite)
    return library.ops.row_grad(
        rows.logits, rows.keep, rows.target, rows.class_weight, rows.softcap, stats, *terms, backend
    )


def _row_grad(
    logits: Tensor, keep: Any, target: Any, weight: Any, softcap: Any,
    stats: Tensor, softmax: Tensor, onehot: Any, uniform: Any, backend: Any,
) -> Tensor:  # fmt: skip
    return _rows.row_grad(Rows(logits, keep, target, weight, softcap), stats, Terms(softmax, onehot, uniform), backend)


library.define(
    f"row_grad({_ROWS}, Tensor stats, Tensor softmax, Tensor? onehot, Tensor? uniform, str? backend) -> Tensor",
    _row_grad,
    lambda logits, *_: logits.new_empty(logits.shape),
)


def linear_loss(*arguments: Any) -> Any:
    if not torch.compiler.is_compiling():
        return _chunks.linear_loss(*arguments)
    z_weight = arguments[9]
    return library.ops.linear_loss(*arguments[:9], None if z_weight is None else boxed(z_weight), *arguments[10:])


def _fake_linear_loss(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    reduction, *_, dtype, needs, _ = rest[5:]
    return tuple(_chunks.blank_outputs(hidden, weight, reduction, dtype, needs))


library.define(
    "linear_loss(Tensor hidden, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, Tensor? upstream, "
    "int ignore_index, str reduction, float label_smoothing, Tensor? z_weight, float? softcap, SymInt? chunk_size, "
    "ScalarType dtype, bool[] needs, str? backend) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _chunks.linear_loss,
    _fake_linear_loss,
)
