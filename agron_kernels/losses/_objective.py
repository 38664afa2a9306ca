"""Every loss as arithmetic on per-row vectors: its value from `row_stats`, and the coefficients for `row_grad`.

    row loss = hit * NLL + spread * NLL_SUM + z_weight * logsumexp ** 2

Each tensor op here is a launch on a GPU, so a term that is off costs none.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.protocol import Rows, Scalar, Stat, Terms, real_dtype, widest_dtype
from .._core import checks, memory
from .._core.scalars import boxed, reciprocal_or_zero
from . import _vocabulary


class Objective(NamedTuple):
    """With neither a target nor a z weight, the row loss is the logsumexp itself."""

    reduction: str = "none"
    keep: Tensor | None = None  # [R]
    divisor: Tensor | int | None = None  # of the mean
    z_weight: Scalar | None = None
    target: Tensor | None = None  # [R]
    class_weight: Tensor | None = None  # [V]
    softcap: float | None = None
    hit: Scalar | None = None  # 0-d or [R]; None for 1
    spread: Scalar | None = None  # None without label smoothing
    mass: Scalar = 0.0  # the sum of all class weights
    group: Any = None  # over which the classes are split
    owned: Tensor | None = None  # [R]: whether this shard holds the target

    def rows(self, logits: Tensor) -> Rows:
        return Rows(logits, self.keep, self.target, None if self.spread is None else self.class_weight, self.softcap)

    def stat_count(self) -> int:
        return 3 if self.target is None else 4 if self.spread is None else 5

    def take(self, rows: slice | Tensor) -> Objective:
        """The objective of some rows, with the divisor of all."""
        vectors = {name: getattr(self, name) for name in ("keep", "target", "hit")}
        taken: dict[str, Any] = {name: v[rows] for name, v in vectors.items() if isinstance(v, Tensor) and v.ndim}
        return self._replace(**taken)

    def merged(self, stats: Tensor, width: int) -> Tensor:
        if self.group is None:
            return stats
        mass = None
        if self.spread is not None:
            mass = stats.new_full((), width) if self.class_weight is None else self.class_weight.sum()
        return _vocabulary.merge(stats, self.keep, self.owned, mass, self.group)

    def row_losses(self, stats: Tensor) -> Tensor:
        """A new [R], never a view of `stats`, since a caller may multiply it in place."""
        if self.target is None:
            return stats[Stat.LOGSUMEXP].clone() if self.z_weight is None else self.z_rows(stats)
        losses = stats[Stat.NLL] if self.hit is None else stats[Stat.NLL] * self.hit
        if self.spread is not None:
            losses = losses + self.spread * stats[Stat.NLL_SUM]
        if self.z_weight is None:
            return losses.clone()
        logsumexp = stats[Stat.LOGSUMEXP]
        return _add_product(losses, self.z_weight, logsumexp, logsumexp)

    def z_rows(self, stats: Tensor) -> Tensor:
        logsumexp = stats[Stat.LOGSUMEXP]
        return torch.zeros_like(logsumexp) if self.z_weight is None else self.z_weight * logsumexp * logsumexp

    def reduce(self, rows: Tensor) -> Tensor:
        if self.reduction == "none":
            return rows
        total = rows.sum(dtype=widest_dtype(rows.device))  # wide, so that the order of the sum does not show
        return (total if self.divisor is None else total / self.divisor).to(rows.dtype)

    def coefficients(self, stats: Tensor, upstream: Tensor) -> Terms:
        """`a`, `b` and `c` of `row_grad`, for a 0-d or [R] upstream gradient."""
        g = upstream if self.divisor is None else upstream / self.divisor
        if self.target is None:
            return Terms(g if self.z_weight is None else g * stats[Stat.LOGSUMEXP] * (2 * self.z_weight))
        a = g if self.hit is None else g * self.hit
        b, c = -a if self.owned is None else -a * self.owned, None
        if self.spread is not None:
            c = (g * -self.spread).to(g.dtype)
            a = a - c * self.mass
        if self.z_weight is not None:
            a = _add_product(a, 2 * self.z_weight, g, stats[Stat.LOGSUMEXP])
        return Terms(a, b, c)


def _add_product(base: Tensor, weight: Scalar, x: Tensor, y: Tensor) -> Tensor:
    return base + weight * (x * y) if isinstance(weight, Tensor) else torch.addcmul(base, x, y, value=weight)


def _divisor(reduction: str, keep: Tensor | None, rows: int) -> Tensor | int | None:
    """At least 1, so that the mean of no row is 0."""
    if reduction != "mean":
        return None
    return max(rows, 1) if keep is None else keep.count_nonzero().clamp_(min=1)


def _z_weight(value: Scalar, logits: Tensor) -> Scalar:
    if isinstance(value, Tensor) or torch.compiler.is_compiling():
        value = boxed(value).to(real_dtype(logits.dtype))
        return value if value.is_cpu else value.to(logits.device)
    return value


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


def check_companion(name: str, t: Any, shape: tuple[int, ...], device: torch.device, meaning: str) -> None:
    checks.instance(name, t, Tensor)
    if t.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)} ({meaning}), got {tuple(t.shape)}")
    if t.device != device:
        raise ValueError(f"{name} must be on {device}, got {t.device}")


def check_labels(target: Any, weight: Any, leading: torch.Size, width: int, device: torch.device) -> None:
    checks.instance("target", target, Tensor)
    if target.is_floating_point() or target.is_complex() or target.dtype is torch.bool:
        raise TypeError(f"target must hold class indices, got {target.dtype}")
    check_companion("target", target, leading, device, "one a row; classes are the last dimension")
    if weight is not None:
        check_companion("weight", weight, (width,), device, "one a class")
        checks.constant("weight", weight)


class Options(NamedTuple):
    """The settings that both forms of cross-entropy share."""

    ignore_index: int
    reduction: str
    label_smoothing: float
    z_weight: Scalar | None
    softcap: float | None


def checked_options(ignore_index: Any, reduction: Any, label_smoothing: Any, z_weight: Any, softcap: Any) -> Options:
    z_weight = checks.scalar("z_weight", z_weight, checks.NON_NEGATIVE)
    ignore_index = checks.integer("ignore_index", ignore_index)
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index must fit in int64, got {ignore_index}")
    return Options(
        ignore_index,
        check_reduction(reduction),
        checks.number("label_smoothing", label_smoothing, checks.UNIT),
        None if checks.is_zero(z_weight) else z_weight,
        None if softcap is None else checks.number("softcap", softcap, checks.POSITIVE),
    )


def readable(name: str, t: Tensor) -> Tensor:
    """PyTorch's elementwise ops read a freed storage without looking."""
    if not torch.compiler.is_compiling():
        memory.check_storage(name, t)
    return t


def z_objective(logits: Tensor, weight: Scalar, mask: Tensor | None, reduction: str, group: Any) -> Objective:
    keep = None if mask is None else readable("mask", mask).reshape(-1)
    rows = logits.numel() // logits.shape[-1] if group is None else logits.shape[:-1].numel()
    return Objective(reduction, keep, _divisor(reduction, keep, rows), _z_weight(weight, logits), group=group)


def cross_entropy_objective(
    like: Tensor, width: int, target: Tensor, weight: Tensor | None, options: Options, group: Any = None
) -> Objective:
    """For logits of this width, with the dtype and device of `like`."""
    target = readable("target", target).flatten().long()
    keep = target != options.ignore_index
    divisor = _divisor(options.reduction, keep, target.numel())
    owned: Tensor | None = None
    classes: Scalar = width
    if group is not None:
        target, owned, classes = _vocabulary.locate(target, keep, width, group)

    hit: Scalar | None = None
    if weight is not None:
        weight = readable("weight", weight).detach().to(real_dtype(like.dtype))
        picked = weight[target.clamp(0, width - 1)] if width else weight.new_zeros(target.shape)
        hit = _vocabulary.total(torch.where(keep if owned is None else keep & owned, picked, 0), group)
        if divisor is not None:
            # The weighted mean divides by the targets' weights, the z term by their number. With the weights
            # scaled to a mean of 1, one divisor serves both.
            to_unit = divisor * reciprocal_or_zero(hit.sum(dtype=widest_dtype(hit.device)))
            weight, hit = weight * to_unit, hit * to_unit

    spread, mass = None, classes
    if smoothing := options.label_smoothing:
        hit = 1 - smoothing if hit is None else hit * (1 - smoothing)
        spread = smoothing / (classes.to(real_dtype(like.dtype)) if isinstance(classes, Tensor) else classes)
        mass = classes if weight is None else _vocabulary.total(weight.sum(), group)
    z_weight = None if options.z_weight is None else _z_weight(options.z_weight, like)
    return Objective(
        options.reduction, keep, divisor, z_weight, target, weight, options.softcap, hit, spread, mass, group, owned
    )
