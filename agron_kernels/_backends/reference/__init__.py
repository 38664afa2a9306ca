"""Plain PyTorch that reads like the formulas. It takes any device, dtype and strides, and reads nothing back."""

from .lists import blend_, norm, scale_noise_
from .losses import loss_finish, loss_grad, loss_stats, mixture_sums
from .step import direction_norms, directions_, step_

__all__ = [
    "blend_",
    "direction_norms",
    "directions_",
    "loss_finish",
    "loss_grad",
    "loss_stats",
    "mixture_sums",
    "norm",
    "scale_noise_",
    "step_",
]
