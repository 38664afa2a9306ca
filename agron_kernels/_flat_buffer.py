"""One flat tensor with a slot for each parameter of one device."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _checks, _dispatch, _tensor_lists
from ._backends import extension
from ._backends.protocol import Blend, Scalar, compute_dtype
from ._scalars import place
from ._tensor_lists import Plan, Signature

_ADD = Signature(("the sum of gradient {}", "gradient {}"), (True, False))
_DRAIN = Signature(("gradient {}", "the sum of gradient {}"), (True, False))


class _PlainLayout:
    """The bookkeeping of the extension's `AccumulationBuffer`, for an install without the extension."""

    def __init__(self, numels: Sequence[int]) -> None:
        *self.offsets, self.size = itertools.accumulate((-(-n // 16) * 16 for n in numels), initial=0)
        self.filled = [False] * len(numels)

    def mark(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self.filled[slot] = True

    def reset(self) -> None:
        self.filled = [False] * len(self.filled)


def blend(plan: Plan, mode: Blend, weight: Scalar) -> None:
    plan.update(lambda backend, batch: backend.blend_(batch, mode, place(weight, batch.device)))


class FlatBuffer:
    """Sums of gradients. A window's first gradient overwrites its slot, so no pass is spent on zeroing.

    Attributes:
        slots: views of `flat`, each in the shape and memory order of its parameter.
        tail: `spare` more elements, to travel with the sums in an all-reduce.
    """

    def __init__(self, parameters: Sequence[Tensor], spare: int, backend: str | None) -> None:
        models = [torch.empty_like(p, device="meta") for p in parameters]  # dense, in the parameter's order
        if extension.module is None:
            self._layout: Any = _PlainLayout([m.numel() for m in models])
        else:
            self._layout = extension.module.AccumulationBuffer([m.shape for m in models], [m.stride() for m in models])
        size, first = self._layout.size, parameters[0]
        flat = torch.empty(size + spare, dtype=compute_dtype(first.dtype), device=first.device)
        self.flat, self.tail = extension.prefer_huge_pages(flat), flat[size:]
        self.slots = [
            flat.as_strided(m.shape, m.stride(), at) for m, at in zip(models, self._layout.offsets, strict=True)
        ]
        if spare:  # an all-reduce reads the gaps between slots too
            flat.zero_()
        self._backend = _dispatch.requested(backend)
        self._launcher = 0
        if flat.dtype is torch.float32 and self._backend in (None, "native"):
            self._launcher, problem = extension.cuda_launcher(flat.device)
            if flat.is_cuda and self._backend == "native":
                if problem:
                    raise ValueError(f"backend 'native' cannot accumulate on {flat.device}: {problem}")
                self._backend = _dispatch.first_choice(flat.device)[0]  # the CUDA kernel only adds
            elif problem and extension.expects_cuda_kernel(flat.device):
                instead = _dispatch.first_choice(flat.device)[0]
                _checks.warn_once(f"agron_kernels accumulates with backend {instead!r}, which is slower: {problem}")
        self._native = bool(self._launcher) or _dispatch.choose(self._backend, flat, "the buffer") == "native"

    @property
    def filled(self) -> list[bool]:
        return self._layout.filled

    def mark(self, slots: Sequence[int]) -> None:
        self._layout.mark(slots)

    def reset(self) -> None:
        self._layout.reset()

    def add(self, slots: Sequence[int], grads: Sequence[Tensor], weight: Scalar) -> None:
        if self._native and self._add_natively(slots, grads, place(weight, self.flat.device)):
            return
        filled, plans = self.filled, {}
        for mode, again in ((Blend.SCALE, False), (Blend.ADD, True)):
            sums = [self.slots[slot] if filled[slot] == again else None for slot in slots]
            plans[mode] = _tensor_lists.plan([sums, grads], _ADD, self._backend)
        for mode, plan in plans.items():
            blend(plan, mode, weight)
        self.mark(slots)

    def _add_natively(self, slots: Sequence[int], grads: Sequence[Tensor], weight: Scalar) -> bool:
        """False, with nothing written, if some gradient is not laid out as its slot is."""
        try:
            if self._launcher:
                weight = weight.float() if isinstance(weight, Tensor) else weight
                with torch.cuda.device_of(self.flat):
                    stream = torch._C._cuda_getCurrentRawStream(self.flat.device.index) if self.flat.is_cuda else 0
                    self._layout.add_cuda(self.flat, slots, tuple(grads), weight, self._launcher, stream)
            else:
                self._layout.add(self.flat, slots, tuple(grads), float(weight), torch.get_num_threads())
        except extension.module.Irregular:
            return False
        return True

    def drain(self, slots: Sequence[int], dtypes: Sequence[torch.dtype], scale: Scalar) -> list[Tensor]:
        """New tensors that hold these slots times `scale`, rounded once."""
        sums = [self.slots[slot] for slot in slots]
        outs = [extension.prefer_huge_pages(torch.empty_like(s, dtype=d)) for s, d in zip(sums, dtypes, strict=True)]
        blend(_tensor_lists.plan([outs, sums], _DRAIN, self._backend), Blend.SCALE, scale)
        return outs
