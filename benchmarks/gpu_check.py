"""Check and time this package on a GPU, and write one report.

    make gpu-check
    make gpu-check ARGS="--stage check"    # or "--stage time", or one stage such as "--stage conformance"

It uses the Python and torch that are installed, and no network. Each stage is a process of its own, so a kernel that
faults fails only that stage. Tests run on all cores, and nothing runs beside a timing. A skipped test fails its stage.
The exit code is 0 if every selected stage passed.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
_PHASE_MINUTES = 7.5
_GRACE_SECONDS = 5
_LOG_TAIL = 4000
_MOST_WORKERS = 16
_GPU_BYTES_PER_WORKER = 2 << 30  # each test process has a CUDA context of its own
_MODULES = ("torch", "triton", "numpy", "rich", "pytest", "hypothesis")


class Stage(NamedTuple):
    """One process of the check. To add a stage, add an entry to `stages`.

    Attributes:
        arguments: those of Python. If `read` is given, the path of the result file is appended.
        read: turns the result file into the report's "result".
        share: the stage's share of its phase's time. Time that a stage leaves goes to the later ones.
        phase: the stages of one phase share a time limit, and `--stage` can select them together.
        objection: given the result and the log of a process that exited with 0, says why it is still no pass.
    """

    name: str
    arguments: Sequence[str]
    read: Callable[[Path], Any] | None
    share: float
    phase: str = "check"
    objection: Callable[[Any, str], str | None] = lambda result, log: None

    @property
    def key(self) -> str:
        """The name that `--stage` takes."""
        return self.name.split()[0]


def stages(rehearse: bool) -> list[Stage]:
    """All stages, in order. The tests come first, because they compile in parallel what the others then reuse."""
    cli = ["-m", "agron_kernels"]
    pytest = [
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "-m",
        "gpu and not slow",
        *_parallel(rehearse),
    ]
    train = ["examples/train_lm.py"]
    if rehearse:
        pytest += ["-p", "pretend_cuda"]
        train = ["-m", "ptxsim", *train, "--steps", "1", "--width", "8"]
    todo = [
        Stage("conformance", [*pytest, "tests/conformance", "--junitxml"], _junit, 0.4),
        Stage("streams and graphs", [*pytest, "tests/gpu", "--junitxml"], _junit, 0.3),
        Stage("verify", [*cli, "verify", "--json"], _json, 0.2, objection=_unverified),
        Stage("train", train, None, 0.1, objection=_not_trained_on_gpu),
        Stage("bench", [*cli, "bench", *["--quick"] * rehearse, "--json"], _json, 1, "time", _not_timed_on_gpu),
    ]
    return [Stage(*stage[:-1]) for stage in todo] if rehearse else todo  # every objection demands a card


def _parallel(rehearse: bool) -> list[str]:
    """The arguments that spread pytest over the cores. Most of a test's time is Triton's compiler, on one core."""
    if importlib.util.find_spec("xdist") is None:
        return []
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(cores, _MOST_WORKERS)
    if not rehearse:
        from agron_kernels._cli import machine

        if card := machine.gpu():
            workers = min(workers, machine.memory(card) // _GPU_BYTES_PER_WORKER)
    return ["-n", str(workers), "--dist", "worksteal"] if workers > 1 else []


def _json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def _junit(path: Path) -> dict[str, Any]:
    tests = [test for test in ElementTree.parse(path).iter("testcase") if test.get("name")]

    def notes(*tags: str) -> dict[str, ElementTree.Element]:
        return {f"{t.get('classname')}::{t.get('name')}": note for t in tests for note in t if note.tag in tags}

    failed, skipped = notes("failure", "error"), notes("skipped")
    return {
        "passed": len(tests) - len(failed | skipped),
        "failed": {name: note.get("message", "") for name, note in failed.items()},
        "skipped": {name: note.get("message", "") for name, note in skipped.items()},
        "tracebacks": {name: (note.text or "")[-_LOG_TAIL:] for name, note in failed.items()},
    }


def _unverified(result: Any, log: str) -> str | None:
    return "; ".join(result["notes"]) or None  # each note names a back end that was not checked


def _not_trained_on_gpu(result: Any, log: str) -> str | None:
    return None if "back end triton on cuda" in " ".join(log.split()) else "it did not train with Triton on the GPU"


def _not_timed_on_gpu(result: Any, log: str) -> str | None:
    is_on_gpu = result["backend"] == "triton" and result["device"] != "cpu"
    return None if is_on_gpu else f"it timed {result['backend']} on {result['device']}"


def _why_no_pass(stage: Stage, code: int, result: Any, log: str) -> str | None:
    if code:
        return f"it exited with {code}"
    if stage.read and result is None:
        return "it wrote no result"
    if stage.read and (skipped := result.get("skipped")):
        return f"{len(skipped)} skipped: {'; '.join(sorted(set(skipped.values())))}"
    if stage.read and not result.get("passed", True):
        return "nothing passed"
    return stage.objection(result, log)


def run_stage(stage: Stage, seconds: float, environment: Mapping[str, str]) -> dict[str, Any]:
    """Run one stage for at most `seconds`, and return its entry of the report."""
    start = time.monotonic()
    if stage.read is _junit:  # the test processes already fill the cores
        environment = {**environment, "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        path, log_path = Path(folder, "result"), Path(folder, "log")
        command = [sys.executable, *stage.arguments, *([str(path)] if stage.read else [])]
        with log_path.open("wb") as sink:
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=sink, stderr=subprocess.STDOUT, start_new_session=True
            )
            code = _wait(process, seconds)
        result, log = None, log_path.read_text(errors="replace")
        with contextlib.suppress(OSError, ValueError, ElementTree.ParseError):  # it died before it wrote a result
            result = stage.read(path) if stage.read else None
    cause = None if code is None else _why_no_pass(stage, code, result, log)
    return {
        "name": stage.name,
        "status": "out of time" if code is None else "failed" if cause else "passed",
        "cause": cause,
        "exit_code": code,
        "seconds": round(time.monotonic() - start, 1),
        "result": result,
        "log_tail": log[-_LOG_TAIL:],
    }


def _wait(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    """Return the exit code, or None if the time ran out. No child of the process survives to disturb a timing."""
    try:
        return process.wait(max(0.0, seconds - _GRACE_SECONDS))
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)  # pytest then still reports what it has run
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _environment(rehearse: bool) -> dict[str, str]:
    hidden = ("AGRON_BACKEND", "TRITON_INTERPRET")  # either would keep the kernels off the card
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    paths = [str(ROOT), *[str(ROOT / "tests")] * rehearse, os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment | ({"CUDA_VISIBLE_DEVICES": ""} if rehearse else {})


def _require_tools(to_build: bool) -> None:
    """Exit with one line if something is missing."""
    modules = (*_MODULES, "setuptools", "pybind11") if to_build else _MODULES
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    missing += [name for name in ("cmake", "ninja") if to_build and not shutil.which(name, path=path)]
    if missing:
        sys.exit(f"This check needs more: {sys.executable} -m pip install {' '.join(missing)}")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    from agron_kernels._cli import commands

    known = stages(rehearse=True)
    names = list(dict.fromkeys([*(stage.key for stage in known), *(stage.phase for stage in known)]))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--report", type=commands.writable, default="gpu-report.json", metavar="FILE")
    parser.add_argument("--stage", action="append", default=[], choices=names, help="only this stage or phase")
    parser.add_argument("--minutes", type=float, help=f"the time for all stages; by default {_PHASE_MINUTES} a phase")
    parser.add_argument("--rehearse", action="store_true", help="run on a pretend device; this is no GPU result")
    parser.add_argument("--tools", action="store_true", help="only check that the tools to build and run are there")
    return parser.parse_args(argv)


def _run_all(todo: Sequence[Stage], args: argparse.Namespace, report: dict[str, Any]) -> None:
    """Run the stages one after the other, and save the report after each."""
    from agron_kernels._cli import output

    deadlines: dict[str, float] = {}
    for i, stage in enumerate(todo):
        if args.minutes is None:
            limit, minutes, rest = stage.phase, _PHASE_MINUTES, [s for s in todo[i:] if s.phase == stage.phase]
        else:
            limit, minutes, rest = "all", args.minutes, list(todo[i:])
        left = deadlines.setdefault(limit, time.monotonic() + 60 * minutes) - time.monotonic()
        print(f"{stage.name}: ", end="", flush=True)
        outcome = run_stage(stage, left * stage.share / sum(s.share for s in rest), _environment(args.rehearse))
        cause = f" ({outcome['cause']})" if outcome["cause"] else ""
        print(f"{outcome['status']} after {outcome['seconds']:.0f} s{cause}")
        report["stages"].append(outcome)
        report["stages_passed"] = [done["status"] for done in report["stages"]] == ["passed"] * len(todo)
        report["passed"] = report["stages_passed"] and not args.rehearse
        output.write_json(args.report, "gpu-check", report)


def _verdict(report: Mapping[str, Any]) -> str:
    if report["rehearsal"]:
        return f"The rehearsal {'passed' if report['stages_passed'] else 'FAILED'}. Nothing ran on a GPU."
    left_out = f" Not run: {', '.join(report['not_run'])}." if report["not_run"] else ""
    return f"{'All passed' if report['passed'] else 'NOT all passed'} on {report['machine']['gpu']}.{left_out}"


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    _require_tools(to_build="--tools" in argv)
    if "--tools" in argv:
        return 0
    sys.path.insert(0, str(ROOT))  # the checkout, whether or not it is installed
    from agron_kernels._cli import machine, output

    args = _parse(argv)
    if machine.gpu() is None and not args.rehearse:
        print("torch sees no GPU, so nothing was checked. --rehearse runs all that can run without one.")
        return 1
    known = stages(args.rehearse)
    todo = [stage for stage in known if not args.stage or {stage.key, stage.phase} & set(args.stage)]
    report: dict[str, Any] = machine.describe() | {
        "rehearsal": args.rehearse,
        "passed": False,  # true only if every selected stage passed on a GPU
        "stages_passed": False,
        "not_run": [stage.name for stage in known if stage not in todo],
        "stages": [],
    }
    if args.rehearse:
        report["machine"]["gpu"] = None
    print(machine.summary(report), *["A rehearsal: no result or time here is a GPU's."] * args.rehearse, sep="\n")
    if importlib.util.find_spec("xdist") is None:
        print("The tests run on one core and may run out of time. pip install pytest-xdist spreads them.")
    try:
        _run_all(todo, args, report)
    except output.WriteError as error:
        sys.exit(str(error))
    print(f"{_verdict(report)} The report is {args.report}.")
    return 0 if report["stages_passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
