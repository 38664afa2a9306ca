"""`step_`: the optimizer step for any rule of rules.py, in two launches however many parameter groups there are.

The first launch is tiny. It works out each tensor's factors from its group's hyperparameters and its step count, and
writes them into a workspace. The second adjusts the gradients, applies the rule and moves the averages, in one pass.

The second launch also advances the step counts and the counters. Its programs read only the workspace's copies of
those, so there is no race, and an interrupt between the two launches has changed nothing.
"""

from __future__ import annotations

from array import array

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..protocol import Adjustment, Batch, GroupSettings, Step
from .adjust import adjusted, coefficient, is_finite, noise_arguments, open_noise, scaling_arguments
from .blend import lerp
from .elements import address, either, load, only_if, rounded, scalar, store, widen
from .rules import RULES
from .runtime import Kernel, integer_arguments, null, scalar_argument
from .shapes import SHAPES
from .sweep import column, find_chunk, sweep
from .table import ADDRESSES, POSITION, table_of
from .uploads import Destination, settings_cache

_PREPARE_WARPS = 4


@triton.jit
def _hyperparameter(settings: tl.tensor, sources: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A number from the uploaded matrix or, where `sources` has an address, from the user's own tensor."""
    value = tl.load(settings + index, mask, 0).to(tl.float64, bitcast=True)
    source = tl.load(sources + index, only_if(address(sources) != 0, mask), 0)
    is_double = (source & 1) != 0  # no tensor has an odd address, so that bit is free to tell the dtype
    is_single = (source != 0) & ((source & 1) == 0)
    single = tl.load(source.to(tl.pointer_type(tl.float32)), is_single, 0.0)
    double = tl.load((source - 1).to(tl.pointer_type(tl.float64)), is_double, 0.0)
    return tl.where(is_double, double, tl.where(is_single, single.to(tl.float64), value))


@Kernel
def prepare_step_kernel(
    records: tl.tensor, entries: tl.int32, settings: tl.tensor, groups_at: tl.int32, sources: tl.tensor,
    noise_step: tl.int64, noise_step_tensor: tl.tensor, workspace: tl.tensor,
    PREPARE: tl.constexpr, SLOTS: tl.constexpr, SETTINGS: tl.constexpr, FACTORS: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    """`settings` holds the matrix of hyperparameters and, from `groups_at` on, the group of each position.

    The workspace gets the noise stream's step, and then for each position its new step count and its factors.
    """
    COUNT: tl.constexpr = ADDRESSES + 4 + SLOTS  # the last field of a record
    i = tl.program_id(0) * THREADS + tl.arange(0, THREADS)
    record, mask = records + i * (COUNT + 1), i < entries
    position = tl.load(record + POSITION, mask, 0)
    first = tl.load(settings + groups_at + position, mask, 0) * SETTINGS
    own: tl.tuple = ()
    for k in tl.static_range(SETTINGS):
        own += (_hyperparameter(settings, sources, first + k, mask),)
    t = tl.load(tl.load(record + COUNT, mask, 0).to(tl.pointer_type(tl.float32)), mask, 0.0).to(tl.float64) + 1
    factors = PREPARE(t, own)
    tl.static_assert(len(factors) == FACTORS, "`factors` in RULES is not the number that `prepare` returns")

    out = workspace + 1 + position * (1 + len(factors))
    tl.store(out, t.to(tl.float32), mask)
    for k in tl.static_range(len(factors)):
        tl.store(out + 1 + k, factors[k].to(tl.float32), mask)
    if tl.program_id(0) == 0:
        tl.store(workspace.to(tl.pointer_type(tl.uint32)), either(noise_step, noise_step_tensor, tl.uint32))


@triton.jit
def _load_weights(param: tl.tensor, residual: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The master weights. A 16-bit weight has a float32 residual that keeps what rounding lost."""
    p = load(param, mask)
    if param.dtype.element_ty != tl.float32:
        master = p + load(residual, mask)
        p = tl.where(widen(rounded(master, param.dtype.element_ty)) == p, master, p)  # else it has been overwritten
    return p


@triton.jit
def _store_weights(param: tl.tensor, residual: tl.tensor, master: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Returns the weights as the model now sees them."""
    stored = rounded(master, param.dtype.element_ty)
    tl.store(param, stored, mask)
    if param.dtype.element_ty != tl.float32:
        store(residual, master - widen(stored), mask)
    return widen(stored)


@triton.jit
def _step_tile(
    pointers: tl.tuple, mask: tl.tensor, start: tl.tensor, operands: tl.tuple, carried: tl.tuple,
    UPDATE: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    LAST: tl.constexpr = len(pointers) - 1
    grad, param, slots, residual, average = (
        pointers[0],
        pointers[1],
        pointers[2 : LAST - 1],
        pointers[LAST - 1],
        pointers[LAST],
    )
    scaling, noise, factors, ema_weight = operands
    averaging = only_if(ema_weight != 0, mask)

    # All loads come first, because the compiler may not move one above a store.
    g, p, state = load(grad, mask), _load_weights(param, residual, mask), [load(slot, mask) for slot in slots]
    old_average = load(average, only_if(ema_weight != 1, averaging))
    delta, state = UPDATE(adjusted(g, start, scaling, None, noise), p, state, factors)
    stored = _store_weights(param, residual, p - delta, mask)
    for k in tl.static_range(len(slots)):
        store(slots[k], state[k], mask)
    store(average, lerp(old_average, stored, ema_weight), averaging)
    return carried


@triton.jit
def _advance(counter: tl.tensor) -> None:
    if address(counter) != 0:
        tl.store(counter, tl.load(counter) + 1)


@Kernel
def step_kernel(
    items: tl.tensor, records: tl.tensor, first: tl.int32, chunk: tl.int32,
    norm: tl.tensor, max_norm: tl.tensor, scale: tl.float64, scale_tensor: tl.tensor,
    std: tl.tensor, key: tl.int64, key_tensor: tl.tensor, first_position: tl.int64, starts: tl.tensor,
    workspace: tl.tensor, ema_weight: tl.tensor, counter: tl.tensor, other_counter: tl.tensor,
    UPDATE: tl.constexpr, SLOTS: tl.constexpr, FACTORS: tl.constexpr,
    GRAD: tl.constexpr, PARAM: tl.constexpr, TILE: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    if is_finite(norm):
        record, offset, length = find_chunk(items, records, first, chunk)
        columns: tl.tuple = (column(record, 0, GRAD), column(record, 1, PARAM))
        for k in tl.static_range(2, 4 + SLOTS):
            columns += (column(record, k, tl.float32),)
        prepared = workspace + 1 + tl.load(record + POSITION) * (1 + FACTORS)
        factors: tl.tuple = ()
        for k in tl.static_range(FACTORS):
            factors += (tl.load(prepared + 1 + k),)

        noise_step = (0, workspace.to(tl.pointer_type(tl.uint32)))
        noise, lead = open_noise(record, offset, std, (key, key_tensor), noise_step, first_position, starts)
        weight = tl.where(address(columns[3 + SLOTS]) == 0, 0.0, scalar(ema_weight))
        operands = (coefficient(norm, max_norm, scale, scale_tensor), noise, factors, weight)
        sweep(_step_tile, [pointer + offset for pointer in columns], length, operands, (), TILE, THREADS, lead, UPDATE)

        if offset == 0:
            tl.store(column(record, 4 + SLOTS, tl.float32), tl.load(prepared))
        if first + tl.program_id(0) == 0:
            _advance(counter)
            _advance(other_counter)


def _sources(settings: GroupSettings, to: Destination) -> tuple[Tensor, list[Tensor]]:
    """The addresses of the hyperparameters that are tensors, and those tensors, to be kept until the launch."""
    words, held = array("q", bytes(len(settings.values))), []
    for index, tensor in settings.tensors.items():
        held.append(tensor if tensor.dtype is torch.float32 else tensor.double())
        words[index] = held[-1].data_ptr() + (held[-1].dtype is torch.float64)
    return settings_cache.uploaded(words.tobytes(), to).words, held


def step_(batch: Batch, adjustment: Adjustment, step: Step) -> None:
    table, device, noise = table_of(batch), batch.device, adjustment.noise
    rule, slots, settings = RULES[step.rule], len(batch.columns) - 4, step.settings
    workspace = table.items.new_empty(1 + len(batch.columns[0]) * (1 + rule.factors), dtype=torch.float32)
    absent = null(torch.int64, device)
    sources, _held = _sources(settings, table.destination) if settings.tensors else (absent, [])
    prepare_step_kernel.launch(
        device, (-(-table.entries // (32 * _PREPARE_WARPS)), 1), _PREPARE_WARPS,
        table.records, table.entries,
        settings_cache.uploaded(settings.values + settings.group_of, table.destination).words,
        len(settings.values) // 8, sources, *integer_arguments(0 if noise is None else noise.step), workspace,
        rule.prepare, slots, len(settings.names), rule.factors,
    )  # fmt: skip
    counter, other_counter = (*step.counters, absent, absent)[:2]
    table.launch(
        step_kernel, SHAPES.step_warps, SHAPES.step_tile, 2,
        *scaling_arguments(adjustment), *noise_arguments(noise, table),
        workspace, scalar_argument(step.ema_weight), counter, other_counter, rule.update, slots, rule.factors,
    )  # fmt: skip
