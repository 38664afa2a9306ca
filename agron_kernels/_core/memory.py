"""Where in memory a tensor's elements lie, and whether tensors overlap."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from .dispatch import PLAIN_TYPES


def is_addressable(t: Tensor) -> bool:
    """Whether `data_ptr()` means anything for this tensor."""
    return type(t) in PLAIN_TYPES and (t.is_cpu or t.is_cuda or t.is_xpu)


def _axes(t: Tensor) -> list[tuple[int, int]]:
    """Stride and size of the dimensions that have more than one index."""
    return [(stride, size) for size, stride in zip(t.shape, t.stride(), strict=True) if size > 1]


def span(t: Tensor) -> int:
    """How many elements of storage lie between a tensor's first element and its last, both included."""
    if t.is_contiguous() or not t.numel():
        return t.numel()
    return 1 + sum(stride * (size - 1) for stride, size in _axes(t))


def _nests(t: Tensor) -> bool:
    """Whether each stride is larger than all that the smaller ones reach, so that no two indices share an element."""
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
    """Refuse a tensor whose storage was freed or shrunk, as offloading and sharding libraries do."""
    if is_addressable(t) and t.numel():
        try:
            start = t.storage_offset() * t.itemsize
            held = 0 if t.data_ptr() in (0, start) else t.untyped_storage().nbytes()
        except (RuntimeError, NotImplementedError) as error:
            raise TypeError(f"{name} has no storage; torch.func transforms are not supported") from error
        if held < start + span(t) * t.itemsize:
            raise ValueError(f"the storage of {name} was freed or is too small for its shape")


def identity(t: Tensor | None) -> Hashable:
    """A key that is equal for two tensors that are the same view of the same memory, as tied weights are."""
    if t is None or not is_addressable(t) or not t.numel():
        return id(t)
    return t.device, t.data_ptr(), t.dtype, t.shape, t.stride(), t.is_neg()


class Use(NamedTuple):
    """One tensor of a list op, with the name that an error gives it."""

    name: str
    position: int
    written: bool
    tensor: Tensor


def address_range(t: Tensor) -> tuple[int, int]:
    """The address of a tensor's first element, and the address just past its last."""
    return t.data_ptr(), t.data_ptr() + span(t) * t.element_size()


def _sure_ranges(uses: Iterable[Use]) -> list[tuple[str, int, int, Use]]:
    """The ranges of addresses that these tensors certainly occupy, in order.

    A dense tensor fills its whole range. Of one with gaps, only the first and the last element are certain.
    """
    ranges = []
    for use in uses:
        if is_addressable(t := use.tensor) and t.numel():
            (begin, end), device, size = address_range(t), str(t.device), t.element_size()
            parts = [(begin, end)] if is_dense(t) else {(begin, begin + size), (end - size, end)}
            ranges += [(device, *part, use) for part in parts]
    return sorted(ranges, key=lambda found: found[:2])


def overlaps(uses: Iterable[Use]) -> Iterator[tuple[Use, Use]]:
    """The pairs of tensors that provably share memory while at least one is written. Interleaved views are no pair.

    The second tensor of each pair is then treated as gone, so replacing all of those by copies removes every overlap.
    """
    furthest: dict[
        tuple[str, bool], tuple[int, Use]
    ] = {}  # of the ranges so far, read and written, the one ending last
    for device, begin, end, use in _sure_ranges(uses):
        rivals = [furthest.get((device, written)) for written in ((True, False) if use.written else (True,))]
        if earlier := next((rival[1] for rival in rivals if rival is not None and rival[0] > begin), None):
            yield earlier, use
        elif end > furthest.get((device, use.written), (0,))[0]:
            furthest[device, use.written] = end, use


def check_disjoint(uses: Iterable[Use]) -> None:
    """Refuse a written tensor that provably shares memory with another."""
    for a, b in overlaps(uses):
        raise ValueError(f"{a.name} and {b.name} overlap in memory, so they cannot be updated in place")
