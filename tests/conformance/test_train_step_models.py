"""`TrainStep` with models and optimizers that are not quite plain."""

import copy
import math

import faults
import pytest
import torch
from oracle import assert_close, wide
from torch import nn

import agron_kernels as ak


def total(model, x):
    return model(x).sum()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_part_is_averaged_and_guarded():
    model = nn.Sequential(nn.Linear(3, 3), torch.jit.script(nn.BatchNorm1d(3)))
    ema, before = ak.EMA(model, 0.5), wide(model[1].bias).clone()
    step = ak.TrainStep(model, torch.optim.SGD(model.parameters(), 0.25), loss_fn=total, ema=ema)
    assert step(torch.full((4, 3), math.inf)).overflow
    assert model[1].running_mean.isfinite().all()
    assert step(torch.randn(4, 3)).stepped
    assert_close(ema.shadow["1.bias"], before - 0.5)


@pytest.mark.parametrize("options", [{"accumulate": 2}, {"loss_scale": 1024.0}])
def test_the_step_of_a_subclass_finds_the_mean_gradient_and_may_drop_it(options):
    seen, model = [], nn.Linear(1, 1)

    class Freezing(ak.AdamW):
        def step(self, closure=None):
            seen.append(model.weight.grad.item())
            model.weight.grad = None
            return super().step(closure)

    weight, bias = model.weight.item(), model.bias.item()
    step = ak.TrainStep(model, Freezing(model.parameters()), loss_fn=total, **options)
    for _ in range(options.get("accumulate", 1)):
        step(torch.full((1, 1), 4.0))
    assert seen == [4.0]
    assert model.weight.item() == weight and model.bias.item() < bias


def test_an_ema_that_no_longer_fits_is_noticed_before_a_stock_optimizer_steps():
    model = nn.Linear(2, 2)
    step = ak.TrainStep(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn=total, ema=ak.EMA(model))
    model.added = nn.Parameter(torch.ones(1))
    before = model.weight.clone()
    with pytest.raises(ValueError, match="the model has changed"):
        step(torch.ones(1, 2))
    assert torch.equal(model.weight, before)


def test_no_interrupt_leaves_autograd_off():
    model = nn.ParameterList([torch.ones(2, 3).T])  # Noise reaches a transposed weight through a copy.
    optimizer = ak.AdamW(model.parameters(), noise_std=0.1)

    def step(optimizer):
        (p,) = optimizer.param_groups[0]["params"]
        p.grad = torch.ones_like(p)
        optimizer.step()

    modes = [torch.is_grad_enabled() for _ in faults.each_interrupt(lambda: copy.deepcopy(optimizer), step)]
    assert len(modes) > 100 and all(modes)
