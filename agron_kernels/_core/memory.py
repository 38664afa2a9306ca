"""Where a tensor's elements lie."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from torch import Tensor

from .dispatch import PLAIN_TYPES


def is_addressable(t: Tensor) -> bool:
    return type(t) in PLAIN_TYPES and (t.is_cpu or t.is_cuda or t.is_xpu)


def _axes(t: Tensor) -> list[tuple[int, int]]:
    """Stride and size of the dimensions that have more than one index."""
    return [(stride, size) for size, stride in zip(t.shape, t.stride(), strict=True) if size > 1]


def span(t: Tensor) -> int:
    """How many elements of storage lie from a tensor's first to its last."""
    if t.is_contiguous() or not t.numel():
        return t.numel()
    return 1 + sum(stride * (size - 1) for stride, size in _axes(t))


def _nests(t: Tensor) -> bool:
    """Whether each stride steps over all that the smaller ones reach, so that no two indices meet."""
    reach = 0
    for stride, size in sorted(_axes(t)):
        if stride <= reach:
            return False
        reach += stride * (size - 1)
    return True


def is_dense(t: Tensor) -> bool:
    """Whether the elements fill their span, each once, in any order."""
    return t.is_contiguous() or (span(t) == t.numel() and _nests(t))


def same_order(a: Tensor, b: Tensor) -> bool:
    return _axes(a) == _axes(b) or not a.numel()


def may_overlap_itself(t: Tensor) -> bool:
    return not t.is_contiguous() and not _nests(t)


def surely_overlaps_itself(t: Tensor) -> bool:
    return not t.is_contiguous() and (span(t) < t.numel() or any(stride == 0 for stride, _ in _axes(t)))


def check_storage(name: str, t: Tensor) -> None:
    """A storage can be freed or shrunk under its tensor, as offloading and sharding libraries do."""
    if is_addressable(t) and t.numel():
        try:
            has_memory = t.data_ptr() not in (0, t.storage_offset() * t.element_size())
            held = t.untyped_storage().nbytes() if has_memory else 0
        except (RuntimeError, NotImplementedError) as error:
            raise TypeError(f"{name} has no storage; torch.func transforms are not supported") from error
        if held < (int(t.storage_offset()) + span(t)) * t.element_size():
            raise ValueError(f"the storage of {name} was freed or is too small for its shape")


def identity(t: Tensor | None) -> Hashable:
    """Equal for two tensors that are the same view of the same memory, as tied weights are."""
    if t is None or not is_addressable(t) or not t.numel():
        return id(t)
    return t.device, t.data_ptr(), t.dtype, t.shape, t.stride(), t.is_neg()


class Use(NamedTuple):
    name: str
    row: int
    written: bool
    tensor: Tensor


def check_disjoint(uses: Iterable[Use]) -> None:
    """Refuse a written tensor that provably shares memory with another. Interleaved slices pass."""
    extents = [
        (str(t.device), t.data_ptr(), t.data_ptr() + span(t) * t.element_size(), use)
        for use in uses
        if is_addressable(t := use.tensor) and t.numel()
    ]
    extents.sort(key=lambda extent: extent[:3])
    around: list[tuple[str, int, int, Use]] = []
    for device, begin, end, b in extents:
        around = [extent for extent in around if extent[0] == device and extent[2] > begin]
        for _, a_begin, a_end, a in around:
            in_step = a.row == b.row and a.written != b.written and identity(a.tensor) == identity(b.tensor)
            if in_step or not (a.written or b.written):
                continue
            if a_begin == begin or a_end == end or is_dense(a.tensor) or (a_end < end and is_dense(b.tensor)):
                raise ValueError(f"{a.name} and {b.name} overlap in memory, so they cannot be updated in place")
        around.append((device, begin, end, b))
