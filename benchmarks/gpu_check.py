"""Check and time this package on a GPU, within ten minutes, and write one report to send back.

    python setup.py build_ext --inplace && python benchmarks/gpu_check.py

It needs pytest and rich beside torch and Triton, and no network. Each stage is a process of its own, so a kernel that
faults costs only that stage. The exit code is 0 if all of them passed.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
_GRACE_SECONDS = 5
_LOG_TAIL = 4000


class Stage(NamedTuple):
    name: str
    arguments: Sequence[str]  # of Python; the last takes the path of the result
    read: Callable[[Path], Any]
    share: float  # of the time; what a stage leaves goes to the later ones


def _json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def _junit(path: Path) -> dict[str, Any]:
    tests = [test for test in ElementTree.parse(path).iter("testcase") if test.get("name")]

    def messages(*tags: str) -> dict[str, str]:
        found = ((test, note) for test in tests for note in test if note.tag in tags)
        return {f"{test.get('classname')}::{test.get('name')}": note.get("message", "") for test, note in found}

    failed, skipped = messages("failure", "error"), messages("skipped")
    return {"passed": len(tests) - len(failed | skipped), "failed": failed, "skipped": skipped}


def stages(rehearse: bool) -> list[Stage]:
    cli, pytest = ("-m", "agron_kernels"), ("-m", "pytest", "-q", "-p", "no:cacheprovider")
    return [
        Stage("verify", [*cli, "verify", "--json"], _json, 0.25),
        Stage("streams and graphs", [*pytest, "tests/gpu", "--junitxml"], _junit, 0.1),
        Stage("conformance", [*pytest, "tests/conformance", "-k", "not native", "--junitxml"], _junit, 0.35),
        Stage("bench", [*cli, "bench", *(["--quick"] if rehearse else []), "--json"], _json, 0.3),
    ]


def run_stage(stage: Stage, seconds: float) -> dict[str, Any]:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        path, log = Path(folder, "result"), Path(folder, "log")
        with log.open("wb") as sink:
            command = [sys.executable, *stage.arguments, str(path)]
            code = _wait(subprocess.Popen(command, cwd=ROOT, stdout=sink, stderr=subprocess.STDOUT), seconds)
        result = None
        with contextlib.suppress(OSError, ValueError, ElementTree.ParseError):  # it died before it had written one
            result = stage.read(path)
        ran_something = result is not None and result.get("passed", True)
        return {
            "name": stage.name,
            "status": "out of time" if code is None else "passed" if code == 0 and ran_something else "failed",
            "exit_code": code,
            "seconds": round(time.monotonic() - start, 1),
            "result": result,
            "log_tail": log.read_text(errors="replace")[-_LOG_TAIL:],
        }


def _wait(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    """The exit code; None if the time ran out."""
    try:
        return process.wait(max(0.0, seconds - _GRACE_SECONDS))
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then still reports what it has run
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        return None
    finally:
        process.kill()
        process.wait()


def main(argv: list[str] | None = None) -> int:
    start = time.monotonic()
    if missing := [name for name in ("torch", "triton", "pytest", "rich") if importlib.util.find_spec(name) is None]:
        sys.exit(f"This check needs more: pip install {' '.join(missing)}")
    sys.path.insert(0, str(ROOT))  # the checkout, whether or not it is installed
    from agron_kernels._cli import commands, machine, output

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--report", type=commands.writable, default="gpu-report.json", metavar="FILE")
    parser.add_argument("--minutes", type=float, default=9, help="the time for all stages; 9 leaves one for the build")
    parser.add_argument("--rehearse", action="store_true", help="run all that can run without a card")
    args = parser.parse_args(argv)
    if machine.gpu() is None and not args.rehearse:
        print("torch sees no GPU, so nothing was checked. --rehearse runs all that can run without one.")
        return 1

    for name in ("AGRON_BACKEND", "TRITON_INTERPRET"):  # either would keep the kernels off the card
        os.environ.pop(name, None)
    report: dict[str, Any] = machine.describe() | {"rehearsal": args.rehearse, "passed": False, "stages": []}
    print(
        machine.summary(report), *(["A rehearsal: no time here is a GPU's."] if machine.gpu() is None else []), sep="\n"
    )
    todo = stages(args.rehearse)
    for i, stage in enumerate(todo):
        print(f"{stage.name}: ", end="", flush=True)
        left = 60 * args.minutes - (time.monotonic() - start)
        outcome = run_stage(stage, left * stage.share / sum(later.share for later in todo[i:]))
        print(f"{outcome['status']} after {outcome['seconds']:.0f} s")
        report["stages"].append(outcome)
        report["passed"] = [done["status"] for done in report["stages"]] == ["passed"] * len(todo)
        output.write_json(args.report, "gpu-check", report)
    print(f"{'All passed' if report['passed'] else 'NOT all passed'}. The report is {args.report}.")
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
