"""Norms for each tensor, `skip` and `clip`: alone, in an optimizer and under `TrainStep`."""

import copy
import json
import math
import random
import statistics

import oracle
import pytest
import torch
from optimizer_support import Linear, assert_all_same, everything, holding, step_with
from oracle import assert_close, wide, with_grads

import agron_kernels as ak


@pytest.mark.parametrize("p", [1.0, 2.0, 3.0, math.inf])
def test_grad_norms(backend, p):
    grads = [torch.randn(20_000), None, torch.randn(0), torch.randn(5, 3).bfloat16().T, 1e30 * torch.randn(9)]
    grads += [torch.randn(8)[::2], 1e-30 * torch.randn(3), torch.tensor([1, math.inf]), torch.tensor([math.nan])]
    found = ak.grad_norms(with_grads(*grads), p, backend=backend)
    assert found.dtype is torch.float32
    assert_close(found, [0 if g is None else oracle.norm([g], p) for g in grads], scale=0)


def test_grad_norms_of_sparse_shared_and_no_gradients():
    shared, sparse = torch.full((4,), 2.0), torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), check_invariants=True)
    assert ak.grad_norms(with_grads(shared, sparse, shared)).tolist() == [4, 3, 4]
    with pytest.warns(UserWarning, match="no parameter has a gradient"):
        assert ak.grad_norms(with_grads(None, None)).tolist() == [0, 0] and ak.grad_norms([]).shape == (0,)


def test_grad_norms_compiles():
    params = with_grads(torch.randn(5), None, torch.randn(3))
    assert_close(torch.compile(ak.grad_norms, fullgraph=True, backend="aot_eager")(params), ak.grad_norms(params))


def test_the_optimizers_norms_are_unscaled_and_unclipped(any_backend):
    params = with_grads(torch.tensor([30.0, 40.0]), None, torch.tensor([120.0]))
    optimizer = ak.SGD([{"params": params[2:]}, {"params": params[:2]}], max_norm=1.0, backend=any_backend)
    assert optimizer.grad_norms.tolist() == [0, 0, 0]
    optimizer.grad_scale = torch.tensor(10.0)
    optimizer.step()
    assert_close(optimizer.grad_norms, [12, 5, 0])
    assert_close(optimizer.grad_norm, 13)


def remembered(skip):
    return json.loads(skip.state_dict()["norms"])


def test_spike_skip_follows_its_formula():
    skip, rng, seen, spikes = ak.SpikeSkip(2.5, 33), random.Random(0), [], 0
    for _ in range(400):
        norm = rng.choice([math.inf, math.nan, 0]) if rng.random() < 0.1 else rng.lognormvariate(0, 0.7)
        window = [min(old, 2 * sorted(seen[-33:])[-3]) for old in seen[-33:]] if len(seen) >= 16 else []
        expected = bool(window) and math.inf > norm > statistics.mean(window) + 2.5 * statistics.stdev(window)
        assert bool(skip(torch.tensor(norm, dtype=torch.float64))) == expected
        seen, spikes = seen + [norm] * (0 < norm < math.inf), spikes + expected
    assert spikes > 10 and remembered(skip) == seen[-33:]


def test_spike_skip_accepts_a_constant_norm_and_a_lasting_change():
    skip = ak.SpikeSkip()
    assert not any(skip(torch.tensor(0.1)) for _ in range(200))
    assert [bool(skip(torch.tensor(5.0))) for _ in range(50)] == [True] * 9 + [False] * 41


def test_adagc_follows_its_formula():
    clip, rng, logs, counts = ak.AdaGC(1.2, 0.9, 5), random.Random(0), [None] * 4, [0] * 4
    for step in range(100):
        norms = [0 if rng.random() < 0.2 or (i == 3 and step < 20) else rng.lognormvariate(0, 1) for i in range(4)]
        factors = [1] * 4
        for i, norm in enumerate(norms):
            if norm:
                logs[i] = logs[i] if counts[i] else math.log(norm)
                factors[i] = 1 if counts[i] < 5 else min(1, 1.2 * math.exp(logs[i]) / norm)
                logs[i] += (0.2 if counts[i] < 5 else 0.1) * max(math.log(norm) - logs[i], math.log(0.6))
                counts[i] += 1
        assert_close(clip(torch.tensor(norms, dtype=torch.float64)), factors)
        assert clip(torch.tensor([9, math.nan, 9, 9])).tolist() == [1] * 4


@pytest.mark.parametrize("name", ["AdamW", "LAMB", "Muon"])
def test_a_spike_advances_nothing_but_the_window(name, any_backend):
    params, clip, skip = holding(torch.randn(5, 8), torch.randn(3)), ak.AdaGC(), ak.SpikeSkip(window=4)
    optimizer = getattr(ak, name)(params, clip=clip, skip=skip, noise_std=0.1, ema=ak.EMA(params), backend=any_backend)
    step_with(optimizer, params, range(3))
    before, levels = everything(optimizer), clip.state_dict()
    assert not optimizer.skipped
    step_with(optimizer, params, [3], size=100.0)
    assert optimizer.skipped and optimizer.state_dict()["param_groups"][0]["noise_count"] == 3
    assert_close(optimizer.grad_norm, oracle.norm([p.grad for p in params]))
    assert_all_same(everything(optimizer), before)
    assert clip.state_dict() == levels and len(remembered(skip)) == 4


@pytest.mark.parametrize("where", ["optimizer", "TrainStep", "TrainStep with a stock optimizer"])
def test_clip_gets_what_max_norm_left_and_noise_comes_last(where, any_backend):
    def clip(norms):
        seen.append(norms)
        return 0.1 / norms  # infinite for the gradient of zeros

    grads, seen = [torch.tensor([3.0, 4.0]), torch.tensor([12.0]), torch.zeros(3)], []
    params = (model := Linear(*map(torch.zeros_like, grads))).weights
    generator, key = oracle.seeded()
    options = {"max_norm": 6.5, "clip": clip, "noise_std": 0.01, "generator": generator, "backend": any_backend}
    if where == "optimizer":
        model(*grads).backward()
        ak.SGD(params, 1.0, **options).step()
    else:
        optimizer = ak.SGD(params, 1.0, backend=any_backend) if where == "TrainStep" else torch.optim.SGD(params, 1.0)
        assert_close(ak.TrainStep(model, optimizer, **options)(*grads).grad_norms, [5, 12, 0])
    assert_close(seen[0], [2.5, 6, 0])
    for i, expected in enumerate([[0.06, 0.08], [0.1], [0.0] * 3]):
        assert_close(params[i], -wide(expected) - 0.01 * oracle.normals(key, i, params[i].shape), 1e-3, scale=5)


@pytest.mark.parametrize("factor", [0.5, torch.tensor(0.5), torch.tensor([0.5], dtype=torch.bfloat16)])
def test_a_clip_may_return_a_number_or_a_tensor(factor):
    params = with_grads(torch.ones(2))
    params[0].data.zero_()
    ak.SGD(params, 1.0, clip=lambda norms: factor).step()
    assert params[0].tolist() == [-0.5, -0.5]


@pytest.mark.parametrize(
    "options",
    [
        {"clip": lambda norms: -norms},
        {"clip": lambda norms: norms * math.nan},
        {"clip": lambda norms: torch.ones(3)},
        {"clip": lambda norms: None},
        {"skip": lambda norm: norm},
        {"skip": lambda norm: None},
        {"clip": ak.AdaGC},
        {"clip": ak.SpikeSkip()},
        {"skip": ak.AdaGC()},
        {"skip": 6.0},
    ],
)
def test_a_bad_guard_is_named_and_nothing_is_written(options):
    params = holding(torch.ones(2), torch.ones(2))
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        step_with(ak.SGD(params, **options), params, [0])
    assert torch.cat(list(params)).tolist() == [1] * 4


@pytest.mark.parametrize("kind", [ak.SGD, torch.optim.SGD])
def test_a_spike_under_train_step_is_no_overflow_and_survives_a_resume(kind):
    def make():
        optimizer = kind((model := Linear(torch.zeros(3))).weights, 0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        guards = {"skip": ak.SpikeSkip(window=4), "clip": ak.AdaGC(warmup_steps=1), "loss_scale": ak.LossScale(64.0)}
        return ak.TrainStep(model, optimizer, accumulate=2, ema=ak.EMA(model), scheduler=schedule, **guards)

    def window(step, size):
        assert step(torch.full((3,), size)).grad_norms is None
        return step(torch.full((3,), size))

    first = make()
    assert all(window(first, size).stepped for size in (1.0, 1.1, 0.9))
    second = make()
    for part in ("model", "optimizer", "scheduler", "ema"):
        getattr(second, part).load_state_dict(getattr(first, part).state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for step in (first, second):
        before, result = step.model.weights[0].detach().clone(), window(step, 50.0)
        assert (result.stepped, result.overflow) == (False, False) and torch.equal(step.model.weights[0], before)
        assert_close(result.grad_norm, 50 * 3**0.5)
        assert step.ema.num_updates == step.scheduler.last_epoch == 3 and step.loss_scale.value == 64
        assert window(step, 2.0).stepped
    assert_all_same(second.model.weights, first.model.weights)


def test_guards_are_refused_where_each_micro_batch_is_clipped():
    model = Linear(torch.zeros(3))
    with pytest.raises(ValueError, match="per_micro_batch"):
        ak.TrainStep(model, ak.SGD(model.weights, skip=ak.SpikeSkip()), max_norm=1.0, per_micro_batch=["clip"])


@pytest.mark.parametrize("spoilt", [{"norms": "[1, -1]"}, {"norms": "[NaN]"}, {"version": 9, "norms": "[]"}, 3])
def test_a_spoilt_guard_state_changes_nothing(spoilt):
    params = holding(torch.ones(2))
    optimizer = ak.AdamW(params, skip=ak.SpikeSkip())
    saved = copy.deepcopy(optimizer.state_dict())
    step_with(optimizer, params, [0])
    before, saved["param_groups"][0]["skip_state"] = everything(optimizer), spoilt
    with pytest.raises((TypeError, ValueError)):
        optimizer.load_state_dict(saved)
    assert_all_same(everything(optimizer), before)
    assert len(remembered(optimizer.skip)) == 1
