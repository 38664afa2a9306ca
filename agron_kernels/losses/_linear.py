"""The chunk loop as an autograd function, and as one operator for torch.compile."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.protocol import Scalar, Stat, real_dtype
from .._core import library, torch_compat
from .._core.scalars import boxed
from . import _arguments, _chunks, _criterion, _objectives, _rows
from ._arguments import Options
from ._chunks import Chunking, Layer, Watch
from ._criterion import Criterion
from ._head import Head
from ._objectives import Upstream


class Task(NamedTuple):
    """The checked arguments of any linear form. They are flat, because an operator's schema has no named tuples."""

    kind: str  # "cross_entropy", "token_stats" or "distillation"
    ignore_index: int = -100
    reduction: str = "none"
    share: float = 0.0  # the label smoothing, or distillation's beta
    z_weight: Scalar | None = None
    softcap: float | None = None
    scale: float = 1.0
    with_token_stats: bool = False
    target: Any = None
    class_weight: Tensor | None = None
    token_weight: Tensor | None = None
    mask: Tensor | None = None
    teacher_hidden: Any = None
    teacher_weight: Any = None
    teacher_bias: Tensor | None = None

    def criterion(self, layer: Layer, chunking: Chunking, group: Any) -> Criterion:
        rows, width = layer.hidden.shape[0], layer.weight.shape[0]
        if self.kind == "token_stats":
            return _criterion.for_token_stats(width, self.target, self.ignore_index, self.scale, self.softcap, group)
        if self.kind == "distillation":
            return _criterion.for_distillation(rows, self.share, self.scale, self.mask, self.reduction, group)
        like = layer.hidden.new_empty(0, dtype=chunking.dtype)
        options = Options(self.ignore_index, self.reduction, self.share, self.z_weight, self.softcap)
        criterion = _criterion.for_cross_entropy(
            like, width, self.target, self.class_weight, options, group, self.scale, self.with_token_stats
        )
        if self.token_weight is None:
            return criterion
        weights = _rows.readable("token_weight", self.token_weight).detach().reshape(-1)
        return criterion._replace(row_weight=weights.to(real_dtype(like.dtype)))

    def stat_count(self) -> int:
        if self.kind == "distillation":
            return _objectives.Distillation(self.share, self.scale).request().stat_count
        if self.kind == "token_stats" or self.with_token_stats:
            return len(Stat)
        return (Stat.NLL_SUM if self.share else Stat.NLL) + 1


_FIRST_TENSOR = Task._fields.index("target")
_TASK = (
    "str kind, int ignore_index, str reduction, float share, Tensor? z_weight, float? softcap, float scale, "
    f"bool with_token_stats, {', '.join(f'Tensor? {name}' for name in Task._fields[_FIRST_TENSOR:])}"
)


def _run(
    layer: Layer, task: Task, upstream: Upstream | None, chunking: Chunking, group: Any, watch: Watch | None = None
) -> list[Tensor]:
    """The three gradients, the statistics, the z term and the criterion's outputs. An upstream of None means 1."""
    criterion = task.criterion(layer, chunking, group)
    teacher = (
        Layer(task.teacher_hidden, task.teacher_weight, task.teacher_bias) if task.kind == "distillation" else None
    )
    stats, grads = _chunks.run(layer, teacher, criterion, upstream, chunking, watch)
    z_term = _criterion.z_term(criterion, stats) if task.kind == "cross_entropy" else stats.new_empty(0)
    return [*grads, stats, z_term, *criterion.outputs(stats)]


def _fake_run(layer: Layer, task: Task, upstream: Any, chunking: Chunking, group: Any) -> list[Tensor]:
    rows = layer.hidden.shape[0]
    stats = layer.hidden.new_empty((task.stat_count(), rows), dtype=real_dtype(chunking.dtype))
    shape = (rows,) if task.reduction == "none" else ()
    shapes = [shape if task.kind == "cross_entropy" else (0,), *[shape] * (3 if task.kind == "token_stats" else 1)]
    return [*_chunks.empty_gradients(layer, chunking), stats, *map(stats.new_empty, shapes)]


def _regrouped(*arguments: Any) -> tuple[Layer, Task, Upstream | None, Chunking, Any]:
    hidden, weight, bias, upstreams, *task, chunk_size, dtype, needs, backend, group_name = arguments
    group = None if group_name is None else torch_compat.process_group_named(group_name)
    upstream = _objectives.upstream_of(upstreams) if upstreams else None
    return Layer(hidden, weight, bias), Task(*task), upstream, Chunking(chunk_size, dtype, needs, backend), group


library.define(
    f"linear_loss(Tensor hidden, Tensor weight, Tensor? bias, Tensor?[] upstreams, {_TASK}, "
    "SymInt? chunk_size, ScalarType dtype, bool[] needs, str? backend, str? group) -> Tensor[]",
    lambda *arguments: _run(*_regrouped(*arguments)),
    lambda *arguments: _fake_run(*_regrouped(*arguments)),
)


def _run_or_trace(
    layer: Layer, task: Task, upstreams: Any, chunking: Chunking, group: Any, watch: Watch | None = None
) -> Any:
    if not torch.compiler.is_compiling():
        return _run(layer, task, _objectives.upstream_of(upstreams) if upstreams else None, chunking, group, watch)
    if task.z_weight is not None:
        task = task._replace(z_weight=boxed(task.z_weight))
    return library.ops.linear_loss(
        *layer, list(upstreams), *task, *chunking, None if group is None else group.group_name
    )


def _is_early(task: Task, chunking: Chunking) -> bool:
    """Whether forward makes the gradients, while each chunk's logits are at hand, so that backward only scales them.

    That works for a sum over the rows, and for the gradient of `hidden` alone, whose rows can be scaled one by one. It
    does not in float16, where a loss scale has to be applied before the gradient of the logits is rounded.
    """
    if chunking.dtype is torch.float16 or any(chunking.needs[1:]):
        return chunking.dtype is not torch.float16 and task.reduction != "none"
    # A compiled backward gets zeros for the statistics that were not used, so it could not use early gradients.
    return not (task.kind == "token_stats" and torch.compiler.is_compiling())


class _LinearLoss(torch.autograd.Function):
    """Returns the statistics, the z term, and then the criterion's outputs."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, task: Task, chunking: Chunking, group: Any, watch: Any
    ) -> Any:
        layer, is_early = Layer(hidden, weight, bias), _is_early(task, chunking)
        now = chunking if is_early else chunking._replace(needs=(False,) * 3)
        results = _run_or_trace(layer, task, (), now, group, watch)
        # What making the logits again would need. A z weight is there only so that autograd refuses a change to it.
        z_weight = task.z_weight if isinstance(task.z_weight, Tensor) else None
        inputs = () if is_early and task.kind != "token_stats" else (*layer, z_weight, *task[_FIRST_TENSOR:])
        ctx.save_for_backward(*results[:3], *inputs)
        ctx.settings, ctx.chunking, ctx.group, ctx.is_early = task[:_FIRST_TENSOR], chunking, group, is_early
        ctx.dtypes = [None if t is None else t.dtype for t in layer]
        ctx.mark_non_differentiable(*results[3:5])
        ctx.set_materialize_grads(False)
        return tuple(results[3:])

    @staticmethod
    def backward(ctx: Any, _: Any, __: Any, *upstreams: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("the linear forms have no second derivative; use the logits for create_graph=True")
        if all(upstream is None for upstream in upstreams):
            return (None,) * 7
        saved, factor = ctx.saved_tensors, upstreams[0]
        if not ctx.is_early or any(upstream is not None for upstream in upstreams[1:]):
            layer, task = Layer(*saved[3:6]), Task(*ctx.settings, *saved[7:])
            saved, factor = _run_or_trace(layer, task, upstreams, ctx.chunking, ctx.group), None
        rounded = [
            _rounded(grad, factor, dtype) if needed else None
            for grad, dtype, needed in zip(saved[:3], ctx.dtypes, ctx.chunking.needs, strict=True)
        ]
        return *rounded, None, None, None, None


def _rounded(grad: Tensor, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`grad * factor` in `dtype`, and 0 for a factor of 0 whatever `grad` holds. `factor` is 0-d or [R]."""
    if factor is None:
        return grad.to(dtype)
    factor = factor[:, None] if factor.ndim else factor
    if torch.compiler.is_compiling() or _rows.is_opaque(factor):
        return torch.where(factor == 0, 0, grad * factor).to(dtype)
    # One op scales and rounds, so that a GPU never holds a second float32 weight gradient.
    scaled = torch.mul(grad, _rows.readable("the upstream gradient", factor), out=torch.empty_like(grad, dtype=dtype))
    return scaled if _rows.is_on_host(factor) and factor.all() else scaled.masked_fill_(factor == 0, 0)


def run(head: Head, task: Task, chunk_size: Any, backend: str | None, watch: Watch | None = None) -> Any:
    """The statistics, the z term and the outputs of a task, over flattened rows. Only eager code may `watch`."""
    needs = tuple(t is not None and t.requires_grad and torch.is_grad_enabled() for t in head.layer)
    chunking = Chunking(_arguments.checked_chunk_size(chunk_size), head.dtype, needs, backend)
    return _LinearLoss.apply(*head.layer, task, chunking, head.group, watch)
