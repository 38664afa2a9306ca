"""Print what the Triton kernels cost, as ptxsim counts it on their sm_90 PTX. Needs no GPU.

    python benchmarks/gpu_counts.py [--json FILE]

These are counts, not times. They are exact, so the tests hold the same cases to the limits shown in brackets.
"""

from __future__ import annotations

import argparse
import importlib
import json
import sys
from pathlib import Path
from typing import Any

import torch
import triton
from rich import box
from rich.console import Console
from rich.table import Table

ROOT = Path(__file__).resolve().parents[1]
ARCH = 90
VERSION = 1  # of the JSON file's layout


def measure() -> list[dict[str, Any]]:
    sys.path[:0] = [str(ROOT), str(ROOT / "tests"), str(ROOT / "tests" / "triton_backend")]
    importlib.import_module("ptxsim").install(ARCH)
    counts = importlib.import_module("triton_counts")
    results = []
    for case in counts.CASES:
        measured = {k: round(v, 3) if isinstance(v, float) else v for k, v in counts.count(case)._asdict().items()}
        limits = {key: getattr(case, key) for key in ("launches", "instructions", "torch_kernels")}
        results.append({"name": case.name, "floor": case.floor, **measured, "limits": limits})
    return results


def head_memory() -> list[dict[str, Any]]:
    counts = importlib.import_module("head_counts")
    return [
        {"shape": shape, "peak_bytes": {name: counts.count(loss, shape).peak for name, loss in counts.VARIANTS.items()}}
        for shape in counts.SHAPES
    ]


def render(results: list[dict[str, Any]]) -> Table:
    table = Table("work", title=f"Counts for sm_{ARCH}, Triton {triton.__version__}", box=box.MARKDOWN)
    per_element = ("bytes an element (floor)", "in 16-byte accesses", "PTX instructions an element")
    for header in (*per_element, "launches", "PyTorch kernels", "registers", "spilled bytes"):
        table.add_column(header, justify="right")
    for row in results:
        limits = row["limits"]
        table.add_row(
            row["name"],
            f"{row['bytes']:.2f} ({row['floor']})",
            f"{row['wide_share']:.1%}",
            f"{row['instructions']:.1f} ({limits['instructions']})",
            f"{row['launches']} ({limits['launches']})",
            f"{len(row['torch_kernels'])} ({limits['torch_kernels']})",
            str(row["registers"]),
            str(row["spill_bytes"]),
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the counts")
    path = parser.parse_args().json
    results = measure()
    Console(width=None if sys.stdout.isatty() else 200).print(render(results))
    if path:
        setup = {"version": VERSION, "arch": f"sm_{ARCH}", "triton": triton.__version__, "torch": torch.__version__}
        path.write_text(json.dumps({**setup, "counts": results, "head_memory": head_memory()}, indent=2) + "\n")


if __name__ == "__main__":
    main()
