"""Gradient norms, clipping by them, guards against their spikes, and gradient noise."""

from .._core.exports import publish
from ._functions import add_grad_noise_, clip_grad_norm_, grad_norm, grad_norms
from ._guards import AdaGC, SpikeSkip

__all__ = ["AdaGC", "SpikeSkip", "add_grad_noise_", "clip_grad_norm_", "grad_norm", "grad_norms"]

publish(__name__)
