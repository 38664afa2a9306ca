"""What a back end implements, and what it may assume.

A back end is a module with the functions of `Backend`. The tuned ones (`native`, `triton`) see only float32,
bfloat16 and float16, compute in float32 or better, round once on store, and repeat bit for bit.
"""

from __future__ import annotations

import enum
import math
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

Scalar = float | Tensor
"""A number, or a 0-d real tensor of any dtype on the device of the data, to be read there."""

Column = Sequence[Tensor | None]

TUNED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
"""A dtype's index here is its code in `Batch.layout` and in the extension."""

CLIP_EPSILON = 1e-6


class Rows(NamedTuple):
    """Logits as R = outer * inner rows of V classes, with R, V >= 1. The vectors are contiguous."""

    logits: Tensor  # [outer, inner, V]; the classes have stride 1, the rows any stride
    keep: Tensor | None = None  # bool [R]; the other rows are never read, and all their outputs are 0
    target: Tensor | None = None  # int64 [R]; one outside [0, V) makes its row's NLL and gradient NaN
    class_weight: Tensor | None = None  # [V], in the dtype of the statistics; None means ones
    softcap: float | None = None  # each logit x is read as softcap * tanh(x / softcap); -inf stays -inf


class Stat(enum.IntEnum):
    """The rows of the matrix that `row_stats` returns.

    The max stays apart from the log-sum: at logits of 1e8 their float32 sum no longer holds the softmax.
    """

    MAX = 0  # clamped to the finite range, so that x - max is never inf - inf
    LOG_SUM = 1  # log(sum(exp(x - max)))
    LOGSUMEXP = 2  # max + log_sum
    NLL = 3  # (max - x[target]) + log_sum
    NLL_SUM = 4  # sum(class_weight * ((max - x) + log_sum))


class Batch(NamedTuple):
    """Parallel lists of tensors on one device. Row i is `column[i]` of each column.

    A row whose first entry is None is absent, so a row's number is always its position in the caller's list.
    The tensors of a row have one shape, which may be empty. For a tuned back end they are also dense with equal
    strides, so each is `numel` consecutive elements; and row-major if noise is drawn. They may be aligned to just one
    element, and their dtypes may differ from row to row.
    """

    columns: Sequence[Column]
    device: torch.device
    table: Any = None  # the extension's `TensorTable` of these columns, where the extension is there

    def rows(self) -> list[tuple[int, tuple[Any, ...]]]:
        """The number and the tensors of each row that is present."""
        return [(i, row) for i, row in enumerate(zip(*self.columns, strict=True)) if row[0] is not None]

    def part(self, begin: int, end: int, width: int | None = None) -> Batch:
        """Rows `begin` to `end` of the first `width` columns, numbered from 0."""
        width = width or len(self.columns)
        if begin == 0 and end == len(self.columns[0]) and width == len(self.columns):
            return self
        columns = [column[begin:end] for column in self.columns[:width]]
        return Batch(columns, self.device, self.table and self.table.part(begin, end, width))

    def layout(self) -> bytes:
        """int64 records, one a present row: its number, numel, then (address, dtype code) of each column.

        None is (0, -1). Equal bytes mean equal work, so they can key a cache of uploaded tables.
        """
        if self.table is not None:
            return self.table.layout()
        words = array("q")
        for i, row in self.rows():
            words.extend((i, row[0].numel()))
            for t in row:
                words.extend((0, -1) if t is None else (t.data_ptr(), TUNED_DTYPES.index(t.dtype)))
        return words.tobytes()


class Noise(NamedTuple):
    """`std` times the standard normal stream that `reference.noise` defines."""

    std: Scalar
    key: int | Tensor  # int64, of either sign
    step: int | Tensor = 0  # int64; the low 32 bits are used
    first_position: int = 0  # row i draws from the stream of position first_position + i
    starts: Sequence[int] | None = None  # by row number: the stream index of the row's first element; None is 0


class Adjustment(NamedTuple):
    """What becomes of a gradient g: `clamp(g * coefficient, -clip_value, clip_value) + noise`.

    The coefficient is `scale * min(1, max_norm / (norm + CLIP_EPSILON))`, or `scale` without a norm.
    Where the norm is not finite, the primitive writes nothing at all.
    """

    norm: Tensor | None = None  # 0-d, float32 or float64: the norm of g * scale
    max_norm: Scalar = math.inf
    scale: Scalar = 1.0
    clip_value: Scalar = math.inf
    noise: Noise | None = None


class Blend(enum.IntEnum):
    """How `blend_` combines. A weight of 0 ignores the source, whatever it holds."""

    SCALE = 0  # out = weight * source, without reading out
    ADD = 1  # out += weight * source
    LERP = 2  # out += weight * (source - out); see `reference.lists.lerp` for the edges


class AdamWStep(NamedTuple):
    lr: Scalar
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    ema_weight: Scalar = 0.0


class Backend(Protocol):
    def row_stats(self, rows: Rows, count: int) -> Tensor:
        """The first `count` (3 to 5) of `Stat` as a contiguous [count, R], float32 (float64 for float64 logits).

        Reads each logit once. A NaN makes its row's log-sum NaN; otherwise +inf makes it inf, and all -inf, -inf.
        """

    def row_grad(self, rows: Rows, stats: Tensor, a: Tensor, b: Tensor | None, c: Tensor | None, out: Tensor) -> None:
        """`out = (a * softmax + b * onehot(target) + c * class_weight) * d(softcap)/dx`, row by row.

        The softmax is `exp((x - max) - log_sum)`, from `stats`. `a`, `b` and `c` have the dtype of `stats` and are
        each 0-d or a contiguous [R]; `b` comes exactly when there is a target. `out` is shaped like the logits, with
        classes at stride 1, and may be the logits themselves.
        """

    def norm(self, batch: Batch, p: float) -> Tensor:
        """The p-norm (0 < p <= inf) of all of column 0, as a 0-d float64. The batch may hold no element.

        It is finite exactly when all elements are, and no power overflows or underflows on the way.
        """

    def scale_noise_(self, batch: Batch, adjustment: Adjustment) -> None:
        """Adjust column 0 in place. Touches no memory where the adjustment is the identity."""

    def blend_(self, batch: Batch, mode: Blend, weight: Scalar) -> None:
        """Blend column 1 into column 0."""

    def adamw_(self, batch: Batch, steps: Batch, adjustment: Adjustment, step: AdamWStep) -> None:
        """One AdamW step on the columns (gradient, parameter, exp_avg, exp_avg_sq, residual, average).

        The gradient is only read, and its adjustment has a norm and no clip value. The last four columns are float32.
        A 16-bit parameter has a residual, the part of its value that rounding lost; a float32 one has None.
        A residual that would round to another value is stale, since somebody overwrote the parameter, and is dropped.
        The average, if not None, moves towards the stored parameter as by `Blend.LERP` with `ema_weight`.
        `steps` has the same rows: one 0-d float32 each, the count of steps so far, which this advances.
        """


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the losses and norms of such data."""
    return torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which such data is summed and averaged."""
    return torch.promote_types(dtype, torch.float32)


def widest_dtype(device: torch.device) -> torch.dtype:
    """float64, on every device that has it."""
    return torch.float32 if device.type == "mps" else torch.float64
