"""One window of gradient accumulation: the weights of its micro-batches, its sums, and what ranks exchange."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._backends.protocol import Scalar
from .._core import checks, dispatch, distributed
from .._core.scalars import reciprocal_or_zero, widen
from ._gradient_sums import GradientSums

_STATE_VERSION = 1


def checked_weight(name: str, weight: Any) -> Scalar:
    return _settled(checks.scalar(name, weight, checks.NON_NEGATIVE))


def _settled(weight: Scalar) -> Scalar:
    """A float wherever reading it is free."""
    return float(weight) if isinstance(weight, Tensor) and weight.is_cpu else widen(weight)


def check_loss(loss: Any) -> None:
    checks.instance("loss", loss, Tensor)
    if loss.numel() != 1:
        raise ValueError(f"loss must be one number, got shape {tuple(loss.shape)}")
    if not loss.requires_grad:
        raise ValueError("loss does not require grad; is it detached, or was it made under no_grad?")


class Window:
    """What `GradAccumulator` and `TrainStep` share.

    Attributes:
        group: the ranks over which `close()` sums, for replicas whose gradients nobody else reduces.
        mesh: the ranks over which DTensor gradients arrive averaged.
    """

    def __init__(self, parameters: Sequence[Tensor], steps: int, group: Any, backend: str | None) -> None:
        distributed.refuse_hidden_shards(parameters)
        dispatch.requested(backend)
        self.parameters = list({id(p): p for p in parameters}.values())
        self.steps, self.group, self._backend = steps, group, backend
        self.mesh = next(reversed(distributed.meshes(parameters)), None)
        self._sums = GradientSums(self.parameters, group, backend)
        self.reset()

    @property
    def may_be_reduced_unseen(self) -> bool:
        """Whether a DDP that is not known here may be waiting for the gradients, at the end of backward."""
        return self.group is None and self.mesh is None and distributed.world_size() > 1

    def over(self, parameters: Sequence[Tensor]) -> Window:
        """This window for another list of parameters. Those in both keep their sums."""
        window, held = Window(parameters, self.steps, self.group, self._backend), self._sums.held()
        sums = {id(self.parameters[i]): value for i, value in held.items()}
        window._sums.load({i: sums[id(p)] for i, p in enumerate(window.parameters) if id(p) in sums})
        window.count, window._weight = self.count, self._weight
        return window

    def reset(self) -> None:
        self.count = 0
        self._weight: Scalar = 0.0
        self._sums.reset()

    def clear_gradients(self) -> None:
        for p in self.parameters:
            p.grad = None

    def make_room(self) -> None:
        """Call this before each micro-batch is added."""
        if self.count >= self.steps:
            raise RuntimeError(f"the window is full with {self.count} micro-batches; call flush() or reset()")
        if self.count == 0:
            self._sums.lay_out()

    def take(self, weight: Scalar, factor: Scalar) -> None:
        """End a micro-batch of this weight, moving `factor` times whatever is in `.grad` into the sums."""
        grads: list[Any] = [p.grad for p in self.parameters]
        if self.mesh is not None:
            grads = [distributed.local(g) for g in distributed.aligned(grads, self.parameters)]
        self._sums.add({i: g for i, g in enumerate(grads) if g is not None}, factor)
        self.clear_gradients()
        self.count += 1
        self._weight = self._weight + weight

    def backward(self, loss: Tensor, weight: Scalar) -> None:
        """Add the gradient of a micro-batch's loss, holding as little of it at once as the set-up allows."""
        self.make_room()
        if self.mesh is not None:  # the ranks average during backward, so the weight must be in by then
            (loss * weight).backward()
            self.take(weight, 1.0)
            return
        if self.may_be_reduced_unseen:
            loss.backward()
        else:
            self._backward_into_sums(loss, weight)
        self.take(weight, weight)

    def _backward_into_sums(self, loss: Tensor, weight: Scalar) -> None:
        def move(i: int, p: Tensor) -> None:
            if p.grad is not None:
                self._sums.add({i: p.grad}, weight)
                p.grad = None

        trained = [(i, p) for i, p in enumerate(self.parameters) if p.requires_grad]
        hooks = [p.register_post_accumulate_grad_hook(functools.partial(move, i)) for i, p in trained]
        try:
            loss.backward()
        except BaseException:
            self.reset()  # part of this gradient is in the sums, and cannot be taken out
            raise
        finally:
            for hook in hooks:
                hook.remove()

    def backward_whole(self, loss: Tensor, weight: Scalar, scale: float) -> Scalar:
        """Leave `scale` times a micro-batch's gradient in `.grad`, to be looked at first. Returns its weight.

        On a mesh that is the weighted mean of the ranks' gradients. Each loss takes only its share of the weight,
        since a token count on top of a loss scale would overflow float16.
        """
        if self.mesh is None:
            (loss if scale == 1 else loss * scale).backward()
            return weight
        mean = self._mean_over_mesh(weight)
        (loss * (scale * weight * reciprocal_or_zero(mean))).backward()
        sharded = [p for p in self.parameters if p.requires_grad and distributed.is_dtensor(p)]
        if sharded and all(p.grad is None for p in sharded):
            raise RuntimeError(
                "no sharded parameter got a gradient, but this step must see that of each micro-batch; "
                "leave FSDP2's gradient sync on"
            )
        return mean

    def _mean_over_mesh(self, weight: Scalar) -> Scalar:
        return _settled(distributed.gather_over(self.mesh, weight).mean())

    def close(self) -> Scalar:
        """Reduce over the ranks, and return the factor that turns the sums into the mean.

        A rank of `group` takes part even with an empty window, as it cannot know that the others' are empty too.
        """
        weight = self._weight
        if self.group is not None:
            self._sums.lay_out()
            weight = _settled(self._sums.all_reduce(weight))
        elif self.mesh is not None and self.count:
            weight = self._mean_over_mesh(weight)
        return reciprocal_or_zero(weight)

    def sums(self) -> dict[int, Tensor]:
        """The sums themselves, by the id of their parameter and distributed as it is."""
        pairs = [(self.parameters[i], value) for i, value in self._sums.held().items()]
        return {id(p): distributed.like(p, value) for p, value in pairs}

    def flush(self) -> None:
        """Close the window, put its mean into `.grad` and start a new one."""
        for i, grad in self._sums.drain(self.close()).items():
            self.parameters[i].grad = distributed.like(self.parameters[i], grad)
        self.reset()

    def state_dict(self, names: Sequence[str]) -> dict[str, Any]:
        sums = {names[i]: value.clone() for i, value in self._sums.held().items()}
        return {
            "version": _STATE_VERSION,
            "count": self.count,
            "weight": float(self._weight),
            "rank": self._rank(),
            "shapes": {name: list(p.shape) for name, p in zip(names, self.parameters, strict=True)},
            "sums": sums,
            "summed": list(sums),  # a distributed checkpoint loads nothing into an empty dict, and says nothing
        }

    def load_state_dict(self, state: Mapping[str, Any], names: Sequence[str], most: int) -> None:
        """Load a window of at most `most` micro-batches, or raise with nothing changed."""
        checks.state("a window", state, _STATE_VERSION, ("count", "weight", "rank", "shapes", "sums", "summed"))
        named = dict(zip(names, self.parameters, strict=True))
        checks.same_shapes("the saved window", {name: p.shape for name, p in named.items()}, state["shapes"])
        count = checks.integer("count", state["count"], 0)
        weight = checks.number("weight", state["weight"], checks.NON_NEGATIVE)
        if count > most:
            raise ValueError(f"the saved window holds {count} micro-batches, but this one has room for {most}")
        sums = state["sums"]
        if lost := [name for name in state["summed"] if name not in sums]:
            raise ValueError(
                f"the saved window has lost the sums of {', '.join(lost)}; save an open window with torch.save on "
                "each rank, not with torch.distributed.checkpoint"
            )
        if count and list(state["rank"]) != self._rank():
            saved, here = ("rank {} of {}".format(*place) for place in (state["rank"], self._rank()))
            raise ValueError(f"an open window belongs to one rank: it was saved on {saved}, and this is {here}")
        for name, value in sums.items():
            checks.instance(f"the saved sum of {name}", value, Tensor)
        shards = {name: distributed.local(p).shape for name, p in named.items() if name in state["summed"]}
        checks.same_shapes("the saved window", shards, {name: value.shape for name, value in sums.items()})
        self._sums.load({i: sums[name] for i, name in enumerate(names) if name in sums})
        self.count, self._weight = count, weight

    def _rank(self) -> list[int]:
        return [0, 1] if self.group is None and self.mesh is None else [dist.get_rank(), dist.get_world_size()]
