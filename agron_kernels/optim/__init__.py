"""Optimizers whose step also unscales, clips, adds noise and updates a moving average."""

from .._core.exports import publish
from ._adamw import AdamW

__all__ = ["AdamW"]

publish(__name__)
