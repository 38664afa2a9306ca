"""Plain PyTorch that reads like the formulas. It takes any device, dtype and strides, and reads nothing back."""

from .lists import blend_, norm, scale_noise_
from .pairs import mixture_sums, pair_grad, pair_stats
from .rows import reduced_loss, reduced_loss_grad, row_grad, row_stats
from .step import direction_norms, directions_, step_

__all__ = [
    "blend_",
    "direction_norms",
    "directions_",
    "mixture_sums",
    "norm",
    "pair_grad",
    "pair_stats",
    "reduced_loss",
    "reduced_loss_grad",
    "row_grad",
    "row_stats",
    "scale_noise_",
    "step_",
]
