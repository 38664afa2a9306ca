"""Cross-entropy with the output layer fused in, so that the logits never exist all at once."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.protocol import Scalar, real_dtype
from .._core import distributed, library
from .._core.scalars import boxed
from . import _arguments, _chunks, _criterion, _rows
from ._arguments import Options
from ._chunks import Chunking, Layer


class _Call(NamedTuple):
    """The arguments of one pass over all chunks."""

    layer: Layer
    target: Tensor
    class_weight: Tensor | None
    upstream: Tensor | None  # None means 1
    options: Options
    chunking: Chunking


def _run(call: _Call) -> tuple[Tensor, ...]:
    """The loss, its z term, and the three gradients."""
    like, width = call.layer.hidden.new_empty(0, dtype=call.chunking.dtype), len(call.layer.weight)
    criterion = _criterion.for_cross_entropy(like, width, call.target, call.class_weight, call.options)
    stats, grads = _chunks.run(call.layer, criterion, call.upstream, call.chunking)
    return criterion.loss(stats), _criterion.z_term(criterion, stats), *grads


def _fake_run(call: _Call) -> tuple[Tensor, ...]:
    hidden, dtype = call.layer.hidden, real_dtype(call.chunking.dtype)
    shape = hidden.shape[:1] if call.options.reduction == "none" else ()
    loss, z_term = hidden.new_empty(shape, dtype=dtype), hidden.new_empty(shape, dtype=dtype)
    return loss, z_term, *_chunks.empty_gradients(call.layer, call.chunking)


def _regroup(*arguments: Any) -> _Call:
    """An operator's schema has no named tuples, so a `_Call` passes through it field by field."""
    hidden, weight, bias, target, class_weight, upstream, *options, chunk_size, dtype, needs, backend = arguments
    chunking = Chunking(chunk_size, dtype, needs, backend)
    return _Call(Layer(hidden, weight, bias), target, class_weight, upstream, Options(*options), chunking)


library.define(
    "linear_loss(Tensor hidden, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, Tensor? upstream, "
    "int ignore_index, str reduction, float label_smoothing, Tensor? z_weight, float? softcap, SymInt? chunk_size, "
    "ScalarType dtype, bool[] needs, str? backend) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    lambda *arguments: _run(_regroup(*arguments)),
    lambda *arguments: _fake_run(_regroup(*arguments)),
)


def _run_or_trace(call: _Call) -> Any:
    if not torch.compiler.is_compiling():
        return _run(call)
    options = call.options
    if options.z_weight is not None:
        options = options._replace(z_weight=boxed(options.z_weight))
    return library.ops.linear_loss(*call.layer, call.target, call.class_weight, call.upstream, *options, *call.chunking)


class _LinearLoss(torch.autograd.Function):
    """Where backward would only scale the gradients, forward makes them while each chunk's logits are at hand.

    Otherwise backward makes the logits again. That is needed if each row has its own upstream gradient, and in float16,
    where a loss scale has to be applied before the gradient of the logits is rounded.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        class_weight: Tensor | None,
        options: Options,
        chunking: Chunking,
    ) -> Any:
        layer = Layer(hidden, weight, bias)
        ctx.options, ctx.chunking, ctx.dtypes = options, chunking, [None if t is None else t.dtype for t in layer]
        ctx.is_early = options.reduction != "none" and chunking.dtype is not torch.float16
        now = chunking if ctx.is_early else chunking._replace(needs=(False, False, False))
        loss, z_term, *grads = _run_or_trace(_Call(layer, target, class_weight, None, options, now))
        # A z weight is saved only so that autograd refuses a change to it before backward.
        z_weight = options.z_weight if isinstance(options.z_weight, Tensor) else None
        ctx.save_for_backward(*(grads if ctx.is_early else (*layer, target, class_weight, z_weight)))
        ctx.mark_non_differentiable(z_term)
        return loss, z_term

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("linear_cross_entropy has no second derivative; use cross_entropy for create_graph=True")
        if ctx.is_early:
            grads, factor = ctx.saved_tensors, upstream
        else:
            hidden, weight, bias, target, class_weight, _ = ctx.saved_tensors
            call = _Call(Layer(hidden, weight, bias), target, class_weight, upstream, ctx.options, ctx.chunking)
            (_, _, *grads), factor = _run_or_trace(call), None
        rounded = [
            _rounded(grad, factor, dtype) if needed else None
            for grad, dtype, needed in zip(grads, ctx.dtypes, ctx.chunking.needs, strict=True)
        ]
        return *rounded, None, None, None, None


def _rounded(grad: Tensor, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`grad * factor` in `dtype`, and 0 for a factor of 0 whatever `grad` holds."""
    if factor is None:
        return grad.to(dtype)
    if torch.compiler.is_compiling() or _rows.is_opaque(factor):
        return torch.where(factor == 0, 0, grad * factor).to(dtype)
    # One op scales and rounds, so that a GPU never holds a second float32 weight gradient.
    scaled = torch.mul(grad, factor, out=torch.empty_like(grad, dtype=dtype))
    return scaled if _rows.is_on_host(factor) and factor != 0 else scaled.masked_fill_(factor == 0, 0)


def _product_dtype(layer: dict[str, Tensor]) -> torch.dtype:
    """The dtype in which `F.linear` would multiply."""
    dtypes = [t.dtype for t in layer.values()]
    device = layer["hidden"].device.type
    if device != "meta" and torch.is_autocast_enabled(device) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(device)
    if any(dtype != dtypes[0] for dtype in dtypes):
        found = ", ".join(f"{name} is {t.dtype}" for name, t in layer.items())
        raise TypeError(f"outside autocast the layer needs one dtype, but {found}")
    return dtypes[0]


def _check_layer(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """Returns the dtype of the products."""
    layer = {"hidden": hidden, "linear_weight": weight} | ({} if bias is None else {"linear_bias": bias})
    for name, t in layer.items():
        _arguments.check_logits(name, t)
        if distributed.is_dtensor(t):
            raise TypeError(f"{name} is a DTensor; for a sharded output layer, pass its logits to cross_entropy")
        _rows.readable(name, t)
    width = max(1, len(weight))
    _arguments.check_companion("linear_weight", weight, (width, hidden.shape[-1]), hidden.device, "classes, features")
    if bias is not None:
        _arguments.check_companion("linear_bias", bias, (width,), hidden.device, "one for each class")
    return _product_dtype(layer)


def linear_cross_entropy(
    hidden: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_weight: Scalar = 0.0,
    softcap: float | None = None,
    return_z_loss: bool = False,
    chunk_size: int | None = None,
    backend: str | None = None,
) -> Any:
    """`cross_entropy(F.linear(hidden, linear_weight, linear_bias), target, ...)`, a chunk of rows at a time.

    Only the gradients that are needed are made. There is no second derivative.

    Args:
        hidden: [..., features].
        linear_weight: [classes, features]. Its gradient is summed in float32.
        target: Class indices, [...]. One that is out of range raises on the CPU, and makes its loss NaN on a GPU.
        linear_bias: [classes].
        weight: The weight of each class, [classes].
        ignore_index: Rows with this target give exactly 0 loss and 0 gradient, whatever they hold.
        reduction: "mean", "sum" or "none". The mean of no row is 0.
        label_smoothing: The share of the target's probability that is spread evenly over all classes.
        z_weight: The weight of the z term, a number or a 0-d tensor. The term takes no class weight, and its mean
            divides by the number of rows that are not ignored.
        softcap: If given, each logit is first mapped to `softcap * tanh(logit / softcap)`. -inf stays -inf.
        return_z_loss: Return `(loss, z_term)`. The term is detached, and `loss` includes it.
        chunk_size: How many rows of logits exist at once. By default the chunks are equal, and have up to 512 MiB or
            1024 rows, whichever is more.
        backend: "triton", "native" or "reference". None chooses by device and dtype.

    Example:
        >>> head = nn.Linear(16, 100)
        >>> hidden, target = torch.randn(4, 8, 16), torch.randint(100, (4, 8))
        >>> ak.linear_cross_entropy(hidden, head.weight, target, linear_bias=head.bias).backward()
        >>> head.weight.grad.shape
        torch.Size([100, 16])
    """
    dtype = _check_layer(hidden, linear_weight, linear_bias)
    options = _arguments.checked_options(ignore_index, reduction, label_smoothing, z_weight, softcap)
    _arguments.check_labels(target, weight, hidden.shape[:-1], len(linear_weight), hidden.device)
    layer = Layer(hidden.reshape(target.numel(), hidden.shape[-1]), linear_weight, linear_bias)
    needs = tuple(t is not None and t.requires_grad and torch.is_grad_enabled() for t in layer)
    chunking = Chunking(_arguments.checked_chunk_size(chunk_size), dtype, needs, backend)
    loss, z_term = _LinearLoss.apply(*layer, target, weight, options, chunking)
    if reduction == "none":
        loss, z_term = loss.view(target.shape), z_term.view(target.shape)
    return (loss, z_term) if return_z_loss else loss
