"""The losses of a causal language model, in which each position predicts the next label.

The labels are shifted, and the logits are left whole. A slice of them would cost two more passes in backward.
"""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .._core import checks
from .._core.modules import bare
from ._builtin import IGNORED_LABEL
from ._protocol import Batch, output


def logits_of(outputs: Any, user: str, *, of_sequences: bool = True) -> Tensor:
    """The logits in a model's outputs. `user` names the algorithm in errors."""
    if not isinstance(logits := output(outputs, "logits"), Tensor):
        raise TypeError(f"{user} needs logits, and the model's {type(outputs).__name__} has none")
    if of_sequences and logits.ndim < 3:  # Shifting a classifier's labels would pair each sample with the next one's.
        raise ValueError(f"{user} needs logits of shape [batch, time, vocabulary], got {tuple(logits.shape)}")
    return logits


def predicts_next_token(model: Any) -> bool:
    """Whether the labels are shifted by one. That is assumed, unless a Transformers model says otherwise."""
    model = bare(model)
    causal = getattr(model, "loss_type", None) in (None, "ForCausalLM", "ForConditionalGeneration")
    return causal and not getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def targets_of(model: Any, batch: Batch, logits: Tensor) -> Tensor:
    """The target of each position, as the model's own loss reads it from the batch."""
    if (shifted := batch.get("shift_labels")) is not None:
        return _checked(shifted, logits)
    return (next_labels if predicts_next_token(model) else _checked)(batch["labels"], logits)


def next_labels(labels: Tensor, logits: Tensor) -> Tensor:
    """The next label at each position. That of the last one is ignored."""
    return F.pad(_checked(labels, logits), (0, 1), value=IGNORED_LABEL)[..., 1:].contiguous()


def _checked(labels: Tensor, logits: Tensor) -> Tensor:
    checks.instance("labels", labels, Tensor)
    if labels.is_floating_point() or labels.is_complex():
        raise TypeError(f"labels must hold token indices, got {labels.dtype}")
    if labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"labels must have shape {tuple(logits.shape[:-1])}, as the logits do; got {tuple(labels.shape)}"
        )
    return labels.to(logits.device).long()
