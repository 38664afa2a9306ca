"""Losses on logits, whose classes are the last dimension."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import ReducedLoss, Rows, Scalar
from .._core import checks, torch_compat
from . import _objective, _reduced_loss, _vocabulary
from ._objective import Objective
from ._row_loss import RowLoss


def _may_overwrite() -> bool:
    """Overwriting is safe only where another op that saved the logits would notice.

    Saved-tensor hooks, such as those of activation checkpointing, switch off autograd's version check.
    """
    return not torch.compiler.is_compiling() and not torch_compat.may_have_saved_tensor_hooks()


def _local(logits: Tensor, vocab_group: Any) -> tuple[Tensor, Any]:
    _objective.check_logits("logits", logits)
    logits, group = _vocabulary.unwrap(logits, vocab_group)
    if group is None and logits.shape[-1] == 0:
        raise ValueError("logits has no classes: its last dimension is 0")
    return logits, group


def _shaped(loss: Tensor, logits: Tensor) -> Tensor:
    return loss.view(logits.shape[:-1]) if loss.ndim else loss


def logsumexp(logits: Tensor, *, vocab_group: Any = None, backend: str | None = None) -> Tensor:
    """`log(sum(exp(logits)))` over the last dimension, in float32 (float64 for float64), from one read.

    With `vocab_group`, each rank of that process group holds a consecutive slice of the classes, and all get the
    result for whole rows. A DTensor that is sharded on its last dimension needs no such argument.
    """
    logits, group = _local(logits, vocab_group)
    return _shaped(RowLoss.apply(logits, Objective(group=group), False, backend)[0], logits)


def z_loss(
    logits: Tensor,
    weight: Scalar = 1e-4,
    *,
    mask: Tensor | None = None,
    reduction: str = "mean",
    vocab_group: Any = None,
    backend: str | None = None,
) -> Tensor:
    """`weight * logsumexp(logits) ** 2`, reduced over the rows where the boolean `mask` is true.

    The other rows give exactly 0 loss and 0 gradient whatever they hold, and the mean of no row is 0.
    """
    checks.not_jit_traced()
    plan = None
    if vocab_group is None and not torch.compiler.is_compiling():  # a compiler fuses the small ops of an objective
        plan = _reduced_loss.find_plan(logits, mask, None, None, weight, backend, reduction)
        if plan.name:
            return _reduced_loss.apply(logits, (plan, mask, None))
    logits, group = _local(logits, vocab_group)
    weight = checks.scalar("weight", weight, checks.NON_NEGATIVE)
    if mask is not None:
        mask = _vocabulary.whole(mask)
        _objective.check_companion("mask", mask, logits.shape[:-1], logits.device, "one a row")
        if mask.dtype is not torch.bool:
            raise TypeError(f"mask must be boolean, got {mask.dtype}; pass mask.bool()")
    reduction = _objective.check_reduction(reduction)
    if plan and group is None and _reduced_loss.covers(logits, reduction, weight):
        return _reduced_loss.run(plan, Rows(logits, mask), ReducedLoss(reduction == "mean", weight), False, backend)
    objective = _objective.z_objective(logits, weight, mask, reduction, group)
    return _shaped(RowLoss.apply(logits, objective, False, backend)[0], logits)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_weight: Scalar = 0.0,
    softcap: float | None = None,
    return_z_loss: bool = False,
    inplace_backward: bool = False,
    vocab_group: Any = None,
    backend: str | None = None,
) -> Any:
    """`F.cross_entropy` over the last dimension, plus `z_weight * logsumexp ** 2` on the rows that are not ignored.

    Args:
        logits: [..., classes].
        target: class indices, [...]. One out of range raises on the CPU, and makes its loss NaN on a GPU.
        weight: of each class. The z term takes none, and its mean divides by the number of rows.
        softcap: first map each logit to `softcap * tanh(logit / softcap)`; -inf stays -inf.
        return_z_loss: return `(loss, z_term)`. The term is detached, and `loss` includes it.
        inplace_backward: backward may write the gradient over `logits`, and so allocate nothing of their size.
        vocab_group: as for `logsumexp`; `weight` is this rank's slice, and targets are global indices.

    Ignored rows give exactly 0 loss and 0 gradient whatever they hold, and the mean of no row is 0.
    """
    checks.not_jit_traced()
    inplace, plan = bool(inplace_backward) and _may_overwrite(), None
    if weight is None and vocab_group is None and not torch.compiler.is_compiling():
        plan = _reduced_loss.find_plan(
            logits, None, target, ignore_index, z_weight, backend,
            reduction, label_smoothing, softcap, return_z_loss, inplace,
        )  # fmt: skip
        if plan.name:
            return _reduced_loss.apply(logits, (plan, None, target))
    local, group = _local(logits, vocab_group)
    options = _objective.checked_options(ignore_index, reduction, label_smoothing, z_weight, softcap)
    target, weight = _vocabulary.whole(target), _vocabulary.own_weights(weight, logits, local, group)
    _objective.check_labels(target, weight, local.shape[:-1], local.shape[-1], local.device)
    if plan and group is None and _reduced_loss.covers(local, reduction, options.z_weight):
        if target.dtype is not torch.int64:
            target = _objective.readable("target", target).long()
        rows = Rows(local, None, target, None, options.softcap, options.ignore_index)
        reduced = ReducedLoss(reduction == "mean", options.z_weight, options.label_smoothing, bool(return_z_loss))
        return _reduced_loss.run(plan, rows, reduced, inplace, backend)
    objective = _objective.cross_entropy_objective(local, local.shape[-1], target, weight, options, group)
    loss, stats = RowLoss.apply(local, objective, inplace, backend)
    if return_z_loss:
        return _shaped(loss, local), _shaped(objective.reduce(objective.z_rows(stats)), local)
    return _shaped(loss, local)
