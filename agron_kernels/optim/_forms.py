"""Which tensors make up the state of one parameter. _backends/reference/storage.py says what their bits mean.

    state_dtype   a slot such as "exp_avg"                               the rest of a 16-bit weight
    "float32"     "exp_avg": float32, or as wide as the parameter        "residual": float32
    "bfloat16"    "exp_avg": bfloat16                                    "residual_int16"
    "int8"        "exp_avg_codes": 8 bits, "exp_avg_scales": float32     "residual_int8"

All lie in the parameter's memory order. Tensors that a plain cast does not convert have different keys, because a
distributed checkpoint casts what it loads. The "step" count is a 0-d float32, as in PyTorch's fused optimizers.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.protocol import BLOCK, compute_dtype
from .._core import checks, distributed
from ._rule import Group, Rule, Slot

State = Mapping[str, Any]

STATE_DTYPES = ("float32", "bfloat16", "int8")
RESIDUALS = {"residual": torch.float32, "residual_int16": torch.int16, "residual_int8": torch.int8}  # in that order

_LEAST_8_BIT_ELEMENTS = 4096  # Smaller tensors, such as biases, are sensitive and save next to nothing.


def codes_key(slot: Slot) -> str:
    return f"{slot.key}_codes"


def scales_key(slot: Slot) -> str:
    return f"{slot.key}_scales"


def codes_dtype(slot: Slot) -> torch.dtype:
    return torch.uint8 if slot.non_negative else torch.int8


def scales_shape(t: Tensor) -> torch.Size:
    return torch.Size((*t.shape[:-1], t.shape[-1] // BLOCK))


def all_keys(rule: Rule) -> list[str]:
    """Every key that a state of this rule can have, apart from "step"."""
    return [key for slot in rule.slots for key in (slot.key, codes_key(slot), scales_key(slot))] + list(RESIDUALS)


def slots_in(rule: Rule, state: State) -> list[Slot]:
    return [slot for slot in rule.slots if state.get(slot.key) is not None or state.get(codes_key(slot)) is not None]


class Form(NamedTuple):
    """The state that a parameter should have."""

    slots: tuple[Slot, ...]
    dtypes: dict[str, torch.dtype]  # by key, apart from "step"

    @classmethod
    def of(cls, rule: Rule, group: Group, p: Tensor, state: State) -> Form:
        slots = rule.slots
        if rule.slots_for is not None:
            slots = rule.slots_for(group, p, [slot.key for slot in slots_in(rule, state)])
        name = checks.choice("state_dtype", group.get("state_dtype", "float32"), STATE_DTYPES)
        if name != "float32" and p.is_complex():
            raise TypeError(f'a complex parameter needs state_dtype="float32", got {name!r}')
        if name == "int8" and not _has_whole_blocks(p):
            name = "bfloat16"

        dtypes: dict[str, torch.dtype] = {}
        for slot in slots:
            if name == "int8":
                dtypes |= {codes_key(slot): codes_dtype(slot), scales_key(slot): torch.float32}
            else:
                dtypes[slot.key] = torch.bfloat16 if name == "bfloat16" else compute_dtype(p.dtype)
        if p.dtype in (torch.bfloat16, torch.float16):
            dtypes.update([list(RESIDUALS.items())[STATE_DTYPES.index(name)]])
        return cls(slots, dtypes)

    def lost(self, rule: Rule, state: State) -> list[str]:
        """The keys without which this state cannot be continued."""
        present = slots_in(rule, state)
        if any(slot not in self.slots for slot in present):  # The parameter changes its algorithm, and starts afresh.
            return []
        keys = [slot.key for slot in self.slots if slot not in present and not slot.optional]
        keys += [scales_key(s) for s in present if state.get(s.key) is None and state.get(scales_key(s)) is None]
        # Only a mean square needs the count, for its bias correction. PyTorch's SGD and Muon keep none.
        needs_count = any(slot.non_negative for slot in self.slots)
        return keys + ["step"] * (needs_count and state.get("step") is None)


def _has_whole_blocks(p: Tensor) -> bool:
    """Blocks run along the last dimension, so that the scales shard like their tensor."""
    width = BLOCK * distributed.last_dimension_shards(p)
    return p.numel() >= _LEAST_8_BIT_ELEMENTS and p.shape[-1] % width == 0 and distributed.local(p).is_contiguous()
