"""The norm, the clip and the noise on a list of gradients of any kind: dense, sparse or sharded."""

from __future__ import annotations

import math
import typing
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.protocol import Adjustment, Column, Noise, Scalar, compute_dtype, real_dtype, widest_dtype
from .._backends.reference.lists import p_norm
from .._core import atomic, checks, distributed, memory, torch_compat
from .._core.scalars import place
from .._core.tensor_lists import Plan, Scan, Signature
from ._noise import NoiseStream

_NAMES = ("parameters[{}].grad",)
_SIGNATURES = {(write, noisy): Signature(_NAMES, (write,), noisy) for write in (False, True) for noisy in (False, True)}


class Norms(NamedTuple):
    total: Tensor  # 0-d, over all gradients
    each: Tensor  # one for each position; 0 where there is no gradient

    @classmethod
    def of_nothing(cls, count: int, device: torch.device | None) -> Norms:
        return cls(*(torch.zeros(shape, dtype=torch.float32, device=device) for shape in ((), (count,))))


class Gradients:
    """Checked gradients, with None for a parameter that has none.

    A sparse gradient and a DTensor that is `Partial` store the terms of a sum, so the kernels work on a summed copy.

    Args:
        write: whether `adjust_` will be called.
        noisy: whether that call adds noise.
        plan: a regular plan whose first column is these gradients, which saves scanning them again. It is only read.

    Attributes:
        device: that of the first gradient. None if there is no gradient.
    """

    device: Any

    def __init__(
        self, grads: Column, backend: str | None, *, write: bool = False, noisy: bool = False, plan: Plan | None = None
    ) -> None:
        self._given, self._backend = grads, backend
        self._summed: dict[int, Any] = {}  # the sparse and sharded gradients by position, each with its terms added up
        self._values = grads  # the dense local tensor of each gradient
        self._repeats: list[tuple[int, int]] = []  # a gradient's later position, and its first
        self._meshes: list[Any] = []
        self._starts: list[int] | None = None
        self._plan = plan = plan or self._scan(_SIGNATURES[write, noisy]).plan(backend)
        if plan.is_regular and not self._summed:
            self.device = plan.parts[0].device if plan.parts else None
        else:
            self.device = next((g.device for g in grads if g is not None), None)

    def _scan(self, signature: Signature) -> Scan:
        scan = Scan([self._given], signature)
        if not scan.odd:
            return scan
        values = self._values = list(self._given)
        if self._unwrap(values, scan.odd, noisy=signature.row_major):
            scan = Scan([values], signature)
        shared = borrowers(values, scan.odd)
        copies: dict[int, Any] = {i: typing.cast(Tensor, values[i]).detach().clone() for i in shared}
        for i, copy in copies.items():
            if signature.written[0]:
                typing.cast(Tensor, values[i]).data = copy
            else:
                values[i] = copy
        return Scan([values], signature) if shared else scan

    def _unwrap(self, values: list[Any], odd: list[int], noisy: bool) -> bool:
        """Drop the repeats in `values`, and replace sparse and sharded gradients. Returns whether any was changed."""
        seen: dict[int, int] = {}
        for i in odd:
            g = values[i]
            if (first := seen.setdefault(id(g), i)) != i:
                values[i] = None
                self._repeats.append((i, first))
            elif g.is_sparse:
                if noisy:
                    raise ValueError(f"{_NAMES[0].format(i)} is sparse, and noise would make it dense")
                self._summed[i] = g.detach().to(compute_dtype(g.dtype), copy=True).coalesce()
        if distributed.any_dtensor(values[i] for i in odd):
            summed = distributed.summed(values)
            self._summed |= {i: summed[i] for i in odd if distributed.is_dtensor(summed[i])}
            self._meshes, self._starts = distributed.meshes(values), list(map(distributed.stream_start, summed))
        for i, g in self._summed.items():
            values[i] = torch_compat.sparse_values(g) if g.is_sparse else distributed.local(g)
        return bool(self._repeats or self._summed)

    def norm(self, p: float, scale: Scalar = 1.0) -> Tensor:
        """`scale` times the norm of the gradients, as the same plain tensor on all ranks. There must be a gradient."""
        if len(self._plan.parts) == 1 and not self._meshes:
            return self._plan.run(self._plan.parts[0], "norm", p, place(scale, self.device), self._dtype())
        return self.norms(p, scale).total

    def norms(self, p: float, scale: Scalar = 1.0) -> Norms:
        """As `norm`, with each gradient's own norm from the same read."""
        plan, device, dtype, count = self._plan, self.device, self._dtype(), len(self._given)
        scale = place(scale, device)
        if len(plan.parts) == 1 and not self._meshes:
            each = (torch.empty if plan.entries == count else torch.zeros)(count, dtype=dtype, device=device)
            total = plan.run(plan.parts[0], "norm", p, scale, dtype, each)
        else:
            each = torch.zeros(count, dtype=widest_dtype(device), device=device)
            plan.collect(each, lambda part, out: plan.run(part, "norm", p, 1.0, out.dtype, out))
            if self._meshes:
                grads = [self._summed.get(i, g) for i, g in enumerate(self._values)]
                each = distributed.whole_norms(each, grads, p, is_wide=dtype is torch.float64)
            total, each = (p_norm(each, p) * scale).to(dtype), (each * scale).to(dtype)
        for repeat, first in self._repeats:
            each[repeat] = each[first]
        return Norms(total, each)

    def _dtype(self) -> torch.dtype:
        is_wide = not self._plan.is_regular and torch.float64 in map(real_dtype, self._plan.dtypes(0))
        return torch.float64 if is_wide else torch.float32

    def noise(self, std: Scalar, source: Tensor | NoiseStream) -> Noise:
        """The noise of a stream's next step, or of a fresh key. All ranks of a mesh get the first one's key."""
        assert self.device is not None
        if isinstance(source, NoiseStream):
            return source.noise(std, self.device, self._starts)
        for mesh in self._meshes:
            source = distributed.broadcast_over(mesh, source)
        return Noise(std, source, starts=self._starts)

    def adjust_(self, adjustment: Adjustment) -> None:
        """Scale, clamp and add noise, in place."""
        self._plan.update("scale_noise_", adjustment)
        if self._summed:
            atomic.without_grad(self._write_back)

    def _write_back(self) -> None:
        distributed.mark_written(self._given)
        for i, summed in self._summed.items():
            given: Any = self._given[i]
            if given.is_sparse:
                given.copy_(summed.to(given.dtype))
            elif distributed.is_partial(given):
                distributed.store_partial(given, distributed.local(summed))


def borrowers(grads: Column, positions: Iterable[int]) -> list[int]:
    """Those of these gradients that share memory with another, and so need a copy to be counted and changed apart.

    Autograd makes them: after `(a[None] + b[None]).backward(g)`, the gradients of a and b are both views of g.
    """
    uses = []
    for i in positions:
        if (g := grads[i]) is not None and g.layout is torch.strided and not g.is_nested:
            memory.check_storage(name := _NAMES[0].format(i), g)
            uses.append(memory.Use(name, i, True, g))
    return sorted({later.position for _, later in memory.overlaps(uses)})


def is_finite(norm: Tensor) -> Tensor:
    return norm < math.inf  # a norm is never negative, and this is one kernel where `isfinite` takes four


def _nothing_to_do() -> Tensor:
    checks.warn("no parameter has a gradient; was the iterator used up, or backward not called?")
    return torch.zeros((), dtype=torch.float32)


def measure(grads: Column, p: float, backend: str | None) -> Tensor:
    gradients = Gradients(grads, backend)
    return _nothing_to_do() if gradients.device is None else gradients.norm(p)


def measure_each(grads: Column, p: float, backend: str | None) -> Tensor:
    gradients = Gradients(grads, backend)
    return _nothing_to_do().repeat(len(grads)) if gradients.device is None else gradients.norms(p).each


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
