"""Gives a model its averages for a while, and makes sure that its own weights return."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._core import atomic, distributed, modules
from ._copies import Copies


class Swap:
    """One exchange of a model's weights for their averages. The constructor checks it, and changes nothing.

    `end` undoes `begin`, however far that got, and does nothing once the weights are back.
    """

    _resized: tuple[str, ...] = ()  # the tensors whose shape `end` has had to restore

    def __init__(self, model: nn.Module, tensors: Mapping[str, Tensor], averages: Mapping[str, Tensor]) -> None:
        self._copies: Copies | None = Copies("the shadow", tensors, averages)
        self._model, self._tensors, self._averages = model, tensors, dict(averages)
        self._backups: dict[str, Tensor] = {}
        first_names = {id(tensor): name for name, tensor in tensors.items()}
        # Every slot of a swapped tensor, with the name of its backup. A tied tensor has several slots.
        self._slots = {
            name: (slot, first_names[id(slot.tensor)])
            for name, slot in modules.all_slots(model)
            if id(slot.tensor) in first_names
        }

    def begin(self) -> None:
        """Copy the weights to the devices of their averages, and then overwrite them."""
        copies, self._copies = self._copies, None
        assert copies is not None
        self._backups = {
            name: tensor.detach().to(self._averages[name].device, copy=True) for name, tensor in self._tensors.items()
        }
        copies.run()

    def end(self) -> None:
        atomic.commit(self._restore)

    def report(self) -> None:
        """After `end`: raise if that had to undo more than values, as the model may now be at odds with itself."""
        if self._resized:
            names = ", ".join(self._resized)
            raise RuntimeError(f"{names} changed shape while the model held its averages, and now has its old one")

    def _restore(self) -> None:
        if not self._backups:
            return
        # The tensors are restored first and by identity, so it does not matter what has become of their modules.
        for name, backup in self._backups.items():
            tensor = self._tensors[name]
            if tensor.shape == backup.shape:
                tensor.detach().copy_(backup)
            else:
                tensor.data = backup.to(tensor)
                self._resized += (name,)
        torch.clear_autocast_cache()  # an open autocast block would otherwise keep using its casts of the averages
        try:
            modules.reshard(self._model)  # FSDP2 would otherwise keep using the averages that it has gathered
            self._restore_successors()
        except Exception:
            self._backups = {}  # another attempt, at some later time, would undo the training in between
            raise
        self._backups = {}

    def _restore_successors(self) -> None:
        """Restore the tensors that have taken the place of swapped ones.

        Those are a module's reassigned buffers, and copies of the averages, such as `.to()` or untying makes.
        Any other new tensor, such as the weight of a fresh head, keeps its values.
        """
        swapped = set(map(id, self._tensors.values()))
        for name, slot in modules.all_slots(self._model):
            if id(slot.tensor) in swapped or name not in self._slots:
                continue
            earlier, first_name = self._slots[name]
            successor, backup = slot.tensor, self._backups[first_name]
            if successor.shape != backup.shape or successor.layout is not backup.layout or successor.is_meta:
                continue
            reassigned = slot.is_buffer and slot.table is earlier.table
            if reassigned or _has_values(successor, self._averages[first_name].to(backup.dtype)):
                successor.detach().copy_(distributed.distributed_like(successor, backup))


def _has_values(tensor: Tensor, values: Tensor) -> bool:
    ours, theirs = distributed.local(tensor), distributed.local(distributed.distributed_like(tensor, values))
    return torch.allclose(ours.detach(), theirs.to(ours), rtol=0, atol=0, equal_nan=True)


class OpenSwaps:
    """The swaps of one EMA that have begun and not ended, oldest first."""

    def __init__(self) -> None:
        self._swaps: dict[Swap, list[weakref.ref[Any]]] = {}

    def __len__(self) -> int:
        return len(self._swaps)

    def begin(self, swap: Swap, guards: list[weakref.ref[Any]]) -> None:
        """Begin a swap, which ends at the latest when any of the objects behind `guards` is freed.

        They are passed as weak references because the traceback of an error keeps all local variables alive.
        """
        self._swaps[swap] = [weakref.ref(guard(), lambda _: self.end(swap)) for guard in guards if guard() is not None]
        swap.begin()

    def end(self, swap: Swap) -> None:
        """End this swap. Any that began after it end first, because their backups hold averages."""
        while swap in self._swaps:
            newest = next(reversed(self._swaps))
            newest.end()
            del self._swaps[newest]


class _GuardedExit:
    """An `__exit__` method whose work is done even if Ctrl-C stops it before its first line.

    No `try` inside a Python function can promise that, because Python raises a pending KeyboardInterrupt on entering
    the function. However, a `with` statement fetches `__exit__` before it calls `__enter__`, and drops it as soon as
    the statement is left, in whatever way. So each fetch returns a new callable, and freeing it ends the swap.
    The callable is a `functools.partial`, which has no frame of its own that a traceback could keep alive.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, block: SwappedBlock | None, _: type | None = None) -> Callable[..., None]:
        if block is None:  # ExitStack fetches the method from the class
            return self._method
        bound = functools.partial(self._method, block)
        block.last_exit = weakref.ref(bound)
        return bound


class SwappedBlock:
    """What `EMA.swapped()` returns: a context manager, which can also decorate a function."""

    def __init__(self, plan: Callable[[], Swap], open_swaps: OpenSwaps) -> None:
        self._plan, self._open_swaps = plan, open_swaps
        self._entered: list[Swap] = []
        self.last_exit: weakref.ref[Any] = weakref.ref(self)

    def __enter__(self) -> None:
        swap = self._plan()
        try:
            self._open_swaps.begin(swap, [weakref.ref(self), self.last_exit])
            self._entered.append(swap)
        except BaseException:
            self._open_swaps.end(swap)
            raise

    @_GuardedExit
    def __exit__(self, *_: object) -> None:
        swap = self._entered.pop()
        atomic.commit(lambda: self._open_swaps.end(swap))
        swap.report()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def with_averages(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return with_averages
