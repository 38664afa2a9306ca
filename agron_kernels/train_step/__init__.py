"""The whole training step, one micro-batch at a time."""

from .._core.exports import publish
from ._step import StepResult, TrainStep

__all__ = ["StepResult", "TrainStep"]

publish(__name__)
