"""Finds a model's output layer, and runs other code in its place.

peft may wrap the layer, to choose between copies of it, and FSDP2 or ZeRO-3 may gather its weight only for the time of
a call. They go on working, because the loss runs inside a real call of the head, in place of the matrix product.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch import Tensor, nn

from .._core import distributed, modules, torch_compat
from .._core.dispatch import PLAIN_TYPES


def refuse(reason: str, error: type[ValueError] = ValueError) -> NoReturn:
    raise error(f"fuse_linear=True is not possible here: {reason}. patch_loss works without it")


def _layers(head: Any) -> list[Any]:
    """The head itself or, if it is one of peft's `modules_to_save`, the original and its copies."""
    peft = None if isinstance(head, nn.Linear) else sys.modules.get("peft.utils.other")
    if peft is not None and isinstance(head, peft.ModulesToSaveWrapper):
        return [head.original_module, *head.modules_to_save.values()]
    return [head]


def _weight_of(layer: nn.Module) -> Any:
    """During a forward pass under ZeRO-3, `layer.weight` would gather the weight and keep it until the pass ends."""
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    return layer.weight if weight is None else weight


def classes_of(head: nn.Module) -> int:
    weight = _weight_of(_layers(head)[-1])
    return getattr(weight, "ds_shape", weight.shape)[0]  # ZeRO-3 leaves an empty tensor in its place


def _has_foreign_hooks(module: nn.Module) -> bool:
    """FSDP2 puts one hook before a module's forward and one after it, and ZeRO-3 two of each."""
    count = torch_compat.hook_count(module)
    if not count:
        return False
    return count > (4 if hasattr(module, "ds_id") else 2 if module in modules.fully_sharded(module) else 0)


def why_unfusable(model: Any) -> str | None:
    """What the model's output layer does besides `F.linear` with a weight and a bias, or None."""
    head = model.get_output_embeddings()
    if head is None:
        return f"{type(model).__name__}.get_output_embeddings() finds no head"
    for layer in _layers(head):
        if type(layer).forward is not nn.Linear.forward:
            kind = f"{type(layer).__module__}.{type(layer).__name__}"
            return f"the head is a {kind}, not a plain nn.Linear, and what it adds (LoRA, quantisation) would be lost"
        if any("forward" in part.__dict__ or _has_foreign_hooks(part) for part in (head, layer)):
            return "the head has hooks (offloading, a device map, tensor parallel), which need its real output"
        # Under FSDP2 the weight is a DTensor between passes, but a plain tensor during the forward pass.
        if type(weight := _weight_of(layer)) not in PLAIN_TYPES and not distributed.is_dtensor(weight):
            return f"the head's weight is a {type(weight).__name__}, not a plain tensor"
    return None


def fusable_head(model: Any) -> nn.Module:
    """The model's output layer. Raises ValueError if that cannot be fused."""
    if reason := why_unfusable(model):
        refuse(reason)
    return model.get_output_embeddings()


def _is_bare(head: nn.Module) -> bool:
    return isinstance(head, nn.Linear) and not torch_compat.hook_count(head)


@contextlib.contextmanager
def answering(head: nn.Module, answer: Callable[[Tensor], Any]) -> Iterator[None]:
    """Inside the block, `head(hidden)` is `answer(hidden)`, and none of the head's hooks run."""
    name = "forward" if _is_bare(head) else torch_compat.CALL_OVERRIDE
    head.__dict__[name] = answer
    try:
        yield
    finally:
        del head.__dict__[name]


def run_in_place_of(head: Any, loss_of: Callable[[Any, Tensor], Any], hidden: Tensor) -> Any:
    """`loss_of(layer, hidden)`, for the layer that the head would use. It is a loss, or a tuple that starts with one.

    Call this inside `answering`.
    """
    if _is_bare(head):
        return loss_of(head, hidden)
    results: list[Any] = []

    def forward(layer: nn.Linear, hidden: Tensor) -> Tensor:
        # FSDP2 may round what this returns to 16 bits, and like ZeRO-3 it gathers the weight when a gradient arrives
        # for it. So the loss is kept aside, and a zero that depends on it goes through the hooks.
        results.append(result := loss_of(layer, hidden))
        return (result[0] if isinstance(result, tuple) else result).flatten()[:0].sum()

    override = head.__dict__.pop(torch_compat.CALL_OVERRIDE)
    try:
        for layer in _layers(head):
            layer.__dict__["forward"] = functools.partial(forward, layer)
        zero = head(hidden)
    finally:
        head.__dict__[torch_compat.CALL_OVERRIDE] = override
        for layer in _layers(head):
            layer.__dict__.pop("forward", None)
    (result,) = results
    return (result[0] + zero, *result[1:]) if isinstance(result, tuple) else result + zero
