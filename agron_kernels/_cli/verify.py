"""`verify`: every op, back end and dtype against float64."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import dispatch
from . import machine, output
from .cases import CHECKS, Case, Run, Work
from .cases.work import exact
from .output import Column, Sheet

_CAPTION = (
    "The largest error of any output, forward or backward, over that output's largest value or, for an op that works "
    "in place, its largest update. To pass, every element must lie within one unit in the last place of its dtype "
    "plus a small share of that scale. PyTorch draws other noise, so rows with noise have no figure for it."
)


class Place(NamedTuple):
    backend: str
    device: torch.device

    def __str__(self) -> str:
        return self.backend if self.device.type == "cpu" else f"{self.backend} on {self.device.type}"


def run(ops: Sequence[str], backends: Sequence[str], json_path: Path | None) -> int:
    out = output.console()
    places, notes = _places(backends or dispatch.NAMES)
    cases = [case for case in CHECKS if places and (not ops or case.op.key in ops)]
    described = machine.describe()
    results: list[dict[str, Any]] = []
    out.print(machine.summary(described), *notes, sep="\n")
    with output.progress() as bar:
        task = bar.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            bar.update(task, completed=done, description=str(case), refresh=True)
            results.append(check(case, places))

    outcomes = {
        f"{case}, {place}": outcome["failure"]
        for case, result in zip(cases, results, strict=True)
        for place, outcome in result["ours"].items()
    }
    failures = [f"{what}: {failure}" for what, failure in outcomes.items() if failure]
    passed = bool(outcomes) and not failures
    if json_path:
        output.write_json(json_path, "verify", {**described, "passed": passed, "notes": notes, "results": results})
    if not outcomes:
        out.print("Nothing ran, so nothing is verified.")
        return 1
    output.show(_sheet(results, places), out)
    out.print("", *failures, f"{len(outcomes) - len(failures)} of {len(outcomes)} checks passed.", sep="\n")
    return 0 if passed else 1


def _places(backends: Sequence[str]) -> tuple[list[Place], list[str]]:
    """Where these back ends can run, and what the user should know about that."""
    card = machine.gpu()
    if card is None and "triton" in backends and "triton" not in sys.modules:
        os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it once, on import
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    wanted = [Place("triton", machine.CPU if interpreted else card or machine.CPU), Place("native", machine.CPU)]
    wanted += [Place("reference", device) for device in (machine.CPU, card) if device]
    places, notes = [], []
    for place in (place for place in wanted if place.backend in backends):
        if problem := dispatch.unavailable(*place):
            notes.append(f"{place} is not checked: {problem}")
            continue
        places.append(place)
        if place.backend == "triton" and interpreted:
            notes.append("triton runs under TRITON_INTERPRET=1, which checks its logic but no compiler and no GPU")
    return places, notes


def check(case: Case, places: Sequence[Place]) -> dict[str, Any]:
    """The outcome of one case in each place, and PyTorch's own in the first."""
    ours = {}
    for place in places:
        work = case.build(place.device)
        ours[str(place)] = judge(work, lambda work=work, name=place.backend: work.ours(name))  # type: ignore[misc]
    work = case.build(places[0].device)
    return {**case.labels, "ours": ours, "pytorch": None if work.noisy else judge(work, work.peers()["eager"])}


def judge(work: Work, variant: Callable[[], Run]) -> dict[str, Any]:
    """The errors of one run on fresh work, by output, and why it fails if it does."""
    truth, before = work.truth(), {name: _joined(tensors) for name, tensors in work.written.items()}
    errors: dict[str, float] = {}
    failures = []
    try:
        run = variant()
        work.restore()
        made = work.outputs(run())
    except Exception as error:  # one kernel that cannot run must not hide the state of the others
        return {"errors": {}, "failure": output.describe_error(error)}
    for name, tensors in truth.items():
        if [t.shape for t in made[name]] != [t.shape for t in tensors]:
            return {"errors": errors, "failure": f"{name} has the wrong shape"}
        wanted, stored = _joined(tensors), torch.finfo(made[name][0].dtype)
        # Against the update, doing nothing is an error of 1, however small the update is beside the values.
        scale = float((wanted - before.get(name, 0)).abs().max() or wanted.abs().max())
        distance = (_joined(made[name]) - wanted).abs()
        allowed = stored.eps * wanted.abs().clamp(min=stored.smallest_normal) + work.tolerance(name) * scale
        errors[name] = float(distance.max()) / scale
        if wrong := int((~(distance <= allowed)).sum()):  # written so that NaN is wrong
            failures.append(f"{name} is wrong in {wrong} of {len(wanted)} elements")
    return {"errors": errors, "failure": "; ".join(failures) or None}


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([t.flatten() for t in exact(tensors)])


def _worst(outcome: dict[str, Any] | None) -> str:
    if not outcome or not outcome["errors"]:
        return "-"
    return f"{max(outcome['errors'].values(), key=lambda error: math.inf if math.isnan(error) else error):.1e}"


def _sheet(results: Sequence[dict[str, Any]], places: Sequence[Place]) -> Sheet:
    columns = [Column("work"), Column("size"), Column("dtype")]
    columns += [Column(str(header), numeric=True) for header in (*places, "PyTorch")]
    rows = []
    for result in results:
        ours = [_worst(outcome) + (" FAIL" if outcome["failure"] else "") for outcome in result["ours"].values()]
        first = result["dtype"] == "fp32"
        names = [result["work"], result["size"]] if first else ["", ""]
        rows.append([*names, result["dtype"], *ours, _worst(result["pytorch"])])
    return Sheet("Error against float64", columns, rows, _CAPTION)
