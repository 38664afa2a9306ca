"""Where the commands' results go: the terminal and JSON files."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

VERSION = 1  # of the layout of the JSON files
_PIPED_WIDTH = 200  # a file has no edge to wrap at


class Column(NamedTuple):
    header: str
    numeric: bool = False
    needs_width: int = 0  # left out on a narrower terminal


class Sheet(NamedTuple):
    """A table that does not yet know whether it will be shown or be Markdown."""

    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[str]]
    caption: str = ""


def console() -> Console:
    out = Console(markup=False, highlight=False)
    return out if out.is_terminal else Console(markup=False, highlight=False, width=_PIPED_WIDTH)


def progress() -> Progress:
    """On stderr, and only on a terminal. It redraws when told to, since a thread of its own would disturb timings."""
    err = Console(stderr=True)
    columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    return Progress(*columns, console=err, auto_refresh=False, transient=True, disable=not err.is_terminal)


def show(sheet: Sheet, out: Console) -> None:
    shown = [i for i, column in enumerate(sheet.columns) if column.needs_width <= out.width]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for column in (sheet.columns[i] for i in shown):
        table.add_column(column.header, justify="right" if column.numeric else "left", no_wrap=column.numeric)
    for row in sheet.rows:
        table.add_row(*(Text(row[i], "bold red" if row[i].endswith(("FAIL", "miss")) else "") for i in shown))
    out.print(
        Text(f"\n{sheet.title}", "bold"), table, *([Text(sheet.caption, "dim")] if sheet.caption else []), sep="\n"
    )


def describe_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def write_json(path: Path, command: str, content: Mapping[str, Any]) -> None:
    document = _finite({"version": VERSION, "command": command, **content})
    path.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
