"""Cross-entropy with the output layer fused in, so that the logits never exist all at once."""

from ._core.exports import publish
from .losses._linear import linear_cross_entropy
from .losses._modules import LinearCrossEntropyLoss

__all__ = ["LinearCrossEntropyLoss", "linear_cross_entropy"]

publish(__name__)
