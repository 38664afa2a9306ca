"""Fused kernels for the parts of a PyTorch training step that keep it stable.

The public interface is what `__all__` lists here, in `algorithms` and in the modules of `integrations`.
"""

from . import _released, algorithms
from ._core.dispatch import backend_for
from ._version import __version__
from .accumulate import GradAccumulator
from .checking import MismatchError, checked
from .checking._block import check_program_if_asked as _check_program_if_asked
from .clip import AdaGC, SpikeSkip, add_grad_noise_, clip_grad_norm_, grad_norm, grad_norms
from .ema import EMA, ema_multi_avg_fn, ema_update_
from .loss_scale import LossScale
from .losses import (
    CrossEntropyLoss,
    LinearCrossEntropyLoss,
    TokenStats,
    ZLoss,
    cross_entropy,
    distillation_loss,
    linear_cross_entropy,
    linear_distillation_loss,
    linear_token_stats,
    logsumexp,
    token_stats,
    z_loss,
)
from .optim import LAMB, SGD, Adam, AdamW, Lion, Muon, muon_groups
from .train_step import StepResult, TrainStep

__all__ = [
    "EMA",
    "LAMB",
    "SGD",
    "AdaGC",
    "Adam",
    "AdamW",
    "CrossEntropyLoss",
    "GradAccumulator",
    "LinearCrossEntropyLoss",
    "Lion",
    "LossScale",
    "MismatchError",
    "Muon",
    "SpikeSkip",
    "StepResult",
    "TokenStats",
    "TrainStep",
    "ZLoss",
    "__version__",
    "add_grad_noise_",
    "algorithms",
    "backend_for",
    "checked",
    "clip_grad_norm_",
    "cross_entropy",
    "distillation_loss",
    "ema_multi_avg_fn",
    "ema_update_",
    "grad_norm",
    "grad_norms",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_token_stats",
    "logsumexp",
    "muon_groups",
    "token_stats",
    "z_loss",
]

_released.install()
_check_program_if_asked()
