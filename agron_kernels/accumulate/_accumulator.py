"""Gradient accumulation in float32."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._backends.protocol import Scalar
from .._core import atomic, checks, distributed
from .._core.fixed import FixedSettings
from ._window import Window, check_loss


class GradAccumulator(FixedSettings):
    """Averages the gradients of several micro-batches, in one flat float32 buffer for each device.

    A window is `steps` micro-batches. At its end, `flush()` sets

        p.grad = sum(weight * gradient) / sum(weight)

    With each micro-batch's token count as its weight, the window equals one large batch.

    Args:
        parameters: the tensors whose gradients are summed.
        steps: the number of micro-batches in a full window.
        process_group: the ranks that hold replicas whose gradients nothing else reduces, as with DDP under `no_sync`.
            `flush()` then sums the buffer and the weights over these ranks, and all of them must call it.
            The gradients of DTensors (FSDP2) are reduced already, so they need no group.
        backend: "triton", "native" or "reference". None chooses for each device.

    Example:
        >>> p = nn.Parameter(torch.zeros(1))
        >>> accumulator = ak.GradAccumulator([p], steps=2)
        >>> accumulator.backward(4 * p.sum(), weight=1)
        False
        >>> accumulator.backward(8 * p.sum(), weight=3)
        True
        >>> accumulator.flush()
        >>> p.grad.item()
        7.0
    """

    _fixed = ("parameters", "process_group", "backend")

    def __init__(
        self,
        parameters: Tensor | Iterable[Tensor],
        steps: int,
        *,
        process_group: Any = None,
        backend: str | None = None,
    ) -> None:
        given = checks.as_list("parameters", parameters).copy()
        checks.tensors("parameters", given)
        if not given:
            raise ValueError("parameters is empty; was the iterator used up?")
        for i, p in enumerate(given):
            if not p.is_leaf:
                raise ValueError(f"parameters[{i}] is not a leaf tensor, so autograd does not accumulate its gradient")
        if process_group is not None:
            checks.instance("process_group", process_group, dist.ProcessGroup)
            if distributed.any_dtensor(given):
                raise ValueError("DTensor gradients arrive reduced over their mesh; leave process_group unset")
        self._window = Window(given, checks.integer("steps", steps, 1), process_group, backend)

    @property
    def steps(self) -> int:
        """How many micro-batches a full window holds."""
        return self._window.steps

    @property
    def count(self) -> int:
        """How many micro-batches the open window holds."""
        return self._window.count

    def add(self, weight: Scalar = 1.0) -> bool:
        """Move `weight * p.grad` into the buffer, and set `p.grad` to None. Returns whether the window is full.

        With DTensors, all ranks must give the same weight. Checking that costs an all-reduce and a host sync.
        """
        window = self._window
        weight = window.checked_weight("weight", weight)
        window.make_room()
        if window.mesh is not None:
            weights = distributed.gather_over(window.mesh, weight).tolist()
            if len(set(weights)) > 1:
                raise ValueError(
                    f"weight differs between ranks ({weights}), but their gradients are averaged already; "
                    "use backward(loss, weight), which weights the loss"
                )
        window.or_drop(window.take, weight)
        return self.count == self.steps

    def backward(self, loss: Tensor, weight: Scalar = 1.0) -> bool:
        """Do `loss.backward()` and `add(weight)` in one call. Returns whether the window is full.

        Each gradient is freed as soon as autograd has made it. So if the backward pass raises, part of its gradient
        is in the buffer already, and the window is dropped, together with whatever is in `.grad`.
        """
        check_loss(loss)
        if self._window.may_be_reduced_unseen:
            raise ValueError(
                "with several ranks, backward() takes the gradients before DDP can reduce them; "
                "pass process_group, or call loss.backward() and then add()"
            )
        weight = self._window.checked_weight("weight", weight)
        self._window.make_room()
        self._window.or_drop(self._window.backward, loss, weight)
        return self.count == self.steps

    def flush(self) -> None:
        """Set `p.grad` to the weighted mean of the window, full or not, and start a new one.

        A parameter that got no gradient in the window is left alone. If the weights sum to 0, the mean is 0.
        """
        late = [p for p in self._window.parameters if p.grad is not None]
        if late and any(held is not None for held in self._window.sums(late)):
            raise RuntimeError("flush() would overwrite a .grad that was never added; run its backward before add()")
        self._window.flush()

    def reset(self) -> None:
        """Drop the open window."""
        self._window.reset()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the open window. With several ranks, each has its own."""
        return self._window.state_dict(self._names())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned. A state that does not fit raises, and nothing is changed."""
        atomic.commit(self._window.prepare_load(state, self._names(), self.steps))

    def _names(self) -> list[str]:
        return [f"parameters[{i}]" for i in range(len(self._window.parameters))]
