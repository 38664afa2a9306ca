"""What a back end implements, and what it may assume.

A back end is a module with the functions of `Backend`. The tuned ones (`native`, `triton`) see only float32,
bfloat16 and float16, compute in float32 or better, round once on store, and repeat bit for bit.
loss_protocol.py has the arguments of the losses' primitives.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math
import operator
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .loss_protocol import Finished, Loss, Stats, Upstream

Scalar = float | Tensor
"""A number, or a 0-d real tensor of any dtype on the device of the data, to be read there."""

Column = Sequence[Tensor | None]

TUNED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

KERNEL_DTYPES = (None, *TUNED_DTYPES, torch.int16, torch.int8, torch.uint8)
"""All that a column can hold. The integers are compact state. A dtype's index here is its code in a kind."""

KIND_COLUMNS, CODE_BITS = 8, 3
KIND_BITS = KIND_COLUMNS * CODE_BITS

CLIP_EPSILON = 1e-6

MOST_AVERAGES = 4  # that one step moves
BLOCK = 32  # this many consecutive 8-bit codes share a scale


class Layout(NamedTuple):
    """Where the tensors of a batch lie, as int64 words. Equal bytes mean equal work, so uploads of them can be kept."""

    sizes: bytes  # for each entry: numel << KIND_BITS | the kind of its typed columns
    records: bytes  # for each entry: its position, numel, and the address of each tensor, scalar and scales; None is 0


def kind_of(tensors: Sequence[Tensor | None]) -> int:
    """The dtypes of up to KIND_COLUMNS tensors as one number, with the first in the highest bits."""
    codes = (0 if t is None or t.dtype not in KERNEL_DTYPES else KERNEL_DTYPES.index(t.dtype) for t in tensors)
    return sum(code << KIND_BITS - CODE_BITS * k for k, code in enumerate(codes, 1))


class Attached(NamedTuple):
    """What the entries of an optimizer step have besides their columns. All are contiguous float32 tensors."""

    counts: Column  # one number for each entry: its steps so far
    scales: Sequence[Column] = ()  # for each slot, or for none: one number for each BLOCK of 8-bit codes, else None


@dataclasses.dataclass(slots=True, eq=False)
class Batch:
    """Parallel lists of tensors on one device. Each list is a column, and the tensors at one position are an entry.

    An entry whose first tensor is None is absent, so positions are always those of the caller's lists.
    The tensors of an entry have one shape, which may be empty. For a tuned back end they are also dense with equal
    strides, so each is `numel` consecutive elements; and they are row-major if noise is drawn. They may be aligned to
    just one element, and their dtypes may differ from entry to entry. A batch is good for one call of a public op.
    """

    columns: Sequence[Column]
    device: torch.device
    table: Any = None  # the extension's `TensorTable`, if there is one. It alone says which entries a kernel gets
    attached: Attached | None = None
    typed: int = 2  # so many leading columns may hold any dtype. The others hold float32
    kept: Any = None  # whatever the back end wants to keep from one primitive to the next

    @property
    def attached_columns(self) -> Sequence[Column]:
        return () if self.attached is None else (self.attached.counts, *self.attached.scales)

    def entries(self) -> list[tuple[int, tuple[Any, ...]]]:
        """The position and the tensors of each entry that is present."""
        is_present = map(operator.is_not, self.columns[0], itertools.repeat(None))
        return list(itertools.compress(enumerate(zip(*self.columns, strict=True)), is_present))

    def layout(self) -> tuple[bytes, bytes]:
        """The two fields of a `Layout`."""
        if self.table is not None:
            return self.table.layout(self.typed)
        sizes, records = array("q"), array("q")
        for i, entry in self.entries():
            sizes.append(entry[0].numel() << KIND_BITS | kind_of(entry[: self.typed]))
            tensors = (*entry, *(column[i] for column in self.attached_columns))
            records.extend((i, entry[0].numel(), *(0 if t is None else t.data_ptr() for t in tensors)))
        return Layout(sizes.tobytes(), records.tobytes())


class Noise(NamedTuple):
    """`std` times the standard normal stream that `reference.noise` defines."""

    std: Scalar
    key: int | Tensor  # int64, of either sign
    step: int | Tensor = 0  # int64; the low 32 bits are used
    first_position: int = 0  # the entry at position i draws from the stream of position first_position + i
    starts: Sequence[int] | None = None  # by position: where in its stream the entry's first element is; None is 0


class Adjustment(NamedTuple):
    """What becomes of a gradient g: `clamp(g * coefficient, -clip_value, clip_value) + noise`.

    The coefficient is `scale * min(1, max_norm / (norm + CLIP_EPSILON)) * factors[position]`, less what is None.
    Where the norm is not finite, the primitive writes nothing at all.
    """

    norm: Tensor | None = None  # 0-d, float32 or float64: the norm of g * scale
    max_norm: Scalar = math.inf
    scale: Scalar = 1.0
    clip_value: Scalar = math.inf
    noise: Noise | None = None
    factors: Tensor | None = None  # contiguous float32 [positions]


class Blend(enum.IntEnum):
    """How `blend_` combines. A weight of 0 ignores the source, whatever it holds."""

    SCALE = 0  # out = weight * source, without reading out
    ADD = 1  # out += weight * source
    LERP = 2  # out += weight * (source - out); see `reference.lists.lerp` for the edges


FRAME_SETTINGS = ("maximize", "state_dtype")
"""Every optimizer has these. Under the first, the adjusted gradient is negated. Kernels do not read the second."""


class GroupSettings(NamedTuple):
    """The hyperparameters of all parameter groups. They are packed, so that more groups cost no more Python.

    Those of FRAME_SETTINGS come first, and then the rule's own. A switch is 0 or 1.
    """

    names: Sequence[str]
    values: bytes  # the float64 matrix [groups, names]
    tensors: Mapping[int, Tensor]  # 0-d tensors that take the place of some values, by their flat index in the matrix
    group_of: bytes  # for each position, the number of its group as an int64

    def at(self, position: int) -> dict[str, Scalar]:
        """The hyperparameters of the parameter at this position."""
        first, values = memoryview(self.group_of).cast("q")[position] * len(self.names), memoryview(self.values)
        return {name: self.tensors.get(i, values.cast("d")[i]) for i, name in enumerate(self.names, first)}

    def with_numbers(self, numbers: Mapping[int, float]) -> GroupSettings:
        """These settings with numbers at these flat indices, in place of the values or tensors that were there."""
        values = array("d", self.values)
        for index, number in numbers.items():
            values[index] = number
        tensors = {index: tensor for index, tensor in self.tensors.items() if index not in numbers}
        return self._replace(values=values.tobytes(), tensors=tensors)


class Step(NamedTuple):
    """What an optimizer step does, besides adjusting the gradients, and which columns its batch has:

        gradient, parameter, each slot of state, residual, [direction,] each average

    An entry has None for a slot that it does not use, and its rule gets just the others. Of those, only the first can
    be negative. `reference.storage` defines the dtypes of slots and residuals. The slots of an entry are all float32,
    all bfloat16 or all 8-bit. The residual is then float32, int16 or int8, and None for a float32 parameter.
    A direction is bfloat16, float32 or None, and an average is float32 or None.
    """

    rule: str  # the name under which each back end has its arithmetic
    settings: GroupSettings
    slots: int
    ema_weights: Sequence[Scalar] = (0.0,)  # one for each column of averages: 1 to MOST_AVERAGES
    counters: Sequence[Tensor] = ()  # up to MOST_AVERAGES + 1 0-d int64 tensors, which grow by 1 if the step is taken
    has_directions: bool = False
    norms: Tensor | None = None  # from `direction_norms`. A rule may multiply its rate by their ratio, if neither is 0


class Backend(Protocol):
    def loss_stats(
        self, logits: Tensor, other: Tensor | None, loss: Loss, lazily: bool = False, draft: Tensor | None = None
    ) -> Stats:
        """The first `loss.stat_count` of `Stat`, or all of `PairStat`, from one read of each matrix.

        A NaN makes its row's log-sum NaN; otherwise +inf makes it inf, and all -inf, -inf.
        `lazily` promises that `loss_finish` gets the result, and that only `mixture_sums` looks at it before.
        `draft` is bfloat16, and will be the `out` of a `loss_grad` with `row_scales`. A back end may start on the
        gradient there. Its rows, and those of the float32 logits, start at multiples of 8 elements.
        """

    def mixture_sums(self, logits: Tensor, other: Tensor, loss: Loss, stats: Tensor) -> None:
        """Write a mixture's VALUE and OTHER_VALUE, from a second read. A part of the classes gives its share."""

    def loss_finish(self, stats: Stats, loss: Loss) -> Finished:
        """The results of a loss, from the statistics of whole rows. Sums are float64, in a fixed order."""

    def loss_grad(
        self, logits: Tensor, other: Tensor | None, loss: Loss, stats: Tensor, factors: Tensor, upstream: Upstream,
        out: Tensor, row_scales: Tensor | None = None,
    ) -> None:  # fmt: skip
        """Write the gradient of the logits, as `reference.losses.terms_of` defines it, from one read of each matrix.

        The logits may be any run of the classes that `stats` describes. `out` has their shape, and may be their own
        memory. It has their dtype, unless they are float32. A row without an upstream gradient gets 0 and is not read.
        `row_scales` is a float32 [R] of ones. A back end that has written a draft may put other numbers there, and the
        gradient is then `row_scales[:, None] * out`.
        """

    def norm(
        self,
        batch: Batch,
        p: float,
        scale: Scalar = 1.0,
        dtype: torch.dtype = torch.float64,
        each: Tensor | None = None,
    ) -> Tensor:
        """`scale` times the p-norm (0 < p <= inf) of all of column 0, as a 0-d tensor. The batch may hold no element.

        The norm is computed in float64. It is finite exactly when all elements are, and no power overflows or
        underflows on the way. `each`, a contiguous vector of `dtype`, gets the same of each entry at its position.
        """

    def scale_noise_(self, batch: Batch, adjustment: Adjustment) -> None:
        """Adjust column 0 in place. Touches no memory where the adjustment is the identity."""

    def blend_(self, batch: Batch, mode: Blend, weight: Scalar) -> None:
        """Blend column 1 into column 0."""

    def step_(self, batch: Batch, adjustment: Adjustment, step: Step) -> None:
        """One optimizer step, on the columns that `Step` lists. There is at least one entry.

        The gradient is only read, and its adjustment has a norm and no clip value. The rule turns it into a direction u
        and a new state, and the master weight p becomes `p - decay * p - rate * u`. An entry that has a direction takes
        that as u. Each average then moves towards the stored parameter as by `Blend.LERP`, and the counts advance.
        """

    def directions_(self, batch: Batch, adjustment: Adjustment, step: Step) -> None:
        """Write the u that the rule would give to each direction that is not None. Nothing else changes."""

    def direction_norms(self, batch: Batch, adjustment: Adjustment, step: Step, out: Tensor) -> None:
        """Write the 2-norms of each entry's master weight and u to its row of `out`, a float64 [positions, 2].

        Nothing else changes. Where the adjustment's norm is not finite, the rows mean nothing.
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
