"""A fused optimizer under interrupts, bad checkpoints, odd settings and the edges of float32."""

import copy
import gc
import math
import weakref

import faults
import oracle
import pytest
import torch
from allocations import allocations
from oracle import assert_close, wide
from torch import nn

import agron_kernels as ak


def trained(backend=None, steps=1, dtype=torch.bfloat16, seed=0, **options):
    torch.manual_seed(seed)
    model = nn.ParameterList([torch.randn(2, 3).to(dtype), torch.randn(2).to(dtype)])
    groups = [{"params": [p], "lr": 0.1 + seed} for p in model]
    optimizer = ak.AdamW(groups, noise_std=0.1, ema=ak.EMA(model, 0.5, backend=backend), backend=backend, **options)
    for _ in range(steps):
        give_gradients(optimizer)
        optimizer.step()
    return optimizer


def parameters(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def give_gradients(optimizer):
    for p in parameters(optimizer):
        p.grad = torch.ones_like(p)


def everything(optimizer):
    return faults.frozen([optimizer.state_dict(), optimizer.ema.state_dict(), parameters(optimizer)])


def test_an_interrupted_load_changes_all_or_nothing():
    saved, untouched, loaded = trained(steps=2, seed=1).state_dict(), trained(), trained()
    loaded.load_state_dict(saved)
    outcomes, seen = [everything(untouched), everything(loaded)], set()
    for optimizer in faults.each_interrupt(lambda: copy.deepcopy(untouched), lambda o: o.load_state_dict(saved)):
        seen.add(outcomes.index(everything(optimizer)))
        optimizer.load_state_dict(saved)
        assert everything(optimizer) == outcomes[1]
    assert seen == {0, 1}


@pytest.mark.parametrize("any_backend", ["native", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True)
def test_an_interrupted_step_of_a_tuned_back_end_is_taken_whole_or_not_at_all(any_backend):
    optimizer, twin, seen = trained(any_backend), trained(any_backend), set()
    for line in range(0, 10_000, 1 if any_backend == "native" else 3):  # the simulator is slow
        before = everything(optimizer)
        if not faults.interrupted_at(line, optimizer.step):
            break
        seen.add(stepped := everything(optimizer) != before)
        if stepped:
            twin.step()
            assert everything(optimizer) == everything(twin)
    assert seen == {False, True}


def test_a_corrupted_checkpoint_is_refused_with_nothing_changed_or_else_works():
    saved, fresh, refused = trained(steps=2, seed=1).state_dict(), trained(), 0
    before = everything(fresh)
    for what, state in faults.corrupted(saved):
        optimizer = copy.deepcopy(fresh)
        try:
            optimizer.load_state_dict(state)
        except (ValueError, TypeError):
            assert everything(optimizer) == before, what
            refused += 1
        else:
            give_gradients(optimizer)
            optimizer.step()
            assert all(p.isfinite().all() for p in parameters(optimizer)), what
    assert refused > 150


@pytest.mark.parametrize("step", [-1, math.nan, math.inf, None, torch.ones(2), torch.tensor(-1.0)], ids=repr)
def test_a_saved_step_count_must_be_one(step):
    optimizer = trained()
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][1]["step"] = step
    with pytest.raises((ValueError, TypeError), match=r"step count of param_groups\[1\]"):
        optimizer.load_state_dict(saved)


class OutOfMemory(torch.overrides.TorchFunctionMode):
    """Lets so many allocations succeed, and fails the next."""

    def __init__(self, allowed):
        super().__init__()
        self.allowed = allowed

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if any(word in getattr(function, "__name__", "") for word in ("empty", "zeros", "clone", "contiguous")):
            self.allowed -= function.__name__ != "is_contiguous"
            if self.allowed < 0:
                raise torch.OutOfMemoryError
        return function(*args, **(kwargs or {}))


def first_success_after_failures(prepare, act):
    for allowed in range(100):
        optimizer = prepare()
        before = everything(optimizer)
        try:
            with OutOfMemory(allowed):
                act(optimizer)
        except torch.OutOfMemoryError:
            assert everything(optimizer) == before
        else:
            return allowed
    raise AssertionError("it never succeeded")


def test_memory_that_runs_out_in_a_load_changes_nothing():
    saved = trained(steps=2, seed=1).state_dict()
    assert first_success_after_failures(trained, lambda optimizer: optimizer.load_state_dict(saved)) >= 6


def test_memory_that_runs_out_in_a_step_with_copies_changes_nothing():
    def prepare():
        model = nn.Sequential(*(nn.Conv2d(2, 2, 2) for _ in range(3))).to(memory_format=torch.channels_last)
        optimizer = ak.AdamW(model.parameters(), noise_std=0.1, ema=ak.EMA(model), backend="native")
        give_gradients(optimizer)
        return optimizer

    assert first_success_after_failures(prepare, lambda optimizer: optimizer.step()) >= 5


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("lr", -1e-3),
        ("lr", math.nan),
        ("lr", True),
        ("betas", (0.9, 1)),
        ("betas", [0.9]),
        ("eps", None),
        ("maximize", "yes"),
    ],
)
def test_a_setting_that_turns_bad_between_steps_is_refused(key, value):
    optimizer = trained()
    optimizer.param_groups[1][key] = value
    before = everything(optimizer)
    with pytest.raises((ValueError, TypeError), match=key):
        optimizer.step()
    assert everything(optimizer) == before


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_schedule_that_ends_at_zero_may_round_below_it(as_tensor):
    overshoots = 0
    for length in (4, 7, 100):
        weight = nn.Parameter(torch.ones(1))
        optimizer = ak.AdamW([weight], torch.tensor(1e-3, dtype=torch.float64) if as_tensor else 1e-3)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, end_factor=0, total_iters=length)
        weight.grad = torch.ones(1)
        for _ in range(length):
            optimizer.step()
            schedule.step()
        overshoots += optimizer.param_groups[0]["lr"] < 0
        before = weight.item()
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step()
        assert weight.item() == before < 1
    assert overshoots


def after_steps(backend, grads, **options):
    """A weight of 1 after these gradients, here and by the float64 formula. The other weights have no gradient."""
    weight = nn.Parameter(torch.ones(20))
    optimizer, truth = ak.AdamW([weight], backend=backend, **options), oracle.AdamW(weight[0], **options)
    weight.grad = torch.zeros(20)
    for g in grads:
        weight.grad[::19] = g
        optimizer.step()
        truth.step(wide(weight.grad[0]), 1e-3)
    return weight.detach(), truth


@pytest.mark.parametrize("gradient", [3e-18, 1e-19, 3e-17, 1e-11])
def test_second_moments_below_the_normal_range_count_beside_a_tiny_eps(backend, gradient):
    weight, truth = after_steps(backend, [gradient] * 30, eps=1e-20)
    assert_close(1 - weight[::19], (1 - truth.p).expand(2), tolerance=2e-4)


def test_with_no_eps_a_second_moment_that_decays_away_gives_no_nan(backend):
    weight, truth = after_steps(backend, [1e-3] + [0.0] * 70, eps=0.0, betas=(0.25, 0.2))
    assert_close(weight[::19], truth.p.expand(2))
    assert_close(weight[1], (1 - 1e-5) ** 71)


def test_the_run_without_eps_that_turned_nan_after_1375_steps():
    weight, truth = after_steps(None, [1e-3] + [0.0] * 1999, eps=0.0, betas=(0.9, 0.95))
    assert_close(weight[0], truth.p, tolerance=1e-4)


def test_replaced_parameters_hold_no_state():
    whole = [nn.Parameter(torch.ones(10_000)) for _ in range(2)]
    assert sum(allocations(lambda: ak.AdamW(whole))) < 1000
    optimizer = ak.AdamW(whole)
    moment = weakref.ref(optimizer.state[whole[0]]["exp_avg"])
    shards = optimizer.param_groups[0]["params"] = [nn.Parameter(torch.ones(5)) for _ in whole]
    assert optimizer.state[shards[1]]["exp_avg"].shape == (5,)
    assert [state["exp_avg_sq"].shape for state in optimizer.state_dict()["state"].values()] == [(5,), (5,)]
    gc.collect()
    assert moment() is None


def test_state_that_a_user_offloads_is_freed():
    optimizer = trained()
    state = optimizer.state[parameters(optimizer)[0]]
    moment = weakref.ref(state["exp_avg"])
    state["exp_avg"] = state["exp_avg"].clone()
    assert moment() is None


def test_a_wrapper_that_inherits_and_forwards_sees_the_state():
    class Wrapper(ak.AdamW):  # as Lightning's and Fabric's are
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    optimizer = trained(steps=2)
    assert Wrapper(optimizer).state is optimizer.state
    assert Wrapper(optimizer).state_dict()["param_groups"][0]["noise_count"] == 2


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_tied_weight_that_is_listed_twice_steps_once():
    p = nn.Parameter(torch.ones(3))
    optimizer = ak.AdamW([p, p], lr=0.25, weight_decay=0.0)
    for _ in range(2):
        p.grad = torch.ones(3)
        optimizer.step()
    assert_close(p, torch.full((3,), 0.5, dtype=torch.float64))
    assert optimizer.state[p]["step"] == 2


def test_state_that_is_first_seen_under_inference_mode_can_step():
    p = nn.Parameter(torch.ones(3, dtype=torch.float64))
    optimizer = ak.AdamW([p], lr=0.25, weight_decay=0.0, eps=0.0)
    with torch.inference_mode():
        optimizer.state_dict()
    p.grad = torch.ones_like(p)
    optimizer.step()
    assert_close(p, torch.full((3,), 0.75, dtype=torch.float64))


def test_looking_at_the_state_again_runs_no_line_for_each_parameter():
    optimizers = [ak.AdamW([nn.Parameter(torch.ones(1)) for _ in range(n)]) for n in (1, 50)]
    assert [len(optimizer.state) for optimizer in optimizers] == [1, 50]
    few, many = (faults.count_lines(lambda o=optimizer: o.state) for optimizer in optimizers)
    assert few == many


def test_state_that_a_subclass_has_added_is_loaded():
    saved, optimizer = trained(), trained(seed=1)
    saved.state[parameters(saved)[0]]["slow"], saved.state["cycles"] = torch.full((2, 3), 7.0), 5
    optimizer.load_state_dict(saved.state_dict())
    assert optimizer.state["cycles"] == 5
    assert optimizer.state[parameters(optimizer)[0]]["slow"].tolist() == [[7.0] * 3] * 2


@pytest.mark.parametrize("key", ["exp_avg", "residual"])
def test_an_infinite_saved_value_that_would_reach_the_weights_is_refused(key):
    saved = trained().state_dict()
    saved["state"][0][key][0, 0] = -math.inf
    with pytest.raises(ValueError, match=f"{key} of .* holds an infinity"):
        trained().load_state_dict(saved)


def test_a_group_that_computes_its_values_is_asked_for_them():
    class Paused(dict):
        def __getitem__(self, key):
            return 0.0 if key == "lr" else super().__getitem__(key)

    p = nn.Parameter(torch.ones(1))
    optimizer = ak.AdamW([Paused(params=[p])], lr=0.1)
    p.grad = torch.ones(1)
    optimizer.step()
    assert p.item() == 1.0 and optimizer.state[p]["step"] == 1
