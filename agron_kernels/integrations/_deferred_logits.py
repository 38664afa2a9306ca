"""Lets a model's own forward run without computing its logits.

For one call, the head returns a placeholder that describes its matrix product. The model's code may scale or softcap
the placeholder, and then passes it to the loss. Nothing is guessed from a config, so a model that does anything else
with its logits gets an error and never a wrong loss.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._core import distributed, torch_compat
from .._core.dispatch import PLAIN_TYPES


class _UnsupportedAttribute(ValueError, AttributeError):
    """To a model that uses an attribute of the placeholder, this is a ValueError. To `hasattr`, it means no.

    Wrappers of `forward`, such as accelerate's for mixed precision, use `hasattr` to find the tensors in an output.
    """


def _refuse(reason: str, error: type[ValueError] = ValueError) -> NoReturn:
    raise error(f"fuse_linear=True is not possible here: {reason}. patch_loss works without it")


@dataclasses.dataclass(frozen=True, eq=False)
class DeferredLogits:
    """A placeholder for `scale * linear(hidden)` or, with a `cap`, for `cap * tanh(scale * linear(hidden))`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    cap: float | None = None

    def as_linear(self) -> tuple[Tensor, Tensor | None, float | None]:
        """The hidden states, bias and softcap with which `linear_cross_entropy` makes these logits."""
        factor = self.scale * (self.cap or 1.0)  # the loss's softcap divides by the cap before the tanh
        if math.isclose(factor, 1.0, rel_tol=1e-12):
            return self.hidden, self.bias, self.cap
        return self.hidden * factor, None if self.bias is None else self.bias * factor, self.cap

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], len(self.weight)))

    @property
    def device(self) -> torch.device:
        return self.weight.device

    def __mul__(self, factor: Any) -> DeferredLogits:
        if not isinstance(factor, int | float) or not factor > 0:
            _refuse(f"the model scales its logits by a {type(factor).__name__} that is not a positive number")
        if self.cap is None:
            return DeferredLogits(self.hidden, self.weight, self.bias, self.scale * factor)
        return DeferredLogits(self.hidden, self.weight, self.bias, self.scale, self.cap * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> DeferredLogits:
        return self * (1 / divisor)

    def tanh(self) -> DeferredLogits:
        if self.cap is not None:
            _refuse("the model caps its logits twice")
        return DeferredLogits(self.hidden, self.weight, self.bias, self.scale, 1.0)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> DeferredLogits:
        if function is not torch.tanh or kwargs:
            _refuse(f"the model passes its logits to {getattr(function, '__name__', function)}()")
        return args[0].tanh()

    def __getattr__(self, name: str) -> Any:
        if name in ("contiguous", "float"):  # the loss is computed in float32 anyway
            return lambda: self
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        _refuse(f"the model uses logits.{name}", _UnsupportedAttribute)

    def _unsupported(self, *_: Any) -> NoReturn:
        _refuse("the model indexes its logits, or does more arithmetic on them than a scale and a softcap")

    __getitem__ = __setitem__ = __add__ = __radd__ = __sub__ = __rsub__ = __neg__ = __pow__ = _unsupported


def fusable_head(model: Any) -> nn.Linear:
    """The model's output layer. Raises ValueError if that does more than `F.linear` with its weight and bias."""
    head = model.get_output_embeddings()
    if head is None:
        _refuse(f"{type(model).__name__}.get_output_embeddings() finds no head")
    if type(head).forward is not nn.Linear.forward:
        kind = f"{type(head).__module__}.{type(head).__name__}"
        _refuse(f"the head is a {kind}, not a plain nn.Linear, and what it adds (LoRA, quantisation) would be lost")
    if "forward" in head.__dict__ or torch_compat.has_hooks(head):
        _refuse("the head has hooks (offloading, a device map, sharding of its own), which need its real output")
    # Under FSDP2 the weight is a DTensor between passes, but a plain tensor during the forward pass.
    if type(head.weight) not in PLAIN_TYPES and not distributed.is_dtensor(head.weight):
        _refuse(f"the head's weight is a {type(head.weight).__name__}, not a plain tensor")
    return head


def _defer(head: nn.Linear, hidden: Tensor) -> DeferredLogits:
    return DeferredLogits(hidden, head.weight, head.bias)


class DeferringForward:
    """Takes the place of a model's `forward`. In training mode and with labels, the output has no logits.

    This cannot be done with hooks, because peft calls `forward` directly and so skips them.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._replaced = model, model.__dict__.get("forward")
        names = list(inspect.signature(model.forward).parameters)
        self._labels_at = names.index("labels") if "labels" in names else None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Trainer and `generate` read the model's arguments from this signature."""
        return self._replaced or type(self._model).forward.__get__(self._model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        at = self._labels_at
        labels = args[at] if at is not None and at < len(args) else kwargs.get("labels")
        if labels is None or not self._model.training or not getattr(self._model.loss_function, "fuse_linear", False):
            return self.__wrapped__(*args, **kwargs)
        head = fusable_head(self._model)  # it may have been wrapped since the patch
        head.__dict__["forward"] = functools.partial(_defer, head)
        try:
            outputs = self.__wrapped__(*args, **kwargs)
        finally:
            del head.__dict__["forward"]
        if isinstance(outputs, Mapping):
            return type(outputs)(**{key: v for key, v in outputs.items() if not isinstance(v, DeferredLogits)})
        return tuple(None if isinstance(value, DeferredLogits) else value for value in outputs)
