"""The base of every fused optimizer."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core import torch_compat
from ._stabilisers import NoiseOwner


class FusedOptimizer(torch.optim.Optimizer, NoiseOwner, torch_compat.HandlesGradScaler):
    grad_norm: Tensor
