"""`row_grad` and `reduced_loss_grad`: one read and one write of each logit.

The gradient may overwrite the logits, since an element's gradient depends on no other logit. The one-hot term comes
from comparing column numbers, not from a second visit to the target.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..protocol import FACTOR_COUNT, Pair, Rows, Stat, Terms
from .elements import INF, VECTOR_BYTES, address, load, only_if, store, vector_size
from .functions import CURVE_RANGE, LOG2_E, curve, exp
from .pair_loss import pair_loss_grad
from .rows import (
    class_weights,
    kept_targets,
    narrow_pointers,
    narrow_tile,
    peel,
    planned,
    row_offset,
    row_strides,
    shaped,
    shaping_arguments,
    tiling_for,
    wide_segment,
    with_upstream,
)
from .runtime import Kernel, Launch, null

_NLL, _ENTROPY = tl.constexpr(int(Stat.NLL)), tl.constexpr(int(Stat.ENTROPY))


@triton.jit
def _row_terms(
    row: tl.tensor, kept: tl.tensor, rows: tl.tensor, width: tl.tensor, target: tl.tensor, hit: tl.tensor,
    stats: tl.tensor, factors_at: tl.tensor, softmax: tl.tensor, softmax_stride: tl.tensor,
    onehot: tl.tensor, onehot_stride: tl.tensor, uniform: tl.tensor, uniform_stride: tl.tensor,
    entropy: tl.tensor, entropy_stride: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """The `terms` of `_gradient` for each row, and its target or -1.

    For a reduced loss all three terms point at the upstream gradient, and its factors start at `stats[factors_at]`.
    Otherwise `factors_at` is 0. A row that is not kept gets zeros, which make its gradient 0.
    """
    top = tl.load(stats + row, kept, 0.0)
    log_sum = tl.load(stats + rows + row, kept, 0.0)
    factors, is_reduced = stats + factors_at, factors_at != 0
    a = tl.load(softmax + row * softmax_stride, kept, 0.0)
    if is_reduced:
        z = tl.load(factors + 1)
        a = tl.where(kept, a * (tl.load(factors) + z * tl.where(z == 0, 0.0, top + log_sum)), 0.0)
    at_target = tl.zeros_like(a)
    if address(target) != 0:
        hit = tl.where(kept, hit, 0)
        a = tl.where((hit >= 0) & (hit < width), a, float("nan"))
        b = tl.load(onehot + row * onehot_stride, kept, 0.0) * tl.load(factors + 2, is_reduced, 1.0)
        nll = tl.load(stats + _NLL * rows + row, kept, 0.0)
        # `a * p + b`. Where p is nearly 1, a and b cancel first, so that the rest keeps its digits.
        at_target = tl.where(nll < CURVE_RANGE, (a + b) + a * (curve(-nll) - nll), a * exp(-nll) + b)
        hit = tl.where(b == 0, -1, hit)  # the target may lie in another shard, and NLL is then not this class's
    smoothing: tl.tuple = ()
    if uniform is not None:
        smoothing = (tl.load(uniform + row * uniform_stride, kept, 0.0) * tl.load(factors + 3, is_reduced, 1.0),)
    tilt: tl.tuple = ()
    if entropy is not None:
        above_log_sum = tl.load(stats + _ENTROPY * rows + row, kept, 0.0) - log_sum
        tilt = (tl.load(entropy + row * entropy_stride, kept, 0.0), above_log_sum)
    return (top, log_sum * LOG2_E, a, at_target, smoothing, tilt), hit


@triton.jit
def _gradient(
    logits: tl.tensor, first: tl.tensor, i: tl.tensor, mask: tl.tensor, hit: tl.tensor, may_hit: tl.tensor,
    terms: tl.tuple, weight: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The gradient of the columns `first + i`. Where the scalar `may_hit` is false, the target is not looked for."""
    x, slope = shaped(load(logits, mask, -INF), scale, softcap)
    top, log2_sum, softmax, at_target, smoothing, tilt = terms
    p = tl.exp2(tl.fma(x - top, LOG2_E, -log2_sum))
    grad = softmax * p
    if may_hit:
        grad = tl.where(i == hit - first, at_target, grad)
    if len(smoothing) > 0:
        grad += smoothing[0] if weight is None else smoothing[0] * class_weights(weight + first, i, mask)
    if len(tilt) > 0:
        grad -= tilt[0] * p * (tl.maximum(x - top, -1e4) + tilt[1])
    return grad * slope


@Kernel
def narrow_grad_kernel(
    logits: tl.tensor, keep: tl.tensor, target: tl.tensor, weight: tl.tensor, stats: tl.tensor, out: tl.tensor,
    softmax: tl.tensor, onehot: tl.tensor, uniform: tl.tensor, entropy: tl.tensor,
    softmax_stride: tl.int32, onehot_stride: tl.int32, uniform_stride: tl.int32, entropy_stride: tl.int32,
    factors_at: tl.int64, inner: tl.int64, outer_stride: tl.int64, inner_stride: tl.int64,
    rows: tl.int64, width: tl.int64, out_outer_stride: tl.int64, out_inner_stride: tl.int64,
    ignore_index: tl.int64, scale: tl.tensor, softcap: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = narrow_tile(width, ROWS, COLUMNS, VECTOR, THREADS)
    logits = narrow_pointers(logits, row_offset(row, inner, outer_stride, inner_stride), column, VECTOR)
    out = narrow_pointers(out, row_offset(row, inner, out_outer_stride, out_inner_stride), column, VECTOR)
    row = row[None, :, None]
    kept, hit = kept_targets(keep, target, ignore_index, row, rows)
    kept = with_upstream(kept, softmax + row * softmax_stride, factors_at)
    terms, hit = _row_terms(
        row, kept, rows, width, target, hit, stats, factors_at,
        softmax, softmax_stride, onehot, onehot_stride, uniform, uniform_stride, entropy, entropy_stride,
    )  # fmt: skip
    grad = _gradient(
        logits, 0, column, kept & inside, hit.to(tl.int32), address(target) != 0, terms, weight, scale, softcap
    )
    store(out, grad, (row < rows) & inside)


@triton.jit
def _write_body(
    logits: tl.tensor, out: tl.tensor, head: tl.tensor, body: tl.tensor, kept: tl.tensor, hit: tl.tensor,
    terms: tl.tuple, weight: tl.tensor, scale: tl.tensor, softcap: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """`logits` and `out` point at the body, while `hit` and `weight` count from the start of the segment."""
    i = tl.arange(0, TILE)
    for start in range(0, body, TILE):
        first, mask = head + start, i < body - start
        may_hit = (hit >= first) & (hit < first + TILE)
        grad = _gradient(logits + start + i, first, i, only_if(kept, mask), hit, may_hit, terms, weight, scale, softcap)
        store(out + start + i, grad, mask)


@Kernel
def wide_grad_kernel(
    logits: tl.tensor, keep: tl.tensor, target: tl.tensor, weight: tl.tensor, stats: tl.tensor, out: tl.tensor,
    softmax: tl.tensor, onehot: tl.tensor, uniform: tl.tensor, entropy: tl.tensor,
    softmax_stride: tl.int32, onehot_stride: tl.int32, uniform_stride: tl.int32, entropy_stride: tl.int32,
    factors_at: tl.int64, inner: tl.int64, outer_stride: tl.int64, inner_stride: tl.int64,
    rows: tl.int64, width: tl.int64, out_outer_stride: tl.int64, out_inner_stride: tl.int64,
    ignore_index: tl.int64, scale: tl.tensor, softcap: tl.tensor,
    segment: tl.int64, LOADS: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    TILE: tl.constexpr = LOADS * THREADS * vector_size(out.dtype)
    row, first, length = wide_segment(width, segment)
    logits += row_offset(row, inner, outer_stride, inner_stride) + first
    out += row_offset(row, inner, out_outer_stride, out_inner_stride) + first
    if weight is not None:
        weight += first
    kept, hit = kept_targets(keep, target, ignore_index, row, rows)
    kept = with_upstream(kept, softmax + row * softmax_stride, factors_at)
    terms, hit = _row_terms(
        row, kept, rows, width, target, hit, stats, factors_at,
        softmax, softmax_stride, onehot, onehot_stride, uniform, uniform_stride, entropy, entropy_stride,
    )  # fmt: skip
    hit = tl.where((hit >= first) & (hit < first + length), hit - first, -1).to(tl.int32)

    head, body, edge = peel(out, length, THREADS)
    if body < length:
        grad = _gradient(logits + edge, 0, edge, only_if(kept, edge < length), hit, True, terms, weight, scale, softcap)
        store(out + edge, grad, edge < length)
    out = tl.multiple_of(out + head, VECTOR_BYTES)
    if address(logits + head) % VECTOR_BYTES == 0:
        aligned = tl.multiple_of(logits + head, VECTOR_BYTES)
        _write_body(aligned, out, head, body, kept, hit, terms, weight, scale, softcap, TILE)
    else:  # The logits are aligned differently from `out`, as `x[:, :-1]` is at an odd width. Only the stores are wide.
        _write_body(logits + head, out, head, body, kept, hit, terms, weight, scale, softcap, TILE // 2)


class _Pass:
    """The launch that writes a gradient. `term_strides` and `factors_at` are as in `_row_terms`."""

    def __init__(self, rows: Rows, out: Tensor, term_strides: tuple[int, ...], factors_at: int) -> None:
        device, tiling = out.device, tiling_for(rows.logits, out)
        self.write = Launch(
            wide_grad_kernel if tiling.is_wide else narrow_grad_kernel, device, tiling.grid, tiling.warps,
            *term_strides, factors_at, *tiling.layout, *row_strides(out), rows.ignore_index,
            *shaping_arguments(rows), *tiling.tile,
        )  # fmt: skip
        self.nulls = null(torch.bool, device), null(torch.int64, device)
        self.smooths = factors_at == 5 * tiling.rows  # only a loss with label smoothing saves all five statistics

    def run(self, rows: Rows, stats: Tensor, out: Tensor, *terms: Tensor | None) -> None:
        no_keep, no_target = self.nulls
        keep, target = no_keep if rows.keep is None else rows.keep, no_target if rows.target is None else rows.target
        self.write(rows.logits, keep, target, rows.class_weight, stats, out, *terms)


def row_grad(rows: Rows, stats: Tensor, terms: Terms, out: Tensor) -> None:
    if terms.onehot is None:  # it is not read then, and None would be another kernel to compile
        terms = terms._replace(onehot=terms.softmax)
    strides = tuple(0 if term is None else term.ndim for term in terms)  # a 0-d term is a vector of stride 0
    _Pass(rows, out, strides, 0).run(rows, stats, out, *terms)


def _plan_loss(rows: Rows, saved: Tensor, upstream: Tensor, out: Tensor) -> _Pass:
    return _Pass(rows, out, (int(upstream.numel() > 1),) * 4, saved.numel() - FACTOR_COUNT)


def reduced_loss_grad(rows: Rows | Pair, saved: Tensor, upstream: Tensor, out: Tensor) -> None:
    if isinstance(rows, Pair):
        return pair_loss_grad(rows, saved, upstream, out)
    plan = planned(_plan_loss, rows, saved, upstream, out)
    plan.run(rows, saved, out, upstream, upstream, upstream if plan.smooths else None, None)
