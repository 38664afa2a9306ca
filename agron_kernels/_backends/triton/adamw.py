"""`adamw_`: adjustment, moments, update and average in one pass.

A small launch goes first, to advance the step counts and turn them into bias corrections. In the main kernel, the
program that advanced a count would race with the tensor's other programs, and an empty tensor has no program at all.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..protocol import AdamWStep, Adjustment, Batch
from .adjust import adjusted, coefficient, is_finite, open_noise, table_and_arguments
from .blend import lerp
from .elements import address, load, only_if, rounded, scalar, store, widen
from .runtime import THREADS, kernel, launch, scalar_argument
from .sweep import column, find_chunk, sweep
from .table import ADDRESSES, ROW, table_of

TILE = tl.constexpr(1024)


@triton.jit
def _bias(beta: tl.tensor, t: tl.tensor) -> tl.tensor:
    """1 - beta ** t, in float64: at 0.999 and t = 1, float32 would keep four digits."""
    return 1 - tl.exp(t * tl.log(scalar(beta, tl.float64)))


@kernel
def advance_steps_kernel(
    table: tl.tensor, first_record: tl.int32, records: tl.int32, norm: tl.tensor, corrections: tl.tensor,
    beta1: tl.float64, beta2: tl.float64,
) -> None:  # fmt: skip
    i = tl.program_id(0) * THREADS + tl.arange(0, THREADS)
    mask = only_if(is_finite(norm), i < records)
    record = table + first_record + i * (ADDRESSES + 1)
    count = tl.load(record + ADDRESSES, mask, 0).to(tl.pointer_type(tl.float32))
    t = tl.load(count, mask, 0.0).to(tl.float64) + 1
    tl.store(count, t.to(tl.float32), mask)
    corrections += 2 * tl.load(record + ROW, mask, 0)
    tl.store(corrections, (1 / _bias(beta1, t)).to(tl.float32), mask)
    tl.store(corrections + 1, (1 / tl.sqrt(_bias(beta2, t))).to(tl.float32), mask)


@triton.jit
def _step_tile(
    pointers: tl.tuple, mask: tl.tensor, start: tl.tensor, operands: tl.tuple, state: tl.tuple, VECTOR: tl.constexpr
) -> tl.tuple:
    grad, param, exp_avg, exp_avg_sq, residual, average = pointers
    factors, noise, rates, step_size, root_correction, eps, decay, ema_weight = operands
    rate1, beta2, rate2 = rates
    COMPENSATED: tl.constexpr = param.dtype.element_ty != tl.float32
    averaging = only_if(ema_weight != 0, mask)

    # All loads come first: the compiler may not move one above a store.
    g, p, m, v = load(grad, mask), load(param, mask), load(exp_avg, mask), load(exp_avg_sq, mask)
    old_average = load(average, only_if(ema_weight != 1, averaging))
    if COMPENSATED:
        exact = p + load(residual, mask)
        p = tl.where(widen(rounded(exact, param.dtype.element_ty)) == p, exact, p)

    g = adjusted(g, start, factors, None, noise)
    m = tl.fma(rate1, g - m, m)
    v = tl.fma(rate2 * g, g, beta2 * v)
    p -= tl.fma(decay, p, step_size * m / tl.fma(tl.sqrt_rn(v), root_correction, eps))
    stored = rounded(p, param.dtype.element_ty)

    tl.store(param, stored, mask)
    store(exp_avg, m, mask)
    store(exp_avg_sq, v, mask)
    if COMPENSATED:
        store(residual, p - widen(stored), mask)
    store(average, lerp(old_average, widen(stored), ema_weight), averaging)
    return state


@kernel
def adamw_kernel(
    table: tl.tensor, first: tl.int32, chunk: tl.int32, norm: tl.tensor, max_norm: tl.tensor, scale: tl.tensor,
    std: tl.tensor, key: tl.tensor, count: tl.tensor, first_position: tl.int64, corrections: tl.tensor,
    lr: tl.tensor, rate1: tl.float32, beta2: tl.float32, rate2: tl.float32, eps: tl.float32, weight_decay: tl.float32,
    ema_weight: tl.tensor, GRAD: tl.constexpr, PARAM: tl.constexpr,
) -> None:  # fmt: skip
    if is_finite(norm):
        record, offset, length = find_chunk(table, first, chunk)
        grad, param = column(record, 0, GRAD), column(record, 1, PARAM)
        exp_avg, exp_avg_sq = column(record, 2, tl.float32), column(record, 3, tl.float32)
        residual, average = column(record, 4, tl.float32), column(record, 5, tl.float32)
        columns = [pointer + offset for pointer in (grad, param, exp_avg, exp_avg_sq, residual, average)]

        noise, lead = open_noise(record, offset, std, key, count, first_position)
        corrections += 2 * tl.load(record + ROW)
        rate = scalar(lr)
        operands = (
            coefficient(norm, max_norm, scale),
            noise,
            (rate1, beta2, rate2),
            rate * tl.load(corrections),
            tl.load(corrections + 1),
            eps,
            rate * weight_decay,
            tl.where(address(average) == 0, 0.0, scalar(ema_weight)),
        )
        sweep(_step_tile, columns, length, operands, (), TILE, lead)


def adamw_(batch: Batch, steps: Batch, adjustment: Adjustment, step: AdamWStep) -> None:
    counts = table_of(steps)
    if not counts.records:
        return
    beta1, beta2 = float(step.beta1), float(step.beta2)
    table, arguments = table_and_arguments(batch, adjustment)
    corrections = torch.empty(len(batch.columns[0]), 2, dtype=torch.float32, device=batch.device)
    grid = (-(-counts.records // THREADS.value),)
    launch(
        advance_steps_kernel, batch.device, grid,
        counts.words, counts.chunks, counts.records, adjustment.norm, corrections, beta1, beta2,
    )  # fmt: skip
    table.launch(
        adamw_kernel, *arguments, corrections, scalar_argument(step.lr), 1 - beta1, beta2, 1 - beta2,
        float(step.eps), float(step.weight_decay), scalar_argument(step.ema_weight),
    )  # fmt: skip
