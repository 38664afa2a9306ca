"""Sets the rows of a benchmark beside those of an earlier result."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from . import output, reading, tables
from .output import Column, Sheet
from .reading import InputError
from .tables import Record

_KEY = ("kind", "work", "size", "dtype")
_DRIFT = 0.05  # between two runs of the command, which the spread within one run cannot show
_FEWEST_RUNS = 3  # for a spread
_MEMORY_NOISE = 4e6  # bytes; a huge page or two
_CAPTION = (
    "Change: our median time now against before. It is marked where it exceeds the noise, which is 5% plus twice the "
    "gap between median and fastest run in each result. Peer: the change of a baseline that both results have; if it "
    "moved alike, the machine has changed. Extra memory is marked where it moved by over 5% and 4 MB."
)


class Earlier(NamedTuple):
    path: Path
    result: Record
    rows: dict[tuple[str, ...], Record]


def load(path: Path) -> Earlier:
    """Read a result, and check every field that the comparison uses."""
    result = reading.json_object(path)
    if result.get("command") != "bench" or not isinstance(result.get("rows"), list):
        raise InputError(f"{path} is not a result of `bench --json`")
    if result.get("version") != output.VERSION:
        raise InputError(f"{path} has version {result.get('version')!r}, and this release reads {output.VERSION}")
    for number, row in enumerate(result["rows"], 1):
        if field := _bad_field(row):
            raise InputError(f'{path} is malformed: row {number} has no valid "{field}"')
    return Earlier(path, result, {_key(row): row for row in result["rows"]})


def _bad_field(row: Any) -> str | None:
    for key in _KEY:
        if not isinstance(row, dict) or not isinstance(row.get(key), str):
            return key
    if row.get("failure"):
        return None
    if not isinstance(ours := row.get("ours"), dict):
        return "ours"
    for key in ("seconds", "fastest", "runs"):
        if not _is_positive(ours.get(key)):
            return key
    if (peak := ours.get("peak_extra_bytes")) not in (None, 0) and not _is_positive(peak):
        return "peak_extra_bytes"
    others = row.get("others")
    is_timed = isinstance(others, dict) and all(
        isinstance(p, dict) and _is_positive(p.get("seconds")) for p in others.values()
    )
    return None if is_timed else "others"


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 1e18


def _key(row: Record) -> tuple[str, ...]:
    return tuple(row[key] for key in _KEY)


def sheet(earlier: Earlier, result: Record) -> Sheet:
    columns = [Column("work"), Column("size")]
    columns += [Column(header, True) for header in ("before, ms", "now, ms", "change")]
    columns += [Column(header, True, 100) for header in ("noise", "peer")]
    columns += [Column(header, True, 120) for header in ("before, MB", "now, MB")]
    cells = [[tables.label(row), row["size"], *_cells(earlier.rows.get(_key(row)), row)] for row in result["rows"]]
    return Sheet(f"Beside {earlier.path}", [*columns, Column("verdict")], cells, _CAPTION)


def _cells(old: Record | None, new: Record) -> list[str]:
    sides = [None if row is None or row.get("failure") else row["ours"] for row in (old, new)]
    times = [tables.milliseconds(side) if side else "-" for side in sides]
    sizes = [tables.megabytes(side) if side else "-" for side in sides]
    before, now = sides
    if old is None or before is None or now is None:
        verdict = "fails now" if now is None else "new" if old is None else "failed before"
        return [*times, "-", "-", "-", *sizes, verdict]
    ratio, noise, marks = now["seconds"] / before["seconds"], _noise(before, now), []
    if noise is not None and max(ratio, 1 / ratio) > 1 + noise:
        marks.append("slower" if ratio > 1 else "faster")
    peaks = before.get("peak_extra_bytes"), now["peak_extra_bytes"]
    if None not in peaks and abs(peaks[1] - peaks[0]) > max(_MEMORY_NOISE, _DRIFT * peaks[0]):
        marks.append("more memory" if peaks[1] > peaks[0] else "less memory")
    shown_noise = "-" if noise is None else f"{noise:.0%}"
    return [*times, f"{ratio - 1:+.0%}", shown_noise, _peer_change(old, new), *sizes, ", ".join(marks)]


def _noise(*timings: Record) -> float | None:
    if any(timing["runs"] < _FEWEST_RUNS for timing in timings):
        return None
    return _DRIFT + 2 * sum(max(0.0, 1 - timing["fastest"] / timing["seconds"]) for timing in timings)


def _peer_change(old: Record, new: Record) -> str:
    shared = [(peer["seconds"], name) for name, peer in new["others"].items() if name in old["others"]]
    if not shared:
        return "-"
    seconds, name = min(shared)
    return f"{seconds / old['others'][name]['seconds'] - 1:+.0%}"


def notes(earlier: Earlier, result: Record) -> list[str]:
    """Return lines that say how the two runs differ in their setting and their rows."""
    before, now = _setting(earlier.result), _setting(result)
    changes = [f"{key} was {before[key]} and is {now[key]}" for key in now if before.get(key, now[key]) != now[key]]
    lines = [f"Since the earlier result: {'; '.join(changes)}."] if changes else []
    shared = earlier.rows.keys() & set(map(_key, result["rows"]))
    if not shared:
        lines.append("The two results have no row in common. Pass the options that the earlier run had.")
    elif missing := len(earlier.rows) - len(shared):
        lines.append(f"{missing} of the {len(earlier.rows)} earlier rows did not run this time.")
    return lines


def _setting(result: Record) -> Record:
    setting: Record = {key: result[key] for key in ("device", "backend", "quick") if key in result}
    for part in ("machine", "versions"):
        setting |= result[part] if isinstance(result.get(part), dict) else {}
    return setting
