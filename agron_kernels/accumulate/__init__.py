"""Gradient accumulation in float32."""

from .._core.exports import publish
from ._accumulator import GradAccumulator

__all__ = ["GradAccumulator"]

publish(__name__)
