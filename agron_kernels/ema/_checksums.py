"""Tells whether a model still has the weights that it had, by their values.

Version counters and hooks would miss a write through `.data`, and would not survive a move to another process.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from .._core import distributed

_PIECE = 1 << 22  # elements; bounds the temporary memory
_CASTS = (torch.float32, torch.bfloat16, torch.float16)

Checksums = dict[str, list[int]]


def of(weights: Mapping[str, Tensor]) -> Checksums:
    """Each weight has one for each dtype that it may be cast to, since a cast does not make it another weight."""
    return {name: [_checksum(weight, dtype) for dtype in _CASTS] for name, weight in weights.items()}


def differ(weights: Mapping[str, Tensor], checksums: Checksums) -> bool:
    """Ranks that shard the weights agree on the answer, so all of them must call this."""
    found = any(name not in weights or _checksum(weights[name]) not in own for name, own in checksums.items())
    for mesh in distributed.meshes(weights.values()):
        found = bool(distributed.gather_over(mesh, float(found)).any())
    return found


def _checksum(weight: Tensor, dtype: torch.dtype = torch.float32) -> int:
    """The sum of the float32 bit patterns. It is an integer, and so the same in any order and on any device."""
    values = distributed.local(weight).detach()
    values = values if values.layout is torch.strided else values.to_dense()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    pieces = values.reshape(-1).split(_PIECE)
    return int(sum(piece.to(dtype).float().view(torch.int32).sum() for piece in pieces))
