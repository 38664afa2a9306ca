"""Muon's phase between two kernels: the first writes each matrix's direction, and the step reads it orthogonalised."""

from __future__ import annotations

import functools
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends.extension import prefer_huge_pages
from .._backends.protocol import Adjustment, Column, Step, widest_dtype
from .._core import atomic, distributed, memory, torch_compat
from .._core.tensor_lists import Part, Plan
from ._matrices import Layout, Matrices, matrices_of
from ._newton_schulz import Iteration
from ._owners import share_out
from ._parameters import Parameters
from ._rule import Group, Preview

# The size of a batch bounds the iteration's temporaries. A CPU gains from one only while its matrices are small.
_CPU_BATCH_ELEMENTS, _GPU_BATCH_ELEMENTS = 1 << 19, 1 << 26


def takes_muon(group: Group, p: Tensor) -> bool:
    return p.ndim >= 2 and bool(group.get("use_muon", True))


class Orthogonalise(Preview):
    """The directions take 2 bytes for each element of a matrix, for the length of the step."""

    dtype: ClassVar[torch.dtype] = torch.bfloat16  # of the directions, unless their parameter is float64

    def __init__(self, parameters: Parameters, groups: Sequence[Group], grads: Column, replicas: Any) -> None:
        iterations = list(map(Iteration.of, groups))
        if replicas and dist.get_world_size(replicas) == 1:
            replicas = None
        self._replicas, self._replicated = replicas, []
        # By the process groups that share them, their kind of device while they travel, their device and their dtype.
        self._matrices: dict[tuple[Any, ...], list[Matrices]] = defaultdict(list)
        made: dict[int, Tensor] = {}
        for i, (p, grad) in enumerate(zip(parameters.tensors, grads, strict=True)):
            if grad is None or id(p) in made or not takes_muon(groups[k := parameters.group(i)], p):
                continue
            layout = Layout.of(groups[k], p, functools.partial(name_in, groups, p))
            made[id(p)] = u = _blank(p, layout, torch.float64 if p.dtype is torch.float64 else self.dtype)
            sharers, parts = matrices_of(p, u, layout, iterations[k], replicas)
            device_type = getattr(getattr(p, "device_mesh", None), "device_type", u.device.type)
            kept = [part for part in parts if len(part.stack) and all(part.shape)]
            self._matrices[sharers, device_type, u.device, u.dtype] += kept
            if replicas and not distributed.is_dtensor(p):
                self._replicated.append((i, *p.shape, *u.stride()))
        self.directions = [made.get(id(p)) for p in parameters.tensors]

    def run(self, plan: Plan, arguments: Mapping[Part, tuple[Adjustment, Step]]) -> None:
        gate: Any = next(iter(arguments.values()))[0].norm
        if self._replicas:
            self._check_replicas(gate)
        if gate.is_cpu and not gate.isfinite():  # the step will be skipped
            return
        for part, own in arguments.items():
            plan.run(part, "directions_", *own)
        for (sharers, device_type, *_), every in self._matrices.items():
            if sharers:
                atomic.without_grad(share_out, every, sharers, device_type, _orthogonalise)
            else:
                atomic.without_grad(_orthogonalise, every)

    def _check_replicas(self, norm: Tensor) -> None:
        """If the ranks' gradients differed, each matrix would silently follow those of its owner alone."""
        own = norm.to(widest_dtype(norm.device)).nan_to_num(-1.0, -1.0)
        listed = torch.full_like(own, zlib.crc32(repr(self._replicated).encode()))
        norms, lists = distributed.gather(torch.stack([own, listed]), self._replicas).T
        torch_compat.assert_on_device(
            (torch.isclose(norms, norms[0], rtol=1e-4, atol=0) & (lists == lists[0])).all(),
            "the ranks of Muon's process_group have different gradients; average them before the step, "
            "or pass process_group=False to keep each rank to itself",
        )


def name_in(groups: Sequence[Group], p: Tensor) -> str:
    """How an error message names a parameter."""
    k, i = next((k, i) for k, group in enumerate(groups) for i, member in enumerate(group["params"]) if member is p)
    return groups[k]["param_names"][i] if "param_names" in groups[k] else f"param_groups[{k}]['params'][{i}]"


def _blank(p: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    """A direction. It lies in the order of its weight if that only permutes the columns of a whole matrix."""
    own, columns = distributed.local(p), layout.stack_shape(p.shape)[-1]
    if own is p and layout.first == 0 and p.stride(0) == columns and memory.is_dense(p):
        return prefer_huge_pages(torch.empty_like(p, dtype=dtype))
    return prefer_huge_pages(torch.empty(own.shape, dtype=dtype, device=own.device))


def _orthogonalise(every: list[Matrices]) -> None:
    alike = defaultdict(list)
    for matrices in every:
        alike[matrices.iteration, matrices.shape].append(matrices.stack)
    for (iteration, (rows, columns)), stacks in alike.items():
        room = _CPU_BATCH_ELEMENTS if stacks[0].is_cpu else _GPU_BATCH_ELEMENTS
        for batch in _batches(stacks, max(1, room // (rows * columns))):
            iteration.apply_(batch)


def _batches(stacks: list[Tensor], most: int) -> Iterator[list[Tensor]]:
    """The same matrices, in batches of bounded size."""
    batch: list[Tensor] = []
    room = most
    for stack in stacks:
        for run in stack.split(most) if len(stack) > most else [stack]:
            if len(run) > room:
                yield batch
                batch, room = [], most
            batch.append(run)
            room -= len(run)
    yield batch
