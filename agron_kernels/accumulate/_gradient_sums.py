"""The running sums of the gradients of a parameter list. Dense sums live in flat buffers, and sparse ones apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends.protocol import Scalar, compute_dtype
from .._core import atomic, distributed
from .._core.scalars import as_tensor, place
from ._flat_buffer import FlatBuffer

_HEADER = 2  # A buffer's tail starts with the weight and the alarm of `all_reduce`.
_NOTES = 3  # how many numbers `_notes` returns


class Weight:
    """A micro-batch's weight, which is converted for each buffer only once, however many gradients it multiplies."""

    def __init__(self, value: Scalar) -> None:
        self.value = value
        self._converted: dict[FlatBuffer, Scalar] = {}

    def converted_for(self, buffer: FlatBuffer) -> Scalar:
        if buffer not in self._converted:
            self._converted[buffer] = buffer.converted(self.value)
        return self._converted[buffer]


class _Layout(NamedTuple):
    """The buffers, and where in them each parameter has its slot."""

    traits: list[Any]  # what each slot was made for; None for a parameter without one
    buffers: list[tuple[FlatBuffer, list[int]]]  # each with the positions of its slots' parameters
    places: dict[int, tuple[FlatBuffer, int]]  # the buffer and the slot, by position


class GradientSums:
    """One sum for each position in the parameter list.

    For a DTensor, it is the sum of this rank's shard. A parameter that has always been frozen takes no memory.
    """

    def __init__(self, parameters: Sequence[Tensor], group: Any, backend: str | None) -> None:
        self._parameters, self._group, self._backend = parameters, group, backend
        self._layout = _Layout([], [], {})
        self._sparse: dict[int, Tensor] = {}
        self._on_all_ranks: set[int] = set()  # the positions that every rank of the group is known to have a slot for

    def __getstate__(self) -> tuple[Any, ...]:
        """The buffers hold objects of the extension, which cannot be pickled, so only the sums are saved."""
        return self._parameters, self._group, self._backend, {i: value.clone() for i, value in self.held().items()}

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *arguments, sums = state
        GradientSums.__init__(self, *arguments)
        self.prepare_load(sums)()

    def assume_ranks_alike(self) -> None:
        """Take it that every rank is at this point of the program, with the same parameters trainable."""
        self._on_all_ranks = {i for i, p in enumerate(self._parameters) if p.requires_grad}

    def lay_out(self, also: Iterable[int] = ()) -> None:
        """Make new buffers if a parameter was moved, cast or unfrozen. The sums so far are kept.

        The parameters at the positions `also` get a slot even if they are frozen.
        """
        layout = self._needed_layout(also)
        if layout is not self._layout:
            atomic.commit(self._prepare_switch(layout, self.held()))

    def prepare_load(self, sums: Mapping[int, Tensor]) -> Callable[[], None]:
        """Allocate all that is needed to replace the sums. Returns the change itself, for `atomic.commit`."""
        # Without sums no buffer is made, because a TrainStep that never accumulates must not get one here.
        return self._prepare_switch(self._needed_layout(sums) if sums else self._layout, sums)

    def _needed_layout(self, also: Iterable[int]) -> _Layout:
        """The current layout if it still fits the parameters, or else a new, empty one. A slot is never taken away."""
        slotted = self._layout.places.keys() | set(also)
        traits = [
            (p.device, p.dtype, p.shape, p.stride()) if p.requires_grad or i in slotted else None
            for i, p in enumerate(self._parameters)
        ]
        if traits == self._layout.traits:
            return self._layout
        members = defaultdict(list)
        for i, trait in enumerate(traits):
            if trait is not None:
                members[trait[0], compute_dtype(trait[1])].append(i)
        buffers = []
        for positions in members.values():
            shards = [distributed.local(self._parameters[i]) for i in positions]
            spare = 0 if self._group is None else _HEADER + _NOTES * len(positions)
            buffers.append((FlatBuffer(shards, spare, self._backend), positions))
        places = {i: (buffer, slot) for buffer, positions in buffers for slot, i in enumerate(positions)}
        return _Layout(traits, buffers, places)

    def _prepare_switch(self, layout: _Layout, sums: Mapping[int, Tensor]) -> Callable[[], None]:
        dense, sparse = [], {}
        for i, value in sums.items():
            buffer, slot = layout.places[i]
            if value.shape != buffer.slots[slot].shape:
                raise ValueError(f"parameters[{i}] has changed its shape while the window holds a gradient of it")
            value = value.detach().to(buffer.flat.device, buffer.flat.dtype, copy=value.is_sparse)
            if value.is_sparse:
                sparse[i] = value.coalesce()
            else:
                dense.append((buffer, slot, value))

        def switch() -> None:
            self._layout = layout
            self.reset()
            self._sparse = sparse
            for buffer, slot, value in dense:
                buffer.slots[slot].copy_(value)
                buffer.mark([slot])

        return switch

    def add_one(self, weight: Weight, i: int, grad: Tensor) -> None:
        """`add` for a single gradient. It runs once for each parameter in a backward pass, so it is kept short."""
        if i in self._layout.places and i not in self._sparse and not grad.is_sparse:
            buffer, slot = self._layout.places[i]
            buffer.add((slot,), (grad,), weight.converted_for(buffer))
        else:
            self.add({i: grad}, weight)

    def add(self, grads: Mapping[int, Tensor], weight: Weight | Scalar) -> None:
        """Add `weight` times each gradient to the sum at its position. A plain scalar keeps its full range."""
        if not grads.keys() <= self._layout.places.keys():
            self.lay_out(list(grads))
        dense: dict[FlatBuffer, tuple[list[int], list[Tensor]]] = defaultdict(lambda: ([], []))
        sparse = {}
        for i, grad in grads.items():
            if grad.is_sparse:
                sparse[i] = grad
            else:
                buffer, slot = self._layout.places[i]
                slots, tensors = dense[buffer]
                slots.append(slot)
                tensors.append(grad)
        for buffer, (slots, tensors) in dense.items():
            placed = weight.converted_for(buffer) if isinstance(weight, Weight) else place(weight, buffer.flat.device)
            buffer.add(slots, tensors, placed)
        for i, grad in sparse.items():
            term = grad.detach().to(compute_dtype(grad.dtype)).coalesce()
            term = _scaled(term, weight.value if isinstance(weight, Weight) else weight)
            self._sparse[i] = (self._sparse[i] + term).coalesce() if i in self._sparse else term
        for i in self._sparse.keys() & grads.keys():
            buffer, slot = self._layout.places[i]
            if buffer.filled[slot]:  # One dense gradient makes the sum dense.
                _add_sparse_(buffer.slots[slot], self._sparse.pop(i))

    def held(self) -> dict[int, Tensor]:
        """The sum of each parameter that has one. The dense ones are views of the buffers."""
        dense = {
            i: view
            for buffer, positions in self._layout.buffers
            for i, view, filled in zip(positions, buffer.slots, buffer.filled, strict=True)
            if filled
        }
        return dense | self._sparse

    def reset(self) -> None:
        self._sparse = {}
        for buffer, _ in self._layout.buffers:
            buffer.reset()

    def all_reduce(self, weight: Scalar, alarm: bool | None) -> tuple[Scalar, bool]:
        """Sum over the ranks, with one all-reduce for each buffer.

        Returns the sum of their weights, and whether any of them has set `alarm`. With None that is not read.

        The buffer's tail carries these two, and notes from which a rank learns of the sums that only others have.
        Sparse sums are sent as dense ones, because their indices differ between ranks.
        """
        self._agree_on_slots()
        total, alarmed, held = weight, False, self.held()
        for buffer, positions in self._layout.buffers:
            filled = buffer.filled
            for i, view, is_filled in zip(positions, buffer.slots, filled, strict=True):
                if not is_filled:
                    view.zero_()
                    if i in held:
                        _add_sparse_(view, held[i])
            notes = [bool(alarm), *(note for i in positions for note in _notes(held.get(i)))]
            buffer.tail[1:].copy_(torch.tensor(notes, dtype=torch.float32, device="cpu"), non_blocking=True)
            buffer.tail[:1].fill_(place(weight, buffer.tail.device))
            dist.all_reduce(buffer.flat, group=self._group)
            total = buffer.tail[0].real.clone()
            if alarm is not None or not all(filled):  # Reading the tail is a host sync, so it needs a reason.
                tail = buffer.tail.real.cpu()
                alarmed = alarm is not None and bool(tail[1])
                self._adopt(buffer, positions, tail[_HEADER:].view(-1, _NOTES).tolist())
        return total, alarmed

    def _agree_on_slots(self) -> None:
        """Give every rank the slots that any rank has, so that their buffers are alike.

        A rank makes a slot when it sees a parameter trainable, and ranks may look at different times. Once all
        parameters have a slot everywhere, there is nothing left to ask.
        """
        self.lay_out(self._on_all_ranks)
        if len(self._on_all_ranks) < len(self._parameters):
            device = next((trait[0] for trait in self._layout.traits if trait), self._parameters[0].device)
            votes = torch.tensor([trait is not None for trait in self._layout.traits], dtype=torch.int32, device=device)
            dist.all_reduce(votes, group=self._group)
            self._on_all_ranks = {i for i, vote in enumerate(votes.tolist()) if vote}
            self.lay_out(self._on_all_ranks)

    def _adopt(self, buffer: FlatBuffer, positions: list[int], notes: list[list[float]]) -> None:
        """Keep the reduced sums that any rank contributed to. A sum stays sparse if it was sparse on all of them."""
        for slot, (i, (dense, sparse, sparse_dims)) in enumerate(zip(positions, notes, strict=True)):
            self._sparse.pop(i, None)
            if dense:
                buffer.mark([slot])
            elif sparse:
                self._sparse[i] = buffer.slots[slot].to_sparse(round(sparse_dims / sparse))

    def drain(self, scale: Scalar) -> dict[int, Tensor]:
        """New gradients: each sum times `scale`, in the dtype of its parameter's gradient."""
        held = self.held()
        grads: dict[int, Tensor] = {}
        dtypes = {i: getattr(self._parameters[i], "grad_dtype", None) or self._parameters[i].dtype for i in held}
        for buffer, positions in self._layout.buffers:
            slots = [slot for slot, filled in enumerate(buffer.filled) if filled]
            owners = [positions[slot] for slot in slots]
            grads.update(zip(owners, buffer.drain(slots, [dtypes[i] for i in owners], scale), strict=True))
        return grads | {i: _scaled(value, scale).to(dtypes[i]) for i, value in self._sparse.items()}


def _notes(value: Tensor | None) -> tuple[int, int, int]:
    """Whether there is a dense sum, whether there is a sparse one, and how many of its dimensions are sparse."""
    if value is None:
        return 0, 0, 0
    return (0, 1, value.sparse_dim()) if value.is_sparse else (1, 0, 0)


def _add_sparse_(slot: Tensor, sparse: Tensor) -> None:
    """On the CPU, `slot.add_(sparse)` applies the storage offset twice, and so would write outside the slot."""
    slot.add_(sparse.to_dense())


def _scaled(sparse: Tensor, weight: Scalar) -> Tensor:
    """`weight` times a coalesced tensor. As in `Blend.SCALE`, a weight of 0 gives 0 even for NaN."""
    w = as_tensor(weight, sparse.device)
    values = torch.where(w == 0, 0, w * sparse.values())
    return torch.sparse_coo_tensor(
        sparse.indices().clone(), values, sparse.shape, is_coalesced=True, check_invariants=False
    )
