"""Time the Triton kernels under other launch shapes on a GPU, and print the best.

    make gpu-tune
    make gpu-tune ARGS="--only step"

The kernels run on tensors of this tool's own, and nothing is changed: copy what it prints into
agron_kernels/_backends/triton/shapes.py. All cores first compile each candidate and check it against float64. Then the
candidates of one kernel take turns on the card, and are ranked by the geometric mean of their device times.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import itertools
import multiprocessing
import os
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch

from agron_kernels._backends.triton.shapes import SHAPES
from agron_kernels._cli import cases, commands, machine, measure, output, verify
from agron_kernels._cli.cases.table import Size
from agron_kernels._cli.gpu_clock import GpuClock

_WORTHWHILE = 0.98  # a candidate must take at most this share of the current time, or it may just be noise
_MOST_WORKERS = 16
_GPU_BYTES_PER_WORKER = 2 << 30

Candidate = Mapping[str, int]


class Sweep(NamedTuple):
    """Every combination of these fields of `Shapes`, timed on one op of `verify` at each of these sizes."""

    fields: Mapping[str, Sequence[int]]
    work: str
    dtype: torch.dtype
    sizes: Sequence[Size]
    checked_at: str | None = None  # the size of the `verify` case that uses the same kernels, if the op has several

    def candidates(self) -> list[Candidate]:
        """The current shapes come first."""
        current = {name: getattr(SHAPES, name) for name in self.fields}
        others = (dict(zip(self.fields, values, strict=True)) for values in itertools.product(*self.fields.values()))
        return [current, *(other for other in others if other != current)]

    def small_case(self) -> cases.Case:
        ours = (case for case in cases.CHECKS if (case.op.label, case.dtype) == (self.work, self.dtype))
        return next(case for case in ours if self.checked_at in (None, case.size.label))


def _logits(*shapes: tuple[int, int]) -> list[Size]:
    return [Size("{}x{}".format(*shape), [shape]) for shape in shapes]


_BF16, _FP32, _WARPS, _TILES = torch.bfloat16, torch.float32, (2, 4, 8), (1024, 2048, 4096)
_LISTS = [Size("64 of 2^22", [(1 << 22,)] * 64), Size("LoRA", [(16, 1024)] * 448)]
SWEEPS = {
    "narrow": Sweep(
        {"narrow_warps": _WARPS, "narrow_tile": _TILES}, "z-loss", _BF16, _logits((65536, 64), (32768, 1000)), "67x12"
    ),
    "wide": Sweep(
        {"wide_warps": (4, 8, 16), "wide_loads": (2, 4, 8)},
        "cross-entropy + z",
        _BF16,
        _logits((8192, 128256), (4096, 50257)),
        "4x9001",
    ),
    "programs": Sweep(
        {"wide_programs": (256, 512, 1024, 2048)},
        "cross-entropy + z",
        _BF16,
        _logits((32, 128256), (512, 128256)),
        "4x9001",
    ),
    "pair": Sweep({"pair_loads": (1, 2, 4)}, "distillation", _BF16, _logits((4096, 128256)), "4x9001"),
    "finish": Sweep(
        {"finish_warps": (1, 2, 4), "finish_tile": (256, 512, 2048)},
        "z-loss",
        _BF16,
        _logits((65536, 64), (32, 128256)),
        "67x12",
    ),
    "norm": Sweep({"norm_warps": _WARPS, "norm_tile": (2048, 4096, 8192)}, "norm", _BF16, _LISTS),
    "adjust": Sweep({"adjust_warps": _WARPS, "adjust_tile": _TILES}, "clip + noise", _FP32, _LISTS),
    "blend": Sweep({"blend_warps": _WARPS, "blend_tile": _TILES}, "EMA", _BF16, _LISTS),
    "step": Sweep({"step_warps": _WARPS, "step_tile": (512, 1024, 2048)}, "clip + AdamW + EMA", _BF16, _LISTS),
    "chunk": Sweep(
        {"chunk": (1 << 11, 1 << 12, 1 << 13, 1 << 14), "most_chunks": (1 << 12, 1 << 14, 1 << 16)},
        "clip + AdamW + EMA",
        _BF16,
        _LISTS,
    ),
}


@contextlib.contextmanager
def shaped(candidate: Candidate) -> Iterator[None]:
    before = dataclasses.asdict(SHAPES)
    vars(SHAPES).update(candidate)
    try:
        yield
    finally:
        vars(SHAPES).update(before)


def fault_of(name: str, candidate: Candidate, device: torch.device) -> str | None:
    """Why the kernels do not compile or are wrong under these shapes. None if they are right."""
    work = SWEEPS[name].small_case().build(device)
    with shaped(candidate):
        return verify.judge(work, lambda: work.ours("triton"))["failure"]


def _faults(names: Sequence[str], device: torch.device) -> dict[str, list[str | None]]:
    """`fault_of` each candidate, in parallel. That also fills Triton's cache on disk for the timings."""
    workers = min(os.cpu_count() or 1, _MOST_WORKERS)
    if device.type != "cpu":
        workers = max(1, min(workers, machine.memory(device) // _GPU_BYTES_PER_WORKER))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        jobs = {name: [pool.submit(fault_of, name, c, device) for c in SWEEPS[name].candidates()] for name in names}
        return {name: [job.result() for job in own] for name, own in jobs.items()}


def timed(sweep: Sweep, candidates: Sequence[Candidate], device: torch.device, clock: GpuClock) -> list[list[float]]:
    """The device seconds of each candidate at each size."""

    def under(candidate: Candidate, run: cases.Run) -> Any:
        with shaped(candidate):
            return run()

    by_size = []
    for size in sweep.sizes:
        work = sweep.small_case()._replace(size=size).build(device)
        run = work.ours("triton")
        contenders = [measure.Contender(functools.partial(under, c, run), work.restore) for c in candidates]
        for contender in contenders:
            measure.seconds(contender, device)
        by_size.append([split.device_seconds for split in measure.device_and_host(contenders, clock)])
        del work, run, contenders
        measure.start_afresh(device)
    return [list(own) for own in zip(*by_size, strict=True)]


def ranked(candidates: Sequence[Candidate], seconds: Sequence[Sequence[float]]) -> list[dict[str, Any]]:
    """The candidates with their time relative to the first one's, fastest first."""
    base = statistics.geometric_mean(seconds[0])
    records: list[dict[str, Any]] = [
        {"shapes": candidate, "seconds": own, "relative": statistics.geometric_mean(own) / base}
        for candidate, own in zip(candidates, seconds, strict=True)
    ]
    return sorted(records, key=lambda record: record["relative"])


def changes(rankings: Mapping[str, Sequence[Mapping[str, Any]]]) -> dict[str, int]:
    """The fields whose best value is clearly better than the current one."""
    winners = (ranking[0]["shapes"] for ranking in rankings.values() if ranking[0]["relative"] <= _WORTHWHILE)
    return {name: value for shapes in winners for name, value in shapes.items() if value != getattr(SHAPES, name)}


def _describe(candidate: Candidate) -> str:
    return ", ".join(f"{name}={value}" for name, value in candidate.items())


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", action="append", choices=SWEEPS, help="only this sweep; may be repeated")
    parser.add_argument("--json", type=commands.writable, metavar="FILE", help="also save all times")
    parser.add_argument("--rehearse", action="store_true", help="under `python -m ptxsim`: check, and time nothing")
    args = parser.parse_args(argv)
    device = machine.CPU if args.rehearse else machine.gpu()
    if device is None:
        print("torch sees no GPU, so nothing was tuned.")
        return 1

    print(machine.summary(described := machine.describe()))
    faults, rankings = _faults(args.only or list(SWEEPS), device), {}
    for name, own in faults.items():
        sweep, right = SWEEPS[name], []
        for candidate, fault in zip(sweep.candidates(), own, strict=True):
            if fault:
                print(f"{_describe(candidate)} is left out: {fault}")
            else:
                right.append(candidate)
        print(f"{name}: {len(right)} of {len(own)} candidates are right", flush=True)
        if args.rehearse or own[0]:
            continue
        rankings[name] = ranked(right, timed(sweep, right, device, GpuClock(device)))
        for record in rankings[name]:
            times = "; ".join(
                f"{s.label}: {t * 1e6:.0f} us" for s, t in zip(sweep.sizes, record["seconds"], strict=True)
            )
            print(f"  {record['relative']:.3f}  {_describe(record['shapes'])}  ({times})", flush=True)
        if args.json:  # after every sweep, so that a run that is cut short leaves what it has
            output.write_json(args.json, "gpu-tune", described | {"sweeps": rankings, "changes": changes(rankings)})
    if args.rehearse:
        print("This was a rehearsal: nothing was timed.")
    else:
        print(f"Set in shapes.py: {_describe(changes(rankings)) or 'nothing, as no other shape is clearly faster'}")
    return int(any(own[0] for own in faults.values()))


if __name__ == "__main__":
    sys.exit(main())
