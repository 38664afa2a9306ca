"""Distillation from a teacher, as the algorithm that drives the step."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .._core import checks
from ..losses import distillation_loss
from ._builtin import Builtin, warn_of_unused_loss_hooks
from ._next_token import logits_of, next_token_loss
from ._protocol import AlgorithmContext, Batch, output


class Distillation(Builtin):
    """Trains the model on a teacher's distribution at every position, and on the next token if there are labels.

        loss = alpha * temperature ** 2 * sum(KL(teacher || model)) / batch_size + (1 - alpha) * cross_entropy

    As in Agron, the divergence is summed over each sequence, padding included, while the cross-entropy is a mean.
    Other algorithms cannot change this loss, of which it warns.

    Args:
        teacher: is called with `input_ids` and `attention_mask`. A run freezes it and puts it in evaluation mode.
            None takes the context's `teacher`. Without that too, it warns and trains on the model's own loss.
        temperature: divides both sets of logits in the divergence.
        alpha: the weight of the divergence, in [0, 1].
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Example:
        >>> class Model(nn.Embedding):
        ...     def forward(self, input_ids, attention_mask=None):
        ...         return {"logits": super().forward(input_ids)}
        >>> model, data = Model(4, 4), [{"input_ids": torch.tensor([[0, 1, 2]])}]
        >>> optimizer, distillation = torch.optim.SGD(model.parameters(), 1.0), ak.algorithms.Distillation(Model(4, 4))
        >>> losses = ak.algorithms.fit(model, optimizer, data, [distillation], max_steps=3)
        >>> losses[-1] < losses[0]
        True
    """

    name = "distillation"
    category = "objective"
    description = "Follows a teacher's distribution, with no softmax of either model in memory."

    def __init__(
        self, teacher: nn.Module | None = None, temperature: float = 2.0, alpha: float = 0.5, *,
        backend: str | None = None,
    ) -> None:  # fmt: skip
        super().__init__(backend, temperature=temperature, alpha=alpha)
        checks.instance("teacher", teacher, nn.Module, optional=True)
        self.teacher = teacher
        self.temperature = checks.number("temperature", temperature, checks.POSITIVE)
        self.alpha = checks.number("alpha", alpha, checks.UNIT)

    def on_train_begin(self, ctx: AlgorithmContext) -> None:
        """Find the teacher, and freeze it."""
        teacher = ctx.get("teacher") if self.teacher is None else self.teacher
        checks.instance("the context's teacher", teacher, nn.Module, optional=True)
        warn_of_unused_loss_hooks(ctx, self)
        if teacher is None:
            checks.warn("distillation has no teacher, so the model trains on its own loss; pass teacher=")
        else:
            self.teacher = teacher.eval().requires_grad_(False)

    def train_step(self, ctx: AlgorithmContext, batch: Batch) -> Tensor | None:
        """Run both models and the student's backward pass, and return the loss."""
        outputs = ctx.model(**batch)
        if self.teacher is None:
            if (loss := output(outputs, "loss")) is None:
                raise ValueError("distillation has no teacher, and the model has returned no loss")
        else:
            labels = batch.get("labels")
            logits = logits_of(outputs, self.name, of_sequences=labels is not None)
            with torch.no_grad():
                taught = self.teacher(input_ids=batch["input_ids"], attention_mask=batch.get("attention_mask"))
            loss = self._loss(logits, logits_of(taught, self.name, of_sequences=False), labels)
        loss.backward()
        return loss

    def _loss(self, logits: Tensor, teacher_logits: Tensor, labels: Tensor | None) -> Tensor:
        divergence = distillation_loss(
            logits, teacher_logits, temperature=self.temperature, reduction="sum", dim=-1, backend=self.backend
        )
        loss = self.alpha * self.temperature**2 / len(logits) * divergence
        if labels is None:
            return loss
        return loss + (1 - self.alpha) * next_token_loss(logits, labels, backend=self.backend)
