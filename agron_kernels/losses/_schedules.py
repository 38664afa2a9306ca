"""Runs the schedules of _plan.py: any loss on the output of a linear layer, a tile of logits at a time."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .._backends.extension import prefer_huge_pages
from .._backends.loss_protocol import Finished, Kind, Loss, PairStat, Stat, Stats, Upstream
from .._backends.protocol import real_dtype
from .._backends.reference.losses import kept_rows, live_rows, times
from .._core import dispatch
from . import _passes, _targets, _vocabulary
from ._layer import Layer
from ._layout import is_on_host, readable
from ._plan import CHUNKS, HOLD, Plan, Sizes
from ._products import Products, runs, scaled


class Gradients(NamedTuple):
    """Those of a `Layer` that are needed."""

    hidden: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


class Held(NamedTuple):
    """The gradient of the logits for an upstream gradient of 1 is `scales[:, None] * matrix`."""

    matrix: Tensor
    scales: Tensor


def is_for_gpu(hidden: Tensor, loss: Loss) -> bool:
    """The Triton back end takes a GPU's path under its interpreter and its simulator too."""
    return not hidden.is_cpu or dispatch.requested(loss.backend) == "triton"


def _of_rows(t: Tensor | None, rows: slice | Tensor | None) -> Any:
    return t if t is None or rows is None or not t.ndim else t[rows]


def _for_rows(loss: Loss, rows: slice | Tensor | None) -> Loss:
    names = "keep", "target", "target_sets", "target_weight", "row_weight"
    return loss._replace(**{name: _of_rows(getattr(loss, name), rows) for name in names})


def _for_classes(loss: Loss, classes: slice) -> Loss:
    target, targets = (None if t is None else t - classes.start for t in (loss.target, loss.target_sets))
    return loss._replace(target=target, target_sets=targets, class_weight=_of_rows(loss.class_weight, classes))


class _Work:
    """One pass of a head over the rows that are `wanted`.

    On the CPU, finding those needs no host sync, so `layer`, `teacher` and `loss` hold no others.
    """

    def __init__(self, layer: Layer, teacher: Layer | None, loss: Loss, plan: Plan, wanted: Tensor | None) -> None:
        self.plan, self.sizes, self.own = plan, Sizes(layer, teacher, loss, plan), layer
        self.products, self.wide = Products(is_for_gpu(layer.hidden, loss)), real_dtype(layer.dtype)
        for name, t in ("hidden", layer.hidden), ("linear_weight", layer.weight):
            readable(name, t)  # It may have been freed since forward.
        like, other = (None if t is None else t.hidden.new_empty(0, dtype=t.dtype) for t in (layer, teacher))
        self.kernels, self.whole_loss = _passes.validate(like, other, loss, "hidden")  # type: ignore[arg-type]
        drops = wanted is not None and not is_for_gpu(layer.hidden, loss) and is_on_host(wanted) and not wanted.all()
        self.index = wanted.nonzero()[:, 0] if wanted is not None and drops else None
        self.loss = _for_rows(self.whole_loss._replace(keep=wanted), self.index)
        self.layer: Any = layer._replace(hidden=_of_rows(layer.hidden, self.index).to(layer.dtype))
        self.teacher = teacher and teacher._replace(hidden=_of_rows(teacher.hidden, self.index).to(teacher.dtype))
        self.count, self.width = len(self.layer.hidden), len(layer.weight)

    def of_all_rows(self, t: Tensor) -> Tensor:
        """Undoes the dropping of rows, with zeros."""
        if self.index is None:
            return t
        return t.new_zeros((len(self.own.hidden), *t.shape[1:])).index_copy_(0, self.index, t)

    def whole_hidden_gradient(self, grad: Tensor) -> Tensor:
        if self.loss.group is not None:
            dist.all_reduce(grad, group=self.loss.group)
        return self.of_all_rows(grad.to(self.own.hidden.dtype))

    def new(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return prefer_huge_pages(self.own.hidden.new_empty(shape, dtype=dtype or self.wide))


class _Logits:
    """Makes a layer's float32 logits for some rows and classes at a time, in one buffer."""

    def __init__(self, layer: Layer, products: Products, room: tuple[int, int] | None) -> None:
        self._layer, self._products = layer, products
        self._buffer = None if room is None else products.new_matrix(layer.hidden, *room, real_dtype(layer.dtype))

    def select(self, classes: slice, casts: bool) -> Tensor:
        _, weight, bias, dtype = self._layer
        self._weight = weight[classes].to(dtype) if casts else weight[classes]
        self._bias = None if bias is None else bias[classes].to(dtype)
        return self._weight

    def of(self, rows: slice, into: Any = None) -> Tensor:
        hidden = self._layer.hidden[rows]
        out = into if self._buffer is None else self._buffer[: len(hidden), : len(self._weight)]
        return self._products.write_logits_(out, hidden, self._weight, self._bias)[None]


class _Tiles:
    """The logits of the layer and of its teacher, as the matrices that the kernels take."""

    def __init__(self, work: _Work, rows: int, classes: int, has_buffer: bool = True) -> None:
        self._own = _Logits(work.layer, work.products, (rows, classes) if has_buffer else None)
        self._other = None if work.teacher is None else _Logits(work.teacher, work.products, (rows, classes))

    def select(self, classes: slice = slice(None), casts: bool = True) -> Tensor:
        """Go on with these classes, and return their part of the weight. With `casts`, it is cast only once."""
        if self._other is not None:
            self._other.select(classes, casts)
        return self._own.select(classes, casts)

    def logits(self, rows: slice, into: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Without a buffer, the layer's own go `into` that matrix."""
        return self._own.of(rows, into), None if self._other is None else self._other.of(rows)


def forward(
    layer: Layer, teacher: Layer | None, loss: Loss, plan: Plan
) -> tuple[Finished, Gradients | None, Held | None]:
    """The results, and what the schedule makes ahead of backward, for an upstream gradient of 1."""
    work = _Work(layer, teacher, loss, plan, kept_rows(loss))
    _passes.check_range(work.whole_loss, work.width)
    stats = work.new(_passes.stat_count(loss), work.count).zero_()
    (chunk_rows, tile_rows), early, held = work.sizes.forward(work.count), None, None
    if plan.schedule == HOLD:
        held = _hold(work, stats, tile_rows)
    elif plan.schedule == CHUNKS:
        early = _by_chunks(work, stats, chunk_rows, tile_rows)
    else:
        tiles = _Tiles(work, tile_rows, work.width)
        tiles.select(casts=not plan.recompute or (plan.needs_weight and teacher is None))  # in the room of dW
        for rows in runs(work.count, tile_rows):
            stats[:, rows] = _passes.stats(work.kernels, *tiles.logits(rows), _for_rows(work.loss, rows)).values
    stats = work.of_all_rows(stats.T).T.contiguous()
    return _passes.finish(work.kernels, Stats(stats), work.whole_loss), early, held


class _EarlyGradient:
    """Turns tiles of logits into their statistics and, while they are at hand, their gradient."""

    def __init__(self, work: _Work, stats: Tensor, tile_rows: int) -> None:
        self._work, self._stats, self._tile_rows = work, stats, tile_rows
        self._tiles = _Tiles(work, tile_rows, work.width, has_buffer=work.layer.dtype is not work.wide)
        self.weight = self._tiles.select()
        self._factors = _passes.finish(work.kernels, Stats(stats), work.loss).factors  # No statistic enters them.
        # Where the gradient is a multiple of the softmax, the pass for the statistics can store its exponentials.
        is_softmax = not work.loss.is_pair and work.loss.spread == 0 and work.loss.target_sets is None
        self._drafts = is_softmax and work.layer.dtype is torch.bfloat16

    def write_(self, matrix: Tensor, chunk: slice) -> Tensor:
        """Fill the `matrix` of these rows, and return its scales.

        A row without a finite gradient holds zeros and has a scale of NaN, so that an upstream gradient of 0 can still
        keep it out of dW.
        """
        work, scales = self._work, self._stats.new_ones(len(matrix))
        for rows in runs(chunk.stop, self._tile_rows, chunk.start):
            loss, own = _for_rows(work.loss, rows), slice(rows.start - chunk.start, rows.stop - chunk.start)
            (logits, other), out = self._tiles.logits(rows, into=matrix[own]), matrix[None, own]
            draft, row_scales = (out, scales[own]) if self._drafts else (None, None)
            self._stats[:, rows] = stats = _passes.stats(work.kernels, logits, other, loss, draft=draft).values
            loss = loss if loss.target_sets is None else _targets.likeliest(loss, stats)
            is_finite = _has_finite_gradient(loss, stats)
            upstream = Upstream(is_finite.to(work.wide))
            _passes.grad(work.kernels, logits, other, loss, stats, self._factors, upstream, out, row_scales)
            scales[own].masked_fill_(~is_finite, math.nan)
        return torch.where(live_rows(_for_rows(work.loss, chunk), Upstream(scales), len(scales)), scales, 0)


def _has_finite_gradient(loss: Loss, stats: Tensor) -> Tensor:
    """A target of probability 0 has an infinite loss, but a finite gradient."""
    is_finite = stats[Stat.LOG_SUM].isfinite() & ~stats[Stat.NLL].isnan()
    if loss.is_pair:
        is_finite &= stats[PairStat.OTHER_LOG_SUM].isfinite()
    return is_finite & stats[PairStat.VALUE].isfinite() if loss.kind == Kind.REVERSE_KL else is_finite


def _hold(work: _Work, stats: Tensor, tile_rows: int) -> Held:
    """The rows that were dropped are at the end of the matrix, whose pages are never touched."""
    matrix = work.products.new_matrix(stats, len(work.own.hidden), work.width, work.layer.dtype)
    scales = _EarlyGradient(work, stats, tile_rows).write_(matrix[: work.count, : work.width], slice(0, work.count))
    return Held(matrix, work.of_all_rows(scales))


def _by_chunks(work: _Work, stats: Tensor, chunk_rows: int, tile_rows: int) -> Gradients:
    plan, products, (hidden, _, _, dtype) = work.plan, work.products, work.layer
    of_hidden = work.new(*hidden.shape, dtype=work.own.hidden.dtype) if plan.needs_hidden else None
    of_weight = work.new(*work.own.weight.shape) if plan.needs_weight else None
    of_bias = work.new(work.width).zero_() if plan.needs_bias else None
    early, buffer = _EarlyGradient(work, stats, tile_rows), products.new_matrix(hidden, chunk_rows, work.width, dtype)
    for rows in runs(work.count, chunk_rows) or [slice(0, 0)]:
        matrix = buffer[: rows.stop - rows.start, : work.width]
        scales = early.write_(matrix, rows)
        if of_hidden is not None:
            of_hidden[rows] = scaled(products.hidden_gradient(matrix, early.weight), scales, of_hidden.dtype, True)
        if of_weight is not None:
            products.add_weight_gradient_(of_weight, matrix, scaled(hidden[rows], scales, dtype), adds=rows.start > 0)
        if of_bias is not None:
            of_bias += products.bias_gradient(matrix, scales)
    return Gradients(None if of_hidden is None else work.whole_hidden_gradient(of_hidden), of_weight, of_bias)


def backward(
    layer: Layer, teacher: Layer | None, loss: Loss, plan: Plan, stats: Tensor, factors: Tensor, held: Held | None,
    upstream: Upstream, may_overwrite: bool,
) -> tuple[Gradients]:  # fmt: skip
    """The gradients, from what forward has `held`, which this may overwrite, or else from new logits."""
    is_opaque = _passes.needs_plain_ops(upstream, stats)
    upstream = upstream if is_opaque else _passes.dense(upstream, real_dtype(layer.dtype))
    wanted = live_rows(loss, upstream, len(layer.hidden)) if held is None and not is_opaque else kept_rows(loss)
    work = _Work(layer, teacher, loss, plan, wanted)
    upstream = Upstream(*[_of_rows(t, work.index) for t in upstream])
    stats, factors = _of_rows(stats.T, work.index).T.to(work.wide), factors.to(work.wide).contiguous()
    if held is not None:
        held = Held(held.matrix[: work.count, : work.width].to(layer.dtype), _of_rows(held.scales, work.index))
    if is_opaque:
        return (_by_plain_ops(work, stats, factors, held, upstream),)
    if held is None:
        return (_from_new_logits(work, stats, factors, upstream),)
    return (_from_held(work, stats, held, upstream, may_overwrite),)


def _scales_for(upstream: Any, held: Held) -> Tensor:
    """A 0 on either side wins, also over a NaN on the other."""
    return torch.where(held.scales == 0, 0, times(upstream, held.scales))


def _from_held(work: _Work, stats: Tensor, held: Held, upstream: Upstream, may_overwrite: bool) -> Gradients:
    plan, products, (hidden, weight, _, dtype), matrix = work.plan, work.products, work.layer, held.matrix
    of_rows: Any = upstream.value
    if work.loss.target_sets is not None:  # A sum of 0 is replaced by a negligible one that the targets can divide by.
        total: Any = _targets.summed(work.loss, upstream).value
        least = _targets.of_counted(work.loss, of_rows).abs().amax(1).nan_to_num(0.0, 0.0) * 2.0**-40
        of_rows, matrix = torch.where(total.abs() < least, least, total), matrix if may_overwrite else matrix.clone()
        is_sound = (held.scales == 1) & (of_rows != 0)
        if matrix.numel():
            _targets.write_entries_(matrix, work.loss._replace(keep=is_sound), stats, upstream, of_rows)
    scales, gradients = _scales_for(of_rows, held), Gradients()
    if plan.needs_hidden:
        of_hidden = scaled(products.hidden_gradient(matrix, weight.to(dtype)), scales, work.own.hidden.dtype, True)
        gradients = Gradients(work.whole_hidden_gradient(of_hidden))
    if plan.needs_weight:
        inputs = scaled(hidden, scales, dtype)
        of_weight = products.add_weight_gradient_(work.new(*weight.shape, dtype=weight.dtype), matrix, inputs, False)
        gradients = gradients._replace(weight=of_weight)
    return gradients._replace(bias=products.bias_gradient(matrix, scales)) if plan.needs_bias else gradients


def _from_new_logits(work: _Work, stats: Tensor, factors: Tensor, upstream: Upstream) -> Gradients:
    of_hidden, of_weight, of_bias = _sum_over_tiles(work, stats, factors, upstream)
    work.layer = None  # Any copy of `hidden` makes room for its rounded gradient.
    of_hidden = None if of_hidden is None else work.whole_hidden_gradient(of_hidden)
    return Gradients(of_hidden, None if of_weight is None else of_weight.to(work.own.weight.dtype), of_bias)


def _sum_over_tiles(work: _Work, stats: Tensor, factors: Tensor, upstream: Upstream) -> Gradients:
    """A gradient that more than one tile adds to is summed in float32. Any other is written once, in its own dtype."""
    plan, products, own, dtype = work.plan, work.products, work.own, work.layer.dtype
    tile_rows, tile_classes = work.sizes.backward(work.count, work.width)
    chunks, blocks = runs(work.count, tile_rows) or [slice(0, 0)], runs(work.width, tile_classes) or [slice(0, 0)]
    hidden_dtype = (
        own.hidden.dtype if len(blocks) == 1 and work.loss.group is None else work.wide
    )  # alike on all shards
    weight_dtype = work.wide if len(blocks) == 1 and len(chunks) > 1 else own.weight.dtype
    of_hidden = work.new(*work.layer.hidden.shape, dtype=hidden_dtype) if plan.needs_hidden else None
    of_weight = work.new(*own.weight.shape, dtype=weight_dtype) if plan.needs_weight else None
    of_bias = work.new(work.width).zero_() if plan.needs_bias else None
    needs_sum = plan.needs_weight and len(chunks) > 1 and weight_dtype is not work.wide
    block_sum = work.new(tile_classes, own.weight.shape[1]) if needs_sum else None

    # A NaN in a row without a gradient would reach dW as 0 * NaN. Such rows are cleared tile by tile, unless that
    # would be repeated for many blocks beside products that are as quick as 16-bit ones.
    live: Any = work.loss.keep if plan.needs_weight and work.index is None else None
    if live is not None and len(blocks) > 1 and dtype is not work.wide:
        work.layer, live = work.layer._replace(hidden=torch.where(live[:, None], work.layer.hidden, 0)), None
    tiles, hidden = _Tiles(work, tile_rows, tile_classes), work.layer.hidden
    buffer = None if dtype is work.wide else products.new_matrix(hidden, tile_rows, tile_classes, dtype)
    known = [
        (stats[:, rows].contiguous(), factors, Upstream(*[_of_rows(t, rows) for t in upstream])) for rows in chunks
    ]

    for classes in blocks:
        weight, loss = tiles.select(classes), _for_classes(work.loss, classes)
        total = _of_rows(of_weight, classes) if block_sum is None else block_sum[: len(weight)]
        for rows, of_rows in zip(chunks, known, strict=True):
            logits, other = tiles.logits(rows)
            out = logits if buffer is None else buffer[None, : logits.shape[1], : len(weight)]
            _passes.grad(work.kernels, logits, other, _for_rows(loss, rows), *of_rows, out)
            if of_hidden is not None:
                products.add_hidden_gradient_(of_hidden[rows], out[0], weight, adds=classes.start > 0)
            if of_weight is not None:
                inputs = hidden[rows] if live is None else torch.where(live[rows, None], hidden[rows], 0)
                products.add_weight_gradient_(total, out[0], inputs, adds=rows.start > 0)
            if of_bias is not None:
                of_bias[classes] += products.bias_gradient(out[0], stats.new_ones(out.shape[1]))
        if of_weight is not None and block_sum is not None:
            of_weight[classes] = total
    return Gradients(of_hidden, of_weight, of_bias)


def _by_plain_ops(work: _Work, stats: Tensor, factors: Tensor, held: Held | None, upstream: Upstream) -> Gradients:
    """For a batch of upstream gradients, which `vmap` cannot write into a buffer. All logits exist at once."""

    def widened(layer: Layer) -> list[Any]:
        return [t if t is None else t.to(layer.dtype).to(real_dtype(layer.dtype)) for t in layer[:3]]

    hidden, weight, bias = widened(work.layer)
    if held is not None and work.loss.target_sets is None:
        grad = _scales_for(upstream.value, held)[:, None] * held.matrix.to(work.wide)  # type: ignore[arg-type]
    else:
        logits, other = F.linear(hidden, weight, bias), work.teacher and F.linear(*widened(work.teacher))
        grad = _passes.grad_by_plain_ops(logits, other, work.loss, stats, factors, upstream).to(work.wide)
    inputs = torch.where(live_rows(work.loss, upstream, work.count)[:, None], hidden, 0)
    of_hidden = work.of_all_rows(_vocabulary.total(grad @ weight, work.loss.group))
    found = of_hidden.to(work.own.hidden.dtype), (grad.t() @ inputs).to(work.own.weight.dtype), grad.sum(0)
    needs = work.plan.needs_hidden, work.plan.needs_weight, work.plan.needs_bias
    return Gradients(*[t if is_needed else None for t, is_needed in zip(found, needs, strict=True)])
