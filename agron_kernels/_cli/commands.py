"""Parses the command line, runs the command and chooses the exit code."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from .._core import dispatch
from .._version import __version__
from . import bench, cases, compare, info, machine, model_rows, model_shapes, output, plot, verify
from .gpu_clock import GpuClock
from .reading import InputError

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


def token_count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 1 << 63:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, got {text!r}")
    return int(text)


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
    own.add_argument("--compare", type=Path, metavar="OLD.json", help="also show each row beside an earlier result")
    model = own.add_argument_group("at the shapes of your model")
    model.add_argument("--model", metavar="NAME_OR_FOLDER", help="a Transformers model; only its config is read")
    model.add_argument("--tokens", type=token_count, metavar="N", help="in a batch; 1024 on a CPU, 8192 on a GPU")
    model.add_argument("--dtype", choices=model_rows.DTYPES, help="fp32 on a CPU, bf16 on a GPU")
    effort = own.add_mutually_exclusive_group()
    effort.add_argument("--quick", action="store_true", help="small sizes and no torch.compile: seconds")
    effort.add_argument("--compile-lists", action="store_true", help="also compile whole tensor lists: very slow")
    return parser


def _run(args: argparse.Namespace) -> int:
    if args.command == "info":
        return info.run()
    if args.command == "verify":
        return verify.run(args.op, args.backend, args.json)
    if dispatch.checker is not None:
        raise InputError("bench would time the checks and not the kernels; unset AGRON_CHECK")
    earlier = args.compare and compare.load(args.compare)
    device = machine.CPU if args.cpu else machine.gpu() or machine.CPU
    model, clock = _model_run(args, device), None if device.type == "cpu" else GpuClock(device)
    settings = bench.Settings(device, args.quick, args.compile_lists, clock, model)
    return bench.run(args.op, settings, args.json, args.plot, earlier)


def _model_run(args: argparse.Namespace, device: torch.device) -> model_rows.ModelRun | None:
    if args.model is None:
        if args.tokens or args.dtype:
            raise InputError("--tokens and --dtype need --model")
        return None
    if args.compile_lists:
        raise InputError("--model compiles nothing, so it cannot take --compile-lists")
    if others := [op for op in args.op if op not in model_rows.OPS]:
        raise InputError(f"--model has no row for {others[0]}; its ops are {', '.join(model_rows.OPS)}")
    tokens, dtype = (1024, "fp32") if device.type == "cpu" else (8192, "bf16")
    shapes = model_shapes.find(args.model)
    return model_rows.ModelRun(shapes, args.tokens or tokens, model_rows.DTYPES[args.dtype or dtype])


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
    except InputError as error:
        print(f"{parser.prog}: {output.printable(str(error))}", file=sys.stderr)
        return 2
    except output.WriteError as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
