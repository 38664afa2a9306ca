"""The losses of a causal language model, in which each position predicts the next label.

The labels are shifted, and the logits are left whole. A slice of them would cost two more passes in backward.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core import checks
from .._core.modules import bare, forwards_of
from ._builtin import IGNORED_LABEL
from ._probing import can_call, probing, taken_by
from ._protocol import Batch, output

_ROUNDING = 5e-7  # of a float32 sum in another order, relative to its size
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
    """As in BART's decoder, or where the data loader shifts. Further calls, on other labels, show that.

    Usually the targets of the first call's cross-entropy tell. If not: a loss that shifts ignores the first label.
    """
    if (given := batch["labels"]).is_floating_point():
        return True
    if "labels" not in (inputs := taken_by(model, batch)) or not can_call(model, inputs):
        return False

    def loss_for(row: Tensor) -> float:
        with probing(model, given.device):
            loss = output(model(**inputs | {"labels": row.expand(given.shape).contiguous()}), "loss")
        return loss.sum().item() if isinstance(loss, Tensor) else math.nan

    row = (torch.arange(given.shape[-1], device=given.device) % 2).to(given.dtype)
    with _Targets() as targets:
        loss = loss_for(row)
    for seen in targets.seen:
        for start in (0, 1):
            if len(row) > 2 and seen.flatten()[: len(row) - 1].tolist() == row[start:][: len(row) - 1].tolist():
                return start == 0
    noise = 10 * abs(loss_for(row) - loss) + _ROUNDING * abs(loss)
    return abs(loss_for(F.pad(row[1:], (1, 0), value=1)) - loss) > noise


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
