"""The algorithms by name."""

from __future__ import annotations

from typing import Any

from .._core import checks
from ._accumulation import GradientAccumulation
from ._averaging import EMA
from ._checkpointing import ActivationCheckpointing
from ._clip import GradientClip
from ._curricula import Curriculum, DifficultyCurriculum
from ._distillation import Distillation
from ._dpo import DPO
from ._mixup import Mixup
from ._noise import GradientNoise
from ._protocol import BaseAlgorithm
from ._sam import SAM
from ._slow_weights import SWA, Lookahead
from ._smoothing import LabelSmoothing
from ._weight_decay import WeightDecaySchedule
from ._z_loss import ZLoss

CLASSES: dict[str, type[BaseAlgorithm]] = {
    cls.name: cls
    for cls in (
        ActivationCheckpointing,
        Curriculum,
        DifficultyCurriculum,
        Distillation,
        DPO,
        EMA,
        GradientAccumulation,
        GradientClip,
        GradientNoise,
        LabelSmoothing,
        Lookahead,
        Mixup,
        SAM,
        SWA,
        WeightDecaySchedule,
        ZLoss,
    )
}


def build_algorithm(name: str, **kwargs: Any) -> BaseAlgorithm:
    """Make an algorithm from its name.

    Args:
        name: the `name` of one of this package's algorithms, in upper or lower case.
        **kwargs: the arguments of its constructor.

    Example:
        >>> ak.algorithms.build_algorithm("gradient_clip", max_norm=0.5).max_norm
        0.5
    """
    checks.instance("name", name, str)
    return CLASSES[checks.choice("name", name.strip().lower(), CLASSES)](**kwargs)
