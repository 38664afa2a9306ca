"""benchmarks/gpu_check.py, with small programs as its stages, and the pretend device that it rehearses on."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from agron_kernels._cli import machine

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(os, "environ", os.environ.copy())
    return SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "gpu_check.py")))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_gpu_check_without_a_card_says_so(gpu_check, tmp_path, capsys):
    assert gpu_check.main(["--report", str(tmp_path / "report.json")]) == 1
    assert "no GPU" in capsys.readouterr().out and not list(tmp_path.iterdir())


def test_gpu_check_reports_every_stage_whatever_became_of_it(gpu_check, tmp_path, monkeypatch):
    def stage(code, read=gpu_check._json, share=1.0):
        return gpu_check.Stage("stage", ["-c", f"import sys, time; out = open(sys.argv[1], 'w'); {code}"], read, share)

    junit = 'out.write(\'<s><testcase classname="c" name="t">{}</testcase></s>\')'.format
    stages = [
        stage(junit(""), gpu_check._junit),
        stage(junit("<skipped/>"), gpu_check._junit),  # pytest exits 0, but nothing was checked
        stage(junit('<failure message="why"/>') + "; sys.exit(1)", gpu_check._junit),
        stage("sys.exit('a fault')"),
        stage("time.sleep(600)", share=1e-6),
        stage("out.write('{}')"),
    ]
    monkeypatch.setitem(gpu_check.main.__globals__, "stages", lambda rehearse: stages)
    assert gpu_check.main(["--rehearse", "--report", str(tmp_path / "report.json")]) == 1
    report = json.loads((tmp_path / "report.json").read_text())
    outcomes = report["stages"]
    assert report["version"] == 1 and report["rehearsal"] and not report["passed"] and "gpu" in report["machine"]
    assert [o["status"] for o in outcomes] == ["passed", "failed", "failed", "failed", "out of time", "passed"]
    assert outcomes[2]["result"]["failed"] == {"c::t": "why"} and "a fault" in outcomes[3]["log_tail"]


@pytest.fixture
def check_with(gpu_check, tmp_path, monkeypatch):
    """Runs the check on these stages as if there were a card, and returns the exit code and the report."""
    monkeypatch.setattr(machine, "gpu", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(machine, "device_name", lambda device: "stand-in card" if device.type == "cuda" else "a CPU")

    def check(stages, *arguments):
        monkeypatch.setitem(gpu_check.main.__globals__, "stages", lambda rehearse: stages)
        code = gpu_check.main([*arguments, "--report", str(tmp_path / "report.json")])
        return code, json.loads((tmp_path / "report.json").read_text())

    return check


def writing(gpu_check, name, text, read=None, **options):
    program = f"import sys; open(sys.argv[1], 'w').write({text!r})"
    return gpu_check.Stage(name, ["-c", program], read or gpu_check._json, 1.0, **options)


def test_one_skip_among_passes_fails_the_stage(gpu_check, check_with):
    junit = '<s><testcase name="a"/><testcase name="b"><skipped message="no kernel"/></testcase></s>'
    code, report = check_with([writing(gpu_check, "tests", junit, gpu_check._junit)])
    assert code == 1 and not report["passed"] and report["stages"][0]["cause"] == "1 skipped: no kernel"


def test_a_rehearsal_is_no_pass_on_a_gpu(gpu_check, check_with, capsys):
    stages = [writing(gpu_check, "stage", "{}")]
    code, report = check_with(stages, "--rehearse")
    assert code == 0 and report["stages_passed"] and not report["passed"] and report["machine"]["gpu"] is None
    printed = capsys.readouterr().out
    assert "Nothing ran on a GPU" in printed and "All passed" not in printed and "stand-in card" not in printed
    code, report = check_with(stages)
    assert code == 0 and report["passed"] and "All passed on stand-in card" in capsys.readouterr().out


@pytest.mark.parametrize(("selected", "ran"), [("a", ["a b"]), ("check", ["a b", "c"]), ("time", ["d"])])
def test_a_stage_or_a_phase_runs_alone(gpu_check, check_with, selected, ran):
    phases = {"a b": "check", "c": "check", "d": "time"}
    _, report = check_with([writing(gpu_check, n, "{}", phase=p) for n, p in phases.items()], "--stage", selected)
    assert [stage["name"] for stage in report["stages"]] == ran
    assert report["not_run"] == [name for name in phases if name not in ran]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("verify", ({"notes": []}, ""), ({"notes": ["native on cuda is not checked"]}, "")),
        ("train", (None, "back end triton on\ncuda"), (None, "back end reference on cuda")),
        ("bench", ({"backend": "triton", "device": "cuda"}, ""), ({"backend": "reference", "device": "cuda"}, "")),
    ],
)
def test_a_stage_that_fell_back_is_no_pass(gpu_check, name, good, bad):
    (stage,) = (stage for stage in gpu_check.stages(rehearse=False) if stage.name == name)
    assert gpu_check._why_no_pass(stage, 0, *good) is None and gpu_check._why_no_pass(stage, 0, *bad)


def test_missing_tools_are_named_in_one_line(gpu_check, monkeypatch):
    for name in ("hypothesis", "pybind11"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(SystemExit, match=r"^This check needs more: .* pip install .*hypothesis pybind11"):
        gpu_check.main(["--tools"])


def test_the_device_tests_pass_on_the_pretend_device():
    pytest.importorskip("triton")
    options = ["-q", "-p", "pretend_cuda", "-p", "no:cacheprovider", "-m", "gpu", "tests/gpu"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-m", "pytest", *options], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\d+ passed", done.stdout)
    assert "skipped" not in done.stdout or not shutil.which("nvcc")  # only the CUDA kernel needs nvcc
    assert "deselected: the pretend device has no graphs" in done.stdout
