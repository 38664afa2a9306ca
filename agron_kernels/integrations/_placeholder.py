"""A placeholder for the logits, which lets a model's own forward run without computing them.

For one call, the head returns a description of its matrix product. The model's code may reshape, scale, shift or
softcap that, and then passes it to the loss. Nothing is guessed from a config, so a model that does anything else
with its logits gets an error and never a wrong loss.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from ..losses import linear_cross_entropy
from ._head import classes_of, refuse, run_in_place_of
from ._labels import TargetCount


class _UnsupportedAttribute(ValueError, AttributeError):
    """To a model that uses an attribute of the placeholder, this is a ValueError. To `hasattr`, it means no.

    Wrappers of `forward`, such as accelerate's for mixed precision, use `hasattr` to find the tensors in an output.
    """


@dataclasses.dataclass(frozen=True, eq=False)
class DeferredLogits:
    """Stands for `x = scale * (head(hidden) + offset)` or, with a `cap`, for `cap * tanh(x)`."""

    hidden: Tensor
    head: Any
    loss: Callable[..., Tensor]  # what `F.cross_entropy` means for it
    count: TargetCount | None  # of the labels that the model was called with
    scale: float = 1.0
    cap: float | None = None
    offset: Tensor | None = None
    targets: int | None = None  # how many rows have a target, if the host knows

    def counted(self, labels: Tensor, ignore_index: int, shifted: bool) -> DeferredLogits:
        return self if self.count is None else self._with(targets=self.count.of(labels, ignore_index, shifted))

    def cross_entropy(self, target: Tensor, recompute: bool, **options: Any) -> Any:
        scale = self.scale * (self.cap or 1.0)  # the loss's softcap divides by the cap before the tanh
        options.update(logit_scale=1.0 if math.isclose(scale, 1.0, rel_tol=1e-12) else scale, softcap=self.cap)
        hidden = self.hidden
        if self.targets is not None and self.targets < target.numel():
            # With their number known, the rows are found without a host sync. If there is none, one is kept.
            counted = target.flatten() != options["ignore_index"]
            rows = torch.nonzero_static(counted, size=self.targets or 1, fill_value=0).flatten()
            hidden, target = hidden.flatten(0, -2).index_select(0, rows), target.flatten()[rows]

        def loss_of(linear: Any, hidden: Tensor) -> Any:
            weight, bias = linear.weight, linear.bias
            if self.offset is not None:
                bias = (self.offset if bias is None else self.offset + bias).to(weight.dtype)
            return linear_cross_entropy(hidden, weight, target, linear_bias=bias, recompute=recompute, **options)

        return run_in_place_of(self.head, loss_of, hidden)

    def _with(self, **changes: Any) -> DeferredLogits:
        fields = ("hidden", "head", "loss", "count", "scale", "cap", "offset", "targets")
        return DeferredLogits(**{name: changes.get(name, getattr(self, name)) for name in fields})

    # Shapes. What is done to the rows of the logits is done to those of `hidden`.

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], classes_of(self.head)))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def view(self, *shape: Any) -> DeferredLogits:
        *rows, classes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        if classes != self.shape[-1] and (classes != -1 or math.prod(rows) != math.prod(self.shape[:-1])):
            refuse("the model reshapes the classes of its logits")
        return self._with(hidden=self.hidden.reshape(*rows, self.hidden.shape[-1]))

    reshape = view

    def __getitem__(self, index: Any) -> DeferredLogits:
        parts = index if isinstance(index, tuple) else (index,)
        used = sum(p.ndim if isinstance(p, Tensor) and p.dtype is torch.bool else p is not None for p in parts)
        takes_all = isinstance(parts[-1], slice) and parts[-1] == slice(None)
        if not takes_all and (used >= self.ndim or parts[-1] is None or any(p is Ellipsis for p in parts[:-1])):
            refuse("the model indexes the classes of its logits")
        return self._with(hidden=self.hidden[index])

    # Values

    def __mul__(self, factor: Any) -> DeferredLogits:
        if not isinstance(factor, int | float) or not factor > 0:
            refuse(f"the model scales its logits by a {type(factor).__name__} that is not a positive number")
        return self._with(scale=self.scale * factor) if self.cap is None else self._with(cap=self.cap * factor)

    def __add__(self, bias: Any) -> DeferredLogits:
        is_bias = isinstance(bias, Tensor) and bias.shape[-1:] == self.shape[-1:] == (bias.numel(),)
        if not is_bias or self.cap is not None:
            self._unsupported()
        offset = bias.flatten() / self.scale
        return self._with(offset=offset if self.offset is None else self.offset + offset)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> DeferredLogits:
        return self * (1 / divisor)

    def tanh(self) -> DeferredLogits:
        if self.cap is not None:
            refuse("the model caps its logits twice")
        return self._with(cap=1.0)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.cross_entropy and isinstance(args[0], cls) and args[0].ndim == 2:
            return args[0].loss(*args, **(kwargs or {}))
        if function is not torch.tanh or kwargs:
            refuse(f"the model passes its logits to {getattr(function, '__name__', function)}()")
        return args[0].tanh()

    def __getattr__(self, name: str) -> Any:
        if name in ("contiguous", "float"):  # the loss is computed in float32 anyway
            return lambda: self
        if name in ("device", "dim", "ndim"):
            return getattr(self.hidden, name)
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        refuse(f"the model uses logits.{name}", _UnsupportedAttribute)

    def _unsupported(self, *_: Any) -> NoReturn:
        refuse("the model does more arithmetic on its logits than a scale, a bias and a softcap")

    __setitem__ = __radd__ = __sub__ = __rsub__ = __neg__ = __pow__ = _unsupported
