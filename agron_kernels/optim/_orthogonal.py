"""Muon's second phase: the Newton-Schulz iteration that makes each matrix's direction nearly orthogonal.

A kernel writes the directions as bfloat16 straight into stacks of equal matrices. PyTorch's batched products then work
on whole stacks, and the step reads the results from the same memory.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.extension import prefer_huge_pages
from .._backends.protocol import Adjustment, Column, Step
from .._core import atomic, checks, distributed, memory
from .._core.tensor_lists import Part, Plan
from ._parameters import Parameters
from ._rule import Group, Preview

_ANY = checks.Interval(-math.inf, math.inf, "()")
_MOST_STEPS = 99  # as in PyTorch
# The size of a stack bounds the temporaries. A CPU gains from one only while its matrices are small.
_CPU_STACK_ELEMENTS, _GPU_STACK_ELEMENTS = 1 << 21, 1 << 26
_PANEL_ROWS = 192


def takes_muon(group: Group, p: Tensor) -> bool:
    return p.ndim >= 2 and bool(group.get("use_muon", True))


class Iteration(NamedTuple):
    """A group's settings for this phase."""

    coefficients: tuple[float, ...]
    steps: int
    eps: float
    matches_adamw: bool

    @classmethod
    def of(cls, group: Group) -> Iteration:
        if lacking := [key for key in ("ns_coefficients", "ns_steps", "eps") if key not in group]:
            raise ValueError(f"a parameter group lacks {lacking[0]!r}")
        given, adjust = group["ns_coefficients"], group.get("adjust_lr_fn")
        if not isinstance(given, tuple | list) or len(given) != 3:
            raise TypeError(f"ns_coefficients must be three numbers, got {given!r}")
        if (steps := checks.integer("ns_steps", group["ns_steps"], 0)) > _MOST_STEPS:
            raise ValueError(f"ns_steps must be at most {_MOST_STEPS}, got {steps}")
        if adjust is not None:
            checks.choice("adjust_lr_fn", adjust, ("original", "match_rms_adamw"))
        coefficients = tuple(checks.number("ns_coefficients", x, _ANY) for x in given)
        return cls(
            coefficients, steps, checks.number("eps", group["eps"], checks.POSITIVE), adjust == "match_rms_adamw"
        )

    def apply_(self, stack: Tensor) -> None:
        """Orthogonalise these matrices in place, and multiply them by the adjustment of the learning rate."""
        (a, b, c), (rows, columns) = self.coefficients, stack.shape[-2:]
        if stack.ndim == 3 and stack.is_cpu and min(rows, columns) > _PANEL_ROWS:  # batched products are slower there
            for matrix in stack:
                self.apply_(matrix)
            return
        adjustment = 0.2 * math.sqrt(max(rows, columns)) if self.matches_adamw else math.sqrt(max(1, rows / columns))
        x = stack.to(product_dtype(stack.device))
        x /= torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp_(min=self.eps)
        for left in reversed(range(self.steps)):
            scale = 1 if left else adjustment
            gram = _symmetric_product(x.mT if rows > columns else x)  # the smaller of the two
            polynomial = _symmetric_product(gram, plus=b, times=c)
            factors = (x, polynomial) if rows > columns else (polynomial, x)
            x = _add_product(x, *factors, beta=a * scale, alpha=scale)
        stack.copy_(x if self.steps else x * adjustment)


def _add_product(base: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> Tensor:
    return (torch.addmm if base.ndim == 2 else torch.baddbmm)(base, left, right, beta=beta, alpha=alpha)


def _symmetric_product(x: Tensor, plus: float | None = None, times: float = 1.0) -> Tensor:
    """`x @ x.mT`, or `plus * x + times * x @ x` for a symmetric `x`.

    For a lone matrix, panels of rows are computed only up to the diagonal and then mirrored. That saves up to half.
    """

    def panel(rows: slice) -> Tensor:
        left, right = x[..., rows, :], x[..., : rows.stop, :].mT
        return left @ right if plus is None else _add_product(left[..., : rows.stop], left, right, plus, times)

    if x.ndim == 3:
        return panel(slice(None))
    product = x.new_empty(len(x), len(x))
    for start in range(0, len(x), _PANEL_ROWS):
        rows = slice(start, start + _PANEL_ROWS)
        product[rows, : rows.stop] = own = panel(rows)
        product[:start, rows] = own[:, :start].T
    return product


@functools.cache
def product_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 as in PyTorch, except on a CPU that would have to emulate it."""
    if device.type != "cpu":
        return torch.bfloat16
    features = torch.cpu.get_capabilities()
    return torch.bfloat16 if any(map(features.get, ("avx512_bf16", "amx_bf16", "bf16"))) else torch.float32


class _Stack(NamedTuple):
    iteration: Iteration
    members: list[Any]  # the parameters
    directions: list[Tensor]
    whole: Tensor | None  # the directions as one [members, rows, columns], unless they are shards


class Orthogonalise(Preview):
    """The directions take 2 bytes for each element of a matrix, for the length of the step."""

    def __init__(self, parameters: Parameters, groups: Sequence[Group], grads: Column) -> None:
        iterations = list(map(Iteration.of, groups))
        alike: dict[Any, dict[int, Tensor]] = defaultdict(dict)
        for i, (p, grad) in enumerate(zip(parameters.tensors, grads, strict=True)):
            if grad is not None and takes_muon(groups[k := parameters.group(i)], p):
                if p.is_complex():
                    raise TypeError(f'{parameters.label(i)} is complex, so its group needs "use_muon": False')
                alike[iterations[k], p.shape, p.device, distributed.is_dtensor(p)][id(p)] = p
        self._stacks: list[_Stack] = []
        for (iteration, shape, device, is_sharded), members in alike.items():
            room = _CPU_STACK_ELEMENTS if device.type == "cpu" else _GPU_STACK_ELEMENTS
            tensors, size = list(members.values()), max(1, room // max(1, shape.numel()))
            self._stacks += [_stack(iteration, tensors[i : i + size], is_sharded) for i in range(0, len(tensors), size)]
        made = {id(p): u for stack in self._stacks for p, u in zip(stack.members, stack.directions, strict=True)}
        self.directions = [made.get(id(p)) for p in parameters.tensors]

    def run(self, plan: Plan, arguments: Mapping[Part, tuple[Adjustment, Step]]) -> None:
        gate: Any = next(iter(arguments.values()))[0].norm
        if gate.is_cpu and not gate.isfinite():  # the step will be skipped
            return
        for part, own in arguments.items():
            plan.run(part, "directions_", *own)
        for stack in self._stacks:
            if stack.members[0].numel():
                with torch.autocast(stack.members[0].device.type, enabled=False):
                    atomic.without_grad(_orthogonalise, stack)


def _stack(iteration: Iteration, members: list[Tensor], is_sharded: bool) -> _Stack:
    if is_sharded:
        shards = [torch.empty_like(distributed.local(p), dtype=torch.bfloat16) for p in members]
        return _Stack(iteration, members, shards, None)
    shape = len(members), len(members[0]), members[0].shape[1:].numel()
    whole = prefer_huge_pages(torch.empty(shape, dtype=torch.bfloat16, device=members[0].device))
    return _Stack(iteration, members, [_in_order_of(p, u) for p, u in zip(members, whole, strict=True)], whole)


def _in_order_of(p: Tensor, matrix: Tensor) -> Tensor:
    """The order of a matrix's columns does not matter to the iteration, so a channels-last weight needs no copy."""
    if p.is_contiguous() or not memory.is_dense(p) or p.stride(0) != matrix.shape[1]:
        return matrix.view(p.shape)
    return matrix.as_strided(p.shape, p.stride())


def _orthogonalise(stack: _Stack) -> None:
    iteration, members, directions, whole = stack
    if whole is not None:
        iteration.apply_(whole)
        return
    # Each rank gathers the whole matrices, and keeps its own shard of the results.
    shards: list[Any] = [distributed.like(p, u) for p, u in zip(members, directions, strict=True)]
    whole = torch.stack([shard.full_tensor().flatten(1) for shard in shards])
    iteration.apply_(whole)
    for p, u, result in zip(members, directions, whole, strict=True):
        u.copy_(distributed.local(distributed.distributed_like(p, result.view(p.shape))))
