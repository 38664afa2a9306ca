"""`state_dtype="bfloat16"` and `"int8"`: what is stored, that it is unbiased, and how it is saved and converted."""

import copy
import io
import math

import oracle
import pytest
import torch
from allocations import largest_allocation
from layouts import Guarded
from optimizer_support import (
    GROUPS,
    assert_all_same,
    compact_storages,
    every_optimizer,
    every_storage,
    everything,
    holding,
    master_of,
    slot_of,
    step_with,
)
from oracle import assert_close, wide

import agron_kernels as ak

BF16 = torch.bfloat16


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_a_neighbour(state, key, truth, is_square):
    """The stored value is at most one step of its format away from the exact one."""
    found = slot_of(state, key)
    if key in state:
        assert_close(state[key], truth, 2**-7, scale=0.1 * float(truth.abs().max()))
        return
    scales = truth.abs().unflatten(-1, (-1, 32)).amax(-1)
    assert_close(state[f"{key}_scales"], scales)
    shares = [x / scales.repeat_interleave(32, -1) for x in (found, truth)]
    codes = [255 * x.sqrt() if is_square else 254 * x / (1 + x.abs()) for x in shares]
    assert (codes[0] - codes[1]).abs().max() <= 1.001


def check_one_step(name, params, state_dtype, backend):
    """The formula starts from the state as it was stored, so only this step's rounding separates the two."""
    settings = GROUPS[name][1]
    optimizer = getattr(ak, name)(params, 0.01, **settings, state_dtype=state_dtype, backend=backend)
    slots = {"SGD": {"m": "momentum_buffer"}, "Muon": {"m": "momentum_buffer"}, "Lion": {"m": "exp_avg"}}.get(
        name, {"m": "exp_avg", "v": "exp_avg_sq"} | ({"peak": "max_exp_avg_sq"} if settings.get("amsgrad") else {})
    )
    step_with(optimizer, params, [0])
    truths = [getattr(oracle, name)(master_of(optimizer, p), **settings) for p in params]
    starts = [truth.p for truth in truths]
    for truth, p in zip(truths, params, strict=True):
        vars(truth).update({field: slot_of(optimizer.state[p], key) for field, key in slots.items()}, t=1)
    step_with(optimizer, params, [1])
    for truth, start, p in zip(truths, starts, params, strict=True):
        truth.step(wide(p.grad), 0.01)
        for field, key in slots.items():
            assert_a_neighbour(optimizer.state[p], key, getattr(truth, field), is_square=field != "m")
        precision = torch.finfo(p.dtype).eps / 256 if "residual_int8" in optimizer.state[p] else 0
        allowed = (0.06 if name == "Muon" else 1e-5) * (truth.p - start).abs().max() + (
            precision + 3e-7
        ) * truth.p.abs()
        assert ((master_of(optimizer, p) - truth.p).abs() <= allowed).all()
        assert_close(p, master_of(optimizer, p))


@compact_storages
def test_one_step_of_adamw(state_dtype, backend, dtype):
    shapes = [(128, 32), (129, 32), (3, 5472), (33, 125)]
    guarded = [Guarded(torch.randn(shape).to(dtype), offset=i == 1) for i, shape in enumerate(shapes)]
    check_one_step("AdamW", holding(*(g.tensor for g in guarded)), state_dtype, backend)
    for g in guarded:
        g.assert_intact()


@compact_storages
@pytest.mark.parametrize("name", [name for name in GROUPS if name != "AdamW"])
def test_one_step_of_the_others(name, state_dtype, any_backend):
    check_one_step(name, holding(torch.randn(33, 160).to(BF16)), state_dtype, any_backend)


@pytest.mark.parametrize(
    ("state_dtype", "expected"), [("float32", (12, 8)), ("bfloat16", (6, 4)), ("int8", (3.25, 2.25))]
)
def test_bytes_of_state(state_dtype, expected):
    params = holding(torch.ones(64, 64, dtype=BF16), torch.ones(64, 64))
    state = ak.AdamW(params, state_dtype=state_dtype).state
    assert tuple(sum(t.nbytes for t in state[p].values() if t.ndim) / 4096 for p in params) == expected


@compact_storages
def test_no_float32_copy_is_made(state_dtype):
    params = holding(torch.ones(512, 512, dtype=BF16))
    params[0].grad = torch.ones_like(params[0])
    optimizer = ak.AdamW(params, max_norm=1.0, state_dtype=state_dtype, backend="native")
    assert largest_allocation(lambda: (optimizer.step(), optimizer.step())) <= params[0].nbytes


def test_a_tensor_without_whole_blocks_takes_bfloat16_and_a_group_may_choose(any_backend):
    params = holding(
        torch.ones(127, 32), torch.ones(128, 33), torch.ones(64, 128).T, torch.ones(4096), torch.ones(4096)
    )
    groups = [{"params": params[:4]}, {"params": params[4:], "state_dtype": "float32"}]
    optimizer = ak.Lion(groups, state_dtype="int8", backend=any_backend)
    step_with(optimizer, params, [0])
    found = [next(t.dtype for key, t in optimizer.state[p].items() if key != "step") for p in params]
    assert found == [BF16, BF16, BF16, torch.int8, torch.float32]


@compact_storages
@pytest.mark.parametrize("which", ["reference", "native"])
def test_a_mean_square_follows_a_fall_beside_large_neighbours(state_dtype, which):
    """Rounding to nearest would leave it where it was, since each step asks for a thousandth."""
    params = holding(torch.zeros(4096))
    optimizer, truth = ak.AdamW(params, state_dtype=state_dtype, backend=which), oracle.AdamW(torch.zeros(2))
    for step in range(1200):
        sizes = torch.tensor([1.0, 1.0 if step < 400 else 0.1])
        params[0].grad = sizes.repeat(2048)
        optimizer.step()
        truth.step(wide(sizes), 1e-3)
    for key, expected in (("exp_avg", truth.m), ("exp_avg_sq", truth.v)):
        torch.testing.assert_close(
            slot_of(optimizer.state[params[0]], key).view(-1, 2).mean(0), expected, rtol=0.02, atol=0
        )


@compact_storages
def test_rounding_is_unbiased(state_dtype, backend):
    """All blocks hold the same values, so the mean over the blocks shows any bias."""
    row = torch.linspace(-0.9, 1, 32).to(BF16)
    params = holding(torch.ones(2048, 32, dtype=BF16))
    params[0].grad = row.repeat(2048, 1)
    optimizer = ak.AdamW(params, 2.0**-19, weight_decay=0.0, state_dtype=state_dtype, backend=backend)
    optimizer.step()
    state = optimizer.state[params[0]]
    assert_close(slot_of(state, "exp_avg").mean(0) / (0.1 * wide(row)), torch.ones(32), 5e-4)
    assert_close(slot_of(state, "exp_avg_sq").mean(0) / (0.001 * wide(row) ** 2), torch.ones(32), 1e-3)
    assert_close(
        (1 - master_of(optimizer, params[0]).mean(0)) * 2**19, wide(row).sign(), 0.1
    )  # a 16th of the residual's unit


def test_every_back_end_draws_the_codes_of_the_definition(backend):
    """The kernels use closed forms. Only a draw within rounding error of its odds may fall the other way."""
    grad = torch.randn(2051, 32) * torch.logspace(0, -4, 32) * torch.logspace(-10, 10, 2051)[:, None]
    grad[:, 5] = grad[7] = 0
    states = []
    for which in (backend, "reference"):
        params = holding(torch.zeros_like(grad))
        params[0].grad = grad.clone()
        optimizer = ak.AdamW(params, state_dtype="int8", backend=which)
        optimizer.step()
        states.append(optimizer.state[params[0]])
    for key in ("exp_avg_codes", "exp_avg_sq_codes"):
        gaps = states[0][key].int() - states[1][key].int()
        assert gaps.abs().max() <= 1 and gaps.count_nonzero() <= 6 and not states[0][key][grad == 0].any()
    assert states[0]["exp_avg_sq_codes"][grad != 0].all()


@compact_storages
@pytest.mark.parametrize("size", [0.0, 1e-30, 1e-18, 1e15])
def test_gradients_of_any_size(state_dtype, size, any_backend):
    params = holding(torch.zeros(128, 32, dtype=BF16))
    params[0].grad = (size * torch.logspace(0, -6, 32)).repeat(128, 1).to(BF16)
    optimizer = ak.AdamW(params, 0.1, weight_decay=0.0, state_dtype=state_dtype, backend=any_backend)
    truth = oracle.AdamW(params[0], weight_decay=0.0)
    for _ in range(3):
        optimizer.step()
        truth.step(wide(params[0].grad), 0.1)
    assert_close(params[0][:, 0], truth.p[:, 0], 0.02)
    assert params[0].abs().max() <= 1  # a mean square that was rounded to 0 would throw its weight far away


@compact_storages
@pytest.mark.parametrize("kind", [BF16, torch.float16], ids=["bf16", "fp16"])
def test_a_step_of_nothing_keeps_every_finite_weight(state_dtype, kind, backend):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(kind).nan_to_num(0, 0, 0)
    values[values.float().abs() < 1e-37] = 0  # CPUs flush float32's denormals
    params = holding(values.clone())
    params[0].grad = torch.zeros_like(values)
    ak.AdamW(params, weight_decay=0.0, state_dtype=state_dtype, backend=backend).step()
    assert torch.equal(params[0], values)


@every_optimizer
@every_storage
def test_a_run_resumes_bit_for_bit(name, state_dtype):
    def make(params):
        options = {"skip": ak.SpikeSkip(3.0, 4), "clip": ak.AdaGC(warmup_steps=2), "noise_std": 0.1}
        return getattr(ak, name)(params, **GROUPS[name][0], state_dtype=state_dtype, **options)

    params = holding(torch.randn(128, 32).to(BF16), torch.randn(64, 64), torch.randn(5).half())
    first = make(params)
    step_with(first, params, range(4))
    twins, whole = copy.deepcopy(params), copy.deepcopy(first)
    second = make(twins)
    second.load_state_dict(reloaded(first.state_dict()))
    for optimizer in (first, second, whole):
        step_with(optimizer, optimizer.param_groups[0]["params"], [4], size=5.0)
        assert optimizer.skipped
        step_with(optimizer, optimizer.param_groups[0]["params"], range(5, 8), size=1.2)
    assert_all_same(everything(second), everything(first))
    assert_all_same(everything(whole), everything(first))


@every_storage
@pytest.mark.parametrize("saved_as", ["float32", "bfloat16", "int8", "torch"])
@pytest.mark.parametrize("how", ["load", "assign"])
def test_any_form_becomes_any_other(saved_as, state_dtype, how, dtype):
    params = holding(torch.randn(128, 32).to(dtype))
    p = params[0]
    first = torch.optim.AdamW(params, 0.01, eps=1e-3) if saved_as == "torch" else ak.AdamW(params, state_dtype=saved_as)
    step_with(first, params, range(3))
    weight, master = p.detach().clone(), master_of(first, p)
    slots = {key: slot_of(first.state[p], key) for key in ("exp_avg", "exp_avg_sq")}
    second = ak.AdamW(params, state_dtype=state_dtype if how == "load" else saved_as.replace("torch", "float32"))
    second.load_state_dict(reloaded(first.state_dict()))
    if how == "assign":  # This step changes nothing but the form.
        second.param_groups[0]["state_dtype"] = state_dtype
        step_with(second, params, [0], size=math.inf)
    assert second.state[p].keys() == ak.AdamW(params, state_dtype=state_dtype).state[p].keys()
    assert second.state[p]["step"] == 3 and torch.equal(p, weight)
    for key, before in slots.items():
        error = {"float32": 1e-6, "bfloat16": 0.004, "int8": 0.01}[state_dtype]
        assert (slot_of(second.state[p], key) - before).norm() <= error * before.norm()
    spacing = torch.finfo(dtype).eps * master.abs().clamp(min=torch.finfo(dtype).tiny)
    assert ((master_of(second, p) - master).abs() <= spacing / (200 if state_dtype == "int8" else 4000)).all()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: state.pop("exp_avg_scales"),
        lambda state: state.update(exp_avg_codes=state["exp_avg_codes"].float()),
        lambda state: state.update(exp_avg_sq_codes=state["exp_avg_sq_codes"].view(torch.int8)),
        lambda state: state.update(exp_avg_scales=state["exp_avg_scales"][:64]),
        lambda state: state.update(exp_avg_scales=state["exp_avg_scales"].to(BF16)),
        lambda state: state.update(residual_int8=state["residual_int8"].to(BF16)),
    ],
)
def test_spoilt_state_is_refused_on_load_and_on_a_step(spoil, any_backend):
    params = holding(torch.randn(128, 32).to(BF16))
    optimizer = ak.AdamW(params, state_dtype="int8", backend=any_backend)
    step_with(optimizer, params, [0])
    saved, before = copy.deepcopy(optimizer.state_dict()), everything(optimizer)
    spoil(saved["state"][0])
    with pytest.raises((TypeError, ValueError), match=r"_scales|_codes|_int8"):
        optimizer.load_state_dict(saved)
    assert_all_same(everything(optimizer), before)
    spoil(optimizer.state[params[0]])
    with pytest.raises((TypeError, ValueError), match=r"_scales|_codes|_int8"):
        optimizer.step()
    assert_all_same(params, before[:1])


def test_only_a_state_that_needs_it_has_the_new_version():
    params = holding(torch.ones(2))
    options = [{}, {"state_dtype": "int8"}, {"skip": ak.SpikeSkip()}, {"clip": torch.ones_like}]
    assert [ak.AdamW(params, **own).state_dict()["version"] for own in options] == [1, 2, 2, 1]
