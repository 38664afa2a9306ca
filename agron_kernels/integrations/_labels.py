"""What the labels of one call tell the loss: where a model computes it, and how many rows have a target."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core import torch_compat
from .._core.modules import forwards_of

_GETTERS = torch.overrides.get_default_nowrap_functions()  # such as that of a view's base
_JOINS = (torch.cat, torch.concat, torch.stack)


class MarkedLabels(Tensor):
    """Labels that divert the `F.cross_entropy` which takes them, for models that do not call `self.loss_function`.

    Integer tensors that are made from them, such as a view or a shifted copy, keep the mark. No other op is touched,
    so the rest of the model runs at full speed, and a loss on other labels stays the model's own.
    """

    cross_entropy: Callable[..., Tensor]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.cross_entropy and isinstance(args[1], cls):
            return args[1].cross_entropy(args[0], unmarked(args[1]), **(kwargs or {}))
        with torch_compat.without_subclass_overrides():
            result = function(*args, **(kwargs or {}))
            is_labels = isinstance(result, Tensor) and result.dtype is torch.int64
        if not is_labels or isinstance(result, cls) or function in _GETTERS:
            return result
        # Only an operand that gives the result its values hands on the mark, and not an index or a model of a dtype.
        sources = args[1:] if function is torch.where else args[0] if function in _JOINS and args else args[:1]
        source = next((tensor for tensor in sources if isinstance(tensor, cls)), None)
        return result if source is None else marked(result, source.cross_entropy)


def marked(labels: Tensor, cross_entropy: Callable[..., Tensor]) -> Tensor:
    result = labels.as_subclass(MarkedLabels)
    result.cross_entropy = cross_entropy
    return result


def unmarked(labels: Tensor) -> Tensor:
    if not isinstance(labels, MarkedLabels):
        return labels
    with torch_compat.without_subclass_overrides():
        return labels.view_as(labels)


class Diverting(torch.overrides.TorchFunctionMode):
    """Does the work of the mark under torch.compile, which loses a Tensor subclass at a graph break.

    It knows the head's loss by its number of classes. A mode sees every op, which would slow eager code down.
    """

    def __init__(self, cross_entropy: Callable[..., Tensor], classes: int) -> None:
        super().__init__()
        self.cross_entropy, self.classes = cross_entropy, classes

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._divert if function is F.cross_entropy else function)(*args, **(kwargs or {}))

    def _divert(self, input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_of_head = input.shape[1:2] == (self.classes,) and target.dtype is torch.int64
        return (self.cross_entropy if is_of_head else F.cross_entropy)(input, target, *args, **kwargs)


class _TracedCrossEntropyLoss(nn.CrossEntropyLoss):
    """Behaves as its base. Dynamo traces into it, whereas it puts the base into its graph past every override."""


def _making_the_module(model_class: type) -> list[Any]:
    return [forward for forward in forwards_of(model_class) if "CrossEntropyLoss" in forward.__code__.co_names]


@torch.compiler.assume_constant_result  # so Dynamo runs it while it traces, before it reads the name
def show_loss_to_compiler(model_class: type) -> None:
    """Rebind `CrossEntropyLoss` in the model's Python module. That lasts, because the compiled code guards on it."""
    for forward in _making_the_module(model_class):
        if forward.__globals__.get("CrossEntropyLoss") is nn.CrossEntropyLoss:
            forward.__globals__["CrossEntropyLoss"] = _TracedCrossEntropyLoss


def hides_loss_from_compiler(model_class: type) -> bool:
    """Whether `forward` writes `nn.CrossEntropyLoss()`, which leaves no name to rebind."""
    return any("CrossEntropyLoss" not in forward.__globals__ for forward in _making_the_module(model_class))


class TargetCount:
    """The number of labels that are not ignored, which travels to the host while the model runs.

    The copy is queued before the model's kernels. So when the loss waits for it, the GPU still has all of those to do.
    """

    def __init__(self, labels: Tensor, ignore_index: int) -> None:
        self._labels, self._version, self._ignore_index = labels, torch_compat.version_of(labels), ignore_index
        counted = labels != ignore_index
        self._counts = torch.stack([counted.sum(), counted[..., 1:].sum()]).to("cpu", non_blocking=True)
        self._arrival = torch.cuda.current_stream(labels.device).record_event() if labels.is_cuda else None

    @classmethod
    def start(cls, labels: Any, ignore_index: int) -> TargetCount | None:
        """None where shapes must not depend on values, which is in a compiled or a captured graph."""
        if torch.compiler.is_compiling() or type(labels) is not Tensor or not labels.ndim or labels.is_inference():
            return None
        is_readable = labels.is_cpu or (labels.is_cuda and not torch.cuda.is_current_stream_capturing())
        return cls(labels, ignore_index) if is_readable else None

    def of(self, labels: Tensor, ignore_index: int, shifted: bool) -> int | None:
        """The count, without each sequence's first label if `shifted`. None if the model has changed the labels."""
        own = self._labels
        is_reshaped = not shifted and labels.is_contiguous() and own.is_contiguous() and labels.numel() == own.numel()
        is_alike = is_reshaped or (labels.shape, labels.stride()) == (own.shape, own.stride())
        is_same = is_alike and labels.data_ptr() == own.data_ptr() and torch_compat.version_of(own) == self._version
        if not is_same or ignore_index != self._ignore_index:
            return None
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._counts.tolist()[shifted]
