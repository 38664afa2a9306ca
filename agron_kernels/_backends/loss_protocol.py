"""The description of a loss, and what passes between its primitives: stats -> finish -> grad.

Logits are R rows of V classes, with R, V >= 1: a contiguous tensor of any shape, or [outer, inner, V] with any two
strides for the rows. A second matrix, `other`, has as many rows and classes, in any dtype and any such layout.
"""

from __future__ import annotations

import enum
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Kind(enum.IntEnum):
    """p is the softmax of the logits. The second matrix holds soft targets t, or a teacher's logits with softmax q."""

    LOGSUMEXP = 0
    Z_LOSS = 1
    CROSS_ENTROPY = 2
    TOKENS = 3  # the value is the target's log-probability
    SOFT_TARGET = 4  # -sum(w * log p), w = class_weight * (hit * t + spread)
    FORWARD_KL = 5  # KL(q || p)
    REVERSE_KL = 6  # KL(p || q)
    MIXTURE = 7  # hit * KL(p || m) + spread * KL(q || m), m = hit * p + spread * q


class Stat(enum.IntEnum):
    """The statistics of a row of logits.

    The max is kept apart from the log-sum because, at logits of 1e8, their float32 sum is too coarse for a softmax.
    """

    MAX = 0  # clamped to the finite range, so that x - max is never inf - inf
    LOG_SUM = 1  # log(sum(exp(x - max))). Where there is a target, it keeps its digits however small it is
    LOGSUMEXP = 2  # max + log_sum
    NLL = 3  # the target's negative log-likelihood: (max - x[target]) + log_sum. NaN if there is no such class
    NLL_SUM = 4  # the same summed over all classes with their weights, where 0 * inf is 0. It is 0 unless it is needed
    ENTROPY = 5
    IS_TOP1 = 6  # 1 if the target is the first of the largest logits, and otherwise 0


class PairStat(enum.IntEnum):
    """The statistics of a row of logits and a second matrix. Those that a kind does not have are 0."""

    MAX = 0  # before the temperature, so that log p = (x - MAX) / temperature - LOG_SUM
    LOG_SUM = 1
    LOGSUMEXP = 2
    VALUE = 3  # the kind's formula; of a mixture, KL(p || m)
    OTHER_VALUE = 4  # of soft targets, sum(w); of a mixture, KL(q || m)
    OTHER_MAX = 5
    OTHER_LOG_SUM = 6
    LOG_RATIO = 7  # log(p / q) = ((x - y) - (MAX - OTHER_MAX)) / temperature - LOG_RATIO, accurate where it is small


class Loss(NamedTuple):
    """All of a loss but its matrices. With the two statistics after LOGSUMEXP as A and B, the loss of a row is

        row_weight * (a * target_weight * A + b * B + z_weight * LOGSUMEXP ** 2),    (a, b) = coefficients

    A mean divides the z term by the number of rows that are kept, and the rest by the sum of their target weights.
    The mean of no row is 0. A row is left out where `keep` is false or, without a `keep`, where its target is
    `ignore_index`. Such a row is never read, and all its results are 0. So is the loss of a row of weight 0.
    """

    kind: Kind
    reduction: str = "none"
    ignore_index: int = -100
    hit: float = 1.0  # 1 - label smoothing, or a mixture's 1 - beta
    spread: float = 0.0  # the label smoothing, or beta
    classes: int = 1  # the smoothing is divided among so many
    scale: float = 1.0  # positive. A logit x is read as scale * x, or softcap * tanh(scale * x / softcap)
    softcap: float | None = None  # -inf stays -inf
    teacher_scale: float = 1.0
    teacher_softcap: float | None = None
    temperature: float = 1.0  # only with a teacher. It divides both logits after all that
    z_weight: float | Tensor | None = None  # a tensor is 0-d, of any dtype, and lies beside the logits
    with_z_term: bool = False
    with_entropy: bool = False  # on one matrix, also IS_TOP1
    with_nll_sum: bool = False
    # These are contiguous. Weights have the dtype of the statistics, and None means ones.
    keep: Tensor | None = None  # [R], boolean
    target: Tensor | None = None  # [R], int64
    target_weight: Tensor | None = None  # [R]
    row_weight: Tensor | None = None  # [R]
    class_weight: Tensor | None = None  # [V]
    mass: Tensor | None = None  # 0-d: the sum of all class weights
    # Back ends do not read these. losses/_passes.py applies them.
    target_sets: Tensor | None = None  # [R, k], int64: several targets for each row
    with_squares: bool = False  # a further statistic: log(sum(p ** 2))
    group: Any = None  # a process group, whose ranks each hold a run of the classes
    backend: str | None = None

    @property
    def is_pair(self) -> bool:
        return self.kind >= Kind.SOFT_TARGET

    @property
    def stat_count(self) -> int:
        if self.is_pair:
            return _PAIR_STATS
        return 3 if self.kind <= Kind.Z_LOSS else 7 if self.with_entropy else 5 if self.with_nll_sum else 4

    @property
    def coefficients(self) -> tuple[float, float]:
        if self.kind in (Kind.CROSS_ENTROPY, Kind.MIXTURE):
            return self.hit, self.spread / self.classes
        return (0.0 if self.kind <= Kind.Z_LOSS else -1.0 if self.kind == Kind.TOKENS else 1.0), 0.0


_PAIR_STATS = len(PairStat)


class Stats(NamedTuple):
    values: Tensor  # contiguous [statistics, R], float32 (float64 for float64 logits)
    scratch: Tensor | None = None  # what a back end has prepared for its own `loss_finish`
    segments: int = 1  # into so many it has cut each row, if it leaves merging them to that


class Factor(enum.IntEnum):
    """What a row's loss is multiplied with in the whole loss. The factors do not depend on the statistics."""

    HIT = 0  # of target_weight * A
    SPREAD = 1  # of B
    SPREAD_MASS = 2  # the same times the sum of all class weights
    Z = 3  # of LOGSUMEXP ** 2 / 2


class Finished(NamedTuple):
    """The results of a loss. Each is a tensor of its own, which the user may change in place."""

    stats: Tensor
    factors: Tensor  # one for each `Factor`
    value: Tensor  # 0-d, or [R] without a reduction
    z_term: Tensor | None = None  # the part of `value` that z_weight makes
    logsumexp: Tensor | None = None  # of LOGSUMEXP and TOKENS
    entropy: Tensor | None = None  # of TOKENS, as is the next
    is_top1: Tensor | None = None


class Upstream(NamedTuple):
    """The gradients of those results. Each is None, 0-d or a contiguous [R], in the dtype of the statistics."""

    value: Tensor | None = None
    logsumexp: Tensor | None = None
    entropy: Tensor | None = None


def new_stats(logits: Tensor, loss: Loss) -> Tensor:
    dtype = torch.float64 if logits.dtype is torch.float64 else torch.float32
    return logits.new_empty((loss.stat_count, math.prod(logits.shape[:-1])), dtype=dtype)


def new_results(stats: Tensor, loss: Loss) -> Finished:
    """Uninitialised memory for the results that this loss has."""
    new, rows, of_tokens = stats.new_empty, stats.shape[1], loss.kind == Kind.TOKENS
    shape = (rows,) if loss.reduction == "none" else ()
    return Finished(
        stats,
        factors=new(Factor.Z + 1),
        value=new(shape),
        z_term=new(shape) if loss.with_z_term else None,
        logsumexp=new(rows) if of_tokens or loss.kind == Kind.LOGSUMEXP else None,
        entropy=new(rows) if of_tokens else None,
        is_top1=new(rows, dtype=torch.bool) if of_tokens else None,
    )
