"""The primitives as Triton kernels. Importing this package imports Triton, but compiles nothing."""

from .adjust import scale_noise_
from .blend import blend_
from .finish import loss_finish
from .gradient import loss_grad
from .norms import norm
from .pairs import mixture_sums
from .runtime import accepts, probe
from .stats import loss_stats
from .step import direction_norms, directions_, step_

__all__ = [
    "accepts",
    "blend_",
    "direction_norms",
    "directions_",
    "loss_finish",
    "loss_grad",
    "loss_stats",
    "mixture_sums",
    "norm",
    "probe",
    "scale_noise_",
    "step_",
]
