"""The `EMA` class, and the functions through which optimizers and algorithms drive one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._backends.protocol import Scalar, compute_dtype
from .._core import checks, dispatch, distributed, modules, snapshot
from .._core.scalars import widen
from . import _warmups
from ._averages import is_averaged
from ._update import Pairs, Schedule, Update

_STATE_VERSION = 1


class EMA:
    """An exponential moving average of a model's parameters and persistent buffers, kept in float32 or better.

        average += (1 - decay) * (weight - average)

    Args:
        model: the model to follow. It may be compiled, or wrapped by DDP or FSDP2.
        decay: the weight of the old average, in [0, 1]: a number or a 0-d tensor.
        warmup: lowers the decay early in the run. At update t = 1, 2, ... the decay is
            `decay * (1 - exp(-t / 2000))` for "exponential", `min(decay, (1 + t) / (10 + t))` for "ratio",
            `min(decay, 1 - (1 + t) ** (-2 / 3))` for "power", and `1 - (1 - decay) / (1 - decay ** t)` for "debias".
            A function is called as `warmup(decay, t)`, with `t` a 0-d float64 tensor.
        update_every: with a value of k, only every k-th call of `update()` moves the averages.
        buffers: "copy" the buffers, "average" the floating-point ones and copy the rest, or "ignore" them all.
        device: where to keep the averages. By default each is on the device of its tensor.
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Attributes:
        shadow: the averages by name, without the prefixes that DDP and torch.compile add.
        num_updates: the number of updates so far, as a 0-d int64 tensor on the device of the averages.
        decay: may be changed between updates.

    Example:
        >>> model = nn.Linear(1, 1, bias=False)
        >>> _ = nn.init.zeros_(model.weight)
        >>> ema = ak.EMA(model, decay=0.75)
        >>> _ = nn.init.constant_(model.weight, 4.0)  # stands for an optimizer step
        >>> ema.update()
        >>> with ema.swapped():
        ...     model.weight.item()
        1.0
        >>> model.weight.item()
        4.0
    """

    _kept: tuple[snapshot.Snapshot, dict[str, Tensor], Pairs] | None = None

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
        if warmup is not None and not callable(warmup):
            checks.choice("warmup", warmup, _warmups.BY_NAME)
        self._warmup = warmup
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
        """Move the averages towards the model's weights. Call it after each optimizer step."""
        plan_update(self).finish()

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
        """Return the averages and the counts. As in `nn.Module.state_dict`, the tensors are not copies."""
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

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_kept"}

    def _pairs(self) -> Pairs:
        """The same object for as long as the model and the shadow hold the same tensors. Every step calls this."""
        for module in self._sharded_modules:
            module.reshard()
        if self._kept is None or self._kept[1] is not self.shadow or not self._kept[0].holds():
            live = self._live()
            copied = [self._buffers == "copy" and self._slots[name].is_buffer for name in live]
            pairs = Pairs([self.shadow[name] for name in live], list(live.values()), copied)
            self._kept = snapshot.take([self.shadow, *modules.tables(self._model)]), self.shadow, pairs
        return self._kept[2]


def is_beside_model(ema: EMA) -> bool:
    """Whether every average is on the device of its tensor, which an optimizer's kernel needs to update it."""
    if not ema._fetch:
        return True
    pairs = ema._pairs()
    return all(a.device == t.device for a, t in zip(pairs.averages, pairs.tensors, strict=True))


def plan_update(ema: EMA, parameters: tuple[Tensor, ...] = ()) -> Update:
    """Check the next update, and write nothing. An optimizer passes the parameters whose averages it will move."""
    if ema._swaps:
        raise RuntimeError("the EMA cannot be updated inside swapped(), where the model holds the averages")
    if parameters and not is_beside_model(ema):
        raise ValueError(
            "ema is kept on another device than the model; call its update() yourself, or give it to TrainStep"
        )
    decay = widen(checks.scalar("decay", ema.decay, checks.UNIT))
    weight = 1 - _warmups.next_decay(ema._warmup, decay, ema.num_updates)
    schedule = Schedule(weight, ema._update_every, ema.num_updates, ema._calls_since_update)
    return Update(ema._pairs(), schedule, parameters, ema._backend, ema._fetch)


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
    torch.clear_autocast_cache()  # an open autocast block would otherwise keep using its casts of the old weights
