"""A state means the same wherever it is loaded, a setting is applied or refused, and PyTorch's conventions hold."""

import copy
import io
import math
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from optimizer_support import Linear, assert_all_same, every_optimizer, everything, holding, step_with
from oracle import assert_close
from torch.distributed.checkpoint._nested_dict import flatten_state_dict

import agron_kernels as ak

STORED = Path(__file__).parents[1] / "data" / "formats" / "guards_v1.pt"


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


# Which rule and storage wrote a state


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(
    "relay", [[ak.Adam], [torch.optim.Adam], [torch.optim.Adam, ak.Adam], [torch.optim.Adam, ak.AdamW], [ak.Adam] * 2]
)
def test_adamws_decay_stays_decoupled_in_adam(relay, steps):
    optimizer = ak.AdamW(params := holding(torch.ones(1)), 0.1, weight_decay=0.1)
    step_with(optimizer, params, range(steps), size=0.0)
    for kind in relay:
        state, optimizer = reloaded(optimizer.state_dict()), kind(params)
        optimizer.load_state_dict(state)
        step_with(optimizer, params, [0], size=0.0)
    assert_close(params[0], [0.99 ** (steps + len(relay))])


def test_an_earlier_adamw_stays_decoupled_and_sheds_what_its_groups_ignored():
    stored = torch.load(STORED, weights_only=True)
    (adam := ak.Adam(holding(torch.full((1,), 0.99)))).load_state_dict(stored["AdamW"])
    for optimizer in (adam, torch.load(io.BytesIO(stored["pickled AdamW"].numpy().tobytes()), weights_only=False)):
        step_with(optimizer, params := optimizer.param_groups[0]["params"], [0], size=0.0)
        assert_close(params[0], [0.99**2])


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD"])
def test_a_distributed_checkpoint_of_an_earlier_release_has_every_key_that_is_asked_for(name, state_dtype):
    options = {"momentum": 0.9, "dampening": 0.5} if name == "SGD" else {}
    options |= {"state_dtype": state_dtype, "clip": ak.AdaGC(), "skip": ak.SpikeSkip()}
    optimizer = getattr(ak, name)(params := holding(torch.ones(128, 32).bfloat16()), **options)
    step_with(optimizer, params, [0])
    on_disk = torch.load(STORED, weights_only=True)["leaves"][f"{name} {state_dtype}"]
    assert sorted(flatten_state_dict(optimizer.state_dict())[0]) == on_disk


@pytest.mark.parametrize("name", ["Muon", "LAMB"])
def test_adam_refuses_its_own_moments_from_another_rule(name):
    params = holding(torch.ones(2))
    for kind in (ak.Adam, ak.AdamW):
        with pytest.raises(ValueError, match=name):
            kind(params).load_state_dict(getattr(ak, name)(params).state_dict())


@pytest.mark.parametrize(("name", "options"), [("SGD", {"momentum": 0.9}), ("Muon", {}), ("AdamW", {})])
def test_pytorch_takes_8_bit_moments_only_once_they_are_converted(name, options):
    params = holding(torch.zeros(128, 32))
    ours, wide = (getattr(ak, name)(params, **options, state_dtype=form) for form in ("int8", "float32"))
    step_with(ours, params, [0])
    (stock := getattr(torch.optim, name)(list(params))).load_state_dict(reloaded(ours.state_dict()))
    with pytest.raises((AttributeError, KeyError)):
        stock.step()
    wide.load_state_dict(reloaded(ours.state_dict()))
    stock.load_state_dict(reloaded(wide.state_dict()))
    key = "exp_avg" if name == "AdamW" else "momentum_buffer"
    assert torch.cosine_similarity(stock.state[params[0]][key], params[0].grad).min() > 0.999
    stock.step()


@pytest.mark.parametrize("kind", [ak.Muon, torch.optim.Muon])
def test_muons_momentum_is_not_dropped_by_a_group_without_muon(kind):
    params = holding(torch.ones(2, 3))
    first, second = kind(list(params)), ak.Muon([{"params": params, "use_muon": False}])
    step_with(first, params, [0])
    with pytest.raises(ValueError, match=r"holds 'momentum_buffer'.*use_muon"):
        second.load_state_dict(first.state_dict())
    assert second.state[params[0]]["step"] == 0


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
@pytest.mark.parametrize("relay", [[torch.optim.SGD], [ak.SGD], [torch.optim.SGD, ak.SGD]])
def test_only_the_first_step_of_sgd_is_not_dampened(relay, state_dtype):
    optimizer = ak.SGD(params := holding(torch.zeros(128, 32)), 1.0, 0.75, 0.5, state_dtype=state_dtype)
    params[0].grad = torch.ones(128, 32)
    for kind in relay:
        state, optimizer = reloaded(optimizer.state_dict()), kind(params)
        optimizer.load_state_dict(state)
        optimizer.step()
    assert params[0].unique().tolist() == [-1 if len(relay) == 1 else -2.25]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_unstepped_sgd_takes_a_distributed_checkpoint(tmp_path):
    params = holding(torch.zeros(3))
    first, second = (ak.SGD(params, 1.0, 0.75, 0.5) for _ in range(2))
    step_with(first, params, [0])
    dcp.save({"optimizer": first}, checkpoint_id=tmp_path)
    dcp.load({"optimizer": second}, checkpoint_id=tmp_path)
    assert_all_same(everything(second), everything(first))


@pytest.mark.parametrize("place", ["optimizer", "TrainStep"])
def test_a_loaded_guard_state_waits_for_its_guard(place):
    def make(**guards):
        if place == "optimizer":
            return ak.SGD(model.weights, **guards)
        return ak.TrainStep(model, torch.optim.SGD(model.weights), **guards)

    model, used = Linear(torch.zeros(2)), {"clip": ak.AdaGC(), "skip": ak.SpikeSkip()}
    used["clip"](torch.ones(1)), used["skip"](torch.ones(()))
    (second := make()).load_state_dict(make(**used).state_dict())
    (third := make()).load_state_dict(reloaded(second.state_dict()))
    for owner in (second, third, pickle.loads(pickle.dumps(second))):
        for name, guard in used.items():
            setattr(owner, name, type(guard)())
            assert getattr(owner, name).state_dict() == guard.state_dict()
        owner.clip = ak.AdaGC()
        assert owner.clip.state_dict() == ak.AdaGC().state_dict()


def test_a_waiting_state_yields_to_a_guards_own_and_is_not_forced_on_another_kind():
    class Other(torch.nn.Module):
        def load_state_dict(self, state):
            self.mean = state["mean"]

    saved, used = ak.SGD(params := holding(torch.zeros(2)), clip=ak.AdaGC()).state_dict(), ak.AdaGC()
    (optimizer := ak.SGD(params)).load_state_dict(saved)
    with pytest.raises(ValueError, match="first set clip = None"):
        optimizer.clip = Other()
    used(torch.ones(1))
    optimizer.clip = used
    assert used.state_dict()["steps"] == 1


@pytest.mark.parametrize("layout", ["float32", "float64", "strided"])
@pytest.mark.parametrize("share", [lambda t: t, lambda t: t.view(())], ids=["one tensor", "views"])
def test_a_shared_step_count_counts_each_step_once(layout, share, any_backend):
    def make():
        values = [torch.ones(6, dtype=torch.float64 if layout == "float64" else None) for _ in range(3)]
        params = holding(*(t[::2] if layout == "strided" else t for t in values))
        return ak.AdamW(params, 0.1, backend=None if layout == "float64" else any_backend), params

    (shared, params), (apart, twins) = make(), make()
    for optimizer, side in ((shared, params), (apart, twins)):
        step_with(optimizer, side, [0])
        for p in params if optimizer is shared else ():
            shared.state[p]["step"] = share(shared.state[params[0]]["step"])
        side[2].grad = None
        step_with(optimizer, side[:2], range(3))
    assert [shared.state[p]["step"].item() for p in params] == [4, 4, 1]
    assert_all_same(everything(shared), everything(apart))


# Settings


@every_optimizer
@pytest.mark.parametrize("key", ["max_norm", "clip", "skip", "noise_std", "ema", "generator", "backend"])
def test_an_option_of_the_whole_step_is_refused_in_a_group(name, key):
    params = holding(torch.ones(2))
    with pytest.raises(ValueError, match=f"{key} is one setting for the whole optimizer"):
        getattr(ak, name)([{"params": params, key: 1.0}], max_norm=1.0)
    optimizer = getattr(ak, name)(params)
    optimizer.param_groups[0][key] = None
    with pytest.raises(ValueError, match=f"{key} is one setting"):
        step_with(optimizer, params, [0])
    assert params[0].tolist() == [1, 1]


def test_a_differentiable_group_is_refused():
    with pytest.raises(ValueError, match="differentiable"):
        ak.SGD([{"params": holding(torch.ones(2)), "differentiable": True}])


def test_an_attribute_that_only_the_constructor_reads_is_refused():
    optimizer = ak.AdamW(params := (model := Linear(torch.ones(1))).weights)
    owners = {"state_dtype": optimizer, "accumulate": ak.TrainStep(model, optimizer), "ratio": ak.AdaGC()}
    owners |= {"sigmas": ak.SpikeSkip(), "window": ak.LossScale(), "backend": ak.GradAccumulator(params, 1)}
    owners |= {"update_every": ak.EMA(model)}
    for name, owner in owners.items():
        with pytest.raises(AttributeError, match=f"assigning {name} would have no effect"):
            setattr(owner, name, 2)
    type("Own", (ak.AdamW,), {})(params).backend = "a subclass's own"


def test_a_setting_on_lightnings_wrapper_reaches_the_step():
    lightning = pytest.importorskip("lightning.pytorch.core.optimizer")
    optimizer = ak.SGD(params := holding(torch.zeros(1)), 1.0)
    lightning.LightningOptimizer(optimizer).max_norm = 0.5
    params[0].grad = torch.ones(1)
    optimizer.step()
    assert_close(params[0], [-0.5], 1e-5)


# PyTorch's conventions


@pytest.mark.parametrize("other", [1.0, math.inf])
def test_grad_scaler_leaves_the_gradients_unscaled(other, dtype, any_backend):
    params = (model := Linear(torch.zeros(2, dtype=dtype), torch.zeros(1))).weights
    optimizer = ak.SGD(params, 1.0, max_norm=2.0, backend=any_backend)
    scaler = torch.amp.GradScaler(params[0].device.type, 1024.0)
    scaler.scale(model(torch.tensor([3.0, 4.0]), torch.tensor([other]))).backward()
    scaler.step(optimizer)
    assert [p.grad.tolist() for p in params] == [[3, 4], [other]]
    assert_close(params[1], [-2 / 26**0.5 if other == 1 else 0])


@every_optimizer
def test_state_dict_hooks_come_first_and_last(name):
    optimizer = getattr(ak, name)(holding(torch.ones(2).bfloat16()), state_dtype="bfloat16")
    optimizer.register_state_dict_pre_hook(lambda own: setattr(own, "skip", ak.SpikeSkip()))
    optimizer.register_state_dict_post_hook(lambda _, state: {"wrapped": state})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["wrapped"])
    saved = optimizer.state_dict()
    assert list(saved) == ["wrapped"] and saved["wrapped"]["version"] >= 2
    assert "skip_state" in saved["wrapped"]["param_groups"][0]
    optimizer.load_state_dict(copy.deepcopy(saved))


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_checked_accepts_lion_with_a_momentum_that_has_decayed_away(state_dtype, backend):
    optimizer = ak.Lion(params := holding(torch.ones(128, 32)), state_dtype=state_dtype, backend=backend)
    step_with(optimizer, params, [0], size=torch.logspace(-30, -44, 128)[:, None])
    with ak.checked():
        optimizer.step()
        step_with(optimizer, params, [1], size=0.0)
    assert optimizer.state[params[0]]["step"] == 3


def test_a_noise_stream_that_is_loaded_under_inference_mode_goes_on(any_backend):
    weight = torch.nn.Parameter(torch.zeros(2))
    weight.grad = torch.ones(2)
    (optimizer := ak.SGD([weight], noise_std=1.0, backend=any_backend)).step()
    with torch.inference_mode():
        optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert optimizer.state_dict()["param_groups"][0]["noise_count"] == 2
