"""The z-loss as a loss hook."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._core import checks
from ..losses import z_loss
from ._builtin import IGNORED_LABEL, Builtin
from ._protocol import AlgorithmContext, Batch, output


class ZLoss(Builtin):
    """Adds the z-loss of the model's logits to its loss. It is computed in float32.

        loss += weight * mean(logsumexp(logits) ** 2)

    Args:
        weight: the factor of the z-loss.
        ignore_padding: if true, the mean leaves out the tokens whose `attention_mask` is 0 or, in a batch without a
            mask, whose label is -100. With "labels", it leaves out those whose label is -100, whatever the mask says.
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Example:
        >>> ctx, outputs = ak.algorithms.AlgorithmContext(), {"logits": torch.tensor([[2.0]])}
        >>> ak.algorithms.ZLoss(weight=0.5).compute_loss(ctx, {}, outputs, torch.tensor(1.0)).item()
        3.0
    """

    name = "z_loss"
    category = "stability"
    description = "Pulls each position's log-partition towards 0, from one read of the logits."

    def __init__(self, weight: float = 1e-4, *, ignore_padding: bool | str = False, backend: str | None = None) -> None:
        super().__init__(backend, weight=weight, ignore_padding=ignore_padding)
        self.weight = checks.number("weight", weight, checks.NON_NEGATIVE)
        by_name = isinstance(ignore_padding, str)
        self.ignore_padding = (
            checks.choice("ignore_padding", ignore_padding, ["labels"]) if by_name else bool(ignore_padding)
        )

    def compute_loss(self, ctx: AlgorithmContext, batch: Batch, outputs: Any, loss: Tensor | None) -> Tensor | None:
        """Return `loss` plus the z-loss of the logits in `outputs`."""
        if loss is None:
            return None
        if (logits := output(outputs, "logits")) is None:
            raise TypeError(
                f"ZLoss needs logits, and the model's {type(outputs).__name__} has none; "
                "with patch_loss(fuse_linear=True), pass z_weight there instead"
            )
        if self.ignore_padding == "labels":
            mask: Tensor | None = _labelled(batch, logits)
        else:
            mask = _unpadded(batch, logits) if self.ignore_padding else None
        return loss + z_loss(logits, self.weight, mask=mask, dim=-1, backend=self.backend)


def _labelled(batch: Batch, logits: Tensor) -> Tensor:
    labels = batch.get("labels")
    if labels is None or labels.shape != logits.shape[:-1]:
        raise ValueError(f'ignore_padding="labels" needs labels of shape {tuple(logits.shape[:-1])} in the batch')
    return (labels != IGNORED_LABEL).to(logits.device)


def _unpadded(batch: Batch, logits: Tensor) -> Tensor | None:
    marks = [(batch.get("attention_mask"), 0), (batch.get("labels"), IGNORED_LABEL)]
    for values, padding in marks:
        if values is not None and values.shape == logits.shape[:-1]:
            return (values != padding).to(logits.device)
    if any(values is not None for values, _ in marks):
        raise ValueError(f"ignore_padding needs an attention_mask or labels of shape {tuple(logits.shape[:-1])}")
    return None
