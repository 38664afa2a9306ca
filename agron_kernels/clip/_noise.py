"""Keys for the noise stream."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends.protocol import Noise, Scalar
from .._core import checks, distributed
from .._core.scalars import as_tensor


def fresh_key(generator: torch.Generator | None, device: torch.device) -> Tensor:
    """A 0-d int64 on the generator's device, where it can stay unread."""
    if generator is not None:
        checks.instance("generator", generator, torch.Generator)
        return torch.randint(2**63 - 1, (), generator=generator, device=generator.device)
    return torch.randint(2**63 - 1, (), device=device)


class NoiseStream:
    """One key and a count of steps: noise that can be saved, and that all ranks share however they were seeded.

    The functions of `clip` take one as their `generator`.
    """

    def __init__(self, generator: torch.Generator | None = None) -> None:
        self._key = int(fresh_key(generator, torch.device("cpu")))
        self._count = torch.zeros((), dtype=torch.int64, device="cpu")
        self._agreed = False

    def agree(self, group: Any = None) -> None:
        """Take the key of the group's first rank. Only the first call is a collective."""
        if not self._agreed and distributed.world_size() > 1:
            box = [self._key]
            dist.broadcast_object_list(box, group=group, group_src=0)
            self._key, self._agreed = box[0], True

    def noise(self, std: Scalar, device: torch.device, starts: Sequence[int] | None = None) -> Noise:
        """This step's noise. Its `step` is the stream's own count, which a kernel may advance in place of `advance`."""
        self.agree()
        if self._count.device != device:
            self._count = as_tensor(self._count, device, torch.int64)
        return Noise(std, self._key, self._count, 0, starts)

    def advance(self, stepped: Tensor | None = None) -> None:
        self._count += 1 if stepped is None else stepped

    def state_dict(self) -> dict[str, int]:
        return {"key": self._key, "count": int(self._count)}

    @classmethod
    def from_state(cls, state: Any) -> NoiseStream:
        checks.state("the noise stream", state, 1, ("key", "count"))
        stream = cls(torch.Generator())  # leaves the global generator alone
        stream._key = checks.integer("the noise key", state["key"])
        stream._count.fill_(checks.integer("the noise count", state["count"], 0))
        return stream
