"""Losses on logits, whose classes are the last dimension."""

from .._core.exports import publish
from ._functions import cross_entropy, logsumexp, z_loss
from ._modules import CrossEntropyLoss, ZLoss

__all__ = ["CrossEntropyLoss", "ZLoss", "cross_entropy", "logsumexp", "z_loss"]

publish(__name__)
