"""`loss_finish`: one kernel that merges the segments of rows that were cut, makes each row's loss, and adds them up.

Each program sums the losses of its rows in float64, stores that partial sum and increments an integer counter. The
program that finds itself last adds the partial sums in the order of their programs. So a long sum is spread over the
GPU in a single launch, and the result does not depend on which program was last.

It shares a float32 scratch vector with the pass over the logits. That holds the counter, padded to 8 bytes, then the
summary of each segment if rows are cut, then the partial sums of each program.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..loss_protocol import Factor, Finished, Kind, Loss, Stat, Stats, new_results
from .elements import address, only_if, scalar
from .rows import kept_targets, optional, or_null
from .runtime import Kernel, Own
from .shapes import SHAPES
from .summary import FIELDS, empty, merge_all, merge_pairs, store_stats

HIT, SPREAD, SPREAD_MASS, _Z = (tl.constexpr(int(factor)) for factor in Factor)
_, _, _LOGSUMEXP, NLL, _NLL_SUM, ENTROPY, _IS_TOP1 = (tl.constexpr(int(stat)) for stat in Stat)

_HEADER = tl.constexpr(2)
_RECORD = tl.constexpr(FIELDS.value + 1)  # a summary and the target's logit; even, which aligns the partial sums
_SUMS = tl.constexpr(4)  # of the losses, the z terms, the targets' weights and the rows that are kept
_REDUCTIONS = {"none": 0, "sum": 1, "mean": 2}


@triton.jit
def z_slope(factors: tl.tensor, own: tl.tensor, rows: tl.tensor, kept: tl.tensor) -> tl.tensor:
    """The derivative of the z term by the logsumexp, or 0 without one. `own` points at the rows' first statistic."""
    z = tl.load(factors + _Z)
    return z * tl.load(own + _LOGSUMEXP * rows, only_if(z != 0, kept), 0.0)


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
def _merged(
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
def _is_last(sums: tl.tuple, counter: tl.tensor, partials: tl.tensor) -> tl.tensor:
    """Publish this program's sums, and tell whether those of all others are there."""
    for k in tl.static_range(_SUMS):
        tl.store(partials + k * tl.num_programs(0) + tl.program_id(0), sums[k])
    # The barrier and the release publish these stores before the count rises. The acquire lets the last program see
    # the stores of all others.
    tl.debug_barrier()
    return tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == tl.num_programs(0) - 1


@triton.jit
def _total(partials: tl.tensor, k: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    programs, total = tl.num_programs(0), tl.zeros((TILE,), tl.float64)
    for start in range(0, programs, TILE):
        i = start + tl.arange(0, TILE)
        # Other multiprocessors wrote these during this launch, so the loads must not be served by the L1 cache.
        total += tl.load(partials + k * programs + i, i < programs, 0.0, volatile=True)
    return tl.sum(total, 0)


@triton.jit
def _store_factors(factors: tl.tensor, unit: tl.tuple, share: tl.tensor, z_share: tl.tensor) -> None:
    for k in tl.static_range(len(unit)):
        tl.store(factors + k, (unit[k] * (z_share if k == _Z else share)).to(tl.float32))


@Kernel
def finish_kernel(
    stats: Own, scratch: Own, keep: Own, target: Own, target_weight: Own, row_weight: Own,
    factors: Own, value: Own, z_term: Own, logsumexp: Own, entropy: Own, is_top1: Own,
    z_weight: tl.tensor, mass: tl.tensor, hit: tl.float64, spread: tl.float64,
    rows: tl.int64, segments: tl.int32, ignore_index: tl.int64, has_value: tl.int32, reduction: tl.int32,
    COUNT: tl.constexpr, NLL_SUM: tl.constexpr, TILE: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes TILE whole rows, or one that was cut into segments. With a null `value` it only merges."""
    program = tl.program_id(0).to(tl.int64)
    row, partials = program * TILE + tl.arange(0, TILE), scratch + _HEADER
    exists, kept = row < rows, kept_targets(keep, target, ignore_index, row, rows)[0]
    if TILE == 1:
        records = partials + program * segments * _RECORD
        summary = _merged(records, segments, COUNT, NLL_SUM, THREADS)
        store_stats(summary, tl.load(records + FIELDS), stats, rows, row, kept, COUNT, NLL_SUM)
        tl.debug_barrier()  # The statistics are read back below.
        partials += rows * segments * _RECORD
    if address(value) == 0:
        return

    a, b = scalar(hit, tl.float64), scalar(spread, tl.float64)
    weight = tl.where(kept, optional(target_weight, row, kept, 1.0), 0.0).to(tl.float64)
    own = a * weight * tl.load(stats + NLL * rows + row, only_if(has_value != 0, kept), 0.0).to(tl.float64)
    own += b * tl.load(stats + _NLL_SUM * rows + row, only_if(b != 0, kept), 0.0).to(tl.float64)
    normaliser = tl.load(stats + _LOGSUMEXP * rows + row, exists, 0.0)
    z, z_terms = tl.zeros_like(a), tl.zeros_like(own)
    if z_weight is not None:
        z = scalar(z_weight, tl.float64)
        z_terms = z * normaliser.to(tl.float64) * normaliser.to(tl.float64)
    if address(row_weight) != 0:
        factor = tl.load(row_weight + row, kept, 0.0).to(tl.float64)
        own, z_terms = tl.where(factor == 0, 0.0, own * factor), tl.where(factor == 0, 0.0, z_terms * factor)
    unit = (a, b, b * scalar(mass, tl.float64), 2 * z)

    if reduction == 0:
        tl.store(value + row, (own + z_terms).to(tl.float32), exists)
        tl.store(z_term + row, z_terms.to(tl.float32), only_if(address(z_term) != 0, exists))
        tl.store(logsumexp + row, normaliser, only_if(address(logsumexp) != 0, exists))
        if address(entropy) != 0:
            tl.store(entropy + row, tl.load(stats + ENTROPY * rows + row, exists, 0.0), exists)
            tl.store(is_top1 + row, tl.load(stats + _IS_TOP1 * rows + row, exists, 0.0) > 0, exists)
        if program == 0:
            _store_factors(factors, unit, 1.0, 1.0)
    else:
        sums = tl.sum(own, 0), tl.sum(z_terms, 0), tl.sum(weight, 0), tl.sum(tl.where(kept, 1, 0), 0).to(tl.float64)
        wide_partials = partials.to(tl.pointer_type(tl.float64))
        if _is_last(sums, scratch.to(tl.pointer_type(tl.int32)), wide_partials):
            tl.debug_barrier()
            weights, count = _total(wide_partials, 2, 4 * THREADS), _total(wide_partials, 3, 4 * THREADS)
            share = tl.where(reduction == 1, 1.0, tl.where(weights == 0, 0.0, 1.0 / weights))
            z_share = tl.where(reduction == 1, 1.0, tl.where(count == 0, 0.0, 1.0 / count))
            z_total = _total(wide_partials, 1, 4 * THREADS) * z_share
            tl.store(value, (_total(wide_partials, 0, 4 * THREADS) * share + z_total).to(tl.float32))
            tl.store(z_term, z_total.to(tl.float32), address(z_term) != 0)
            _store_factors(factors, unit, share, z_share)


def new_scratch(stats: Tensor, segments: int) -> Tensor:
    rows = stats.shape[1]
    if segments > 1:
        return stats.new_empty(_HEADER.value + rows * (segments * _RECORD.value + 2 * _SUMS.value))
    return stats.new_empty(_HEADER.value + math.ceil(rows / SHAPES.finish_tile) * 2 * _SUMS.value)


def _launch(stats: Stats, loss: Loss, results: Finished | None) -> None:
    values, scratch, segments = stats
    device, rows, scratch = (
        values.device,
        values.shape[1],
        new_scratch(values, 1).zero_() if scratch is None else scratch,
    )
    _, factors, value, z_term, logsumexp, entropy, is_top1 = results or (None,) * len(Finished._fields)
    finish_kernel.launch(
        device, (rows if segments > 1 else math.ceil(rows / SHAPES.finish_tile), 1), SHAPES.finish_warps,
        values, scratch, or_null(loss.keep, device, torch.bool), or_null(loss.target, device, torch.int64),
        or_null(loss.target_weight, device), or_null(loss.row_weight, device),
        *[or_null(t, device) for t in (factors, value, z_term, logsumexp, entropy)],
        or_null(is_top1, device, torch.bool), loss.z_weight, float(loss.classes) if loss.mass is None else loss.mass,
        *loss.coefficients, rows, segments, loss.ignore_index,
        int(loss.kind > Kind.Z_LOSS), _REDUCTIONS[loss.reduction],
        *((len(values), loss.with_nll_sum, 1) if segments > 1 else (0, False, SHAPES.finish_tile)),
    )  # fmt: skip


def merge_segments(stats: Stats, loss: Loss) -> None:
    _launch(stats, loss, None)


def loss_finish(stats: Stats, loss: Loss) -> Finished:
    _launch(stats, loss, results := new_results(stats.values, loss))
    return results
