"""Measures the time that a GPU spends on a run apart from the time that the host spends launching it.

Events around a run would also count the gaps in which the GPU waits for Python. So the stream is first stalled for
longer than the host needs, and the whole run is queued behind the stall before the GPU reaches the first event.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._core import torch_compat

_USUAL_L2_BYTES = 64 << 20  # assumed where torch does not report the size
_CALIBRATION_CYCLES = 5_000_000
_STALL_MARGIN_SECONDS = 5e-4


class Split(NamedTuple):
    """The times of one run, or their medians.

    Attributes:
        device_seconds: the time between two events around the run, with a cold L2 cache.
        host_seconds: the time until the call returns, starting with an idle GPU.
        device_waited: whether the GPU reached the run before the host had queued all of it, so that `device_seconds`
            may include waiting. That happens if the run has a host sync, or more launches than the queue holds.
    """

    device_seconds: float
    host_seconds: float
    device_waited: bool


def median(splits: list[Split]) -> Split:
    """Summarise several runs. Those in which the GPU waited count for the device time only if there are no others."""
    clean = [split for split in splits if not split.device_waited]
    device_seconds = statistics.median(split.device_seconds for split in clean or splits)
    return Split(device_seconds, statistics.median(split.host_seconds for split in splits), not clean)


class GpuClock:
    """Times runs on the current stream of `device`. `module` is `torch.cuda` or its like, and tests replace it."""

    def __init__(self, device: torch.device, module: Any = None) -> None:
        self._device, self._module = device, module or torch.get_device_module(device)
        l2_bytes = getattr(self._module.get_device_properties(device), "L2_cache_size", _USUAL_L2_BYTES)
        self._filler = torch.ones(l2_bytes, device=device)  # four times the size of the cache
        self._stall_for(_CALIBRATION_CYCLES)  # the first launch also loads the kernel
        seconds = self._queued(lambda: self._stall_for(_CALIBRATION_CYCLES), stall_seconds=0)[0]
        self._cycles_per_second = _CALIBRATION_CYCLES / seconds

    def split(self, run: Callable[[], Any], restore: Callable[[], None] = lambda: None) -> Split:
        """Time `run` twice, once for the host and once for the device. `restore` runs before each, untimed."""
        restore()
        self._module.synchronize(self._device)
        start = time.perf_counter()
        result = run()
        host_seconds = time.perf_counter() - start
        del result
        restore()
        device_seconds, waited = self._queued(run, 2 * host_seconds + _STALL_MARGIN_SECONDS)
        return Split(device_seconds, host_seconds, waited)

    def _queued(self, run: Callable[[], Any], stall_seconds: float) -> tuple[float, bool]:
        """Return the device time of a run that is queued behind a stall, and whether the stall ended too early."""
        start, end = (self._module.Event(enable_timing=True) for _ in range(2))
        self._module.synchronize(self._device)
        if stall_seconds:
            self._stall_for(int(stall_seconds * self._cycles_per_second))
        self._empty_cache()
        start.record()
        result = run()
        end.record()
        waited = start.query()
        self._module.synchronize(self._device)
        del result
        return start.elapsed_time(end) / 1e3, waited

    def _empty_cache(self) -> None:
        """Read a large buffer. Writing one would leave dirty lines, which the timed run would have to write back."""
        self._filler.sum()

    def _stall_for(self, cycles: int) -> None:
        if stall := torch_compat.stall_function(self._module):
            stall(cycles)
        else:  # any work of a steady length will do, since it is calibrated
            for _ in range(1 + cycles * 10 // _CALIBRATION_CYCLES):
                self._empty_cache()
