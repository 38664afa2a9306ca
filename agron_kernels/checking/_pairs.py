"""The checks of the primitives on logits and a second matrix."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .._backends.protocol import FACTOR_COUNT, Measure, Pair, PairStat, ReducedLoss, Rows
from .._backends.reference import pairs as reference
from .._backends.reference.rows import only_where, read, zero_left_out
from ._call import NEGLIGIBLE, Call, widened
from ._rows import compare_loss, copied_matrix, growth, of_rows, spans

_HUGE = 1e20  # Larger log-ratios come from a mask in only one matrix, and float32 may overflow on them.


def _copied(call: Call, pair: Pair) -> Pair:
    call.about({"logits": pair.logits, "second matrix": pair.other, "mask": pair.keep, "weight": pair.class_weight})
    own = pair._replace(keep=widened(pair.keep), class_weight=widened(pair.class_weight))
    return own._replace(logits=copied_matrix(pair.logits), other=copied_matrix(pair.other))


def _pieces(pair: Pair) -> Iterator[tuple[slice, Pair]]:
    for span in spans(pair.logits):
        keep = None if pair.keep is None else pair.keep.reshape(-1)[span]
        yield span, pair._replace(logits=pair.logits[span].double(), other=pair.other[span].double(), keep=keep)


def _inputs_unchanged(call: Call, pair: Pair, before: Pair, out: Tensor | None = None) -> None:
    for name, now, copy in (
        ("the logits", pair.logits, before.logits),
        ("the second matrix", pair.other, before.other),
    ):
        if out is None or out.data_ptr() != now.data_ptr():
            call.unchanged(name, now, copy.view_as(now))


def _growth(pair: Pair, stats: Tensor) -> Tensor:
    return growth((pair.softcap or 0.0) + pair.scale * (stats[PairStat.MAX].abs() + stats[PairStat.OTHER_MAX].abs()))


def _has_softmaxes(stats: Tensor) -> Tensor:
    return stats[PairStat.LOG_SUM].isfinite() & stats[PairStat.OTHER_LOG_SUM].isfinite()


def _divergence_size(value: Tensor, grown: Tensor) -> Tensor:
    """A small divergence is a mean of squared log-ratios, so an error in those counts in proportion to its root."""
    size = (value.abs() + value.abs().sqrt() / 8 + 1e-6) * grown
    return torch.where(value.isfinite() & (value > _HUGE), math.inf, size.nan_to_num(0.0, 0.0))


def _underflows(pair: Pair, stats: Tensor) -> Tensor:
    """The rows whose divergence hangs on a probability too small for float32, at a class that the other side masks."""
    log_p = (pair.logits - stats[PairStat.MAX, :, None]) * pair.scale - stats[PairStat.LOG_SUM, :, None]
    log_q = (pair.other - stats[PairStat.OTHER_MAX, :, None]) * pair.scale - stats[PairStat.OTHER_LOG_SUM, :, None]
    log_weight, log_other = (log_p, log_q) if pair.measure is Measure.REVERSE_KL else (log_q, log_p)
    largest = torch.where(log_other < -_HUGE, log_weight, -math.inf).amax(1)
    return (largest < math.log(NEGLIGIBLE)) & (largest.exp() > 0)


def _kept(pair: Pair, sizes: Tensor) -> Tensor:
    """The sizes, [R, any], with 0 for the rows that are left out."""
    return zero_left_out(Rows(pair.logits, pair.keep), sizes)


def pair_stats(call: Call, pair: Pair) -> None:
    before = _copied(call, pair)
    _compare_stats(call, before, call.run())
    _inputs_unchanged(call, pair, before)


def reduced_loss(call: Call, pair: Pair, loss: ReducedLoss) -> None:
    before, got = _copied(call, pair), call.run()
    stats, sizes = _compare_stats(call, before, got[2][:-FACTOR_COUNT].view(len(PairStat), -1))
    # VALUE lies where NLL would, so the loss is a cross-entropy of any targets.
    as_rows = Rows(before.logits, before.keep, torch.zeros_like(stats[0], dtype=torch.int64))
    compare_loss(call, as_rows, loss, got, stats, sizes)
    _inputs_unchanged(call, pair, before)


def _compare_stats(call: Call, pair: Pair, got: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the reference's statistics and their sizes."""
    want = torch.cat([reference.pair_stats(own) for _, own in _pieces(pair)], 1)
    grown = _growth(pair, want)
    sizes = (want.abs().nan_to_num(0.0, 0.0) + 1) * grown
    sizes[PairStat.MASS] = want[PairStat.MASS].abs()
    sizes[PairStat.VALUE] = _divergence_size(want[PairStat.VALUE], grown)
    sizes[PairStat.LOG_RATIO] = sizes[PairStat.LOG_SUM] + sizes[PairStat.OTHER_LOG_SUM]
    sizes = torch.where(_has_softmaxes(want), sizes, math.inf)
    sizes[PairStat.VALUE] = sizes[PairStat.VALUE].where(_has_softmaxes(want) | want[PairStat.VALUE].isfinite(), 0)
    if pair.measure is not Measure.SOFT_TARGET:
        underflows = torch.cat([_underflows(own, want[:, span]) for span, own in _pieces(pair)])
        sizes[PairStat.VALUE].masked_fill_(underflows, math.inf)
    sizes = _kept(pair, sizes.T).T
    for stat, *each in zip(PairStat, got, want, sizes, strict=True):
        call.compare(f"a row's {stat.name}", *each)
    return want, sizes


def mixture_sums(call: Call, pair: Pair, stats: Tensor) -> None:
    before, stats = _copied(call, pair), widened(stats)
    got = call.run()
    want = torch.cat([reference.mixture_sums(own, stats[:, span]) for span, own in _pieces(before)], 1)
    sizes = torch.where(_has_softmaxes(stats), _divergence_size(want, _growth(pair, stats)), math.inf)
    call.compare("a row's divergence from the mixture", got, want, _kept(before, sizes.T).T)
    _inputs_unchanged(call, pair, before)


def _gradient_size(pair: Pair, stats: Tensor, softmax: Tensor, factor: Tensor) -> Tensor:
    x, _ = read(Rows(pair.logits, pair.keep, softcap=pair.softcap))
    p = ((x - stats[PairStat.MAX, :, None]) * pair.scale - stats[PairStat.LOG_SUM, :, None]).exp()
    size = (softmax.abs() + factor.abs()).reshape(-1, 1) * (p + NEGLIGIBLE) * pair.scale
    if pair.measure is Measure.SOFT_TARGET:  # Its direction does not depend on the logits.
        pair = pair._replace(logits=x, softcap=None)
    size = size + reference.pair_gradient(pair, stats, torch.zeros_like(softmax), factor).abs()
    size = (size * _growth(pair, stats)[:, None]).nan_to_num(0.0, 0.0)
    if pair.measure is Measure.REVERSE_KL:  # The reference clamps the log-ratio of a class that the teacher masks.
        size = size.masked_fill((pair.other < -_HUGE) & (p > 0), math.inf)
    return _kept(pair, torch.where(_has_softmaxes(stats)[:, None], size, math.inf))


def pair_grad(call: Call, pair: Pair, stats: Tensor, softmax: Tensor, factor: Tensor, out: Tensor) -> None:
    before, (stats, softmax, factor) = _copied(call, pair), widened([stats, softmax, factor])
    call.run()
    got = out.reshape(before.logits.shape)
    for span, own in _pieces(before):
        arguments = own, stats[:, span], of_rows(softmax, span), of_rows(factor, span)
        call.compare("the gradient", got[span], reference.pair_gradient(*arguments), _gradient_size(*arguments))
    _inputs_unchanged(call, pair, before, out)


def reduced_loss_grad(call: Call, pair: Pair, saved: Tensor, upstream: Tensor, out: Tensor) -> None:
    saved, upstream = widened([saved, upstream])
    stats = saved[:-FACTOR_COUNT].view(len(PairStat), -1)
    keep = only_where(Rows(pair.logits, pair.keep), upstream != 0).keep
    pair_grad(call, pair._replace(keep=keep), stats, *reference.reduced_loss_terms(pair, saved, upstream), out)
