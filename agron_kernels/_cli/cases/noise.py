"""The expected values of our gradient noise, and the fastest way to add noise in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

STD = 0.25

_SEED = 1
_CACHED_ELEMENTS = 1 << 20


def seeded() -> torch.Generator:
    return torch.Generator().manual_seed(_SEED)


def with_first_noise(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors plus the noise that the first call with the generator `seeded()` adds, in float64."""
    key = int(torch.randint(2**63 - 1, (), generator=seeded(), device="cpu"))
    return [t + STD * _normals(key, position, t.numel()).view(t.shape) for position, t in enumerate(tensors)]


def _normals(key: int, position: int, count: int) -> Tensor:
    """Compute Philox4x32-10 and Box-Muller. This shares no code with the reference back end, so it can check it."""
    words = np.zeros((4, math.ceil(count / 4)), np.uint32)
    words[0], words[2] = np.arange(words.shape[1]), position
    keys = np.array([[key % 2**32], [key // 2**32]], np.uint32)
    for _ in range(10):
        products = words[[2, 0]] * np.array([[0xCD9E8D57], [0xD2511F53]], np.uint64)
        words[0::2], words[1::2] = (products >> 32) ^ words[1::2] ^ keys, products
        keys += np.array([[0x9E3779B9], [0xBB67AE85]], np.uint32)
    radius = np.sqrt(-2 * np.log(((words[0::2] >> 8) + 1) / 2**24))
    points = radius * np.exp(2j * np.pi * (words[1::2] / 2**32))
    return torch.from_numpy(points.T.copy().view(np.float64).ravel()[:count])


def through_scratch(grads: Sequence[Tensor]) -> Callable[[], None]:
    """Return a function that adds noise through one reused buffer. On a CPU the buffer is small, to stay in cache."""
    room = _CACHED_ELEMENTS if grads[0].is_cpu else math.inf
    groups: list[list[Tensor]] = []
    sizes: list[int] = []
    for grad in grads:
        if not groups or sizes[-1] + grad.numel() > room:
            groups.append([])
            sizes.append(0)
        groups[-1].append(grad)
        sizes[-1] += grad.numel()
    scratch = grads[0].new_zeros(max(sizes))
    batches = []
    for group, size in zip(groups, sizes, strict=True):
        pieces = scratch[:size].split([g.numel() for g in group])
        batches.append((group, scratch[:size], [piece.view_as(g) for piece, g in zip(pieces, group, strict=True)]))

    def add() -> None:
        for group, used, views in batches:
            used.normal_()
            torch._foreach_add_(group, views, alpha=STD)

    return add
