"""The `info` command, which shows the back end chosen on this machine and why any other is unavailable."""

from __future__ import annotations

import torch
from rich.table import Table

from .._backends import extension
from .._core import dispatch
from . import machine, output


def run() -> int:
    described, card = machine.describe(), machine.gpu()
    facts = described["machine"]
    lines = {
        "versions": machine.versions(described),
        "CPU": f"{facts['cpu']} ({facts['system']})",
        "GPU": facts["gpu"] or "none that torch can use",
        "threads": str(facts["threads"]),
    }
    if native := extension.module:
        lines["instruction set"] = f"{native.instruction_set()} (can run: {', '.join(native.instruction_sets())})"
        if not native.calls_libtorch_directly():
            lines["tensor checks"] = "through torch's Python bindings, which slows lists of small tensors"
        if not native.has_openmp:
            lines["threads"] += ", but the extension was built without OpenMP and uses one"
    if facts["environment"]:
        lines["environment"] = " ".join(f"{name}={value}" for name, value in facts["environment"].items())
    for device in filter(None, (machine.CPU, card)):
        lines[f"chosen on {device}"] = _choice(device)
    problems = {
        "triton": dispatch.first_choice(card)[1] if card else dispatch.unavailable("triton", machine.CPU),
        "native": dispatch.unavailable("native", machine.CPU),
        "reference": None,
        "CUDA buffer kernel": extension.cuda_launcher(card or machine.CPU)[1],
    }
    lines |= {name: f"unavailable: {problem}" if problem else "available" for name, problem in problems.items()}

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    for line in lines.items():
        table.add_row(*line)
    output.console().print(table)
    return 0


def _choice(device: torch.device) -> str:
    if named := dispatch.requested(None):
        problem = dispatch.unavailable(named, device)
        return f"{named}, by AGRON_BACKEND" + (f"; ops will raise, because {problem}" if problem else "")
    name, problem = dispatch.first_choice(device)
    return f"{name}, because {problem}" if problem else name
