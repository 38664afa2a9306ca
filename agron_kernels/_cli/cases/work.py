"""The interface through which `verify` and `bench` run an op."""

from __future__ import annotations

import abc
import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Shape = tuple[int, ...]
Run = Callable[[], Any]
# The baselines by name. Each is set up on demand, because it may need gigabytes or fail to import.
Peers = dict[str, Callable[[], Run]]
Outputs = dict[str, list[Tensor]]

_PERIOD = 65521  # the length of the random pattern; a prime, so that no two rows of a matrix are alike
_PLACES, _ALIGNMENT = 16, 512  # a moving tensor has this many addresses, as many bytes apart as CUDA's allocations


class Work(abc.ABC):
    """The inputs of one op, and the ways to compute it. Ours and the baselines read and write the same tensors."""

    noisy = False  # if set, the baselines draw different noise, so their results cannot be checked

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.generator = torch.Generator().manual_seed(0)
        self.written: Outputs = {}  # the tensors that the op updates in place, by output name
        self._patterns: dict[int, Tensor] = {}
        self._moving: dict[int, _MovingTensor] = {}

    @abc.abstractmethod
    def ours(self, backend: str | None) -> Run: ...

    @abc.abstractmethod
    def peers(self) -> Peers:
        """Return the baselines, which do the same work in PyTorch. "eager" is what most people write."""

    @abc.abstractmethod
    def truth(self) -> Outputs:
        """Compute the expected outputs of a first run in float64, without using this package's ops."""

    def outputs(self, returned: Any) -> Outputs:
        """Name the outputs of a run, given its return value."""
        return self.written

    def tolerance(self, output: str) -> float:
        """Return the error allowed beyond the final rounding, relative to the output's largest value or update."""
        return 3e-4 if self.noisy else 1e-5  # the first is about 1e-3 of the noise's standard deviation

    def traffic(self) -> dict[str, int]:
        """Return the fewest bytes that the op must move, for each mix of reads and writes in `measure.Bandwidth`."""
        return {}

    def state_bytes(self) -> dict[str, float]:
        """Return the bytes of optimizer state for each weight, of "ours" and of each baseline that has run."""
        return {}

    def gradients(self) -> Sequence[Tensor]:
        """Return the gradients that the op takes as input."""
        return ()

    def let_gradients_move(self) -> None:
        """Make `restore` give each gradient a new address, as `zero_grad` and a backward pass may in training."""
        choices = random.Random(0)
        self._moving = {id(grad): _MovingTensor(grad, choices) for grad in self.gradients()}

    def flat_alias(self, tensor: Tensor) -> Tensor:
        """Return a one-dimensional tensor on the same memory, which follows `tensor` if that moves."""
        alias = tensor.view(-1).data
        if id(tensor) in self._moving:
            self._moving[id(tensor)].aliases.append(alias)
        return alias

    @torch.no_grad()
    def restore(self) -> None:
        """Undo a run."""
        for moving in self._moving.values():
            moving.move()
        stale = [*(moving.tensor for moving in self._moving.values()), *itertools.chain(*self.written.values())]
        for key, tensor in {id(tensor): tensor for tensor in stale}.items():
            _tile(tensor, self._patterns[key])

    def random(
        self,
        shapes: Sequence[Shape],
        dtype: torch.dtype | None = None,
        shaped: Callable[[Tensor], Tensor] | None = None,
    ) -> list[Tensor]:
        """Make tensors of standard normal values, transformed by `shaped`.

        Large tensors repeat a pattern. That is quick to make, and restoring them needs no second copy.
        """
        tensors = [torch.empty(shape, dtype=dtype or self.dtype, device=self.device) for shape in shapes]
        for tensor in tensors:
            pattern = torch.randn(min(tensor.numel(), _PERIOD), generator=self.generator, device="cpu")
            self._patterns[id(tensor)] = pattern = (shaped(pattern) if shaped else pattern).to(tensor)
            _tile(tensor, pattern)
        return tensors


class _MovingTensor:
    """Moves a tensor about in a slightly larger buffer. The tensor object stays the same, and its values are lost.

    Each tensor of a list picks its next address at random, so the list's addresses as a whole do not repeat.
    """

    def __init__(self, tensor: Tensor, choices: random.Random) -> None:
        self.tensor, self._choices, self._place = tensor, choices, 0
        self.aliases: list[Tensor] = []
        self._step = _ALIGNMENT // tensor.itemsize
        self._buffer = tensor.new_empty(tensor.numel() + _PLACES * self._step)
        tensor.data = self._window().view(tensor.shape).copy_(tensor)

    def move(self) -> None:
        self._place = (self._place + self._choices.randrange(1, _PLACES)) % _PLACES
        window = self._window()
        self.tensor.data = window.view(self.tensor.shape)
        for alias in self.aliases:
            alias.data = window

    def _window(self) -> Tensor:
        return self._buffer.narrow(0, self._place * self._step, self.tensor.numel())


def _tile(tensor: Tensor, pattern: Tensor) -> None:
    flat = tensor.view(-1)
    whole = len(flat) - len(flat) % _PERIOD
    if whole:
        flat[:whole].view(-1, _PERIOD).copy_(pattern)
    flat[whole:].copy_(pattern[: len(flat) - whole])


def elements(shapes: Sequence[Shape]) -> int:
    return sum(map(math.prod, shapes))


def exact(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return float64 copies on the CPU."""
    return [t.detach().to("cpu", torch.float64, copy=True) for t in tensors]
