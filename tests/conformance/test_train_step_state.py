"""Saving, loading and copying a TrainStep."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from train_step_support import (
    OPTIMIZERS,
    Dot,
    Regression,
    assert_identical,
    batches,
    descent,
    full_step,
    noisy_step,
    run,
    saved,
    spoilt,
)

import agron_kernels as ak

RESUME = """
import sys, torch
from train_step_support import noisy_step, restore, run, saved

path, backend, device = sys.argv[1:]
if (backend, device) == ("triton", "cpu"):
    import ptxsim
    ptxsim.install()
elif device == "cuda" and not torch.cuda.is_available():
    import pretend_cuda
    pretend_cuda.DeviceRules().__enter__()
torch.set_default_device(device)
torch.manual_seed(99)
states, data = torch.load(path, weights_only=True)
for kind, state in states.items():
    step = noisy_step(kind, backend)
    restore(step, state)
    run(step, data)
    states[kind] = saved(step)
torch.save(states, path)
"""


def test_a_run_saved_inside_a_window_continues_bit_for_bit_in_a_new_process(any_backend, tmp_path):
    steps = {kind: noisy_step(kind, any_backend) for kind in OPTIMIZERS}
    data, path = batches(12), tmp_path / "run.pt"
    data[1], data[8] = spoilt(data[1]), spoilt(data[8])
    for step in steps.values():
        run(step, data[:6])
        assert step.state_dict()["window"]["count"] == 2
    torch.save(({kind: saved(step) for kind, step in steps.items()}, data[6:]), path)

    folders = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    command = [sys.executable, "-c", RESUME, path, any_backend, data[0][0].device.type]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": folders}, check=True, timeout=300)
    for kind, resumed in torch.load(path, weights_only=True).items():
        run(steps[kind], data[6:])
        assert_identical(resumed, saved(steps[kind]))


@pytest.mark.filterwarnings("ignore:Seems like `optimizer.step")  # torch's schedulers say so of any copied optimizer
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda step: pickle.loads(pickle.dumps(step))], ids=["copy", "pickle"]
)
@pytest.mark.parametrize("done", [0, 4])
def test_a_copy_runs_on_alike_and_apart(kind, duplicate, done, any_backend):
    step, data = noisy_step(kind, any_backend), batches(9)
    run(step, data[:done])
    twin, before = duplicate(step), saved(step)
    run(twin, data[done:])
    assert_identical(saved(step), before)
    run(step, data[done:])
    assert_identical(saved(twin), saved(step))


def test_a_state_is_a_copy_that_loads_more_than_once(any_backend):
    model = Dot()
    step = descent(model, accumulate=2, backend=any_backend)
    step(2.0, batch_weight=3)
    state = step.state_dict()
    for _ in range(3):
        step(6.0)
        step(100.0)
        step.load_state_dict(state)
    assert model.w.item() == -9


def test_a_sparse_window_is_saved_sparse(tmp_path):
    model = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    first, second = (descent(model, loss_fn=lambda m, i: m(torch.tensor([i])).sum(), accumulate=2) for _ in range(2))
    first(0)
    torch.save(first.state_dict(), tmp_path / "step.pt")
    state = torch.load(tmp_path / "step.pt", weights_only=True)
    second.load_state_dict(state)
    second(2)
    assert state["window"]["sums"]["weight"].is_sparse
    assert model.weight.flatten().tolist() == [-0.5, 0, -0.5]


def test_names_are_those_of_the_bare_model():
    step = descent(torch.compile(Regression(), backend="eager"))
    assert list(step.state_dict()["window"]["shapes"]) == ["first.weight", "first.bias", "last.weight", "last.bias"]


def test_a_step_without_noise_draws_no_random_number():
    model, before = Dot(), torch.get_rng_state()
    descent(model, accumulate=1, max_norm=1.0)(1.0)
    assert torch.equal(torch.get_rng_state(), before)


def state_of(model, calls=1, **options):
    step = full_step(
        model, "fused", None, **{"accumulate": 9, "noise_std": 0.1, "loss_scale": ak.LossScale(2.0)} | options
    )
    run(step, batches(calls))
    return step.state_dict()


def with_gain():
    model = Regression()
    model.gain = nn.Parameter(torch.ones(1))
    return model


def without_bias():
    model = Regression()
    model.last.bias = None
    return model


def changed(part, **values):
    state = state_of(Regression())
    return state | {part: state[part] | values}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: state_of(Regression(4)), r"first.weight \(4, 3\) instead of \(5, 3\), first.bias .*, last.weight"),
        (lambda: state_of(with_gain()), "unexpected: gain"),
        (lambda: state_of(without_bias()), "missing: last.bias"),
        (lambda: state_of(Regression(), calls=3), "holds 3 micro-batches"),
        (lambda: state_of(Regression(), loss_scale=8.0), "LossScale"),
        (lambda: state_of(Regression()) | {"version": 3}, "upgrade"),
        (lambda: changed("loss_scale", value=-1.0), "value"),
        (lambda: changed("noise", count=-1), "noise count"),
        (lambda: changed("window", sums={}), "lost the sums of first.weight"),
        (lambda: changed("window", rank=[1, 2]), "saved on rank 1 of 2"),
        (lambda: Regression().state_dict(), "lacks 'window'"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_before_anything_changes(make, message):
    step, state = noisy_step("fused", None), make()
    run(step, batches(5))
    before = saved(step)
    with pytest.raises(ValueError, match=message):
        step.load_state_dict(state)
    assert_identical(saved(step), before)
