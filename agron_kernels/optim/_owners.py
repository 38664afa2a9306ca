"""Gives each matrix one owner among the ranks that share it. The owner makes it whole, works on it and sends it back.

Matrices travel in rounds of bounded size, through one dimension of the mesh after the other. In each, a round costs two
collectives for all its sharded matrices, and two for all its replicated ones.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._core import distributed
from ._matrices import Cut, Matrices

_ROUND_ELEMENTS = 1 << 26  # that one owner takes at a time, unless one matrix is larger

Work = Callable[[list[Matrices]], None]


class _Job(NamedTuple):
    matrices: Matrices
    owner: tuple[int, ...]  # its rank in each of the process groups that are still to pass

    @property
    def cut(self) -> Cut:
        """How the next of those groups shares the matrices."""
        return self.matrices.cuts[-len(self.owner)]

    def passed(self, stack: Tensor) -> _Job:
        return _Job(self.matrices._replace(stack=stack), self.owner[1:])

    def piece_shape(self, size: int) -> list[int]:
        """The shape of a piece that has this size along the next cut."""
        return [size if axis == self.cut.axis else own for axis, own in enumerate(self.matrices.stack.shape)]


def share_out(every: Sequence[Matrices], groups: Sequence[Any], device_type: str, work: Work) -> None:
    """Have `work` change each whole matrix in place on one rank, and bring the result to every piece of it.

    All ranks of `groups` must list the same matrices. They travel on `device_type`, also if they are offloaded.
    """
    for jobs in _rounds(every, [dist.get_world_size(group) for group in groups]):
        homes = [job.matrices.stack for job in jobs]
        if homes[0].device.type == device_type:
            _visit(jobs, groups, work)
        else:
            copies = [home.to(device_type) for home in homes]
            _visit(
                [_Job(j.matrices._replace(stack=t), j.owner) for j, t in zip(jobs, copies, strict=True)], groups, work
            )
            torch._foreach_copy_(homes, copies)


def _runs(every: Sequence[Matrices], ranks: int) -> Iterator[Matrices]:
    """Stacks of experts, cut into runs that are short enough to reach every rank and to fit into a round."""
    for matrices in every:
        length = max(1, min(len(matrices.stack) // ranks, _ROUND_ELEMENTS // math.prod(matrices.shape)))
        yield from (matrices._replace(stack=run) for run in matrices.stack.split(length))


def _cost(matrices: Matrices) -> int:
    """Roughly proportional to the multiply-adds. It depends on no device, so that all ranks agree."""
    short, long = sorted(matrices.shape)
    return len(matrices.stack) * short**2 * (2 * long + 5 * short)


def _rounds(every: Sequence[Matrices], sizes: list[int]) -> Iterator[list[_Job]]:
    """The costliest matrices go first, each to the rank that has the least work so far."""
    loads = [(0, owner) for owner in itertools.product(*map(range, sizes))]
    jobs: list[_Job] = []
    taken: dict[tuple[int, ...], int] = {}
    for run in sorted(_runs(every, len(loads)), key=_cost, reverse=True):
        (load, owner), elements = loads[0], len(run.stack) * math.prod(run.shape)
        heapq.heapreplace(loads, (load + _cost(run), owner))
        if owner in taken and taken[owner] + elements > _ROUND_ELEMENTS:
            yield jobs
            jobs, taken = [], {}
        jobs.append(_Job(run, owner))
        taken[owner] = taken.get(owner, 0) + elements
    if jobs:
        yield jobs


def _visit(jobs: list[_Job], groups: Sequence[Any], work: Work) -> None:
    """Bring the jobs to their owners in the first group, let the other groups finish them, and bring them back."""
    if not groups:
        work([job.matrices for job in jobs])
        return
    group, rank = groups[0], dist.get_rank(groups[0])
    jobs = sorted(jobs, key=lambda job: job.owner[0])
    sharded, replicated = ([job for job in jobs if (job.cut.axis is None) == flag] for flag in (False, True))
    joined = _join(sharded, group) if sharded else []
    kept = [job.passed(job.matrices.stack) for job in replicated if job.owner[0] == rank]
    _visit(joined + kept, groups[1:], work)
    if sharded:
        _hand_back(sharded, [job.matrices.stack for job in joined], group)
    if replicated:
        _publish(replicated, group)


def _elements_by_owner(jobs: list[_Job], group: Any) -> list[int]:
    counts = [0] * dist.get_world_size(group)
    for job in jobs:
        counts[job.owner[0]] += job.matrices.stack.numel()
    return counts


def _packed(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    return torch.cat([like.new_empty(0), *(t.reshape(-1) for t in tensors)])


def _unpack(flat: Tensor, jobs: list[_Job]) -> None:
    stacks = [job.matrices.stack for job in jobs]
    parts = flat.split([stack.numel() for stack in stacks])
    torch._foreach_copy_(stacks, [part.view(stack.shape) for part, stack in zip(parts, stacks, strict=True)])


def _join(jobs: list[_Job], group: Any) -> list[_Job]:
    """Send each piece to its owner. Returns this rank's jobs with their pieces joined."""
    stacks, ranks = [job.matrices.stack for job in jobs], range(dist.get_world_size(group))
    own = [job for job in jobs if job.owner[0] == dist.get_rank(group)]
    shapes = [[job.piece_shape(job.cut.sizes[sender]) for job in own] for sender in ranks]
    expected = [sum(map(math.prod, of_sender)) for of_sender in shapes]
    flat = distributed.exchange(_packed(stacks, stacks[0]), _elements_by_owner(jobs, group), expected, group)
    in_order = list(itertools.chain.from_iterable(shapes))
    pieces = list(map(Tensor.view, flat.split(list(map(math.prod, in_order))), in_order)) if own else []
    return [job.passed(torch.cat(pieces[k :: len(own)], job.cut.axis or 0)) for k, job in enumerate(own)]


def _hand_back(jobs: list[_Job], joined: list[Tensor], group: Any) -> None:
    """The reverse of `_join`."""
    own = [job for job in jobs if job.owner[0] == dist.get_rank(group)]
    of_job = [stack.split(list(job.cut.sizes), job.cut.axis or 0) for job, stack in zip(own, joined, strict=True)]
    of_rank = [[pieces[rank] for pieces in of_job] for rank in range(dist.get_world_size(group))]
    flat = _packed(list(itertools.chain.from_iterable(of_rank)), jobs[0].matrices.stack)
    sent = [sum(map(Tensor.numel, pieces)) for pieces in of_rank]
    _unpack(distributed.exchange(flat, sent, _elements_by_owner(jobs, group), group), jobs)


def _publish(jobs: list[_Job], group: Any) -> None:
    """Copy each owner's results over the other ranks' replicas."""
    own = [job.matrices.stack for job in jobs if job.owner[0] == dist.get_rank(group)]
    flat = _packed(own, jobs[0].matrices.stack)
    _unpack(distributed.concatenated(flat, _elements_by_owner(jobs, group), group), jobs)
