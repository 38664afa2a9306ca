"""The parameters and other leaves that a backward pass reaches although the optimizer does not own them.

Their gradients stay in `.grad` and add up there, as in plain PyTorch, since another optimizer may be waiting for them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .._core import atomic, modules, snapshot, torch_compat
from ..accumulate._window import Window


class Outsiders:
    """Takes the loss scale out of their gradients. Under DDP nothing would reduce those, so they are refused."""

    def __init__(self) -> None:
        self._searched: tuple[nn.Module, Window, snapshot.Snapshot] | None = None
        self._names: dict[Tensor, str] = {}  # those in the model
        self._earlier: list[tuple[Tensor, Tensor | None]] = []  # each with its gradient before this micro-batch
        self._shards: dict[Tensor, Tensor] = {}  # by their gathered copies

    def search(self, model: nn.Module, window: Window) -> None:
        """Call this before the forward pass, in which FSDP2 puts gathered copies in the place of the parameters."""
        is_sharded = window.mesh is not None
        if self._searched and self._searched[:2] == (model, window) and (is_sharded or self._searched[2].holds()):
            return
        modules.reshard(model)
        owned = set(window.parameters)
        self._names = {p: name for name, p in model.named_parameters() if p not in owned}
        self._searched = model, window, snapshot.take(modules.tables(model))

    @torch_compat.never_compiled
    def set_aside(self, loss: Tensor, window: Window, loss_scale: float | None) -> None:
        """Call this before the backward pass, so that its gradients can be told from the earlier ones.

        Any micro-batch may bring in leaves from outside the model, such as a discriminator that joins late. Only the
        graph shows those. Under FSDP2 its leaves are gathered copies, whose gradients go on to the shards.
        """
        reached = set(_leaves_of(loss)) if loss_scale is not None else set()
        others = reached.difference(window.parameters, self._names) if reached else set()
        self._shards = torch_compat.fsdp_shards(others) if others else {}
        if self._shards:
            others |= set(self._shards.values()).difference(window.parameters, self._names)
        self._earlier = [(p, p.grad) for p in (*self._names, *others) if p.requires_grad]
        for p, _ in self._earlier:
            p.grad = None

    def add_up(self, loss_scale: float, is_replica: bool) -> None:
        """Call this after the backward pass."""
        for p, earlier in self._earlier:
            if (new := p.grad) is None:
                p.grad = earlier
            elif p in self._shards:
                raise ValueError("under a loss scale, each FSDP2 model needs set_requires_gradient_sync(True)")
            elif is_replica and p in self._names:
                raise ValueError(
                    f"{self._names[p]} gets a gradient but is not in the optimizer, so nothing reduces it under DDP; "
                    "add it to the optimizer, or freeze it with requires_grad_(False)"
                )
            else:
                unscaled = new.detach() / loss_scale
                p.grad = (
                    unscaled if earlier is None else unscaled + earlier if earlier.is_sparse else earlier + unscaled
                )

    @torch_compat.never_compiled
    def finish(self, dropped: bool) -> None:
        """A micro-batch that was dropped or has raised leaves their gradients as they were."""

        def put_back() -> None:
            for p, earlier in self._earlier if dropped else ():
                p.grad = earlier
            self._earlier, self._shards = [], {}

        atomic.commit(put_back)


def _leaves_of(loss: Tensor) -> Iterator[Tensor]:
    nodes: list[Any] = [loss.grad_fn]
    seen = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += (following := [next_node for next_node, _ in node.next_functions])
            if not following and isinstance(leaf := getattr(node, "variable", None), Tensor):
                yield leaf
