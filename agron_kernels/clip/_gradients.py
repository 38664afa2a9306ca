"""A list of gradients of any kind (dense, sparse, sharded), and the norm, clip and noise on it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import Adjustment, Column, Noise, Scalar, compute_dtype, real_dtype
from .._backends.reference.lists import p_norm
from .._core import checks, distributed, memory, tensor_lists, torch_compat
from .._core.scalars import place
from .._core.tensor_lists import Plan, Signature
from ._noise import NoiseStream

_NAMES = ("parameters[{}].grad",)
_READ = Signature(_NAMES, (False,))


class Gradients:
    """Checked gradients, with None for a parameter that has none.

    Sparse and `Partial` gradients store terms of a sum, so the kernels work on a summed copy of them.
    `leading` is a regular plan whose first column they are, which saves scanning them again.
    """

    def __init__(
        self,
        grads: Column,
        backend: str | None,
        *,
        write: bool = False,
        noisy: bool = False,
        leading: Plan | None = None,
    ) -> None:
        signature = Signature(_NAMES, (write,), row_major=noisy)
        self._given, self._backend = grads, backend
        self._summed: list[Any] = []
        self._values: list[Any] = []  # the dense local tensor of each
        self.meshes: list[Any] = []
        self.starts: list[int] | None = None
        plan = leading.part(0, len(grads), signature) if leading else tensor_lists.regular([grads], signature, backend)
        self._plan = plan or self._unwrap(signature)
        self.device = next((g.device for g in grads if g is not None), None)

    def _unwrap(self, signature: Signature) -> Plan:
        first_rows = {id(g): i for i, g in reversed(list(enumerate(self._given)))}
        grads = [g if first_rows[id(g)] == i else None for i, g in enumerate(self._given)]
        for i, g in enumerate(grads):
            if g is not None and g.is_sparse:
                if signature.row_major:
                    raise ValueError(f"{_NAMES[0].format(i)} is sparse, and noise would make it dense")
                grads[i] = g.detach().to(compute_dtype(g.dtype), copy=True).coalesce()
        self._summed = distributed.summed(grads)
        self.meshes = distributed.meshes(grads)
        if self.meshes:
            self.starts = [distributed.stream_start(g) for g in self._summed]
        self._values = [_values(g) for g in self._summed]
        for i in borrowers(self._values):
            if signature.written[0]:
                self._values[i].data = self._values[i].detach().clone()
            else:
                self._values[i] = self._values[i].detach().clone()
        return tensor_lists.plan([self._values], signature, self._backend)

    def norm(self, p: float, scale: Scalar = 1.0) -> Tensor:
        """The norm of the gradients times `scale`: the same plain tensor on all ranks. There is a gradient."""
        assert self.device is not None
        total = self._sharded_norm(p) if self.meshes else _join(self._norms(self._plan, p), p)
        if isinstance(scale, Tensor) or scale != 1:
            total = total * place(scale, self.device)
        wide = torch.float64 in map(real_dtype, self._plan.dtypes(0))
        return total.to(torch.float64 if wide else torch.float32)

    def _norms(self, plan: Plan, p: float) -> list[Tensor]:
        return [norm.to(self.device) for norm in plan.measure(lambda backend, batch: backend.norm(batch, p))]

    def _sharded_norm(self, p: float) -> Tensor:
        """One all-reduce a mesh. A replica adds 0 times its norm: nothing, unless it overflowed here alone."""
        norms: list[Tensor] = []
        for mesh in self.meshes:
            mine = [g is not None and getattr(g, "device_mesh", self.meshes[-1]) == mesh for g in self._summed]
            parts = [0 * norm for norm in norms]
            for counted in (True, False):
                column = [
                    values if member and distributed.counts_here(g, mesh) == counted else None
                    for g, values, member in zip(self._summed, self._values, mine, strict=True)
                ]
                parts += [norm * counted for norm in self._norms(tensor_lists.plan([column], _READ, self._backend), p)]
            norms.append(p_norm(distributed.gather_over(mesh, _join(parts, p)), p).to(self.device))
        return _join(norms, p)

    def noise(self, std: Scalar, source: Tensor | NoiseStream) -> Noise:
        """The noise of a stream's next step, or of a fresh key, which replicas of a DTensor must share."""
        assert self.device is not None
        if isinstance(source, NoiseStream):
            return source.noise(std, self.device)._replace(starts=self.starts)
        for mesh in self.meshes:
            source = distributed.broadcast_over(mesh, source)
        return Noise(std, source, starts=self.starts)

    def adjust_(self, adjustment: Adjustment) -> None:
        self._plan.update(lambda backend, batch: backend.scale_noise_(batch, place(adjustment, batch.device)))
        if self._summed:
            self._write_back()

    @torch.no_grad()
    def _write_back(self) -> None:
        distributed.mark_written(self._given)
        for given, summed in zip(self._given, self._summed, strict=True):
            if given is None or summed is None:
                continue
            if given.is_sparse:
                given.copy_(summed.to(given.dtype))
            elif distributed.is_partial(given):
                distributed.store_partial(given, _values(summed))


def _values(g: Any) -> Any:
    return torch_compat.sparse_values(g) if g is not None and g.is_sparse else distributed.local(g)


def borrowers(grads: Column) -> list[int]:
    """The gradients that fill the very memory of an earlier one, and so need a copy to count and change apart.

    Autograd makes them: after `(a[None] + b[None]).backward(g)`, the gradients of a and b are both views of g.
    """
    owners: dict[Any, int] = {}
    found = []
    for i, g in enumerate(grads):
        if g is not None and g.layout is torch.strided and memory.is_addressable(g) and g.numel():
            memory.check_storage(_NAMES[0].format(i), g)
            if memory.is_dense(g) and owners.setdefault((g.device, g.data_ptr(), g.nbytes), i) != i:
                found.append(i)
    return found


def _join(norms: list[Tensor], p: float) -> Tensor:
    return norms[0] if len(norms) == 1 else p_norm(torch.stack(norms), p)


def is_finite(norm: Tensor) -> Tensor:
    return norm < math.inf  # one kernel, where Tensor.isfinite takes four


def _nothing_to_do() -> Tensor:
    checks.warn("no parameter has a gradient; was the iterator used up, or backward not called?")
    return torch.zeros((), dtype=torch.float32)


def measure(grads: Column, p: float, backend: str | None) -> Tensor:
    gradients = Gradients(grads, backend)
    return _nothing_to_do() if gradients.device is None else gradients.norm(p)


def clip_(
    grads: Column,
    p: float | None,
    max_norm: Scalar,
    clip_value: Scalar,
    noise_std: Scalar,
    source: Tensor | NoiseStream | None,
    error_if_nonfinite: bool,
    backend: str | None,
) -> Tensor:
    """Clip, then add noise if there is a `source` for it. Without `p`, no norm is taken and 0 comes back."""
    gradients = Gradients(grads, backend, write=True, noisy=source is not None)
    if gradients.device is None:
        return _nothing_to_do()
    norm = None if p is None else gradients.norm(p)
    if error_if_nonfinite and norm is not None and not is_finite(norm):
        raise RuntimeError(f"the norm of order {p} of the gradients is non-finite, so they cannot be clipped")
    noise = None if source is None else gradients.noise(noise_std, source)
    gradients.adjust_(Adjustment(norm, max_norm, 1.0, clip_value, noise))
    if isinstance(source, NoiseStream):
        source.advance(None if norm is None else is_finite(norm))
    return torch.zeros((), dtype=torch.float32, device="cpu") if norm is None else norm
