"""Puts the fused heads under TRL's trainers."""

from __future__ import annotations

import importlib.util

if importlib.util.find_spec("trl") is None:
    raise ModuleNotFoundError("this integration needs TRL: pip install 'agron-kernels[trl]'", name="trl")

from .._core import checks, dispatch
from . import _trl_patch

__all__ = ["patch", "unpatch"]


def patch(*, recompute: bool = False, backend: str | None = None) -> None:
    """Make TRL's SFT, DPO, KTO, GRPO, RLOO and distillation trainers use our output layer. Their formulas stay theirs.

    It also holds for trainers that exist already. A trainer or a call that stays on TRL's own code warns once, with
    the reason. A release of TRL whose private functions have changed raises RuntimeError, and is left as it is.

    Args:
        recompute: as in `agron_kernels.linear_cross_entropy`, save memory at the cost of one more matrix product.
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Example:
        >>> from agron_kernels.integrations import trl
        >>> trl.patch()
        >>> trl.unpatch()
    """
    dispatch.requested(backend)
    checks.instance("recompute", recompute, bool)
    _trl_patch.install(_trl_patch.Options(backend, recompute))


def unpatch() -> None:
    """Give TRL its own functions back. Without a patch, this does nothing.

    Example:
        >>> from agron_kernels.integrations import trl
        >>> trl.unpatch()
    """
    _trl_patch.remove()
