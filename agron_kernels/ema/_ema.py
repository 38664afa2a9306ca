"""The `EMA` class, and the functions through which optimizers and algorithms drive one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._backends.protocol import Scalar
from .._core import atomic, checks, dispatch, modules, torch_compat
from .._core.fixed import FixedSettings
from .._core.scalars import widen
from . import _checksums, _foreign, _warmups
from ._averages import is_averaged
from ._copies import Copies
from ._finite_buffers import UpdateWithFiniteBuffers
from ._owners import Owners, emas_of
from ._swap import OpenSwaps, Swap, SwappedBlock
from ._tracking import Tracked, matching_tensors, shadows_of
from ._update import Pairs, Schedule, Update

_STATE_VERSION = 1
# Pickles leave these attributes out. Those of the first release have the last four, which are no longer used.
_NOT_PICKLED = ("_tracked", "_open_swaps", "_owners", "_slots", "_sharded_modules", "_outline", "_swaps")


class EMA(FixedSettings):
    """An exponential moving average of a model's parameters and persistent buffers, kept in float32 or better.

        average += (1 - decay) * (weight - average)

    A tied weight is kept under its first name. One that is tied later is averaged under each name, and gets the last
    one's average.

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
        trainable_only: keep only the parameters that require a gradient, and no buffer. This suits LoRA.
            A parameter that is unfrozen later is averaged from then on.
        start_after: this many updates only copy the weights, before the averaging and its warm-up begin.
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

    _fixed = ("warmup", "update_every", "buffers", "trainable_only", "start_after", "device", "backend")

    # Pickles of earlier releases do not have these.
    _start_after = 0
    _trained: set[str] | None = None  # under `trainable_only`, what did and did not require a gradient at first
    _frozen: set[str] | None = None
    _mark: _checksums.Checksums | None = None  # of the weights that the averages belong to; see `mark_weights`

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
        self._open_swaps, self._owners = OpenSwaps(), Owners()
        self.shadow: dict[str, Tensor] = {}
        self.shadow.update(shadows_of({name: slot.tensor for name, slot in self._slots_of(model).items()}, device))
        if not self.shadow:
            raise ValueError(
                f"model has no {'trainable parameter' if trainable_only else 'parameter or buffer'} to average"
            )
        with torch.inference_mode(False):
            self.num_updates = torch.zeros((), dtype=torch.int64, device=next(iter(self.shadow.values())).device)
            self._calls_since_update = torch.zeros_like(self.num_updates)

    @torch_compat.never_compiled  # It is fused already, and a graph would not see what its kernels write.
    def update(self) -> None:
        """Move the averages towards the model's weights. Call it after each optimizer step.

        An optimizer or a `TrainStep` that has this EMA as its `ema` does that itself, and this then raises.
        """
        self._owners.refuse_any(self)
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

        A tensor that the block replaces by a copy of itself, and a reassigned buffer, get the live values too. Any
        other new tensor, such as a pruning mask, keeps its values. A tensor whose shape changed in place is restored,
        and the block then raises. A copy or pickle that is made inside the block keeps the averages as its weights. A
        second Ctrl-C during the restore can leave averages in the model, and one in `ExitStack`'s own code delays the
        restore until this context manager is freed.
        """
        return SwappedBlock(functools.partial(plan_swap, self, self._model), self._open_swaps)

    def state_dict(self) -> dict[str, Any]:
        """Return the averages and the counts. As in `nn.Module.state_dict`, the tensors are not copies."""
        self._add_unfrozen()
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
                The `state_dict()` of diffusers' `EMAModel` or timm's `ModelEmaV3` also does, but its settings are
                not taken over. timm saves no count, so add `"num_updates"` to its state if one is needed.
        """
        atomic.commit(plan_load(self, state))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy that is made inside swapped() is not in that block: nothing will ever end the block for it.
        vars(self).update({name: value for name, value in state.items() if name not in _NOT_PICKLED})
        self._tracked, self._open_swaps, self._owners = None, OpenSwaps(), Owners()

    def _slots_of(self, model: nn.Module) -> dict[str, modules.Slot]:
        """The slots of the tensors that are averaged. Under FSDP2 they hold the shards."""
        modules.reshard(model)
        # A weight that was tied after the EMA was made keeps an average under each of its names.
        slots = modules.slots(model) | {name: slot for name, slot in modules.all_slots(model) if name in self.shadow}
        slots = {n: s for n, s in slots.items() if not (s.is_buffer and self._buffers == "ignore")}
        if self._trained is None:
            return slots
        # A trainable parameter with a new name is included, so that it is refused as one that has no average.
        return {
            n: s for n, s in slots.items() if n in self.shadow or (s.tensor.requires_grad and not self._was_frozen(n))
        }

    def _was_frozen(self, name: str) -> bool:
        """Whether `trainable_only` left this tensor out when the EMA was made."""
        return (
            self._trained is not None and name not in self._trained and (self._frozen is None or name in self._frozen)
        )

    def _left_out(self) -> dict[str, Tensor]:
        """The parameters that have no average, but get one when they are unfrozen."""
        if self._trained is None:
            return {}
        modules.reshard(self._model)
        slots = modules.slots(self._model).items()
        return {n: s.tensor for n, s in slots if self._was_frozen(n) and n not in self.shadow and not s.is_buffer}

    def _new_averages(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return shadows_of(tensors, self.num_updates.device if self._fetch else None)

    def _add_unfrozen(self) -> None:
        """The average of a frozen weight is the weight itself, so that is where a new one starts."""
        self.shadow.update(self._new_averages({name: p for name, p in self._left_out().items() if p.requires_grad}))

    def _track(self) -> Tracked:
        """The same object for as long as the model and the shadow hold the same tensors. Every step calls this."""
        tracked = self._tracked
        if tracked is not None and tracked.holds(self.shadow):
            return tracked
        modules.reshard(self._model)  # FSDP2 may only have put gathered weights in the place of its shards
        if tracked is None or not tracked.holds(self.shadow):
            self._add_unfrozen()
            slots, frozen = self._slots_of(self._model), list(self._left_out().values())
            tracked = self._tracked = Tracked(self._model, slots, self.shadow, self._buffers == "copy", frozen)
        return tracked

    def _pairs(self) -> Pairs:
        return self._track().pairs


def driven_by(owner: Any) -> tuple[EMA, ...]:
    """The EMAs in `owner.ema`, which is None, one of them or a list. They note that `owner` updates them."""
    emas = emas_of(owner)
    for ema in emas:
        if not isinstance(ema, EMA):
            raise TypeError(f"ema must be an EMA, a list of them or None, got {type(ema).__name__}")
        ema._owners.add(owner)
    if len(emas) > 1 and len(set(map(id, emas))) < len(emas):
        raise ValueError("ema lists the same EMA twice")
    return emas


def update_as_driver(ema: EMA) -> None:
    """Call `update()`, which a subclass may have overridden, as the owner whose step it follows."""
    owners = ema._owners
    try:
        ema._owners = Owners()
        ema.update()
    finally:
        ema._owners = owners


def mark_weights(ema: EMA, mark: _checksums.Checksums | None = None) -> _checksums.Checksums | None:
    """Note the model's parameters as those that the averages belong to. A trainer calls this when training ends.

    The result may be given as `mark` to an EMA that has loaded this one's state.
    """
    if mark is None and not ema._open_swaps:
        mark = _checksums.of({name: p for name, p in _parameters_of(ema).items() if name in ema.shadow})
    ema._mark = mark or ema._mark
    return ema._mark


def has_other_weights(ema: EMA) -> bool:
    """Whether the model was given other weights since `mark_weights`. An update or a load of the EMA ends the mark.

    The averages then say nothing about the model. They are kept, since the marked weights may return.
    """
    return ema._mark is not None and not ema._open_swaps and _checksums.differ(_parameters_of(ema), ema._mark)


def belongs_to(ema: EMA, model: nn.Module) -> bool:
    """Whether the averages are those of this model's present weights."""
    return modules.bare(ema._model) is modules.bare(model) and not has_other_weights(ema)


def _parameters_of(ema: EMA) -> dict[str, Tensor]:
    modules.reshard(ema._model)
    return {name: slot.tensor for name, slot in modules.all_slots(ema._model) if not slot.is_buffer}


def is_beside_model(ema: EMA) -> bool:
    """Whether every average is on the device of its tensor, which an optimizer's kernel needs to update it."""
    return not ema._fetch or ema._track().is_beside_model()


def require_beside_model(ema: EMA) -> None:
    if not is_beside_model(ema):
        raise ValueError(
            "ema is kept on another device than the model; call its update() yourself, or give it to TrainStep"
        )


def require_follows(ema: EMA, stepped: Sequence[Tensor], model: nn.Module | None = None) -> None:
    """Refuse the average of a copy, or of parameters that have been replaced. It would count steps and never move."""
    if stepped and not ema._track().follows(stepped, () if model is None else model.parameters()):
        raise ValueError("ema follows none of the parameters that are stepped; make it from the model that trains")


def plan_update(ema: EMA, parameters: tuple[Tensor, ...] = ()) -> Update:
    """Check the next update, and write nothing. An optimizer passes the parameters whose averages it will move."""
    if ema._open_swaps:
        raise RuntimeError("the EMA cannot be updated inside swapped(), where the model holds the averages")
    ema._owners.refuse_shared_step(ema)
    tracked, ema._mark = ema._track(), None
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


def swapped_for_evaluation(ema: EMA) -> SwappedBlock:
    """As `swapped`, but a buffer that is only copied stays live: it may be newer, or be written in the block."""

    def plan() -> Swap:
        tensors = matching_tensors(slots := ema._slots_of(ema._model), ema.shadow)
        names = [n for n, t in tensors.items() if not slots[n].is_buffer or (ema._buffers != "copy" and is_averaged(t))]
        return Swap(ema._model, {n: tensors[n] for n in names}, {n: ema.shadow[n] for n in names})

    return SwappedBlock(plan, ema._open_swaps)


def plan_load(ema: EMA, state: Mapping[str, Any]) -> Callable[[], None]:
    """Check a saved state, and return the function that loads it. That function cannot fail, and may be repeated."""
    if _foreign.is_foreign(state):
        ema._add_unfrozen()
        state = _foreign.converted(state, ema._model, ema._slots_of(ema._model))
    needs_count = ema._warmup is not None or ema._start_after > 0
    checks.state("EMA", state, _STATE_VERSION, ["shadow", *["num_updates"] * needs_count])
    checks.instance("shadow", saved := state["shadow"], Mapping)
    updates, calls = (_count(key, state.get(key, 0)) for key in ("num_updates", "calls_since_update"))
    # Under `trainable_only`, the state may be from before or after a parameter was unfrozen.
    added = ema._new_averages({name: p for name, p in ema._left_out().items() if name in saved})
    dropped = [name for name in ema.shadow if name not in saved and ema._was_frozen(name)]
    copies = Copies("the saved shadow", {n: t for n, t in (ema.shadow | added).items() if n not in dropped}, saved)

    def load() -> None:
        copies.run()
        ema.shadow.update(added)
        for name in dropped:
            ema.shadow.pop(name, None)
        ema.num_updates.fill_(updates)
        ema._calls_since_update.fill_(calls % ema._update_every)
        ema._mark = None

    return load


def plan_restart(ema: EMA) -> Callable[[], None]:
    """The function that starts the averages again from the model's weights, as if the EMA were new."""
    ema._add_unfrozen()
    return plan_load(ema, {"shadow": _tensors_in(ema, ema._model), "num_updates": 0})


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


def _count(name: str, value: Any) -> int:
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_meta or value.layout is not torch.strided:
            raise ValueError(f"{name} must be one integer, got {value!r}")
        value = value.item()
    if (count := checks.integer(name, value, 0)) >= 2**63:
        raise ValueError(f"{name} must fit into 64 bits, got {count}")
    return count
