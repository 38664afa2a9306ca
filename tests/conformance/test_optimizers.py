"""Each optimizer against its float64 formula and against PyTorch's class. test_adamw.py covers what they share."""

import copy
import math

import oracle
import pytest
import torch
from layouts import LAYOUTS, Guarded
from optimizer_support import (
    Linear,
    assert_all_same,
    every_optimizer,
    everything,
    grouped,
    holding,
    master_of,
    step_with,
)
from oracle import assert_close, seeded, wide
from torch import nn

import agron_kernels as ak

MUON_TOLERANCE = 0.06  # Its iteration is in bfloat16, and multiplies the error of a small singular value by up to 480.


def assert_moved_alike(name, found, truth, start, tolerance=2e-5):
    """Judged by how far the weight has moved, plus the float32 rounding of the weight itself."""
    tolerance = max(tolerance, MUON_TOLERANCE if name == "Muon" and start.ndim > 1 else 0)
    assert (found - truth).norm() <= tolerance * (truth - start).norm() + 4e-7 * truth.norm()


def check_steps(name, params, backend, steps, noise_std=0.0, maximize=False, make_grad=torch.randn_like, **options):
    (groups, settings), (generator, key), ema = grouped(name, params), seeded(), ak.EMA(params, 0.9, backend=backend)
    options |= {"max_norm": 2.0, "noise_std": noise_std, "ema": ema, "generator": generator, "backend": backend}
    optimizer = getattr(ak, name)(groups, 0.01, maximize=maximize, **options)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    truths = [getattr(oracle, name)(p, **own) for p, own in zip(params, settings, strict=True)]
    positions = {p: i for i, p in enumerate(p for group in groups for p in group["params"])}
    starts, averages = [wide(p) for p in params], [wide(p) for p in params]
    for step in range(steps):
        for p in params:
            p.grad = make_grad(p) * (1 + step % 3)
        optimizer.step()
        schedule.step()
        for i, g in enumerate(oracle.clipped([p.grad for p in params], 2.0)):
            g = g + noise_std * oracle.normals(key, positions[params[i]], g.shape, count=step)
            truths[i].step(-g if maximize else g, 0.01 * 0.99**step)
            averages[i] = 0.9 * averages[i] + 0.1 * wide(params[i])
    for i, p in enumerate(params):
        assert optimizer.state[p]["step"] == steps
        assert_moved_alike(name, master_of(optimizer, p), truths[i].p, starts[i], 2e-3 if noise_std else 2e-5)
        assert_close(ema.shadow[str(i)], averages[i], scale=1.0)


@every_optimizer
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_shapes_at_the_edges_of_vectors_and_tiles(name, backend, kind):
    shapes = [(), (0,), (1,), (33,), (1025,), (8193,), (0, 3), (7, 33), (33, 7), (7, 33), (9, 2, 3, 5), (3, 3000)]
    guarded = [Guarded(0.1 * torch.randn(shape).to(kind), offset=i % 3 % 2) for i, shape in enumerate(shapes)]
    params = holding(*(g.tensor for g in guarded if name != "Muon" or g.tensor.numel()))
    check_steps(name, params, backend, 3)
    for g in guarded:
        g.assert_intact()


@every_optimizer
def test_hundreds_of_steps(name, any_backend):
    params = holding(*(torch.randn(shape) for shape in [(50,), (7,), (3, 12), (12, 3)]))
    check_steps(name, params, any_backend, 200)


@pytest.mark.parametrize("name", ["SGD", "LAMB", "Muon"])
def test_noise_and_maximize_in_float16(name, any_backend):
    params = holding(*(torch.randn(shape).half() for shape in [(50,), (7,), (3, 12), (12, 3)]))
    check_steps(name, params, any_backend, 3, noise_std=0.05, maximize=True)


@pytest.mark.parametrize("name", ["LAMB", "Muon"])
def test_whole_tensor_arithmetic_with_any_strides(name, any_backend):
    def make_grad(p):
        return Guarded(torch.randn(3, 4, 5), order=(2, 0, 1)).tensor

    guarded = [Guarded(torch.randn(3, 4, 5), **layout) for layout in [*LAYOUTS.values(), {"order": (0, 2, 1)}]]
    options = {"flatten": True} if name == "Muon" else {}
    check_steps(name, holding(*(g.tensor for g in guarded)), any_backend, 3, make_grad=make_grad, **options)
    for g in guarded:
        g.assert_intact()


@every_optimizer
def test_a_non_finite_gradient_changes_no_bit(name, any_backend):
    params = holding(torch.randn(3, 4), torch.randn(5))
    optimizer = getattr(ak, name)(grouped(name, params)[0], ema=ak.EMA(params), backend=any_backend)
    step_with(optimizer, params, [0])
    before = everything(optimizer)
    params[1].grad[0] = math.nan
    optimizer.step()
    assert optimizer.skipped
    assert_all_same(everything(optimizer), before)


@every_optimizer
@pytest.mark.parametrize("driver", ["TrainStep", "GradScaler"])
def test_under_a_loss_scale(name, driver):
    """Step 7 overflows. The loss is linear, so the gradients are known."""
    params = (model := Linear(torch.randn(3, 12), torch.randn(5))).weights
    groups, settings = grouped(name, params)
    optimizer, starts = getattr(ak, name)(groups, 0.01, max_norm=3.0), [wide(p) for p in params]
    truths = [getattr(oracle, name)(p, **own) for p, own in zip(params, settings, strict=True)]
    scaler = torch.amp.GradScaler("cpu")
    step = ak.TrainStep(model, optimizer, loss_scale=ak.LossScale()) if driver == "TrainStep" else None
    for i in range(200):
        grads = [torch.randn_like(p) * (math.inf if i == 7 else 1) for p in params]
        if step is None:
            optimizer.zero_grad()
            scaler.scale(model(*grads)).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            assert step(*grads).stepped == (i != 7)
        for truth, g in zip(truths, oracle.clipped(grads, 3.0), strict=True) if i != 7 else ():
            truth.step(g, 0.01)
    for p, truth, start in zip(params, truths, starts, strict=True):
        assert_moved_alike(name, wide(p), truth.p, start)


@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD", "Muon"])
def test_pytorchs_own_inputs(name):
    with torch.backends.__allow_nonbracketed_mutation():  # The import would freeze torch's flags for other tests.
        from torch.testing._internal import common_optimizers as common
    (info,) = [info for info in common.optim_db if info.optim_cls is getattr(torch.optim, name)]
    for given in info.optim_inputs_func(device="cpu"):
        params = holding(torch.randn(4, 24), torch.randn(24, 4))
        twins, starts = copy.deepcopy(params), [wide(p) for p in params]
        step_with(getattr(ak, name)(params, **given.kwargs), params, range(20))
        step_with(info.optim_cls(list(twins), **given.kwargs), twins, range(20))
        for p, twin, start in zip(params, twins, starts, strict=True):
            assert_moved_alike(name, wide(p), wide(twin), start, 2e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"amsgrad": True, "maximize": True}),
        ("Adam", {"weight_decay": 0.1}),
        ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("SGD", {}),
        ("Muon", {"momentum": 0.8}),
    ],
)
def test_checkpoints_pass_between_pytorch_and_us(name, options):
    params = holding(torch.randn(4, 24))
    twins, start, stock = copy.deepcopy(params), wide(params[0]), getattr(torch.optim, name)
    step_with(stock(list(params), 0.01, **options), params, range(15))
    relay = stock(list(twins), 0.01, **options)
    for leg, kind in enumerate((stock, getattr(ak, name), stock)):
        state, relay = relay.state_dict(), kind(list(twins))
        relay.load_state_dict(state)
        step_with(relay, twins, range(5 * leg, 5 * leg + 5))
    assert_moved_alike(name, wide(twins[0]), wide(params[0]), start, 1e-4)


@pytest.mark.parametrize("ours", ["AdamW", "SGD", "Lion", "LAMB", "Muon"])
@pytest.mark.parametrize("theirs", ["AdamW", "SGD", "Lion", "Muon"])
def test_the_state_of_another_algorithm_is_refused(ours, theirs):
    params = holding(torch.randn(3, 4))
    saved, optimizer = getattr(ak, theirs)(params).state_dict(), getattr(ak, ours)(params)
    if ours == theirs or (ours, theirs) == ("LAMB", "AdamW"):  # those two keep the same moments
        optimizer.load_state_dict(saved)
        assert optimizer.state[params[0]]["step"] == 0
    else:
        with pytest.raises(ValueError):
            optimizer.load_state_dict(saved)


@pytest.mark.parametrize(("name", "key", "value"), [("SGD", "momentum", 0.9), ("AdamW", "amsgrad", True)])
def test_a_setting_that_needs_state_is_switched_on_and_off_in_mid_run(name, key, value, any_backend):
    params = holding(torch.randn(20))
    twins = copy.deepcopy(params)
    ours, stock = getattr(ak, name)(params, 0.1, backend=any_backend), getattr(torch.optim, name)(twins, 0.1)
    for leg, setting in enumerate((0, value, 0, value)):
        if key == "amsgrad" and leg == 1:  # PyTorch would raise a KeyError
            stock.state[twins[0]]["max_exp_avg_sq"] = torch.zeros(20)
        for optimizer, side in ((ours, params), (stock, twins)):
            optimizer.param_groups[0][key] = type(value)(setting)
            step_with(optimizer, side, range(3 * leg, 3 * leg + 3), size=0.1**leg)
    assert_close(params[0], twins[0])


def test_lamb_takes_a_ratio_of_1_where_a_norm_is_0(any_backend):
    params = holding(torch.zeros(3), torch.ones(3))
    params[0].grad, params[1].grad = torch.ones(3), torch.zeros(3)
    ak.LAMB(params, 0.1, eps=0.0, weight_decay=0.0, always_adapt=True, backend=any_backend).step()
    assert_close(torch.cat(list(params)), [-0.1] * 3 + [1] * 3)


def test_muon_leaves_a_matrix_without_a_gradient_and_decays_one_with_zeros(any_backend):
    params = holding(torch.ones(2, 3), torch.ones(2, 3))
    params[1].grad = torch.zeros(2, 3)
    ak.Muon(params, 0.5, 0.5, backend=any_backend).step()
    assert_close(torch.stack(list(params)), torch.tensor([1, 0.75]).view(2, 1, 1).expand(2, 2, 3))


def test_muon_on_matrices_of_several_panels():
    check_steps("Muon", holding(torch.randn(400, 700), torch.randn(600, 200), torch.randn(400, 700)), None, 2)


def test_a_cyclic_scheduler_moves_muons_momentum_and_a_group_sets_adams_eps():
    optimizer = ak.Muon([{"params": holding(torch.ones(2, 2)), "use_muon": False, "eps": 0.5}])
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10, max_momentum=0.9)
    assert [optimizer.param_groups[0][key] for key in ("momentum", "betas", "adam_eps")] == [0.9, (0.9, 0.95), 0.5]


def test_adam_stays_decoupled_when_it_loads_our_adamw():
    params = holding(torch.ones(1))
    optimizer = ak.Adam(params, decoupled_weight_decay=True)
    optimizer.load_state_dict(ak.AdamW(params, 0.1).state_dict())
    step_with(optimizer, params, [0], size=0.0)
    assert_close(params[0], [0.999])


def test_a_group_without_muon_takes_adamw_exactly():
    params = holding(torch.randn(5, 6))
    twins = copy.deepcopy(params)
    step_with(ak.Muon([{"params": params, "use_muon": False}], 0.1), params, range(5))
    step_with(ak.AdamW(twins, 0.1, (0.9, 0.95), weight_decay=0.1), twins, range(5))
    assert_all_same(params, twins)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"differentiable": True}),
        ("AdamW", {"state_dtype": "float16"}),
        ("AdamW", {"state_dtype": torch.int8}),
        ("Adam", {"amsgrad": "no"}),
        ("SGD", {"nesterov": True}),
        ("SGD", {"momentum": -0.1}),
        ("SGD", {"dampening": 2}),
        ("Lion", {"betas": (0.9,)}),
        ("LAMB", {"eps": math.nan}),
        ("Muon", {"ns_steps": 100}),
        ("Muon", {"ns_coefficients": (1, 2)}),
        ("Muon", {"adjust_lr_fn": "rms"}),
        ("Muon", {"adam_eps": -1}),
    ],
)
def test_a_bad_setting_is_named(name, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        getattr(ak, name)(nn.Linear(2, 2).parameters(), **options)
