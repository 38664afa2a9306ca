"""Label smoothing as a loss hook."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._core import checks
from ..losses import cross_entropy
from ._builtin import Builtin
from ._next_token import logits_of, targets_of
from ._own_loss import SMOOTHING, beyond_cross_entropy
from ._protocol import AlgorithmContext, Batch


class LabelSmoothing(Builtin):
    """Replaces the cross-entropy in the loss by a smoothed one.

        loss = mean((1 - epsilon) * -log p[label] + epsilon * mean over the vocabulary of -log p) + other terms

    The terms that the model or another algorithm adds are kept, wherever that is listed.

    Finding out whether there are any costs a host sync. Unlike Agron's, it does not shift the labels if the model's
    own loss does not. `DPO` refuses it.

    Args:
        epsilon: the share of each label's probability that is spread over the vocabulary, in [0, 1].
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Example:
        >>> ctx, batch = ak.algorithms.AlgorithmContext(), {"labels": torch.tensor([[0, 1]])}
        >>> ak.algorithms.LabelSmoothing(0.1).compute_loss(ctx, batch, {"logits": torch.zeros(1, 2, 4)}, None)
        tensor(1.3863)
    """

    name = SMOOTHING
    category = "regularisation"
    description = "Takes the cross-entropy again with smoothed labels, and keeps the other terms."

    def __init__(self, epsilon: float = 0.1, *, backend: str | None = None) -> None:
        super().__init__(backend, epsilon=epsilon)
        self.epsilon = checks.number("epsilon", epsilon, checks.UNIT)

    def on_train_begin(self, ctx: AlgorithmContext) -> None:
        """Go first among the loss hooks, so that the others work on the smoothed loss."""
        ctx.set("loss_hooks", sorted(ctx.get("loss_hooks") or (), key=lambda hook: hook is not self))

    def compute_loss(self, ctx: AlgorithmContext, batch: Batch, outputs: Any, loss: Tensor | None) -> Tensor | None:
        """Return `loss` with its cross-entropy smoothed."""
        if batch.get("labels") is None:
            if loss is not None:
                raise ValueError(f"{self.name} needs labels, but the batch has {list(batch)}")
            return None
        logits = logits_of(outputs, self.name)
        targets = targets_of(ctx.model, batch, logits)
        smoothed = cross_entropy(logits, targets, label_smoothing=self.epsilon, dim=-1, backend=self.backend)
        return smoothed + beyond_cross_entropy(loss, logits, targets, self.backend)
