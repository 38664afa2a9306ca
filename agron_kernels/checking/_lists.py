"""The checks of the norm, the adjustment and the blend, and of the accumulation buffer's own kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends import reference
from .._backends.protocol import Adjustment, Batch, Blend, Scalar
from .._backends.reference.lists import adjusted
from .._core import memory
from ._call import NOISE_ERROR, PIECE, Call, rounding, widened


def entries(batch: Batch) -> dict[int, tuple[Any, ...]]:
    """The tensors of each entry that the kernel gets, by position."""
    if batch.table is None:
        return dict(batch.entries())
    return {i: tuple(column[i] for column in batch.columns) for i in batch.table.positions}


def flat(t: Tensor) -> Tensor:
    """The elements of a dense tensor in the order of its memory, which all tensors of an entry share."""
    return t.as_strided((t.numel(),), (1,))


def spans(t: Tensor) -> Iterator[slice]:
    return (slice(first, first + PIECE) for first in range(0, t.numel(), PIECE))


def alone(*tensors: Tensor | None, device: torch.device) -> Batch:
    return Batch([[t] for t in tensors], device)


def is_skipped(adjustment: Adjustment) -> bool:
    return adjustment.norm is not None and not bool(adjustment.norm.isfinite())


def adjusted_piece(grad: Tensor, position: int, span: slice, adjustment: Adjustment) -> tuple[Tensor, float]:
    """A piece of the flat gradient after the adjustment, and the error that its noise may have."""
    if (noise := adjustment.noise) is None:
        return adjusted(grad[span].double(), position, adjustment), 0.0
    start = span.start + (0 if noise.starts is None else noise.starts[position])
    own = adjustment._replace(noise=noise._replace(starts=[start] * (position + 1)))
    return adjusted(grad[span].double(), position, own), NOISE_ERROR * abs(float(noise.std))


def norm(
    call: Call,
    batch: Batch,
    p: float,
    scale: Scalar = 1.0,
    dtype: torch.dtype = torch.float64,
    each: Tensor | None = None,
) -> None:
    now, scale = {i: entry[0] for i, entry in entries(batch).items()}, widened(scale)
    before = {i: flat(t).clone() for i, t in now.items()}
    total, norms, grown = call.run(), [], max(1.0, 1 / p)
    for i, copy in before.items():
        call.about({"tensor": now[i]}, f" at position {i}")
        norms.append(reference.norm(Batch([copy.split(PIECE)], batch.device), p))
        if each is not None:
            call.compare("the tensor's norm", each[i], norms[-1] * scale, (norms[-1] * scale).abs() * grown)
        call.unchanged("the tensor", flat(now[i]), copy)
    call.about({f"tensor {i}": now[i] for i in list(now)[:4]}, f" (the first of {len(now)})" * (len(now) > 4))
    want = reference.norm(Batch([norms], batch.device), p, scale)
    call.compare("the norm", total, want, want.abs() * grown)


def scale_noise_(call: Call, batch: Batch, adjustment: Adjustment) -> None:
    now, adjustment = {i: entry[0] for i, entry in entries(batch).items()}, widened(adjustment)
    before, skips = {i: flat(t).clone() for i, t in now.items()}, is_skipped(adjustment)
    call.run()
    for i, copy in before.items():
        call.about({"gradient": now[i]}, f" at position {i}")
        got = flat(now[i])
        if skips:
            call.unchanged("a gradient of a non-finite norm", got, copy)
            continue
        for span in spans(got):
            want, noise_error = adjusted_piece(copy, i, span, adjustment)
            call.compare("the gradient", got[span], want, want.abs(), rounding(got.dtype, want) + noise_error)


def compare_blend(call: Call, name: str, got: Tensor, old: Tensor, source: Tensor, mode: Blend, weight: Scalar) -> None:
    """The size is that of the change, so that an average which fails to move by a thousandth is noticed."""
    for span in spans(got):
        want = old[span].to(torch.float64, copy=True)
        reference.blend_(alone(want, source[span].double(), device=got.device), mode, weight)
        change = want if mode is Blend.SCALE else want - old[span]
        call.compare(name, got[span], want, change.abs().nan_to_num(0.0, 0.0))


def blend_(call: Call, batch: Batch, mode: Blend, weight: Scalar) -> None:
    now, weight = entries(batch), widened(weight)
    before = {i: [flat(t).clone() for t in entry] for i, entry in now.items()}
    call.run()
    for i, (out, source) in now.items():
        call.about({"output": out, "source": source}, f" at position {i}")
        compare_blend(call, "the output", flat(out), before[i][0], before[i][1], mode, weight)
        if out.data_ptr() != source.data_ptr():
            call.unchanged("the source", flat(source), before[i][1])


def accumulate(
    call: Call, sums: Sequence[Tensor], grads: Sequence[Tensor], filled: Sequence[bool], weight: Scalar
) -> None:
    """The kernel returns whether it has taken the gradients. It refuses those that it cannot read as they lie."""
    for grad in grads:  # The kernel has not yet seen them, and copying freed memory would crash.
        memory.check_storage("a gradient", grad)
    before = [(total.flatten().clone(), grad.flatten().clone()) for total, grad in zip(sums, grads, strict=True)]
    weight = widened(weight)
    if not call.run():
        return
    for total, grad, is_filled, (old, source) in zip(sums, grads, filled, before, strict=True):
        call.about({"sum": total, "gradient": grad})
        compare_blend(call, "the sum", total.flatten(), old, source, Blend.ADD if is_filled else Blend.SCALE, weight)
        call.unchanged("the gradient", grad.flatten(), source)
