"""One window of gradient accumulation: the weights of its micro-batches, its sums, and what ranks exchange."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends.protocol import Column, Scalar
from .._core import atomic, checks, dispatch, distributed, modules, torch_compat
from .._core.scalars import place, reciprocal_or_zero, widen
from . import _hooks, _saved_window
from ._gradient_sums import GradientSums, Weight

T = TypeVar("T")


class Closed(NamedTuple):
    to_mean: Scalar  # the factor that turns the sums into the mean
    alarm: bool  # whether any rank of the group has set the alarm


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

    To add a micro-batch, call `make_room`, and then `backward` or `take` through `or_drop`.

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
        self._sums.assume_ranks_alike()
        self.count = 0
        self._weight: Scalar = 0.0

    @property
    def may_be_reduced_unseen(self) -> bool:
        """Whether a DDP wrapper that this window does not know of may read `.grad` at the end of backward."""
        return self.group is None and self.mesh is None and distributed.world_size() > 1

    @torch_compat.never_compiled
    def over(self, parameters: Sequence[Tensor]) -> Window:
        """This window, or a new one if the parameters have changed. Those that are in both lists keep their sums."""
        if _same(parameters, self.parameters) or _same(_without_repeats(parameters), self.parameters):
            return self
        window, held = Window(parameters, self.steps, self.group, self._backend), self._sums.held()
        sums = {id(self.parameters[i]): value for i, value in held.items()}
        # Ranks may notice the change at different times, so these sums assume nothing about the other ranks.
        window._sums = GradientSums(window.parameters, self.group, self._backend)
        window._sums.prepare_load({i: sums[id(p)] for i, p in enumerate(window.parameters) if id(p) in sums})()
        window.count, window._weight = self.count, self._weight
        return window

    def checked_weight(self, name: str, weight: Any) -> Scalar:
        weight = checks.scalar(name, weight, checks.NON_NEGATIVE)
        if isinstance(weight, Tensor) and weight.is_cpu:
            # `place` raises if a CUDA graph is being captured, because the graph would keep today's value.
            weight = place(weight, next((p.device for p in self.parameters if not p.is_cpu), weight.device))
        return _settled(weight)

    def reset(self, count: int = 0) -> None:
        def empty() -> None:
            self._sums.reset()
            self.count, self._weight = count, 0.0

        atomic.commit(empty)

    @torch_compat.never_compiled
    def or_drop(self, work: Callable[..., T], *args: Any) -> T:
        """Run work that writes to the sums. If it raises, the window's gradients are dropped, and so is `.grad`.

        Part of a gradient may be in the sums by then, and cannot be taken out again. With a group, the micro-batches
        of an open window still count towards its length, so that this rank ends it together with the others.
        """
        try:
            return work(*args)
        except BaseException:
            self.reset(self.count if self.group is not None and self.count < self.steps else 0)
            self.clear_gradients()
            raise

    def clear_gradients(self) -> None:
        for p in self.parameters:
            p.grad = None

    @torch_compat.never_compiled
    def make_room(self) -> None:
        """Raise if the window is full, and prepare the buffers if it is empty."""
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
        if self.mesh is not None:  # The ranks average during backward, so the weight must go on the loss.
            (loss * weight).backward()
            self.take(weight, 1.0)
            return
        if self.may_be_reduced_unseen:
            loss.backward()
        else:
            _hooks.backward_into(functools.partial(self._sums.add_one, Weight(weight)), loss, self.parameters)
        self.take(weight)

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

    def close(self, alarm: bool | None = None) -> Closed:
        """Reduce the sums and the weights over the ranks.

        A rank of `group` takes part even if its window is empty, because the windows of the others may not be.
        `alarm` lets it tell the others something without a collective of its own, at the price of a host sync.
        """
        weight, alarmed = self._weight, False
        if self.group is not None:
            weight, alarmed = self._sums.all_reduce(weight, alarm)
        elif self.mesh is not None and self.count:
            weight = self._mean_over_mesh(weight)
        return Closed(reciprocal_or_zero(_settled(weight)), alarmed)

    def sums(self, parameters: Sequence[Tensor]) -> Column:
        """The sum of each of these parameters, or None. They are not copies, and are distributed as the parameter."""
        held = self._sums.held()
        if self.mesh is not None:
            held = {i: distributed.like(self.parameters[i], value) for i, value in held.items()}
        return modules.look_up(parameters, self.parameters, map(held.get, range(len(self.parameters))), None)

    def write_out(self, factor: Scalar) -> None:
        """Put `factor` times the sums into `.grad`, and start a new window. If that raises, nothing has changed."""
        grads = [(self.parameters[i], grad) for i, grad in self._sums.drain(factor).items()]
        if self.mesh is not None:
            grads = [(p, distributed.like(p, grad)) for p, grad in grads]

        def assign() -> None:
            for p, grad in grads:
                p.grad = grad
            self.reset()

        atomic.commit(assign)

    @torch_compat.never_compiled
    def flush(self) -> None:
        """Close the window, put its mean into `.grad` and start a new one."""
        try:
            self.write_out(self.close().to_mean)
        except BaseException:
            if self.group is not None:  # The all-reduce has overwritten the sums, so it cannot be repeated.
                self.reset()
            raise

    def state_dict(self, names: Sequence[str]) -> dict[str, Any]:
        sums = {names[i]: value for i, value in self._sums.held().items()}
        contents = _saved_window.Contents(self.count, float(self._weight), sums)
        return _saved_window.state_dict(contents, dict(zip(names, self.parameters, strict=True)), self._rank())

    def prepare_load(
        self, state: Mapping[str, Any], names: Sequence[str], most: int, finite: bool = False
    ) -> Callable[[], None]:
        """Check a saved window and allocate what it needs. Returns the change itself, for `atomic.commit`.

        It may hold at most `most` micro-batches. With `finite`, its sums must be finite.
        """
        named = dict(zip(names, self.parameters, strict=True))
        count, weight, sums = _saved_window.checked(state, named, self._rank(), most, finite)
        load_sums = self._sums.prepare_load({i: sums[name] for i, name in enumerate(names) if name in sums})

        def load() -> None:
            load_sums()
            self.count, self._weight = count, weight

        return load

    def _rank(self) -> list[int]:
        return [0, 1] if self.group is None and self.mesh is None else [dist.get_rank(), dist.get_world_size()]
