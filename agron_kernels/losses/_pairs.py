"""The primitives on two matrices, for tensors of any shape and strides. It does for a `Pair` what _rows.py does."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.protocol import Measure, Pair, PairStat, real_dtype
from .._backends.reference import pairs as reference
from .._core import dispatch, library, memory
from ._rows import as_matrix, contiguous, gradient_memory, is_opaque


class PairTerms(NamedTuple):
    """The gradient `softmax * p + factor * direction`. Each is 0-d or [R]."""

    softmax: Tensor
    factor: Tensor


def named_tensors(pair: Pair) -> list[tuple[str, Tensor]]:
    other = "target" if pair.measure is Measure.SOFT_TARGET else "teacher_logits"
    named = ("logits", pair.logits), (other, pair.other), ("mask", pair.keep), ("weight", pair.class_weight)
    return [(name, t) for name, t in named if t is not None]


def _prepare(pair: Pair, backend: str | None) -> tuple[Any, Pair]:
    """The back end that takes this pair, and the pair in the form that the protocol asks for."""
    requested, names = dispatch.requested(backend), []
    for argument, t in named_tensors(pair):
        memory.check_storage(argument, t)
        if t is pair.logits or t is pair.other or type(t) not in dispatch.PLAIN_TYPES:
            names.append(dispatch.choose(requested, t, argument))
    prepared = pair._replace(
        logits=as_matrix(pair.logits),
        other=as_matrix(pair.other),
        keep=contiguous(pair.keep),
        class_weight=contiguous(pair.class_weight),
    )
    return dispatch.implementation("reference" if "reference" in names else names[0]), prepared


def _zeros(logits: Tensor, count: int) -> Tensor:
    return logits.new_zeros((count, math.prod(logits.shape[:-1])), dtype=real_dtype(logits.dtype))


def pair_stats(pair: Pair, known: Tensor | None, backend: str | None) -> Tensor:
    """All of `PairStat` or, if those are `known`, the two sums of a mixture."""
    if torch.compiler.is_compiling():
        return library.ops.pair_stats(*_operator_arguments(pair), known, backend)
    return _run_pair_stats(pair, known, backend)


def _run_pair_stats(pair: Pair, known: Tensor | None, backend: str | None) -> Tensor:
    kernels, pair = _prepare(pair, backend)
    if pair.logits.numel():
        return kernels.pair_stats(pair) if known is None else kernels.mixture_sums(pair, contiguous(known))
    # There are no rows, or this is a shard without classes, whose sums of exponentials are 0.
    stats = _zeros(pair.logits, len(PairStat) if known is None else 2)
    if known is None:
        stats[PairStat.MAX] = stats[PairStat.OTHER_MAX] = torch.finfo(stats.dtype).min
        stats[PairStat.LOG_SUM] = stats[PairStat.OTHER_LOG_SUM] = -torch.inf
    return stats


def pair_grad(pair: Pair, stats: Tensor, terms: PairTerms, backend: str | None, overwrite: bool = False) -> Tensor:
    """The gradient of the logits, in memory that `gradient_memory` chooses."""
    stats = stats[: len(PairStat)]
    if torch.compiler.is_compiling():
        return library.ops.pair_grad(*_operator_arguments(pair), stats, *terms, backend)
    return _run_pair_grad(pair, stats, terms, backend, overwrite)


def _run_pair_grad(pair: Pair, stats: Tensor, terms: PairTerms, backend: str | None, overwrite: bool) -> Tensor:
    if not pair.logits.numel():
        return pair.logits.new_empty(pair.logits.shape)
    if any(map(is_opaque, terms)):
        return reference.pair_gradient(pair, stats, *terms).to(pair.logits.dtype)
    kernels, prepared = _prepare(pair, backend)
    overwrite = overwrite and pair.logits.untyped_storage() is not pair.other.untyped_storage()
    grad, out = gradient_memory(pair.logits, prepared.logits, overwrite)
    kernels.pair_grad(prepared, contiguous(stats.to(terms.factor.dtype)), *map(contiguous, terms), out)
    return grad


_PAIR = (
    "Tensor logits, Tensor other, Tensor? keep, int measure, float share, float spread, float scale, float? softcap, "
    "Tensor? class_weight"
)


def _operator_arguments(pair: Pair) -> tuple[Any, ...]:
    return *pair[:3], int(pair.measure), *pair[4:-1]


def _regrouped(fields: Any) -> Pair:
    return Pair(*fields)._replace(measure=Measure(fields[3]))


library.define(
    f"pair_stats({_PAIR}, Tensor? known, str? backend) -> Tensor",
    lambda *arguments: _run_pair_stats(_regrouped(arguments[:-2]), *arguments[-2:]),
    lambda logits, *arguments: _zeros(logits, len(PairStat) if arguments[-2] is None else 2),
)
library.define(
    f"pair_grad({_PAIR}, Tensor stats, Tensor softmax, Tensor factor, str? backend) -> Tensor",
    lambda *a: _run_pair_grad(_regrouped(a[:-4]), a[-4], PairTerms(*a[-3:-1]), a[-1], overwrite=False),
    lambda logits, *_: logits.new_empty(logits.shape),
)
