"""The ops that torch.compile sees, each with its schema and its fake.

Eager calls go straight to the implementation: on a long list, the dispatcher costs as much as the kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _averages, _gradients, _linear, _rows
from ._backends.protocol import Column, Scalar, real_dtype
from ._dispatch import PLAIN_TYPES
from ._scalars import boxed

_library = torch.library.Library("agron_kernels", "DEF")
_ops = torch.ops.agron_kernels
# A list op keeps its pointer tables between calls, which the memory pool of Inductor's CUDA graphs forbids.
_KEEPS_TABLES = torch.Tag.cudagraph_unsafe
_ROWS = "Tensor logits, Tensor? keep, Tensor? target, Tensor? class_weight, float? softcap"


def _define(schema: str, implementation: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> None:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _library.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"agron_kernels::{name}", fake, lib=_library)


def _traced(*columns: Column) -> bool:
    """Whether to call the op. Lists with sparse or sharded tensors break the graph and run eagerly instead."""
    if not torch.compiler.is_compiling():
        return False
    tensors = [t for column in columns for t in column if t is not None]
    return bool(tensors) and all(type(t) in PLAIN_TYPES and not t.is_sparse for t in tensors)


def _eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def _distinct(*columns: Column) -> list[int]:
    """The rows that are present and no repeat. An op's mutable arguments must not alias."""
    # The tensors themselves are the keys: id() would tie the graph to these very objects.
    rows = {row: i for i, row in reversed(list(enumerate(zip(*columns, strict=True)))) if row[0] is not None}
    return sorted(rows.values())


def row_stats(*arguments: Any) -> Tensor:
    return (_ops.row_stats if torch.compiler.is_compiling() else _rows.row_stats)(*arguments)


def _fake_row_stats(
    logits: Tensor, keep: Any, target: Any, class_weight: Any, softcap: Any, count: int, _: Any
) -> Tensor:
    return logits.new_empty((count, logits.numel() // logits.shape[-1]), dtype=real_dtype(logits.dtype))


_define(f"row_stats({_ROWS}, int count, str? backend) -> Tensor", _rows.row_stats, _fake_row_stats)


def row_grad(*arguments: Any) -> Tensor:
    return (_ops.row_grad if torch.compiler.is_compiling() else _rows.row_grad)(*arguments)


_define(
    f"row_grad({_ROWS}, Tensor stats, Tensor a, Tensor? b, Tensor? c, str? backend) -> Tensor",
    _rows.row_grad,
    lambda logits, *_: logits.new_empty(logits.shape),
)


def linear_loss(*arguments: Any) -> Any:
    if not torch.compiler.is_compiling():
        return _linear.linear_loss(*arguments)
    z_weight = arguments[9]
    return _ops.linear_loss(*arguments[:9], None if z_weight is None else boxed(z_weight), *arguments[10:])


def _fake_linear_loss(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    reduction, *_, dtype, needs, _ = rest[5:]
    return tuple(_linear.blank_outputs(hidden, weight, reduction, dtype, needs))


_define(
    "linear_loss(Tensor hidden, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, Tensor? upstream, "
    "int ignore_index, str reduction, float label_smoothing, Tensor? z_weight, float? softcap, SymInt? chunk_size, "
    "ScalarType dtype, bool[] needs, str? backend) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _linear.linear_loss,
    _fake_linear_loss,
)


def _fake_norm(grads: Sequence[Tensor], *_: Any) -> Tensor:
    wide = any(real_dtype(g.dtype) is torch.float64 for g in grads)
    return grads[0].new_empty((), dtype=torch.float64 if wide else torch.float32)


def grad_norm(grads: Column, p: float, backend: str | None) -> Tensor:
    if _traced(grads):
        return _ops.grad_norm([grads[i] for i in _distinct(grads)], p, backend)
    return _eagerly(_gradients.measure)(grads, p, backend)


_define("grad_norm(Tensor[] grads, float p, str? backend) -> Tensor", _gradients.measure, _fake_norm, _KEEPS_TABLES)


def clip_(
    grads: Column, p: float | None, max_norm: Scalar, clip_value: Scalar, noise_std: Scalar, *rest: Any
) -> Tensor:
    if _traced(grads) and (rest[0] is None or isinstance(rest[0], Tensor)):
        positions = _distinct(grads)
        scalars = boxed(max_norm), boxed(clip_value), boxed(noise_std)
        return _ops.clip_([grads[i] for i in positions], positions, p, *scalars, *rest)
    return _eagerly(_gradients.clip_)(grads, p, max_norm, clip_value, noise_std, *rest)


def _clip_at(grads: Sequence[Tensor], positions: Sequence[int], *rest: Any) -> Tensor:
    placed = dict(zip(positions, grads, strict=True))
    column = [placed.get(i) for i in range(max(positions) + 1)]
    if shared := _gradients.borrowers(column):  # a graph's input cannot be given new memory
        raise ValueError(f"parameters[{shared[0]}].grad shares its memory with another gradient; clone it first")
    return _gradients.clip_(column, *rest)


def _fake_clip(grads: Sequence[Tensor], positions: Any, p: float | None, *_: Any) -> Tensor:
    return torch.empty((), dtype=torch.float32, device="cpu") if p is None else _fake_norm(grads)


_define(
    "clip_(Tensor(a!)[] grads, int[] positions, float? p, Tensor max_norm, Tensor clip_value, Tensor noise_std, "
    "Tensor? key, bool error_if_nonfinite, str? backend) -> Tensor",
    _clip_at,
    _fake_clip,
    _KEEPS_TABLES,
)


def ema_update_(averages: list[Tensor], tensors: list[Tensor], decay: Scalar, backend: str | None) -> None:
    if _traced(averages, tensors) and len(averages) == len(tensors):
        rows = _distinct(averages, tensors)
        _ops.ema_update_(
            [averages[i].detach() for i in rows], [tensors[i].detach() for i in rows], boxed(decay), backend
        )
    else:
        _eagerly(_averages.update_)(averages, tensors, decay, backend)


_define(
    "ema_update_(Tensor(a!)[] averages, Tensor[] tensors, Tensor decay, str? backend) -> ()",
    _averages.update_,
    lambda *_: None,
    _KEEPS_TABLES,
)
