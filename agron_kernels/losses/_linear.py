"""Cross-entropy with the output layer fused in, so that the logits never exist all at once."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import Scalar
from .._core import checks, distributed, memory
from . import _objective, _ops

_NO_GRADIENT = (False, False, False)


class _LinearLoss(torch.autograd.Function):
    """Makes the gradients in forward, while each chunk's logits are at hand, wherever backward would only scale them.

    Otherwise backward makes the logits again: for a per-row upstream gradient, and for float16, where a loss scale
    has to arrive before the logits' gradient is rounded.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        class_weight: Tensor | None,
        options: _objective.Options,
        chunk_size: int | None,
        dtype: torch.dtype,
        needs: tuple[bool, ...],
        backend: str | None,
    ) -> Any:
        tensors = hidden, weight, bias, target, class_weight
        ctx.settings, ctx.needs, ctx.backend = (*options, chunk_size, dtype), needs, backend
        ctx.dtypes = [None if t is None else t.dtype for t in tensors[:3]]
        ctx.early = options.reduction != "none" and dtype is not torch.float16
        made = needs if ctx.early else _NO_GRADIENT
        loss, z_term, *grads = _ops.linear_loss(*tensors, None, *ctx.settings, made, backend)
        z_weight = options.z_weight if isinstance(options.z_weight, Tensor) else None
        ctx.save_for_backward(*(grads if ctx.early else (*tensors, z_weight)))
        ctx.mark_non_differentiable(z_term)
        return loss, z_term

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("linear_cross_entropy has no second derivative; use cross_entropy for create_graph=True")
        if ctx.early:
            grads, factor = ctx.saved_tensors, upstream
        else:
            grads = _ops.linear_loss(*ctx.saved_tensors[:5], upstream, *ctx.settings, ctx.needs, ctx.backend)[2:]
            factor = None
        rounded = [
            _rounded(grad, factor, dtype) if needed else None
            for grad, dtype, needed in zip(grads, ctx.dtypes, ctx.needs, strict=True)
        ]
        return *rounded, None, None, None, None, None, None, None


def _rounded(grad: Tensor, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Scales and rounds in one op, so that a GPU holds no second float32 dW."""
    return grad.to(dtype) if factor is None else torch.mul(grad, factor, out=torch.empty_like(grad, dtype=dtype))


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
    layer = {"hidden": hidden, "linear_weight": weight} | ({} if bias is None else {"linear_bias": bias})
    for name, t in layer.items():
        _objective.check_logits(name, t)
        if distributed.is_dtensor(t):
            raise TypeError(f"{name} is a DTensor; for a sharded output layer, pass its logits to cross_entropy")
        if not torch.compiler.is_compiling():
            memory.check_storage(name, t)
    width = max(1, len(weight))
    _objective.check_companion("linear_weight", weight, (width, hidden.shape[-1]), hidden.device, "classes, features")
    if bias is not None:
        _objective.check_companion("linear_bias", bias, (width,), hidden.device, "one a class")
    return _product_dtype(layer)


def _check_chunk_size(chunk_size: int | None) -> int | None:
    return None if chunk_size is None else checks.integer("chunk_size", chunk_size, 1)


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

    Args:
        hidden: [..., features].
        linear_weight: [classes, features]. Its gradient is summed in float32.
        chunk_size: how many rows of logits exist at once; by default equal chunks of up to 512 MiB or 1024 rows,
            whichever is more.

    Only the gradients that are needed are made. There is no second derivative.
    """
    dtype = _check_layer(hidden, linear_weight, linear_bias)
    options = _objective.checked_options(ignore_index, reduction, label_smoothing, z_weight, softcap)
    _objective.check_labels(target, weight, hidden.shape[:-1], len(linear_weight), hidden.device)
    layer = hidden.reshape(target.numel(), hidden.shape[-1]), linear_weight, linear_bias
    needs = tuple(t is not None and t.requires_grad and torch.is_grad_enabled() for t in layer)
    loss, z_term = _LinearLoss.apply(
        *layer, target, weight, options, _check_chunk_size(chunk_size), dtype, needs, backend
    )
    if reduction == "none":
        loss, z_term = loss.view(target.shape), z_term.view(target.shape)
    return (loss, z_term) if return_z_loss else loss
