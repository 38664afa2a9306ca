"""Exponential moving averages of weights."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._backends.protocol import Column, Scalar, compute_dtype, widest_dtype
from .._core import checks, dispatch, distributed, modules
from .._core.scalars import place, widen
from ._averages import Averaging, is_averaged

_STATE_VERSION = 1
_WARMUPS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "exponential": lambda decay, t: decay * -torch.expm1(t / -2000),
    "ratio": lambda decay, t: ((1 + t) / (10 + t)).clamp(max=decay),
    "power": lambda decay, t: (1 - (1 + t) ** (-2 / 3)).clamp(max=decay),
    # At decay 1 the quotient is 0 / 0, and its limit is the plain mean.
    "debias": lambda decay, t: 1 - torch.where(decay**t == 1, 1 / t, (1 - decay) / (1 - decay**t)),
}


class EMA:
    """A float32 moving average of a model's parameters and persistent buffers.

    Args:
        decay: the weight of the old average, in [0, 1].
        warmup: "exponential", "ratio", "power", "debias", or a function `(decay, t) -> decay` of a 0-d float64
            tensor `t`, which is 1 at the first update.
        update_every: only every this many calls of `update()` is an update.
        buffers: "copy" them, "average" the floating-point ones, or "ignore" them.
        device: where the shadow lives; by default beside each tensor.

    Attributes:
        shadow: the averages by name, without the prefixes of DDP and torch.compile.
        num_updates: a 0-d int64 tensor beside the shadow.
    """

    def __init__(
        self,
        model: nn.Module,
        decay: Scalar = 0.999,
        *,
        warmup: str | Callable[[Any, Tensor], Scalar] | None = None,
        update_every: int = 1,
        buffers: str = "copy",
        device: torch.device | str | None = None,
        backend: str | None = None,
    ) -> None:
        checks.instance("model", model, nn.Module)
        checks.choice("buffers", buffers, ("copy", "average", "ignore"))
        dispatch.requested(backend)
        self.decay = checks.scalar("decay", decay, checks.UNIT)
        self._warmup = warmup if warmup is None or callable(warmup) else checks.choice("warmup", warmup, _WARMUPS)
        self._update_every = checks.integer("update_every", update_every, 1)
        self._buffers, self._backend, self._fetch = buffers, backend, device is not None
        self._model = model
        self._find_slots()
        self._swaps = 0
        self.shadow = {name: _shadow_of(name, tensor, device) for name, tensor in self._live().items()}
        if not self.shadow:
            raise ValueError("model has no parameter or buffer to average")
        self.num_updates = torch.zeros((), dtype=torch.int64, device=next(iter(self.shadow.values())).device)
        self._calls_since_update = torch.zeros_like(self.num_updates)

    def update(self) -> None:
        """Move the shadow towards the model. Call it after each optimizer step."""
        self._prepare(self._live())()

    def copy_to(self, model: nn.Module) -> None:
        """Overwrite the weights of this model, or of one like it, with the averages."""
        checks.instance("model", model, nn.Module)
        _copy("the shadow", _tensors(self._slots_of(model), modules.fully_sharded(model)), self.shadow)

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        """Give the model the averages inside the block. Its own weights return bit for bit, also on an error."""
        live = self._live()
        backup = {name: t.detach().to(self.shadow[name].device, copy=True) for name, t in live.items()}
        _copy("the shadow", live, self.shadow)
        self._swaps += 1
        try:
            yield
        finally:
            self._swaps -= 1
            _copy("the backup", self._live(), backup)

    def state_dict(self) -> dict[str, Any]:
        """The live tensors, not copies, as in `nn.Module.state_dict`."""
        return {
            "version": _STATE_VERSION,
            "shadow": dict(self.shadow),
            "num_updates": self.num_updates,
            "calls_since_update": self._calls_since_update,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a saved state. Without a warm-up, `{"shadow": {...}}` alone is enough."""
        checks.state("EMA", state, _STATE_VERSION, ["shadow"] if self._warmup is None else ["shadow", "num_updates"])
        checks.instance("shadow", state["shadow"], Mapping)
        updates, calls = (_count(key, state.get(key, 0)) for key in ("num_updates", "calls_since_update"))
        _copy("the saved shadow", self.shadow, state["shadow"])
        self.num_updates.fill_(updates)
        self._calls_since_update.fill_(calls % self._update_every)

    def _slots_of(self, model: nn.Module) -> dict[str, modules.Slot]:
        return {n: s for n, s in modules.slots(model).items() if not (s.is_buffer and self._buffers == "ignore")}

    def _find_slots(self) -> None:
        self._slots, self._sharded_modules = self._slots_of(self._model), modules.fully_sharded(self._model)
        self._outline = modules.Outline(self._model)

    def _live(self) -> dict[str, Tensor]:
        if not self._outline.holds():  # a submodule was replaced
            shapes = {name: table[key].shape for name, (table, key, _) in self._slots_of(self._model).items()}
            checks.same_shapes("the changed model", {name: t.shape for name, t in self.shadow.items()}, shapes)
            self._find_slots()
        return _tensors(self._slots, self._sharded_modules)

    def _is_beside(self, live: dict[str, Tensor]) -> bool:
        return not self._fetch or all(self.shadow[name].device == tensor.device for name, tensor in live.items())

    def _hand_over(self, fused: Column) -> tuple[Column, Callable[..., None]]:
        """The averages of these tensors, for the caller to update, and `_prepare` of all others."""
        live, shadow = self._live(), self.shadow
        if not self._is_beside(live):
            raise ValueError(
                "ema is kept on another device than the model; call its update() yourself, or give it to TrainStep"
            )
        names = modules.look_up(fused, live.values(), live, "")
        others = itertools.filterfalse(set(names).__contains__, live)
        return [shadow[name] if name else None for name in names], self._prepare({name: live[name] for name in others})

    def _prepare(self, live: dict[str, Tensor]) -> Callable[..., None]:
        """Check one `update()` of these tensors, and return the function that makes it.

        That function takes a 0-d boolean that may veto the call, and the step that updates the averages handed over,
        given their weight. The step goes first, since another tensor may be an alias of one that it writes.
        """
        if self._swaps:
            raise RuntimeError("the EMA cannot be updated inside swapped(), where the model holds the averages")
        decay = widen(checks.scalar("decay", self.decay, checks.UNIT))
        # Integer tensors go apart, so that the other two lists stay regular.
        groups: dict[tuple[bool, bool], list[str]] = {}
        for name, tensor in live.items():
            key = (self._buffers == "copy", is_averaged(tensor)) if self._slots[name].is_buffer else (False, True)
            groups.setdefault(key, []).append(name)
        work = [
            (
                copied,
                Averaging([self.shadow[n] for n in names], [live[n] for n in names], self._backend, fetch=self._fetch),
            )
            for (copied, _), names in groups.items()
        ]

        def run(stepped: Tensor | None = None, step: Callable[[Scalar], None] | None = None) -> None:
            weight = 1 - self._warmed(decay)
            due = self._count_call(stepped)
            if step is not None:
                step(weight if due is None or self._update_every == 1 else widen(due) * weight)
            for copied, averaging in work:
                averaging.apply(1.0 if copied else weight, due)

        return run

    def _warmed(self, decay: Scalar) -> Scalar:
        if self._warmup is None:
            return decay
        device = self.num_updates.device
        schedule = _WARMUPS[self._warmup] if isinstance(self._warmup, str) else self._warmup
        warmed = schedule(place(decay, device), self.num_updates.to(widest_dtype(device)) + 1)
        return widen(checks.scalar("the decay from warmup", warmed, checks.UNIT))

    def _count_call(self, stepped: Tensor | None) -> Tensor | None:
        """Advance the counts on their device. Returns whether this call is an update; None for certainly."""
        due = None if stepped is None else stepped.to(self.num_updates.device)
        if self._update_every > 1:
            self._calls_since_update += 1 if due is None else due
            due = self._calls_since_update == self._update_every
            self._calls_since_update %= self._update_every
        self.num_updates += 1 if due is None else due
        return due


def _tensors(slots: dict[str, modules.Slot], sharded_modules: list[Any]) -> dict[str, Tensor]:
    for module in sharded_modules:
        module.reshard()
    return {name: slot.table[slot.key] for name, slot in slots.items()}


def _shadow_of(name: str, tensor: Tensor, device: torch.device | str | None) -> Tensor:
    if device is not None and distributed.is_dtensor(tensor) and torch.device(device).type != tensor.device.type:
        raise ValueError(f"{name} is a DTensor, whose shadow must stay on its mesh; leave device unset")
    dtype = compute_dtype(tensor.dtype) if is_averaged(tensor) else tensor.dtype
    return tensor.detach().to(device=tensor.device if device is None else device, dtype=dtype, copy=True)


def _count(name: str, value: Any) -> int:
    return checks.integer(name, value.item() if isinstance(value, Tensor) else value, 0)


@torch.no_grad()
def _copy(what: str, into: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        checks.instance(f"{name} in {what}", value, Tensor)
    checks.same_shapes(what, *({name: t.shape for name, t in side.items()} for side in (into, values)))
    sources = [distributed.distributed_like(tensor, values[name]) for name, tensor in into.items()]
    for tensor, source in zip(into.values(), sources, strict=True):
        tensor.copy_(source)
    torch.clear_autocast_cache()  # or an open autocast block would go on with its casts of the old weights
