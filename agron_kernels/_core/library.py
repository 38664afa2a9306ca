"""Registers operators with `torch.library`, so that torch.compile can put the kernels into its graphs.

Only compiled code goes through these operators. Eager code calls their implementations directly, because on a long
list of tensors PyTorch's dispatcher takes as long as the kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._backends.protocol import Column
from .dispatch import PLAIN_TYPES

_library = torch.library.Library("agron_kernels", "DEF")
ops = torch.ops.agron_kernels

KEEPS_TABLES = torch.Tag.cudagraph_unsafe
"""Marks an operator that keeps pointer tables between calls, which the memory pool of Inductor's graphs forbids."""


def define(schema: str, implementation: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> None:
    """Add an operator to `ops`. `fake` returns empty tensors of the right shapes, for the compiler to trace with."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _library.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"agron_kernels::{name}", fake, lib=_library)


def is_traced(*columns: Column) -> bool:
    """Whether torch.compile is tracing and these lists can enter its graph. Sparse and sharded tensors cannot."""
    if not torch.compiler.is_compiling():
        return False
    tensors = [t for column in columns for t in column if t is not None]
    return bool(tensors) and all(type(t) in PLAIN_TYPES and not t.is_sparse for t in tensors)


def eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` in a form that torch.compile does not trace into. Calling it there breaks the graph."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def distinct_rows(*columns: Column) -> list[int]:
    """The positions that hold tensors not listed before. An operator must not get the same output twice."""
    # The tensors themselves are the keys, because id() would tie the compiled graph to these very objects.
    rows = {row: i for i, row in reversed(list(enumerate(zip(*columns, strict=True)))) if row[0] is not None}
    return sorted(rows.values())
