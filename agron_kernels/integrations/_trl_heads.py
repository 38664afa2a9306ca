"""Our linear forms, with the arguments and results of TRL's two fused heads.

TRL takes a value for each token, and weights them afterwards. SFT and distillation merely sum the tokens, so for them
the head is told so, and takes three products for any number of tokens.
"""

from __future__ import annotations

import contextvars
import dataclasses
from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.dispatch import PLAIN_TYPES
from ..losses import _logged, linear_cross_entropy
from ._model_loss import ModelLoss

_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")  # optional, in the order of TRL's results
_PADDING = -1  # of `score_ids`
PARTITIONED = "under ZeRO-3, only TRL's own head gathers the layers for distillation"

summed_loss: contextvars.ContextVar[ModelLoss | None] = contextvars.ContextVar("summed_loss", default=None)
"""Set while SFT computes a loss that is the plain sum over its tokens."""


class _SpreadOverTokens(torch.autograd.Function):
    """Returns `values`, and gives `total` the gradient that their sum would get."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        if not len(upstream):
            return upstream.sum(), None
        if (upstream.max() > upstream.min()).item():  # TRL reads several numbers back in every step anyway
            raise RuntimeError("this trainer weights its tokens, which the patch did not expect; call trl.unpatch()")
        return upstream[0], None


def has_kernels(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def _why_not_covered(hidden: Tensor, *layer: Tensor | None) -> str | None:
    if not has_kernels(hidden.device):
        return f"there are no kernels for {hidden.device.type}"
    if any(t is not None and t.shape != getattr(t, "ds_shape", t.shape) for t in layer):
        return PARTITIONED
    if odd := [t for t in (hidden, *layer) if t is not None and type(t) not in PLAIN_TYPES]:
        return f"the layer has a {type(odd[0]).__name__}"
    return None


def _leave_to_trl(original: Any, reason: str, vocab_size: int | None, *arguments: Any) -> Any:
    """TRL 1.20 has no `vocab_size`."""
    checks.warn_once(f"trl.patch() leaves this call to TRL's own head: {reason}")
    return original.apply(*arguments, *([] if vocab_size is None else [vocab_size]))


def _layer(hidden: Tensor, weight: Tensor, bias: Tensor | None, vocab_size: int | None) -> tuple[Any, Any, Any]:
    """The layer without its padding classes. Outside autocast, TRL multiplies in the dtype of the hidden states."""
    # ZeRO-3 empties its parameters when TRL's call ends. A view keeps the gathered values for backward.
    if hasattr(weight, "ds_id") or (vocab_size is not None and vocab_size < len(weight)):
        weight, bias = weight[:vocab_size], None if bias is None else bias[:vocab_size]
    if torch.is_autocast_enabled(hidden.device.type):
        return hidden, weight, bias
    return hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)


@dataclasses.dataclass(frozen=True)
class LogProbHead:
    """Takes the place of `ChunkedLogProbFunction`."""

    original: Any
    backend: str | None
    recompute: bool = False

    @torch.compiler.disable
    def apply(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float, chunk_size: int,
        final_logit_softcapping: float | None = None, logit_scale: float = 1.0, outputs: tuple[str, ...] = _OUTPUTS,
        support_ids: Tensor | None = None, score_ids: Tensor | None = None, vocab_size: int | None = None,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        softcap, asked = final_logit_softcapping, set(outputs) - {"log_probs"}
        reason = _why_not_covered(hidden, weight, bias)
        if support_ids is not None or logit_scale <= 0 or not asked <= set(_OUTPUTS):
            reason = "it has support_ids, a logit scale that is not positive, or an output that the patch does not know"
        if reason is not None:
            settings = temperature, chunk_size, softcap, logit_scale, outputs, support_ids, score_ids
            return _leave_to_trl(self.original, reason, vocab_size, hidden, weight, bias, targets, *settings)

        layer, loss, scores = _layer(hidden, weight, bias, vocab_size), summed_loss.get(), None
        if loss is not None and temperature == 1 and asked <= {"entropy", "is_top1"} and score_ids is None:
            found = self._summed(loss, layer, targets, logit_scale, softcap)
        else:
            found = _logged.token_stats(
                layer, targets if score_ids is None else torch.cat([targets[:, None], score_ids], 1), _PADDING,
                (logit_scale, softcap, temperature), "mean_logits" in asked, "log_sum_sq_probs" in asked,
                self.backend, self.recompute,
            )  # fmt: skip
        if score_ids is not None:
            scores = found.logprob[:, 1:]
            found = found._replace(logprob=found.logprob[:, 0], is_top1=found.is_top1[:, 0])
        optional = found.entropy, found.log_sum_of_squares, found.mean_logit, found.is_top1
        return (
            found.logprob,
            *(t if name in asked else None for name, t in zip(_OUTPUTS, optional, strict=True)),
            scores,
        )

    def _summed(
        self, loss: ModelLoss, layer: tuple[Any, Any, Any], targets: Tensor, scale: float, softcap: float | None
    ) -> _logged.Tokens:
        """Each token's `logprob` has an equal share of what the z term and the smoothing add to the loss."""
        (hidden, weight, bias), options = layer, loss.options()
        options.update(backend=loss.backend or self.backend, reduction="sum", softcap=softcap)
        options.update(recompute=self.recompute or loss.recompute)
        total, z_term, stats = linear_cross_entropy(
            hidden, weight, targets, linear_bias=bias, logit_scale=scale, return_z_loss=True, return_stats=True,
            **options,
        )  # fmt: skip
        loss.record(total, z_term, len(targets))
        values = stats.logprob
        if options["z_weight"] or options["label_smoothing"]:
            values = values - (total.detach() + values.sum()) / max(len(targets), 1)
        return _logged.Tokens(_SpreadOverTokens.apply(-total, values), stats.entropy, stats.is_top1)


@dataclasses.dataclass(frozen=True)
class DivergenceHead:
    """Takes the place of `ChunkedDivergenceFunction`, where the distillation trainer calls it."""

    original: Any
    backend: str | None
    recompute: bool = False

    @torch.compiler.disable
    def apply(
        self, student_hidden: Tensor, student_weight: Tensor, student_bias: Tensor | None,
        teacher_hidden: Tensor, teacher_weight: Tensor, teacher_bias: Tensor | None,
        beta: float, temperature: float = 1.0,
        student_logit_scale: float = 1.0, student_final_logit_softcapping: float | None = None,
        teacher_logit_scale: float = 1.0, teacher_final_logit_softcapping: float | None = None,
        vocab_size: int | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        student = student_hidden, student_weight, student_bias
        teacher = teacher_hidden, teacher_weight, teacher_bias
        own = student_logit_scale, student_final_logit_softcapping
        other = teacher_logit_scale, teacher_final_logit_softcapping
        reason = _why_not_covered(*student, *teacher)
        if min(student_logit_scale, teacher_logit_scale) <= 0 or not 0 <= beta <= 1:
            reason = "a logit scale is not positive, or beta lies outside [0, 1]"
        if reason is not None:
            return _leave_to_trl(self.original, reason, vocab_size, *student, *teacher, beta, temperature, *own, *other)
        total, values, entropy = _logged.distillation(
            _layer(*student, vocab_size), _layer(*teacher, vocab_size), beta, (*own, temperature),
            (*other, temperature), self.backend, self.recompute,
        )  # fmt: skip
        return _SpreadOverTokens.apply(total, values), entropy
