"""Repeats each kernel call in float64, on the inputs of the user's own program."""

from .._core.exports import publish
from ._block import checked
from ._call import MismatchError

__all__ = ["MismatchError", "checked"]

publish(__name__)
