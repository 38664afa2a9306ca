"""The primitives as Triton kernels. Importing this package imports Triton, but compiles nothing."""

from .adjust import scale_noise_
from .blend import blend_
from .gradient import reduced_loss_grad, row_grad
from .norms import norm
from .pairs import mixture_sums, pair_grad, pair_stats
from .runtime import accepts, probe
from .stats import reduced_loss, row_stats
from .step import direction_norms, directions_, step_

__all__ = [
    "accepts",
    "blend_",
    "direction_norms",
    "directions_",
    "mixture_sums",
    "norm",
    "pair_grad",
    "pair_stats",
    "probe",
    "reduced_loss",
    "reduced_loss_grad",
    "row_grad",
    "row_stats",
    "scale_noise_",
    "step_",
]
