"""The saved form of a fused optimizer: PyTorch's layout, with a version, and the noise stream in the first group."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import checks
from ..clip._noise import NoiseStream
from ._storage import Float32Storage

VERSION = 1

_STREAM = "_loaded_noise_stream"  # the key under which a new stream passes through PyTorch's `load_state_dict`


def note_stream(groups: Sequence[dict[str, Any]], stream: NoiseStream | None) -> None:
    """Write the stream into the first group. A distributed checkpoint keeps only the keys that the live groups have."""
    if stream is not None:
        noise = stream.state_dict()
        groups[0].update(noise_key=noise["key"], noise_count=noise["count"])


def take_stream(groups: Sequence[dict[str, Any]]) -> NoiseStream | None:
    """The stream that `Loader.converted` has put into these groups, if any."""
    return groups[0].pop(_STREAM, None) if groups else None


def needs_state(p: Tensor) -> bool:
    return p.requires_grad and not torch.nn.parameter.is_lazy(p)


class Loader(NamedTuple):
    owner: str  # the optimizer's class, for messages
    storage: Float32Storage
    check_group: Callable[[Mapping[str, Any]], None]

    def converted(self, saved: Any, own_groups: Sequence[dict[str, Any]], stream: NoiseStream | None) -> dict[str, Any]:
        """Check a saved state and allocate all of the new one, in a form that PyTorch's base class takes as it is.

        The base class would round the state to each parameter's dtype. It leaves state alone whose key is not one of
        the saved indices, so here the keys are the parameters themselves.
        """
        checks.state(self.owner, saved, VERSION, ("state", "param_groups"))
        checks.instance('the saved "state"', saved["state"], Mapping)
        groups = self._checked_groups(saved["param_groups"], own_groups)
        key, count = groups[0].pop("noise_key", None), groups[0].pop("noise_count", 0)
        if key is not None:
            stream = groups[0][_STREAM] = NoiseStream.from_state({"key": key, "count": count}, replacing=stream)
        note_stream(groups, stream)

        found = []
        for k, (group, own) in enumerate(zip(groups, own_groups, strict=True)):
            for i, (index, p) in enumerate(zip(group["params"], own["params"], strict=True)):
                name = own["param_names"][i] if "param_names" in own else f"param_groups[{k}]['params'][{i}]"
                state = saved["state"].get(index, {})
                checks.instance(f"the saved state of {name}", state, Mapping)
                if state:
                    self.storage.check_saved(self.owner, name, state, p)
                if state or needs_state(p):
                    found.append((p, state))
        made: dict[Any, Any] = {p: self._made_for(p, state) for p, state in found}
        indices = {index for group in groups for index in group["params"]}
        made |= {key: value for key, value in saved["state"].items() if isinstance(key, str) and key not in indices}
        return {"state": made, "param_groups": groups}

    def _made_for(self, p: Tensor, saved: Mapping[str, Any]) -> dict[str, Any]:
        """As in PyTorch, a tensor that a subclass has added to the state goes to the device of its parameter."""
        state = self.storage.made_for(p, saved)
        for key, value in saved.items():
            if state.get(key) is value and isinstance(value, Tensor):
                state[key] = value.to(p.device, copy=True)
        return state

    def _checked_groups(self, saved: Any, own_groups: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        checks.instance('the saved "param_groups"', saved, Sequence)
        for group in saved:
            checks.state(self.owner, group, VERSION, ["params"])
            if not isinstance(group["params"], list | tuple) or not all(
                isinstance(i, int | str) for i in group["params"]
            ):
                raise TypeError('"params" of a saved group must be a list of indices or names')
        sizes = [[len(group["params"]) for group in side] for side in (saved, own_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"the saved state has parameter groups of sizes {sizes[0]}, this optimizer of {sizes[1]}")
        for group in saved:
            self.check_group(group)
        return [dict(group) for group in saved]
