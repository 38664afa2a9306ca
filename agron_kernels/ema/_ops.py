"""The operator through which torch.compile sees the moving average."""

from __future__ import annotations

from torch import Tensor

from .._backends.protocol import Scalar
from .._core import library
from .._core.scalars import boxed
from . import _averages


def ema_update_(averages: list[Tensor], tensors: list[Tensor], decay: Scalar, backend: str | None) -> None:
    if library.is_traced(averages, tensors) and len(averages) == len(tensors):
        rows = library.distinct_rows(averages, tensors)
        library.ops.ema_update_(
            [averages[i].detach() for i in rows], [tensors[i].detach() for i in rows], boxed(decay), backend
        )
    else:
        library.eagerly(_averages.update_)(averages, tensors, decay, backend)


library.define(
    "ema_update_(Tensor(a!)[] averages, Tensor[] tensors, Tensor decay, str? backend) -> ()",
    _averages.update_,
    lambda *_: None,
    library.KEEPS_TABLES,
)
