"""Exponential moving averages of weights."""

from .._core.exports import publish
from ._ema import EMA
from ._functions import ema_multi_avg_fn, ema_update_

__all__ = ["EMA", "ema_multi_avg_fn", "ema_update_"]

publish(__name__)
