"""Print a saved `agron-kernels bench --json` result as Markdown tables, and draw its plot. It measures nothing.

python benchmarks/report.py RESULT.json [--plot FILE]
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from agron_kernels._cli import commands, output, plot, tables


def markdown(result: tables.Record) -> str:
    parts = [tables.heading(result), *map(_table, tables.sheets(result))]
    return "\n\n".join([*parts, "\n".join(f"- {note}" for note in tables.notes(result))]).rstrip()


def _table(sheet: output.Sheet) -> str:
    header = [column.header for column in sheet.columns]
    rule = ["---:" if column.numeric else "---" for column in sheet.columns]
    lines = "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *sheet.rows))
    return f"### {sheet.title}\n\n{lines}\n\n{sheet.caption}".rstrip()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("result", type=Path)
    parser.add_argument("--plot", type=commands.plottable, metavar="FILE")
    args = parser.parse_args(argv)
    try:
        result = json.loads(args.result.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {args.result}: {error}")
    if not isinstance(result, dict) or (result.get("command"), result.get("version")) != ("bench", output.VERSION):
        parser.error(f"{args.result} is not a result of `bench` in version {output.VERSION}")
    print(markdown(result))
    try:
        if args.plot and not plot.save(result, args.plot):
            parser.error(f"{args.result} has no row to draw")
    except output.WriteError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
