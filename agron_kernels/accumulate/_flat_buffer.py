"""One flat tensor with a slot for each parameter of one device."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends import extension
from .._backends.protocol import Blend, Scalar, compute_dtype
from .._core import checks, dispatch, tensor_lists, torch_compat
from .._core.scalars import place
from .._core.tensor_lists import Signature

_ADD = Signature(("the sum of gradient {}", "gradient {}"), (True, False))
_DRAIN = Signature(("gradient {}", "the sum of gradient {}"), (True, False))
_FLOAT32 = torch.finfo(torch.float32)


class _PlainLayout:
    """The bookkeeping of the extension's `AccumulationBuffer`, for the back ends that do not use the extension."""

    def __init__(self, numels: Sequence[int]) -> None:
        *self.offsets, self.size = itertools.accumulate((-(-n // 16) * 16 for n in numels), initial=0)
        self.filled = [False] * len(numels)

    def mark(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self.filled[slot] = True

    def reset(self) -> None:
        self.filled = [False] * len(self.filled)


class FlatBuffer:
    """The sums of the gradients of some parameters.

    A slot is "filled" once it has received a gradient in this window. The first gradient overwrites the slot, so no
    pass over memory is spent on zeroing it.

    Attributes:
        slots: views of `flat`, each in the shape and memory order of its parameter.
        tail: `spare` more elements at the end of `flat`, for numbers that share the all-reduce of the sums.
    """

    def __init__(self, parameters: Sequence[Tensor], spare: int, backend: str | None) -> None:
        like = torch.empty(0, dtype=compute_dtype(parameters[0].dtype), device=parameters[0].device)
        self._choose_kernel(like, backend)
        # These have no gaps, and the same order of dimensions in memory as their parameters.
        models = [torch.empty_like(p, device="meta") for p in parameters]
        self._layout: Any = (
            extension.module.AccumulationBuffer([m.shape for m in models], [m.stride() for m in models])
            if self._native
            else _PlainLayout([m.numel() for m in models])
        )
        size = self._layout.size
        with torch.inference_mode(False):  # Later windows write to it.
            flat = like.new_empty(size + spare)
        self.flat, self.tail = extension.prefer_huge_pages(flat), flat[size:]
        self.slots = [
            flat.as_strided(m.shape, m.stride(), at) for m, at in zip(models, self._layout.offsets, strict=True)
        ]
        if spare:  # An all-reduce also reads the padding between the slots.
            flat.zero_()

    def _choose_kernel(self, flat: Tensor, backend: str | None) -> None:
        """Decide how gradients are added to a buffer of this tensor's dtype and device."""
        self._backend = dispatch.requested(backend)
        self._launcher = 0
        if flat.dtype is torch.float32 and self._backend in (None, "native"):
            self._launcher, problem = extension.cuda_launcher(flat.device)
            if flat.is_cuda and self._backend == "native":
                if problem:
                    raise ValueError(f"backend 'native' cannot accumulate on {flat.device}: {problem}")
                self._backend = dispatch.first_choice(flat.device)[0]  # for all that the CUDA kernel cannot do
            elif problem and extension.expects_cuda_kernel(flat.device):
                instead = dispatch.first_choice(flat.device)[0]
                checks.warn_once(f"agron_kernels accumulates with backend {instead!r}, which is slower: {problem}")
        self._native = bool(self._launcher) or dispatch.choose(self._backend, flat, "the buffer") == "native"

    @property
    def filled(self) -> list[bool]:
        return self._layout.filled

    def mark(self, slots: Sequence[int]) -> None:
        self._layout.mark(slots)

    def reset(self) -> None:
        self._layout.reset()

    def converted(self, weight: Scalar) -> Scalar:
        """A micro-batch's weight on this buffer's device, and in the dtype that its fastest kernel reads."""
        weight = place(weight, self.flat.device)
        return weight.float() if self._launcher and isinstance(weight, Tensor) else weight

    def add(self, slots: Sequence[int], grads: Sequence[Tensor], weight: Scalar) -> None:
        """Add `weight` times each gradient to its slot. The slots must ascend, and `weight` comes from `place`."""
        add_natively = self._add_natively if dispatch.checker is None else self._add_checked
        if self._native and add_natively(slots, grads, weight):
            return
        filled, plans = self.filled, {}
        for mode, again in ((Blend.SCALE, False), (Blend.ADD, True)):
            if any(filled[slot] == again for slot in slots):
                sums = [self.slots[slot] if filled[slot] == again else None for slot in slots]
                plans[mode] = tensor_lists.plan([sums, grads], _ADD, self._backend)
        for mode, plan in plans.items():
            plan.update("blend_", mode, weight)
        self.mark(slots)

    def _add_natively(self, slots: Sequence[int], grads: Sequence[Tensor], weight: Scalar) -> bool:
        """Returns False, with nothing written, if the extension cannot take this weight or some gradient's strides."""
        if self._launcher and not _fits_float32(weight):
            return False
        try:
            if self._launcher:
                with torch.cuda.device_of(self.flat):
                    stream = torch_compat.current_cuda_stream(self.flat.device) if self.flat.is_cuda else 0
                    self._layout.add_cuda(self.flat, slots, tuple(grads), weight, self._launcher, stream)
            else:
                self._layout.add(self.flat, slots, tuple(grads), float(weight), torch.get_num_threads())
        except extension.module.Irregular:
            return False
        return True

    def _add_checked(self, slots: Sequence[int], grads: Sequence[Tensor], weight: Scalar) -> bool:
        """This kernel is no primitive of a back end, so it is handed to `ak.checked()` here."""
        check: Any = dispatch.checker
        filled = self.filled
        arguments = [self.slots[slot] for slot in slots], grads, [filled[slot] for slot in slots], weight
        return check("native", "accumulate", lambda: self._add_natively(slots, grads, weight), *arguments)

    def drain(self, slots: Sequence[int], dtypes: Sequence[torch.dtype], scale: Scalar) -> list[Tensor]:
        """New tensors that hold these slots times `scale`, rounded once."""
        sums = [self.slots[slot] for slot in slots]
        outs = [extension.prefer_huge_pages(torch.empty_like(s, dtype=d)) for s, d in zip(sums, dtypes, strict=True)]
        tensor_lists.plan([outs, sums], _DRAIN, self._backend).update("blend_", Blend.SCALE, scale)
        return outs


def _fits_float32(weight: Scalar) -> bool:
    """Whether the CUDA kernel, whose weight is a float32, would keep all of this weight's precision.

    A weight that was divided by a large loss scale can be too small for that. A tensor cannot be read here, so one
    that `converted` has not narrowed is left to `blend_`.
    """
    if isinstance(weight, Tensor):
        return weight.dtype is torch.float32
    return weight == 0 or _FLOAT32.tiny <= weight <= _FLOAT32.max
