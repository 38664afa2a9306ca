"""Distillation from a teacher, as the algorithm that drives the step."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .._core import checks
from .._core.modules import evaluating
from ..losses import cross_entropy, distillation_loss
from ._builtin import Builtin
from ._next_token import is_encoder_decoder, logits_of, targets_of
from ._own_loss import SMOOTHING, beyond_cross_entropy, other_inputs, router_term, smoothing_in, with_hooks
from ._protocol import AlgorithmContext, Batch, output


class Distillation(Builtin):
    """Trains the model on a teacher's distribution at every position, and on the next token if there are labels.

        loss = alpha * temperature ** 2 * sum(KL(teacher || model)) / batch_size + (1 - alpha) * cross_entropy

    As in Agron, the divergence is summed over each sequence, padding included, while the cross-entropy is a mean.
    The terms that the model or another algorithm adds apply as usual.

    Args:
        teacher: is called with `input_ids`, `attention_mask` and whatever else it takes from the batch, but with labels
            only if it is an encoder-decoder. A run freezes it and puts it in evaluation mode, except for what it shares
            with the model. None takes the context's `teacher`.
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
        if (teacher := ctx.get("teacher") if self.teacher is None else self.teacher) is None:
            raise ValueError('distillation has no teacher; pass teacher=, or set "teacher" in the context')
        checks.instance("the context's teacher", teacher, nn.Module)
        shared = {*ctx.model.modules(), *ctx.model.parameters()} if isinstance(ctx.model, nn.Module) else set()
        modes = {module: module.training for module in teacher.modules() if module in shared}
        teacher.eval()
        for module, training in modes.items():
            module.training = training
        for p in set(teacher.parameters()) - shared:
            p.requires_grad_(False)
        self.teacher = teacher

    def train_step(self, ctx: AlgorithmContext, batch: Batch) -> Tensor | None:
        """Run both models and the student's backward pass, and return the loss."""
        if self.teacher is None:
            self.on_train_begin(ctx)
        assert self.teacher is not None
        has_labels, smoothing = batch.get("labels") is not None, smoothing_in(ctx)
        if smoothing and not has_labels:
            raise ValueError(f"{SMOOTHING} needs labels, but the batch has {list(batch)}")
        outputs = ctx.model(**batch)
        logits = logits_of(outputs, self.name, of_sequences=has_labels)
        inputs = other_inputs(self.teacher, batch)
        if has_labels and is_encoder_decoder(self.teacher):  # It makes its decoder's input from them.
            inputs["labels"] = batch["labels"]
        with torch.no_grad(), evaluating(self.teacher):
            taught = self.teacher(input_ids=batch["input_ids"], **inputs)
        loss = self._divergence(logits, logits_of(taught, self.name, of_sequences=False))
        if has_labels:
            targets = targets_of(ctx.model, batch, logits)
            hard = cross_entropy(logits, targets, label_smoothing=smoothing, dim=-1, backend=self.backend)
            added = beyond_cross_entropy(output(outputs, "loss"), logits, targets, self.backend)
            loss = loss + (1 - self.alpha) * hard + added
        else:
            loss = loss + router_term(ctx.model, outputs)
        loss = with_hooks(ctx, batch, outputs, loss, self)
        loss.backward()
        return loss

    def _divergence(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        total = distillation_loss(
            logits, teacher_logits, temperature=self.temperature, reduction="sum", dim=-1, backend=self.backend
        )
        return self.alpha * self.temperature**2 / len(logits) * total
