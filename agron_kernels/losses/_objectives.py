"""Objectives: the loss of one row of logits, as arithmetic on that row's statistics.

An objective never touches the logits, and knows nothing of masks, reductions, chunks or shards. `Criterion` adds those,
so a new loss that depends only on those statistics is one more class here. Each tensor op is a launch on a GPU, so a
term that is switched off runs none.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._backends.protocol import Measure, PairStat, Scalar, Stat, Terms
from ._pairs import PairTerms

Upstream = Tensor | tuple[Tensor | None, ...]
"""The gradient of a loss, 0-d or [R]. For `Tokens` it may be those of its three outputs, with None for any unused."""


def upstream_of(upstreams: Sequence[Tensor | None]) -> Upstream | None:
    return tuple(upstreams) if any(part is not None for part in upstreams[1:]) else upstreams[0]


def parts_of(upstream: Upstream) -> list[Tensor]:
    return [upstream] if isinstance(upstream, Tensor) else [part for part in upstream if part is not None]


def matters(upstream: Upstream) -> Tensor:
    """Where any part of it is not 0."""
    return functools.reduce(torch.logical_or, [part != 0 for part in parts_of(upstream)])


def of_rows(value: Any, rows: slice | Tensor) -> Any:
    """Some rows of a vector, or of each vector in a tuple. A value that all rows share stays as it is."""
    if isinstance(value, tuple):
        return tuple(of_rows(part, rows) for part in value)
    return value[rows] if isinstance(value, Tensor) and value.ndim else value


class Request(NamedTuple):
    """The statistics that an objective wants, and what the kernels need beside the logits to make them."""

    stat_count: int  # it gets so many of `Stat`
    target: Tensor | None = None
    class_weight: Tensor | None = None
    softcap: float | None = None
    scale: float = 1.0
    with_nll_sum: bool = False


class Comparison(NamedTuple):
    """The request of an objective on two matrices: the last fields of a `Pair`.

    It gets all of `PairStat`. For a mixture, its two sums follow.
    """

    measure: Measure
    share: float = 1.0
    spread: float = 0.0
    scale: float = 1.0
    softcap: float | None = None
    class_weight: Tensor | None = None

    @property
    def stat_count(self) -> int:
        return _OF_STUDENT + 2 * (self.measure is Measure.MIXTURE)


_OF_STUDENT, _OF_TEACHER, _EVERY_STAT = len(PairStat), len(PairStat) + 1, len(Stat)


class Objective(Protocol):
    """Implementations are named tuples, so that autograd can find their tensors and torch.compile can trace them."""

    def request(self) -> Request | Comparison:
        """What to compute from the logits."""

    def values(self, stats: Tensor) -> Tensor:
        """The loss of each row, which must be 0 where all statistics are.

        It is a new [R] and never a view of `stats`, because the user may multiply it in place.
        """

    def terms(self, stats: Tensor, upstream: Any) -> Terms | PairTerms:
        """The gradient of `sum(upstream * values)` with respect to the logits."""

    def take(self, rows: slice | Tensor) -> Objective:
        """The same objective for some of the rows."""


class LogSumExp(NamedTuple):
    """`logsumexp`"""

    def request(self) -> Request:
        return Request(Stat.LOGSUMEXP + 1)

    def values(self, stats: Tensor) -> Tensor:
        return stats[Stat.LOGSUMEXP].clone()

    def terms(self, stats: Tensor, upstream: Tensor) -> Terms:
        return Terms(upstream)

    def take(self, rows: slice | Tensor) -> Objective:
        return self


class ZLoss(NamedTuple):
    """`weight * logsumexp ** 2`"""

    weight: Scalar

    def request(self) -> Request:
        return Request(Stat.LOGSUMEXP + 1)

    def values(self, stats: Tensor) -> Tensor:
        logsumexp = stats[Stat.LOGSUMEXP]
        return self.weight * logsumexp * logsumexp

    def terms(self, stats: Tensor, upstream: Tensor) -> Terms:
        return Terms(upstream * stats[Stat.LOGSUMEXP] * (2 * self.weight))

    def take(self, rows: slice | Tensor) -> Objective:
        return self


class CrossEntropy(NamedTuple):
    """`hit * NLL + spread * NLL_SUM + z_weight * logsumexp ** 2`"""

    target: Tensor  # [R]
    hit: Scalar | None = None  # the weight of the target's NLL, 0-d or [R]; None means 1
    spread: Scalar | None = None  # the weight that label smoothing gives to every class; None without smoothing
    class_weight: Tensor | None = None  # [V], for NLL_SUM
    mass: Scalar = 0.0  # the sum of all class weights
    z_weight: Scalar | None = None
    softcap: float | None = None
    scale: float = 1.0
    with_token_stats: bool = False

    def request(self) -> Request:
        smooths = self.spread is not None
        count = _EVERY_STAT if self.with_token_stats else Stat.NLL + 1 + smooths
        return Request(count, self.target, self.class_weight if smooths else None, self.softcap, self.scale, smooths)

    def values(self, stats: Tensor) -> Tensor:
        losses = stats[Stat.NLL] if self.hit is None else stats[Stat.NLL] * self.hit
        if self.spread is not None:
            losses = losses + self.spread * stats[Stat.NLL_SUM]
        if self.z_weight is None:
            return losses.clone()
        logsumexp = stats[Stat.LOGSUMEXP]
        return _add_product(losses, self.z_weight, logsumexp, logsumexp)

    def terms(self, stats: Tensor, upstream: Tensor) -> Terms:
        softmax = upstream if self.hit is None else upstream * self.hit
        onehot, uniform = -softmax, None
        if self.spread is not None:
            uniform = (upstream * -self.spread).to(upstream.dtype)
            softmax = softmax - uniform * self.mass
        if self.z_weight is not None:
            softmax = _add_product(softmax, 2 * self.z_weight, upstream, stats[Stat.LOGSUMEXP])
        return Terms(softmax, onehot, uniform)

    def take(self, rows: slice | Tensor) -> Objective:
        return self._replace(target=self.target[rows], hit=of_rows(self.hit, rows))


class Tokens(NamedTuple):
    """The log-probability of the target. It has two more outputs: see `token_outputs`."""

    target: Tensor
    scale: float
    softcap: float | None

    def request(self) -> Request:
        return Request(_EVERY_STAT, self.target, None, self.softcap, self.scale)

    def values(self, stats: Tensor) -> Tensor:
        return 0 - stats[Stat.NLL]

    def terms(self, stats: Tensor, upstream: Upstream) -> Terms:
        logprob, entropy, logsumexp = (upstream, None, None) if isinstance(upstream, Tensor) else upstream
        onehot = stats.new_zeros(()) if logprob is None else logprob
        return Terms(-onehot if logsumexp is None else logsumexp - onehot, onehot, None, entropy)

    def take(self, rows: slice | Tensor) -> Objective:
        return self._replace(target=self.target[rows])


def token_outputs(stats: Tensor) -> tuple[Tensor, ...]:
    return 0 - stats[Stat.NLL], stats[Stat.ENTROPY].clone(), stats[Stat.LOGSUMEXP].clone()


class SoftCrossEntropy(NamedTuple):
    """`-sum(class_weight * (share * target + spread) * log(p)) + z_weight * logsumexp ** 2`"""

    share: float
    spread: float
    class_weight: Tensor | None
    z_weight: Scalar | None
    softcap: float | None

    def request(self) -> Comparison:
        return Comparison(Measure.SOFT_TARGET, self.share, self.spread, 1.0, self.softcap, self.class_weight)

    def values(self, stats: Tensor) -> Tensor:
        losses, logsumexp = stats[PairStat.VALUE], stats[PairStat.LOGSUMEXP]
        return losses.clone() if self.z_weight is None else _add_product(losses, self.z_weight, logsumexp, logsumexp)

    def terms(self, stats: Tensor, upstream: Tensor) -> PairTerms:
        softmax = upstream * stats[PairStat.MASS]
        if self.z_weight is not None:
            softmax = _add_product(softmax, 2 * self.z_weight, upstream, stats[PairStat.LOGSUMEXP])
        return PairTerms(softmax, -upstream)

    def take(self, rows: slice | Tensor) -> Objective:
        return self


class Distillation(NamedTuple):
    """`KL(q || p)` at a beta of 0, `KL(p || q)` at 1, and `beta * KL(q || m) + (1 - beta) * KL(p || m)` in between."""

    beta: float
    scale: float

    def request(self) -> Comparison:
        measure = Measure.FORWARD_KL if self.beta == 0 else Measure.REVERSE_KL if self.beta == 1 else Measure.MIXTURE
        return Comparison(measure, self.beta, 1 - self.beta, self.scale)

    def values(self, stats: Tensor) -> Tensor:
        if 0 < self.beta < 1:
            ends = stats[_OF_STUDENT], stats[_OF_TEACHER]  # float32 holds a small weight better than one near 1
            return torch.lerp(*ends, self.beta) if self.beta <= 0.5 else torch.lerp(ends[1], ends[0], 1 - self.beta)
        return stats[PairStat.VALUE].clone()

    def terms(self, stats: Tensor, upstream: Tensor) -> PairTerms:
        if self.beta == 0:
            return PairTerms(stats.new_zeros(()), upstream)
        factor = upstream if self.beta == 1 else upstream * (1 - self.beta)
        return PairTerms(-factor * stats[PairStat.VALUE if self.beta == 1 else _OF_STUDENT], factor)

    def take(self, rows: slice | Tensor) -> Objective:
        return self


def _add_product(base: Tensor, weight: Scalar, x: Tensor, y: Tensor) -> Tensor:
    """`base + weight * x * y`, in a single op if the weight is a number."""
    return base + weight * (x * y) if isinstance(weight, Tensor) else torch.addcmul(base, x, y, value=weight)
