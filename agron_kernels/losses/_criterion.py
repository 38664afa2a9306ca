"""A criterion is an objective together with what every loss has: a choice of rows, a reduction, and perhaps a shard."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._backends.protocol import Measure, Pair, Rows, Scalar, Terms, real_dtype, widest_dtype
from .._core import dispatch
from .._core.scalars import boxed, place, reciprocal_or_zero
from . import _merging, _pairs, _rows, _vocabulary
from ._arguments import Options
from ._objectives import (
    Comparison,
    CrossEntropy,
    Distillation,
    LogSumExp,
    Objective,
    SoftCrossEntropy,
    Tokens,
    ZLoss,
    of_rows,
    token_outputs,
)
from ._vocabulary import Shard


class Criterion(NamedTuple):
    """All that the autograd function and the chunk loop need to know about a loss."""

    objective: Objective
    reduction: str = "none"
    keep: Tensor | None = None  # [R]; the other rows have statistics, losses and gradients of 0
    divisor: Tensor | int | None = None  # of the mean
    shard: Shard | None = None  # where the classes are split over ranks
    row_weight: Tensor | None = None  # [R]; multiplies each row's loss, and leaves the divisor as it is

    def rows(self, logits: Tensor, other: Any = None) -> Any:
        """What the kernels read: `Rows` or, with another matrix, a `Pair`."""
        request = self.objective.request()
        if isinstance(request, Comparison):
            return Pair(logits, other, self.keep, *request)
        target = request.target if self.shard is None else self.shard.target
        return Rows(logits, self.keep, target, request.class_weight, request.softcap, scale=request.scale)

    def stats(self, logits: Tensor, other: Tensor | None, backend: str | None) -> Tensor:
        """The statistics of whole rows, from one read of each matrix. A mixture takes two."""
        rows, request, shard = self.rows(logits, other), self.objective.request(), self.shard
        if not isinstance(request, Comparison):
            stats = _rows.row_stats(rows, request.stat_count, request.with_nll_sum, backend)
            return stats if shard is None else _merging.merged_stats(stats, rows, shard)
        stats = _pairs.pair_stats(rows, None, backend)
        stats = stats if shard is None else _merging.merged_pair_stats(stats, rows, shard.group)
        if request.measure is not Measure.MIXTURE:
            return stats
        sums = _pairs.pair_stats(rows, stats, backend)
        return torch.cat([stats, _vocabulary.total(sums, None if shard is None else shard.group)])

    def reduce(self, values: Tensor) -> Tensor:
        if self.row_weight is not None:
            values = torch.where(self.row_weight == 0, 0, values * self.row_weight)
        if self.reduction == "none":
            return values
        total = values.sum(dtype=widest_dtype(values.device))  # in float64, the order of the sum does not show
        return (total if self.divisor is None else total / self.divisor).to(values.dtype)

    def outputs(self, stats: Tensor) -> tuple[Tensor, ...]:
        """The loss, or the three differentiable statistics of tokens."""
        if isinstance(self.objective, Tokens):
            return token_outputs(stats)
        return (self.reduce(self.objective.values(stats)),)

    def terms(self, stats: Tensor, upstream: Any) -> Any:
        """The gradient of the outputs, given their upstream gradient."""
        upstream = upstream if self.divisor is None else upstream / self.divisor
        terms = self.objective.terms(stats, upstream if self.row_weight is None else upstream * self.row_weight)
        return self.shard.own_part(terms) if self.shard is not None and isinstance(terms, Terms) else terms

    def without_weightless_rows(self) -> Criterion:
        """For the gradient, to which a row of weight 0 adds nothing, whatever it holds."""
        if self.row_weight is None:
            return self
        return self._replace(keep=self.row_weight != 0 if self.keep is None else self.keep & (self.row_weight != 0))

    def take(self, rows: slice | Tensor) -> Criterion:
        """The criterion of some of the rows, which still divides by the count of all."""
        keep, row_weight = of_rows((self.keep, self.row_weight), rows)
        shard = None if self.shard is None else Shard(*of_rows(tuple(self.shard), rows))
        return self._replace(objective=self.objective.take(rows), keep=keep, shard=shard, row_weight=row_weight)

    def tensors(self) -> list[Tensor]:
        return [field for field in (self.keep, *cast(Any, self.objective)) if isinstance(field, Tensor)]


def _divisor(reduction: str, keep: Tensor | None, rows: int) -> Tensor | int | None:
    """It is at least 1, so that the mean of no row is 0."""
    if reduction != "mean":
        return None
    return max(rows, 1) if keep is None else keep.count_nonzero().clamp_(min=1)


def _z_weight(value: Scalar, like: Tensor) -> Scalar:
    """Under torch.compile a number becomes a tensor, so that a new value does not compile a new graph."""
    if not torch.compiler.is_compiling() and type(value) in dispatch.PLAIN_TYPES:
        value = place(_rows.readable("z_weight", cast(Tensor, value)), like.device)
    if isinstance(value, Tensor) or torch.compiler.is_compiling():
        value = boxed(value).to(real_dtype(like.dtype))
        return value if value.is_cpu else value.to(like.device)
    return value


def for_logsumexp(group: Any) -> Criterion:
    return Criterion(LogSumExp(), shard=None if group is None else Shard(group))


def for_z_loss(logits: Tensor, weight: Scalar, mask: Tensor | None, reduction: str, group: Any) -> Criterion:
    keep = None if mask is None else _rows.readable("mask", mask).reshape(-1)
    rows = math.prod(logits.shape[:-1])
    shard = None if group is None else Shard(group)
    return Criterion(ZLoss(_z_weight(weight, logits)), reduction, keep, _divisor(reduction, keep, rows), shard)


def for_cross_entropy(
    like: Tensor, width: int, target: Tensor, weight: Tensor | None, options: Options, group: Any = None,
    scale: float = 1.0, with_token_stats: bool = False,
) -> Criterion:  # fmt: skip
    """For logits that have `width` classes on this rank, and the dtype and device of `like`."""
    dtype, target = real_dtype(like.dtype), _rows.readable("target", target).flatten().long()
    keep = target != options.ignore_index
    divisor = _divisor(options.reduction, keep, target.numel())
    shard = None if group is None else _vocabulary.locate(target, keep, width, group)

    hit: Scalar | None = None
    if weight is not None:
        weight = _rows.readable("weight", weight).detach().to(dtype)
        index, counts = target, keep
        if shard is not None:
            index, counts = cast(Tensor, shard.target), keep & cast(Tensor, shard.owned)
        picked = weight[index.clamp(0, width - 1)] if width else weight.new_zeros(target.shape)
        hit = _vocabulary.total(torch.where(counts, picked, 0), group)
        if divisor is not None:
            # A weighted mean divides by the sum of the targets' weights, but the z term divides by their number. Once
            # the weights are scaled to a mean of 1, one divisor serves both.
            to_unit = divisor * reciprocal_or_zero(hit.sum(dtype=widest_dtype(hit.device)))
            weight, hit = weight * to_unit, hit * to_unit

    spread: Scalar | None = None
    mass: Scalar = 0.0
    if smoothing := options.label_smoothing:
        classes: Scalar = width if shard is None else cast(Tensor, shard.classes).to(dtype)
        hit, spread = 1 - smoothing if hit is None else hit * (1 - smoothing), smoothing / classes
        mass = classes if weight is None else _vocabulary.total(weight.sum(), group)
    z_weight = None if options.z_weight is None else _z_weight(options.z_weight, like)
    objective = CrossEntropy(target, hit, spread, weight, mass, z_weight, options.softcap, scale, with_token_stats)
    return Criterion(objective, options.reduction, keep, divisor, shard)


def for_soft_targets(logits: Tensor, classes: int, weight: Tensor | None, options: Options, group: Any) -> Criterion:
    """As in PyTorch, a mean divides by the number of rows, whatever the class weights."""
    if weight is not None:
        weight = _rows.readable("weight", weight).detach().to(real_dtype(logits.dtype))
    smoothing, z_weight = (
        options.label_smoothing,
        None if options.z_weight is None else _z_weight(options.z_weight, logits),
    )
    objective = SoftCrossEntropy(1 - smoothing, smoothing / max(classes, 1), weight, z_weight, options.softcap)
    divisor = _divisor(options.reduction, None, math.prod(logits.shape[:-1]))
    return Criterion(objective, options.reduction, None, divisor, None if group is None else Shard(group))


def for_token_stats(
    width: int, target: Tensor, ignore_index: int, scale: float, softcap: float | None, group: Any
) -> Criterion:
    target = _rows.readable("target", target).flatten().long()
    keep = target != ignore_index
    shard = None if group is None else _vocabulary.locate(target, keep, width, group)
    return Criterion(Tokens(target, scale, softcap), keep=keep, shard=shard)


def for_distillation(
    rows: int, beta: float, scale: float, mask: Tensor | None, reduction: str, group: Any
) -> Criterion:
    keep, shard = (
        None if mask is None else _rows.readable("mask", mask).reshape(-1),
        None if group is None else Shard(group),
    )
    return Criterion(Distillation(beta, scale), reduction, keep, _divisor(reduction, keep, rows), shard)


def z_term(criterion: Criterion, stats: Tensor) -> Tensor:
    """The part of a cross-entropy loss that its z term makes up."""
    weight = cast(Any, criterion.objective).z_weight
    return criterion.reduce(torch.zeros_like(stats[0]) if weight is None else ZLoss(weight).values(stats))
