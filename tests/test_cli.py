"""The command line: `info`, `verify`, and the arguments and exit codes of all commands."""

import importlib.util
import json
import math
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import agron_kernels as ak
from agron_kernels._backends import extension, reference
from agron_kernels._cli import cases, machine, main, verify
from agron_kernels._core import dispatch

HAS_TRITON = importlib.util.find_spec("triton") is not None


def in_new_process(folder, prelude, *commands):
    """Runs `python -m agron_kernels` once for each command, all in one process since importing torch is slow."""
    script = f"""import runpy, sys; {prelude}
for sys.argv[1:] in {[command.split() for command in commands]}:
    try:
        runpy.run_module("agron_kernels", run_name="__main__")
    except SystemExit as stop:
        print("exit", stop.code)
"""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PTXSIM", "TRITON_INTERPRET"))}
    env["PYTHONPATH"] = os.path.dirname(ak.__path__[0])
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = re.findall(r"(.*?)^exit (\d+)$", done.stdout, re.DOTALL | re.MULTILINE)
    return [SimpleNamespace(text=text, code=int(code)) for text, code in found]


def test_info_names_the_choice_and_the_machine(capsys):
    assert main(["info"]) == 0
    lines = capsys.readouterr().out
    assert torch.__version__ in lines and "threads" in lines
    assert f"chosen on cpu {dispatch.first_choice(machine.CPU)[0]}" in " ".join(lines.split())
    if extension.module:
        assert extension.module.instruction_set() in lines


def test_info_says_that_a_forced_back_end_cannot_run(capsys, monkeypatch):
    monkeypatch.setenv("AGRON_BACKEND", "native")
    monkeypatch.setattr(extension, "problem", "it is broken")
    assert main(["info"]) == 0
    assert "native, by AGRON_BACKEND; ops will raise, because it is broken" in capsys.readouterr().out


def test_without_triton_and_the_extension(tmp_path):
    hidden = "sys.modules['triton'] = sys.modules['agron_kernels._C'] = None"
    info, some, none = in_new_process(tmp_path, hidden, "info", "verify --op ema", "verify --backend native")
    assert info.code == 0 and "Triton does not import" in info.text and "the C++ extension is missing" in info.text
    assert some.code == 0 and "native is not checked" in some.text and "checks passed" in some.text
    assert none.code == 1 and "Nothing ran" in none.text


@pytest.mark.skipif(not HAS_TRITON or torch.cuda.is_available(), reason="needs Triton and no GPU")
def test_without_a_gpu_triton_is_interpreted_and_says_so(tmp_path):
    (done,) = in_new_process(tmp_path, "", "verify --backend triton --op ema")
    assert done.code == 0 and "TRITON_INTERPRET=1" in done.text and "3 of 3 checks passed" in done.text


def test_every_op_passes_on_the_cpu(tmp_path, capsys):
    path = tmp_path / "verify.json"
    assert main(["verify", "--backend", "native", "--backend", "reference", "--json", str(path)]) == 0
    saved = json.loads(path.read_text())
    assert saved["version"] == 1 and saved["passed"] and saved["versions"]["torch"] == torch.__version__
    losses = ["logsumexp", "z_loss", "cross_entropy", "linear_cross_entropy"]
    ops = [*losses, "grad_norm", "clip", "noise", "ema", "accumulate", "adamw", "train_step"]
    ops += ["grad_norms", "adam", "sgd", "lion", "lamb", "muon"]
    ops += ["token_stats", "distillation", "soft_targets", "linear_token_stats", "linear_distillation"]
    covered = {(result["op"], result["dtype"]) for result in saved["results"]}
    assert covered == {(op, dtype) for op in ops for dtype in ("fp32", "bf16", "fp16")}
    assert all(("native" in result["ours"]) == bool(extension.module) for result in saved["results"])
    assert "FAIL" not in capsys.readouterr().out


def slightly_large(original):
    def loss_grad(logits, other, loss, stats, factors, *rest):
        original(logits, other, loss, stats, 1.02 * factors, *rest)

    return loss_grad


def with_nan(original):
    return lambda *args: original(*args) * math.nan


def dropping_a_tail(original):
    def blend_(batch, *args):
        last = batch.columns[0][-1].view(-1)
        before = last[-1].clone()
        original(batch, *args)
        last[-1] = before

    return blend_


def with_another_key(original):
    return lambda batch, how: original(batch, how._replace(noise=how.noise._replace(key=how.noise.key + 1)))


def without_the_clip(original):
    return lambda batch, how, step: original(batch, how._replace(max_norm=math.inf), step)


def raising(original):
    def primitive(*args):
        raise RuntimeError("no kernel")

    return primitive


@pytest.mark.parametrize(
    ("op", "primitive", "fault", "message"),
    [
        ("cross_entropy", "loss_grad", slightly_large, "gradient of logits is wrong"),
        ("grad_norm", "norm", with_nan, "norm is wrong"),
        ("ema", "blend_", dropping_a_tail, "averages is wrong in 1 of"),
        ("noise", "scale_noise_", with_another_key, "gradients is wrong"),
        ("adamw", "step_", without_the_clip, "weights is wrong"),
        ("clip", "norm", raising, "RuntimeError: no kernel"),
    ],
)
def test_verify_catches_a_planted_fault_in_every_dtype(op, primitive, fault, message, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(reference, primitive, fault(getattr(reference, primitive)))
    path = tmp_path / "verify.json"
    assert main(["verify", "--backend", "reference", "--op", op, "--json", str(path)]) == 1
    assert "FAIL" in capsys.readouterr().out
    saved = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert not saved["passed"]
    assert all(message in result["ours"]["reference"]["failure"] for result in saved["results"])


def test_doing_nothing_fails_for_every_output_that_should_change():
    for case in cases.CHECKS:
        work = case.build(machine.CPU)
        if work.written and not getattr(work, "loose", False):
            norm = work.truth().get("norm", [None])[0]
            failure = verify.judge(work, lambda norm=norm: lambda: norm)["failure"]
            assert all(f"{name} is wrong" in failure for name in work.truth().keys() & work.written), case


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: command"),
        ("verify --op softmax", "invalid choice"),
        ("verify --json missing/out.json", "there is no folder missing"),
        ("bench --json .", "is a folder"),
        ("bench --plot out.txt", "must end in"),
        ("bench --quick --compile-lists", "not allowed with"),
    ],
)
def test_bad_arguments_exit_2_before_any_work(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


QUICK_COMMANDS = {
    "verify": ["verify", "--backend", "reference", "--op", "ema"],
    "bench": ["bench", "--cpu", "--quick", "--op", "accumulate"],
}
needs_dev_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "w")


def test_a_closed_pipe_costs_neither_the_file_nor_a_traceback(tmp_path):
    command = [sys.executable, "-m", "agron_kernels", *QUICK_COMMANDS["verify"], "--json", tmp_path / "v.json"]
    with closed_pipe() as pipe:
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (0, "") and json.loads((tmp_path / "v.json").read_text())["passed"]


def test_bench_and_info_finish_when_both_streams_are_closed(tmp_path, monkeypatch):
    with closed_pipe() as out, closed_pipe() as err, closed_pipe() as another, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        patch.setattr(sys, "stderr", err)
        assert main([*QUICK_COMMANDS["bench"], "--json", str(tmp_path / "b.json")]) == 0
        patch.setattr(sys, "stdout", another)
        assert main(["info"]) == 0
    assert json.loads((tmp_path / "b.json").read_text())["complete"]


@needs_dev_full
@pytest.mark.parametrize("command", QUICK_COMMANDS)
def test_a_full_disk_is_one_line(command, capsys):
    assert main([*QUICK_COMMANDS[command], "--json", "/dev/full"]) == 1
    printed = capsys.readouterr()
    assert printed.err.splitlines()[-1] == "agron-kernels: cannot write /dev/full: No space left on device"
    assert command != "verify" or "checks passed" in printed.out


@needs_dev_full
def test_output_to_a_full_disk_is_one_line(capsys, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(["info"]) == 1
    assert capsys.readouterr().err == "agron-kernels: cannot write the output: No space left on device\n"


def test_a_plot_without_matplotlib_is_refused_up_front(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--plot", "out.png"])
    assert "pip install matplotlib" in capsys.readouterr().err


def test_an_unknown_back_end_in_the_environment_is_no_traceback(monkeypatch, capsys):
    monkeypatch.setenv("AGRON_BACKEND", "cuda")
    with pytest.raises(SystemExit, match="2"):
        main(["info"])
    assert "AGRON_BACKEND" in capsys.readouterr().err
