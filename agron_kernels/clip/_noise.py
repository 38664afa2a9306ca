"""The keys that select a noise stream. The stream itself is defined in _backends/reference/noise.py."""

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
    """A random 0-d int64. It stays on the generator's device, so drawing it needs no host sync."""
    if generator is not None:
        checks.instance("generator", generator, torch.Generator)
        return torch.randint(2**63 - 1, (), generator=generator, device=generator.device)
    return torch.randint(2**63 - 1, (), device=device)


class NoiseStream:
    """One key and a count of steps. This noise can be saved, and all ranks share it however they were seeded.

    The functions of `clip` take one as their `generator`.
    """

    _loaded = False  # whether the stream was loaded since the ranks last agreed on it

    def __init__(self, generator: torch.Generator | None = None) -> None:
        self._key = int(fresh_key(generator, torch.device("cpu")))
        with torch.inference_mode(False):  # Later steps write to it.
            self._count = torch.zeros((), dtype=torch.int64, device="cpu")
        self._agreed = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        with torch.inference_mode(False):  # Loading an optimizer's state copies the stream, perhaps in that mode.
            vars(self).update(state, _count=state["_count"].clone())

    @property
    def may_differ(self) -> bool:
        """Whether this rank has reason to think that the stream of another rank is not the same."""
        return not self._agreed or self._loaded

    def agree(self, group: Any = None, again: bool = False) -> None:
        """Take the key and the count of the group's first rank.

        Only the first call is a collective, and later ones with `again`, which all ranks must then pass.
        """
        if (again or not self._agreed) and distributed.world_size() > 1:
            box = [self._key, int(self._count)]
            dist.broadcast_object_list(box, group=group, group_src=0)
            self._count.fill_(box[1])
            self._key, self._agreed, self._loaded = box[0], True, False

    def noise(self, std: Scalar, device: torch.device, starts: Sequence[int] | None = None) -> Noise:
        """This step's noise. Its `step` is the stream's own count, which a kernel may advance in place of `advance`."""
        self.agree()
        if self._count.device != device:
            with torch.inference_mode(False):
                self._count = as_tensor(self._count, device, torch.int64)
        return Noise(std, self._key, self._count, 0, starts)

    def advance(self, stepped: Tensor | None = None) -> None:
        self._count += 1 if stepped is None else stepped

    def state_dict(self) -> dict[str, int]:
        return {"key": self._key, "count": int(self._count)}

    @classmethod
    def from_state(cls, state: Any, replacing: NoiseStream | None = None) -> NoiseStream:
        """A saved stream. Pass the stream that it replaces, so that a rank that loads alone does not wait for others.

        The ranks then agree on the new stream only if they had not yet agreed on the old one, or if the state is of
        another stream that has never been used. Each rank may have saved its own key for such a stream.
        """
        checks.state("the noise stream", state, 1, ("key", "count"))
        key, count = checks.integer("the noise key", state["key"]), checks.integer("the noise count", state["count"], 0)
        if not 0 <= key < 2**63 or count >= 2**63:
            raise ValueError(f"the noise key and the noise count must lie in [0, 2**63), got {key} and {count}")
        stream = cls(torch.Generator())  # This leaves the global generator alone.
        stream._key, stream._loaded = key, True
        stream._count.fill_(count)
        stream._agreed = replacing is not None and replacing._agreed and (count > 0 or key == replacing._key)
        return stream
