"""Losses and statistics, on logits or with the output layer fused in."""

from .._core.exports import publish
from ._functions import cross_entropy, logsumexp, z_loss
from ._linear_functions import linear_cross_entropy, linear_distillation_loss, linear_token_stats
from ._modules import CrossEntropyLoss, LinearCrossEntropyLoss, ZLoss
from ._post_training import TokenStats, distillation_loss, token_stats

__all__ = [
    "CrossEntropyLoss",
    "LinearCrossEntropyLoss",
    "TokenStats",
    "ZLoss",
    "cross_entropy",
    "distillation_loss",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_token_stats",
    "logsumexp",
    "token_stats",
    "z_loss",
]

publish(__name__)
