"""Clocks and gauges: time, peak memory and memory bandwidth."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from .cases import Run

_FEWEST_ROUNDS, _USUAL_ROUNDS, _MOST_ROUNDS = 3, 7, 300
_SLOW_SECONDS = 1.0
_OUT_OF_THE_RACE = 1.5


class Effort(NamedTuple):
    """A race ends once it has had both."""

    seconds: float = 0.0
    rounds: int = _USUAL_ROUNDS  # fewer if a run takes over a second


class Contender(NamedTuple):
    run: Run
    restore: Callable[[], None] = lambda: None


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def start_afresh(device: torch.device) -> None:
    """Let go of the last case's memory, and of its compiled code: torch keeps only eight versions of a function."""
    torch.compiler.reset()
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def seconds(contender: Contender, device: torch.device) -> float:
    """The wall time of one run, from an idle device until it is idle again, so the host's share counts."""
    contender.restore()
    synchronize(device)
    start = time.perf_counter()
    result = contender.run()
    synchronize(device)
    elapsed = time.perf_counter() - start
    del result  # only now: unmapping a gradient is not part of making it
    return elapsed


def interleaved(
    contenders: Sequence[Contender], device: torch.device, effort: Effort, each_round: Run = lambda: None
) -> list[list[float]]:
    """Times of each contender, taken in turns so that a drift of the machine hits all alike.

    The first is ours. The others stop early once they are far behind the best of them, which leaves the time to
    those that decide the ratio.
    """
    times: list[list[float]] = [[] for _ in contenders]
    racing, deadline = list(range(len(contenders))), time.perf_counter() + effort.seconds
    with _no_collection():
        for done in range(1, _MOST_ROUNDS + 1):
            for i in racing if done % 2 else reversed(racing):  # nobody always follows the same neighbour
                times[i].append(seconds(contenders[i], device))
            each_round()
            limit = _OUT_OF_THE_RACE * min(map(statistics.median, times[1:]))
            if done < _FEWEST_ROUNDS:  # one run tells enough only if it is a long one
                limit = max(limit, _SLOW_SECONDS)
            racing = [i for i in racing if i == 0 or min(times[i]) <= limit]
            enough = _FEWEST_ROUNDS if min(times[0]) > _SLOW_SECONDS else effort.rounds
            if done >= enough and time.perf_counter() > deadline:
                break
    return times


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def peak_extra_bytes(contender: Contender, device: torch.device) -> tuple[int | None, float]:
    """How far one run raises the memory in use, its results included, and how long that run took.

    On a GPU this is the peak of torch's allocator. On a CPU it is the peak resident size of the process, which also
    sees what kernels allocate for themselves; None where the system cannot reset that.
    """
    contender.restore()
    restored = Contender(contender.run)
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.reset_peak_memory_stats(device)
        before, elapsed = module.memory_allocated(device), seconds(restored, device)
        return module.max_memory_allocated(device) - before, elapsed
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or freed pages that malloc has kept would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")
        before = _peak_resident_bytes()
    except (OSError, AttributeError, TypeError):
        return None, seconds(restored, device)
    elapsed = seconds(restored, device)
    return max(0, _peak_resident_bytes() - before), elapsed


def _peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


class Bandwidth:
    """What the simplest kernels make of the memory, on buffers of `size` bytes and for each mix of reads and writes.

    One figure would not do: a CPU reads a line before it writes it, so updating in place moves more than copying.
    """

    def __init__(self, device: torch.device, size: int) -> None:
        x, y = torch.ones((2, size // 4), device=device)
        probes: dict[str, tuple[int, list[Run]]] = {
            "read": (1, [x.sum, x.amax, lambda: x[: len(x) // 2].dot(x[len(x) // 2 :])]),
            "copy": (2, [lambda: y.copy_(x), lambda: torch.neg(x, out=y)]),
            "update": (2, [y.neg_]),
            "blend": (3, [lambda: y.add_(x)]),
        }
        self._device = device
        self._fastest = {
            mix: (passes * size, min(runs, key=self._median_seconds)) for mix, (passes, runs) in probes.items()
        }

    def rates(self) -> dict[str, float]:
        """Bytes a second."""
        return {mix: moved / self._median_seconds(run) for mix, (moved, run) in self._fastest.items()}

    def seconds_for(self, traffic: Mapping[str, int]) -> float:
        """How long these bytes take just now."""
        probes = ((size, *self._fastest[mix]) for mix, size in traffic.items())
        return sum(size / moved * seconds(Contender(run), self._device) for size, moved, run in probes)

    def _median_seconds(self, run: Run) -> float:
        return statistics.median(seconds(Contender(run), self._device) for _ in range(_USUAL_ROUNDS))
