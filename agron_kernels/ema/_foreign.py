"""Converts the saved states of diffusers' `EMAModel` and timm's `ModelEmaV3`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from .._core import checks, modules, torch_compat

_TIMM_PREFIX = "module."


def is_foreign(state: Any) -> bool:
    if not isinstance(state, Mapping) or "shadow" in state:
        return False
    return "shadow_params" in state or any(str(key).startswith(_TIMM_PREFIX) for key in state)


def converted(state: Mapping[str, Any], model: nn.Module, kept: Mapping[str, modules.Slot]) -> dict[str, Any]:
    """A foreign state in our format, with an average for each of the `kept` slots."""
    return (_from_diffusers if "shadow_params" in state else _from_timm)(state, model, kept)


def _from_diffusers(state: Mapping[str, Any], model: nn.Module, kept: Mapping[str, modules.Slot]) -> dict[str, Any]:
    """It lists all parameters, or the trainable ones, in their order and without names. It has no buffers."""
    checks.state("diffusers' EMAModel", state, 1, ["optimization_step"])
    checks.instance("shadow_params", averages := state["shadow_params"], Sequence)
    every = {name: slot.tensor for name, slot in modules.slots(model).items() if not slot.is_buffer}
    trainable = [name for name, parameter in every.items() if parameter.requires_grad]
    if len(averages) not in (len(every), len(trainable)):
        raise ValueError(
            f"shadow_params has {len(averages)} tensors, but the model has {len(every)} parameters, "
            f"of which {len(trainable)} are trainable"
        )
    saved = dict(zip(every if len(averages) == len(every) else trainable, averages, strict=True))
    shadow = {name: saved.get(name, slot.tensor) for name, slot in kept.items()}
    return {"shadow": shadow, "num_updates": state["optimization_step"]}


def _from_timm(state: Mapping[str, Any], model: nn.Module, kept: Mapping[str, modules.Slot]) -> dict[str, Any]:
    """It is the state of a copy of the model. timm keeps no count, so a caller may add "num_updates"."""
    unused = {name for name, _ in modules.all_slots(model)} - set(kept)  # frozen, ignored, or a tied weight's alias
    saved = {_bare_name(str(key)): value for key, value in state.items() if key != "num_updates"}
    shadow = {name: value for name, value in saved.items() if name not in unused and not name.endswith("_extra_state")}
    return {"shadow": shadow} | {key: state[key] for key in ("num_updates",) if key in state}


def _bare_name(key: str) -> str:
    parts = key.removeprefix(_TIMM_PREFIX).split(".")
    return ".".join(part for part in parts if part not in torch_compat.WRAPPED_CHILD_NAMES)
