"""The `EMA` class, and the functions through which optimizers and algorithms drive one."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._backends.protocol import Scalar, compute_dtype
from .._core import atomic, checks, dispatch, distributed, modules, torch_compat
from .._core.scalars import widen
from . import _warmups
from ._averages import is_averaged
from ._copies import Copies
from ._finite_buffers import UpdateWithFiniteBuffers
from ._swap import OpenSwaps, Swap, SwappedBlock
from ._tracking import Tracked, matching_tensors
from ._update import Pairs, Schedule, Update

_STATE_VERSION = 1
# Pickles leave these attributes out. Those of the first release have the last four, which are no longer used.
_NOT_PICKLED = ("_tracked", "_open_swaps", "_driver", "_slots", "_sharded_modules", "_outline", "_swaps")


class EMA:
    """An exponential moving average of a model's parameters and persistent buffers, kept in float32 or better.

        average += (1 - decay) * (weight - average)

    Args:
        model: the model to follow. It may be compiled, or wrapped by DDP or FSDP2. An iterable of parameters
            also does, and their names are then "0", "1" and so on.
        decay: the weight of the old average, in [0, 1]: a number or a 0-d tensor.
        warmup: lowers the decay early in the run. At update t = 1, 2, ... the decay is
            `decay * (1 - exp(-t / 2000))` for "exponential", `min(decay, (1 + t) / (10 + t))` for "ratio",
            `min(decay, 1 - (1 + t) ** (-2 / 3))` for "power", and `1 - (1 - decay) / (1 - decay ** t)` for "debias".
            A function is called as `warmup(decay, t)`, with `t` a 0-d float64 tensor.
        update_every: with a value of k, only every k-th call of `update()` moves the averages.
        buffers: "copy" the buffers, "average" the floating-point ones and copy the rest, or "ignore" them all.
            Under "average", an element of a buffer that is not finite leaves its average unchanged.
        trainable_only: keep only the parameters that require a gradient now, and no buffer. This suits LoRA.
        start_after: so many updates copy the weights, before the averaging and its warm-up begin.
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

    # Pickles of earlier releases do not have these.
    _start_after = 0
    _trained: set[str] | None = None  # under `trainable_only`, the names that did and did not require a gradient
    _frozen: set[str] | None = None
    _driver: weakref.ref[Any] | None = None  # the optimizer or TrainStep that was last seen to have this EMA

    def __init__(
        self,
        model: nn.Module | Iterable[Tensor],
        decay: Scalar = 0.999,
        *,
        warmup: str | Callable[[Any, Tensor], Scalar] | None = None,
        update_every: int = 1,
        buffers: str = "copy",
        trainable_only: bool = False,
        start_after: int = 0,
        device: torch.device | str | None = None,
        backend: str | None = None,
    ) -> None:
        model = _as_module(model)
        checks.choice("buffers", buffers, ("copy", "average", "ignore"))
        checks.instance("trainable_only", trainable_only, bool)
        if trainable_only:
            if buffers == "average":
                raise ValueError('trainable_only=True keeps no buffer, so it cannot go with buffers="average"')
            slots, buffers = modules.slots(model), "ignore"
            self._trained = {name for name, slot in slots.items() if slot.tensor.requires_grad}
            self._frozen = set(slots) - self._trained
        dispatch.requested(backend)
        self.decay = checks.scalar("decay", decay, checks.UNIT)
        if warmup is not None and not callable(warmup):
            checks.choice("warmup", warmup, _warmups.BY_NAME)
        self._warmup = warmup
        self._update_every = checks.integer("update_every", update_every, 1)
        self._start_after = checks.integer("start_after", start_after, 0)
        self._buffers, self._backend, self._fetch = buffers, backend, device is not None
        self._model = model
        self._tracked: Tracked | None = None
        self._open_swaps = OpenSwaps()
        self.shadow: dict[str, Tensor] = {}
        for name, slot in self._slots_of(model).items():
            self.shadow[name] = _shadow_of(name, slot.tensor, device)
        if not self.shadow:
            raise ValueError(
                f"model has no {'trainable parameter' if trainable_only else 'parameter or buffer'} to average"
            )
        self.num_updates = torch.zeros((), dtype=torch.int64, device=next(iter(self.shadow.values())).device)
        self._calls_since_update = torch.zeros_like(self.num_updates)

    def update(self) -> None:
        """Move the averages towards the model's weights. Call it after each optimizer step."""
        held = getattr(self._driver and self._driver(), "ema", None)
        if held is self or (isinstance(held, list | tuple) and self in held):
            checks.warn_once("this EMA is given to an optimizer or a TrainStep, so update() moves it a second time")
        plan_update(self).finish()

    def copy_to(self, model: nn.Module | Iterable[Tensor]) -> None:
        """Overwrite the weights of a model with the averages. If any of them does not fit, none is written.

        Args:
            model: this EMA's model, or another one with the same names and shapes.
        """
        atomic.commit(Copies("the shadow", _tensors_in(self, _as_module(model)), self.shadow).run)

    def swapped(self) -> SwappedBlock:
        """Return a context manager that gives the model the averages inside its block.

        Every tensor that was swapped gets its own values back bit for bit, also after an error or a Ctrl-C, and
        also if the block has changed the model. Until then, they take one more copy of the weights in memory.
        """
        return SwappedBlock(functools.partial(plan_swap, self, self._model), self._open_swaps)

    def state_dict(self) -> dict[str, Any]:
        """Return the averages and the counts. As in `nn.Module.state_dict`, the tensors are not copies."""
        return {
            "version": _STATE_VERSION,
            "shadow": dict(self.shadow),
            "num_updates": self.num_updates,
            "calls_since_update": self._calls_since_update,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a saved state. If any part of it does not fit, nothing changes.

        Args:
            state: what `state_dict` returned. Without `warmup` and `start_after`, `{"shadow": {...}}` alone is enough.
        """
        atomic.commit(plan_load(self, state))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy that is made inside swapped() is not in that block: nothing will ever end the block for it.
        vars(self).update({name: value for name, value in state.items() if name not in _NOT_PICKLED})
        self._tracked, self._open_swaps = None, OpenSwaps()

    def _slots_of(self, model: nn.Module) -> dict[str, modules.Slot]:
        """The slots of the tensors that are averaged. Under FSDP2 they hold the shards."""
        modules.reshard(model)
        # A weight that was tied after the EMA was made keeps an average under each of its names.
        slots = modules.slots(model) | {name: slot for name, slot in modules.all_slots(model) if name in self.shadow}
        slots = {n: s for n, s in slots.items() if not (s.is_buffer and self._buffers == "ignore")}
        if self._trained is None:
            return slots
        # A trainable parameter with a new name is included, so that it is refused as one that has no average.
        trainable = {name for name, slot in slots.items() if slot.tensor.requires_grad} - self._trained
        new = set() if self._frozen is None else trainable - self._frozen
        if model is self._model and (unfrozen := sorted(trainable - new)):
            checks.warn_once(f"the EMA keeps no average of what was frozen when it was made: {', '.join(unfrozen)}")
        return {name: slot for name, slot in slots.items() if name in self._trained or name in new}

    def _track(self) -> Tracked:
        """The same object for as long as the model and the shadow hold the same tensors. Every step calls this."""
        tracked = self._tracked
        if tracked is not None and tracked.holds(self.shadow):
            return tracked
        modules.reshard(self._model)  # FSDP2 may only have put gathered weights in the place of its shards
        if tracked is None or not tracked.holds(self.shadow):
            tracked = Tracked(self._model, self._slots_of(self._model), self.shadow, self._buffers == "copy")
            self._tracked = tracked
        return tracked

    def _pairs(self) -> Pairs:
        return self._track().pairs


def driven_by(owner: Any) -> tuple[EMA, ...]:
    """The EMAs in `owner.ema`, which is None, one of them or a list. They note that `owner` updates them."""
    held = owner.ema
    emas = () if held is None else tuple(held) if isinstance(held, list | tuple) else (held,)
    for ema in emas:
        if not isinstance(ema, EMA):
            raise TypeError(f"ema must be an EMA, a list of them or None, got {type(ema).__name__}")
        ema._driver = weakref.ref(owner)
    if len(emas) > 1 and len(set(map(id, emas))) < len(emas):
        raise ValueError("ema lists the same EMA twice")
    return emas


def update_as_driver(ema: EMA) -> None:
    """Call `update()`, which a subclass may have overridden, without its warning."""
    driver, ema._driver = ema._driver, None
    try:
        ema.update()
    finally:
        ema._driver = driver


def is_beside_model(ema: EMA) -> bool:
    """Whether every average is on the device of its tensor, which an optimizer's kernel needs to update it."""
    return not ema._fetch or ema._track().is_beside_model()


def require_beside_model(ema: EMA) -> None:
    if not is_beside_model(ema):
        raise ValueError(
            "ema is kept on another device than the model; call its update() yourself, or give it to TrainStep"
        )


def plan_update(ema: EMA, parameters: tuple[Tensor, ...] = ()) -> Update:
    """Check the next update, and write nothing. An optimizer passes the parameters whose averages it will move."""
    if ema._open_swaps:
        raise RuntimeError("the EMA cannot be updated inside swapped(), where the model holds the averages")
    tracked = ema._track()
    if parameters and ema._fetch:
        require_beside_model(ema)
    decay = widen(checks.scalar("decay", ema.decay, checks.UNIT))
    weight = 1 - _warmups.next_decay(ema._warmup, decay, ema.num_updates, ema._start_after)
    schedule = Schedule(weight, ema._update_every, ema.num_updates, ema._calls_since_update)
    arguments = tracked.pairs, schedule, parameters, ema._backend, ema._fetch
    try:
        if (buffers := tracked.finite_buffers) is None:
            return Update(*arguments)
        return UpdateWithFiniteBuffers(buffers, buffers.plan(ema._backend, ema._fetch), *arguments)
    except ValueError:
        # The list ops know only positions. If a tensor was resized in place, this raises an error with its name.
        matching_tensors(ema._slots_of(ema._model), ema.shadow)
        raise


def plan_swap(ema: EMA, model: nn.Module) -> Swap:
    """Check that `model` can be given the averages, and write nothing."""
    return Swap(model, _tensors_in(ema, model), ema.shadow)


def plan_load(ema: EMA, state: Mapping[str, Any]) -> Callable[[], None]:
    """Check a saved state, and return the function that loads it. That function cannot fail, and may be repeated."""
    needs_count = ema._warmup is not None or ema._start_after > 0
    checks.state("EMA", state, _STATE_VERSION, ["shadow", *["num_updates"] * needs_count])
    checks.instance("shadow", state["shadow"], Mapping)
    updates, calls = (_count(key, state.get(key, 0)) for key in ("num_updates", "calls_since_update"))
    copies = Copies("the saved shadow", ema.shadow, state["shadow"])

    def load() -> None:
        copies.run()
        ema.num_updates.fill_(updates)
        ema._calls_since_update.fill_(calls % ema._update_every)

    return load


def _as_module(model: Any) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, Tensor | Mapping | set | str) or not isinstance(model, Iterable):
        raise TypeError(f"model must be a Module or an ordered iterable of parameters, got {type(model).__name__}")
    holder, parameters = nn.Module(), list(model)
    checks.tensors("model", parameters)
    torch_compat.parameter_table(holder).update((str(i), p) for i, p in enumerate(parameters))
    return holder


def _tensors_in(ema: EMA, model: nn.Module) -> dict[str, Tensor]:
    slots = ema._slots_of(model)
    if model is ema._model:
        return matching_tensors(slots, ema.shadow)
    return {name: slot.tensor for name, slot in slots.items()}


def _shadow_of(name: str, tensor: Tensor, device: torch.device | str | None) -> Tensor:
    if device is not None and distributed.is_dtensor(tensor) and torch.device(device).type != tensor.device.type:
        raise ValueError(f"{name} is a DTensor, whose shadow must stay on its mesh; leave device unset")
    dtype = compute_dtype(tensor.dtype) if is_averaged(tensor) else tensor.dtype
    return tensor.detach().to(device=tensor.device if device is None else device, dtype=dtype, copy=True)


def _count(name: str, value: Any) -> int:
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_meta or value.layout is not torch.strided:
            raise ValueError(f"{name} must be one integer, got {value!r}")
        value = value.item()
    if (count := checks.integer(name, value, 0)) >= 2**63:
        raise ValueError(f"{name} must fit into 64 bits, got {count}")
    return count
