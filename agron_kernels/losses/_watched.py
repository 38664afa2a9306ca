"""The linear forms with further statistics, which a host logs and does not differentiate.

Each takes one more read of a chunk while it is at hand, and no matrix product. They are for eager code, on one rank's
whole vocabulary, and for rows that all count.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from .._backends.protocol import Rows, Stat, real_dtype
from . import _arguments, _head, _linear, _objectives, _rows
from ._chunks import Layer
from ._linear import Task


def token_stats(
    layer: Layer,
    target: Tensor,
    shaping: tuple[float, float | None, float],
    wanted: Collection[str],
    backend: str | None,
) -> dict[str, Tensor]:
    """Each row's "logprob", "entropy" and "is_top1" and, if `wanted`, its "mean_logit" and "log_sum_of_squares".

    The last is `log(sum(p ** 2))`. `shaping` holds the logit scale, the softcap and the temperature.
    """
    head = _head.checked(*layer, None)
    _arguments.check_labels(target, None, head.leading, len(head.layer.weight), head.layer.hidden.device)
    scale, softcap = _arguments.checked_shaping(*shaping)
    nll_sum, doubled = head.layer.hidden.new_zeros((2, len(target)), dtype=real_dtype(head.dtype))

    def watch(rows: slice | Tensor, logits: Tensor) -> None:
        chunk = Rows(logits, None, target[rows], None, softcap, scale=scale)
        if "mean_logit" in wanted:
            nll_sum[rows] = _rows.row_stats(chunk, Stat.NLL_SUM + 1, True, backend)[Stat.NLL_SUM]
        if "log_sum_of_squares" in wanted:  # squaring the exponentials is doubling the logits
            twice = chunk._replace(softcap=softcap and 2 * softcap, scale=2 * scale)
            doubled[rows] = _rows.row_stats(twice, Stat.NLL + 1, False, backend)[Stat.LOG_SUM]

    task = Task("token_stats", softcap=softcap, scale=scale, target=target)
    stats, _, logprob, entropy, _ = _linear.run(head, task, None, backend, watch)
    found = {"logprob": logprob, "entropy": entropy, "is_top1": stats[Stat.IS_TOP1] > 0}
    if "mean_logit" in wanted:
        found["mean_logit"] = stats[Stat.LOGSUMEXP] - nll_sum / len(head.layer.weight)
    if "log_sum_of_squares" in wanted:
        found["log_sum_of_squares"] = doubled - 2 * stats[Stat.LOG_SUM]
    return found


def distillation(
    layer: Layer, teacher: Layer, beta: float, temperature: float, backend: str | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The sum of the rows' divergences, then each row's divergence and the student's entropy, both detached."""
    head = _head.checked(*layer, None)
    teacher = _head.checked_teacher(*teacher, None, head)
    scale, _ = _arguments.checked_shaping(1.0, None, temperature)
    entropy = head.layer.hidden.new_zeros(len(head.layer.hidden), dtype=real_dtype(head.dtype))

    def watch(rows: slice | Tensor, logits: Tensor) -> None:
        any_target = logits.new_zeros(len(logits), dtype=torch.int64)
        entropy[rows] = _rows.row_stats(Rows(logits, None, any_target, scale=scale), len(Stat), False, backend)[
            Stat.ENTROPY
        ]

    task = Task("distillation", reduction="sum", share=beta, scale=scale)
    task = task._replace(teacher_hidden=teacher.hidden, teacher_weight=teacher.weight, teacher_bias=teacher.bias)
    stats, _, total = _linear.run(head, task, None, backend, watch)
    return total, _objectives.Distillation(beta, scale).values(stats), entropy
