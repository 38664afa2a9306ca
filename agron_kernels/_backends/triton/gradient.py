"""`loss_grad`: one read and one write of each logit, or next to none where `loss_stats` has left a draft.

The gradient may overwrite the logits, since an element's gradient depends on no other logit. The one-hot term comes
from comparing column numbers, not from a second visit to the target.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..loss_protocol import Loss, Upstream
from .elements import INF, VECTOR_BYTES, address, load, only_if, store, vector_size
from .finish import ENTROPY, HIT, NLL, SPREAD, SPREAD_MASS, z_slope
from .functions import CURVE_RANGE, LOG2_E, curve, exp
from .pairs import pair_grad
from .rows import (
    class_weights,
    draft_shift,
    kept_targets,
    narrow_pointers,
    narrow_tile,
    optional,
    or_null,
    peel,
    row_offset,
    row_strides,
    shaped,
    shaping_arguments,
    tiling_for,
    wide_segment,
)
from .runtime import Kernel, Own

# A draft serves a row whose max lies at most so far above its shift, and whose scale is at least so large. Then the
# products that take the draft and the scale apart stay far from both ends of float32's range.
_DRAFT_REACH, _SMALLEST_SCALE = tl.constexpr(30.0), tl.constexpr(1e-21)


@triton.jit
def _row_terms(
    row: tl.tensor, rows: tl.tensor, width: tl.tensor, keep: tl.tensor, target: tl.tensor, ignore_index: tl.tensor,
    target_weight: tl.tensor, row_weight: tl.tensor, stats: tl.tensor, factors: tl.tensor,
    of_value: tl.tensor, of_logsumexp: tl.tensor, of_entropy: tl.tensor, strides: tl.tensor, SMOOTHS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Whether each row has a gradient, its target or -1, and `reference.losses.terms_of` as `_gradient` takes them.

    Bit k of `strides` is the stride of the k-th upstream gradient. A row without a gradient gets terms of 0.
    """
    kept, hit = kept_targets(keep, target, ignore_index, row, rows)
    weight = optional(row_weight, row, kept, 1.0)
    g = optional(of_value, row * (strides & 1), kept & (weight != 0), 0.0) * weight
    softmax = optional(of_logsumexp, row * (strides >> 1 & 1), kept, 0.0)
    live = (g != 0) | (softmax != 0)
    if of_entropy is not None:
        entropy = tl.load(of_entropy + row * (strides >> 2), kept, 0.0)
        live = live | (entropy != 0)

    top, log_sum = tl.load(stats + row, live, 0.0), tl.load(stats + rows + row, live, 0.0)
    softmax += g * z_slope(factors, stats + row, rows, live)
    at_target = tl.zeros_like(softmax)
    smoothing: tl.tuple = ()
    if SMOOTHS:
        softmax += g * tl.load(factors + SPREAD_MASS)
        smoothing = (-g * tl.load(factors + SPREAD),)
    if address(target) != 0:
        nll = tl.load(stats + NLL * rows + row, live, 0.0)
        pull = g * tl.load(factors + HIT) * optional(target_weight, row, live, 1.0)
        softmax = tl.where(nll == nll, softmax + pull, float("nan"))
        # `softmax * p - pull`. Where p is nearly 1, the two cancel first, so that the rest keeps its digits.
        confident = (softmax - pull) + softmax * (curve(-nll) - nll)
        at_target = tl.where(nll < CURVE_RANGE, confident, softmax * exp(-nll) - pull)
        hit = tl.where((hit >= 0) & (hit < width), hit, -1)
    tilt: tl.tuple = ()
    if of_entropy is not None:
        tilt = (entropy, tl.load(stats + ENTROPY * rows + row, live, 0.0) - log_sum)
    return live, hit, (top, log_sum * LOG2_E, softmax, at_target, smoothing, tilt)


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
    logits: tl.tensor, out: tl.tensor, keep: Own, target: Own, target_weight: Own, row_weight: Own, weight: tl.tensor,
    stats: Own, factors: Own, of_value: Own, of_logsumexp: Own, of_entropy: tl.tensor, strides: tl.int32,
    inner: tl.int64, outer_stride: tl.int64, inner_stride: tl.int64, rows: tl.int64, width: tl.int64,
    out_outer_stride: tl.int64, out_inner_stride: tl.int64,
    ignore_index: tl.int64, scale: tl.tensor, softcap: tl.tensor, SMOOTHS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = narrow_tile(width, ROWS, COLUMNS, VECTOR, THREADS)
    logits = narrow_pointers(logits, row_offset(row, inner, outer_stride, inner_stride), column, VECTOR)
    out = narrow_pointers(out, row_offset(row, inner, out_outer_stride, out_inner_stride), column, VECTOR)
    row = row[None, :, None]
    live, hit, terms = _row_terms(
        row, rows, width, keep, target, ignore_index, target_weight, row_weight, stats, factors,
        of_value, of_logsumexp, of_entropy, strides, SMOOTHS,
    )  # fmt: skip
    grad = _gradient(
        logits, 0, column, live & inside, hit.to(tl.int32), address(target) != 0, terms, weight, scale, softcap
    )
    store(out, grad, (row < rows) & inside)


@triton.jit
def _complete_draft(
    logits: tl.tensor, out: tl.tensor, row_scale: tl.tensor, width: tl.tensor, hit: tl.tensor, terms: tl.tuple,
    scale: tl.tensor, softcap: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Turn a row's draft into its gradient, by a scale for the row and the target's entry. False if it cannot serve."""
    top, log2_sum, softmax, at_target, _, _ = terms
    shift, slope = draft_shift(logits, width, hit, scale, softcap)
    factor = softmax * tl.exp2(tl.fma(shift - top, LOG2_E, -log2_sum))
    serves = (top - shift <= _DRAFT_REACH) & (tl.abs(factor) >= _SMALLEST_SCALE) & (tl.abs(factor) < INF)
    if serves & (tl.program_id(1) == 0):
        tl.store(row_scale, factor)
        store(out + hit, at_target * slope / factor, hit >= 0)
    return serves


@triton.jit
def _write_body(
    logits: tl.tensor, out: tl.tensor, head: tl.tensor, body: tl.tensor, live: tl.tensor, hit: tl.tensor,
    terms: tl.tuple, weight: tl.tensor, scale: tl.tensor, softcap: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """`logits` and `out` point at the body, while `hit` and `weight` count from the start of the segment."""
    i = tl.arange(0, TILE)
    for start in range(0, body, TILE):
        first, mask = head + start, i < body - start
        may_hit = (hit >= first) & (hit < first + TILE)
        grad = _gradient(logits + start + i, first, i, only_if(live, mask), hit, may_hit, terms, weight, scale, softcap)
        store(out + start + i, grad, mask)


@Kernel
def wide_grad_kernel(
    logits: tl.tensor, out: tl.tensor, keep: Own, target: Own, target_weight: Own, row_weight: Own, weight: tl.tensor,
    stats: Own, factors: Own, of_value: Own, of_logsumexp: Own, of_entropy: tl.tensor, strides: tl.int32,
    inner: tl.int64, outer_stride: tl.int64, inner_stride: tl.int64, rows: tl.int64, width: tl.int64,
    out_outer_stride: tl.int64, out_inner_stride: tl.int64,
    ignore_index: tl.int64, scale: tl.tensor, softcap: tl.tensor, SMOOTHS: tl.constexpr,
    row_scales: tl.tensor, segment: tl.int64, LOADS: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    TILE: tl.constexpr = LOADS * THREADS * vector_size(logits.dtype)
    row, first, length = wide_segment(width, segment)
    logits += row_offset(row, inner, outer_stride, inner_stride)
    out += row_offset(row, inner, out_outer_stride, out_inner_stride)
    live, hit, terms = _row_terms(
        row, rows, width, keep, target, ignore_index, target_weight, row_weight, stats, factors,
        of_value, of_logsumexp, of_entropy, strides, SMOOTHS,
    )  # fmt: skip
    if row_scales is not None:
        length = tl.where(_complete_draft(logits, out, row_scales + row, width, hit, terms, scale, softcap), 0, length)
    logits, out = logits + first, out + first
    if weight is not None:
        weight += first
    hit = tl.where((hit >= first) & (hit < first + length), hit - first, -1).to(tl.int32)

    head, body, edge = peel(out, length, THREADS)
    if body < length:
        grad = _gradient(logits + edge, 0, edge, only_if(live, edge < length), hit, True, terms, weight, scale, softcap)
        store(out + edge, grad, edge < length)
    out = tl.multiple_of(out + head, VECTOR_BYTES)
    if address(logits + head) % VECTOR_BYTES == 0:
        aligned = tl.multiple_of(logits + head, VECTOR_BYTES)
        _write_body(aligned, out, head, body, live, hit, terms, weight, scale, softcap, TILE)
    else:  # The logits are aligned differently from `out`, as `x[:, :-1]` is at an odd width. Only the stores are wide.
        _write_body(logits + head, out, head, body, live, hit, terms, weight, scale, softcap, TILE // 2)


def loss_grad(
    logits: Tensor, other: Tensor | None, loss: Loss, stats: Tensor, factors: Tensor, upstream: Upstream, out: Tensor,
    row_scales: Tensor | None = None,
) -> None:  # fmt: skip
    if other is not None:
        return pair_grad(logits, other, loss, stats, factors, upstream, out)
    device, tiling = out.device, tiling_for(logits, out)
    (wide_grad_kernel if tiling.is_wide else narrow_grad_kernel).launch(
        device, tiling.grid, tiling.warps,
        logits, out, or_null(loss.keep, device, torch.bool), or_null(loss.target, device, torch.int64),
        or_null(loss.target_weight, device), or_null(loss.row_weight, device), loss.class_weight, stats, factors,
        or_null(upstream.value, device), or_null(upstream.logsumexp, device), upstream.entropy,
        sum(part.ndim << k for k, part in enumerate(upstream) if part is not None),
        *tiling.layout, *row_strides(out), loss.ignore_index, *shaping_arguments(loss.scale, loss.softcap),
        loss.spread != 0, *((row_scales,) if tiling.is_wide else ()), *tiling.tile,
    )  # fmt: skip
