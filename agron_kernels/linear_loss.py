"""The losses with the output layer fused in, so that the logits never exist all at once."""

from ._core.exports import publish
from .losses._linear_functions import linear_cross_entropy, linear_distillation_loss, linear_token_stats
from .losses._modules import LinearCrossEntropyLoss

__all__ = ["LinearCrossEntropyLoss", "linear_cross_entropy", "linear_distillation_loss", "linear_token_stats"]

publish(__name__)
