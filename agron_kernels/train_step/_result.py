"""What a call of `TrainStep` returns."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor


class _Fields(NamedTuple):
    loss: Tensor | None
    grad_norm: Tensor | None
    stepped: bool
    overflow: bool


class StepResult(_Fields):
    """What one call of `TrainStep`, or of its `flush()`, did. It unpacks into the first four of these.

    Args:
        loss: the micro-batch's loss, unscaled and detached. It is None from `flush()`.
        grad_norm: the 2-norm of the window's mean gradient, unscaled and before clipping, or None inside a window.
            If every micro-batch is clipped, it is the norm of the micro-batch. On an overflow it is not finite.
        stepped: whether the optimizer changed the weights.
        overflow: whether gradients were dropped because they were not finite. A spike that is skipped is no overflow.
        grad_norms: the norm of each parameter's mean gradient, in the optimizer's order, or None inside a window.
        aux: the second value of a `loss_fn` that returns `(loss, anything)`, as it was returned. Otherwise None.

    Example:
        >>> model = nn.Linear(3, 1)
        >>> step = ak.TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1))
        >>> loss, grad_norm, stepped, overflow = result = step(torch.ones(3))
        >>> grad_norm.item(), stepped, overflow, result.grad_norms
        (2.0, True, False, tensor([1.7321, 1.0000]))
    """

    grad_norms: Tensor | None = None
    aux: Any = None

    def __new__(
        cls, loss: Tensor | None, grad_norm: Tensor | None, stepped: bool, overflow: bool,
        *, grad_norms: Tensor | None = None, aux: Any = None,
    ) -> StepResult:  # fmt: skip
        result = super().__new__(cls, loss, grad_norm, stepped, overflow)
        result.grad_norms, result.aux = grad_norms, aux
        return result

    def _replace(self, **changes: Any) -> StepResult:  # type: ignore[override]
        values: dict[str, Any] = self._asdict() | {"grad_norms": self.grad_norms, "aux": self.aux} | changes
        return StepResult(**values)
