"""The losses of a causal language model, in which each position predicts the next label.

The labels are shifted, and the logits are left whole. A slice of them would cost two more passes in backward.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core import checks
from .._core.modules import bare, evaluating, forwards_of
from ..losses import cross_entropy
from ._builtin import IGNORED_LABEL
from ._own_loss import ROUNDING, can_call, taken_by
from ._protocol import Batch, output

_shifts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def logits_of(outputs: Any, user: str, *, of_sequences: bool = True) -> Tensor:
    """The logits in a model's outputs. `user` names the algorithm in errors."""
    if not isinstance(logits := output(outputs, "logits"), Tensor):
        raise TypeError(f"{user} needs logits, and the model's {type(outputs).__name__} has none")
    if of_sequences and logits.ndim < 3:  # Shifting a classifier's labels would pair each sample with the next one's.
        raise ValueError(f"{user} needs logits of shape [batch, time, vocabulary], got {tuple(logits.shape)}")
    return logits


def predicts_next_token(model: Any, batch: Batch) -> bool:
    """Whether the labels are shifted by one. That is assumed, unless the model says or shows otherwise."""
    model = bare(model)
    causal = getattr(model, "loss_type", None) in (None, "ForCausalLM", "ForConditionalGeneration")
    if not causal or is_encoder_decoder(model):
        return False
    if not isinstance(model, nn.Module):
        return True
    if model not in _shifts:
        _shifts[model] = _has_standard_loss(model) or not _is_seen_not_to_shift(model, batch)
    return _shifts[model]


def is_encoder_decoder(model: Any) -> bool:
    return getattr(getattr(bare(model), "config", None), "is_encoder_decoder", False)


def _has_standard_loss(model: Any) -> bool:
    """Whether this is a Transformers model that leaves its cross-entropy to the `loss_function`."""
    if not hasattr(model, "loss_type"):
        return False
    base = model.get_base_model() if hasattr(model, "get_base_model") else model  # under peft
    names = {name for forward in forwards_of(type(base)) for name in forward.__code__.co_names}
    return "loss_function" in names and names.isdisjoint({"CrossEntropyLoss", "cross_entropy"})


def _is_seen_not_to_shift(model: nn.Module, batch: Batch) -> bool:
    """As in BART's decoder, or where the data loader shifts. One more call shows the loss's targets or value."""
    labels = batch["labels"]
    labels = (torch.arange(labels.shape[-1], device=labels.device) % 2).expand(labels.shape).contiguous()
    if "labels" not in (inputs := taken_by(model, {**batch, "labels": labels})) or not can_call(model, inputs):
        return False
    with torch.no_grad(), evaluating(model), _Targets() as targets:
        outputs = model(**inputs)
    if targets.seen:  # ProphetNet's are the labels, several times over.
        return any(seen.flatten()[: labels.numel()].equal(labels.flatten().to(seen.device)) for seen in targets.seen)
    loss, logits = output(outputs, "loss"), output(outputs, "logits")
    if not isinstance(loss, Tensor) or not isinstance(logits, Tensor) or logits.shape[:-1] != labels.shape:
        return False
    plain, shifted = (cross_entropy(logits, read(labels, logits), dim=-1) for read in (_checked, next_labels))
    return bool((loss.mean() - plain).abs() < (loss.mean() - shifted).abs().minimum(ROUNDING * plain))


class _Targets(torch.overrides.TorchFunctionMode):
    """Collects the targets of each `F.cross_entropy` and `F.nll_loss`."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (F.cross_entropy, F.nll_loss):
            self.seen.append(args[1])
        return function(*args, **(kwargs or {}))


def targets_of(model: Any, batch: Batch, logits: Tensor) -> Tensor:
    """The target of each position, as the model's own loss reads it from the batch."""
    if (shifted := batch.get("shift_labels")) is not None:
        return _checked(shifted, logits)
    return (next_labels if predicts_next_token(model, batch) else _checked)(batch["labels"], logits)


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
