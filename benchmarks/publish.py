"""Write the figures of benchmarks/results into the README and docs/performance.md. It measures nothing.

    python benchmarks/publish.py

A page marks each place with `<!-- name -->` and `<!-- /name -->`. A test fails while a page and the results differ.
"""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from agron_kernels._cli import machine, plot, tables
from agron_kernels._cli.cases import Kind
from agron_kernels._cli.tables import Record

ROOT = Path(__file__).resolve().parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md")

# The README's rows: the label and the size of a row of the benchmark, and what it is called there.
HEADLINES = {
    ("cross-entropy + z", "1024x50257"): "cross-entropy with z-loss, 1024 x 50257",
    ("logprob + entropy", "1024x50257"): "log-probabilities with entropy, 1024 x 50257",
    ("distillation", "1024x50257"): "distillation, 1024 x 50257",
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
    (memory,) = tables.finished(cpu, Kind.MEMORY)
    return (
        table((f"speed-up on {cpu['machine']['threads']} cores, {cpu['machine']['cpu']}", "over PyTorch's best",
               "over its best without `torch.compile`"), cells)
        + f"\n\nOn {memory['size'].split('x')[0]} tokens, `linear_cross_entropy` needs {memory['ratio']:.0%} of the "
        "unfused loss's memory."
    )  # fmt: skip


def speed(cpu: Record) -> str:
    rows = tables.finished(cpu, Kind.SPEED)
    cells = [
        (
            tables.label(row),
            row["size"],
            tables.milliseconds(row["ours"]),
            f"{row['ratio']:.2f}x",
            row["against"],
            f"{tables.uncompiled_ratio(row):.2f}x",
            f"{row['bandwidth_share']:.0%}" if row["bandwidth_share"] else "-",
            tables.target(row),
        )
        for row in rows
    ]
    headers = "work", "size", "ms", "ratio", "fastest peer", "no compile", "bandwidth", "target"
    verdicts = [verdict for row in rows if (verdict := tables.met(row)) is not None]
    at_limit = sum(tables.target(row).endswith("limit") for row in rows)
    lost = "; ".join(f"{tables.label(row)} on {row['size']}" for row in rows if row["ratio"] < 1) or "none"
    summary = f"{sum(verdicts)} of these {len(verdicts)} targets are met, {at_limit} of them by the memory's limit. "
    summary += f"**Rows in which a peer is faster:** {lost}."
    return f"{tables.heading(cpu)}\n\n{textwrap.fill(summary, 120, break_on_hyphens=False)}\n\n{table(headers, cells)}"


def contrasts(cpu: Record) -> str:
    lines, every = [], tables.finished(cpu, Kind.CONTRAST)
    for group in dict.fromkeys(row["group"] for row in every):
        rows = [row for row in every if row["group"] == group]
        ratios = [row["ratio"] for row in rows]
        misses = [f"{tables.label(r)} on {r['size']} ({r['ratio']:.2f}x)" for r in rows if not tables.met(r)]
        line = f"- **{group}:** {min(ratios):.2f} to {max(ratios):.2f} times the time in {len(rows)} rows, "
        line += f"where the limit is {rows[0]['target']:g}. Misses: {'; '.join(misses) or 'none'}."
        lines.append(textwrap.fill(line, 120, break_on_hyphens=False, subsequent_indent="  "))
    return "\n".join(lines)


def peak_memory(cpu: Record) -> str:
    (row,) = tables.finished(cpu, Kind.MEMORY)
    return (
        f"At {row['size']}, the linear form peaks at {tables.megabytes(row['ours'])} MB and the unfused loss at "
        f"{tables.megabytes(row['others']['eager'])} MB. That is {row['ratio']:.0%}; the target is {row['target']:.0%}."
    )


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
    def against(row: Record, key: str) -> str:
        return f"{row[key]:.0f} ({row['limits'][key]})" + " miss" * (row[key] > row["limits"][key])

    cells = [(row["work"], against(row, "launches"), against(row, "units")) for row in costs["rows"]]
    eager = " and ".join(f"{units:.0f} units for {name}" for name, units in costs["eager_units"].items())
    headers = "work", "launches (limit)", "units (limit)"
    return f"{machine.summary(costs)}.\nEager PyTorch takes {eager}.\n\n{table(headers, cells)}"


def updated(page: Path) -> str:
    cpu = result("cpu")
    parts = {make.__name__: make(cpu) for make in (headlines, speed, contrasts, peak_memory)}
    parts |= {"counts": counts(result("gpu_counts")), "host": host(result("host_cost"))}
    return re.sub(
        r"<!-- (\w+) -->.*?<!-- /\1 -->",
        lambda place: f"<!-- {place[1]} -->\n{parts[place[1]]}\n<!-- /{place[1]} -->",
        page.read_text(encoding="utf-8"),
        flags=re.S,
    )


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(updated(page), encoding="utf-8")
    plot.save(result("cpu"), ROOT / "docs" / "speed.png")
