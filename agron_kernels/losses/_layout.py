"""Brings tensors of any strides into the layouts that the kernels take, with a copy only where no view will do."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._backends import extension
from .._core import memory, torch_compat


def readable(name: str, t: Tensor) -> Tensor:
    """`t`, after a check of its storage. PyTorch's elementwise ops would read a freed one and crash."""
    if not torch.compiler.is_compiling():
        memory.check_storage(name, t)
    return t


def is_on_host(t: Tensor) -> bool:
    """Whether the values of a tensor can be read without a host sync."""
    return type(t) is Tensor and t.is_cpu


def is_opaque(t: Tensor | None, beside: Tensor) -> bool:
    """Whether only PyTorch's own ops can read a tensor, although `beside` is real memory.

    Autograd may hand such an upstream gradient to any back end: a subclass, a batch under `vectorize=True`, or a lazy
    tensor of zeros. The last has a storage of the full size, but no address.
    """
    if t is None or not memory.is_addressable(beside):
        return False
    if not memory.is_addressable(t):
        return True
    try:
        return t.data_ptr() == 0 and t.untyped_storage().nbytes() > 0
    except (RuntimeError, NotImplementedError):
        return True


def contiguous(t: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor whose memory holds its values in order. Floating-point ones get `dtype`."""
    if dtype is not None and t.dtype is not dtype and t.is_floating_point():
        t = t.to(dtype)
    return t if t.is_contiguous() and not t.is_neg() else t.resolve_neg().contiguous()


def as_matrix(t: Any) -> Any:
    """Contiguous logits as they are, and others as [outer, inner, classes]. A sliced or transposed batch is a view."""
    if t is None or t.is_contiguous() or t.is_neg():
        return t if t is None else contiguous(t)
    width = t.shape[-1]
    axes: list[tuple[int, int]] = []
    for size, stride in zip(t.shape[:-1], t.stride(), strict=False):
        if axes and axes[-1][1] == size * stride:
            axes[-1] = (axes[-1][0] * size, stride)
        elif size > 1:
            axes.append((size, stride))
    if len(axes) > 2 or (width > 1 and t.stride(-1) != 1):
        return t.contiguous()
    (outer, outer_stride), (inner, inner_stride) = [(1, 0), (1, 0), *axes][-2:]
    return t.as_strided((outer, inner, width), (outer_stride, inner_stride, 1))


def may_overwrite_saved() -> bool:
    """In forward: whether backward may write over what is saved now.

    Saved-tensor hooks, such as those of checkpointing and offloading, may hand out memory that others use too, and they
    switch off the version check by which another op would notice.
    """
    return not torch.compiler.is_compiling() and not torch_compat.may_have_saved_tensor_hooks()


def gradient_memory(logits: Tensor, matrix: Tensor, overwrite: bool) -> tuple[Tensor, Tensor]:
    """The tensor that will be the gradient of `logits`, and the same memory in the shape of their `matrix`.

    It is new and contiguous or, if `overwrite` is set and their layout allows it, the logits themselves.
    """
    if overwrite and matrix.data_ptr() == logits.data_ptr() and not memory.may_overlap_itself(logits):
        torch.autograd.graph.increment_version(logits)
        return logits.detach(), matrix.detach()
    grad = extension.prefer_huge_pages(logits.new_empty(logits.shape))
    return grad, grad if matrix is logits else grad.view(matrix.shape)
