"""Losses and statistics on logits."""

from .._core.exports import publish
from ._functions import cross_entropy, logsumexp, z_loss
from ._modules import CrossEntropyLoss, ZLoss
from ._post_training import TokenStats, distillation_loss, token_stats

__all__ = [
    "CrossEntropyLoss",
    "TokenStats",
    "ZLoss",
    "cross_entropy",
    "distillation_loss",
    "logsumexp",
    "token_stats",
    "z_loss",
]

publish(__name__)
