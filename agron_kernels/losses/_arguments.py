"""Checks of the arguments that the losses share."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.protocol import Scalar
from .._core import checks

_FACTORS = checks.Interval(1e-12, 1e12, "[]")  # a quotient of two of these is still a float32


def check_reduction(reduction: str) -> str:
    return checks.choice("reduction", reduction, ("mean", "sum", "none"))


def check_logits(name: str, logits: Any) -> None:
    checks.instance(name, logits, Tensor)
    if logits.layout is not torch.strided or logits.is_nested:
        raise TypeError(f"{name} must be a dense tensor")
    if not logits.is_floating_point() or logits.element_size() == 1:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {logits.dtype}")
    if logits.ndim == 0:
        raise ValueError(f"{name} must have at least one dimension")


def classes_last(name: str, logits: Any, dim: Any) -> Tensor:
    """A view in which dimension `dim` is the last. None means that it is."""
    check_logits(name, logits)
    if dim is None:
        return logits
    if not -logits.ndim <= checks.integer("dim", dim) < logits.ndim:
        raise ValueError(f"dim is {dim}, but {name} has {logits.ndim} dimensions")
    return logits.movedim(int(dim), -1)


def like_logits(name: str, other: Any, logits: Tensor, dim: int | None) -> Tensor:
    """`classes_last` of a second matrix. `logits` have been through it, but an error names the user's own shapes."""
    moved = classes_last(name, other, dim)
    if dim is not None and moved.shape != logits.shape:
        shape = tuple(logits.movedim(-1, int(dim)).shape)
        raise ValueError(f"{name} must have shape {shape} (that of the logits), got {tuple(other.shape)}")
    return moved


def refuse_if_dim_1_fits(logits: Tensor, dim: int | None, always: bool = False) -> None:
    """Four dimensions or more may be images, whose classes `F.cross_entropy` has in dimension 1. Three are text.

    One value for each row has the same shape under both readings if all dimensions but the first are equal.
    """
    if dim is None and logits.ndim > 3 and (always or logits.shape[1:-1] == logits.shape[2:]):
        raise ValueError(
            f"logits of shape {tuple(logits.shape)} could have their classes in dimension 1, as in F.cross_entropy, "
            "or in the last; pass dim=1 or dim=-1"
        )


def checked_mask(mask: Any, leading: torch.Size, device: torch.device) -> Tensor | None:
    if mask is not None:
        check_companion("mask", mask, leading, device, "one for each row")
        if mask.dtype is not torch.bool:
            raise TypeError(f"mask must be boolean, got {mask.dtype}; pass mask.bool()")
    return mask


def check_companion(name: str, t: Any, shape: tuple[int, ...], device: torch.device, meaning: str) -> None:
    """That a tensor which goes with the logits has the right shape and device. `meaning` explains the shape."""
    checks.instance(name, t, Tensor)
    if t.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)} ({meaning}), got {tuple(t.shape)}")
    if t.device != device:
        raise ValueError(f"{name} must be on {device}, got {t.device}")


def check_target(target: Any, leading: torch.Size, device: torch.device, may_be_several: bool = False) -> None:
    checks.instance("target", target, Tensor)
    if target.is_floating_point() or target.is_complex() or target.dtype is torch.bool:
        raise TypeError(f"target must hold class indices, got {target.dtype}")
    if may_be_several and target.ndim == len(leading) + 1:
        check_companion("target", target, (*leading, target.shape[-1]), device, "the same number for each row")
    else:
        meaning = "one for each row; classes are the last dimension unless dim says otherwise"
        check_companion("target", target, leading, device, meaning)


def check_class_weight(weight: Any, width: int, device: torch.device) -> None:
    if weight is not None:
        check_companion("weight", weight, (width,), device, "one for each class")
        checks.constant("weight", weight)


class Options(NamedTuple):
    """The settings that both forms of cross-entropy share."""

    ignore_index: int
    reduction: str
    label_smoothing: float
    z_weight: Scalar | None  # None where it is known to be 0
    softcap: float | None


def checked_options(ignore_index: Any, reduction: Any, label_smoothing: Any, z_weight: Any, softcap: Any) -> Options:
    z_weight = checks.scalar("z_weight", z_weight, checks.NON_NEGATIVE)
    return Options(
        checked_ignore_index(ignore_index),
        check_reduction(reduction),
        checks.number("label_smoothing", label_smoothing, checks.UNIT),
        None if checks.is_zero(z_weight) else z_weight,
        None if softcap is None else checks.number("softcap", softcap, checks.POSITIVE),
    )


def checked_ignore_index(ignore_index: Any) -> int:
    ignore_index = checks.integer("ignore_index", ignore_index)
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index must fit in int64, got {ignore_index}")
    return ignore_index


class Shaping(NamedTuple):
    """Logits are scaled, then softcapped, then divided by the temperature."""

    scale: float
    softcap: float | None
    temperature: float

    def folded(self) -> tuple[float, float | None]:
        """A scale and a softcap alone. Dividing capped logits by a temperature is the same as dividing both by it."""
        return self.scale / self.temperature, None if self.softcap is None else self.softcap / self.temperature


def checked_shaping(logit_scale: Any, softcap: Any, temperature: Any, owner: str = "") -> Shaping:
    return Shaping(
        checks.number(f"{owner}logit_scale", logit_scale, _FACTORS),
        None if softcap is None else checks.number(f"{owner}softcap", softcap, checks.POSITIVE),
        checks.number("temperature", temperature, _FACTORS),
    )


def checked_chunk_size(chunk_size: Any) -> int | None:
    return None if chunk_size is None else checks.integer("chunk_size", chunk_size, 1)
