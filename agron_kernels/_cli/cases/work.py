"""What every op has to tell `verify` and `bench` about itself."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Shape = tuple[int, ...]
Run = Callable[[], Any]
Peers = dict[str, Callable[[], Run]]  # set up on demand, since one may need gigabytes or fail to import
Outputs = dict[str, list[Tensor]]

_PERIOD = 65521  # a prime, so that no two rows of a matrix are alike


class Work(abc.ABC):
    """The inputs of one op, and the ways to compute it. All of those read and write the same tensors."""

    noisy = False  # PyTorch draws other noise, so its results cannot be held against the truth

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.generator = torch.Generator().manual_seed(0)
        self.written: Outputs = {}  # what is updated in place, by the name of its output
        self._patterns: dict[int, Tensor] = {}

    @abc.abstractmethod
    def ours(self, backend: str | None) -> Run: ...

    @abc.abstractmethod
    def peers(self) -> Peers:
        """The same work in PyTorch. "eager" is what most people write."""

    @abc.abstractmethod
    def truth(self) -> Outputs:
        """The outputs of a first run on restored inputs, in float64 and without any code of this package's ops."""

    def outputs(self, returned: Any) -> Outputs:
        """What a run made, given what it returned."""
        return self.written

    def tolerance(self, output: str) -> float:
        """The error allowed on top of the rounding on store, as a share of the output's largest value or update."""
        return 3e-4 if self.noisy else 1e-5  # the first is about 1e-3 of the noise's standard deviation

    def traffic(self) -> dict[str, int]:
        """The fewest bytes that can do the work, by the kind of pass that moves them (see `measure.Bandwidth`)."""
        return {}

    @torch.no_grad()
    def restore(self) -> None:
        """Undo a run."""
        for tensors in self.written.values():
            for tensor in tensors:
                _tile(tensor, self._patterns[id(tensor)])

    def random(
        self,
        shapes: Sequence[Shape],
        dtype: torch.dtype | None = None,
        shaped: Callable[[Tensor], Tensor] | None = None,
    ) -> list[Tensor]:
        """Standard normal values, mapped by `shaped`.

        Large tensors repeat a pattern. That is quick to make, and restoring them needs no second copy.
        """
        tensors = [torch.empty(shape, dtype=dtype or self.dtype, device=self.device) for shape in shapes]
        for tensor in tensors:
            pattern = torch.randn(min(tensor.numel(), _PERIOD), generator=self.generator, device="cpu")
            self._patterns[id(tensor)] = pattern = (shaped(pattern) if shaped else pattern).to(tensor)
            _tile(tensor, pattern)
        return tensors


def _tile(tensor: Tensor, pattern: Tensor) -> None:
    flat = tensor.view(-1)
    whole = len(flat) - len(flat) % _PERIOD
    if whole:
        flat[:whole].view(-1, _PERIOD).copy_(pattern)
    flat[whole:].copy_(pattern[: len(flat) - whole])


def elements(shapes: Sequence[Shape]) -> int:
    return sum(map(math.prod, shapes))


def exact(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Float64 copies on the CPU."""
    return [t.detach().to("cpu", torch.float64, copy=True) for t in tensors]
