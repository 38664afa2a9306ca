"""Direct preference optimisation, as the algorithm that drives the step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import checks
from .._core.modules import evaluating
from ..losses import token_stats
from ._builtin import IGNORED_LABEL, REAL, Builtin
from ._next_token import logits_of, next_labels
from ._own_loss import SMOOTHING, router_term, smoothing_in, with_hooks
from ._protocol import AlgorithmContext, Batch


class DPO(Builtin):
    """Makes the model prefer each chosen sequence to its rejected one, by more than a reference model does.

        preference = log p(chosen) - log p(rejected)
        loss = mean(-logsigmoid(beta * (the model's preference - the reference's) - label_smoothing))

    A batch has `chosen_input_ids` and `rejected_input_ids`, and may have `chosen_attention_mask` and
    `rejected_attention_mask`. The terms of other algorithms, and that of a router, are averaged over both sides.

    Args:
        beta: the scale of the preferences.
        reference_model: runs without gradients, in evaluation mode. None takes the context's
            `reference_model`. Without that too, the reference's preference is 0.
        label_smoothing: despite Agron's name for it, a margin, as in the formula.
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Example:
        >>> class Model(nn.Embedding):
        ...     def forward(self, input_ids, attention_mask):
        ...         return {"logits": super().forward(input_ids)}
        >>> model = Model(4, 4)
        >>> batch = {"chosen_input_ids": torch.tensor([[0, 1]]), "rejected_input_ids": torch.tensor([[0, 2]])}
        >>> ak.algorithms.DPO(reference_model=model).train_step(ak.algorithms.AlgorithmContext(model), batch).detach()
        tensor(0.6931)
    """

    name = "dpo"
    category = "objective"
    description = "Learns from pairs of a chosen and a rejected sequence, with no log-softmax in memory."

    def __init__(
        self, beta: float = 0.1, reference_model: Any = None, label_smoothing: float = 0.0, *,
        backend: str | None = None,
    ) -> None:  # fmt: skip
        super().__init__(backend, beta=beta, label_smoothing=label_smoothing)
        if reference_model is not None and not callable(reference_model):
            raise TypeError(f"reference_model must be a model or None, got {type(reference_model).__name__}")
        self.beta = checks.number("beta", beta, checks.POSITIVE)
        self.reference_model = reference_model
        self.label_smoothing = checks.number("label_smoothing", label_smoothing, REAL)

    def on_train_begin(self, ctx: AlgorithmContext) -> None:
        """Find the reference model."""
        if smoothing_in(ctx):
            raise ValueError(f"dpo has no cross-entropy for {SMOOTHING} to smooth; leave that out")
        if self.reference_model is None:
            self.reference_model = ctx.get("reference_model")

    def train_step(self, ctx: AlgorithmContext, batch: Batch) -> Tensor | None:
        """Run forward and backward on a batch of pairs, and return the loss."""
        chosen, rejected = batch.get("chosen_input_ids"), batch.get("rejected_input_ids")
        if chosen is None or rejected is None:
            raise ValueError(f"dpo needs chosen_input_ids and rejected_input_ids, but the batch has {list(batch)}")
        if len(chosen) != len(rejected):
            raise ValueError(f"dpo needs pairs, got {len(chosen)} chosen and {len(rejected)} rejected sequences")
        sides = _side(batch, "chosen"), _side(batch, "rejected")
        outputs = [ctx.model(**side) for side in sides]
        preference = self._preference(sides, outputs)
        if self.reference_model is not None:
            with torch.no_grad(), evaluating(self.reference_model):
                expected = self._preference(sides, (self.reference_model(**side) for side in sides))
            preference = preference - expected
        own = F.softplus(self.label_smoothing - self.beta * preference).mean()
        first, second = (
            with_hooks(ctx, side | {"labels": _labels(side)}, out, own + router_term(ctx.model, out), self)
            for side, out in zip(sides, outputs, strict=True)
        )
        loss = (first + second) / 2
        loss.backward()
        return loss

    def _preference(self, sides: Iterable[Batch], outputs: Iterable[Any]) -> Tensor:
        chosen, rejected = map(self._log_likelihood, sides, outputs)
        return chosen - rejected

    def _log_likelihood(self, side: Batch, outputs: Any) -> Tensor:
        """That of each sequence, whose first token is given, also after padding on the left."""
        logits, mask = logits_of(outputs, self.name), side["attention_mask"]
        each = token_stats(logits, next_labels(_labels(side), logits), dim=-1, backend=self.backend).logprob[:, :-1]
        if mask is not None:
            each = each * (mask[:, 1:] * (mask[:, :-1].cumsum(-1) > 0)).to(each)
        return each.sum(-1)


def _side(batch: Batch, name: str) -> dict[str, Any]:
    """The model's arguments for the chosen or the rejected sequences."""
    ids, mask = batch[f"{name}_input_ids"], batch.get(f"{name}_attention_mask")
    if mask is not None and mask.shape != ids.shape:
        raise ValueError(f"{name}_attention_mask must have shape {tuple(ids.shape)}, got {tuple(mask.shape)}")
    return {"input_ids": ids, "attention_mask": mask}


def _labels(side: Batch) -> Tensor:
    ids, mask = side["input_ids"], side["attention_mask"]
    return ids if mask is None else ids.masked_fill(mask == 0, IGNORED_LABEL)
