"""The `bench` command, which times our ops and their baselines in turns. Its output calls a baseline a "peer"."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import backend_for
from . import cases, compare, machine, measure, model_rows, output, plot, tables, verify
from .cases import COMPILED, COMPILED_LIST, Kind, Row, Work
from .gpu_clock import GpuClock
from .measure import Contender, Effort
from .model_rows import ModelRun

_CPU_EFFORT = Effort(3.0, 25)  # on a shared machine, a median of 7 runs can be off by a factor of 3
_GPU_EFFORT = Effort(1.5)
# Work on fewer bytes than this is not limited by bandwidth, and measuring the bandwidth would only empty the caches.
_FEWEST_STREAMED = 1 << 20
_LARGE_GPU_BYTES = 70 << 30  # the baselines of `cases.gpu_rows` need most of an 80 GB card


class Settings(NamedTuple):
    device: torch.device
    quick: bool = False
    compile_lists: bool = False
    clock: GpuClock | None = None  # on a GPU, it measures device time and host time apart
    model: ModelRun | None = None  # its rows take the place of the usual ones

    def rows(self) -> list[Row]:
        if self.model:
            return self.model.rows()
        is_large_gpu = self.device.type != "cpu" and machine.memory(self.device) >= _LARGE_GPU_BYTES
        return cases.gpu_rows() if is_large_gpu and not self.quick else cases.rows(self.quick)

    def left_out(self, peer: str) -> str | None:
        """Return why this run leaves out a baseline, or None if it does not."""
        if self.model and peer.startswith(COMPILED):
            return "--model compiles nothing"
        if self.quick and peer.startswith(COMPILED):
            return "--quick compiles nothing"
        if peer == COMPILED_LIST and not self.compile_lists:
            return "each list takes minutes to compile, though it is often the fastest peer; --compile-lists adds it"
        return None


def run(
    ops: Sequence[str],
    settings: Settings,
    json_path: Path | None,
    plot_path: Path | None,
    earlier: compare.Earlier | None = None,
) -> int:
    out, device, start = output.console(), settings.device, time.perf_counter()
    rows = [row for row in settings.rows() if not ops or row.case.op.key in ops]
    probe_bytes = (32 if settings.quick else 512) << 20
    if settings.model:
        settings.model.refuse_what_does_not_fit(ops, max(0, measure.free_bytes(device) - 2 * probe_bytes))
    bandwidth = measure.Bandwidth(device, probe_bytes, settings.clock)
    result: tables.Record = machine.describe() | {
        "device": device.type,
        "backend": backend_for(torch.empty(0, device=device)),
        "quick": settings.quick,
        **({"model": settings.model.describe()} if settings.model else {}),
        "complete": False,
        "bandwidth": bandwidth.rates(),
        "rows": [],
    }
    out.print(tables.heading(result))
    with output.progress() as bar:
        task = bar.add_task("", total=len(rows))
        for done, row in enumerate(rows):
            bar.update(task, completed=done, description=str(row.case), refresh=True)
            if bar.disable:
                print(f"[{done + 1}/{len(rows)}] {row.case}", file=sys.stderr, flush=True)
            record = measured(row, settings, bandwidth)
            result["rows"].append(record | {"finished_after_seconds": round(time.perf_counter() - start, 1)})
            result["complete"] = done + 1 == len(rows)
            if json_path:  # after every row, so that a run that is cut short leaves what it has
                output.write_json(json_path, "bench", result)

    for sheet in tables.sheets(result):
        output.show(sheet, out)
    out.print("", *tables.notes(result), sep="\n")
    if earlier:
        output.show(compare.sheet(earlier, result), out)
        out.print(*map(output.printable, compare.notes(earlier, result)), sep="\n")
    if plot_path and not plot.save(result, plot_path):
        out.print(f"{plot_path} is not written: no row with peers ran.")
    return 1 if any(row["failure"] for row in result["rows"]) else 0


def measured(row: Row, settings: Settings, bandwidth: measure.Bandwidth) -> dict[str, Any]:
    """Measure one row of the result.

    `ours` and each of `others` hold the median wall time and the peak extra memory. On a GPU they also hold the fields
    of `gpu_clock.Split`.
    """
    target = row.target
    if target and row.kind is Kind.SPEED and settings.device.type != "cpu":
        target = min(target, 1.0)  # on a GPU the target is to match the fastest baseline
    record = {"group": row.group, "kind": row.kind.value, **row.case.labels, "target": target, "failure": None}
    if settings.device.type == "cpu":
        record |= {key: getattr(row, key) for key in ("uncompiled_target", "target_peer")}
    try:
        return record | _compare(row, settings, bandwidth)
    except Exception as error:  # a failure, such as running out of memory, must not lose the other rows
        return record | {"failure": output.describe_error(error)}
    finally:
        measure.start_afresh(settings.device)


def _compare(row: Row, settings: Settings, bandwidth: measure.Bandwidth) -> dict[str, Any]:
    device, once = settings.device, row.kind is Kind.MEMORY
    work = _built(row.case, settings)
    left_out: dict[str, str] = {}
    ours = _ready(work, work.ours(None), device, once)
    if row.baseline:
        baseline = _built(row.baseline, settings)
        name = row.baseline.op.label if row.baseline.size == row.case.size else row.baseline.size.label
        others = {name: _ready(baseline, baseline.ours(None), device, once)}
    elif once:
        others = {"eager": _ready(work, work.peers()["eager"](), device, once)}
    else:
        others, left_out = _peers(work, settings)

    contenders = [ours, *others.values()]
    peaks, first_times = zip(*(measure.peak_extra_bytes(contender, device) for contender in contenders), strict=True)
    effort = Effort() if settings.quick else _CPU_EFFORT if device.type == "cpu" else _GPU_EFFORT
    traffic, floors = work.traffic(), []

    def probe() -> None:  # runs in every round, because the bandwidth drifts
        if sum(traffic.values()) >= _FEWEST_STREAMED:
            floors.append(bandwidth.seconds_for(traffic))

    times = [[t] for t in first_times] if once else measure.interleaved(contenders, device, effort, probe)
    mine, *theirs = (
        {"seconds": statistics.median(runs), "fastest": min(runs), "runs": len(runs), "peak_extra_bytes": peak}
        for runs, peak in zip(times, peaks, strict=True)
    )
    if settings.clock and not once:
        for record, split in zip((mine, *theirs), measure.device_and_host(contenders, settings.clock), strict=True):
            record.update(split._asdict())
    against, best = min(zip(others, theirs, strict=True), key=lambda item: item[1]["seconds"])
    return {
        "ratio": _ratio(row.kind, mine, best),
        "against": against,
        "ours": mine,
        "others": dict(zip(others, theirs, strict=True)),
        "left_out": left_out,
        **({"errors": _errors(row.case, against, device)} if settings.model else {}),
        "state_bytes": work.state_bytes(),
        "bytes": sum(traffic.values()) or None,
        "bandwidth_share": statistics.median(floors) / tables.streaming_seconds(mine) if floors else None,
    }


def _errors(case: cases.Case, peer: str, device: torch.device) -> dict[str, float | None]:
    """Return the largest error of ours and of a baseline, as `verify` measures it, on a part of the case."""
    works = {name: model_rows.sample_of(case).build(device) for name in ("ours", "peer")}
    runs = {"ours": lambda: works["ours"].ours(None), "peer": works["peer"].peers()[peer]}
    return {name: verify.largest_error(verify.judge(work, runs[name])) for name, work in works.items()}


def _built(case: cases.Case, settings: Settings) -> Work:
    work = case.build(settings.device)
    if settings.clock:  # on a GPU, an op must upload new pointers whenever the gradients have moved
        work.let_gradients_move()
    return work


def _ready(work: Work, run: cases.Run, device: torch.device, cold: bool = False) -> Contender:
    """Make a contender. Unless it is to stay `cold`, it runs once, so that compiling is not timed."""
    contender = Contender(run, work.restore)
    if not cold:
        measure.seconds(contender, device)
    return contender


def _peers(work: Work, settings: Settings) -> tuple[dict[str, Contender], dict[str, str]]:
    """Return the baselines that run, and the reason for each that does not."""
    ready, left_out = {}, {}
    for name, make in work.peers().items():
        if reason := settings.left_out(name):
            left_out[name] = reason
            continue
        try:
            ready[name] = _ready(work, make(), settings.device)
        except Exception as error:  # it may not be installed, lack a compiler or run out of memory
            left_out[name] = output.describe_error(error)
    if not ready:
        raise RuntimeError(f"no peer runs: {left_out}")
    return ready, left_out


def _ratio(kind: Kind, ours: dict[str, Any], other: dict[str, Any]) -> float | None:
    if kind is Kind.MEMORY:
        return ours["peak_extra_bytes"] / other["peak_extra_bytes"] if other["peak_extra_bytes"] else None
    return other["seconds"] / ours["seconds"] if kind is Kind.SPEED else ours["seconds"] / other["seconds"]
