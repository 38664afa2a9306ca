"""The algorithms by name."""

from __future__ import annotations

from typing import Any

from .._core import checks
from ._accumulation import GradientAccumulation
from ._averaging import EMA
from ._checkpointing import ActivationCheckpointing
from ._clip_and_noise import GradientClip, GradientNoise
from ._curricula import Curriculum, DifficultyCurriculum
from ._protocol import BaseAlgorithm
from ._z_loss import ZLoss

CLASSES: dict[str, type[BaseAlgorithm]] = {
    cls.name: cls
    for cls in (
        ActivationCheckpointing,
        Curriculum,
        DifficultyCurriculum,
        EMA,
        GradientAccumulation,
        GradientClip,
        GradientNoise,
        ZLoss,
    )
}


def build_algorithm(name: str, **kwargs: Any) -> BaseAlgorithm:
    """The algorithm of this `name`, in any case, constructed with `kwargs`."""
    checks.instance("name", name, str)
    return CLASSES[checks.choice("name", name.strip().lower(), CLASSES)](**kwargs)
