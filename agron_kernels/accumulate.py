"""Gradient accumulation in float32."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from . import _checks, _dispatch, _distributed
from ._backends.protocol import Scalar
from ._gradient_sums import GradientSums
from ._scalars import reciprocal_or_zero, widen

__all__ = ["GradAccumulator"]

_STATE_VERSION = 1


class GradAccumulator:
    """The weighted mean of the gradients of `steps` micro-batches, summed in one flat float32 buffer per device.

    With each micro-batch's token count as its weight, the window equals one large batch.

    Args:
        process_group: for replicated parameters whose gradients nobody else reduces (DDP under `no_sync`).
            `flush()` then sums the buffer and the weights over its ranks, and all of them must call it.
            DTensor gradients (FSDP2) arrive reduced and need none.
    """

    def __init__(
        self,
        parameters: Tensor | Iterable[Tensor],
        steps: int,
        *,
        process_group: Any = None,
        backend: str | None = None,
    ) -> None:
        given = _checks.as_list("parameters", parameters)
        _checks.tensors("parameters", given)
        if not given:
            raise ValueError("parameters is empty; was the iterator used up?")
        _distributed.refuse_hidden_shards(given)
        _dispatch.requested(backend)
        self._parameters = list({id(p): p for p in given}.values())
        self._steps = _checks.integer("steps", steps, 1)
        self._mesh = next(reversed(_distributed.meshes(given)), None)
        if process_group is not None:
            _checks.instance("process_group", process_group, dist.ProcessGroup)
            if self._mesh is not None:
                raise ValueError("DTensor gradients arrive reduced over their mesh; leave process_group unset")
        self._group, self._backend = process_group, backend
        self._sums = GradientSums(self._parameters, process_group, backend)
        self.reset()

    @property
    def steps(self) -> int:
        return self._steps

    @property
    def count(self) -> int:
        """How many micro-batches the open window holds."""
        return self._count

    def add(self, weight: Scalar = 1.0) -> bool:
        """Move `weight * p.grad` into the buffer, and set `p.grad` to None. True once the window is full."""
        weight = self._begin(weight)
        if self._mesh is not None:
            weights = _distributed.gather_over(self._mesh, weight)
            if not bool((weights == weights[0]).all()):
                raise ValueError(
                    f"weight differs between ranks ({weights.tolist()}), but their gradients are averaged already; "
                    "use backward(loss, weight), which weights the loss"
                )
        return self._take(weight, weight)

    def backward(self, loss: Tensor, weight: Scalar = 1.0) -> bool:
        """`loss.backward()` and `add(weight)` in one, freeing each gradient as soon as autograd has made it.

        If backward fails, part of its gradient is in the buffer already, so the window is reset.
        """
        if self._group is None and self._mesh is None and _distributed.world_size() > 1:
            raise ValueError(
                "with several ranks, backward() takes the gradients before DDP can reduce them; "
                "pass process_group, or call loss.backward() and then add()"
            )
        return self._backward(loss, weight)

    def flush(self) -> None:
        """Set `p.grad` to the weighted mean of the window, full or not, and start a new one.

        A parameter that got no gradient in the window is left alone.
        """
        for i, grad in self._sums.drain(self._close()).items():
            self._parameters[i].grad = _distributed.like(self._parameters[i], grad)
        self.reset()

    def reset(self) -> None:
        """Drop the open window."""
        self._count = 0
        self._weight: Scalar = 0.0
        self._sums.reset()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the open window. With several ranks, each has its own."""
        return self._state([str(i) for i in range(len(self._parameters))])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._load(state, [str(i) for i in range(len(self._parameters))])

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_sums": {i: value.clone() for i, value in self._sums.held().items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._sums = GradientSums(self._parameters, self._group, self._backend)
        if state["_sums"]:
            self._sums.load(state["_sums"])

    def _begin(self, weight: Scalar) -> Scalar:
        weight = _checks.scalar("weight", weight, _checks.NON_NEGATIVE)
        if self._count >= self._steps:
            raise RuntimeError(f"the window is full with {self._count} micro-batches; call flush() or reset()")
        if self._count == 0:
            self._sums.lay_out()
        return float(weight) if isinstance(weight, Tensor) and weight.is_cpu else widen(weight)

    def _take(self, factor: Scalar, weight: Scalar) -> bool:
        """End a micro-batch of this weight, moving `factor` times whatever is in `.grad` into the buffer."""
        grads: list[Any] = [p.grad for p in self._parameters]
        if self._mesh is not None:
            grads = [_distributed.local(g) for g in _distributed.aligned(grads, self._parameters)]
        self._sums.add({i: g for i, g in enumerate(grads) if g is not None}, factor)
        for p in self._parameters:
            p.grad = None
        self._count += 1
        self._weight = self._weight + weight
        return self._count == self._steps

    def _backward(self, loss: Tensor, weight: Scalar) -> bool:
        _checks.instance("loss", loss, Tensor)
        if loss.numel() != 1 or not loss.requires_grad:
            raise ValueError(f"loss must be one number that requires grad, got shape {tuple(loss.shape)}")
        weight = self._begin(weight)
        if self._mesh is not None:  # the ranks average during backward, so the weight must be in by then
            (loss * weight).backward()
            return self._take(1.0, weight)

        def move(i: int, p: Tensor) -> None:
            if p.grad is not None:
                self._sums.add({i: p.grad}, weight)
                p.grad = None

        hooks = [
            p.register_post_accumulate_grad_hook(functools.partial(move, i))
            for i, p in enumerate(self._parameters)
            if p.requires_grad
        ]
        try:
            loss.backward()
        except BaseException:
            self.reset()
            raise
        finally:
            for hook in hooks:
                hook.remove()
        return self._take(weight, weight)

    def _close(self) -> Scalar:
        """Reduce over the ranks, and return the factor that turns the sums into the mean."""
        weight = self._weight
        if self._group is not None:
            self._sums.lay_out()
            weight = self._sums.all_reduce(weight)
        elif self._mesh is not None and self._count:
            weight = _distributed.gather_over(self._mesh, weight).mean()  # a mean, as the gradients are
        return reciprocal_or_zero(weight)

    def _held(self) -> dict[int, Tensor]:
        """The sums themselves, by the id of their parameter."""
        sums = self._sums.held()
        return {id(self._parameters[i]): _distributed.like(self._parameters[i], value) for i, value in sums.items()}

    def _rank(self) -> list[int]:
        return [0, 1] if self._group is None and self._mesh is None else [dist.get_rank(), dist.get_world_size()]

    def _state(self, names: list[str]) -> dict[str, Any]:
        return {
            "version": _STATE_VERSION,
            "count": self._count,
            "weight": float(self._weight),
            "rank": self._rank(),
            "shapes": {name: list(p.shape) for name, p in zip(names, self._parameters, strict=True)},
            "sums": {names[i]: value.clone() for i, value in self._sums.held().items()},
        }

    def _load(self, state: Mapping[str, Any], names: list[str]) -> None:
        _checks.state("GradAccumulator", state, _STATE_VERSION, ("count", "weight", "rank", "shapes", "sums"))
        named = dict(zip(names, self._parameters, strict=True))
        _checks.same_shapes("the saved window", {name: p.shape for name, p in named.items()}, state["shapes"])
        count = _checks.integer("count", state["count"], 0)
        weight = _checks.number("weight", state["weight"], _checks.NON_NEGATIVE)
        if count > self._steps:
            raise ValueError(f"the saved window holds {count} micro-batches, but this one takes {self._steps}")
        if count and list(state["rank"]) != self._rank():
            raise ValueError(
                "an open window belongs to one rank: it was saved on rank {} of {}, and this is rank {} of {}".format(
                    *state["rank"], *self._rank()
                )
            )
        sums = state["sums"]
        shards = {name: _distributed.local(p).shape for name, p in named.items() if name in sums}
        _checks.same_shapes("the saved window", shards, {name: value.shape for name, value in sums.items()})
        self._sums.load({i: sums[name] for i, name in enumerate(names) if name in sums})
        self._count, self._weight = count, weight
