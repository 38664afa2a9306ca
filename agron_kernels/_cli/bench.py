"""`bench`: ours beside each peer, interleaved in one run."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import backend_for
from . import cases, machine, measure, output, plot, tables
from .cases import COMPILED, COMPILED_LIST, Kind, Row, Work
from .measure import Contender, Effort

_CPU_EFFORT = Effort(3.0, 25)  # on a shared machine, a median of 7 runs can be off by a factor of 3
_GPU_EFFORT = Effort(1.5)
_FEWEST_STREAMED = 1 << 20  # bytes. Below this, bandwidth bounds nothing, and a probe would only empty the caches


class Settings(NamedTuple):
    device: torch.device
    quick: bool = False
    compile_lists: bool = False

    def left_out(self, peer: str) -> str | None:
        """Why this run does without a peer."""
        if self.quick and peer.startswith(COMPILED):
            return "--quick compiles nothing"
        if peer == COMPILED_LIST and not self.compile_lists:
            return "each list takes minutes to compile, though it is often the fastest peer; --compile-lists adds it"
        return None


def run(ops: Sequence[str], settings: Settings, json_path: Path | None, plot_path: Path | None) -> int:
    out, device, start = output.console(), settings.device, time.perf_counter()
    rows = [row for row in cases.rows(settings.quick) if not ops or row.case.op.key in ops]
    bandwidth = measure.Bandwidth(device, (32 if settings.quick else 512) << 20)
    result: tables.Record = machine.describe() | {
        "device": device.type,
        "backend": backend_for(torch.empty(0, device=device)),
        "quick": settings.quick,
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
    if plot_path and not plot.save(result, plot_path):
        out.print(f"{plot_path} is not written: no row with peers ran.")
    return 1 if any(row["failure"] for row in result["rows"]) else 0


def measured(row: Row, settings: Settings, bandwidth: measure.Bandwidth) -> dict[str, Any]:
    """One row of the result. `ours` and each of `others` hold a median time and a peak extra memory."""
    target = row.target
    if target and row.kind is Kind.SPEED and settings.device.type != "cpu":
        target = min(target, 1.0)  # on a GPU the aim is to lose to nobody
    record = {"group": row.group, "kind": row.kind.value, **row.case.labels, "target": target, "failure": None}
    try:
        return record | _compare(row, settings, bandwidth)
    except Exception as error:  # running out of memory, say, must not cost the rows before and after
        return record | {"failure": output.describe_error(error)}
    finally:
        measure.start_afresh(settings.device)


def _compare(row: Row, settings: Settings, bandwidth: measure.Bandwidth) -> dict[str, Any]:
    device, once = settings.device, row.kind is Kind.MEMORY
    work = row.case.build(device)
    left_out: dict[str, str] = {}
    ours = _ready(work, work.ours(None), device, once)
    if row.baseline:
        baseline = row.baseline.build(device)
        name = "ordinary values" if row.baseline.size == row.case.size else row.baseline.size.label
        others = {name: _ready(baseline, baseline.ours(None), device, once)}
    elif once:
        others = {"eager": _ready(work, work.peers()["eager"](), device, once)}
    else:
        others, left_out = _peers(work, settings)

    contenders = [ours, *others.values()]
    peaks, first_times = zip(*(measure.peak_extra_bytes(contender, device) for contender in contenders), strict=True)
    effort = Effort() if settings.quick else _CPU_EFFORT if device.type == "cpu" else _GPU_EFFORT
    traffic, floors = work.traffic(), []

    def probe() -> None:  # in every round, since bandwidth drifts
        if sum(traffic.values()) >= _FEWEST_STREAMED:
            floors.append(bandwidth.seconds_for(traffic))

    times = [[t] for t in first_times] if once else measure.interleaved(contenders, device, effort, probe)
    mine, *theirs = (
        {"seconds": statistics.median(runs), "fastest": min(runs), "runs": len(runs), "peak_extra_bytes": peak}
        for runs, peak in zip(times, peaks, strict=True)
    )
    against, best = min(zip(others, theirs, strict=True), key=lambda item: item[1]["seconds"])
    return {
        "ratio": _ratio(row.kind, mine, best),
        "against": against,
        "ours": mine,
        "others": dict(zip(others, theirs, strict=True)),
        "left_out": left_out,
        "bytes": sum(traffic.values()) or None,
        "bandwidth_share": statistics.median(floors) / mine["seconds"] if floors else None,
    }


def _ready(work: Work, run: cases.Run, device: torch.device, cold: bool = False) -> Contender:
    """A contender that has compiled and allocated whatever it does only once."""
    contender = Contender(run, work.restore)
    if not cold:
        measure.seconds(contender, device)
    return contender


def _peers(work: Work, settings: Settings) -> tuple[dict[str, Contender], dict[str, str]]:
    """The peers that run, and the reason for each that does not."""
    ready, left_out = {}, {}
    for name, make in work.peers().items():
        if reason := settings.left_out(name):
            left_out[name] = reason
            continue
        try:
            ready[name] = _ready(work, make(), settings.device)
        except Exception as error:  # not installed, no compiler, out of memory
            left_out[name] = output.describe_error(error)
    if not ready:
        raise RuntimeError(f"no peer runs: {left_out}")
    return ready, left_out


def _ratio(kind: Kind, ours: dict[str, Any], other: dict[str, Any]) -> float | None:
    if kind is Kind.MEMORY:
        return ours["peak_extra_bytes"] / other["peak_extra_bytes"] if other["peak_extra_bytes"] else None
    return other["seconds"] / ours["seconds"] if kind is Kind.SPEED else ours["seconds"] / other["seconds"]
