"""One window of gradient accumulation: the weights of its micro-batches, its sums, and what ranks exchange."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends.protocol import Column, Scalar
from .._core import checks, dispatch, distributed, modules
from .._core.scalars import reciprocal_or_zero, widen
from ._gradient_sums import GradientSums, Weight

_STATE_VERSION = 1


def checked_weight(name: str, weight: Any) -> Scalar:
    return _settled(checks.scalar(name, weight, checks.NON_NEGATIVE))


def _settled(weight: Scalar) -> Scalar:
    """The weight as a float, unless reading it would be a host sync. Then it is a float64 tensor."""
    return float(weight) if isinstance(weight, Tensor) and weight.is_cpu else widen(weight)


def check_loss(loss: Any) -> None:
    checks.instance("loss", loss, Tensor)
    if loss.numel() != 1:
        raise ValueError(f"loss must be one number, got shape {tuple(loss.shape)}")
    if not loss.requires_grad:
        raise ValueError("loss does not require grad; is it detached, or was it made under no_grad?")


def _backward_scaled(loss: Tensor, scale: float) -> None:
    """`(loss * scale).backward()`. Starting the backward pass from `scale` saves two kernel launches."""
    if scale == 1:
        loss.backward()
    elif type(loss) is Tensor and loss.is_floating_point() and scale <= torch.finfo(loss.dtype).max:
        loss.backward(torch.full_like(loss, scale))
    else:
        (loss * scale).backward()


def _without_repeats(parameters: Sequence[Tensor]) -> list[Tensor]:
    return list({id(p): p for p in parameters}.values())


def _same(these: Sequence[Tensor], those: Sequence[Tensor]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


class Window:
    """The micro-batches between two optimizer steps. `GradAccumulator` and `TrainStep` are both built on this.

    Attributes:
        parameters: the given parameters, without repeats.
        steps, count: how many micro-batches a full window holds, and how many this one holds now.
        group: the ranks over which `close()` sums, for replicas whose gradients nothing else reduces.
        mesh: the ranks over which the gradients of DTensors have been averaged when they arrive.
    """

    def __init__(self, parameters: Sequence[Tensor], steps: int, group: Any, backend: str | None) -> None:
        distributed.refuse_hidden_shards(parameters)
        dispatch.requested(backend)
        self.parameters = _without_repeats(parameters)
        self.steps, self.group, self._backend = steps, group, backend
        self.mesh = next(reversed(distributed.meshes(parameters)), None)
        self._sums = GradientSums(self.parameters, group, backend)
        self.reset()

    @property
    def may_be_reduced_unseen(self) -> bool:
        """Whether a DDP wrapper that this window does not know of may read `.grad` at the end of backward."""
        return self.group is None and self.mesh is None and distributed.world_size() > 1

    def over(self, parameters: Sequence[Tensor]) -> Window:
        """This window, or a new one if the parameters have changed. Those that are in both lists keep their sums."""
        if _same(parameters, self.parameters) or _same(_without_repeats(parameters), self.parameters):
            return self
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
        """Raise if the window is full, and prepare the buffers if it is empty. Call this before each micro-batch."""
        if self.count >= self.steps:
            raise RuntimeError(f"the window is full with {self.count} micro-batches; call flush() or reset()")
        if self.count == 0:
            self._sums.lay_out()

    def take(self, weight: Scalar, factor: Scalar | None = None) -> None:
        """Count a micro-batch of this weight, and move whatever is in `.grad` into the sums.

        The gradients are multiplied by `factor`, which by default is the weight.
        """
        grads: list[Any] = [p.grad for p in self.parameters]
        if self.mesh is not None:
            grads = [distributed.local(g) for g in distributed.aligned(grads, self.parameters)]
        if present := {i: g for i, g in enumerate(grads) if g is not None}:
            self._sums.add(present, Weight(weight) if factor is None else factor)
            self.clear_gradients()
        self.count += 1
        self._weight = self._weight + weight

    def backward(self, loss: Tensor, weight: Scalar) -> None:
        """Add the gradient of a micro-batch's loss. Where possible, each `.grad` is freed as soon as it is made."""
        self.make_room()
        if self.mesh is not None:  # The ranks average during backward, so the weight must go on the loss.
            (loss * weight).backward()
            self.take(weight, 1.0)
            return
        if self.may_be_reduced_unseen:
            loss.backward()
        else:
            self._backward_into_sums(loss, Weight(weight))
        self.take(weight)

    def _backward_into_sums(self, loss: Tensor, weight: Weight) -> None:
        def move(i: int, p: Tensor) -> None:
            if (grad := p.grad) is not None:
                self._sums.add_one(i, grad, weight)
                p.grad = None

        trained = [(i, p) for i, p in enumerate(self.parameters) if p.requires_grad]
        hooks = [p.register_post_accumulate_grad_hook(functools.partial(move, i)) for i, p in trained]
        try:
            loss.backward()
        except BaseException:
            self.reset()  # Part of this gradient is in the sums, and cannot be taken out again.
            raise
        finally:
            for hook in hooks:
                hook.remove()

    def backward_whole(self, loss: Tensor, weight: Scalar, scale: float) -> Scalar:
        """Leave `scale` times a micro-batch's gradient in `.grad`, for the caller to measure. Returns its weight.

        On a mesh, the gradient is the weighted mean over the ranks, and the weight is the mean of theirs. Each rank's
        loss is multiplied only by its weight over that mean, because a token count times a loss scale would overflow
        float16.
        """
        if self.mesh is None:
            _backward_scaled(loss, scale)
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

        A rank of `group` takes part even if its window is empty, because the windows of the others may not be.
        """
        weight = self._weight
        if self.group is not None:
            self._sums.lay_out()
            weight = _settled(self._sums.all_reduce(weight))
        elif self.mesh is not None and self.count:
            weight = self._mean_over_mesh(weight)
        return reciprocal_or_zero(weight)

    def sums(self, parameters: Sequence[Tensor]) -> Column:
        """The sum of each of these parameters, or None. They are not copies, and are distributed as the parameter."""
        held = self._sums.held()
        if self.mesh is not None:
            held = {i: distributed.like(self.parameters[i], value) for i, value in held.items()}
        return modules.look_up(parameters, self.parameters, map(held.get, range(len(self.parameters))), None)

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
            # A distributed checkpoint silently loads nothing into an empty dict. This list reveals that.
            "summed": list(sums),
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
