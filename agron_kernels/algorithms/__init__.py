"""Drop-in versions of Agron's training algorithms, with the fused ops inside, and a small engine that runs them."""

from .._core.exports import publish
from ._accumulation import GradientAccumulation
from ._averaging import EMA
from ._checkpointing import ActivationCheckpointing
from ._clip import GradientClip
from ._curricula import Curriculum, DifficultyCurriculum
from ._distillation import Distillation
from ._dpo import DPO
from ._fit import fit
from ._mixup import Mixup
from ._noise import GradientNoise
from ._protocol import AlgorithmContext, BaseAlgorithm, compose_loss
from ._registry import build_algorithm
from ._sam import SAM
from ._slow_weights import SWA, Lookahead
from ._smoothing import LabelSmoothing
from ._weight_decay import WeightDecaySchedule
from ._z_loss import ZLoss

__all__ = [
    "DPO",
    "EMA",
    "SAM",
    "SWA",
    "ActivationCheckpointing",
    "AlgorithmContext",
    "BaseAlgorithm",
    "Curriculum",
    "DifficultyCurriculum",
    "Distillation",
    "GradientAccumulation",
    "GradientClip",
    "GradientNoise",
    "LabelSmoothing",
    "Lookahead",
    "Mixup",
    "WeightDecaySchedule",
    "ZLoss",
    "build_algorithm",
    "compose_loss",
    "fit",
]

publish(__name__)
