"""The state that `AdamW` keeps for one parameter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import TUNED_DTYPES, compute_dtype
from .._core import checks, distributed, memory

MOMENTS = ("exp_avg", "exp_avg_sq")
_COMPENSATED = (torch.bfloat16, torch.float16)


def fits(state: Mapping[str, Any], p: Tensor) -> bool:
    """False for an empty state, and once the model has been moved or cast, or the step count has."""
    step = state.get("step")
    counts = isinstance(step, Tensor) and (step.dtype, step.numel(), step.device) == (torch.float32, 1, p.device)
    return counts and ("residual" in state) == (p.dtype in _COMPENSATED)


def codes_fit(grad: int, param: int, exp_avg: int, exp_avg_sq: int, residual: int, average: int) -> bool:
    """Whether the kernels take a row with these dtype codes of `Batch.layout`."""
    none, single = -1, TUNED_DTYPES.index(torch.float32)
    wanted_residual = none if param == single else single
    return exp_avg == exp_avg_sq == single and residual == wanted_residual and average in (none, single)


def fits_layout(state: Mapping[str, Any], p: Tensor) -> bool:
    """False once the parameter has another memory order, or was resized before its first step."""
    moment, shard = distributed.local(state["exp_avg"]), distributed.local(p)
    if moment.shape != shard.shape:
        return bool(state["step"] > 0)  # moments that have been learned are not dropped: the step raises
    return not memory.is_dense(shard) or memory.same_order(moment, shard)


def check(name: str, state: Mapping[str, Any], p: Tensor) -> None:
    checks.state(f"AdamW for {name}", state, 1, ("step", *MOMENTS))
    shapes = {f"{key} of {name}": state[key].shape for key in (*MOMENTS, "residual") if key in state}
    checks.same_shapes("the saved state", dict.fromkeys(shapes, p.shape), shapes)


@torch.no_grad()
def made_for(p: Tensor, old: Mapping[str, Any]) -> dict[str, Tensor]:
    """A state that fits `p`, in its memory order, with copies of whatever `old` has."""
    state = {"step": torch.zeros((), dtype=torch.float32, device=p.device)}
    if "step" in old:
        state["step"].copy_(torch.as_tensor(old["step"]))
    for key in (*MOMENTS, "residual") if p.dtype in _COMPENSATED else MOMENTS:
        state[key] = torch.zeros_like(p, dtype=compute_dtype(p.dtype))
        if key in old and old[key].shape == p.shape:
            state[key].copy_(distributed.distributed_like(p, old[key]))
    return state
