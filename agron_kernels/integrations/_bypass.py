"""Refuses to train a model past the loss that holds its z-loss or its label smoothing.

A trainer can bypass the model's loss in many ways: it may withhold the labels, ignore the loss that is returned, call
the backbone directly or replace `forward`. All of them end in a backward pass that reaches the model without having
passed through the loss. That pass raises, so no weight has changed yet.
"""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from .._core import library, torch_compat

_BYPASSED = (
    "the model is being trained on another loss than its own, so its z_weight and label_smoothing would not be "
    "applied. Train on model(..., labels=...).loss, or leave both options at 0. Under label_smoothing_factor, use "
    "FusedTrainer or give the smoothing to patch_loss. Of TRL's losses only SFT's default takes them, under "
    "FusedTrainer or after agron_kernels.integrations.trl.patch()"
)
_NOT_TRAINING = (
    "the model is in evaluation mode, as from_pretrained returns it, so this loss has no z term to train on; call "
    "model.train() first, or patch_loss(model) to remove the term"
)
_usages: weakref.WeakValueDictionary[int, Usage] = weakref.WeakValueDictionary()  # a compiled graph names one by its id


class Usage:
    """What has happened to a model and its loss since the last backward pass."""

    def __init__(self) -> None:
        self.has_run = self.is_trained_on = False
        self.key = id(self)
        self.weight_hook: RemovableHandle | None = None
        _usages[self.key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Usage, ()  # a copy takes no part in the original's passes

    def note(self, loss: Tensor) -> None:
        """Count `loss` as trained on once it gets a gradient or, in a compiled graph, at once."""
        if not loss.requires_grad:
            return
        if torch.compiler.is_compiling():
            self.is_trained_on = True
        else:
            loss.register_hook(self._note_gradient)

    def _note_gradient(self, _: Tensor) -> None:
        self.is_trained_on = True

    def checking_backward(self, hidden: Tensor) -> Tensor:
        """`hidden`, whose backward pass raises unless it also goes through the loss."""
        self.has_run = True
        return self._tapped(hidden, refuses=False)

    def refusing_backward(self, loss: Tensor) -> Tensor:
        """`loss`, whose backward pass raises because it lacks the z term."""
        return self._tapped(loss, refuses=True) if loss.requires_grad else loss

    def _tapped(self, tensor: Tensor, refuses: bool) -> Tensor:
        if torch.compiler.is_compiling():  # a compiled graph runs no Python hooks, but it does run operators
            return _Tap.apply(tensor, self.key, refuses)
        handle = tensor.register_hook(unserializable_hook(lambda _: self.on_backward(refuses)))
        if isinstance(tensor, nn.Parameter):  # It outlives this pass, so it keeps only the newest hook.
            if self.weight_hook is not None:
                self.weight_hook.remove()
            self.weight_hook = handle
        return tensor

    def on_backward(self, refuses: bool) -> None:
        if refuses:
            raise RuntimeError(_NOT_TRAINING)
        # The check waits, because a sum of several losses may reach the model before it reaches our loss.
        torch_compat.after_this_backward(self._check)

    def _check(self) -> None:
        is_bypassed = self.has_run and not self.is_trained_on
        self.has_run = self.is_trained_on = False
        if is_bypassed:
            raise RuntimeError(_BYPASSED)


def _report_backward(gradient: Tensor, key: int, refuses: bool) -> Tensor:
    if (usage := _usages.get(key)) is not None:
        usage.on_backward(refuses)
    return gradient.clone()


library.define(
    "report_backward(Tensor gradient, int key, bool refuses) -> Tensor",
    _report_backward,
    lambda gradient, *_: torch.empty_like(gradient),
)


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, key: int, refuses: bool) -> Tensor:
        ctx.key, ctx.refuses = key, refuses
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return library.ops.report_backward(gradient, ctx.key, ctx.refuses), None, None


def watch(model: Any) -> list[RemovableHandle]:
    """Watch the backward passes of a Transformers model, and return the handles of the hooks that this has added."""
    # The backbone is a child that is itself a Transformers model. Some models skip it, and call its decoder.
    parts = [*(child for child in model.children() if hasattr(child, "get_decoder")), model.get_decoder()]
    with contextlib.suppress(NotImplementedError):  # a call of `backbone.forward` skips the backbone's own hooks
        parts.append(model.get_input_embeddings())
    # Some models call their head "decoder", and `fuse_linear` refuses a head that has hooks.
    unsuitable = model, model.get_output_embeddings()
    return [
        part.register_forward_hook(_Watcher(model))
        for part in parts
        if isinstance(part, nn.Module)
        and part not in unsuitable
        and not any(isinstance(hook, _Watcher) for hook in torch_compat.forward_hooks(part))
    ]


@dataclasses.dataclass(eq=False)
class _Watcher:
    """A forward hook on a part of the model through which every forward pass goes, however it was called."""

    model: Any = dataclasses.field(repr=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Watcher:
        """A copy of just one part, as peft makes of the embeddings, must not copy the whole model along with it."""
        return _Watcher(memo.get(id(self.model), self.model))

    def __call__(self, part: nn.Module, _: Any, output: Any) -> Any:
        loss: Any = getattr(self.model, "_loss_function", None)
        has_options = hasattr(loss, "usage") and (loss.z_weight or loss.label_smoothing)
        if not (has_options and part.training and torch.is_grad_enabled()):
            return None
        hidden = output[0] if isinstance(output, tuple) else getattr(output, "last_hidden_state", output)
        if isinstance(hidden, Tensor) and hidden.requires_grad:
            tapped = loss.usage.checking_backward(hidden)
            return _with_hidden(output, tapped) if torch.compiler.is_compiling() else None
        head = None if torch.compiler.is_compiling() else self.model.get_output_embeddings()
        # All before the head may be frozen.
        if trained := [p for p in head.parameters() if p.requires_grad] if isinstance(head, nn.Module) else []:
            loss.usage.checking_backward(trained[0])
        return None


def _with_hidden(output: Any, hidden: Tensor) -> Any:
    if isinstance(output, Tensor):
        return hidden
    if isinstance(output, tuple):
        return (hidden, *output[1:])
    return type(output)(**{**output, "last_hidden_state": hidden})
