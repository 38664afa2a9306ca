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
from .._core import atomic, checks, distributed, memory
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
        if not slots:
            raise ValueError("a rule needs at least one slot, from which a state's shape and memory order are told")
        self._slot_keys = [slot.key for slot in slots]
        self._non_negative = {slot.key for slot in slots if slot.non_negative}
        self.keys = (*self._slot_keys, "residual")

    def made_for(self, p: Tensor, old: State) -> dict[str, Any]:
        """A new state that fits `p`, with copies of what `old` has. Keys that a user has added keep their values."""
        added = {key: value for key, value in old.items() if key != "step" and key not in self.keys}
        if not torch.is_inference_mode_enabled():
            return atomic.without_grad(self._allocate, p, old) | added
        with torch.inference_mode(False), torch.no_grad():  # Later steps could not write to an inference tensor.
            return self._allocate(p, old) | added

    def _allocate(self, p: Tensor, old: State) -> dict[str, Tensor]:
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
        present = [key for key in self.keys if key in state]
        for key in present:
            _check_values(f"{key} of {name}", state[key], p, non_negative=key in self._non_negative)
        shapes = {f"{key} of {name}": state[key].shape for key in present}
        checks.same_shapes("the saved state", dict.fromkeys(shapes, p.shape), shapes)

        step = state["step"]
        if isinstance(step, Tensor) and not (step.is_meta and p.is_meta):
            if step.numel() != 1 or step.is_meta or step.layout is not torch.strided:
                raise ValueError(f"the step count of {name} must be one number")
            step = step.item()
        if not isinstance(step, Tensor):
            checks.number(f"the step count of {name}", step, checks.NON_NEGATIVE)


def _real(values: Tensor) -> Tensor:
    return torch.view_as_real(values) if values.is_complex() else values


def _check_values(what: str, value: Any, p: Tensor, non_negative: bool) -> None:
    checks.instance(what, value, Tensor)
    if value.layout is not torch.strided or value.is_nested or (value.is_meta and not p.is_meta):
        raise TypeError(f"{what} must be a dense tensor that holds values")
    if value.is_complex() != p.is_complex() or not (value.is_floating_point() or value.is_complex()):
        raise TypeError(f"{what} is {value.dtype}, but its parameter is {p.dtype}")
    values = distributed.local(value)
    memory.check_storage(what, values)
    if values.is_meta or not values.numel():
        return
    low, high = (bound.item() for bound in torch.aminmax(_real(values).detach()))
    if math.isnan(high):
        raise ValueError(f"{what} holds NaN")
    if non_negative and low < 0:
        raise ValueError(f"{what} holds a negative value")
    # A sum of squares may overflow in a healthy run. It is a divisor, so that only stops its element from moving.
    if not non_negative and (math.isinf(low) or math.isinf(high)):
        raise ValueError(f"{what} holds an infinity")
