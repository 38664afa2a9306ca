"""Draws the main ratios of a benchmark as one figure. This needs matplotlib."""

from __future__ import annotations

from pathlib import Path

from . import machine, output, tables
from .cases import Kind

FORMATS = (".png", ".svg", ".pdf")
_FASTER, _SLOWER, _UNCOMPILED = "#2a6fb0", "#c8553d", "#c5d8ea"


def save(result: tables.Record, path: Path) -> bool:
    """Write the figure to `path`. Return False, and write nothing, if the result has no row to draw."""
    from matplotlib.figure import Figure  # not pyplot, which would look for a display
    from matplotlib.patches import Patch

    timed = tables.finished(result, Kind.SPEED)
    if not timed:
        return False
    rows = [row for row in timed if row["group"] == timed[0]["group"]]
    names = [f"{tables.label(row)}  ({row['size']})" for row in rows]
    ratios = [row["ratio"] for row in rows]
    uncompiled = [tables.uncompiled_ratio(row) or row["ratio"] for row in rows]

    figure = Figure(figsize=(9, 1.5 + 0.27 * len(rows)), dpi=150, layout="constrained")
    axes = figure.subplots()
    axes.barh(names, uncompiled, color=_UNCOMPILED)
    axes.barh(names, ratios, color=[_FASTER if ratio >= 1 else _SLOWER for ratio in ratios])
    for y, (ratio, end) in enumerate(zip(ratios, uncompiled, strict=True)):
        text = f"{ratio:.2f}x" if end == ratio else f"{ratio:.2f}x ({end:.1f}x)"
        axes.annotate(text, (max(end, 1), y), xytext=(4, 0), textcoords="offset points", va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(0, 1.2 * max(1, *uncompiled)), ylim=(len(rows) - 0.4, -0.6), xlabel="PyTorch's time over ours")
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_title(machine.summary(result), fontsize=7, color="dimgray", loc="right")
    keys = {"against the fastest peer": _FASTER}
    if uncompiled != ratios:
        keys["against the fastest without torch.compile"] = _UNCOMPILED
    figure.legend([Patch(color=c) for c in keys.values()], keys, loc="outside lower right", ncols=2, frameon=False)
    figure.suptitle("Speed-up over PyTorch" + (" (quick sizes)" if result["quick"] else ""), fontweight="bold")
    with output.writing(path):
        figure.savefig(path)
    return True
