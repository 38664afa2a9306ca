"""The fused cross-entropy with its options, in the two forms in which a Transformers model asks for a loss."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss

from .._core import modules
from .._core.modules import forwards_of
from ..losses import cross_entropy
from . import _bypass
from ._labels import unmarked
from ._placeholder import DeferredLogits


@dataclasses.dataclass(frozen=True, eq=False)
class ModelLoss:
    """The `loss_function` of a patched model. A model that never calls that is led to `cross_entropy` instead.

    It is not an nn.Module, because assigning one to `model.loss_function` would register a submodule and leave the
    loss as it was.
    """

    model: nn.Module = dataclasses.field(repr=False)
    z_weight: float = 0.0
    label_smoothing: float = 0.0
    fuse_linear: bool = False
    backend: str | None = None
    recompute: bool = False
    shifts: bool = True  # whether it stands for `ForCausalLMLoss`, which predicts the next label
    is_inline: bool = False  # whether the model calls `F.cross_entropy` itself
    replaces_smoother: bool = False  # Trainer's `LabelSmoother` divides by `num_items_in_batch` for every model
    usage: _bypass.Usage = dataclasses.field(default_factory=_bypass.Usage, repr=False)
    z_totals: Tensor | None = None  # if given, the sum of the z terms and the number of their tokens are added to it

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, usage=_bypass.Usage())  # released pickles have none, or one of another form

    def __call__(
        self,
        logits: Tensor | DeferredLogits,
        labels: Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """Takes the arguments of `ForCausalLMLoss` and `ForMaskedLMLoss`."""
        shifted = self.shifts and shift_labels is None
        target = unmarked(shift_labels if self.shifts and shift_labels is not None else labels)
        if isinstance(logits, DeferredLogits):
            logits = logits.counted(target, ignore_index, shifted)
        if shifted:  # Shifting the labels instead of slicing the logits saves a copy of the logits' gradient.
            target = nn.functional.pad(target[..., 1:], (0, 1), value=ignore_index)
        target = target.reshape(logits.shape[:-1]).to(logits.device)
        return self._loss(logits, target, num_items_in_batch, ignore_index=ignore_index, reduction="mean")

    def cross_entropy(
        self, num_items_in_batch: Any, logits: Tensor | DeferredLogits, target: Tensor, weight: Tensor | None = None,
        size_average: None = None, ignore_index: int = -100, reduce: None = None, reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor:  # fmt: skip
        """Takes the arguments of `F.cross_entropy`, after the `num_items_in_batch` of the model's call."""
        if size_average is not None or reduce is not None:
            raise TypeError("the fused loss does not take the model's size_average and reduce, which torch deprecates")
        if label_smoothing and self.label_smoothing not in (0, label_smoothing):
            raise ValueError(f"the model smooths its labels by {label_smoothing} itself; leave label_smoothing unset")
        if isinstance(logits, Tensor) and logits.ndim > 2:
            logits = logits.movedim(1, -1)
        if isinstance(logits, DeferredLogits) and reduction != "none":
            logits = logits.counted(target, ignore_index, shifted=False)
        options: dict[str, Any] = {"weight": weight, "ignore_index": ignore_index, "reduction": reduction}
        options["label_smoothing"] = label_smoothing or self.label_smoothing
        items = num_items_in_batch if self.replaces_smoother and reduction == "mean" else None
        return self._loss(logits, target, items, **options)

    def _loss(self, logits: Tensor | DeferredLogits, target: Tensor, items: Any, **given: Any) -> Tensor:
        """`items` counts the targets of all accumulated micro-batches. If there are none, the loss is 0."""
        options = self.options()
        options.update(given, return_z_loss=self.z_totals is not None)
        if items is not None:
            options["reduction"] = "sum"
        if isinstance(logits, DeferredLogits):
            loss = logits.cross_entropy(target, self.recompute, **options)
        else:
            loss = cross_entropy(logits, target, dim=-1, **options)
        if self.z_totals is None:
            self.usage.note(loss)
        else:
            (loss, z_term), tokens = loss, (target != options["ignore_index"]).sum()
            self.record(loss, z_term * tokens if options["reduction"] == "mean" else z_term.sum(), tokens)
        if self.z_weight and not self.model.training:
            loss = self.usage.refusing_backward(loss)
        if items is None:
            return loss
        items = items.to(loss.device) if isinstance(items, Tensor) else items
        return loss / (items + (items == 0))

    def options(self) -> dict[str, Any]:
        """Those of `cross_entropy`. Only training has a z term, so that `eval_loss` stays a log-perplexity."""
        z_weight = self.z_weight if self.model.training else 0.0
        return {"label_smoothing": self.label_smoothing, "z_weight": z_weight, "backend": self.backend}

    def record(self, loss: Tensor, z_sum: Tensor, tokens: Tensor | int) -> None:
        """Note that `loss` was computed with these options."""
        self.usage.note(loss)
        if self.z_totals is not None and self.model.training:
            self.z_totals.add_(torch.stack([z_sum, torch.zeros_like(z_sum) + tokens]).to(self.z_totals.device))


def language_model(model: Any) -> Any:
    """The model that computes the loss, under DDP, DeepSpeed, torch.compile and peft."""
    model = modules.bare(model)
    if (deepspeed := sys.modules.get("deepspeed")) is not None and isinstance(model, deepspeed.DeepSpeedEngine):
        model = modules.bare(model.module)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def patched_loss(model: nn.Module) -> ModelLoss | None:
    """The model's loss, if it is ours. The property `loss_function` would log a warning for many of the others."""
    loss = getattr(model, "_loss_function", None)
    return loss if isinstance(loss, ModelLoss) else None


def loss_of(model: Any) -> ModelLoss:
    """The model's patched loss, or else a fused one that equals its own. Raises TypeError if there can be none."""
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"{name} is not a Transformers model")
    if (patched := patched_loss(model)) is not None:
        return patched
    forwards = forwards_of(type(model))
    names = {name for forward in forwards for name in forward.__code__.co_names}
    if "loss_function" in names:
        if (stock := model.loss_function) not in (ForCausalLMLoss, ForMaskedLMLoss):
            kind = getattr(stock, "__name__", type(stock).__name__)
            raise TypeError(f"the loss of {name} is {kind}, not a language model's")
        return ModelLoss(model, shifts=stock is ForCausalLMLoss)
    keeps_module = any(isinstance(child, nn.CrossEntropyLoss) for child in model.children())  # as DistilBERT does
    has_loss = keeps_module or names & {"CrossEntropyLoss", "cross_entropy"}
    if not has_loss or "labels" not in inspect.signature(forwards[0]).parameters:
        raise TypeError(f"{name}.forward does not call self.loss_function, or a cross-entropy on its labels")
    if model.get_output_embeddings() is None:
        raise TypeError(f"{name} has no output embeddings, so its loss is not a language model's")
    return ModelLoss(model, is_inline=True)
