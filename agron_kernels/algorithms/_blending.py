"""One fused pass from a list of tensors into another, for the algorithms that move a model's weights themselves."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._backends.protocol import Blend, Scalar
from .._core import distributed
from ..ema._averages import Averaging


def blend_(
    targets: Sequence[Tensor], sources: Sequence[Tensor], mode: Blend, weight: Scalar, backend: str | None
) -> None:
    """Blend floating-point tensors, which may be sharded alike."""
    Averaging(targets, sources, backend).plan.update("blend_", mode, weight)
    distributed.mark_written(targets)
    torch.clear_autocast_cache()  # An open autocast block would otherwise keep using its casts of the old weights.


def copy_(targets: Sequence[Tensor], sources: Sequence[Tensor], backend: str | None) -> None:
    blend_(targets, sources, Blend.SCALE, 1.0, backend)
