"""Several averages in one step, `trainable_only`, `start_after`, and parameters in place of a model."""

import copy

import pytest
import torch
from optimizer_support import holding, step_with
from oracle import assert_close, wide
from torch import nn

import agron_kernels as ak


@pytest.mark.parametrize("count", [2, 5])
def test_each_average_has_its_own_decay_and_rhythm(any_backend, count):
    params = holding(torch.randn(1030), torch.randn(3), torch.randn(4))
    emas = [ak.EMA(params, 0.5 + k / 10, update_every=1 + k % 2, backend=any_backend) for k in range(count)]
    optimizer = ak.SGD(params[:2], 0.1, ema=emas, backend=any_backend)
    truths = [[wide(p) for p in params] for _ in emas]
    for step in range(1, 5):
        params[2].data += 1  # not the optimizer's own
        step_with(optimizer, params[:2], [step])
        for k, truth in enumerate(truths):
            if step % (1 + k % 2) == 0:
                truth[:] = [old + (0.5 - k / 10) * (wide(p) - old) for old, p in zip(truth, params, strict=True)]
    for k, (ema, truth) in enumerate(zip(emas, truths, strict=True)):
        assert ema.num_updates == 4 // (1 + k % 2)
        assert_close(torch.cat(list(ema.shadow.values())), torch.cat(truth))


@pytest.mark.parametrize("kind", [ak.SGD, torch.optim.SGD])
def test_train_step_moves_a_list(kind):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    emas = [ak.EMA(model, 0.5), ak.EMA(model, 0.75)]
    step = ak.TrainStep(model, kind(model.parameters(), 1.0), ema=emas)
    step(torch.ones(1))
    assert [ema.shadow["weight"].item() for ema in emas] == [-0.5, -0.25]


@pytest.mark.parametrize(("warmup", "expected"), [(None, [1, 2, 2.5, 3.25]), ("debias", [1, 2, 3, 11 / 3])])
def test_start_after_copies_and_then_begins_the_warm_up(any_backend, warmup, expected):
    params = holding(torch.zeros(1))
    params[0].grad, found = -torch.ones(1), []
    ema = ak.EMA(params, 0.5, warmup=warmup, start_after=2, backend=any_backend)
    optimizer = ak.SGD(params, 1.0, ema=ema, backend=any_backend)
    for _ in expected:
        optimizer.step()
        found.append(ema.shadow["0"].clone())
    assert_close(torch.cat(found), expected)


def test_trainable_only_keeps_no_frozen_weight_and_no_buffer():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.BatchNorm1d(2))
    ema = ak.EMA(model, 0.5, trainable_only=True)
    assert list(ema.shadow) == ["1.weight", "1.bias"]
    nn.init.constant_(model[1].weight, 3.0)
    ema.update()
    with ema.swapped():
        assert model[1].weight.tolist() == [2, 2]


@pytest.mark.parametrize("fused", [True, False])
def test_a_parameter_that_is_unfrozen_is_averaged_from_then_on(any_backend, fused):
    params = holding(torch.zeros(1), torch.zeros(1))
    params[1].requires_grad_(False)
    ema = ak.EMA(params, 0.5, trainable_only=True, backend=any_backend)
    kind = ak.SGD if fused else torch.optim.SGD
    step = ak.TrainStep(params, kind(params, 1.0), loss_fn=lambda params: -sum(params).sum(), ema=ema)
    step()
    params[1].requires_grad_()
    step(), step()
    assert {name: average.item() for name, average in ema.shadow.items()} == {"0": 2.125, "1": 1.25}


def test_a_state_from_before_or_after_the_unfreezing_loads():
    def made():
        model = nn.ParameterList([torch.zeros(1), nn.Parameter(torch.ones(1), requires_grad=False)])
        return model, ak.EMA(model, 0.5, trainable_only=True)

    (model, ema), (resumed_model, resumed) = made(), made()
    before = copy.deepcopy(ema.state_dict())
    model[1].requires_grad_()
    assert list(ema.state_dict()["shadow"]) == ["0", "1"]
    nn.init.constant_(model[1], 3.0)
    ema.update()
    resumed.load_state_dict(ema.state_dict())
    with resumed.swapped():
        assert resumed_model[1] == 2
    ema.load_state_dict(before)
    ema.update()
    assert ema.shadow["1"] == 3


def test_parameters_in_place_of_a_model():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    ema, twin = ak.EMA(model.parameters(), 0.5), nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    ema.update()
    ema.copy_to(twin.parameters())
    with ema.swapped():
        assert model.weight.item() == twin.weight.item() == 0.5
    assert model.weight.item() == 1


@pytest.mark.parametrize(
    ("match", "make"),
    [
        ("twice", lambda model: ak.AdamW(model, ema=[ak.EMA(model)] * 2)),
        ("ema must be", lambda model: ak.AdamW(model, ema=[0.999])),
        ("start_after", lambda model: ak.EMA(model, start_after=-1)),
        ("keeps no buffer", lambda model: ak.EMA(model, trainable_only=True, buffers="average")),
        ("no trainable", lambda model: ak.EMA(model.requires_grad_(False), trainable_only=True)),
        ("ordered iterable", lambda model: ak.EMA(set(model))),
    ],
)
def test_bad_arguments(match, make):
    with pytest.raises((TypeError, ValueError), match=match):
        make(holding(torch.ones(1)))


def test_an_average_that_is_made_under_inference_mode_moves_outside_it(any_backend):
    weight = torch.nn.Parameter(torch.zeros(2))
    with torch.inference_mode():
        ema = ak.EMA([weight], 0.75, backend=any_backend)
    weight.data.fill_(4.0)
    ema.update()
    assert ema.shadow["0"].tolist() == [1, 1] and ema.num_updates == 1
