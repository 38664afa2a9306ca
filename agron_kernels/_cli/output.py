"""Writes the results of the commands to the terminal and to JSON files."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

VERSION = 1  # the version of the JSON files' layout
_PIPED_WIDTH = 200  # wide enough that tables in a file or pipe do not wrap


class WriteError(Exception):
    """A result could not be written. The message is one line for the user."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an error of the system, such as a full disk, into a `WriteError` that names the file."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror or error}") from error


class _Stream:
    """Wraps stdout or stderr, and drops all further text once a write has failed."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream  # None if the process was started without it
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if self._stream is not None and self.error is None:
            try:
                self._stream.write(text)
                self._stream.flush()
            except OSError as error:
                self.error = error
                # Python flushes the stream again at exit, and would print the same error there.
                with contextlib.suppress(OSError), open(os.devnull, "w") as sink:
                    os.dup2(sink.fileno(), self._stream.fileno())
        return len(text)

    def flush(self) -> None:
        """Every write has flushed already."""


@contextlib.contextmanager
def surviving_closed_streams() -> Iterator[None]:
    """Let a command finish, and save its files, when its output cannot be written.

    A closed pipe is not an error, since the reader chose to stop, as `head` does. Any other failure of stdout raises
    `WriteError` at the end.
    """
    out, err = _Stream(sys.stdout), _Stream(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):  # type: ignore[type-var]
        yield
    if out.error and not isinstance(out.error, BrokenPipeError):
        raise WriteError(f"cannot write the output: {out.error.strerror or out.error}")


class Column(NamedTuple):
    header: str
    numeric: bool = False
    needs_width: int = 0  # the column is left out on a terminal narrower than this


class Sheet(NamedTuple):
    """The content of a table, which can be shown on the terminal or written as Markdown."""

    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[str]]
    caption: str = ""


def console() -> Console:
    plain: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
    out = Console(**plain)
    return out if out.is_terminal else Console(**plain, width=_PIPED_WIDTH)


def printable(text: str) -> str:
    """Spell out line breaks and control characters, so that a name from a file cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def progress() -> Progress:
    """Make a progress bar for stderr. It redraws only on request, because a refresh thread would disturb timings."""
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
        Text(f"\n{printable(sheet.title)}", "bold"),
        table,
        *([Text(sheet.caption, "dim")] if sheet.caption else []),
        sep="\n",
    )


def describe_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def write_json(path: Path, command: str, content: Mapping[str, Any]) -> None:
    document = _finite({"version": VERSION, "command": command, **content})
    with writing(path):
        path.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
