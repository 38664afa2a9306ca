"""An EMA moves once for each step of its model, and knows which weights it belongs to."""

import copy
import gc

import pytest
import torch
from optimizer_support import holding
from torch import nn

import agron_kernels as ak
from agron_kernels.ema._ema import has_other_weights, mark_weights


def in_optimizer(model, params, ema):
    optimizer = ak.SGD(params, 1.0, ema=ema)

    def step():
        for p in params:
            p.grad = -torch.ones_like(p)
        optimizer.step()

    return optimizer, step


def in_train_step(model, params, ema):
    step = ak.TrainStep(model, torch.optim.SGD(params, 1.0), loss_fn=lambda _: -sum(params).sum(), ema=ema)
    return step, step


each_owner = pytest.mark.parametrize("give", [in_optimizer, in_train_step])


@pytest.fixture
def model():
    return holding(torch.zeros(1), torch.zeros(1))


def values(ema):
    return [average.item() for average in ema.shadow.values()]


@each_owner
def test_update_is_refused_while_an_owner_has_the_average(model, give):
    owner, step = give(model, list(model), ema := ak.EMA(model, 0.5))
    step()
    for owner.ema in (ema, [ema]):
        with pytest.raises(RuntimeError, match="second time"):
            ema.update()
    assert values(ema) == [0.5, 0.5]
    owner.ema = None
    ema.update()
    assert values(ema) == [0.75, 0.75]


@each_owner
@pytest.mark.parametrize("give_again", [in_optimizer, in_train_step])
def test_owners_of_two_halves_are_refused_before_the_first_step(model, give, give_again):
    ema = ak.EMA(model, 0.5)
    (first, step_first), (_, step_second) = give(model, [model[0]], ema), give_again(model, [model[1]], ema)
    with pytest.raises(RuntimeError, match="steps last"):
        step_first()
    assert model[0] == 0 and ema.num_updates == 0
    first.ema = None
    step_first(), step_second()
    assert values(ema) == [0.5, 0.5] and ema.num_updates == 1


@each_owner
def test_owners_of_the_same_weights_take_turns(model, give):
    ema = ak.EMA(model, 0.5)
    (_, head_only), (_, everything) = give(model, [model[0]], ema), give(model, list(model), ema)
    head_only(), everything()
    assert values(ema) == [1.25, 0.5] and ema.num_updates == 2


def test_an_owner_that_lingers_in_a_cycle_does_not_count(model):
    ema = ak.EMA(model, 0.5)
    gc.disable()
    try:
        cycle = [ak.SGD([model[0]], ema=ema)]
        cycle.append(cycle)
        del cycle
        ema.update()
    finally:
        gc.enable()
    assert ema.num_updates == 1


def marked():
    model = nn.Sequential(nn.Linear(30, 4), nn.BatchNorm1d(4))
    ema = ak.EMA(model, 0.5)
    nn.init.normal_(model[0].weight)
    ema.update()
    mark_weights(ema)
    return model, ema


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(marked()[0].state_dict()),
        lambda model: model.load_state_dict(marked()[0].state_dict(), assign=True),
        lambda model: model[0].load_state_dict(nn.Linear(30, 4).state_dict()),
        lambda model: model[0].weight.data[2, 7].add_(1e-6),
        lambda model: model.pop(1),
    ],
)
def test_other_weights_are_noticed(change):
    model, ema = marked()
    assert not has_other_weights(ema)
    change(model)
    assert has_other_weights(ema) and has_other_weights(copy.deepcopy(ema))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
        lambda model: model.bfloat16(),
        lambda model: model.half().float(),
        lambda model: model.double(),
        lambda model: model(torch.randn(5, 30)),  # which moves the buffers
    ],
)
def test_the_same_weights_in_another_form_are_no_others(change):
    model, ema = marked()
    change(model)
    assert not has_other_weights(ema)
    with ema.swapped():
        assert not has_other_weights(ema)


@pytest.mark.parametrize("move", [ak.EMA.update, lambda ema: ema.load_state_dict(ema.state_dict())])
def test_the_mark_ends_when_the_average_moves(move):
    model, ema = marked()
    nn.init.zeros_(model[0].weight)
    move(ema)
    assert not has_other_weights(ema)
