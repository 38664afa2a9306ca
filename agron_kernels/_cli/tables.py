"""Turns a benchmark's result into tables. It reads only what the JSON file holds, so a saved run can be shown again."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from . import machine
from .cases import COMPILED, Kind
from .output import Column, Sheet, printable

Record = dict[str, Any]

_WORK = [Column("work"), Column("size")]
_MODEL = (
    "Model: {name}. {weights:,} weights in {tensors} tensors, hidden size {features}, {classes} classes; "
    "{tokens} tokens in {dtype}."
)
_CAPTIONS = {
    Kind.SPEED: "Ratio: the fastest peer's median time over ours.",
    Kind.CONTRAST: "Ratio: our median time over ours on the baseline.",
    Kind.MEMORY: "Ratio: our peak extra memory over that of the unfused loss. One run each.",
}


def heading(result: Record) -> str:
    rates = ", ".join(f"{mix} {rate / 1e9:.1f}" for mix, rate in result["bandwidth"].items())
    backend = f"Back end: {result['backend']} on {result['device']}."
    lines = [f"{machine.summary(result)}.", f"{backend} Memory bandwidth in GB/s: {rates}."]
    if model := result.get("model"):
        lines.append(printable(_MODEL.format(**model)))
    return "\n".join(lines)


def finished(result: Record, kind: Kind) -> list[Record]:
    return [row for row in result["rows"] if row["kind"] == kind and not row["failure"]]


def label(row: Record) -> str:
    return row["work"] if row["dtype"] == "fp32" else f"{row['work']}, {row['dtype']}"


def uncompiled_ratio(row: Record) -> float | None:
    times = [peer["seconds"] for name, peer in row["others"].items() if not name.startswith(COMPILED)]
    return min(times) / row["ours"]["seconds"] if times else None


def streaming_seconds(contender: Record) -> float:
    """Return the time that bandwidth is measured against: device time on a GPU, and wall time on a CPU."""
    return contender["device_seconds" if "device_seconds" in contender else "seconds"]


def sheets(result: Record) -> list[Sheet]:
    made, against_peers = [], _time_and_memory if "model" in result else _speed
    for kind, make in ((Kind.SPEED, against_peers), (Kind.CONTRAST, _contrast), (Kind.MEMORY, _contrast)):
        groups = defaultdict(list)
        for row in finished(result, kind):
            groups[row["group"]].append(row)
        made += [make(title, rows) for title, rows in groups.items()]
    if speed := finished(result, Kind.SPEED):
        if split := [row for row in speed if "device_seconds" in row["ours"]]:
            made.append(_device_and_host(split))
        if stateful := [row for row in speed if row.get("state_bytes")]:
            made.append(_state(stateful))
        made += [_peers(speed)] if "model" in result else [_traffic(speed), _peers(speed)]
    return made


def notes(result: Record) -> list[str]:
    """Return lines that say what failed, what was left out and where a peer is faster."""
    lines = [f"FAILED: {label(row)}, {row['size']}: {row['failure']}" for row in result["rows"] if row["failure"]]
    left_out = {item: None for row in result["rows"] for item in row.get("left_out", {}).items()}
    lines += [f'Left out: "{peer}": {reason}.' for peer, reason in left_out]
    if result["quick"] and "model" not in result:
        lines.append("Quick sizes fit the cache and are timed briefly, so they say little about real ones.")
    if not result["complete"]:
        lines.append("This run was cut short.")
    if ratios := [row["ratio"] for row in finished(result, Kind.SPEED)]:
        lines.append(f"A peer is faster in {sum(ratio < 1 for ratio in ratios)} of {len(ratios)} rows.")
    return lines


def _numbers(*headers: str, needs_width: int = 0) -> list[Column]:
    return [Column(header, True, needs_width) for header in headers]


def _speed(title: str, rows: list[Record]) -> Sheet:
    columns = [
        *_WORK,
        *_numbers("ours, ms", "peer, ms", "ratio"),
        Column("fastest peer", needs_width=100),
        *_numbers("ratio, no compile", needs_width=120),
    ]
    cells = [[*_times(row), _times_as(row["ratio"]), row["against"], _times_as(uncompiled_ratio(row))] for row in rows]
    return Sheet(title, columns, cells, _CAPTIONS[Kind.SPEED])


def _time_and_memory(title: str, rows: list[Record]) -> Sheet:
    columns = [
        *_WORK,
        *_numbers("ours, ms", "peer, ms", "ratio", "ours, MB", "peer, MB", "ours, error", "peer, error"),
        Column("fastest peer", needs_width=140),
    ]
    cells = []
    for row in rows:
        errors = [row.get("errors", {}).get(name) for name in ("ours", "peer")]
        figures = megabytes(row["ours"]), megabytes(_other(row)), *("-" if e is None else f"{e:.0e}" for e in errors)
        cells.append([*_times(row), _times_as(row["ratio"]), *figures, row["against"]])
    caption = (
        "Ratio: the fastest peer's median time over ours. MB: the peak memory of one run above its inputs. Error: the "
        "largest of any output against float64, over that output's largest value or update, on a part of the inputs."
    )
    return Sheet(title, columns, cells, caption)


def _contrast(title: str, rows: list[Record]) -> Sheet:
    columns = [
        *_WORK,
        *_numbers("ms", "base, ms", "ratio"),
        *_numbers("extra MB", "base, MB", needs_width=0 if rows[0]["kind"] == Kind.MEMORY else 100),
        Column("baseline", needs_width=120),
    ]
    cells = [
        [*_times(row), _times_as(row["ratio"]), megabytes(row["ours"]), megabytes(_other(row)), row["against"]]
        for row in rows
    ]
    return Sheet(title, columns, cells, _CAPTIONS[Kind(rows[0]["kind"])])


def _device_and_host(rows: list[Record]) -> Sheet:
    columns = [*_WORK, Column("variant"), *_numbers("device, ms", "host, ms", "device ratio", "host ratio")]
    cells = []
    for row in rows:
        ours = row["ours"]
        cells.append([label(row), row["size"], "ours", *_split(ours), "", ""])
        for name, peer in row["others"].items():
            ratios = (_times_as(peer[key] / ours[key]) for key in ("device_seconds", "host_seconds"))
            cells.append(["", "", name, *_split(peer), *ratios])
    caption = (
        "Device: the time between two events, with a cold L2 cache and the whole run queued in advance. Host: the time "
        "until the call returns. Ratio: the peer's time over ours. *: the run has a host sync or too many launches to "
        "queue in advance, so its device time may include waiting for the host."
    )
    return Sheet("Device and host time", columns, cells, caption)


def _split(contender: Record) -> list[str]:
    device, host = (_figure(contender[key] * 1e3) for key in ("device_seconds", "host_seconds"))
    return [device + "*" * contender["device_waited"], host]


def _traffic(rows: list[Record]) -> Sheet:
    columns = [
        *_WORK,
        *_numbers("fewest MB", "GB/s", "share"),
        *_numbers("ratio at 100%", needs_width=110),
        *_numbers("extra MB"),
        *_numbers("peer's MB", needs_width=90),
    ]
    cells = []
    for row in rows:
        moved = ["-"] * 4
        if share := row["bandwidth_share"]:
            size, seconds = row["bytes"], streaming_seconds(row["ours"])
            ratio = min(map(streaming_seconds, row["others"].values())) / seconds
            moved = [_figure(size / 1e6), _figure(size / seconds / 1e9), f"{share:.0%}", _times_as(ratio / share)]
        cells.append([label(row), row["size"], *moved, megabytes(row["ours"]), megabytes(_other(row))])
    caption = (
        "GB/s: the fewest bytes that can do the work, over our time. Share: how long those bytes take at the measured "
        "bandwidth for the same mix of reads and writes, over our time. It passes 100% where the cache helps, or where "
        "we stream better than the probe. Ratio at 100%: the speed-up of an op that ran at just that bandwidth. "
        "Extra: the peak memory of one run above its inputs, results included, for us and for the fastest peer."
    )
    if any("device_seconds" in row["ours"] for row in rows):
        caption += " All times here are device times."
    return Sheet("Bandwidth and memory", columns, cells, caption)


def _state(rows: list[Record]) -> Sheet:
    cells = []
    for row in rows:
        sizes = dict(row["state_bytes"])
        cells.append([label(row), row["size"], _figure(sizes.pop("ours")), _figure(min(sizes.values()))])
    caption = "Bytes for each weight, without any EMA. PyTorch keeps no master weight of a 16-bit parameter."
    return Sheet("Optimizer state", [*_WORK, *_numbers("ours", "PyTorch")], cells, caption)


def _peers(rows: list[Record]) -> Sheet:
    cells = [
        [label(row), row["size"], "; ".join(f"{name} {milliseconds(peer)}" for name, peer in row["others"].items())]
        for row in rows
    ]
    return Sheet("Every peer", [*_WORK, Column("median ms")], cells)


def _other(row: Record) -> Record:
    return row["others"][row["against"]]


def _times(row: Record) -> list[str]:
    return [label(row), row["size"], milliseconds(row["ours"]), milliseconds(_other(row))]


def _figure(value: float) -> str:
    """Format a number with about three digits and no exponent."""
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"


def milliseconds(contender: Record) -> str:
    return _figure(contender["seconds"] * 1e3)


def megabytes(contender: Record) -> str:
    return "-" if (size := contender.get("peak_extra_bytes")) is None else f"{size / 1e6:.0f}"


def _times_as(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"
