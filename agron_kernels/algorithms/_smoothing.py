"""Label smoothing as a loss hook."""

from __future__ import annotations

import itertools
from typing import Any

from torch import Tensor

from .._core import checks
from ._builtin import Builtin, names_with_loss_hooks
from ._next_token import logits_of, next_token_loss
from ._protocol import AlgorithmContext, Batch, output


class LabelSmoothing(Builtin):
    """Replaces the loss so far by the smoothed cross-entropy of each next token.

        loss = mean((1 - epsilon) * -log p[label] + epsilon * mean over the vocabulary of -log p)

    As in Agron, this discards any term that the model or an earlier algorithm has added, so list it before "z_loss".
    It warns if it discards an algorithm's term. A batch without labels keeps its loss.

    Args:
        epsilon: the share of each label's probability that is spread over the vocabulary, in [0, 1].
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Example:
        >>> ctx, batch = ak.algorithms.AlgorithmContext(), {"labels": torch.tensor([[0, 1]])}
        >>> ak.algorithms.LabelSmoothing(0.1).compute_loss(ctx, batch, {"logits": torch.zeros(1, 2, 4)}, None)
        tensor(1.3863)
    """

    name = "label_smoothing"
    category = "regularisation"
    description = "Takes the next-token loss again with smoothed labels, from one read of the logits."

    def __init__(self, epsilon: float = 0.1, *, backend: str | None = None) -> None:
        super().__init__(backend, epsilon=epsilon)
        self.epsilon = checks.number("epsilon", epsilon, checks.UNIT)
        self._has_warned = False

    def compute_loss(self, ctx: AlgorithmContext, batch: Batch, outputs: Any, loss: Tensor | None) -> Tensor | None:
        """Return the smoothed loss of the logits in `outputs`, in place of `loss`."""
        if (labels := batch.get("labels")) is None:
            return loss
        if not self._has_warned and loss is not output(outputs, "loss"):
            self._warn_of_discarded_terms(ctx)
        return next_token_loss(logits_of(outputs, self.name), labels, self.epsilon, self.backend)

    def _warn_of_discarded_terms(self, ctx: AlgorithmContext) -> None:
        earlier = itertools.takewhile(lambda algorithm: algorithm is not self, ctx.get("loss_hooks") or ())
        if names := names_with_loss_hooks(earlier):
            checks.warn(
                f"{self.name} computes the loss anew, as in Agron, and so discards {' and '.join(names)}, listed "
                f"before it; to keep every term, use the order {[self.name, *names]}"
            )
            self._has_warned = True
