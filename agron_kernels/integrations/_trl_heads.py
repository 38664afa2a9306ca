"""Our linear forms, with the arguments and results of TRL's two fused heads.

TRL takes a value for each token, and weights them afterwards. A head that learns the weights only in backward has to
make the logits again. SFT and distillation merely sum the tokens, so for them the gradients are made in forward.
"""

from __future__ import annotations

import contextvars
import dataclasses
from typing import Any

import torch
from torch import Tensor

from .._core.dispatch import PLAIN_TYPES
from ..linear_loss import linear_cross_entropy
from ..losses import _watched
from ..losses._chunks import Layer
from ._causal_loss import CausalLoss

# TRL's names for its optional outputs, in the order in which its head returns them, and ours.
_OUTPUTS = {
    "entropy": "entropy",
    "log_sum_sq_probs": "log_sum_of_squares",
    "mean_logits": "mean_logit",
    "is_top1": "is_top1",
}

summed_loss: contextvars.ContextVar[CausalLoss | None] = contextvars.ContextVar("summed_loss", default=None)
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


def _is_plain(*tensors: Tensor | None) -> bool:
    """Under DeepSpeed's ZeRO-3 a parameter has a `ds_id`, and only TRL's own backward gathers it."""
    return all(t is None or (type(t) in PLAIN_TYPES and not hasattr(t, "ds_id")) for t in tensors)


def has_kernels(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def _layer(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Layer:
    """Outside autocast, TRL multiplies in the dtype of the hidden states."""
    if torch.is_autocast_enabled(hidden.device.type):
        return Layer(hidden, weight, bias)
    return Layer(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))


@dataclasses.dataclass(frozen=True)
class LogProbHead:
    """Takes the place of `ChunkedLogProbFunction`."""

    original: Any
    backend: str | None

    @torch.compiler.disable
    def apply(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float, chunk_size: int,
        final_logit_softcapping: float | None = None, logit_scale: float = 1.0, outputs: tuple[str, ...] = (*_OUTPUTS,),
        support_ids: Tensor | None = None, score_ids: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        softcap, asked = final_logit_softcapping, set(outputs) - {"log_probs"}
        is_covered = support_ids is None and score_ids is None and asked <= set(_OUTPUTS) and logit_scale > 0
        if not (is_covered and has_kernels(hidden.device) and _is_plain(hidden, weight, bias)):
            settings = temperature, chunk_size, softcap, logit_scale, outputs, support_ids, score_ids
            return self.original.apply(hidden, weight, bias, targets, *settings)

        layer, loss = _layer(hidden, weight, bias), summed_loss.get()
        if loss is not None and temperature == 1 and asked <= {"entropy", "is_top1"}:
            found = self._summed(loss, layer, targets, logit_scale, softcap)
        else:
            wanted = [_OUTPUTS[name] for name in asked]
            found = _watched.token_stats(layer, targets, (logit_scale, softcap, temperature), wanted, self.backend)
        return found["logprob"], *(found[own] if name in asked else None for name, own in _OUTPUTS.items()), None

    def _summed(
        self, loss: CausalLoss, layer: Layer, targets: Tensor, scale: float, softcap: float | None
    ) -> dict[str, Tensor]:
        """Each token's "logprob" has an equal share of what the z term and the smoothing add to the loss."""
        options = loss.options()
        options.update(backend=loss.backend or self.backend, reduction="sum", softcap=softcap)
        total, z_term, stats = linear_cross_entropy(
            layer.hidden, layer.weight, targets, linear_bias=layer.bias, logit_scale=scale,
            return_z_loss=True, return_stats=True, **options,
        )  # fmt: skip
        loss.record(total, z_term, len(targets))
        values = stats.logprob
        if options["z_weight"] or options["label_smoothing"]:
            values = values - (total.detach() + values.sum()) / max(len(targets), 1)
        return {"logprob": _SpreadOverTokens.apply(-total, values), "entropy": stats.entropy, "is_top1": stats.is_top1}


@dataclasses.dataclass(frozen=True)
class DivergenceHead:
    """Takes the place of `ChunkedDivergenceFunction`, where the distillation trainer calls it."""

    original: Any
    backend: str | None

    @torch.compiler.disable
    def apply(
        self, student_hidden: Tensor, student_weight: Tensor, student_bias: Tensor | None,
        teacher_hidden: Tensor, teacher_weight: Tensor, teacher_bias: Tensor | None,
        beta: float, temperature: float = 1.0,
        student_logit_scale: float = 1.0, student_final_logit_softcapping: float | None = None,
        teacher_logit_scale: float = 1.0, teacher_final_logit_softcapping: float | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        student = student_hidden, student_weight, student_bias
        teacher = teacher_hidden, teacher_weight, teacher_bias
        shaping = [student_logit_scale, student_final_logit_softcapping]
        shaping += [teacher_logit_scale, teacher_final_logit_softcapping]
        is_covered = shaping == [1, None, 1, None] and 0 <= beta <= 1
        if not (is_covered and has_kernels(student_hidden.device) and _is_plain(*student, *teacher)):
            return self.original.apply(*student, *teacher, beta, temperature, *shaping)
        total, values, entropy = _watched.distillation(
            _layer(*student), _layer(*teacher), beta, temperature, self.backend
        )
        return _SpreadOverTokens.apply(total, values), entropy
