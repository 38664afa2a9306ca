"""The checks of the primitives on one matrix of logits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import FACTOR_COUNT, Factor, ReducedLoss, Rows, Stat, Terms
from .._backends.reference import rows as reference
from ._call import FLOAT32, NEGLIGIBLE, PIECE, Call, widened


def copied_matrix(t: Tensor) -> Tensor:
    """A copy as [R, V]. It keeps its dtype, and is widened a few rows at a time."""
    return t.clone(memory_format=torch.contiguous_format).view(-1, t.shape[-1])


def spans(matrix: Tensor) -> Iterator[slice]:
    count = max(1, PIECE // matrix.shape[1])
    return (slice(first, first + count) for first in range(0, len(matrix), count))


def of_rows(t: Tensor | None, span: slice) -> Any:
    """The part that belongs to these rows, of a tensor that has a value for each row or one for all."""
    return t if t is None or t.ndim == 0 else t.reshape(-1)[span]


def growth(reach: Tensor | float) -> Any:
    """How much larger a softmax's errors are, if float32 has had to round logits of this size before it."""
    return 1 + reach / 32


def _copied(call: Call, rows: Rows) -> Rows:
    call.about({"logits": rows.logits, "mask": rows.keep, "target": rows.target, "weight": rows.class_weight})
    keep, target, class_weight = widened([reference.kept_rows(rows), rows.target, rows.class_weight])
    return rows._replace(logits=copied_matrix(rows.logits), keep=keep, target=target, class_weight=class_weight)


def _pieces(rows: Rows) -> Iterator[tuple[slice, Rows]]:
    for span in spans(rows.logits):
        keep, target = (None if t is None else t.reshape(-1)[span] for t in (rows.keep, rows.target))
        yield span, rows._replace(logits=rows.logits[span].double(), keep=keep, target=target)


def _growth(rows: Rows, top: Tensor) -> Any:
    return growth(rows.softcap or (0.0 if rows.scale == 1 else top.abs()))


def _stat_sizes(rows: Rows, stats: Tensor) -> Tensor:
    """Most statistics keep their digits however small they are, and so they are their own size."""
    top, own = stats[Stat.MAX].abs(), stats.abs().nan_to_num(0.0, 0.0)
    sizes = own.clone()
    sizes[Stat.MAX] += (rows.softcap or 0.0) / 32
    sizes[Stat.LOG_SUM] += 1 if len(stats) <= Stat.NLL else (own[Stat.NLL] > 0.5).double()
    sizes[Stat.LOGSUMEXP] = top + own[Stat.LOG_SUM] + 1
    if len(stats) > Stat.NLL_SUM:
        weight = rows.logits.shape[1] if rows.class_weight is None else rows.class_weight.abs().sum()
        sizes[Stat.NLL_SUM] += weight * growth(top)
    sizes[Stat.LOG_SUM :] *= _growth(rows, top)
    if len(stats) > Stat.IS_TOP1:
        sizes[Stat.IS_TOP1] = torch.where(_may_tie(rows, stats[Stat.MAX]), math.inf, 1.0)
    # Of a row without a softmax, only the log-sum and the logsumexp are defined.
    sizes = torch.where(stats[Stat.LOG_SUM].isfinite() & ~(stats.isfinite() & (own > FLOAT32.max / 2)), sizes, math.inf)
    sizes[Stat.LOG_SUM : Stat.NLL] = sizes[Stat.LOG_SUM : Stat.NLL].where(stats[Stat.LOG_SUM].isfinite(), 0)
    if rows.softcap is not None and rows.scale > 1:  # A finite mask may overflow to -inf, which is not capped.
        sizes.masked_fill_((rows.logits.nan_to_num(0.0, 0.0, 0.0).abs() * rows.scale > FLOAT32.max).any(1), math.inf)
    return reference.zero_left_out(rows, sizes.T).T


def _may_tie(rows: Rows, top: Tensor) -> Tensor:
    """Whether the scale or the softcap may round two different logits to the same maximum."""
    if rows.scale == 1 and rows.softcap is None:
        return torch.zeros_like(top, dtype=torch.bool)
    margin = 8 * FLOAT32.eps * (top.abs() + (rows.softcap or 0.0))
    return (reference.read(rows)[0] >= (top - margin)[:, None]).sum(1) > 1


def _compare_stats(call: Call, rows: Rows, got: Tensor, with_nll_sum: bool) -> tuple[Tensor, Tensor]:
    """Returns the reference's statistics and their sizes."""
    pieces = [
        (stats := reference.row_stats(own, len(got), with_nll_sum), _stat_sizes(own, stats)) for _, own in _pieces(rows)
    ]
    want, sizes = (torch.cat(column, 1) for column in zip(*pieces, strict=True))
    for stat, *each in zip(Stat, got, want, sizes, strict=False):
        call.compare(f"a row's {stat.name}", *each)
    return want, sizes


def row_stats(call: Call, rows: Rows, count: int, with_nll_sum: bool = True) -> None:
    before = _copied(call, rows)
    _compare_stats(call, before, call.run(), with_nll_sum)
    call.unchanged("the logits", rows.logits, before.logits.view_as(rows.logits))


def reduced_loss(call: Call, rows: Rows, loss: ReducedLoss) -> None:
    before, loss = _copied(call, rows), widened(loss)
    value, z_term, saved = call.run()
    got = saved[:-FACTOR_COUNT].view(loss.stat_count(rows), -1)
    stats, sizes = _compare_stats(call, before, got, not loss.of_tokens)
    if loss.of_tokens:
        want = torch.cat([-stats[Stat.NLL, None], stats[[Stat.ENTROPY, Stat.LOGSUMEXP, Stat.IS_TOP1]]])
        size = sizes[[Stat.NLL, Stat.ENTROPY, Stat.LOGSUMEXP, Stat.IS_TOP1]]
        call.compare("a statistic of a token", torch.stack([t.flatten().float() for t in value]), want, size)
        factors = stats.new_tensor([-1, 0, 1, 0])
        call.compare("a factor of the gradient", saved[-FACTOR_COUNT:], factors, factors.abs())
    else:
        compare_loss(call, before, loss, (value, z_term, saved), stats, sizes)
    call.unchanged("the logits", rows.logits, before.logits.view_as(rows.logits))


def compare_loss(call: Call, rows: Rows, loss: ReducedLoss, got: Any, stats: Tensor, sizes: Tensor) -> None:
    """Hold the results of `reduced_loss` against those that follow from the reference's statistics."""
    (value, z_term, saved), want = got, reference.reduced_from(rows, loss, stats)
    size = reference.reduced_from(rows, loss, sizes)
    call.compare("the loss", value.flatten(), want[0], size[0].abs().nan_to_num(math.inf, math.inf))
    if want[1] is not None and size[1] is not None:
        call.compare("the z term", z_term.flatten(), want[1], size[1].abs().nan_to_num(math.inf, math.inf))
    used = Factor.ONEHOT if rows.target is None else FACTOR_COUNT
    factors = want[2][-FACTOR_COUNT:][:used]
    call.compare("a factor of the gradient", saved[-FACTOR_COUNT:][:used], factors, factors.abs())


def _gradient_size(rows: Rows, stats: Tensor, terms: Terms) -> Tensor:
    """The sum of the sizes of the terms. Each class has its own, so that an unlikely one is checked too."""
    softmax = terms.softmax.abs().reshape(-1, 1)
    onehot, uniform, entropy = (None if t is None else t.abs().reshape(-1, 1) for t in terms[1:])
    log_p = reference.read(rows)[0] - stats[Stat.MAX, :, None] - stats[Stat.LOG_SUM, :, None]
    if entropy is not None:
        softmax = softmax + entropy * (1 + log_p.abs().clamp(max=1e4) + stats[Stat.ENTROPY, :, None])
    size = softmax * (log_p.exp() + NEGLIGIBLE) * _growth(rows, stats[Stat.MAX, :, None])
    if onehot is not None and rows.target is not None:
        size = size + onehot * (torch.arange(size.shape[1], device=size.device) == rows.target[:, None])
    if uniform is not None:
        size = size + uniform * (1 if rows.class_weight is None else rows.class_weight.abs())
    # Beside a logit of +inf, the other classes may get 0 or NaN.
    size = size.nan_to_num(0.0, 0.0).masked_fill((stats[Stat.LOG_SUM, :, None] == math.inf) & ~log_p.isnan(), math.inf)
    return reference.zero_left_out(rows, size * rows.scale)


def _compare_gradient(call: Call, rows: Rows, stats: Tensor, terms: Terms, bounds: Terms, out: Tensor) -> None:
    """`bounds` are what the terms would be if nothing in them cancelled."""
    got = out.reshape(rows.logits.shape)
    for span, own in _pieces(rows):
        own_terms, own_bounds = (Terms(*(of_rows(t, span) for t in each)) for each in (terms, bounds))
        want = reference.gradient(own, stats[:, span], own_terms)
        call.compare("the gradient", got[span], want, _gradient_size(own, stats[:, span], own_bounds))


def row_grad(call: Call, rows: Rows, stats: Tensor, terms: Terms, out: Tensor) -> None:
    before, stats, terms = _copied(call, rows), widened(stats), widened(terms)
    call.run()
    _compare_gradient(call, before, stats, terms, terms, out)
    if out.data_ptr() != rows.logits.data_ptr():
        call.unchanged("the logits", rows.logits, before.logits.view_as(rows.logits))


def reduced_loss_grad(call: Call, rows: Rows, saved: Tensor, upstream: Tensor, out: Tensor) -> None:
    before, saved, upstream = _copied(call, rows), widened(saved), widened(upstream)
    upstream = upstream.flatten() if upstream.ndim else upstream
    call.run()
    stats = saved[:-FACTOR_COUNT].view(-1, len(before.logits))
    terms = reference.reduced_loss_terms(before, saved, stats, upstream)
    sizes = saved.abs()
    sizes[Factor.ONEHOT - FACTOR_COUNT] *= -1  # Under class weights it is subtracted from the softmax term.
    bounds = reference.reduced_loss_terms(before, sizes, stats.abs(), upstream)
    _compare_gradient(call, reference.only_where(before, upstream != 0), stats, terms, bounds, out)
    if out.data_ptr() != rows.logits.data_ptr():
        call.unchanged("the logits", rows.logits, before.logits.view_as(rows.logits))
