"""DDP ranks that see different things between two steps: freezing, loading, errors and interrupts."""

import copy

import pytest
import torch
import torch.distributed as dist
from faults import PACKAGE, each_interrupt
from gloo_pool import on_ranks
from rank_support import (
    OneProcess,
    Regression,
    assert_near,
    assert_same_on_all_ranks,
    assert_trains_as,
    batches,
    full_step,
    run,
    sharded,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import agron_kernels as ak


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("frozen_before", [False, True])
@on_ranks(2)
def test_a_layer_is_frozen_inside_a_window_that_is_empty_on_one_rank(fused, frozen_before):
    model = Regression()
    one, ddp = OneProcess(model), DDP(model)
    for replica in (model, one.model):
        replica.first.requires_grad_(not frozen_before)
    step = full_step(ddp, fused, accumulate=3)
    if frozen_before:  # The ranks have agreed on a buffer without the layer, and only rank 0 will see it trainable.
        assert_trains_as(one, step, batches(3), 3)
        for replica in (model, one.model):
            replica.first.requires_grad_(True)
    data = batches(1, ranks=1)
    if dist.get_rank() == 0:
        run(step, data)
    model.first.requires_grad_(False)
    assert step.flush().stepped
    one.step(data)
    one.assert_followed_by(model, step.ema)


@on_ranks(2)
def test_a_memory_format_changes_inside_a_window_that_is_empty_on_one_rank():
    conv, gradient = nn.Conv2d(2, 2, 2, bias=False), torch.randn(2, 2, 2, 2)
    accumulator = ak.GradAccumulator(conv.parameters(), 2, process_group=dist.group.WORLD)
    if dist.get_rank() == 0:
        accumulator.backward((conv.weight * gradient).sum())
    conv.to(memory_format=torch.channels_last)
    accumulator.flush()
    assert torch.equal(conv.weight.grad, gradient)


@pytest.mark.parametrize("on_optimizer", [False, True])
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("loader", [0, 1])
@on_ranks(2)
def test_one_rank_alone_loads_a_noise_stream(on_optimizer, steps_before, loader):
    model, data = Regression(), batches(2)
    torch.manual_seed(dist.get_rank())
    optimizer = ak.AdamW(model.parameters(), noise_std=0.5 * on_optimizer)
    step = ak.TrainStep(DDP(model), optimizer, noise_std=0.5 * (not on_optimizer))
    run(step, data[:steps_before])
    if dist.get_rank() == loader and on_optimizer:
        state = copy.deepcopy(optimizer.state_dict())
        state["param_groups"][0].update(noise_key=5, noise_count=40)
        optimizer.load_state_dict(state)
    elif dist.get_rank() == loader:
        step.load_state_dict(step.state_dict() | {"noise": {"key": 5, "count": 40}})
    run(step, data)
    assert_same_on_all_ranks(model.parameters())
    count = (
        optimizer.state_dict()["param_groups"][0]["noise_count"]
        if on_optimizer
        else step.state_dict()["noise"]["count"]
    )
    assert count == (42 if loader == 0 else steps_before + 2)


@on_ranks(2)
def test_under_fsdp2_one_rank_alone_may_reload_its_state_and_have_a_pre_hook():
    model, data, seen = Regression(), batches(3), []
    one, step = OneProcess(model), full_step(sharded(model), True, noise_std=1e-9)
    assert_trains_as(one, step, data[:1], 1)
    if dist.get_rank() == 1:
        step.load_state_dict(step.state_dict())
        step.optimizer.register_step_pre_hook(lambda *_: seen.append(model.last.bias.grad.to_local().clone()))
    assert_trains_as(one, step, data[1:2], 1)
    expected = one.backward(data[2:])[-1][1:]
    run(step, data[2:])
    if dist.get_rank() == 1:
        assert_near(seen[1:], [expected])


@pytest.mark.parametrize("loss_scale", [None, 8.0])
@on_ranks(2)
def test_a_rank_whose_backward_raises_still_ends_the_window_with_the_others(loss_scale):
    def fail(_):
        raise torch.OutOfMemoryError

    model, data = Regression(), batches(2)
    one, step = OneProcess(model), full_step(DDP(model), True, accumulate=2, loss_scale=loss_scale)
    run(step, data[:1])
    if dist.get_rank() == 1:
        with model.first.weight.register_hook(fail), pytest.raises(torch.OutOfMemoryError):
            run(step, data[1:])
    assert run(step, data[1:])[0].stepped
    one.step([data[0][:1], data[1]])
    one.assert_followed_by(model, step.ema)


@on_ranks(2)
def test_an_interrupt_leaves_ddps_flags_as_no_sync_would():
    """All ranks are interrupted at the same line, so none waits for another."""
    model, batch = Regression(), batches(1)[0][0]
    model.register_buffer("constant", torch.ones(1))
    ddp = DDP(model)
    step = full_step(ddp, True)
    step(*batch)
    folders = (PACKAGE + "accumulate/_ddp.py", PACKAGE + "train_step/_step.py")
    for _ in each_interrupt(lambda: step, lambda step: step(*batch), folders):
        assert ddp.require_backward_grad_sync and not ddp.require_forward_param_sync
    assert step(*batch).stepped
    assert_same_on_all_ranks(model.parameters())


@on_ranks(2)
def test_replicas_that_all_load_in_mid_run_keep_equal_noise():
    p = nn.Parameter(torch.ones(1))
    optimizer, p.grad = ak.AdamW([p], noise_std=1.0), torch.ones(1)
    optimizer.step()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.step()
    assert_same_on_all_ranks([p])
