"""The `verify` command, which checks every op, back end and dtype against float64."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import extension
from .._core import dispatch
from . import machine, output
from .cases import CHECKS, VERIFIED_OPS, Case, Run, Work
from .cases.work import exact
from .output import Column, Sheet

_CAPTION = (
    "The largest error of any output, forward or backward, over that output's largest value or, for an op that works "
    "in place, its largest update. To pass, every element must lie within one unit in the last place of its dtype "
    "plus a small share of that scale. PyTorch draws other noise, so rows with noise have no figure for it."
)


class Place(NamedTuple):
    """A back end on a device."""

    backend: str
    device: torch.device

    @property
    def is_cuda_kernel(self) -> bool:
        """On a GPU, the native back end is the accumulation buffer's CUDA kernel."""
        return self.backend == "native" and self.device.type != "cpu"

    def runs(self, op: str) -> bool:
        return op == "accumulate" or not self.is_cuda_kernel

    def __str__(self) -> str:
        return self.backend if self.device.type == "cpu" else f"{self.backend} on {self.device.type}"


def run(ops: Sequence[str], backends: Sequence[str], json_path: Path | None) -> int:
    out = output.console()
    places, notes = _places(backends or dispatch.NAMES, ops or VERIFIED_OPS)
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
    try:
        if json_path:
            output.write_json(json_path, "verify", {**described, "passed": passed, "notes": notes, "results": results})
    finally:  # the results are shown even if they cannot be saved
        if outcomes:
            output.show(_sheet(results, places), out)
            out.print("", *failures, f"{len(outcomes) - len(failures)} of {len(outcomes)} checks passed.", sep="\n")
        else:
            out.print("Nothing ran, so nothing is verified.")
    return 0 if passed else 1


def _places(backends: Sequence[str], ops: Sequence[str]) -> tuple[list[Place], list[str]]:
    """Return the places to check, and a note for each that is left out or only interpreted."""
    card = machine.gpu()
    if card is None and "triton" in backends and "triton" not in sys.modules:
        os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it once, on import
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    wanted = [Place("triton", machine.CPU if interpreted else card or machine.CPU), Place("native", machine.CPU)]
    if card and card.type == "cuda" and torch.version.hip is None:
        wanted.append(Place("native", card))
    wanted += [Place("reference", device) for device in (machine.CPU, card) if device]
    places, notes = [], []
    for place in (place for place in wanted if place.backend in backends and any(map(place.runs, ops))):
        if problem := _why_not_checked(place):
            notes.append(f"{place} is not checked: {problem}")
            continue
        places.append(place)
        if place.backend == "triton" and interpreted:
            notes.append("triton runs under TRITON_INTERPRET=1, which checks its logic but no compiler and no GPU")
    return places, notes


def _why_not_checked(place: Place) -> str | None:
    if not place.is_cuda_kernel:
        return dispatch.unavailable(*place)
    # A kernel that was built is always checked, so that it fails if it cannot run on this card.
    return None if extension.expects_cuda_kernel(place.device) else extension.cuda_launcher(place.device)[1]


def check(case: Case, places: Sequence[Place]) -> dict[str, Any]:
    """Check one case in each place that runs it. PyTorch's own error is measured on the first place's device."""
    ours = {}
    for place in (place for place in places if place.runs(case.op.key)):
        work = case.build(place.device)
        ours[str(place)] = judge(work, lambda work=work, name=place.backend: work.ours(name))  # type: ignore[misc]
    work = case.build(places[0].device)
    return {**case.labels, "ours": ours, "pytorch": None if work.noisy else judge(work, work.peers()["eager"])}


def judge(work: Work, variant: Callable[[], Run]) -> dict[str, Any]:
    """Run a variant once on fresh inputs. Return the error of each output, and the cause if it fails."""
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
        # An in-place op's error is relative to its update. Doing nothing then gives an error of 1, even if the
        # update is tiny beside the values.
        scale = float((wanted - before.get(name, 0)).abs().max() or wanted.abs().max())
        distance = (_joined(made[name]) - wanted).abs()
        allowed = stored.eps * wanted.abs().clamp(min=stored.smallest_normal) + work.tolerance(name) * scale
        errors[name] = float(distance.max()) / scale
        if wrong := int((~(distance <= allowed)).sum()):  # `distance > allowed` would let NaN pass
            failures.append(f"{name} is wrong in {wrong} of {len(wanted)} elements")
    return {"errors": errors, "failure": "; ".join(failures) or None}


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([t.flatten() for t in exact(tensors)])


def largest_error(outcome: dict[str, Any] | None) -> float | None:
    if not outcome or not outcome["errors"]:
        return None
    return max(outcome["errors"].values(), key=lambda error: math.inf if math.isnan(error) else error)


def _worst(outcome: dict[str, Any] | None) -> str:
    return "-" if (error := largest_error(outcome)) is None else f"{error:.1e}"


def _sheet(results: Sequence[dict[str, Any]], places: Sequence[Place]) -> Sheet:
    columns = [Column("work"), Column("size"), Column("dtype")]
    columns += [Column(str(header), numeric=True) for header in (*places, "PyTorch")]
    rows = []
    for result in results:
        outcomes = (result["ours"].get(str(place)) for place in places)
        ours = [_worst(outcome) + (" FAIL" if outcome and outcome["failure"] else "") for outcome in outcomes]
        first = result["dtype"] == "fp32"
        names = [result["work"], result["size"]] if first else ["", ""]
        rows.append([*names, result["dtype"], *ours, _worst(result["pytorch"])])
    return Sheet("Error against float64", columns, rows, _CAPTION)
