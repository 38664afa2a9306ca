"""The kernels that follow the pass over the logits. One merges the segments of rows that were cut, and adds up a loss.
The other makes the loss of each row, where that is not to be added up.

In the first, each program sums the losses of its rows in float64, stores that partial sum and increments an integer
counter. The program that finds itself last adds the partial sums in the order of their programs. So a long sum is
spread over the GPU in a single launch, and the result does not depend on which program was last.

It shares a float32 scratch vector with the pass. That holds the counter, padded to 8 bytes, then the summary of each
segment if rows are cut, then the partial sums of each program.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl

from ..protocol import ReducedLoss, Rows, Stat
from .elements import address, scalar
from .rows import Tiling, is_kept
from .runtime import Kernel, Launch, Own
from .shapes import SHAPES
from .summary import FIELDS, empty, merge_all, merge_pairs, store_stats

_HEADER = tl.constexpr(2)
_RECORD = tl.constexpr(FIELDS.value + 1)  # a summary and the target's logit; even, which aligns the partial sums
_SUMS = tl.constexpr(3)  # cross-entropy, the squared logsumexps and the number of rows that are kept
_ENTROPY, _IS_TOP1 = tl.constexpr(int(Stat.ENTROPY)), tl.constexpr(int(Stat.IS_TOP1))


@triton.jit
def clear_counter(scratch: tl.tensor) -> None:
    """The kernel before this one calls this, which saves a launch. `scratch` is null if nothing follows."""
    if (tl.program_id(0) == 0) & (address(scratch) != 0):
        tl.store(scratch, 0.0)


@triton.jit
def store_segment(scratch: tl.tensor, number: tl.tensor, summary: tl.tuple, picked: tl.tensor) -> None:
    record = scratch + _HEADER + number * _RECORD
    for field in tl.static_range(FIELDS):
        tl.store(record + field, summary[field])
    tl.store(record + FIELDS, picked)


@triton.jit
def _merge_segments(
    records: tl.tensor, segments: tl.tensor, COUNT: tl.constexpr, NLL_SUM: tl.constexpr, THREADS: tl.constexpr
) -> tl.tuple:
    """The summary of the row whose records start here."""
    summaries = empty(THREADS)
    for start in range(0, segments, THREADS):
        i = start + tl.arange(0, THREADS)
        found: tl.tuple = ()
        for field in tl.static_range(FIELDS):
            found += (tl.load(records + i * _RECORD + field, i < segments, empty(THREADS)[field]),)
        summaries = merge_pairs(summaries, found, COUNT, NLL_SUM)
    return merge_all(summaries, COUNT, NLL_SUM)


@triton.jit
def _load_stats(
    stats: tl.tensor, rows: tl.tensor, row: tl.tensor, COUNT: tl.constexpr, NLL_SUM: tl.constexpr
) -> tl.tuple:
    """What `store_stats` returned for these rows."""
    logsumexp = tl.load(stats + 2 * rows + row, row < rows, 0.0)
    nll = tl.load(stats + 3 * rows + row, row < rows, 0.0) if COUNT > 3 else tl.zeros_like(logsumexp)
    return logsumexp, nll, tl.load(stats + 4 * rows + row, row < rows, 0.0) if NLL_SUM else tl.zeros_like(nll)


@triton.jit
def _summands(
    logsumexp: tl.tensor, nll: tl.tensor, nll_sum: tl.tensor, kept: tl.tensor, hit: tl.tensor, spread: tl.tensor
) -> tl.tuple:
    """What rows add to each of the sums."""
    wide = logsumexp.to(tl.float64)
    return hit * nll.to(tl.float64) + spread * nll_sum.to(tl.float64), wide * wide, tl.where(kept, 1, 0).to(tl.float64)


@triton.jit
def _sum_of_programs(partials: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    programs = tl.num_programs(0)
    first, second, third = tl.zeros((TILE,), tl.float64), tl.zeros((TILE,), tl.float64), tl.zeros((TILE,), tl.float64)
    for start in range(0, programs, TILE):
        i = start + tl.arange(0, TILE)
        # Other multiprocessors wrote these during this launch, so the loads must not be served by the L1 cache.
        first += tl.load(partials + i, i < programs, 0.0, volatile=True)
        second += tl.load(partials + programs + i, i < programs, 0.0, volatile=True)
        third += tl.load(partials + 2 * programs + i, i < programs, 0.0, volatile=True)
    return tl.sum(first, 0), tl.sum(second, 0), tl.sum(third, 0)


@triton.jit
def _store_loss(
    sums: tl.tuple, loss: tl.tensor, z_term: tl.tensor, factors: tl.tensor, HAS_TARGET: tl.constexpr, mean: tl.tensor,
    hit: tl.tensor, spread: tl.tensor, z_weight: tl.tensor,
) -> None:  # fmt: skip
    """Store the loss, its z term unless that pointer is null, and the factors in the order of `Factor`."""
    cross_entropy, squares, kept = sums
    share = 1.0 / tl.where((mean != 0) & (kept > 1), kept, 1.0)
    z, z_factor = tl.zeros_like(share), tl.zeros_like(share)
    if z_weight is not None:
        weight = scalar(z_weight, tl.float64) * share
        z, z_factor = weight * squares, 2 * weight
    tl.store(loss, (cross_entropy * share + z).to(tl.float32))
    if address(z_term) != 0:
        tl.store(z_term, z.to(tl.float32))
    tl.store(factors, (share * (1.0 if HAS_TARGET else 0.0)).to(tl.float32))
    tl.store(factors + 1, z_factor.to(tl.float32))
    tl.store(factors + 2, (-hit * share).to(tl.float32))
    tl.store(factors + 3, (-spread * share).to(tl.float32))


@Kernel
def finish_kernel(
    keep: tl.tensor, target: tl.tensor, stats: tl.tensor, scratch: tl.tensor,
    loss: tl.tensor, z_term: tl.tensor, z_weight: tl.tensor,
    rows: tl.int64, segments: tl.int32, ignore_index: tl.int64, factors_at: tl.int64,
    mean: tl.int32, hit: tl.float32, spread: tl.float32,
    COUNT: tl.constexpr, NLL_SUM: tl.constexpr, TILE: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one row that was cut into segments, or TILE whole rows. With a null `loss` it only merges.

    The loss of a row is `hit * NLL + spread * NLL_SUM + z_weight * LOGSUMEXP ** 2`.
    """
    program = tl.program_id(0).to(tl.int64)
    wide_hit, wide_spread = scalar(hit, tl.float64), scalar(spread, tl.float64)
    partials = scratch + _HEADER
    if segments > 1:
        records = partials + program * segments * _RECORD
        partials += rows * segments * _RECORD
        is_row_kept = is_kept(keep, target, ignore_index, program, rows)
        summary = _merge_segments(records, segments, COUNT, NLL_SUM, THREADS)
        stored = store_stats(summary, tl.load(records + FIELDS), stats, rows, program, is_row_kept, COUNT, NLL_SUM)
        sums = _summands(stored[0], stored[1], stored[2], is_row_kept, wide_hit, wide_spread)
    else:
        row = program * TILE + tl.arange(0, TILE)
        logsumexp, nll, nll_sum = _load_stats(stats, rows, row, COUNT, NLL_SUM)
        kept = is_kept(keep, target, ignore_index, row, rows)
        each = _summands(logsumexp, nll, nll_sum, kept, wide_hit, wide_spread)
        sums = tl.sum(each[0], 0), tl.sum(each[1], 0), tl.sum(each[2], 0)

    if address(loss) != 0:
        wide_partials = partials.to(tl.pointer_type(tl.float64))
        for i in tl.static_range(_SUMS):
            tl.store(wide_partials + i * tl.num_programs(0) + program, sums[i])
        # The barrier and the release publish these stores before the count rises. The acquire lets the last program
        # see the stores of all others.
        tl.debug_barrier()
        finished = tl.atomic_add(scratch.to(tl.pointer_type(tl.int32)), 1, sem="acq_rel", scope="gpu")
        if finished == tl.num_programs(0) - 1:
            tl.debug_barrier()
            totals = _sum_of_programs(wide_partials, 4 * THREADS)
            _store_loss(totals, loss, z_term, stats + factors_at, COUNT > 3, mean, wide_hit, wide_spread, z_weight)


def plan_finish(
    rows: Rows, tiling: Tiling, count: int, with_nll_sum: bool, loss: ReducedLoss, factors_at: int
) -> tuple[Launch, int]:
    """The launch, which takes the arguments up to `z_weight`, and the length of its scratch vector."""
    segments, tile, smoothing = tiling.grid[1], SHAPES.finish_tile, loss.label_smoothing
    programs, records = (tiling.rows, tiling.rows * segments) if segments > 1 else (math.ceil(tiling.rows / tile), 0)
    launch = Launch(
        finish_kernel, rows.logits.device, (programs, 1), SHAPES.finish_warps,
        tiling.rows, segments, rows.ignore_index, factors_at,
        int(loss.mean), 1.0 - smoothing, smoothing / rows.logits.shape[-1], count, with_nll_sum, tile,
    )  # fmt: skip
    return launch, _HEADER.value + records * _RECORD.value + programs * 2 * _SUMS.value


@Kernel
def each_kernel(
    stats: Own, values: Own, entropy: Own, logsumexp: Own, is_top1: Own,
    rows: tl.int64, softmax: tl.float32, hit: tl.float32, spread: tl.float32, z_weight: tl.tensor,
    COUNT: tl.constexpr, NLL_SUM: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    """Stores the loss of each row, and the factors. Where there are all statistics, it also copies those of tokens."""
    row = tl.program_id(0).to(tl.int64) * THREADS + tl.arange(0, THREADS)
    own, nll, nll_sum = _load_stats(stats, rows, row, COUNT, NLL_SUM)
    value, square, _ = _summands(own, nll, nll_sum, row < rows, scalar(hit, tl.float64), scalar(spread, tl.float64))
    z_factor = tl.zeros((), tl.float32)
    if z_weight is not None:
        value, z_factor = value + scalar(z_weight, tl.float64) * square, 2 * scalar(z_weight)
    tl.store(values + row, value.to(tl.float32), row < rows)
    if COUNT > _IS_TOP1:
        tl.store(entropy + row, tl.load(stats + _ENTROPY * rows + row, row < rows), row < rows)
        tl.store(logsumexp + row, own, row < rows)
        tl.store(is_top1 + row, tl.load(stats + _IS_TOP1 * rows + row, row < rows, 0.0) > 0, row < rows)
    if tl.program_id(0) == 0:
        factors = (scalar(softmax), z_factor, -scalar(hit), -scalar(spread))
        for k in tl.static_range(len(factors)):
            tl.store(stats + COUNT * rows + k, factors[k])


def plan_each(rows: Rows, tiling: Tiling, count: int, with_nll_sum: bool, loss: ReducedLoss) -> Launch:
    """The launch, which takes the arguments up to `is_top1`."""
    sign, smoothing, warps = -1.0 if loss.of_tokens else 1.0, loss.label_smoothing, SHAPES.finish_warps
    return Launch(
        each_kernel, rows.logits.device, (math.ceil(tiling.rows / (32 * warps)), 1), warps,
        tiling.rows, 0.0 if rows.target is None else sign, sign * (1.0 - smoothing), smoothing / rows.logits.shape[-1],
        loss.z_weight, count, with_nll_sum,
    )  # fmt: skip
