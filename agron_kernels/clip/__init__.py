"""The global gradient norm, clipping by it, and gradient noise."""

from .._core.exports import publish
from ._functions import add_grad_noise_, clip_grad_norm_, grad_norm

__all__ = ["add_grad_noise_", "clip_grad_norm_", "grad_norm"]

publish(__name__)
