"""What takes the place of the loss of Agron's models, and of its trainer's gradient norm. The arguments are Agron's."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from .._core import checks
from ..algorithms._next_token import next_labels
from ..clip import grad_norm
from ..losses import cross_entropy
from ..optim._frame import FusedOptimizer


def causal_lm_loss(logits: Tensor, labels: Tensor | None, label_smoothing: float = 0.0) -> Tensor | None:
    if labels is None:
        return None
    return cross_entropy(logits, next_labels(labels, logits), label_smoothing=label_smoothing, dim=-1)


def model_loss(
    self: Any, logits: Tensor, labels: Tensor | None = None, shift_labels: bool = True, label_smoothing: float = 0.0
) -> Tensor | None:
    if labels is None or shift_labels:
        return causal_lm_loss(logits, labels, label_smoothing)
    return cross_entropy(logits, labels.reshape(logits.shape[:-1]), label_smoothing=label_smoothing, dim=-1)


def trainer_grad_norm(self: Any) -> float:
    """The norm that the trainer logs, which it takes after the clip and just before the optimizer's step."""
    parameters = [p for p in self.model.parameters() if p.grad is not None]
    norm = float(grad_norm(parameters)) if parameters else 0.0
    if not math.isfinite(norm) and isinstance(self.optimizer, FusedOptimizer):
        checks.warn("a gradient is not finite, so the optimizer skips this step; Agron's trainer still counts it")
    return norm
