"""A backward pass that hands over each gradient as soon as autograd has made it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._core import atomic

Receiver = Callable[[int, Tensor], None]


def backward_into(receive: Receiver, loss: Tensor, parameters: Sequence[Tensor]) -> None:
    """Run `loss.backward()`. Each gradient goes to `receive(position, grad)`, and its `.grad` is set to None."""
    hooks = _Hooks(receive)
    try:
        hooks.attach(parameters)
        loss.backward()
        hooks.detach()
    except BaseException:  # Unlike `finally`, this also covers an interrupt during the first `detach`.
        atomic.commit(hooks.detach)
        raise


class _Hooks:
    """The hooks of one backward pass.

    An interrupt can arrive after a hook was registered and before its handle was kept. Such a hook cannot be removed,
    so `detach` also takes away the receiver, without which a hook does nothing.
    """

    def __init__(self, receive: Receiver) -> None:
        self._receive: Receiver | None = receive
        self._handles: list[RemovableHandle] = []

    def attach(self, parameters: Sequence[Tensor]) -> None:
        for i, p in enumerate(parameters):
            if p.requires_grad:
                self._handles.append(p.register_post_accumulate_grad_hook(functools.partial(self._hand_over, i)))

    def detach(self) -> None:
        self._receive = None
        for handle in self._handles:
            handle.remove()

    def _hand_over(self, i: int, p: Tensor) -> None:
        if self._receive is not None and (grad := p.grad) is not None:
            self._receive(i, grad)
            p.grad = None
