"""The small launch before an optimizer's pass, which works out all that the elements of a tensor share.

Its results go into a float32 workspace: a header, and then a line for each position. The pass reads only those, never
the step counts and counters that it advances. So there is no race, and an interrupt between the two changes nothing.
"""

from __future__ import annotations

import functools
import struct
from array import array
from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..protocol import FRAME_SETTINGS, MOST_AVERAGES, Adjustment, Batch, Step
from .adjust import coefficient, is_finite, scaling_arguments
from .elements import address, either, only_if, split_factor
from .rules import RULES
from .runtime import Kernel, Own, integer_arguments, null
from .storage import first_dither
from .table import ADDRESSES, POSITION, Table
from .uploads import Destination, settings_cache

# The header of the workspace, and the fields of a line. The rule's own factors follow the last of those.
IS_TAKEN, NOISE_STEP, EMA_WEIGHTS = map(tl.constexpr, range(3))
HEADER = tl.constexpr(2 + MOST_AVERAGES)
COUNT, DITHER, SIGN, COEFFICIENT, FACTORS = map(tl.constexpr, (0, 1, 2, 3, 5))

# The uploaded settings are the addresses of the counters, the EMA weights, the matrix and the group of each position.
COUNTERS = tl.constexpr(MOST_AVERAGES + 1)
_MATRIX = tl.constexpr(2 * MOST_AVERAGES + 1)
_FRAME_SETTINGS = tl.constexpr(len(FRAME_SETTINGS))

_WARPS = 4
_NUMBERS = frozenset({float, int})


@triton.jit
def _setting(settings: tl.tensor, sources: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """An uploaded number or, where `sources` has an address, the number in the user's own tensor."""
    value = tl.load(settings + index, mask, 0).to(tl.float64, bitcast=True)
    source = tl.load(sources + index, only_if(address(sources) != 0, mask), 0)
    is_double = (source & 1) != 0  # no tensor has an odd address, so that bit is free to tell the dtype
    is_single = (source != 0) & ((source & 1) == 0)
    single = tl.load(source.to(tl.pointer_type(tl.float32)), is_single, 0.0)
    double = tl.load((source - 1).to(tl.pointer_type(tl.float64)), is_double, 0.0)
    return tl.where(is_double, double, tl.where(is_single, single.to(tl.float64), value))


@triton.jit
def _or_one(numbers: tl.tensor, position: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(numbers + position, only_if(address(numbers) != 0, mask), 1.0).to(tl.float64)


@Kernel
def prepare_step_kernel(
    records: Own, entries: tl.int32, record_words: tl.int32, columns: tl.int32,
    settings: Own, groups_at: tl.int32, sources: Own,
    norm: tl.tensor, max_norm: tl.tensor, scale: tl.float64, scale_tensor: tl.tensor, clip_factors: Own,
    norms: Own, noise_step: tl.int64, noise_step_tensor: tl.tensor, workspace: Own,
    PREPARE: tl.constexpr, SETTINGS: tl.constexpr, RULE_FACTORS: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0) * THREADS + tl.arange(0, THREADS)
    record, mask = records + i * record_words, i < entries
    position = tl.load(record + POSITION, mask, 0)
    first = _MATRIX + tl.load(settings + groups_at + position, mask, 0) * SETTINGS
    own: tl.tuple = ()
    for k in tl.static_range(_FRAME_SETTINGS, SETTINGS):
        own += (_setting(settings, sources, first + k, mask),)
    count = tl.load(record + ADDRESSES + columns, mask, 0).to(tl.pointer_type(tl.float32))
    t = tl.load(count, mask, 0.0).to(tl.float64) + 1
    factors = PREPARE(t, own)
    tl.static_assert(len(factors) == RULE_FACTORS, "`factors` in RULES is not the number that `prepare` returns")
    sign = tl.where(tl.load(settings + first, mask, 0) != 0, -1.0, 1.0)
    value = coefficient(norm, max_norm, scale, scale_tensor) * _or_one(clip_factors, position, mask)

    line = workspace + HEADER + position * (FACTORS + RULE_FACTORS)
    frame = (t, first_dither(t.to(tl.float32), position).to(tl.float32, bitcast=True), sign)
    weight_norm, direction_norm = _or_one(norms, 2 * position, mask), _or_one(norms, 2 * position + 1, mask)
    adapts = (factors[2] != 0) & (weight_norm > 0) & (direction_norm > 0)
    rate = factors[0] * tl.where(adapts, weight_norm / direction_norm, 1.0)
    fields = frame + split_factor(sign * value) + (rate,) + factors[1:]
    for k in tl.static_range(len(fields)):
        tl.store(line + k, fields[k].to(tl.float32), mask)
    if tl.program_id(0) == 0:
        tl.store(workspace + IS_TAKEN, tl.where(is_finite(norm), 1.0, 0.0))
        noise_count = either(noise_step, noise_step_tensor, tl.uint32)
        tl.store(workspace + NOISE_STEP, noise_count.to(tl.float32, bitcast=True))
        is_weight = i < HEADER - EMA_WEIGHTS
        weights = _setting(settings, sources, COUNTERS + i, is_weight)
        tl.store(workspace + EMA_WEIGHTS + i, weights.to(tl.float32), is_weight)


def _sources(tensors: Mapping[int, Tensor], length: int, to: Destination) -> tuple[Tensor, list[Tensor]]:
    """The addresses of the settings that are tensors, and those tensors, to be kept until the launch."""
    words, held = array("q", bytes(length)), []
    for index, tensor in tensors.items():
        held.append(tensor if tensor.dtype is torch.float32 else tensor.double())
        words[index] = held[-1].data_ptr() + (held[-1].dtype is torch.float64)
    return settings_cache.uploaded(words.tobytes(), to).words, held


@functools.cache
def _head(counters: int, weights: int) -> struct.Struct:
    """Packs the settings before the matrix. Unused places get 0."""
    return struct.Struct(f"{counters}q{8 * (COUNTERS.value - counters)}x{weights}d{8 * (MOST_AVERAGES - weights)}x")


def prepare(batch: Batch, table: Table, adjustment: Adjustment, step: Step, workspace: Tensor) -> Tensor:
    """Fill the workspace. Returns the uploaded settings."""
    name, (names, values, tensors, group_of), _, weights, counters, _, norms = step
    device, rule, noise = batch.device, RULES[name], adjustment.noise
    sources, has_tensors = null(torch.int64, device), tensors or not _NUMBERS.issuperset(map(type, weights))
    if has_tensors:
        tensors = {_MATRIX.value + i: tensor for i, tensor in tensors.items()}
        tensors |= {i: weight for i, weight in enumerate(weights, COUNTERS.value) if isinstance(weight, Tensor)}
        weights = [0.0 if isinstance(weight, Tensor) else weight for weight in weights]
    numbers = _head(len(counters), len(weights)).pack(*map(Tensor.data_ptr, counters), *weights) + values
    settings = settings_cache.uploaded(numbers + group_of, table.destination).words
    if has_tensors:
        sources, _held = _sources(tensors, len(numbers), table.destination)
    prepare_step_kernel.launch(
        device, (-(-table.entries // (32 * _WARPS)), 1), _WARPS,
        table.records, table.entries, table.record_words, len(batch.columns), settings, len(numbers) // 8, sources,
        *scaling_arguments(adjustment, device), null(torch.float64, device) if norms is None else norms,
        *integer_arguments(0 if noise is None else noise.step), workspace,
        rule.prepare, len(names), rule.factors,
    )  # fmt: skip
    return settings
