import collections
import copy
import math

import oracle
import pytest
import torch
from layouts import LAYOUTS, SIZES, Guarded
from optimizer_support import assert_all_same, everything, holding
from oracle import assert_close, assert_same_bits, seeded, wide
from torch import nn

import agron_kernels as ak


def check_steps(params, make_grad, backend, steps, noise_std=0.0):
    """Two groups under a schedule, with clip and EMA, against the formulas. Judged by how far each weight moved."""
    settings = [{"weight_decay": 0.1}, {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.0}]
    half, (generator, key) = len(params) // 2, seeded()
    groups = [{"params": list(params)[:half], **settings[0]}, {"params": list(params)[half:], **settings[1]}]
    ema = ak.EMA(params, 0.9, backend=backend)
    optimizer = ak.AdamW(groups, 0.01, max_norm=2.0, noise_std=noise_std, ema=ema, generator=generator, backend=backend)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    truths = [oracle.AdamW(p, **settings[i >= half]) for i, p in enumerate(params)]
    averages = [wide(p) for p in params]
    for step in range(steps):
        grads = [make_grad(p) for p in params]
        before = [g.clone() for g in grads]
        for p, g in zip(params, grads, strict=True):
            p.grad = g
        optimizer.step()
        schedule.step()
        assert_all_same(grads, before)
        assert_close(optimizer.grad_norm, oracle.norm(grads))
        for i, (truth, g) in enumerate(zip(truths, oracle.clipped(grads, 2.0), strict=True)):
            truth.step(g + noise_std * oracle.normals(key, i, g.shape, count=step), 0.01 * 0.99**step)
            averages[i] = 0.9 * averages[i] + 0.1 * wide(params[i])
    # Noise is good to 1e-3 of its size, and a first step divides by a gradient that may be far smaller.
    slack = 1e-3 if noise_std else 4e-6
    for i, (p, truth) in enumerate(zip(params, truths, strict=True)):
        state = optimizer.state[p]
        assert state["step"] == steps and state["exp_avg"].dtype is state["exp_avg_sq"].dtype is torch.float32
        for found, expected in ((wide(p) + wide(state.get("residual", 0.0)), truth.p), (state["exp_avg"], truth.m)):
            error = (wide(found) - expected).norm()
            assert error <= slack * max(expected.norm(), 0.01)
        assert_close(ema.shadow[str(i)], averages[i], scale=0.1)
    assert not optimizer.skipped and ema.num_updates == steps


@pytest.mark.parametrize("noise_std", [0.0, 0.01])
def test_sizes_at_every_tile_edge(backend, dtype, noise_std):
    guarded = [Guarded(0.1 * torch.randn(size).to(dtype), offset=size % 2) for size in [*SIZES, 65537]]
    check_steps(holding(*(g.tensor for g in guarded)), torch.randn_like, backend, 3, noise_std)
    for g in guarded:
        g.assert_intact()


def test_hundreds_of_steps(any_backend):
    check_steps(holding(torch.randn(50), torch.randn(3, 4)), torch.randn_like, any_backend, 300)


@pytest.mark.parametrize("noise_std", [0.0, 0.01])
def test_any_strides(any_backend, noise_std):
    guarded = [Guarded(0.1 * torch.randn(3, 4, 5), **layout) for layout in LAYOUTS.values()]
    params = holding(*(g.tensor for g in guarded))
    check_steps(params, lambda p: Guarded(torch.randn(3, 4, 5), order=(2, 0, 1)).tensor, any_backend, 3, noise_std)
    for g in guarded:
        g.assert_intact()


def run(optimizer, params, seeds, scaler=None, unscale=False):
    for seed in seeds:
        torch.manual_seed(seed)
        optimizer.zero_grad()
        loss = sum((p * torch.randn_like(p)).abs().sum() for p in params)
        if scaler is None:
            loss.backward()
            optimizer.step()
            continue
        scaler.scale(loss * (math.inf if seed == 2 else 1)).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("kind", [torch.float32, torch.float64, torch.complex64])
def test_it_continues_a_torch_checkpoint_and_torch_continues_ours(kind):
    params = holding(torch.randn(30, dtype=kind))
    twins = copy.deepcopy(params)
    stock, relay = torch.optim.AdamW(params, 0.01), torch.optim.AdamW(twins, 0.01)
    run(stock, params, range(60))
    for leg, kind_of_optimizer in enumerate((torch.optim.AdamW, ak.AdamW, torch.optim.AdamW)):
        state, relay = relay.state_dict(), kind_of_optimizer(twins)
        relay.load_state_dict(state)
        run(relay, twins, range(20 * leg, 20 * leg + 20))
    assert_close(twins[0], params[0])


@pytest.mark.parametrize("unscale", [False, True])
def test_with_grad_scaler(any_backend, unscale):
    params = holding(torch.randn(30))
    twins, scaler = copy.deepcopy(params), torch.amp.GradScaler(params[0].device.type, init_scale=1024.0)
    scaled, plain = (ak.AdamW(side, 0.1, eps=0.1, max_norm=3.0, backend=any_backend) for side in (params, twins))
    run(scaled, params, range(5), scaler, unscale)
    run(plain, twins, [0, 1, 3, 4])
    assert scaler.get_scale() == 512
    assert_close(scaled.grad_norm, plain.grad_norm)
    assert_close(params[0], twins[0])


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_non_finite_gradient_changes_no_bit(backend, bad):
    model = nn.Sequential(nn.Linear(3, 3).bfloat16(), nn.BatchNorm1d(3), nn.Linear(3, 1).requires_grad_(False))
    params = [p for p in model.parameters() if p.requires_grad]
    optimizer = ak.AdamW(params, noise_std=0.1, ema=ak.EMA(model, warmup="ratio", backend=backend), backend=backend)
    run(optimizer, params, [0])
    with torch.no_grad():
        for t in (model[1].running_mean, model[1].num_batches_tracked, model[2].weight):
            t += 1
    before, noise_count = everything(optimizer), optimizer.state_dict()["param_groups"][0]["noise_count"]
    params[-1].grad[0] = bad
    optimizer.step()
    assert optimizer.skipped and optimizer.state_dict()["param_groups"][0]["noise_count"] == noise_count == 1
    assert_all_same(everything(optimizer), before)


def test_the_ema_follows_what_the_optimizer_does_not_step(any_backend):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    fused, apart = (ak.EMA(model, 0.5, update_every=2, warmup="power", backend=any_backend) for _ in range(2))
    optimizer = ak.AdamW(model[0].parameters(), 0.1, ema=fused, backend=any_backend)
    for _ in range(5):
        model(torch.randn(4, 2))[0].sum().backward()
        model[0].bias.grad = None
        nn.init.normal_(model[1].weight)
        optimizer.step()
        apart.update()
    assert fused.num_updates == 2
    for name, average in apart.shadow.items():
        assert_close(fused.shadow[name].float(), average)


def stepped(params, grads_by_step, backend, lr=0.1):
    optimizer = ak.AdamW(params, lr, weight_decay=0, backend=backend)
    for grads in grads_by_step:
        for p, g in zip(params, grads, strict=True):
            p.grad = None if g is None else torch.full(p.shape, g, dtype=p.dtype)
        optimizer.step()
    return optimizer


def test_layouts_differ(backend):
    base = torch.zeros(4)
    stepped(holding(base[::2]), [[1]], backend)
    assert_close(base, [-0.1, 0, -0.1, 0])


def test_each_parameter_counts_its_own_steps(backend):
    params = holding(torch.ones(1), torch.ones(1))
    stepped(params, [[1, None], [1, 1]], backend, lr=torch.tensor(0.1))
    assert_close(torch.cat(list(params)), [0.8, 0.9])


def test_where_eps_goes(backend):
    params = holding(torch.zeros(1))
    stepped(params, [[1e-8]], backend)
    assert_close(params[0], [-0.05])


def test_bfloat16_weights_do_not_freeze(backend):
    params = holding(torch.ones(1).bfloat16())
    stepped(params, [[1]] * 100, backend, lr=1e-3)
    assert_close(params[0], [0.9])


def test_reload_keeps_float32_state_and_the_noise_stream(any_backend, tmp_path):
    params = holding(torch.randn(40).bfloat16())
    first = ak.AdamW(params, noise_std=0.5, backend=any_backend)
    run(first, params, range(3))
    first.state[params[0]]["exp_avg"].fill_(1.001)
    twins = copy.deepcopy(params)
    second = ak.AdamW(twins, lr=5.0, noise_std=0.5, backend=any_backend)
    torch.save(first.state_dict(), tmp_path / "optimizer.pt")
    second.load_state_dict(torch.load(tmp_path / "optimizer.pt", weights_only=True))
    assert_same_bits(second.state[twins[0]]["exp_avg"], torch.full((40,), 1.001))
    run(first, params, range(3))
    run(second, twins, range(3))
    assert_all_same(everything(second), everything(first))


def test_a_model_cast_or_unfrozen_after_the_optimizer_was_made(any_backend):
    params = holding(torch.ones(1), torch.ones(1))
    params[1].requires_grad_(False)
    optimizer = ak.AdamW(params, 0.25, weight_decay=0, backend=any_backend)
    params.bfloat16().requires_grad_()
    assert optimizer.step(lambda: (loss := sum(params).sum(), loss.backward())[0]) == 2
    assert_close(torch.cat(list(params)), [0.75, 0.75])


def test_groups_in_another_order_than_the_model_with_gaps_and_swapped_state(any_backend):
    params = holding(*(torch.randn(3) for _ in range(6)))
    ema = ak.EMA(params, 0.5, backend=any_backend)
    groups = [{"params": [params[i] for i in members]} for members in ([4, 0], [], [3], [5, 2, 1])]
    optimizer = ak.AdamW(groups, 0.1, weight_decay=0.1, ema=ema, backend=any_backend)
    truths, averages = [oracle.AdamW(p, weight_decay=0.1) for p in params], [wide(p) for p in params]
    for absent in ((), (3, 5), (0,)):
        for i, p in enumerate(params):
            p.grad = None if i in absent else torch.randn(3)
        optimizer.state[params[4]] = copy.deepcopy(optimizer.state.pop(params[4]))  # as offloading does
        versions = [p._version for p in params]
        optimizer.step()
        assert_close(optimizer.grad_norm, oracle.norm([p.grad for p in params if p.grad is not None]))
        for i, (p, truth) in enumerate(zip(params, truths, strict=True)):
            if i not in absent:
                truth.step(wide(p.grad), 0.1)
            averages[i] = (averages[i] + truth.p) / 2
            assert_close(p, truth.p)
            assert_close(ema.shadow[str(i)], averages[i])
            assert (p._version > versions[i]) == (i not in absent)


def test_a_weight_tied_later_is_averaged_after_its_step_under_both_names(any_backend):
    params = holding(torch.ones(2), torch.ones(2))
    ema = ak.EMA(params, 0.5, backend=any_backend)
    params[1] = params[0]
    params[0].grad = torch.ones(2)
    ak.AdamW(params.parameters(), 0.5, weight_decay=0, ema=ema, backend=any_backend).step()
    assert_close(torch.cat(list(ema.shadow.values())), [0.75] * 4)


@pytest.mark.parametrize(
    "edit",
    [collections.UserDict, lambda state: state | {"step": 0}, lambda state: state | {"step": state["step"].double()}],
    ids=["no dict", "int step", "float64 step"],
)
def test_state_in_another_form_still_steps(any_backend, edit):
    params = holding(torch.ones(1), torch.ones(1))
    optimizer = ak.AdamW([{"params": [p]} for p in params], 0.25, weight_decay=0, backend=any_backend)
    optimizer.state[params[1]] = edit(optimizer.state[params[1]])
    sum(params).backward()
    optimizer.step()
    assert_close(torch.cat(list(params)), [0.75, 0.75])
    assert optimizer.state[params[1]]["step"] == 1


@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq", "step"])
def test_state_that_lacks_a_part_stops_the_step_before_any_group(any_backend, key):
    params = holding(torch.ones(1), torch.ones(1))
    optimizer = ak.AdamW([{"params": [p]} for p in params], backend=any_backend)
    del optimizer.state[params[1]][key]
    sum(params).backward()
    with pytest.raises(ValueError, match=rf"param_groups\[1\].* lacks '{key}'"):
        optimizer.step()
    assert torch.cat(list(params)).tolist() == [1, 1]


def test_a_step_without_gradients_moves_nothing():
    optimizer = stepped(holding(torch.ones(1)), [[None]], None)
    assert optimizer.grad_norm == 0 and everything(optimizer)[0] == 1


@pytest.mark.parametrize(
    ("match", "make"),
    [
        ("of Adam,", lambda: torch.optim.Adam(holding(torch.ones(2)), weight_decay=0.1)),
        ("betas", lambda: torch.optim.SGD(holding(torch.ones(2)))),
        ("sizes", lambda: ak.AdamW(holding(torch.ones(2), torch.ones(2)))),
        (r"exp_avg of param_groups\[0\]\['params'\]\[0\] \(3,\)", lambda: ak.AdamW(holding(torch.ones(3)))),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(match, make):
    optimizer = stepped(holding(torch.ones(2)), [[1]], None)
    before = everything(optimizer)
    with pytest.raises(ValueError, match=match):
        optimizer.load_state_dict(make().state_dict())
    assert_all_same(everything(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 0.1


def test_a_bad_last_group_stops_the_step_before_the_first():
    good, table = nn.Parameter(torch.ones(2)), nn.Embedding(3, 2, sparse=True)
    optimizer = ak.AdamW([{"params": [good]}, {"params": table.parameters()}])
    (good.sum() + table(torch.tensor([0])).sum()).backward()
    with pytest.raises(TypeError, match=r"gradient of param_groups\[1\]\['params'\]\[0\] must be dense"):
        optimizer.step()
    assert good.tolist() == [1, 1] and optimizer.state[good]["step"] == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [("lr", -1), ("betas", (0.9, 1.0)), ("eps", -1), ("weight_decay", math.nan), ("max_norm", 0), ("noise_std", -1)],
)
def test_bad_arguments(name, value):
    with pytest.raises(ValueError, match=name):
        ak.AdamW(holding(torch.ones(1)), **{name: value})


def test_an_ema_on_another_device_is_refused():
    params = holding(torch.ones(1))
    with pytest.raises(ValueError, match="another device"):
        ak.AdamW(params, ema=ak.EMA(params, device="meta"))


def test_an_overwritten_weight_loses_its_residual(backend):
    params = holding(torch.full((1,), 4.0).bfloat16())
    optimizer = stepped(params, [[1]], backend, lr=0.007)
    assert optimizer.state[params[0]]["residual"] != 0
    nn.init.zeros_(params[0])
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    assert params[0] == 0


def test_the_state_follows_lazy_resized_and_reordered_parameters():
    model = nn.ModuleList([nn.LazyLinear(2), nn.Conv2d(2, 2, 2)])
    optimizer = ak.AdamW(model.parameters())
    model[0](torch.ones(3))
    model[1].to(memory_format=torch.channels_last).bias.data = torch.ones(5)
    run(optimizer, list(model.parameters()), [0])
    for p in model.parameters():
        assert optimizer.state[p]["step"] == 1 and optimizer.state[p]["exp_avg"].stride() == p.stride()
    model[1].bias.data, model[1].bias.grad = torch.ones(6), None
    model[1].bias.grad = torch.ones(6)
    with pytest.raises(ValueError, match=r"exp_avg of .* has shape \(5,\)"):
        optimizer.step()


def test_load_hooks_see_the_whole_state():
    optimizer, seen = stepped(holding(torch.ones(1)), [[1]], None), []
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["state"][0].update(step=7))
    optimizer.register_load_state_dict_post_hook(lambda own: seen.extend(s["step"] for s in own.state.values()))
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert seen == [7]


def test_an_overflow_that_only_the_scaler_saw_skips_the_step():
    optimizer = stepped(holding(torch.ones(1)), [[1]], None)
    before, optimizer.found_inf = everything(optimizer), torch.ones(1)
    optimizer.step()
    assert optimizer.skipped
    assert_all_same(everything(optimizer), before)
