"""Wraps a model's `forward`, where replacing `loss_function` is not enough to make the loss or the head ours.

That is so for `fuse_linear`, for a model that calls `F.cross_entropy` itself, and under Liger. Hooks would not do,
because peft calls `forward` directly and so skips them.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._core import checks
from ._head import answering, classes_of, fusable_head, refuse, why_unfusable
from ._labels import Diverting, TargetCount, marked, show_loss_to_compiler
from ._model_loss import ModelLoss, language_model, patched_loss
from ._placeholder import DeferredLogits

_UNPREPARED = "_original_forward"  # where accelerate keeps the `forward` that it has wrapped for mixed precision
NO_DATA_PARALLEL = (
    "under DataParallel the fused loss serves only models that call self.loss_function, and without fuse_linear; "
    "launch one process a GPU with torchrun"
)


class PatchedForward:
    """Takes the place of a model's `forward`. It hands the model marked labels, or a placeholder for its logits."""

    # Pickles of earlier releases do not have these.
    _is_liger = False
    _unprepared: PatchedForward | None = None

    def __init__(self, model: nn.Module, replaced: Any, unprepared: PatchedForward | None = None) -> None:
        self._model, self._replaced = model, replaced
        names = list(inspect.signature(self._forward()).parameters)
        self._labels_at = names.index("labels") if "labels" in names else None
        self._is_liger, self._unprepared = "skip_logits" in names, unprepared

    def _forward(self) -> Callable[..., Any]:
        return self._replaced or type(self._model).forward.__get__(self._model)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Trainer and `generate` read the signature from this, and accelerate follows it to take its wrapper off."""
        return self._unprepared or self._forward()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model
        loss, forward = patched_loss(model), self._forward()
        at = self._labels_at if self._labels_at is not None and self._labels_at < len(args) else None
        labels = kwargs.get("labels") if at is None else args[at]
        if loss is None or kwargs.get("fused_lm_head"):  # TRL's own entry, which calls neither the head nor the loss
            return forward(*args, **kwargs)
        if labels is None:
            if loss.fuse_linear and model.training and torch.is_grad_enabled() and not torch.compiler.is_compiling():
                checks.warn_once(
                    "the model is being trained without labels, so its logits are made despite fuse_linear"
                )
            return forward(*args, **kwargs)

        if loss.is_inline and torch.compiler.is_compiling():
            show_loss_to_compiler(type(model))
        defers = loss.fuse_linear and model.training
        if self._is_liger:  # Where Liger would leave out the logits so do we, and it calls the head and the loss.
            skips = model.training if kwargs.get("skip_logits") is None else kwargs["skip_logits"]
            defers = defers or (skips and why_unfusable(model) is None)
            kwargs["skip_logits"] = False
        cross_entropy = functools.partial(loss.cross_entropy, kwargs.get("num_items_in_batch"))
        if defers:
            given = labels if kwargs.get("shift_labels") is None else kwargs["shift_labels"]
            count = TargetCount.start(given, kwargs.get("ignore_index", -100))
            return self._without_logits(loss, cross_entropy, count, args, kwargs)
        if not (loss.is_inline or self._is_liger) or getattr(labels, "dtype", None) is not torch.int64:
            return forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            with Diverting(cross_entropy, classes_of(model.get_output_embeddings())):
                return forward(*args, **kwargs)
        if at is None:
            return forward(*args, **kwargs | {"labels": marked(labels, cross_entropy)})
        return forward(*args[:at], marked(labels, cross_entropy), *args[at + 1 :], **kwargs)

    def _without_logits(
        self, loss: ModelLoss, cross_entropy: Any, count: TargetCount | None, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        head = fusable_head(self._model)  # it may have been wrapped since the patch
        placeholders: list[DeferredLogits] = []

        def placeholder(hidden: Tensor) -> DeferredLogits:
            placeholders.append(DeferredLogits(hidden, head, cross_entropy, count))
            return placeholders[-1]

        with answering(head, placeholder):
            outputs = self._forward()(*args, **kwargs)
        if loss.fuse_linear and not placeholders:
            refuse("the model does not call the layer that get_output_embeddings() gives")
        if isinstance(outputs, Mapping):
            return type(outputs)(**{key: v for key, v in outputs.items() if not isinstance(v, DeferredLogits)})
        return tuple(None if isinstance(value, DeferredLogits) else value for value in outputs)

    def remove(self) -> None:
        _assign(self._model, "forward", self._replaced)
        if self._unprepared is not None:
            _assign(self._model, _UNPREPARED, self._unprepared.__wrapped__)


def is_liger(model: nn.Module) -> bool:
    """Liger's `forward` computes the head and the loss with its own kernel, unless it gets `skip_logits=False`."""
    return "skip_logits" in inspect.signature(model.forward).parameters


def needs_wrapper(loss: ModelLoss) -> bool:
    return loss.fuse_linear or loss.is_inline or is_liger(loss.model)


def _is_wrapped(model: nn.Module) -> bool:
    """Accelerate may have put a wrapper of its own around ours."""
    return isinstance(inspect.unwrap(model.forward, stop=lambda f: isinstance(f, PatchedForward)), PatchedForward)


def set_loss(model: nn.Module, loss: ModelLoss) -> None:
    """Give the model this loss, and a wrapper around `forward` only if that needs one."""
    own = vars(model)
    own["_loss_function"] = loss
    if not needs_wrapper(loss):
        if isinstance(own.get("forward"), PatchedForward):
            own["forward"].remove()
    elif not _is_wrapped(model):
        unprepared = None
        if _UNPREPARED in own:  # `unwrap_model(keep_fp32_wrapper=False)` will go back to that, so it is wrapped too
            unprepared = own[_UNPREPARED] = PatchedForward(model, own[_UNPREPARED])
        own["forward"] = PatchedForward(model, own.get("forward"), unprepared)


def lend_loss(model: nn.Module, loss: ModelLoss) -> Callable[[], None]:
    """As `set_loss`, and returns the function that undoes it."""
    before = {name: vars(model).get(name) for name in ("_loss_function", "forward", _UNPREPARED)}
    set_loss(model, loss)

    def undo() -> None:
        for name, value in before.items():
            _assign(model, name, value)

    return undo


def _assign(model: nn.Module, name: str, value: Any) -> None:
    if value is None:
        vars(model).pop(name, None)
    else:
        vars(model)[name] = value


def keep_patched(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """A forward pre-hook for what may happen to a model after `patch_loss`: DataParallel, and Liger's `forward`."""
    if torch.compiler.is_compiling():
        return None
    model = language_model(module)
    if (loss := patched_loss(model)) is None:
        return None
    if model is not loss.model:  # a replica, whose copy of the wrapper would run the original
        if _is_wrapped(model):
            raise ValueError(NO_DATA_PARALLEL)
    elif "forward" in vars(model) and not _is_wrapped(model) and is_liger(model):
        set_loss(model, loss)
        if module is model:  # this one call has already chosen its `forward`
            return args, kwargs | {"skip_logits": False}
    return None
