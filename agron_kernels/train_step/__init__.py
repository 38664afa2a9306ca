"""The whole training step, one micro-batch at a time."""

from .._core.exports import publish
from ._result import StepResult
from ._step import TrainStep

__all__ = ["StepResult", "TrainStep"]

publish(__name__)
