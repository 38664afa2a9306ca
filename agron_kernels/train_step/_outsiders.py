"""The parameters that a backward pass reaches although the optimizer does not own them.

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
        self._names: dict[Tensor, str | None] = {}  # None for a parameter outside the model
        self._earlier: list[tuple[Tensor, Tensor | None]] = []  # each with its gradient before this micro-batch

    @torch_compat.never_compiled
    def set_aside(self, model: nn.Module, window: Window, loss: Tensor) -> None:
        """Call this before the backward pass, so that its gradients can be told from the earlier ones."""
        if self._searched is None or self._searched[:2] != (model, window) or not self._searched[2].holds():
            # A loss may have parameters of its own. Under FSDP2 the graph holds gathered copies, which are none.
            found: dict[Tensor, str | None] = dict.fromkeys(_parameters_of(loss) if window.mesh is None else ())
            found |= {p: name for name, p in model.named_parameters()}
            owned = set(window.parameters)
            self._names = {p: name for p, name in found.items() if p not in owned}
            self._searched = model, window, snapshot.take(modules.tables(model))
        self._earlier = [(p, p.grad) for p in self._names if p.requires_grad]
        for p, _ in self._earlier:
            p.grad = None

    def add_up(self, loss_scale: float, is_replica: bool) -> None:
        """Call this after the backward pass."""
        for p, earlier in self._earlier:
            if (new := p.grad) is None:
                p.grad = earlier
            elif is_replica and self._names[p] is not None:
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
            self._earlier = []

        atomic.commit(put_back)


def _parameters_of(loss: Tensor) -> Iterator[Tensor]:
    nodes: list[Any] = [loss.grad_fn]
    seen = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
                yield leaf
