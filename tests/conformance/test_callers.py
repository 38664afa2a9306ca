"""Hooks, subclasses, wrappers and `GradScaler` around a fused step, and parts that belong to another run."""

import copy
import functools
import math
import types

import pytest
import torch
import torch.distributed as dist
from train_step_support import Dot

import agron_kernels as ak


def clip(optimizer, *_):
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)


def hooked(parameters, backend):
    (optimizer := ak.SGD(parameters, 1.0, backend=backend)).register_step_pre_hook(clip)
    return optimizer


def subclassed(parameters, backend):
    class Clipping(ak.SGD):
        def step(self):
            clip(self), super().step()

    return Clipping(parameters, 1.0, backend=backend)


def wrapped(parameters, backend):
    torch.optim.lr_scheduler.StepLR(optimizer := ak.SGD(parameters, 1.0, backend=backend), 1)
    step = optimizer.step
    optimizer.step = functools.wraps(step)(lambda: (clip(optimizer), step()))
    return optimizer


def wrapped_below_a_scheduler(parameters, backend):
    optimizer = ak.SGD(parameters, 1.0, backend=backend)
    optimizer.step = types.MethodType(lambda self: (clip(self), ak.SGD.step(self)), optimizer)
    return torch.optim.lr_scheduler.StepLR(optimizer, 1).optimizer


each_observer = pytest.mark.parametrize("make", [hooked, subclassed, wrapped, wrapped_below_a_scheduler])


def scaled_step(scaler, model, optimizer, *gradient):
    optimizer.zero_grad()
    scaler.scale(model(*gradient)).backward()
    scaler.step(optimizer)
    scaler.update()


@each_observer
def test_code_that_runs_before_the_step_finds_the_gradient_without_the_scalers_scale(make, any_backend):
    optimizer, scaler = make((model := Dot(2)).parameters(), any_backend), torch.amp.GradScaler(model.w.device.type)
    for gradient, skipped in (((3.0, 4.0), False), ((math.inf, 0.0), True), ((0.25, 0.0), False)):
        scaled_step(scaler, model, optimizer, *gradient)
        assert optimizer.skipped == skipped
    assert model.w.tolist() == pytest.approx([-0.85, -0.8], rel=1e-5)


@each_observer
@pytest.mark.parametrize("options", [{"accumulate": 2}, {"loss_scale": 1024}], ids=str)
def test_it_finds_the_mean_gradient_of_a_train_step(make, options):
    step = ak.TrainStep(model := Dot(2), make(model.parameters(), None), **options)
    step(3.0, 4.0), step.flush()
    assert model.w.tolist() == pytest.approx([-0.6, -0.8], rel=1e-5)


def test_a_schedulers_wrapper_needs_no_written_gradient_but_a_hook_on_float16_is_refused():
    model, scaler = Dot(dtype=torch.float16), torch.amp.GradScaler("cpu", 8.0)
    torch.optim.lr_scheduler.StepLR(optimizer := ak.SGD(model.parameters(), 1.0), 1)
    with optimizer.register_step_pre_hook(clip), pytest.raises(ValueError, match="no effect on float16"):
        scaled_step(scaler, model, optimizer, 3.0)
    scaled_step(scaler, model, optimizer, 3.0)
    assert model.w.item() == -3


def test_a_compiled_step_needs_no_written_gradient():
    optimizer = ak.SGD((model := Dot(dtype=torch.float16)).parameters(), 1.0)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    assert ak.TrainStep(model, optimizer, loss_scale=16)(3.0).stepped and model.w.item() == -3


def test_a_step_that_raises_leaves_no_scale_for_the_next():
    optimizer, scaler = ak.SGD((model := Dot()).parameters(), 1.0), torch.amp.GradScaler("cpu", 1024.0)
    optimizer.max_norm = -1
    with pytest.raises(ValueError, match="max_norm"):
        scaled_step(scaler, model, optimizer, 3.0)
    optimizer.max_norm = None
    scaled_step(scaler, model, optimizer, 3.0)
    assert model.w.item() == -3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_setting_on_a_zero_optimizer_is_refused():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        optimizer = ZeroRedundancyOptimizer((model := Dot()).parameters(), ak.SGD, lr=1.0)
        optimizer.max_norm = 1.0
        model(3.0).backward()
        with pytest.raises(ValueError, match="max_norm has no effect on ZeroRedundancyOptimizer"):
            optimizer.step()
    finally:
        dist.destroy_process_group()
    assert model.w.item() == 0


def test_the_scheduler_of_another_optimizer_is_refused():
    scheduler = torch.optim.lr_scheduler.ExponentialLR(first := ak.SGD((model := Dot()).parameters(), 1.0), 0.5)
    step = ak.TrainStep(model, first, scheduler=scheduler)
    step.optimizer = ak.SGD(model.parameters(), 1.0)
    with pytest.raises(ValueError, match="rates of another optimizer"):
        step(1.0)
    with pytest.raises(ValueError, match="rates of another optimizer"):
        ak.algorithms.fit(model, step.optimizer, [], [], max_steps=1, scheduler=scheduler)
    step.scheduler = torch.optim.lr_scheduler.ExponentialLR(step.optimizer, 0.5)
    step(1.0), step(1.0)
    assert model.w.item() == -1.5


@pytest.mark.parametrize("owner", ["optimizer", "step", "step of a stock optimizer"])
def test_the_average_of_a_copy_is_refused_and_that_of_detached_weights_is_not(owner):
    model = Dot()
    optimizer = (torch.optim.SGD if "stock" in owner else ak.SGD)(model.parameters(), 1.0)
    step = ak.TrainStep(model, optimizer)
    holder = optimizer if owner == "optimizer" else step
    holder.ema = ak.EMA(copy.deepcopy(model), 0.5)
    with pytest.raises(ValueError, match="follows none of the parameters"):
        step(2.0)
    assert model.w.item() == 0
    holder.ema = ak.EMA(model.state_dict().values(), 0.5)
    step(2.0)
    assert holder.ema.shadow["0"].item() == -1


def test_one_spike_skip_in_two_optimizers_is_refused():
    models, skip = [Dot(), Dot()], ak.SpikeSkip()
    first, second = (ak.SGD(model.parameters(), 1.0, skip=skip) for model in models)
    sum(model(1.0) for model in models).backward()
    with pytest.raises(ValueError, match="one SpikeSkip for two optimizers"):
        first.step()
    second.step()
    assert [model.w.item() for model in models] == [0, -1]
    assert copy.deepcopy(second).skip.state_dict() == skip.state_dict()


def test_a_backward_inside_the_forward_pass_counts_or_is_refused():
    def loss_fn(model):
        model(1.0).backward()
        return model(2.0)

    step = ak.TrainStep(model := Dot(), ak.SGD(model.parameters(), 1.0), loss_fn=loss_fn, loss_scale=1024)
    with pytest.raises(RuntimeError, match="lack the loss scale"):
        step()
    step.loss_scale = None
    assert step().stepped and model.w.item() == -3


def test_a_flush_overwrites_no_gradient():
    accumulator = ak.GradAccumulator((model := Dot()).parameters(), 1)
    accumulator.backward(model(3.0)), model(10.0).backward()
    with pytest.raises(RuntimeError, match="would overwrite"):
        accumulator.flush()
    assert model.w.grad.item() == 10 and accumulator.count == 1
