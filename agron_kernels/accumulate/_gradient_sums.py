"""The running sums of the gradients of a parameter list. Dense sums live in flat buffers, and sparse ones apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends.protocol import Scalar, compute_dtype
from .._core import distributed
from .._core.scalars import as_tensor, place
from ._flat_buffer import FlatBuffer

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


class GradientSums:
    """One sum for each position in the parameter list.

    For a DTensor, it is the sum of this rank's shard. A parameter that has always been frozen takes no memory.
    """

    def __init__(self, parameters: Sequence[Tensor], group: Any, backend: str | None) -> None:
        self._parameters, self._group, self._backend = parameters, group, backend
        self._traits: list[Any] = []
        self._buffers: list[tuple[FlatBuffer, list[int]]] = []  # each with the positions of its slots' parameters
        self._places: dict[int, tuple[FlatBuffer, int]] = {}
        self._sparse: dict[int, Tensor] = {}

    def __getstate__(self) -> tuple[Any, ...]:
        """The buffers hold objects of the extension, which cannot be pickled, so only the sums are saved."""
        return self._parameters, self._group, self._backend, {i: value.clone() for i, value in self.held().items()}

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *arguments, sums = state
        GradientSums.__init__(self, *arguments)
        self.load(sums)

    def lay_out(self, also: Sequence[int] = ()) -> None:
        """Make new buffers if a parameter was moved, cast or unfrozen. The sums so far are kept.

        The parameters at the positions `also` get a slot even if they are frozen.
        """
        slotted = self._places.keys() | set(also)
        traits = [
            (p.device, p.dtype, p.shape) if p.requires_grad or i in slotted else None
            for i, p in enumerate(self._parameters)
        ]
        if traits == self._traits:
            return
        held, members = self.held(), defaultdict(list)
        for i, trait in enumerate(traits):
            if trait is not None:
                members[trait[0], compute_dtype(trait[1])].append(i)
        buffers = []
        for positions in members.values():
            shards = [distributed.local(self._parameters[i]) for i in positions]
            spare = 0 if self._group is None else 1 + _NOTES * len(positions)
            buffers.append((FlatBuffer(shards, spare, self._backend), positions))
        self._traits, self._buffers = traits, buffers
        self._places = {i: (buffer, slot) for buffer, positions in buffers for slot, i in enumerate(positions)}
        self._store(held)

    def add_one(self, i: int, grad: Tensor, weight: Weight) -> None:
        """`add` for a single gradient. It runs once for each parameter in a backward pass, so it is kept short."""
        if i in self._places and not self._sparse and not grad.is_sparse:
            buffer, slot = self._places[i]
            buffer.add((slot,), (grad,), weight.converted_for(buffer))
        else:
            self.add({i: grad}, weight)

    def add(self, grads: Mapping[int, Tensor], weight: Weight | Scalar) -> None:
        """Add `weight` times each gradient to the sum at its position. A plain scalar keeps its full range."""
        if not grads.keys() <= self._places.keys():
            self.lay_out(list(grads))
        dense: dict[FlatBuffer, tuple[list[int], list[Tensor]]] = defaultdict(lambda: ([], []))
        sparse = {}
        for i, grad in grads.items():
            if grad.is_sparse:
                sparse[i] = grad
            else:
                buffer, slot = self._places[i]
                slots, tensors = dense[buffer]
                slots.append(slot)
                tensors.append(grad)
        for buffer, (slots, tensors) in dense.items():
            buffer.add(slots, tensors, weight.converted_for(buffer) if isinstance(weight, Weight) else weight)
        for i, grad in sparse.items():
            term = grad.detach().to(compute_dtype(grad.dtype)).coalesce()
            term = _scaled(term, weight.value if isinstance(weight, Weight) else weight)
            self._sparse[i] = (self._sparse[i] + term).coalesce() if i in self._sparse else term

    def held(self) -> dict[int, Tensor]:
        """The sum of each parameter that has one. The dense ones are views of the buffers."""
        dense = {
            i: view
            for buffer, positions in self._buffers
            for i, view, filled in zip(positions, buffer.slots, buffer.filled, strict=True)
            if filled
        }
        for i in self._sparse.keys() & dense.keys():  # One dense gradient makes the sum dense.
            _add_sparse_(dense[i], self._sparse.pop(i))
        return dense | self._sparse

    def load(self, sums: Mapping[int, Tensor]) -> None:
        self.reset()
        if sums:  # A TrainStep that never accumulates must not get a buffer here.
            self.lay_out(list(sums))
            self._store(sums)

    def _store(self, sums: Mapping[int, Tensor]) -> None:
        for i, value in sums.items():
            buffer, slot = self._places[i]
            if value.is_sparse:
                self._sparse[i] = value.to(buffer.flat.device, buffer.flat.dtype, copy=True).coalesce()
            else:
                buffer.slots[slot].copy_(value)
                buffer.mark([slot])

    def reset(self) -> None:
        self._sparse = {}
        for buffer, _ in self._buffers:
            buffer.reset()

    def all_reduce(self, weight: Scalar) -> Scalar:
        """Sum over the ranks, with one all-reduce for each buffer. Returns the sum of their weights.

        The buffer's tail carries the weight, and notes from which a rank learns of the sums that only others have.
        Sparse sums are sent as dense ones, because their indices differ between ranks.
        """
        total, held = weight, self.held()
        for buffer, positions in self._buffers:
            filled = buffer.filled
            for i, view, is_filled in zip(positions, buffer.slots, filled, strict=True):
                if not is_filled:
                    view.zero_()
                    if i in held:
                        _add_sparse_(view, held[i])
            notes = torch.tensor([_notes(held.get(i)) for i in positions], dtype=torch.float32, device="cpu")
            buffer.tail[1:].copy_(notes.flatten(), non_blocking=True)
            buffer.tail[:1].fill_(place(weight, buffer.tail.device))
            dist.all_reduce(buffer.flat, group=self._group)
            total = buffer.tail[0].real.clone()
            if not all(filled):  # Reading the notes is a host sync, and only an empty slot needs them.
                self._adopt(buffer, positions, buffer.tail[1:].real.view(-1, _NOTES).tolist())
        return total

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
        for buffer, positions in self._buffers:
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
