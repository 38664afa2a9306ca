"""Objectives: the loss of one row of logits, as arithmetic on that row's statistics.

An objective never touches the logits, and knows nothing of masks, reductions, chunks or shards. `Criterion` adds those,
so a new loss that depends only on those statistics is one more class here. Each tensor op is a launch on a GPU, so a
term that is switched off runs none.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._backends.protocol import Scalar, Stat, Terms


class Request(NamedTuple):
    """The statistics that an objective wants, and what the kernels need beside the logits to make them."""

    last_stat: Stat  # it gets all of `Stat` up to this one
    target: Tensor | None = None
    class_weight: Tensor | None = None
    softcap: float | None = None


class Objective(Protocol):
    """Implementations are named tuples, so that autograd can find their tensors and torch.compile can trace them."""

    def request(self) -> Request:
        """What to compute from the logits."""

    def values(self, stats: Tensor) -> Tensor:
        """The loss of each row, which must be 0 where all statistics are.

        It is a new [R] and never a view of `stats`, because the user may multiply it in place.
        """

    def terms(self, stats: Tensor, upstream: Tensor) -> Terms:
        """The gradient of `sum(upstream * values)` with respect to the logits. `upstream` is 0-d or [R]."""

    def take(self, rows: slice | Tensor) -> Objective:
        """The same objective for some of the rows."""


class LogSumExp(NamedTuple):
    """`logsumexp`"""

    def request(self) -> Request:
        return Request(Stat.LOGSUMEXP)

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
        return Request(Stat.LOGSUMEXP)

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

    def request(self) -> Request:
        if self.spread is None:
            return Request(Stat.NLL, self.target, None, self.softcap)
        return Request(Stat.NLL_SUM, self.target, self.class_weight, self.softcap)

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
        hit = self.hit[rows] if isinstance(self.hit, Tensor) and self.hit.ndim else self.hit
        return self._replace(target=self.target[rows], hit=hit)

    def z_values(self, stats: Tensor) -> Tensor:
        """The part of `values` that the z term makes up."""
        return torch.zeros_like(stats[Stat.LOGSUMEXP]) if self.z_weight is None else ZLoss(self.z_weight).values(stats)


def _add_product(base: Tensor, weight: Scalar, x: Tensor, y: Tensor) -> Tensor:
    """`base + weight * x * y`, in a single op if the weight is a number."""
    return base + weight * (x * y) if isinstance(weight, Tensor) else torch.addcmul(base, x, y, value=weight)
