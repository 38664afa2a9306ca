"""Lets a model's own forward run without computing its logits.

For one call, the head returns a placeholder that describes its matrix product. The model's code may scale or softcap
the placeholder, and then passes it to the loss. Nothing is guessed from a config, so a model that does anything else
with its logits gets an error and never a wrong loss.
"""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..losses._linear_functions import linear_cross_entropy
from ._head import answering, fusable_head, refuse, run_in_place_of


class _UnsupportedAttribute(ValueError, AttributeError):
    """To a model that uses an attribute of the placeholder, this is a ValueError. To `hasattr`, it means no.

    Wrappers of `forward`, such as accelerate's for mixed precision, use `hasattr` to find the tensors in an output.
    """


@dataclasses.dataclass(frozen=True, eq=False)
class DeferredLogits:
    """A placeholder for `scale * head(hidden)` or, with a `cap`, for `cap * tanh(scale * head(hidden))`."""

    hidden: Tensor
    head: Any
    scale: float = 1.0
    cap: float | None = None

    def cross_entropy(self, target: Tensor, **options: Any) -> Any:
        scale = self.scale * (self.cap or 1.0)  # the loss's softcap divides by the cap before the tanh
        options |= {
            "logit_scale": 1.0 if math.isclose(scale, 1.0, rel_tol=1e-12) else scale,
            "softcap": self.cap,
        }

        def loss_of(linear: nn.Linear, hidden: Tensor) -> Any:
            return linear_cross_entropy(hidden, linear.weight, target, linear_bias=linear.bias, **options)

        return run_in_place_of(self.head, loss_of, self.hidden)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], len(self.head.weight)))

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def __mul__(self, factor: Any) -> DeferredLogits:
        if not isinstance(factor, int | float) or not factor > 0:
            refuse(f"the model scales its logits by a {type(factor).__name__} that is not a positive number")
        if self.cap is None:
            return DeferredLogits(self.hidden, self.head, self.scale * factor)
        return DeferredLogits(self.hidden, self.head, self.scale, self.cap * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> DeferredLogits:
        return self * (1 / divisor)

    def tanh(self) -> DeferredLogits:
        if self.cap is not None:
            refuse("the model caps its logits twice")
        return DeferredLogits(self.hidden, self.head, self.scale, 1.0)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> DeferredLogits:
        if function is not torch.tanh or kwargs:
            refuse(f"the model passes its logits to {getattr(function, '__name__', function)}()")
        return args[0].tanh()

    def __getattr__(self, name: str) -> Any:
        if name in ("contiguous", "float"):  # the loss is computed in float32 anyway
            return lambda: self
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        refuse(f"the model uses logits.{name}", _UnsupportedAttribute)

    def _unsupported(self, *_: Any) -> NoReturn:
        refuse("the model indexes its logits, or does more arithmetic on them than a scale and a softcap")

    __getitem__ = __setitem__ = __add__ = __radd__ = __sub__ = __rsub__ = __neg__ = __pow__ = _unsupported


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
        with answering(head, lambda hidden: DeferredLogits(hidden, head)):
            outputs = self.__wrapped__(*args, **kwargs)
        if isinstance(outputs, Mapping):
            return type(outputs)(**{key: v for key, v in outputs.items() if not isinstance(v, DeferredLogits)})
        return tuple(None if isinstance(value, DeferredLogits) else value for value in outputs)
