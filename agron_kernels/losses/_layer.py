"""Checks an output layer, and brings one that is sharded into a form that the schedules take."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import checks, distributed
from . import _arguments, _vocabulary
from ._layout import readable

_OWN_NAMES, _TEACHER_NAMES = (
    ("hidden", "linear_weight", "linear_bias"),
    ("teacher_hidden", "teacher_weight", "teacher_bias"),
)


class Layer(NamedTuple):
    """The inputs of `F.linear`, as plain tensors."""

    hidden: Tensor  # [R, features]
    weight: Tensor  # [classes, features]
    bias: Tensor | None
    dtype: torch.dtype  # of the matrix products


class Head(NamedTuple):
    layer: Layer
    leading: torch.Size  # the shape of the rows
    group: Any  # over which the classes are split, or None


def checked(hidden: Any, weight: Any, bias: Any, group: Any, names: tuple[str, ...] = _OWN_NAMES) -> Head:
    checks.not_jit_traced()
    for name, t in zip(names, (hidden, weight, bias), strict=True):
        if t is not None or name != names[2]:
            _arguments.check_logits(name, t)
    _vocabulary.check_group(group)
    if distributed.any_dtensor((hidden, weight, bias)):
        if group is not None:
            raise ValueError("a DTensor names its own group; leave vocab_group unset")
        hidden, weight, bias, group = _from_dtensors(hidden, weight, bias)
    width = len(weight) if group is not None else max(1, len(weight))
    _arguments.check_companion(names[1], weight, (width, hidden.shape[-1]), hidden.device, "classes, features")
    if bias is not None:
        _arguments.check_companion(names[2], bias, (width,), hidden.device, "one for each class")
    named = {name: readable(name, t) for name, t in zip(names, (hidden, weight, bias), strict=True) if t is not None}
    rows = hidden.reshape(math.prod(hidden.shape[:-1]), hidden.shape[-1])
    return Head(Layer(rows, weight, bias, _product_dtype(named)), hidden.shape[:-1], group)


def checked_teacher(hidden: Any, weight: Any, bias: Any, group: Any, student: Head) -> Layer:
    """The teacher's layer, detached."""
    with torch.no_grad():
        teacher = checked(hidden, weight, bias, group, _TEACHER_NAMES)
    own, other = ((*head.leading, len(head.layer.weight)) for head in (student, teacher))
    if own != other or teacher.layer.hidden.device != student.layer.hidden.device:
        raise ValueError(
            f"the teacher's logits would be {other} on {teacher.layer.hidden.device}, "
            f"but the student's {own} on {student.layer.hidden.device}"
        )
    hidden, weight, bias, dtype = teacher.layer
    return Layer(hidden.detach(), weight.detach(), None if bias is None else bias.detach(), dtype)


def _from_dtensors(hidden: Any, weight: Any, bias: Any) -> tuple[Tensor, Tensor, Tensor | None, Any]:
    """A weight that FSDP2 shards looks just like one under tensor parallel, but its ranks hold different rows.

    So the classes stay split only if `hidden` is a DTensor too, which says that the ranks share it. Otherwise the layer
    is gathered and its gradient averaged, which is right in both cases.
    """
    if distributed.is_dtensor(hidden) and distributed.is_dtensor(weight) and hidden.device_mesh == weight.device_mesh:
        split = [dim for dim, p in enumerate(weight.placements) if not p.is_replicate()]
        is_alike = bias is None or distributed.spread(bias) == distributed.spread(weight)
        if is_alike and len(split) == 1 and distributed.is_chunked(weight.placements[split[0]], 0):
            group = weight.device_mesh.get_group(split[0])
            return hidden.full_tensor(), weight.to_local(), None if bias is None else bias.to_local(), group
    # The cast is the one that FSDP2's mixed precision would make.
    weight, bias = (
        distributed.gathered(t.to(hidden.dtype)) if distributed.is_dtensor(t) else t for t in (weight, bias)
    )
    return _vocabulary.whole(hidden), weight, bias, None


def _product_dtype(layer: dict[str, Tensor]) -> torch.dtype:
    """The dtype in which `F.linear` would multiply."""
    dtypes = [t.dtype for t in layer.values()]
    device = next(iter(layer.values())).device.type
    if device != "meta" and torch.is_autocast_enabled(device) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(device)
    if any(dtype != dtypes[0] for dtype in dtypes):
        found = ", ".join(f"{name} is {t.dtype}" for name, t in layer.items())
        raise TypeError(f"outside autocast the layer needs one dtype, but {found}")
    return dtypes[0]
