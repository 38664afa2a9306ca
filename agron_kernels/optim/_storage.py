"""How an optimizer keeps the state of one parameter.

A rule says which slots there are, and a storage says how they lie in memory. The kernels' side of a storage is
`Float32Storage` in csrc/cpu/step_kernel.h and the loads and stores in _backends/triton/step.py.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import TUNED_DTYPES, compute_dtype
from .._core import checks, distributed, memory
from ._rule import Slot

State = Mapping[str, Any]

_SIXTEEN_BITS = (torch.bfloat16, torch.float16)
_NONE, _FLOAT32 = -1, TUNED_DTYPES.index(torch.float32)  # dtype codes of the extension's tables


class Float32Storage:
    """Each slot is a float32 tensor in the parameter's memory order (float64 for a float64 parameter).

    A 16-bit parameter also has a float32 "residual", which keeps what rounding loses. Parameter plus residual is its
    master weight. The "step" count is a 0-d float32 on the parameter's device, as in PyTorch's fused optimizers.

    Attributes:
        keys: of the tensors that have the parameter's shape, in the order in which the kernels take them.
    """

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._slots, self._slot_keys = slots, [slot.key for slot in slots]
        self.keys = (*self._slot_keys, "residual")

    @torch.no_grad()
    def made_for(self, p: Tensor, old: State) -> dict[str, Tensor]:
        """A new state that fits `p`, with copies of whatever `old` has."""
        if p.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph would reset the optimizer's state on every replay; take a step first")
        state = {"step": torch.zeros((), dtype=torch.float32, device=p.device)}
        if "step" in old:
            state["step"].copy_(torch.as_tensor(old["step"], device=getattr(old["step"], "device", "cpu")).reshape(()))
        for key in self.keys if p.dtype in _SIXTEEN_BITS else self._slot_keys:
            state[key] = torch.zeros_like(p, dtype=compute_dtype(p.dtype))
            if old.get(key) is not None and old[key].shape == p.shape:
                state[key].copy_(distributed.distributed_like(p, old[key]))
        return state

    def suits_kernels(self, codes: Sequence[int]) -> bool:
        """Whether the kernels take an entry whose parameter, slots and residual have these dtype codes."""
        param, *slots, residual = codes
        return slots.count(_FLOAT32) == len(slots) and residual == (_NONE if param == _FLOAT32 else _FLOAT32)

    def fits(self, name: str, state: State, p: Tensor) -> bool:
        """False for a state that `made_for` must renew: an empty one, or one whose parameter was moved or cast.

        Raises for a state that has lost information.
        """
        if not state:
            return False
        if lost := [key for key in (*self._slot_keys, "step") if state.get(key) is None]:
            raise ValueError(f"the state of {name} lacks {lost[0]!r}; clear it to start afresh")
        for key in self.keys:
            checks.instance(f"{key} of {name}", state.get(key), Tensor, optional=True)
        step, shard, first = state["step"], distributed.local(p), distributed.local(state[self.keys[0]])
        if not isinstance(step, Tensor) or (step.dtype, step.numel(), step.device) != (torch.float32, 1, p.device):
            return False
        memory.check_storage(f"the step count of {name}", step)
        if (state.get("residual") is not None) != (p.dtype in _SIXTEEN_BITS):
            return False
        if any(state[key].element_size() < 4 for key in self.keys if state.get(key) is not None):
            raise TypeError(f"the state of {name} was cast to 16 bits, but must be float32")
        if first.shape != shard.shape:  # state that has been learned is never dropped, so the step will raise
            return bool(step > 0)
        return not memory.is_dense(shard) or memory.same_order(first, shard)

    def check_saved(self, owner: str, name: str, state: State, p: Tensor) -> None:
        """Refuse a saved state that does not fit `p`, or that would turn its weights into NaN."""
        checks.state(f"{owner} for {name}", state, 1, ("step", *self._slot_keys))
        tensors = {f"{key} of {name}": state[key] for key in self.keys if key in state}
        for what, value in tensors.items():
            _check_values(what, value, p)
        shapes = {what: value.shape for what, value in tensors.items()}
        checks.same_shapes("the saved state", dict.fromkeys(shapes, p.shape), shapes)
        for slot in self._slots:
            values = distributed.local(state[slot.key])
            if slot.non_negative and not values.is_meta and values.numel() and _real(values).min() < 0:
                raise ValueError(f"{slot.key} of {name} holds a negative value")

        step = state["step"]
        if isinstance(step, Tensor) and not (step.is_meta and p.is_meta):
            if step.numel() != 1 or step.is_meta or step.layout is not torch.strided:
                raise ValueError(f"the step count of {name} must be one number")
            step = step.item()
        if not isinstance(step, Tensor):
            checks.number(f"the step count of {name}", step, checks.NON_NEGATIVE)


def _real(values: Tensor) -> Tensor:
    return torch.view_as_real(values) if values.is_complex() else values


def _check_values(what: str, value: Any, p: Tensor) -> None:
    checks.instance(what, value, Tensor)
    if value.layout is not torch.strided or value.is_nested or (value.is_meta and not p.is_meta):
        raise TypeError(f"{what} must be a dense tensor that holds values")
    if value.is_complex() != p.is_complex() or not (value.is_floating_point() or value.is_complex()):
        raise TypeError(f"{what} is {value.dtype}, but its parameter is {p.dtype}")
    values = distributed.local(value)
    memory.check_storage(what, values)
    if not values.is_meta and values.numel() and math.isnan(_real(values).max()):
        raise ValueError(f"{what} holds NaN")
