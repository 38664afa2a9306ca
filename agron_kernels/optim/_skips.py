"""Warns of a run whose steps keep being skipped, without making the host wait for the GPU."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from .._backends.protocol import Scalar
from .._core import checks
from .._core.scalars import as_tensor

_PERIOD = 19  # a prime, so that the samples do not fall in step with a short cycle of batches
_SAMPLES, _TOO_MANY = 8, 3  # A loss scale that starts too high overflows for one period or so.
_ON_ITS_WAY = -1.0  # No norm is negative.


class SkipWatch:
    """Samples one step in each period, and warns when several of the last samples were skipped.

    A GPU's sample is copied to pinned memory in the stream's own time, and read a period later.
    """

    def __init__(self) -> None:
        self._steps, self._has_warned = 0, False
        self._skipped: deque[bool] = deque(maxlen=_SAMPLES)
        self._sample: Tensor | None = None

    def note(self, gate: Scalar, norms: Tensor, name_at: Callable[[int], str]) -> None:
        """Count a step, which was taken if `gate` is finite. `name_at` names the parameter of one of the `norms`."""
        self._steps += 1
        if self._steps % _PERIOD or type(norms) is not Tensor or norms.is_meta:
            return
        if norms.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        self._read(len(norms), name_at)
        if self._sample is None:
            sample = torch.cat([as_tensor(gate, norms.device, norms.dtype)[None], norms])
            if sample.is_cuda or sample.is_xpu:
                blank = torch.full(sample.shape, _ON_ITS_WAY, dtype=sample.dtype, device="cpu").pin_memory()
                sample = blank.copy_(sample, non_blocking=True)
            self._sample = sample

    def _read(self, count: int, name_at: Callable[[int], str]) -> None:
        if self._sample is None or _ON_ITS_WAY in (values := self._sample.tolist()):
            return
        self._sample, (gate, *norms) = None, values
        self._skipped.append(not math.isfinite(gate))
        self._has_warned &= any(self._skipped)
        if self._has_warned or sum(self._skipped) < _TOO_MANY or len(norms) != count:
            return
        self._has_warned = True
        # Backward carries a NaN towards the input, so the last parameter that has one is nearest to its source.
        bad = [i for i, norm in enumerate(norms) if not math.isfinite(norm)]
        cause = "skip or clip objects, or a gradient elsewhere is not finite"
        if bad:
            cause = f"the gradient of {name_at(bad[-1])} is not finite" + f", among {len(bad)}" * (len(bad) > 1)
        share = f"{sum(self._skipped)} of the last {len(self._skipped)} sampled"
        checks.warn(f"steps keep being skipped ({share}): {cause}")
