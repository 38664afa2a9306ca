"""Measures time, peak memory and memory bandwidth."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from . import gpu_clock
from .cases import Run
from .gpu_clock import GpuClock, Split

_FEWEST_ROUNDS, _USUAL_ROUNDS, _MOST_ROUNDS = 3, 7, 300
_SLOW_SECONDS = 1.0
_FAR_BEHIND = 1.5  # a baseline this many times slower than the best one is timed no further
_MEMORY_LIMITS = (
    ("/proc/meminfo", r"MemAvailable:\s*(\d+) kB", 1024),
    ("/sys/fs/cgroup/memory.max", r"\d+", 1),  # a container's
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", r"\d+", 1),
)


class Effort(NamedTuple):
    """How long to time a row. Timing ends once both the seconds and the rounds are reached."""

    seconds: float = 0.0
    rounds: int = _USUAL_ROUNDS  # fewer if a run takes over a second


class Contender(NamedTuple):
    """A function to time, and one that restores its inputs before each run."""

    run: Run
    restore: Callable[[], None] = lambda: None


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def start_afresh(device: torch.device) -> None:
    """Free the last case's memory and compiled code. torch.compile keeps only eight versions of a function."""
    torch.compiler.reset()
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def seconds(contender: Contender, device: torch.device) -> float:
    """Return the wall time of one run, from an idle device until it is idle again. This includes the host's time."""
    contender.restore()
    synchronize(device)
    start = time.perf_counter()
    result = contender.run()
    synchronize(device)
    elapsed = time.perf_counter() - start
    del result  # freed after the clock has stopped, because unmapping a gradient is not part of the op
    return elapsed


def interleaved(
    contenders: Sequence[Contender], device: torch.device, effort: Effort, each_round: Run = lambda: None
) -> list[list[float]]:
    """Return the wall times of each contender. They take turns, so that a drift in speed affects all alike.

    The first contender is ours, and the others are baselines. A baseline that is far behind the best one stops early,
    which leaves more runs to those that decide the ratio.
    """
    times: list[list[float]] = [[] for _ in contenders]
    active, deadline = list(range(len(contenders))), time.perf_counter() + effort.seconds
    with _no_collection():
        for done in range(1, _MOST_ROUNDS + 1):
            for i in active if done % 2 else reversed(active):  # alternating, so that no order is favoured
                times[i].append(seconds(contenders[i], device))
            each_round()
            limit = _FAR_BEHIND * min(map(statistics.median, times[1:]))
            if done < _FEWEST_ROUNDS:  # short runs are too noisy to drop a baseline this early
                limit = max(limit, _SLOW_SECONDS)
            active = [i for i in active if i == 0 or min(times[i]) <= limit]
            enough = _FEWEST_ROUNDS if min(times[0]) > _SLOW_SECONDS else effort.rounds
            if done >= enough and time.perf_counter() > deadline:
                break
    return times


def device_and_host(contenders: Sequence[Contender], clock: GpuClock) -> list[Split]:
    """Return the median device time and host time of each contender on a GPU. They take turns."""
    with _no_collection():
        rounds = [[clock.split(*contender) for contender in contenders] for _ in range(_USUAL_ROUNDS)]
    return [gpu_clock.median(list(splits)) for splits in zip(*rounds, strict=True)]


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def peak_extra_bytes(contender: Contender, device: torch.device) -> tuple[int | None, float]:
    """Return how far one run raises the memory in use, its results included, and how long that run took.

    On a GPU this is the peak of torch's allocator. On a CPU it is the peak resident size of the process, which also
    sees what kernels allocate for themselves. It is None where the system cannot reset that peak.
    """
    contender.restore()
    restored = Contender(contender.run)
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.reset_peak_memory_stats(device)
        before, elapsed = module.memory_allocated(device), seconds(restored, device)
        return module.max_memory_allocated(device) - before, elapsed
    try:
        ctypes.CDLL(None).malloc_trim(0)  # reusing pages that malloc has kept would not raise the peak
        Path("/proc/self/clear_refs").write_text("5")
        before = _peak_resident_bytes()
    except (OSError, AttributeError, TypeError):
        return None, seconds(restored, device)
    elapsed = seconds(restored, device)
    return max(0, _peak_resident_bytes() - before), elapsed


def _peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def free_bytes(device: torch.device) -> int:
    """Return how much memory can still be allocated. On a CPU that is the least of the limits that the system shows."""
    if device.type != "cpu":
        return torch.get_device_module(device).mem_get_info(device)[0]
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path, pattern, unit in _MEMORY_LIMITS:
        with contextlib.suppress(OSError):
            limits += [unit * int(number) for number in re.findall(pattern, Path(path).read_text())]
    return min(limits)


class Bandwidth:
    """The memory bandwidth of PyTorch's simplest kernels, on buffers of `size` bytes.

    Each mix of reads and writes has its own figure. A CPU reads a cache line before it writes it, so an update in
    place reaches a higher rate than a copy. With a `clock`, the rates are those of device time.
    """

    def __init__(self, device: torch.device, size: int, clock: GpuClock | None = None) -> None:
        x, y = torch.ones((2, size // 4), device=device)
        probes: dict[str, tuple[int, list[Run]]] = {
            "read": (1, [x.sum, x.amax, lambda: x[: len(x) // 2].dot(x[len(x) // 2 :])]),
            "copy": (2, [lambda: y.copy_(x), lambda: torch.neg(x, out=y)]),
            "update": (2, [y.neg_]),
            "blend": (3, [lambda: y.add_(x)]),
        }
        self._device, self._clock = device, clock
        self._fastest = {
            mix: (passes * size, min(runs, key=self._median_seconds)) for mix, (passes, runs) in probes.items()
        }

    def rates(self) -> dict[str, float]:
        """Return the bytes per second of each mix."""
        return {mix: moved / self._median_seconds(run) for mix, (moved, run) in self._fastest.items()}

    def seconds_for(self, traffic: Mapping[str, int]) -> float:
        """Measure the bandwidth again, and return how long it would take to move these bytes."""
        probes = ((size, *self._fastest[mix]) for mix, size in traffic.items())
        return sum(size / moved * self._seconds(run) for size, moved, run in probes)

    def _median_seconds(self, run: Run) -> float:
        return statistics.median(self._seconds(run) for _ in range(_USUAL_ROUNDS))

    def _seconds(self, run: Run) -> float:
        return self._clock.split(run).device_seconds if self._clock else seconds(Contender(run), self._device)
