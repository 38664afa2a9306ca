"""The four steps of every loss: validate -> stats -> finish -> grad.

Each calls the back end's primitive of its name, and adds what no back end knows of: the merge over a sharded
vocabulary, several targets a row, and matrices without rows or classes. Matrices come from `_layout.as_matrix`.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._backends import loss_protocol, reference
from .._backends.loss_protocol import Finished, Kind, Loss, PairStat, Stat, Stats, Upstream
from .._backends.protocol import Backend, real_dtype
from .._backends.reference import losses as formulas
from .._backends.reference import pairs
from .._core import dispatch, memory
from . import _merging, _targets, _vocabulary
from ._layout import contiguous, is_opaque

# The tensors of a `Loss`, under the names that the user knows them by.
_ARGUMENTS = {
    "keep": "mask", "target": "target", "target_sets": "target", "target_weight": "weight", "class_weight": "weight",
    "row_weight": "token_weight",
}  # fmt: skip


def validate(logits: Tensor, other: Tensor | None, loss: Loss, name: str = "logits") -> tuple[Backend, Loss]:
    """Check the memory of these tensors. Returns the back end that takes them, and the loss as that wants it.

    The public function has checked the rest. Backward calls this again: saved-tensor hooks may have changed a layout,
    and a storage may have been freed.
    """
    requested, dtype = dispatch.requested(loss.backend), real_dtype(logits.dtype)
    memory.check_storage(name, logits)
    choices = [dispatch.choose(requested, logits, name)]
    if other is not None:
        memory.check_storage(name := "target" if loss.kind == Kind.SOFT_TARGET else f"teacher_{name}", other)
        choices.append(dispatch.choose(requested, other, name))
    if isinstance(loss.z_weight, Tensor) and type(loss.z_weight) not in dispatch.PLAIN_TYPES:
        choices.append(dispatch.choose(requested, loss.z_weight, "z_weight"))
    for field, name in _ARGUMENTS.items():
        if (t := getattr(loss, field)) is not None:
            memory.check_storage(name, t)
            if type(t) not in dispatch.PLAIN_TYPES:
                choices.append(dispatch.choose(requested, t, name))
            if (dense := contiguous(t, dtype)) is not t:
                loss = loss._replace(**{field: dense})  # type: ignore[arg-type]
    return dispatch.implementation("reference" if "reference" in choices else choices[0]), loss


def check_range(loss: Loss, width: int) -> None:
    """Targets that are spread over shards have been checked while they were located."""
    if loss.group is None and loss.target is not None:
        _vocabulary.check_targets(loss.target, loss.ignore_index, width)
    if loss.group is None and loss.target_sets is not None:
        _vocabulary.check_targets(loss.target_sets, _targets.IGNORED, width)


def stat_count(loss: Loss) -> int:
    """The back end's statistics, then any from a second read, then the logit of each of several targets."""
    return loss.stat_count + _reads_again(loss) + (0 if loss.target_sets is None else loss.target_sets.shape[1])


def _reads_again(loss: Loss) -> bool:
    return loss.with_entropy if loss.is_pair else loss.with_squares


def stats(
    kernels: Backend, logits: Tensor, other: Any, loss: Loss, lazily: bool = False, draft: Tensor | None = None
) -> Stats:
    """The statistics of whole rows. `lazily` and `draft` are as in `Backend.loss_stats`."""
    if loss.target_sets is not None:
        return _of_several_targets(kernels, logits, loss)
    lazily = lazily and loss.group is None and not _reads_again(loss)
    found = kernels.loss_stats(logits, other, loss, lazily, draft) if logits.numel() else _of_no_logits(logits, loss)
    if loss.group is not None:
        found = Stats(_merging.merged(found.values, loss, logits.shape[-1]))
    if loss.kind == Kind.MIXTURE:
        sums = found.values[PairStat.VALUE : PairStat.OTHER_MAX]
        kernels.mixture_sums(logits, other, loss, found.values) if logits.numel() else sums.zero_()
        if loss.group is not None:
            sums.copy_(_vocabulary.total(sums, loss.group))
    if _reads_again(loss):
        found = Stats(torch.cat([found.values, _further_statistic(kernels, logits, loss, found.values)[None]]))
    return found


def _of_several_targets(kernels: Backend, logits: Tensor, loss: Loss) -> Stats:
    picked = _targets.picked_logits(logits, loss)
    return Stats(torch.cat([stats(kernels, logits, None, _targets.likeliest(loss, picked)).values, picked]))


def _of_no_logits(logits: Tensor, loss: Loss) -> Stats:
    """There are no rows, or this is a shard without classes, whose sums of exponentials are 0."""
    values = loss_protocol.new_stats(logits, loss).zero_()
    for top in (Stat.MAX, PairStat.OTHER_MAX) if loss.is_pair else (Stat.MAX,):
        values[top], values[top + 1] = torch.finfo(values.dtype).min, -math.inf
    return Stats(values)


def _further_statistic(kernels: Backend, logits: Tensor, loss: Loss, known: Tensor) -> Tensor:
    """What trainers only log: a student's entropy, or log(sum(p ** 2)), for which the logits are doubled."""
    factor = 1 / loss.temperature if loss.is_pair else 2
    again = Loss(
        Kind.TOKENS, scale=loss.scale * factor, softcap=loss.softcap and loss.softcap * factor,
        with_entropy=loss.is_pair, keep=formulas.kept_rows(loss), target=torch.zeros_like(known[0], dtype=torch.int64),
        group=loss.group,
    )  # fmt: skip
    values = stats(kernels, logits, None, again).values
    return values[Stat.ENTROPY] if loss.is_pair else values[Stat.LOG_SUM] - 2 * known[Stat.LOG_SUM]


def finish(kernels: Backend, stats: Stats, loss: Loss) -> Finished:
    if loss.target_sets is not None:
        results = finish(kernels, stats, best := _targets.likeliest(loss, stats.values))
        return _targets.for_each_target(results, loss, best)
    return (kernels if stats.values.shape[1] else reference).loss_finish(stats, loss)


def empty_results(like: Tensor, rows: int, loss: Loss) -> Finished:
    """What `finish` returns, for a compiler to trace with."""
    values = like.new_empty((stat_count(loss), rows), dtype=real_dtype(like.dtype))
    results = loss_protocol.new_results(values, loss)
    if loss.target_sets is None:
        return results
    return results._replace(
        value=values.new_empty(loss.target_sets.shape), is_top1=torch.empty_like(loss.target_sets).bool()
    )


def needs_plain_ops(upstream: Upstream, stats: Tensor) -> bool:
    return any(is_opaque(part, stats) for part in upstream if part is not None)


def dense(upstream: Upstream, dtype: torch.dtype) -> Upstream:
    """An upstream gradient as `Upstream` wants it. One that `sum` has expanded becomes 0-d again."""

    def vector(t: Tensor) -> Tensor:
        memory.check_storage("the upstream gradient", t)
        return contiguous(t[0] if t.stride() == (0,) and len(t) else t, dtype)

    return Upstream(*[None if t is None else vector(t) for t in upstream])


def grad(
    kernels: Backend, logits: Tensor, other: Any, loss: Loss, stats: Tensor, factors: Tensor, upstream: Upstream,
    out: Tensor, row_scales: Tensor | None = None,
) -> None:  # fmt: skip
    """`Backend.loss_grad`, whose arguments these are."""
    if loss.target_sets is not None and logits.numel():
        grad(
            kernels, logits, None, _targets.likeliest(loss, stats), stats, factors, _targets.summed(loss, upstream), out
        )
        _targets.write_entries_(out.view(-1, out.shape[-1]), loss, stats, upstream)
    elif logits.numel():
        kernels.loss_grad(logits, other, loss, stats, factors, upstream, out, row_scales)


def grad_by_plain_ops(
    logits: Tensor, other: Any, loss: Loss, known: Tensor, factors: Tensor, upstream: Upstream
) -> Tensor:
    """The same from ops that `vmap` can follow and, under `create_graph=True`, autograd. It is not rounded."""
    live = formulas.live_rows(loss, upstream, known.shape[1])
    if torch.is_grad_enabled():
        # Finite rows stay in the graph, since the derivative by an upstream gradient of 0 is not 0.
        live = live | formulas.live_rows(loss, Upstream(known[Stat.LOGSUMEXP].isfinite()), known.shape[1])
        known = _recorded_stats(logits, other, loss._replace(keep=live))
    loss = loss._replace(keep=live)
    one, of_one = (loss, upstream)
    if loss.target_sets is not None:
        one, of_one = _targets.likeliest(loss, known), _targets.summed(loss, upstream)
    gradient = formulas.gradient(logits, other, one, known, formulas.terms_of(one, known, factors, of_one))
    if loss.target_sets is not None:
        _targets.write_entries_(gradient.view(-1, gradient.shape[-1]), loss, known, upstream)
    return gradient


def _recorded_stats(logits: Tensor, other: Any, loss: Loss) -> Tensor:
    if loss.kind == Kind.MIXTURE:  # `mixture_sums` writes in place, over what autograd has saved.
        return pairs.with_mixture(logits, other, loss, pairs.stats(logits, other, loss))
    return stats(reference, logits, other, loss).values
