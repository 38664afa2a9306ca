"""Mixup of token embeddings, and its loss against two sets of labels."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.modules import bare
from ..losses import cross_entropy
from ._builtin import IGNORED_LABEL, REAL, Builtin
from ._next_token import logits_of, targets_of
from ._own_loss import other_inputs, router_term, smoothing_in, with_hooks
from ._probing import can_call, probing
from ._protocol import AlgorithmContext, Batch, DefaultStep

_TOLERANCE = 0.02  # between two passes in 16 bits, relative to the logits' mean size
_checked: weakref.WeakSet[Any] = weakref.WeakSet()


class Mixup(Builtin):
    """Trains on a blend of each sequence's embeddings with those of a random other one in the batch.

        share ~ Beta(alpha, alpha)
        loss = share * cross_entropy(logits, labels) + (1 - share) * cross_entropy(logits, the partners' labels)

    Both terms come from one read of the logits. The model needs `get_input_embeddings()`, and gets `inputs_embeds`
    in place of the tokens and labels. The terms of other algorithms, and that of a router, apply as usual. A model
    that gives other logits from those embeddings than from the tokens, such as Falcon-H1, is refused.

    The embedding is called outside the model's forward pass, which raises if FSDP2 shards it together with the root.

    Args:
        alpha: the larger, the nearer each share is to a half. With 0 or less, every step is a plain one.
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Example:
        >>> class Model(nn.Embedding):
        ...     def get_input_embeddings(self):
        ...         return super().forward
        ...     def forward(self, inputs_embeds, attention_mask):
        ...         return {"logits": inputs_embeds}
        >>> model, ids = Model.from_pretrained(torch.zeros(4, 4), freeze=False), torch.tensor([[0, 1], [2, 3]])
        >>> ctx = ak.algorithms.AlgorithmContext(model)
        >>> ak.algorithms.Mixup().train_step(ctx, {"input_ids": ids, "labels": ids}).detach()
        tensor(1.3863)
    """

    name = "mixup"
    category = "regularisation"
    description = "Blends the embeddings of random pairs of sequences, and their losses alike."

    def __init__(self, alpha: float = 0.2, *, backend: str | None = None) -> None:
        super().__init__(backend, alpha=alpha)
        self.alpha = checks.number("alpha", alpha, REAL)

    def train_step(self, ctx: AlgorithmContext, batch: Batch) -> Tensor | None:
        """Run forward and backward on the blended batch, and return its loss."""
        if self.alpha <= 0:
            return DefaultStep.train_step(self, ctx, batch)
        if (ids := batch.get("input_ids")) is None or batch.get("labels") is None:
            raise ValueError(f"mixup needs input_ids and labels, but the batch has {list(batch)}")
        if not hasattr(model := bare(ctx.model), "get_input_embeddings"):
            raise TypeError(f"mixup needs a model with get_input_embeddings(), and {type(model).__name__} has none")
        # These are Agron's two draws in Agron's order, so that a seed gives the same pairs and shares.
        share = float(torch.distributions.Beta(self.alpha, self.alpha).sample())
        partners = torch.randperm(len(ids), device=ids.device)
        own = model.get_input_embeddings()(ids)
        inputs = other_inputs(model, batch)
        if model not in _checked:
            _refuse_other_network(model, batch, inputs)
            _checked.add(model)
        outputs = ctx.model(inputs_embeds=own[partners].lerp(own, share), **inputs)
        logits = logits_of(outputs, self.name)
        targets = targets_of(ctx.model, batch, logits)
        loss = _blended_loss(logits, targets, targets[partners], share, smoothing_in(ctx), self.backend)
        loss = with_hooks(ctx, batch, outputs, loss + router_term(ctx.model, outputs), self)
        loss.backward()
        return loss


def _refuse_other_network(model: Any, batch: Batch, inputs: Batch) -> None:
    """Some models scale their embeddings only if they have looked them up themselves."""
    if not can_call(model, {"input_ids": (ids := batch["input_ids"]), **inputs}):
        return
    with probing(model, ids.device):
        usual = logits_of(model(input_ids=ids, **inputs), Mixup.name)
    with probing(model, ids.device):
        ours = logits_of(model(inputs_embeds=model.get_input_embeddings()(ids), **inputs), Mixup.name)
    gaps, sizes = (t.nan_to_num(0, 0, 0).abs_().mean(-1).float() for t in (ours - usual, usual))
    for marks, padding in ((batch["labels"], IGNORED_LABEL), (inputs["attention_mask"], 0)):
        if marks is not None and marks.shape == gaps.shape:  # RoBERTa finds its pads' positions by their tokens.
            gaps, sizes = (t.masked_fill(marks.to(t.device) == padding, 0) for t in (gaps, sizes))
    if gaps.sum() > _TOLERANCE * sizes.sum():
        raise ValueError(f"mixup cannot train {type(model).__name__}, whose logits differ under inputs_embeds")


def _blended_loss(
    logits: Tensor, first: Tensor, second: Tensor, share: float, smoothing: float, backend: str | None
) -> Tensor:
    """`share * cross_entropy(first) + (1 - share) * cross_entropy(second)`, for two orders of the same targets.

    The loss of a second label is that of the first plus the gap between their two logits, less its smoothed share. So
    one cross-entropy serves both, and nothing of the logits' size is made but the gradient.
    """
    if share < 0.5:  # The gap only corrects, so it gets the smaller share.
        first, second, share = second, first, 1 - share
    has_first, has_second = first != IGNORED_LABEL, second != IGNORED_LABEL
    main = torch.where(has_first, first, second)
    # A label out of range is left for the cross-entropy to report.
    pairs = torch.stack([main, second], dim=-1).clamp(0, logits.shape[-1] - 1)
    logits, picked = _Pick.apply(logits, pairs)
    losses = cross_entropy(logits, main, reduction="none", label_smoothing=smoothing, dim=-1, backend=backend)
    picked = picked.to(losses.dtype)
    gaps = torch.where(has_second & (main != second), (1 - smoothing) * (picked[..., 0] - picked[..., 1]), 0)
    total = share * (losses * has_first).sum() + (1 - share) * (losses * has_second + gaps).sum()
    return total / has_first.sum().clamp(min=1)


class _Pick(torch.autograd.Function):
    """Returns the logits and a few of each row. Backward adds to the gradient of the former in place.

    That is safe because only the cross-entropy above sees those logits, and it makes a new gradient in each backward.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(indices)
        return logits.view_as(logits), logits.gather(-1, indices)

    @staticmethod
    def backward(ctx: Any, of_logits: Tensor, of_picked: Tensor) -> tuple[Tensor, None]:
        return of_logits.scatter_add_(-1, ctx.saved_tensors[0], of_picked), None
