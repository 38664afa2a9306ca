"""Warns when a model is trained without the loss that holds its z-loss or its label smoothing.

A trainer can bypass the model's loss in many ways: it may withhold the labels, ignore the loss that is returned, call
the backbone directly or replace `forward`. All of them end in a backward pass that reaches the model without having
passed through the loss, and that is what this module looks for.
"""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._core import checks, torch_compat


@dataclasses.dataclass(eq=False)
class Usage:
    """Whether and how often a loss has been trained on."""

    backward_passes: int = 0
    compiled: bool = False  # the backward passes of a compiled loss cannot be counted

    def count_backward_passes(self, loss: Tensor) -> None:
        if torch.compiler.is_compiling():
            self.compiled = True
        elif loss.grad_fn is not None:
            loss.grad_fn.register_prehook(self._count)

    def _count(self, _: Any) -> None:
        self.backward_passes += 1


def warn_if_options_are_lost(loss: Any) -> None:
    """Report that the model's `loss_function` was bypassed, if it is ours and differs from the stock loss."""
    options = {"z-loss": "z_weight", "label smoothing": "label_smoothing"}
    lost = [option for option, attribute in options.items() if getattr(loss, attribute, 0)]
    if lost and isinstance(getattr(loss, "usage", None), Usage):
        checks.warn_once(
            f"the model is being trained on another loss than its own, so its {' and its '.join(lost)} "
            f"{'is' if len(lost) == 1 else 'are'} not applied. TRL's trainers compute their own loss, and so does "
            "Trainer under label_smoothing_factor or compute_loss_func. Train on model(..., labels=...).loss instead, "
            "or, for TRL's SFT, call agron_kernels.integrations.trl.patch() and give any smoothing to patch_loss"
        )


def is_unpatched_sft(trainer_class: type) -> bool:
    """Whether this is TRL's SFT trainer without the patch, which marks the method that it wraps."""
    return any(
        (base.__module__, base.__name__) == ("trl.trainer.sft_trainer", "SFTTrainer")
        and not hasattr(vars(base).get("compute_loss"), "announces_a_sum")
        for base in trainer_class.__mro__
    )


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

    def __call__(self, part: nn.Module, _: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or not (part.training and torch.is_grad_enabled()):
            return
        loss = self.model.loss_function
        usage = getattr(loss, "usage", None)
        if not isinstance(usage, Usage):
            return
        passes_before = usage.backward_passes

        def check() -> None:
            if usage.backward_passes == passes_before and not usage.compiled:
                warn_if_options_are_lost(loss)

        def on_gradient(_: Any) -> None:
            handle.remove()
            # The check waits, because a sum of several losses may reach this part before it reaches our loss.
            torch_compat.after_this_backward(check)

        hidden = output[0] if isinstance(output, tuple) else getattr(output, "last_hidden_state", output)
        head_weight = getattr(self.model.get_output_embeddings(), "weight", None)
        if isinstance(hidden, Tensor) and hidden.grad_fn is not None:
            handle = hidden.grad_fn.register_prehook(on_gradient)
        elif isinstance(head_weight, Tensor) and head_weight.requires_grad:  # all before the head may be frozen
            handle = head_weight.register_hook(on_gradient)
