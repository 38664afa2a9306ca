"""The parameters and other leaves that a backward pass reaches although the optimizer does not own them.

Their gradients stay in `.grad` and add up there, as in plain PyTorch, since another optimizer may be waiting for them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from .._core import atomic, modules, snapshot, torch_compat
from ..accumulate._window import Window


class Outsiders:
    """Takes the loss scale out of their gradients. Under DDP nothing would reduce those, so they are refused."""

    def __init__(self) -> None:
        self._searched: tuple[nn.Module, Window, snapshot.Snapshot] | None = None
        self._names: dict[Tensor, str] = {}  # those in the model
        self._earlier: dict[Tensor, Tensor | None] = {}  # each with its gradient before this micro-batch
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
        """Call this before the backward pass, so that its gradients can be told from the earlier ones."""
        self._earlier, self._shards = {}, {}
        self._take(self._names)
        if loss_scale is not None:
            self._take_reached(loss, set(window.parameters), inputs=())

    def _take(self, leaves: Iterable[Tensor]) -> None:
        for p in leaves:
            if p.requires_grad and p not in self._earlier:
                self._earlier[p] = p.grad
                p.grad = None

    def _take_reached(self, outputs: Any, owned: set[Tensor], inputs: tuple[Tensor, ...]) -> None:
        """Any micro-batch may bring in leaves from outside the model, such as a discriminator that joins late.

        Only the graph shows those, and the part inside a reentrant checkpoint only once backward has recomputed it.
        Under FSDP2 the leaves are gathered copies, whose gradients go on to the shards.
        """
        leaves = set()
        for node in _nodes_below(outputs):
            if function := getattr(node, torch_compat.RECOMPUTED_FUNCTION, None):
                watched = functools.partial(self._recompute, function, owned, inputs)
                setattr(node, torch_compat.RECOMPUTED_FUNCTION, watched)
            elif not node.next_functions and isinstance(leaf := getattr(node, "variable", None), Tensor):
                leaves.add(leaf)
        if others := leaves.difference(owned, self._names, inputs):
            self._shards |= (shards := torch_compat.fsdp_shards(others))
            self._take(others.union(shards.values()) - owned)

    def _recompute(self, function: Any, owned: set[Tensor], outer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The checkpoint's detached inputs are leaves too. Taking them would keep them and their gradients alive."""
        outputs = function(*args, **kwargs)
        inputs = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
        self._take_reached(outputs, owned, (*outer, *inputs))
        return outputs

    def add_up(self, loss_scale: float, is_replica: bool) -> None:
        """Call this after the backward pass."""
        for p, earlier in self._earlier.items():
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
            for p, earlier in self._earlier.items() if dropped else ():
                p.grad = earlier
            self._earlier, self._shards = {}, {}

        atomic.commit(put_back)


def _nodes_below(outputs: Any) -> Iterator[Any]:
    roots = outputs if isinstance(outputs, tuple | list) else [outputs]
    nodes: list[Any] = [get_gradient_edge(t).node for t in roots if isinstance(t, Tensor) and t.requires_grad]
    seen = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            yield node
