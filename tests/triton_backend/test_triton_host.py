"""The host's side of the Triton back end: launch counts, the direct launcher, and the tool that tunes launch shapes."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import oracle
import pytest
import torch
from triton_support import DEVICE, assert_close, assert_same, needs_ptxsim, randn

import agron_kernels as ak
from agron_kernels._backends.triton import direct, runtime
from agron_kernels._backends.triton.shapes import SHAPES, Shapes
from agron_kernels._cli.cases.table import Size
from agron_kernels._cli.gpu_clock import Split

triton = pytest.importorskip("triton")

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_launch_counts_through_the_real_launcher(tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "PTXSIM_ARCH"}
    environment["PYTHONPATH"] = str(Path(ak.__file__).parents[1])
    command = [sys.executable, BENCHMARKS / "host_cost.py", "--launches-only", "--json", tmp_path / "result.json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "rows are within their limits" in done.stdout, done.stdout + done.stderr
    rows = json.loads((tmp_path / "result.json").read_text())["rows"]
    assert done.returncode == 0
    assert [row["launches"] for row in rows] == [*[3] * 5, *[3, 1, 4, 4, 4, 4, 4, 4, 7] * 2]


@needs_ptxsim
def test_a_noisy_step_with_many_groups_and_tensor_rates_takes_four_launches():
    import ptxsim
    from triton_counts import TorchKernels

    model = torch.nn.ParameterList(randn(5, seed=i) for i in range(20))
    rates = [torch.tensor(0.01 * i, dtype=torch.float64 if i % 2 else torch.float32) for i in range(20)]
    groups = [{"params": [p], "lr": rate} for p, rate in zip(model, rates, strict=True)]
    ema, truths = ak.EMA(model, backend="triton"), [oracle.AdamW(p, eps=1.0) for p in model]
    generator, key = oracle.seeded()
    optimizer = ak.AdamW(groups, eps=1.0, noise_std=1e-3, ema=ema, generator=generator, backend="triton")
    for step in range(2):
        for i, (p, truth) in enumerate(zip(model, truths, strict=True)):
            p.grad = randn(5, seed=step)
            truth.step(p.grad.double() + 1e-3 * oracle.normals(key, i, (5,), count=step), 0.01 * i)
        with ptxsim.record() as launches, TorchKernels() as torch_kernels:
            optimizer.step()
    # A CPU tensor's range is checked, with comparisons that a GPU tensor is spared.
    assert len(launches) == 4 and set(torch_kernels.names) <= {"_local_scalar_dense", "lt", "gt"}
    assert ema.num_updates == 2
    for p, truth in zip(model, truths, strict=True):
        assert_close(p.detach(), truth.p)


@needs_ptxsim
@pytest.mark.parametrize("z_only", [False, True])
def test_the_loss_of_each_row_takes_three_launches(z_only):
    import ptxsim
    from triton_counts import TorchKernels

    logits, target, upstream = randn(300, 10).requires_grad_(), torch.arange(300) % 10, randn(300)
    options = {"reduction": "none", "backend": "triton"}
    with ptxsim.record() as launches, TorchKernels() as torch_kernels:
        loss = ak.z_loss(logits, 0.1, **options) if z_only else ak.cross_entropy(logits, target, **options)
        (grad,) = torch.autograd.grad(loss, logits, upstream)
    assert len(launches) == 3 and not torch_kernels.names
    x = oracle.wide(logits).requires_grad_()
    truth = oracle.z_loss(x, 0.1, None, "none") if z_only else oracle.cross_entropy(x, target, reduction="none")[0]
    assert_close(loss.detach(), truth.detach())
    assert_close(grad, *torch.autograd.grad(truth, x, upstream.double()))


def average(weight):
    out = torch.zeros(9, device=DEVICE)
    ak.ema_update_([out], [torch.ones(9, device=DEVICE)], weight, backend="triton")
    return out


def test_a_repeated_launch_skips_tritons_look_up_unless_a_profiler_listens(monkeypatch):
    expected, slow, run = average(0.25), [], triton.JITFunction.run
    monkeypatch.setattr(triton.JITFunction, "run", lambda *args, **kwargs: slow.append(1) or run(*args, **kwargs))
    assert_same(average(0.25), expected)
    assert not slow and direct.IS_KNOWN_RELEASE, "a new Triton works, but direct.py should learn its launcher"

    heard = []
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [lambda launch: heard.append(launch.get())])
    assert_same(average(0.25), expected)
    assert [launch["name"] for launch in heard] == ["blend_kernel"]


def test_each_type_of_an_argument_gets_its_own_variant():
    for _ in range(2):
        for decay in (0.25, torch.tensor(0.5, device=DEVICE), 0.75):
            assert_same(average(decay), torch.full((9,), 1 - float(decay), device=DEVICE))


@pytest.fixture
def tune(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("gpu_tune")


def test_the_tuner_sweeps_the_launch_shapes_and_leaves_them_as_they_were(tune):
    swept = {field for sweep in tune.SWEEPS.values() for field in sweep.fields}
    assert swept == set(vars(SHAPES))
    assert all(sweep.small_case() for sweep in tune.SWEEPS.values())

    sweep = tune.SWEEPS["blend"]._replace(sizes=[Size("small", [(3000,)])])
    candidates = [sweep.candidates()[0], {"blend_warps": 8, "blend_tile": 1024}]
    assert tune.fault_of("blend", candidates[1], DEVICE) is None
    durations = {sweep.candidates()[0]["blend_warps"]: 2.0, 8: 1.0}

    def split(run, restore):
        launch, warps = runtime.Kernel.launch, []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runtime.Kernel, "launch", lambda *args: warps.append(args[3]) or launch(*args))
            run()
        return Split(durations[warps[0]], 0.0, False)

    ranking = tune.ranked(candidates, tune.timed(sweep, candidates, DEVICE, SimpleNamespace(split=split)))
    assert [record["relative"] for record in ranking] == pytest.approx([0.5, 1])
    assert tune.changes({"blend": ranking}) == candidates[1] and Shapes() == SHAPES


@needs_ptxsim
def test_the_tuner_needs_a_gpu(tune, capsys):
    assert tune.main([]) == 1 and "nothing was tuned" in capsys.readouterr().out
