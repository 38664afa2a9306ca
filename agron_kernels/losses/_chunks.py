"""The chunk loop of linear + cross-entropy.

Each chunk rewrites all of dW, so chunks are few and large. They share one buffer, which holds first a chunk's logits
and then their gradient.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._backends.extension import prefer_huge_pages
from .._backends.protocol import real_dtype
from .._core import dispatch
from . import _objective, _rows

_BUDGET_BYTES = 512 << 20
_FEWEST_ROWS = 1024  # below this the matrix products wait for dW
_WIDENED_ELEMENTS = 1 << 22


def _chunk_rows(rows: int, row_bytes: int, chunk_size: int | None) -> int:
    if chunk_size is None:  # equal chunks, so that the last is no sliver
        chunk_size = math.ceil(rows / max(1, math.ceil(rows / max(_FEWEST_ROWS, _BUDGET_BYTES // row_bytes))))
    return max(1, min(rows, chunk_size))


def _add_weight_gradient_(total: Tensor, grad_logits: Tensor, hidden: Tensor, first: bool) -> None:
    """`total += grad_logits.T @ hidden`, with no rounding to 16 bits on the way."""
    beta = 0 if first else 1
    if total.dtype == hidden.dtype:
        total.addmm_(grad_logits.T, hidden, beta=beta)
    elif total.is_cuda and torch.version.hip is None and torch.cuda.get_device_capability(total.device)[0] >= 8:
        torch.addmm(total, grad_logits.T, hidden, beta=beta, out_dtype=total.dtype, out=total)
    else:  # no mixed-precision product here: widen a block of classes at a time
        wide, classes = hidden.to(total.dtype), max(1, _WIDENED_ELEMENTS // len(hidden))
        for block, grad_block in zip(total.split(classes), grad_logits.split(classes, 1), strict=True):
            block.addmm_(grad_block.to(total.dtype).T, wide, beta=beta)


def blank_outputs(
    hidden: Tensor, weight: Tensor, reduction: str, dtype: torch.dtype, needs: Sequence[bool]
) -> list[Tensor]:
    """Loss, z term, and the gradients of hidden, weight and bias, unwritten; one that is not needed is empty."""
    wide, loss_shape = real_dtype(dtype), hidden.shape[:1] if reduction == "none" else ()
    grads = ((hidden.shape, dtype), (weight.shape, wide), (weight.shape[:1], wide))
    return [hidden.new_empty(loss_shape, dtype=wide) for _ in range(2)] + [
        hidden.new_empty(shape if needed else (0,), dtype=kind)
        for (shape, kind), needed in zip(grads, needs, strict=True)
    ]


def linear_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    upstream: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    z_weight: Tensor | float | None,
    softcap: float | None,
    chunk_size: int | None,
    dtype: torch.dtype,
    needs: Sequence[bool],
    backend: str | None,
) -> tuple[Tensor, ...]:
    """What `blank_outputs` lists, for [R, H] hidden states, products in `dtype`, and an upstream gradient (None: 1)."""
    options = _objective.Options(ignore_index, reduction, label_smoothing, z_weight, softcap)
    _, _, grad_hidden, grad_weight, grad_bias = map(
        prefer_huge_pages, blank_outputs(hidden, weight, reduction, dtype, needs)
    )
    like, width = hidden.new_empty(0, dtype=dtype), len(weight)
    objective = _objective.cross_entropy_objective(like, width, target, class_weight, options)
    assert objective.keep is not None and objective.target is not None
    _rows.check_targets(objective.target, objective.keep, width)

    # Where finding the kept rows makes nobody wait, the products skip the others.
    name = dispatch.choose(dispatch.requested(backend), like, "hidden")
    kept = objective.keep.nonzero()[:, 0] if type(hidden) is Tensor and hidden.is_cpu and name != "triton" else None
    count = len(hidden) if kept is None else len(kept)
    step = _chunk_rows(count, width * dtype.itemsize, chunk_size)
    buffer = prefer_huge_pages(like.new_empty((step, width)))
    losses, z_terms = like.new_zeros((2, len(hidden)), dtype=real_dtype(dtype))
    upstream = losses.new_ones(()) if upstream is None else upstream
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    grad_bias.zero_()
    if count < len(hidden):
        grad_hidden.zero_()
    if count == 0:
        grad_weight.zero_()

    with torch.autocast(hidden.device.type if not hidden.is_meta else "cpu", enabled=False):
        for begin in range(0, count, step):
            rows = slice(begin, begin + step) if kept is None else kept[begin : begin + step]
            part, h = objective.take(rows), hidden[rows].to(dtype)
            if kept is None:  # a NaN in an ignored row would reach dW as 0 * NaN
                h = torch.where(objective.keep[rows, None], h, 0)
            logits = buffer[: len(h)]
            torch.mm(h, weight.T, out=logits) if bias is None else torch.addmm(bias, h, weight.T, out=logits)
            stats = _rows.row_stats(part.rows(logits), part.stat_count(), name)
            losses[rows], z_terms[rows] = part.row_losses(stats), part.z_rows(stats)
            if not any(needs):
                continue
            coefficients = part.coefficients(stats, upstream[rows] if upstream.ndim else upstream)
            grad = _rows.row_grad(part.rows(logits), stats, coefficients, name, overwrite=True)
            if needs[0]:
                grad_hidden[rows] = grad @ weight
            if needs[1]:
                _add_weight_gradient_(grad_weight, grad, h, first=begin == 0)
            if needs[2]:
                _add_weight_gradient_(grad_bias[:, None], grad, h.new_ones((len(h), 1)), first=False)
    return objective.reduce(losses).clone(), objective.reduce(z_terms).clone(), grad_hidden, grad_weight, grad_bias
