"""An optimizer's pass over its tensors, for any rule of rules.py: the step itself, or a preview of its directions.

There is one launch for each combination of dtypes, however many parameter groups there are. step_factors.py has the
small launch that comes first.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..protocol import Adjustment, Batch, Step
from .adjust import adjusted, noise_arguments, open_noise
from .blend import lerp
from .elements import address, by_thread, load, only_if, store
from .rules import RULES
from .runtime import Kernel, Own
from .shapes import SHAPES
from .step_factors import (
    COEFFICIENT,
    COUNT,
    COUNTERS,
    DITHER,
    EMA_WEIGHTS,
    FACTORS,
    HEADER,
    IS_TAKEN,
    NOISE_STEP,
    SIGN,
    prepare,
)
from .storage import BLOCK, GOLDEN_RATIO, load_slot, load_weights, store_slot, store_weights
from .sweep import column, find_chunk, find_entry, sweep
from .table import POSITION, table_of

_STEP, _DIRECTIONS, _NORMS = map(tl.constexpr, range(3))  # what a pass makes


@triton.jit
def _direction(
    pointers: tl.tuple, mask: tl.tensor, start: tl.tensor, operands: tl.tuple, DIRECTION: tl.constexpr
) -> tl.tuple:
    """The master weights of a tile, their direction and their new state.

    `pointers` are those of the gradient, the parameter, its residual, the slots, any direction and the averages.
    """
    scaling, noise, factors, scales, length = operands[:5]
    g, p = load(pointers[0], mask), load_weights(pointers[1], pointers[2], mask)
    state: tl.tuple = ()
    for k in tl.static_range(len(scales)):
        state += (load_slot(pointers[3 + k], mask, scales[k] + start // BLOCK, (length - start) // BLOCK),)
    u, state = DIRECTION(adjusted(g, start, scaling, None, noise), p, state, factors)
    return p, u, state


@triton.jit
def _step_tile(
    pointers: tl.tuple, mask: tl.tensor, start: tl.tensor, operands: tl.tuple, carried: tl.tuple,
    DIRECTION: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    factors, scales, length, first_dither, ema_weights = operands[2:]
    AVERAGES: tl.constexpr = len(pointers) - len(ema_weights)

    # All loads come first, because the compiler may not move one above a store.
    old: tl.tuple = ()
    for k in tl.static_range(len(ema_weights)):
        old += (load(pointers[AVERAGES + k], only_if((ema_weights[k] != 0) & (ema_weights[k] != 1), mask)),)
    p, u, state = _direction(pointers, mask, start, operands, DIRECTION)
    if 3 + len(scales) < AVERAGES:
        u = load(pointers[AVERAGES - 1], mask)

    dither = first_dither + (start + tl.arange(0, mask.shape[0])).to(tl.uint32) * GOLDEN_RATIO
    stored = store_weights(pointers[1], pointers[2], p - tl.fma(factors[1], p, factors[0] * u), mask, dither)
    for k in tl.static_range(len(ema_weights)):
        store(pointers[AVERAGES + k], lerp(old[k], stored, ema_weights[k]), only_if(ema_weights[k] != 0, mask))
    for k in tl.static_range(len(scales)):
        blocks = (length - start) // BLOCK
        store_slot(pointers[3 + k], state[k], mask, scales[k] + start // BLOCK, blocks, dither, k == 0)
    return carried


@triton.jit
def _write_directions(
    pointers: tl.tuple, mask: tl.tensor, start: tl.tensor, operands: tl.tuple, carried: tl.tuple,
    DIRECTION: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    store(pointers[len(pointers) - 1], _direction(pointers, mask, start, operands, DIRECTION)[1], mask)
    return carried


@triton.jit
def _add_squares(
    pointers: tl.tuple, mask: tl.tensor, start: tl.tensor, operands: tl.tuple, carried: tl.tuple,
    DIRECTION: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The squares are float64, where none overflows or underflows."""
    p, u, _ = _direction(pointers, mask, start, operands, DIRECTION)
    p = by_thread(p, VECTOR, THREADS).to(tl.float64)
    u = by_thread(tl.where(mask, u, 0.0), VECTOR, THREADS).to(tl.float64)
    return carried[0] + tl.sum(p * p, 1), carried[1] + tl.sum(u * u, 1)


@triton.jit
def _advance(settings: tl.tensor) -> None:
    for k in tl.static_range(COUNTERS):
        counter = tl.load(settings + k).to(tl.pointer_type(tl.int64))
        if address(counter) != 0:
            tl.atomic_add(counter, 1, sem="relaxed")


@Kernel
def step_kernel(
    items: Own, records: Own, first: tl.int32, chunk: tl.int32,
    std: tl.tensor, key: tl.int64, key_tensor: tl.tensor, first_position: tl.int64, starts: tl.tensor,
    workspace: Own, settings: Own, sums: tl.tensor,
    MAKES: tl.constexpr, DIRECTION: tl.constexpr, RULE_FACTORS: tl.constexpr, AVERAGES: tl.constexpr,
    GRAD: tl.constexpr, PARAM: tl.constexpr, SLOT_0: tl.constexpr, SLOT_1: tl.constexpr, SLOT_2: tl.constexpr,
    RESIDUAL: tl.constexpr, GIVEN: tl.constexpr, SLOTS: tl.constexpr, TYPED: tl.constexpr,
    TILE: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    """GRAD to GIVEN are the dtypes of the columns, with None for one that these entries lack. GIVEN is the direction's.

    A record has SLOTS columns for slots, and TYPED columns before the averages.
    """
    if tl.load(workspace + IS_TAKEN) != 0:
        record, offset, length = find_chunk(items, records, first, chunk)
        param = column(record, 1, PARAM)
        residual = param if RESIDUAL is None else column(record, 2 + SLOTS, RESIDUAL)
        columns: tl.tuple = (column(record, 0, GRAD), param, residual)
        scales: tl.tuple = ()
        for k in tl.static_range(SLOTS):
            if (SLOT_0 if k == 0 else SLOT_1 if k == 1 else SLOT_2) is not None:
                slot = column(record, 2 + k, SLOT_0 if k == 0 else SLOT_1 if k == 1 else SLOT_2)
                columns += (slot,)
                if slot.dtype.element_ty.is_floating():
                    scales += (workspace,)  # it is never read
                else:
                    scales += (column(record, TYPED + AVERAGES + 1 + k, tl.float32) + offset // BLOCK,)
        if GIVEN is not None:
            columns += (column(record, 3 + SLOTS, GIVEN),)

        line = workspace + HEADER + tl.load(record + POSITION) * (FACTORS + RULE_FACTORS)
        factors: tl.tuple = ()
        for k in tl.static_range(RULE_FACTORS):
            factors += (tl.load(line + FACTORS + k),)
        noise_step = (0, (workspace + NOISE_STEP).to(tl.pointer_type(tl.uint32)))
        noise, lead = open_noise(record, offset, std, (key, key_tensor), noise_step, first_position, starts)
        if std is not None:
            noise = (noise[0] * tl.load(line + SIGN), noise[1])
        scaling = (tl.load(line + COEFFICIENT), tl.load(line + COEFFICIENT + 1))
        operands: tl.tuple = (scaling, noise, factors, scales, length)
        GRAIN: tl.constexpr = _grain(SLOT_0, SLOT_2, RESIDUAL)

        if MAKES == _STEP:
            ema_weights: tl.tuple = ()
            for k in tl.static_range(AVERAGES):
                average = column(record, TYPED + k, tl.float32)
                columns += (average,)
                ema_weights += (tl.where(address(average) == 0, 0.0, tl.load(workspace + EMA_WEIGHTS + k)),)
            dither = tl.load(line + DITHER).to(tl.uint32, bitcast=True) + offset.to(tl.uint32) * GOLDEN_RATIO
            operands += (dither, ema_weights)
            chunks = [c + offset for c in columns]
            sweep(_step_tile, chunks, length, operands, (), TILE, THREADS, lead, DIRECTION, GRAIN)
            if offset == 0:
                tl.store(column(record, TYPED + AVERAGES, tl.float32), tl.load(line + COUNT))
            if first + tl.program_id(0) == 0:
                _advance(settings)
        elif MAKES == _DIRECTIONS:
            chunks = [c + offset for c in columns]
            sweep(_write_directions, chunks, length, operands, (), TILE, THREADS, lead, DIRECTION, GRAIN)
        else:
            chunks, zeros = [c + offset for c in columns], tl.zeros((THREADS,), tl.float64)
            own = sweep(_add_squares, chunks, length, operands, (zeros, zeros), TILE, THREADS, lead, DIRECTION, GRAIN)
            for k in tl.static_range(2):
                tl.store(sums + 2 * (first + tl.program_id(0)) + k, tl.sum(own[k], 0))


@triton.constexpr_function
def _grain(*dtypes: Any) -> int:
    """So many elements are whole 16-byte vectors in each column."""
    return 16 if any(dtype is not None and dtype.primitive_bitwidth == 8 for dtype in dtypes) else 8


@Kernel
def entry_norms_kernel(
    items: Own, records: Own, record_words: tl.int32, chunks: tl.int32, sums: Own, out: Own,
    THREADS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program adds up the two sums of squares that the chunks of one entry have, and stores their roots."""
    entry = tl.program_id(0)
    position, first, count = find_entry(items, chunks, records + entry * record_words, entry)
    totals, which = tl.zeros((THREADS, 2), tl.float64), tl.arange(0, 2)
    for start in range(0, count, THREADS):
        i = start + tl.arange(0, THREADS)[:, None]
        totals += tl.load(sums + 2 * (first + i) + which[None, :], i < count, 0.0)
    tl.store(out + 2 * position + which, tl.sqrt(tl.sum(totals, 0)))


def _kernel_dtypes(dtypes: tuple[Any, ...], slots: int) -> tuple[Any, ...]:
    """A kernel's arguments from GRAD to TYPED."""
    padded = (*dtypes[: 2 + slots], *[None] * (3 - slots), *dtypes[2 + slots :], None)
    return *padded[:7], slots, len(dtypes)


def _run(makes: int, batch: Batch, adjustment: Adjustment, step: Step, sums: Tensor | None = None) -> None:
    table, rule, device = table_of(batch), RULES[step.rule], batch.device
    size = HEADER.value + len(batch.columns[0]) * (FACTORS.value + rule.factors)
    workspace = table.borrow(size, torch.float32)
    settings = prepare(batch, table, adjustment, step, workspace)
    arguments = (
        table.chunk, *noise_arguments(adjustment.noise, table), workspace, settings, sums,
        makes, rule.direction, rule.factors, len(step.ema_weights),
    )  # fmt: skip
    for first, chunks, dtypes, has_codes in table.groups[batch.typed]:
        if makes != _DIRECTIONS.value or dtypes[-1] is not None:
            step_kernel.launch(
                device, (chunks, 1), SHAPES.step_warps,
                table.items, table.records, first, *arguments, *_kernel_dtypes(dtypes, step.slots),
                SHAPES.step_tile * (2 if has_codes else 1),  # a thread needs 16 codes for one wide access
            )  # fmt: skip
    table.spare[size, torch.float32] = workspace


def step_(batch: Batch, adjustment: Adjustment, step: Step) -> None:
    _run(_STEP.value, batch, adjustment, step)


def directions_(batch: Batch, adjustment: Adjustment, step: Step) -> None:
    _run(_DIRECTIONS.value, batch, adjustment, step)


def direction_norms(batch: Batch, adjustment: Adjustment, step: Step, out: Tensor) -> None:
    table = table_of(batch)
    sums = out.new_empty(2 * table.chunks)
    _run(_NORMS.value, batch, adjustment, step, sums)
    entry_norms_kernel.launch(
        batch.device, (table.entries, 1), 1, table.items, table.records, table.record_words, table.chunks, sums, out
    )
