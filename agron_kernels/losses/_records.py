"""Carries named tuples through the two interfaces that take only flat values: saved tensors, and operators."""

from __future__ import annotations

import typing
from collections.abc import Callable, Iterable, Sequence
from types import UnionType
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._backends.loss_protocol import Kind, Loss
from .._core import library, torch_compat

Function = TypeVar("Function", bound=Callable[..., Any])

_SCHEMA_TYPES = {
    Tensor: "Tensor", bool: "bool", int: "SymInt", float: "float", str: "str", torch.dtype: "ScalarType",
    Kind: "int", Any: "str",  # a process group goes by its name
}  # fmt: skip


def save(ctx: Any, *records: Any) -> None:
    """Keep named tuples for backward. Their tensors are saved as autograd wants, for its hooks and version checks."""
    tensors, ctx.records = [], []
    for record in records:
        fields = list(record or ())
        places = [i for i, field in enumerate(fields) if field is not None and isinstance(field, Tensor)]
        for i in places:
            tensors.append(fields[i])
            fields[i] = None
        ctx.records.append((record and type(record), fields, places))
    ctx.save_for_backward(*tensors)


def saved(ctx: Any) -> list[Any]:
    tensors, records = iter(ctx.saved_tensors), []
    for kind, kept, places in ctx.records:
        fields = list(kept)
        for i in places:
            fields[i] = next(tensors)
        records.append(kind and kind(*fields))
    return records


def operator(name: str, fake: Callable[..., Any]) -> Callable[[Function], Function]:
    """Makes a function one operator under torch.compile. Eager code calls it directly.

    The schema follows from the annotations. Each argument is a named tuple, None or a single value, and the result is a
    tensor or a tuple of named tuples of tensors. `fake` takes the same arguments, and returns empty results.
    """

    def decorate(function: Function) -> Function:
        hints = typing.get_type_hints(function)
        result = hints.pop("return")
        inputs = [_required(hint) for hint in hints.values()]
        outputs = None if result is Tensor else [_required(hint) for hint in typing.get_args(result)]

        def on_flat(implementation: Callable[..., Any]) -> Callable[..., Any]:
            def run(*flat: Any) -> Any:
                found = implementation(*_regrouped(inputs, flat))
                return found if outputs is None else tuple(flattened(outputs, found))

            return run

        def call(*arguments: Any) -> Any:
            if not torch.compiler.is_compiling():
                return function(*arguments)
            found = getattr(library.ops, name)(*flattened(inputs, arguments))
            return found if outputs is None else _regrouped(outputs, found)

        parameters = [p for argument, kind in zip(hints, inputs, strict=True) for p in _parameters(argument, kind)]
        results = "Tensor" if outputs is None else f"({', '.join(['Tensor?'] * sum(len(r._fields) for r in outputs))})"
        library.define(f"{name}({', '.join(parameters)}) -> {results}", on_flat(function), on_flat(fake))
        return typing.cast(Function, call)

    return decorate


def _required(hint: Any) -> Any:
    """The type of an annotation without its None. One that may be a tensor always is in a graph."""
    members = typing.get_args(hint) if typing.get_origin(hint) in (UnionType, typing.Union) else (hint,)
    return Tensor if Tensor in members else members[0]


def _is_record(kind: Any) -> bool:
    return hasattr(kind, "_fields")


def _parameters(name: str, kind: Any) -> list[str]:
    fields = {f"{name}_{k}": v for k, v in typing.get_type_hints(kind).items()} if _is_record(kind) else {name: kind}
    return [f"{_SCHEMA_TYPES[_required(hint)]}? {field}" for field, hint in fields.items()]


def flattened(kinds: Iterable[Any], values: Iterable[Any]) -> list[Any]:
    flat: list[Any] = []
    for kind, value in zip(kinds, values, strict=True):
        if kind is Loss:
            value = value._replace(kind=int(value.kind), group=None if value.group is None else value.group.group_name)
        flat += [value] if not _is_record(kind) else [None] * len(kind._fields) if value is None else list(value)
    return flat


def _regrouped(kinds: Iterable[Any], flat: Sequence[Any]) -> list[Any]:
    values, rest = [], iter(flat)
    for kind in kinds:
        value = kind(*[next(rest) for _ in kind._fields]) if _is_record(kind) else next(rest)
        if kind is Loss and value.group is not None:
            value = value._replace(group=torch_compat.process_group_named(value.group))
        values.append(None if _is_record(kind) and all(field is None for field in value) else value)
    return values
