"""The operators through which torch.compile sees the losses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import real_dtype
from .._core import library
from .._core.scalars import boxed
from . import _chunks, _rows

_ROWS = "Tensor logits, Tensor? keep, Tensor? target, Tensor? class_weight, float? softcap"


def row_stats(*arguments: Any) -> Tensor:
    return (library.ops.row_stats if torch.compiler.is_compiling() else _rows.row_stats)(*arguments)


def _fake_row_stats(
    logits: Tensor, keep: Any, target: Any, class_weight: Any, softcap: Any, count: int, _: Any
) -> Tensor:
    return logits.new_empty((count, logits.numel() // logits.shape[-1]), dtype=real_dtype(logits.dtype))


library.define(f"row_stats({_ROWS}, int count, str? backend) -> Tensor", _rows.row_stats, _fake_row_stats)


def row_grad(*arguments: Any) -> Tensor:
    return (library.ops.row_grad if torch.compiler.is_compiling() else _rows.row_grad)(*arguments)


library.define(
    f"row_grad({_ROWS}, Tensor stats, Tensor a, Tensor? b, Tensor? c, str? backend) -> Tensor",
    _rows.row_grad,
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
