"""What the ops need of torch.distributed and DTensor."""

from __future__ import annotations

import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._backends.protocol import Column, Scalar, compute_dtype
from .._backends.reference.lists import p_norm
from . import torch_compat
from .scalars import as_tensor

# Some libraries make shards that look like whole tensors. These are the attributes that they leave on them.
_HIDDEN_SHARD_MARKS = {
    **dict.fromkeys(torch_compat.FSDP1_MARKS, "FSDP1"),
    torch_compat.SHARDED_TENSOR_MARK: "ShardedTensor",
    torch_compat.DDP_OVER_TENSOR_PARALLEL_MARK: "DDP over tensor parallel",
    "ds_id": "DeepSpeed",
    "tensor_model_parallel": "Megatron",
}


_HAS_DISTRIBUTED = dist.is_available()


def world_size() -> int:
    return dist.get_world_size() if _HAS_DISTRIBUTED and dist.is_initialized() else 1


def _api() -> Any:
    """The DTensor module, or None. It is slow to import, and no DTensor can exist until the user has imported it."""
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(t: object) -> bool:
    return (api := _api()) is not None and isinstance(t, api.DTensor)


def any_dtensor(tensors: Iterable[object]) -> bool:
    return (api := _api()) is not None and any(issubclass(kind, api.DTensor) for kind in set(map(type, tensors)))


def local(t: Any) -> Any:
    """This rank's shard of a DTensor. Anything else is returned as it is."""
    return torch_compat.local_shard(t) if is_dtensor(t) else t


def like(model: Any, shard: Tensor, placements: Sequence[Any] | None = None, shape: torch.Size | None = None) -> Tensor:
    """Wrap `shard` in a DTensor that is distributed as `model` is, if `model` is a DTensor."""
    if not is_dtensor(model):
        return shard
    whole = model if shape is None else torch.empty(shape, device="meta")
    placements = placements or model.placements
    return _api().DTensor.from_local(shard, model.device_mesh, placements, shape=whole.shape, stride=whole.stride())


def last_dimension_shards(t: Any) -> int:
    """Into how many parts the ranks cut the last dimension."""
    places = zip(t.placements, t.device_mesh.shape, strict=True) if is_dtensor(t) else ()
    return math.prod(parts for p, parts in places if getattr(p, "dim", None) in (-1, t.ndim - 1))


def spread(t: Any) -> Any:
    """How a tensor is distributed. Two tensors with equal results hold the same elements on each rank."""
    return (t.device_mesh, tuple(t.placements)) if is_dtensor(t) else None


def mark_written(tensors: Iterable[Any]) -> None:
    """Tell autograd that these DTensors have changed. Each has a version counter apart from that of its shard."""
    torch.autograd.graph.increment_version([t for t in tensors if is_dtensor(t)])


def refuse_hidden_shards(parameters: Sequence[Tensor]) -> None:
    """Refuse a shard that looks like a whole tensor, since its norm would silently be that of one rank."""
    if world_size() == 1:
        return
    for i, p in enumerate(parameters):
        for mark, value in getattr(p, "__dict__", {}).items():
            if mark in _HIDDEN_SHARD_MARKS and value is not False:
                raise TypeError(
                    f"parameters[{i}] is a shard made by {_HIDDEN_SHARD_MARKS[mark]}, which is not supported; "
                    "shard with DTensor (fully_shard, parallelize_module)"
                )


def coordinate(mesh: Any) -> Sequence[int]:
    if (here := mesh.get_coordinate()) is None:
        raise ValueError(f"rank {dist.get_rank()} holds a DTensor, but is not part of its {mesh}")
    return here


def _groups(mesh: Any) -> list[Any]:
    """The process groups in which, one after the other, a collective reaches the whole mesh."""
    if mesh.ndim > 1 and mesh.size() == world_size():
        return [dist.group.WORLD]
    return mesh.get_all_groups()


def gather(values: Tensor, group: Any) -> Tensor:
    """Every rank's `values`, stacked in rank order. Each rank adds its own to zeros, which is exact and keeps a NaN."""
    table = values.new_zeros((dist.get_world_size(group), *values.shape))
    table[dist.get_rank(group)] = values
    dist.all_reduce(table, group=group)
    return table


def exchange(flat: Tensor, sent: list[int], expected: list[int], group: Any) -> Tensor:
    """An all-to-all. Each rank in turn gets so many elements of `flat`, and gives so many of the result."""
    received = flat.new_empty(sum(expected))
    dist.all_to_all_single(received, flat, expected, sent, group=group)
    return received


def concatenated(own: Tensor, sizes: list[int], group: Any) -> Tensor:
    """Every rank's vector in rank order, given all their sizes.

    An all-gather needs equal sizes, and padding to the largest can multiply the traffic. So the ranks first even out.
    """
    rank, chunk, ends = dist.get_rank(group), math.ceil(sum(sizes) / len(sizes)), list(itertools.accumulate(sizes))

    def overlap(giver: int, taker: int) -> int:
        return max(0, min(ends[giver], (taker + 1) * chunk) - max(ends[giver] - sizes[giver], taker * chunk))

    sent, expected = [overlap(rank, k) for k in range(len(sizes))], [overlap(k, rank) for k in range(len(sizes))]
    even, whole = own.new_empty(chunk), own.new_empty(chunk * len(sizes))
    dist.all_to_all_single(even[: sum(expected)], own, expected, sent, group=group)
    (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(whole, even, group=group)  # its old name
    return whole[: ends[-1]]


def gather_over(mesh: Any, value: Scalar) -> Tensor:
    """One float64 from each rank of a mesh."""
    values = as_tensor(value, torch.device(mesh.device_type))
    for group in _groups(mesh):
        values = gather(values, group)
    return values.flatten()


def broadcast_over(mesh: Any, value: Tensor) -> Tensor:
    value = value.to(mesh.device_type, copy=True)
    for group in _groups(mesh):
        dist.broadcast(value, group=group, group_src=0)
    return value


def meshes(tensors: Iterable[Any]) -> list[Any]:
    """The distinct meshes, smallest first, in an order on which all ranks agree."""
    return sorted(dict.fromkeys(t.device_mesh for t in tensors if is_dtensor(t)), key=lambda mesh: mesh.size())


def _counts_here(t: Any, mesh: Any) -> bool:
    """Whether this rank is the first of those that hold the same elements. A plain tensor is a replica."""
    replicated = [p.is_replicate() for p in t.placements] if is_dtensor(t) else [True] * mesh.ndim
    return not any(index and copy for index, copy in zip(coordinate(mesh), replicated, strict=True))


def whole_norms(norms: Tensor, tensors: Sequence[Any], p: float, is_wide: bool) -> Tensor:
    """The norm of each whole tensor, given the float64 `norms[i]` of its shard here, in one all-reduce for each mesh.

    Elements that several ranks hold count on the first of them. The others add 0 times their norm, which is nothing
    unless their own copy is not finite. Then all ranks get NaN, and skip the step together.
    Unless the data `is_wide`, the squares of its norms fit into float64, and the ranks can simply add those up.
    """
    every = meshes(tensors)
    for mesh in every:
        is_member = [t is not None and getattr(t, "device_mesh", every[-1]) == mesh for t in tensors]
        counts = [t is None or (member and _counts_here(t, mesh)) for t, member in zip(tensors, is_member, strict=True)]
        shares = (norms if all(counts) else norms * _mask(counts, norms)).to(mesh.device_type)
        for group in _groups(mesh):
            if p == 2 and not is_wide:
                dist.all_reduce(squares := shares.square(), group=group)
                shares = squares.sqrt()
            else:
                shares = p_norm(gather(shares, group), p, dim=0)
        shares = shares.to(norms.device)
        norms = shares if len(every) == 1 else torch.where(_mask(is_member, norms), shares, norms + shares)
    return norms


def _mask(flags: list[bool], beside: Tensor) -> Tensor:
    mask = torch.tensor(flags, device="cpu").view(-1, *[1] * (beside.ndim - 1))
    return mask.to(beside.device, non_blocking=True)


def is_chunked(placement: Any, dim: int) -> bool:
    """Whether a placement gives each rank one consecutive run of `dim`. FSDP2 over tensor parallel does not."""
    return type(placement) is _api().Shard and placement.dim == dim


def held_indices(
    shape: Sequence[int], dim: int, placements: Sequence[Any], mesh_shape: Sequence[int], rank: Sequence[int]
) -> Any:
    """The indices along `dim` that the rank at this coordinate holds, as an ascending array.

    A strided shard, as of FSDP2 over tensor parallel, has a chunk of each of `split_factor` chunks.
    """

    def chunk(indices: Any, count: int, k: int) -> Any:  # as torch.chunk cuts
        size = math.ceil(len(indices) / count)
        return indices[k * size : (k + 1) * size]

    held = np.arange(shape[dim])
    for placement, count, k in zip(placements, mesh_shape, rank, strict=True):
        if getattr(placement, "dim", None) in (dim, dim - len(shape)):
            runs = getattr(placement, "split_factor", 1)
            held = np.concatenate([chunk(chunk(held, runs, run), count, k) for run in range(runs)])
    return held


def stream_start(t: Any) -> int:
    """Where a shard's noise starts in its tensor's stream.

    A shard of the first dimension is one consecutive run of the whole tensor, and gets the noise that one process would
    give that run. Any other shard gets a part of the stream that no other rank uses.
    """
    if not is_dtensor(t) or not t.numel():
        return 0
    mesh, size = t.device_mesh, t.numel() * (2 if t.is_complex() else 1)
    places = zip(t.placements, coordinate(mesh), mesh.shape, strict=True)
    cuts = [(p, index, parts) for p, index, parts in places if not p.is_replicate()]
    start = 0
    if cuts and all(is_chunked(p, 0) for p, _, _ in cuts):
        rows = t.shape[0]
        for _, index, parts in cuts:  # as torch.chunk cuts
            chunk = math.ceil(rows / parts)
            start, rows = start + index * chunk, max(0, min(chunk, rows - index * chunk))
        return start * (size // t.shape[0])
    for _, index, parts in cuts:
        start = start * parts + index
    return start * math.ceil(size / 4) * 4


def is_partial(t: Any) -> bool:
    return is_dtensor(t) and any(p.is_partial() for p in t.placements)


def summed(grads: Column) -> list[Any]:
    """The gradients with each `Partial` one replaced by its value, in one all-reduce per mesh dimension."""
    result: list[Any] = list(grads)
    buckets = defaultdict(list)
    for i, g in enumerate(result):
        if is_partial(g):
            ops = tuple(p.reduce_op if p.is_partial() else None for p in g.placements)
            if not set(ops) <= {None, "sum", "avg"}:
                raise TypeError(f"parameters[{i}].grad has placements {g.placements}; only sum and avg are supported")
            buckets[g.device_mesh, ops, compute_dtype(g.dtype)].append(i)
    for (mesh, ops, dtype), rows in buckets.items():
        shards = [local(result[i]).detach() for i in rows]
        flat = torch.cat([shard.flatten().to(dtype) for shard in shards])
        for dim, op in enumerate(ops):
            if op is not None:
                dist.all_reduce(flat, group=mesh.get_group(dim))
            if op == "avg":
                flat /= mesh.size(dim)
        for i, shard, value in zip(rows, shards, flat.split([shard.numel() for shard in shards]), strict=True):
            placements = [_api().Replicate() if p.is_partial() else p for p in result[i].placements]
            result[i] = like(result[i], value.view(shard.shape), placements)
    return result


def store_partial(partial: Any, value: Tensor) -> None:
    """Make the ranks' parts of a `Partial` tensor add up to `value`: the first rank holds it, and the others 0."""
    places = zip(partial.placements, coordinate(partial.device_mesh), strict=True)
    if any(p.is_partial("sum") and index for p, index in places):
        local(partial).zero_()
    else:
        local(partial).copy_(value)


def aligned(grads: Column, parameters: Sequence[Any]) -> list[Any]:
    """The gradients, each distributed as its parameter is."""
    result = summed(grads)
    for i, (g, p) in enumerate(zip(result, parameters, strict=True)):
        if g is not None and spread(g) != spread(p):
            if not (is_dtensor(g) and is_dtensor(p)):
                raise TypeError(f"parameters[{i}] is a {type(p).__name__}, but its gradient is a {type(g).__name__}")
            result[i] = g.redistribute(p.device_mesh, p.placements)
    return result


def distributed_like(model: Any, value: Any) -> Tensor:
    """A value of `model`'s shape, whole or sharded, in a form that can be copied into `model`."""
    if not is_dtensor(model):
        return value.full_tensor() if is_dtensor(value) else value
    if is_dtensor(value):
        _refuse_foreign_shard(value, model.device_mesh)
        return value.redistribute(model.device_mesh, model.placements)
    return _api().distribute_tensor(value.detach(), model.device_mesh, model.placements, src_data_rank=None)


def _refuse_foreign_shard(value: Any, mesh: Any) -> None:
    """The mesh of an unpickled DTensor equals the live one, but keeps the coordinate of the rank that saved it."""
    places = zip(value.device_mesh.get_coordinate() or (), mesh.get_coordinate() or (), value.placements, strict=False)
    if value.device_mesh == mesh and any(saved != own and not how.is_replicate() for saved, own, how in places):
        raise ValueError(
            "a saved tensor is another rank's shard; save a file on each rank, or a distributed checkpoint"
        )


def as_dtensor(value: Any, model: Any) -> Any:
    """A whole or sharded value, distributed as the DTensor `model` is. Autograd can follow this."""
    mesh = model.device_mesh
    if not is_dtensor(value):
        value = _api().DTensor.from_local(value, mesh, [_api().Replicate()] * mesh.ndim, run_check=False)
    return value.redistribute(mesh, model.placements)


class _DividedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor, divisor: int) -> Tensor:
        ctx.divisor = divisor
        return t.view_as(t)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad / ctx.divisor, None


def gathered(parameter: Any) -> Tensor:
    """A DTensor's whole value, for each rank's own use. As under FSDP2, its gradient is the mean over the ranks."""
    mesh = parameter.device_mesh
    return _DividedGradient.apply(parameter, mesh.size()).full_tensor(grad_placements=[_api().Partial()] * mesh.ndim)
