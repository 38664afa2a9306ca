"""The linear forms with the further statistics that trainers log. None of them costs a matrix product.

A layer is `(hidden, weight, bias)` with flat rows, and a shaping is `(logit_scale, softcap, temperature)`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from .._backends.loss_protocol import Stat, Stats
from .._backends.reference import loss_finish
from . import _arguments, _description, _head, _layer

Triple = tuple[Any, Any, Any]


class Tokens(NamedTuple):
    logprob: Tensor
    entropy: Tensor
    is_top1: Tensor
    mean_logit: Tensor | None = None
    log_sum_of_squares: Tensor | None = None  # log(sum(p ** 2))


def token_stats(
    layer: Triple, target: Tensor, ignore_index: int, shaping: Triple, with_mean: bool, with_squares: bool,
    backend: str | None, recompute: bool,
) -> Tokens:  # fmt: skip
    head, width = _layer.checked(*layer, None), len(layer[1])
    _arguments.check_target(target, head.leading, head.layer.hidden.device, may_be_several=True)
    checked = _arguments.checked_shaping(*shaping)
    loss = _description.tokens(head.leading, width, target, ignore_index, checked, None, backend)
    loss = loss._replace(with_nll_sum=with_mean, with_squares=with_squares)
    found, stats = _head.run(head.layer, None, loss, None, recompute)
    mean_logit = stats[Stat.LOGSUMEXP] - stats[Stat.NLL_SUM] / width if with_mean else None
    return Tokens(found.value, found.entropy, found.is_top1, mean_logit, stats[len(Stat)] if with_squares else None)


def distillation(
    layer: Triple, teacher: Triple, beta: float, shaping: Triple, teacher_shaping: Triple, backend: str | None,
    recompute: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The sum of the rows' divergences, then each row's divergence and the student's entropy, both detached."""
    head, shapings = _layer.checked(*layer, None), [_arguments.checked_shaping(*s) for s in (shaping, teacher_shaping)]
    loss = _description.distillation(beta, shapings[0], shapings[1], None, "sum", None, backend)
    loss = loss._replace(with_entropy=True)
    found, stats = _head.run(head.layer, _layer.checked_teacher(*teacher, None, head), loss, None, recompute)
    return found.value, loss_finish(Stats(stats), loss._replace(reduction="none")).value, stats[-1]
