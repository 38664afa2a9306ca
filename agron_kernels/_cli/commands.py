"""Parses the command line, runs the command and chooses the exit code."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from .._core import dispatch
from .._version import __version__
from . import bench, cases, info, machine, output, plot, verify
from .gpu_clock import GpuClock

_EXIT_CODES = "exit codes: 0 done; 1 a wrong result, an op that failed, nothing ran, or a failed write; 2 bad arguments"


def writable(text: str) -> Path:
    """Parse the path of an output file. It is checked here, so that a mistake does not cost minutes of work."""
    path = Path(text)
    if os.path.isdir(path):
        raise argparse.ArgumentTypeError(f"{path} is a folder")
    if not os.path.isdir(path.parent):
        raise argparse.ArgumentTypeError(f"there is no folder {path.parent}")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{path} cannot be written")
    return path


def plottable(text: str) -> Path:
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("plots need matplotlib: pip install matplotlib")
    if Path(text).suffix.lower() not in plot.FORMATS:
        raise argparse.ArgumentTypeError(f"{text} must end in one of {', '.join(plot.FORMATS)}")
    return writable(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("agron-kernels", description="Fused training kernels.", epilog=_EXIT_CODES)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, ops: Sequence[str] = ()) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if ops:
            choices = f"only this op, of {', '.join(ops)}; may be repeated"
            own.add_argument("--op", action="append", default=[], choices=ops, metavar="OP", help=choices)
            own.add_argument("--json", type=writable, metavar="FILE", help="also save the result")
        return own

    command("info", "show the versions, the machine, the back end chosen and why any other is unavailable")
    own = command("verify", "check every op, back end and dtype against float64 PyTorch", cases.VERIFIED_OPS)
    own.add_argument("--backend", action="append", default=[], choices=dispatch.NAMES, help="only this back end")
    own = command(
        "bench", "time the ops beside PyTorch's fastest variants (minutes, and up to 16 GB on a CPU)", cases.BENCHED_OPS
    )
    own.add_argument("--plot", type=plottable, metavar="FILE", help="also draw the ratios")
    own.add_argument("--cpu", action="store_true", help="time the CPU even if there is a GPU")
    effort = own.add_mutually_exclusive_group()
    effort.add_argument("--quick", action="store_true", help="small sizes and no torch.compile: seconds")
    effort.add_argument("--compile-lists", action="store_true", help="also compile whole tensor lists: very slow")
    return parser


def _run(args: argparse.Namespace) -> int:
    if args.command == "info":
        return info.run()
    if args.command == "verify":
        return verify.run(args.op, args.backend, args.json)
    device = machine.CPU if args.cpu else machine.gpu() or machine.CPU
    clock = None if device.type == "cpu" else GpuClock(device)
    return bench.run(args.op, bench.Settings(device, args.quick, args.compile_lists, clock), args.json, args.plot)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        dispatch.requested(None)
    except ValueError as error:
        parser.error(str(error))
    try:
        with output.surviving_closed_streams():
            return _run(args)
    except output.WriteError as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
