"""Step pre-hooks, running statistics, extreme loss scales and settings that must not be ignored."""

import copy
import math

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from train_step_support import OPTIMIZERS, Dot, Regression, assert_near, batches, descent, run, spoilt

import agron_kernels as ak
from agron_kernels._core import torch_compat

each_route = pytest.mark.parametrize(("accumulate", "loss_scale"), [(1, None), (1, 1024.0), (2, None), (2, 1024.0)])


# Step pre-hooks


@each_route
def test_a_pre_hook_sees_and_edits_the_mean_gradient_as_with_torchs_optimizer(accumulate, loss_scale, any_backend):
    start, data, outcomes = Regression(), batches(6), []
    data[2] = spoilt(data[2])
    for make in OPTIMIZERS.values():
        model, seen = copy.deepcopy(start), []

        def edit(*_, model=model, seen=seen):
            seen += [p.grad.clone() for p in model.parameters()]
            model.first.weight.grad.zero_()
            model.first.bias.grad = None
            model.last.bias.grad = 3 * model.last.bias.grad

        optimizer = make(model.parameters(), any_backend)
        optimizer.register_step_pre_hook(edit)
        run(ak.TrainStep(model, optimizer, accumulate=accumulate, loss_scale=loss_scale, backend=any_backend), data)
        assert torch.equal(model.first.bias, start.first.bias)
        outcomes.append([*seen, *model.parameters()])
    assert_near(*outcomes)
    start.double()(*map(torch.cat, zip(*data[:accumulate], strict=True))).backward()
    assert_near(outcomes[0][:4], [p.grad for p in start.parameters()])


@each_route
def test_a_global_pre_hook_runs_before_the_fused_clip_and_may_spoil_the_step(accumulate, loss_scale):
    model, seen, factors = Dot(), [], [0.5, math.inf]

    def edit(*_):
        seen.append(model.w.grad.item())
        model.w.grad *= factors.pop(0)

    optimizer = ak.AdamW(model.parameters(), betas=(0.0, 0.0))
    step = ak.TrainStep(model, optimizer, accumulate=accumulate, loss_scale=loss_scale, max_norm=1.0)
    with register_optimizer_step_pre_hook(edit):
        good, bad = ([step(4.0) for _ in range(accumulate)][-1] for _ in range(2))
    assert seen == [4, 4] and good[1:] == (2, True, False) and bad[1:] == (math.inf, False, True)
    assert optimizer.state[model.w]["exp_avg"].item() == pytest.approx(1)


def test_a_pre_hook_cannot_hide_an_overflow_from_the_loss_scale():
    model, scale = Dot(), ak.LossScale(8.0)
    optimizer = ak.AdamW(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: setattr(model.w, "grad", model.w.grad.nan_to_num(0, 0, 0)))
    assert ak.TrainStep(model, optimizer, loss_scale=scale)(math.inf).overflow
    assert optimizer.skipped and scale.value == 4


def test_without_a_pre_hook_no_gradient_is_written_out():
    model, seen = Dot(), []
    optimizer = ak.AdamW(model.parameters())
    optimizer.register_step_post_hook(lambda *_: seen.append(model.w.grad))
    step = ak.TrainStep(model, optimizer, accumulate=2)
    step(1.0), step(1.0)
    assert seen == [None]


def test_canary_torch_keeps_step_pre_hooks_where_we_look():
    optimizer = torch.optim.SGD(Dot().parameters())
    for register in (optimizer.register_step_pre_hook, register_optimizer_step_pre_hook):
        assert not torch_compat.may_have_step_pre_hooks(optimizer)
        with register(print):
            assert torch_compat.may_have_step_pre_hooks(optimizer)


# Running statistics


def normalised():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.BatchNorm1d(4))


def cube_loss(model, x):
    return model(x).pow(3).mean()


def statistics(named):
    return [t.clone() for name, t in named.items() if "running" in name]


@each_route
@pytest.mark.parametrize(("stages", "weight"), [((), 1), (("ema",), 1), ((), 0)])
def test_a_bad_batch_leaves_the_statistics_as_they_were(accumulate, loss_scale, stages, weight, any_backend):
    model = normalised()
    ema = ak.EMA(model, 0.5, buffers="average", backend=any_backend)
    options = {"accumulate": accumulate, "loss_scale": loss_scale, "per_micro_batch": stages, "backend": any_backend}
    step = descent(model, loss_fn=cube_loss, ema=ema, max_norm=0.1, **options)
    for bad in (True, False, False, False, True):
        x, before, plain = torch.randn(5, 3), statistics(model.state_dict()), copy.deepcopy(model)
        plain(x)
        step(x + math.inf, batch_weight=weight) if bad else step(x)
        assert_near(statistics(model.state_dict()), before if bad else statistics(plain.state_dict()), tolerance=0)
    assert all(t.isfinite().all() for t in ema.shadow.values()) and ema.num_updates > 0


def test_statistics_are_put_back_if_the_forward_pass_raises_and_new_layers_are_found():
    def checked_loss(model, x):
        if not (loss := cube_loss(model, x)).isfinite():
            raise FloatingPointError
        return loss

    model = nn.Sequential(nn.Linear(3, 4), nn.Sequential())
    step = descent(model, loss_fn=checked_loss)
    step(torch.randn(5, 3))
    model[1].append(nn.LazyBatchNorm1d(affine=False))
    step(torch.randn(5, 3))
    before = statistics(model.state_dict())
    with pytest.raises(FloatingPointError):
        step(torch.full((5, 3), math.inf))
    assert_near(statistics(model.state_dict()), before, tolerance=0)


def test_statistics_that_were_never_finite_do_not_stop_the_others():
    model = normalised()
    model[1].running_var.fill_(math.inf)
    descent(model, loss_fn=cube_loss)(torch.randn(5, 3))
    assert model[3].running_mean.abs().min() > 0


def test_guarding_the_statistics_makes_no_host_sync():
    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op is not torch.ops.aten._local_scalar_dense.default or not args[0].is_meta
            return op(*args, **(kwargs or {}))

    step = descent(normalised().to("meta"), loss_fn=cube_loss, accumulate=2)
    with NoReads():
        assert not step(torch.empty(5, 3, device="meta")).stepped


# Extreme loss scales


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("weight", [1.0, 1e-3])
def test_the_largest_loss_scale_keeps_the_gradient(accumulate, weight, buffer_backend):
    model = Dot(4)
    backend = None if model.w.is_cuda and buffer_backend == "native" else buffer_backend  # which has no GPU norm
    step = descent(model, accumulate=accumulate, loss_scale=ak.LossScale(2.0**127), backend=backend)
    result = [step(*[0.25] * 4, batch_weight=weight) for _ in range(accumulate)][-1]
    assert result.stepped and result.grad_norm.item() == pytest.approx(0.5, rel=3e-7)
    assert model.w.tolist() == pytest.approx([-0.25] * 4, rel=3e-7)


def test_a_scale_that_grows_without_end_never_loses_the_gradient():
    model = Dot()
    optimizer = ak.AdamW(model.parameters())
    step = ak.TrainStep(model, optimizer, accumulate=2, loss_scale=ak.LossScale(2.0**120, window=1))
    norms = [step(0.25).grad_norm for _ in range(20)]
    assert norms[1::2] == [0.25] * 10 and step.loss_scale.value == 2.0**127


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("max_norm", [None, 2.0])
def test_a_gradient_too_large_for_float16_is_clipped_or_dropped(accumulate, max_norm, any_backend):
    model = Dot(dtype=torch.float16)
    options = {"accumulate": accumulate, "loss_scale": 0.125, "max_norm": max_norm, "backend": any_backend}
    step = descent(model, loss_fn=lambda model: model.w.float().sum() * 1e5, **options)
    result = [step() for _ in range(accumulate)][-1]
    if max_norm is None:
        assert result[1:] == (math.inf, False, True) and model.w.item() == 0
    else:
        assert (result.grad_norm.item(), *result[2:]) == (pytest.approx(1e5, rel=1e-3), True, False)
        assert model.w.item() == -2


def test_a_mean_too_large_for_float16_is_dropped_if_the_scale_has_grown_to_one_meanwhile():
    model, scale = Dot(dtype=torch.float16), ak.LossScale(0.25, factor=4, window=1, minimum=0.25)
    step = descent(model, loss_fn=lambda model, g: model.w.float().sum() * g, accumulate=2, loss_scale=scale)
    step(2e5)
    assert step(1.0).overflow and model.w.item() == 0


# Settings


def test_a_cpu_tensor_as_a_weight_is_refused_during_graph_capture(monkeypatch):
    weight = torch.tensor(3, device="cpu")
    with FakeTensorMode():
        model = nn.ParameterList([torch.empty(1, device="cuda")])
        loss = torch.empty((), device="cuda", requires_grad=True)
    accumulator, step = ak.GradAccumulator(model.parameters(), 2), descent(model, accumulate=2)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    for call in (accumulator.add, lambda w: accumulator.backward(loss, w), lambda w: step(batch_weight=w)):
        with pytest.raises(RuntimeError, match="CUDA graph would freeze"):
            call(weight)


class TimmScheduler:
    def step(self, epoch, metric=None):
        raise AssertionError("must not be reached")


def test_a_scheduler_whose_step_needs_an_argument_is_refused_at_once():
    model = Dot()
    with pytest.raises(TypeError, match=r"step\(\) that takes no argument, got TimmScheduler"):
        descent(model, scheduler=TimmScheduler())
    with pytest.raises(TypeError, match="TimmScheduler"):
        ak.algorithms.fit(model, torch.optim.SGD(model.parameters()), [{}], [], max_steps=1, scheduler=TimmScheduler())


def test_another_optimizer_may_be_assigned():
    model = Dot()
    step = ak.TrainStep(model, ak.AdamW(model.parameters()), accumulate=2)
    step(2.0)
    step.optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    assert step(4.0).stepped and model.w.item() == -3
