"""Any criterion on the output of a linear layer, a chunk of rows at a time.

Every chunk reads and writes the whole weight gradient, so chunks are few and large. They share one buffer, which holds
first a chunk's logits and then their gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .._backends.extension import prefer_huge_pages
from .._backends.protocol import real_dtype
from .._core import dispatch, memory
from . import _objectives, _row_loss, _rows, _vocabulary
from ._criterion import Criterion
from ._objectives import Upstream

_BUDGET_BYTES = 512 << 20
_FEWEST_ROWS = 1024  # with fewer, moving the weight gradient through memory takes longer than the products
_WIDENED_ELEMENTS = 1 << 22
_PRODUCT_ALIGNMENT = 16  # bytes


Watch = Callable[[slice | Tensor, Tensor], None]
"""Is shown some rows and their logits, before the gradient takes their place. It must not write to them."""


class Layer(NamedTuple):
    """The inputs of `F.linear`."""

    hidden: Tensor  # [R, features]
    weight: Tensor  # [classes, features]
    bias: Tensor | None


class Gradients(NamedTuple):
    """Those of a `Layer`. One that is not needed is empty."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor


class Chunking(NamedTuple):
    """How to run the loop."""

    chunk_size: int | None  # in rows; None chooses by memory
    dtype: torch.dtype  # of the matrix products
    needs: Sequence[bool]  # which of `Gradients` to make
    backend: str | None


def empty_gradients(layer: Layer, chunking: Chunking) -> Gradients:
    """The gradients of weight and bias are sums over all chunks, so they are at least float32."""
    hidden, weight, wide = layer.hidden, layer.weight, real_dtype(chunking.dtype)
    needs_hidden, needs_weight, needs_bias = chunking.needs
    return Gradients(
        hidden.new_empty(hidden.shape if needs_hidden else (0,), dtype=chunking.dtype),
        hidden.new_empty(weight.shape if needs_weight else (0,), dtype=wide),
        hidden.new_empty(weight.shape[:1] if needs_bias else (0,), dtype=wide),
    )


def _rows_per_chunk(rows: int, row_bytes: int, chunk_size: int | None) -> int:
    if chunk_size is None:  # make the chunks equal, so that the last one is not tiny
        chunk_size = math.ceil(rows / max(1, math.ceil(rows / max(_FEWEST_ROWS, _BUDGET_BYTES // row_bytes))))
    return max(1, min(rows, chunk_size))


def _class_blocks(width: int, multiple: int) -> list[slice]:
    """The classes, cut into a block whose size is such a multiple and a block of the rest, if both have any.

    cuBLAS's fast kernels need each operand's address, row stride and row length to be multiples of 16 bytes. The logits
    are an operand of all three products. Padding their buffer aligns the stride. Multiplying the last few classes
    apart aligns the length, without a padded copy of the weight.
    """
    body = width - width % multiple
    return [slice(0, body), slice(body, width)] if 0 < body < width else [slice(0, width)]


def _hidden_gradient(grad_logits: Tensor, weight: Tensor, blocks: list[slice]) -> Tensor:
    """`grad_logits @ weight`. The small block comes first, so that the bulk of the sum is rounded only once."""
    grad = grad_logits[:, blocks[-1]] @ weight[blocks[-1]]
    for block in blocks[:-1]:
        grad.addmm_(grad_logits[:, block], weight[block])
    return grad


def _add_weight_gradient_(total: Tensor, grad_logits: Tensor, hidden: Tensor, is_first: bool) -> None:
    """`total += grad_logits.T @ hidden`, with no rounding to 16 bits on the way. The first call overwrites `total`."""
    beta = 0 if is_first else 1
    if total.dtype == hidden.dtype:
        total.addmm_(grad_logits.T, hidden, beta=beta)
    elif total.is_cuda and torch.version.hip is None and torch.cuda.get_device_capability(total.device)[0] >= 8:
        torch.addmm(total, grad_logits.T, hidden, beta=beta, out_dtype=total.dtype, out=total)
    else:  # this device has no product from 16 bits into float32, so widen a limited number of classes at a time
        wide, classes = hidden.to(total.dtype), max(1, _WIDENED_ELEMENTS // len(hidden))
        for block, grad_block in zip(total.split(classes), grad_logits.split(classes, 1), strict=True):
            block.addmm_(grad_block.to(total.dtype).T, wide, beta=beta)


def _run_at_once(
    layer: Layer, teacher: Layer | None, criterion: Criterion, upstream: Upstream, matters: Tensor, chunking: Chunking
) -> tuple[Tensor, Gradients]:
    """`run` without chunks or buffers, for a batch of upstream gradients: `vmap` cannot write that into a buffer."""
    hidden, weight, bias = (None if t is None else t.to(chunking.dtype) for t in layer)
    assert hidden is not None and weight is not None
    with torch.autocast(hidden.device.type, enabled=False):
        logits, wide = F.linear(hidden, weight, bias), real_dtype(chunking.dtype)
        other = None if teacher is None else F.linear(*teacher)
        stats = criterion.stats(logits, other, chunking.backend)
        rows = criterion.rows(logits, other)
        grad = _row_loss.gradient(rows, stats, upstream, criterion.terms, False, chunking.backend)
        inputs = torch.where((matters if criterion.keep is None else criterion.keep & matters)[:, None], hidden, 0)
        of_hidden = _vocabulary.total(grad @ weight, None if criterion.shard is None else criterion.shard.group)
        return stats, Gradients(of_hidden, grad.to(wide).t() @ inputs.to(wide), grad.to(wide).sum(0))


class _Logits:
    """Makes a layer's logits for one chunk after the other, in the same buffer."""

    def __init__(self, layer: Layer, dtype: torch.dtype, rows: int, is_aligned: bool) -> None:
        self.weight, self._bias = layer.weight.to(dtype), None if layer.bias is None else layer.bias.to(dtype)
        width, multiple = len(layer.weight), _PRODUCT_ALIGNMENT // dtype.itemsize if is_aligned else 1
        self.blocks = _class_blocks(width, multiple)
        self._buffer = prefer_huge_pages(self.weight.new_empty((rows, math.ceil(width / multiple) * multiple)))

    def of(self, hidden: Tensor) -> Tensor:
        logits = self._buffer[: len(hidden), : len(self.weight)]
        for block in self.blocks:
            if self._bias is None:
                torch.mm(hidden, self.weight[block].T, out=logits[:, block])
            else:
                torch.addmm(self._bias[block], hidden, self.weight[block].T, out=logits[:, block])
        return logits


def run(
    layer: Layer, teacher: Layer | None, criterion: Criterion, upstream: Upstream | None, chunking: Chunking,
    watch: Watch | None = None,
) -> tuple[Tensor, Gradients]:  # fmt: skip
    """The statistics of all rows, and the gradients of the loss. An upstream gradient of None means 1.

    With an upstream gradient, the statistics may leave out the rows where it is 0.
    """
    if upstream is not None:  # a row whose upstream gradient is 0 adds nothing, whatever it holds
        matters = _objectives.matters(upstream).expand(len(layer.hidden))
        criterion = criterion.without_weightless_rows()
        if memory.is_addressable(layer.hidden) and any(map(_rows.is_opaque, _objectives.parts_of(upstream))):
            return _run_at_once(layer, teacher, criterion, upstream, matters, chunking)
        criterion = criterion._replace(keep=matters if criterion.keep is None else criterion.keep & matters)
    hidden, dtype, width, keep = layer.hidden, chunking.dtype, len(layer.weight), criterion.keep
    like, request, shard = hidden.new_empty(0, dtype=dtype), criterion.objective.request(), criterion.shard
    backend = dispatch.choose(dispatch.requested(chunking.backend), like, "hidden")
    uses_gpu_kernels = not hidden.is_cpu or backend == "triton"
    if shard is None and (target := getattr(request, "target", None)) is not None:
        _rows.check_targets(target, keep, width)

    # On the CPU, finding the rows that are kept needs no host sync, so there the products skip all others.
    kept = keep.nonzero()[:, 0] if keep is not None and type(hidden) is Tensor and not uses_gpu_kernels else None
    count = len(hidden) if kept is None else len(kept)
    # Shards may differ in width, but must cut the same chunks.
    row_bytes = _BUDGET_BYTES if shard else width * (dtype.itemsize + (teacher.weight.itemsize if teacher else 0))
    step = _rows_per_chunk(count, row_bytes, chunking.chunk_size)
    own = _Logits(layer, dtype, step, uses_gpu_kernels)
    teachers = None if teacher is None else _Logits(teacher, teacher.weight.dtype, step, uses_gpu_kernels)

    all_stats = like.new_zeros((request.stat_count, len(hidden)), dtype=real_dtype(dtype))
    upstream = all_stats.new_ones(()) if upstream is None else upstream
    needs_hidden, needs_weight, needs_bias = chunking.needs
    grads = Gradients(*map(prefer_huge_pages, empty_gradients(layer, chunking)))
    grads.bias.zero_()
    if count < len(hidden):
        grads.hidden.zero_()
    if count == 0:
        grads.weight.zero_()

    with torch.autocast(hidden.device.type if not hidden.is_meta else "cpu", enabled=False):
        for begin in range(0, count, step):
            rows = slice(begin, begin + step) if kept is None else kept[begin : begin + step]
            part, inputs = criterion.take(rows), hidden[rows].to(dtype)
            if kept is None and part.keep is not None:  # a NaN in an ignored row would reach the weight as 0 * NaN
                inputs = torch.where(part.keep[:, None], inputs, 0)
            logits, other = own.of(inputs), teachers.of(teacher.hidden[rows]) if teacher and teachers else None
            all_stats[:, rows] = stats = part.stats(logits, other, chunking.backend)
            if watch is not None:
                watch(rows, logits)
            if not any(chunking.needs):
                continue
            if part.row_weight is not None:  # Such rows had to stay until now, for their statistics.
                inputs, part = torch.where(part.row_weight[:, None] != 0, inputs, 0), part.without_weightless_rows()
            terms = part.terms(stats, _objectives.of_rows(upstream, rows))
            grad = _row_loss.write_gradient(part.rows(logits, other), stats, terms, chunking.backend, overwrite=True)
            if needs_hidden:
                grads.hidden[rows] = _hidden_gradient(grad, own.weight, own.blocks)
            for block in own.blocks:
                if needs_weight:
                    _add_weight_gradient_(grads.weight[block], grad[:, block], inputs, is_first=begin == 0)
                if needs_bias:
                    ones = inputs.new_ones((len(inputs), 1))
                    _add_weight_gradient_(grads.bias[block, None], grad[:, block], ones, is_first=False)
    if shard is not None and needs_hidden:
        dist.all_reduce(grads.hidden, group=shard.group)
    return all_stats, grads
