"""Makes the averages, and keeps each paired with the tensor that the model holds under its name."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from .._backends.protocol import compute_dtype
from .._core import checks, distributed, modules, snapshot
from ._averages import is_averaged
from ._copies import shapes
from ._finite_buffers import FiniteBuffers
from ._update import Pairs

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def shadows_of(tensors: Mapping[str, Tensor], device: torch.device | str | None) -> dict[str, Tensor]:
    with torch.inference_mode(False):  # They are written in later calls.
        return {name: _shadow_of(name, tensor, device) for name, tensor in tensors.items()}


def _shadow_of(name: str, tensor: Tensor, device: torch.device | str | None) -> Tensor:
    if device is not None and distributed.is_dtensor(tensor) and torch.device(device).type != tensor.device.type:
        raise ValueError(f"{name} is a DTensor, whose shadow must stay on its mesh; leave device unset")
    dtype = compute_dtype(tensor.dtype) if is_averaged(tensor) else tensor.dtype
    return tensor.detach().to(device=tensor.device if device is None else device, dtype=dtype, copy=True)


def matching_tensors(slots: Mapping[str, modules.Slot], shadow: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors in these slots. Raises ValueError, with the names that differ, unless they fit the shadow."""
    tensors = {name: slot.tensor for name, slot in slots.items()}
    checks.same_shapes("the model has changed since the EMA was made, and", shapes(shadow), shapes(tensors))
    return tensors


class Tracked:
    """The pairs of a model and a shadow. They are valid while both hold the very same tensors, and `frozen` stay so."""

    def __init__(
        self, model: nn.Module, slots: Mapping[str, modules.Slot], shadow: dict[str, Tensor], copy_buffers: bool,
        frozen: list[Tensor],
    ) -> None:  # fmt: skip
        tensors = matching_tensors(slots, shadow)
        buffers = {name for name, slot in slots.items() if slot.is_buffer}
        averaged = [] if copy_buffers else [name for name in tensors if name in buffers and is_averaged(tensors[name])]
        self.finite_buffers = FiniteBuffers(averaged, shadow, tensors) if averaged else None
        sources = tensors if self.finite_buffers is None else tensors | self.finite_buffers.stand_ins
        copied = [copy_buffers and name in buffers for name in tensors]
        self.pairs = Pairs([shadow[name] for name in tensors], list(sources.values()), copied)
        self._shadow, self._snapshot = shadow, snapshot.take([shadow, *modules.tables(model)])
        self._frozen, self._ids = frozen, set(map(id, tensors.values()))
        self._beside = [(shadow[name], tensor) for name, tensor in tensors.items()]

    def holds(self, shadow: dict[str, Tensor]) -> bool:
        return shadow is self._shadow and self._snapshot.holds() and not any(map(_REQUIRES_GRAD, self._frozen))

    def follows(self, stepped: Sequence[Tensor], others: Iterable[Tensor]) -> bool:
        """Whether any of these has an average. A detached one, as from a `state_dict`, is known by its memory."""
        if not self._ids.isdisjoint(map(id, stepped)):
            return True
        return not set(map(_address, self.pairs.tensors)).isdisjoint(map(_address, (*stepped, *others)))

    def is_beside_model(self) -> bool:
        """Whether each average is on the device of its tensor."""
        if any(average.device != tensor.device for average, tensor in self._beside):
            return False
        # `.to()` moves parameters without replacing them. From now on, the first pair is enough to notice that.
        del self._beside[1:]
        return True


def _address(t: Tensor) -> int:
    return distributed.local(t).untyped_storage().data_ptr() if t.layout is torch.strided else id(t)
