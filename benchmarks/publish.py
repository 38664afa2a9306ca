"""Write the figures of benchmarks/results into the pages that show them. It measures nothing.

    python benchmarks/publish.py

A page marks each place with `<!-- name -->` and `<!-- /name -->`. A test fails while a page and the results differ.
"""

from __future__ import annotations

import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from agron_kernels._cli import machine, tables
from agron_kernels._cli.cases import Kind
from agron_kernels._cli.tables import Record

ROOT = Path(__file__).resolve().parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md", ROOT / "benchmarks" / "README.md")

# The README's rows: the label and the size of a row of the benchmark, and what it is called there.
HEADLINES = {
    ("cross-entropy + z", "1024x50257"): "cross-entropy with z-loss, 1024 x 50257",
    ("logprob + entropy", "1024x50257"): "log-probabilities with entropy, 1024 x 50257",
    ("distillation", "1024x50257"): "distillation, 1024 x 50257",
    ("linear + logprob", "1024x576x50257"): "the output layer with log-probabilities (bound by its products)",
    ("clip + noise", "GPT-2"): "clip with noise, GPT-2's gradients",
    ("clip + AdamW + EMA", "GPT-2"): "clip, AdamW and EMA, GPT-2 (bound by memory)",
    ("clip + AdamW + EMA", "LoRA"): "the same on 448 LoRA tensors",
}


def result(name: str) -> Record:
    return json.loads((ROOT / "benchmarks" / "results" / f"{name}.json").read_text(encoding="utf-8"))


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in (headers, ["---"] * len(headers), *rows))


def headlines(cpu: Record) -> str:
    rows = {(tables.label(row), row["size"]): row for row in tables.finished(cpu, Kind.SPEED)}
    cells = [
        (name, f"{rows[key]['ratio']:.1f}x", f"{tables.uncompiled_ratio(rows[key]):.1f}x")
        for key, name in HEADLINES.items()
    ]
    machine_name = f"speed-up on {cpu['machine']['threads']} cores, {cpu['machine']['cpu']}"
    return table((machine_name, "over PyTorch's best", "over its best without `torch.compile`"), cells)


def wrapped(text: str, **options: Any) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False, **options)


def speed(cpu: Record) -> str:
    """A line for each work, with its sizes side by side."""
    rows, by_work = tables.finished(cpu, Kind.SPEED), defaultdict(list)
    for row in rows:
        best, uncompiled = f"{row['ratio']:.2f}x", f"{tables.uncompiled_ratio(row):.2f}x"
        ratios = (f"**{best}**" if row["ratio"] < 1 else best) + f" ({uncompiled})" * (uncompiled != best)
        by_work[tables.label(row)].append(f"{row['size'].replace(' ', '&nbsp;')}: {ratios}")
    cells = [(work, "; ".join(sizes)) for work, sizes in by_work.items()]
    return f"{machine.summary(cpu)}.\n\n{table(('work', 'size: speed-up'), cells)}"


def judged_ratio(row: Record) -> float | None:
    """The ratio that a row's target speaks of, or None if its baseline did not run."""
    if name := row.get("target_peer"):
        return row["others"][name]["seconds"] / row["ours"]["seconds"] if name in row["others"] else None
    return tables.uncompiled_ratio(row) if row.get("uncompiled_target") else row["ratio"]


def met(row: Record) -> bool | None:
    if row["target"] is None or (ratio := judged_ratio(row)) is None:
        return None
    return ratio >= row["target"] if row["kind"] == Kind.SPEED else ratio <= row["target"]


def target(row: Record) -> str:
    if row["target"] is None:
        return "-"
    text, ratio = f"{row['target']:g}x{'*' * row.get('uncompiled_target', 0)}", judged_ratio(row)
    if name := row.get("target_peer"):
        text += f" {name} ({'-' if ratio is None else f'{ratio:.2f}x'})"
    return text + " miss" * (met(row) is False)


def targets(cpu: Record) -> str:
    cells = [
        (
            tables.label(row),
            row["size"],
            tables.milliseconds(row["ours"]),
            f"{row['ratio']:.2f}x",
            row["against"],
            f"{tables.uncompiled_ratio(row):.2f}x",
            f"{row['bandwidth_share']:.0%}" if row["bandwidth_share"] else "-",
            target(row),
        )
        for row in tables.finished(cpu, Kind.SPEED)
    ]
    headers = "work", "size", "ms", "ratio", "fastest peer", "no compile", "bandwidth", "target"
    return f"{tables.heading(cpu)}\n\n{table(headers, cells)}"


def contrasts(cpu: Record) -> str:
    lines, every = [], [*tables.finished(cpu, Kind.CONTRAST), *tables.finished(cpu, Kind.MEMORY)]
    for group in dict.fromkeys(row["group"] for row in every):
        rows = [row for row in every if row["group"] == group]
        ends = dict.fromkeys(f"{end(row['ratio'] for row in rows):.2f}" for end in (min, max))
        misses = [f"{tables.label(r)} on {r['size']} ({r['ratio']:.2f}x)" for r in rows if not met(r)]
        line = f"- **{group}:** {' to '.join(ends)} times the baseline's, where the limit is {rows[0]['target']:g}. "
        lines.append(wrapped(f"{line}Misses: {'; '.join(misses) or 'none'}.", subsequent_indent="  "))
    return "\n".join(lines)


def head_memory(counted: Record) -> str:
    rows = counted["head_memory"]
    cells = [
        ("x".join(map(str, r["shape"])), *(f"{size / 1e9:.2f}" for size in r["peak_bytes"].values())) for r in rows
    ]
    return table(("tokens x hidden size x classes", *rows[0]["peak_bytes"]), cells)


def head_error(measured: Record) -> str:
    cells = [
        (name, f"{own['logprob']:.1g}", f"{own['gradients']:.2%}", f"{own['distillation_gradients']:.2%}")
        for name, own in measured["errors"].items()
    ]
    divergence = next(iter(measured["errors"].values()))["divergence"]
    near = f"distillation's gradients, at a divergence of {divergence:.1g}"
    return table((f"`{measured['model']}`", "worst log-probability", "gradients", near), cells)


def counts(counted: Record) -> str:
    cells = [
        (
            row["name"],
            f"{row['bytes']:.1f} ({row['floor']})",
            f"{row['wide_share']:.0%}",
            f"{row['instructions'] / row['floor']:.1f}" + " miss" * (row["instructions"] > 8 * row["floor"]),
            f"{row['launches']} + {len(row['torch_kernels'])}",
            row["spill_bytes"],
        )
        for row in counted["counts"]
    ]
    headers = "bytes an element (floor)", "in 16-byte accesses", "instructions a byte", "launches, ours + PyTorch's"
    return table((f"{counted['arch']}, Triton {counted['triton']}", *headers, "spilled bytes"), cells)


def host(costs: Record) -> str:
    cells = [(row["work"], row["launches"], f"{row['units']:.0f}") for row in costs["rows"]]
    eager = " and ".join(f"{units:.0f} units for {name}" for name, units in costs["eager_units"].items())
    headers = "work", "launches", "units"
    return f"{machine.summary(costs)}.\nEager PyTorch takes {eager}.\n\n{table(headers, cells)}"


def updated(page: Path) -> str:
    cpu = result("cpu")
    parts = {make.__name__: make(cpu) for make in (headlines, speed, targets, contrasts)}
    parts |= {make.__name__: make(result("gpu_counts")) for make in (counts, head_memory)}
    parts |= {"host": host(result("host_cost")), "head_error": head_error(result("head_error"))}
    return re.sub(
        r"<!-- (\w+) -->.*?<!-- /\1 -->",
        lambda place: f"<!-- {place[1]} -->\n{parts[place[1]]}\n<!-- /{place[1]} -->",
        page.read_text(encoding="utf-8"),
        flags=re.S,
    )


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(updated(page), encoding="utf-8")
