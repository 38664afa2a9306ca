"""The checks of the losses' primitives. _rows.py and _pairs.py say how large an error each result may have."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._backends.loss_protocol import Finished, Kind, Loss, PairStat, Stat, Stats, Upstream
from .._backends.reference import losses as reference
from .._backends.reference import pairs
from .._backends.reference.rows import Terms, zero_left_out
from . import _pairs, _rows
from ._call import PIECE, Call, widened


class _Inputs:
    """Copies of a pass's inputs. The matrices keep their dtypes, and are widened a few rows at a time."""

    def __init__(self, call: Call, logits: Tensor, other: Tensor | None, loss: Loss) -> None:
        named = {"mask": loss.keep, "target": loss.target, "weight": loss.class_weight}
        call.about({"logits": logits, "second matrix": other, **named})
        self._call, self.loss = call, widened(loss._replace(keep=reference.kept_rows(loss)))
        self._matrices = {"the logits": logits, "the second matrix": other}
        self._copies = [
            None if t is None else t.clone(memory_format=torch.contiguous_format).view(-1, t.shape[-1])
            for t in (logits, other)
        ]

    def pieces(self) -> Iterator[tuple[slice, Any, Any, Loss]]:
        logits: Any = self._copies[0]
        count = max(1, PIECE // logits.shape[1])
        for span in (slice(first, first + count) for first in range(0, len(logits), count)):
            of_rows = {name: _of_rows(getattr(self.loss, name), span) for name in _ROW_FIELDS}
            own, other = (None if t is None else t[span].double() for t in self._copies)
            yield span, own, other, self.loss._replace(**of_rows)

    def require_unchanged(self, out: Tensor | None = None) -> None:
        for (name, now), copy in zip(self._matrices.items(), self._copies, strict=True):
            if now is not None and copy is not None and (out is None or out.data_ptr() != now.data_ptr()):
                self._call.unchanged(name, now, copy.view_as(now))


_ROW_FIELDS = "keep", "target", "target_weight", "row_weight"


def _of_rows(t: Tensor | None, span: slice) -> Any:
    return t if t is None or t.ndim == 0 else t[span]


def loss_stats(
    call: Call, logits: Tensor, other: Tensor | None, loss: Loss, lazily: bool = False, draft: Tensor | None = None
) -> None:
    """A draft is checked with the gradient that it becomes."""
    inputs, pieces = _Inputs(call, logits, other, loss), []
    got = call.run(logits, other, loss, False, draft).values
    for _, x, y, own in inputs.pieces():
        want = reference.loss_stats(x, y, own).values
        sizes = _rows.stat_sizes(x, own, want) if y is None else _pairs.stat_sizes(x, y, own, want)
        pieces.append((want, zero_left_out(own.keep, sizes.T).T))
    want, sizes = (torch.cat(column, 1) for column in zip(*pieces, strict=True))
    for stat, *each in zip(PairStat if loss.is_pair else Stat, got, want, sizes, strict=False):
        call.compare(f"a row's {stat.name}", *each)
    inputs.require_unchanged()


def mixture_sums(call: Call, logits: Tensor, other: Tensor, loss: Loss, stats: Tensor) -> None:
    inputs, known, both = _Inputs(call, logits, other, loss), widened(stats), slice(PairStat.VALUE, PairStat.OTHER_MAX)
    call.run()
    for span, x, y, own in inputs.pieces():
        want = pairs.with_mixture(x, y, own, known[:, span])
        sizes = zero_left_out(own.keep, _pairs.mixture_sizes(own, want, want[both]).T).T
        call.compare("a row's divergence from the mixture", stats[both, span], want[both], sizes)
    inputs.require_unchanged()


def loss_finish(call: Call, stats: Stats, loss: Loss) -> None:
    call.about({"statistics": stats.values, "mask": loss.keep, "target": loss.target})
    got, loss = call.run(), widened(loss)
    want = reference.loss_finish(Stats(values := widened(got.stats)), loss)
    weights = {name: t.abs() for name in ("target_weight", "row_weight") if (t := getattr(loss, name)) is not None}
    sizes = reference.loss_finish(Stats(values.abs()), loss._replace(**weights))
    for name in set(Finished._fields) - {"stats"}:
        if (result := getattr(got, name)) is not None:
            size = getattr(want if name == "factors" else sizes, name).double().abs().nan_to_num(math.inf, math.inf)
            call.compare(f"the {name}", result.float(), getattr(want, name).double(), size)


def loss_grad(
    call: Call, logits: Tensor, other: Tensor | None, loss: Loss, stats: Tensor, factors: Tensor, upstream: Upstream,
    out: Tensor, row_scales: Tensor | None = None,
) -> None:  # fmt: skip
    inputs = _Inputs(call, logits, other, loss._replace(keep=reference.live_rows(loss, upstream, stats.shape[1])))
    stats, factors, upstream = widened([stats, factors, upstream])
    call.run()
    got = out.reshape(-1, out.shape[-1])
    for span, x, y, own in inputs.pieces():
        known, own_upstream = stats[:, span], Upstream(*(_of_rows(t, span) for t in upstream))
        terms = reference.terms_of(own, known, factors, own_upstream)
        want, bounds = reference.gradient(x, y, own, known, terms), _bounds(own, known, factors, own_upstream)
        size = (
            _rows.gradient_size(x, own, known, bounds) if y is None else _pairs.gradient_size(x, y, own, known, terms)
        )
        scales = known.new_ones(()) if row_scales is None else row_scales[span, None].double()
        call.compare("the gradient", got[span], want / scales, zero_left_out(own.keep, size) / scales.abs())
    inputs.require_unchanged(out)


def _bounds(loss: Loss, stats: Tensor, factors: Tensor, upstream: Upstream) -> Terms:
    """What the terms would be if nothing in them cancelled."""
    weights = {name: t.abs() for name in ("target_weight", "row_weight") if (t := getattr(loss, name)) is not None}
    sizes = Upstream(*(None if t is None else t.abs() for t in upstream))
    terms = reference.terms_of(loss._replace(kind=Kind.CROSS_ENTROPY, **weights), stats.abs(), factors.abs(), sizes)
    return terms._replace(pull=-terms.pull, uniform=None if terms.uniform is None else -terms.uniform)
