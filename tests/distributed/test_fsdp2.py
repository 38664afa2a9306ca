"""Models under fully_shard. Three ranks make some shards uneven and some empty."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from gloo_pool import Collectives, on_ranks
from rank_support import (
    ADAMW,
    DECAY,
    MAX_NORM,
    OneProcess,
    Regression,
    assert_identical,
    assert_near,
    assert_same_on_all_ranks,
    assert_trains_as,
    batches,
    full_step,
    mesh,
    run,
    seeded,
    sharded,
    spoilt_on_last_rank,
    whole,
)
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import agron_kernels as ak

each_optimizer = pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
each_route = pytest.mark.parametrize(("accumulate", "loss_scale"), [(1, None), (3, None), (3, 64.0)])


def even_batches(count):
    """FSDP2's own mean knows no weights."""
    return [[(x[:1], y[:1]) for x, y in micro_batch] for micro_batch in batches(count)]


def grads(model):
    return [p.grad for p in model.parameters()]


@pytest.mark.parametrize("order", [2.0, math.inf])
@on_ranks(3)
def test_norm_clip_and_noise_equal_those_of_one_process(order, any_backend):
    model, data = Regression(), even_batches(1)
    one = OneProcess(model)
    sharded(model)(*data[0][dist.get_rank()]).backward()
    assert dist.get_rank() < 2 or model.last.weight.grad.to_local().numel() == 0
    one.backward(data)
    expected = torch.nn.utils.clip_grad_norm_(one.model.parameters(), MAX_NORM, order)
    ak.add_grad_noise_(one.model.parameters(), 0.01, generator=seeded(0))

    with Collectives() as seen:
        measured = ak.grad_norm(model.parameters(), order, backend=any_backend)
    generator = seeded(dist.get_rank())
    norm = ak.clip_grad_norm_(
        model.parameters(), MAX_NORM, order, noise_std=0.01, generator=generator, backend=any_backend
    )
    assert seen.calls == [("allreduce", 4 if order == 2 else 3 * 4)]  # only squares can simply be added up
    assert type(norm) is torch.Tensor and norm == measured
    assert_same_on_all_ranks([norm])
    assert_near([norm], [expected])
    assert_near(grads(model), grads(one.model), 2e-4)


@on_ranks(3)
def test_adamw_with_clip_and_ema_equals_one_process(any_backend):
    model = Regression()
    one, ema = OneProcess(model), ak.EMA(sharded(model), DECAY, backend=any_backend)
    optimizer = ak.AdamW(model.parameters(), **ADAMW, max_norm=MAX_NORM, ema=ema, backend=any_backend)
    for micro_batch in even_batches(3):
        model(*micro_batch[dist.get_rank()]).backward()
        with Collectives() as seen:
            optimizer.step()
        optimizer.zero_grad()
        assert seen.calls == [("allreduce", 4)]
        assert_near([optimizer.grad_norm], [one.step([micro_batch])])
    one.assert_followed_by(model, ema)
    # A checkpoint keeps any one rank's count, so an empty shard's must advance too.
    assert [state["step"].item() for state in optimizer.state.values()] == [3] * 4


@each_optimizer
@each_route
@on_ranks(3)
def test_token_weights_across_ranks_give_one_large_batch(fused, accumulate, loss_scale, any_backend):
    model = Regression()
    one = OneProcess(model)
    step = full_step(sharded(model), fused, any_backend, accumulate=accumulate, loss_scale=loss_scale)
    assert_trains_as(one, step, batches(4), accumulate)


@each_optimizer
@pytest.mark.parametrize("options", [{}, {"loss_scale": 64.0, "per_micro_batch": ["clip"]}], ids=["window", "each"])
@on_ranks(3)
def test_a_noisy_step_equals_that_of_one_process_however_ranks_were_seeded(fused, options, any_backend):
    model, data = Regression(), batches(4)
    options = options | {"accumulate": 2, "noise_std": 0.05}
    alone = full_step(copy.deepcopy(model), False, "reference", generator=seeded(0), **options)
    step = full_step(sharded(model), fused, any_backend, generator=seeded(dist.get_rank()), **options)
    run(step, data)
    run(alone, [[tuple(map(torch.cat, zip(*micro_batch, strict=True)))] for micro_batch in data], rank=0)
    assert_near(model.parameters(), alone.model.parameters(), 1e-3)


@each_optimizer
@each_route
@on_ranks(3)
def test_an_overflow_on_one_rank_skips_on_all(fused, accumulate, loss_scale):
    model, data = Regression(), batches(accumulate)
    one, step = OneProcess(model), full_step(sharded(model), fused, accumulate=accumulate, loss_scale=loss_scale)
    result = run(step, [*data[:-1], spoilt_on_last_rank(data[-1])])[-1]
    assert result.overflow and not result.stepped
    assert run(step, data[-1:] if loss_scale else data)[-1].stepped
    one.step(data)
    one.assert_followed_by(model, step.ema)


@on_ranks(2)
def test_token_counts_do_not_overflow_float16():
    model, data = Regression(), even_batches(2)
    one = OneProcess(model)
    policy = MixedPrecisionPolicy(param_dtype=torch.float16, reduce_dtype=torch.float32)
    step = full_step(sharded(model, mp_policy=policy), True, accumulate=2, loss_scale=64.0)
    results = [step(*micro_batch[dist.get_rank()], batch_weight=100_000) for micro_batch in data]
    assert [result.stepped for result in results] == [False, True]
    assert_near([results[-1].grad_norm], [one.step(data)], 5e-3)


@on_ranks(2)
def test_sixteen_bit_shards_get_float32_state(any_backend):
    model = Regression().bfloat16()
    plain, optimizers = copy.deepcopy(model), []
    for own in (sharded(model), plain):
        optimizers.append(ak.AdamW(own.parameters(), lr=1e-4, ema=ak.EMA(own, DECAY), backend=any_backend))
        for p in own.parameters():
            p.grad = torch.ones_like(p)
        for _ in range(3):
            optimizers[-1].step()
    states = [[*(t for s in o.state.values() for t in s.values()), *o.ema.shadow.values()] for o in optimizers]
    assert {t.dtype for t in states[0]} == {torch.float32}
    assert_identical([*model.parameters(), *states[0]], [*plain.parameters(), *states[1]])


@on_ranks(2)
def test_the_reduce_scatter_may_wait_for_the_end_of_a_window_unless_each_gradient_is_checked():
    model, data = Regression(), batches(3)
    one, step = OneProcess(model), full_step(sharded(model), True, accumulate=3)
    for micro_batch in data:
        model.set_requires_gradient_sync(micro_batch is data[-1])
        run(step, [micro_batch])
    one.step(data)
    one.assert_followed_by(model, step.ema)
    model.set_requires_gradient_sync(False)
    with pytest.raises(RuntimeError, match="gradient sync"):
        run(full_step(model, True, accumulate=3, loss_scale=64.0), data)


@on_ranks(3)
def test_an_open_window_resumes_on_each_rank():
    model, data = Regression(), batches(3)
    steps = [full_step(sharded(copy.deepcopy(model)), True, accumulate=3, noise_std=0.1) for _ in range(2)]
    run(steps[0], data[:2])
    with torch.no_grad():
        steps[1].model(*data[0][0])  # leaves the root's weights gathered
    steps[1].load_state_dict(steps[0].state_dict())
    assert all(run(step, data[2:])[0].stepped for step in steps)
    assert_identical(*(step.model.parameters() for step in steps))


@pytest.mark.parametrize("method", ["add", "backward"])
@on_ranks(3)
def test_the_accumulator_equals_one_process(method, any_backend):
    model, data = Regression(), even_batches(2) if method == "add" else batches(2)
    one, accumulator = OneProcess(model), ak.GradAccumulator(sharded(model).parameters(), 3, backend=any_backend)
    for _ in range(2):
        model.zero_grad(set_to_none=False)
        for x, y in (micro_batch[dist.get_rank()] for micro_batch in data):
            if method == "backward":
                accumulator.backward(model(x, y), torch.tensor(len(x)))
            else:
                model(x, y).backward()
                accumulator.add(5)
        accumulator.flush()
        assert all(p.grad.placements == p.placements for p in model.parameters())
        assert_near(grads(model), one.backward(data))


@on_ranks(2)
def test_the_accumulator_refuses_to_weight_or_reduce_what_is_averaged_already():
    model = sharded(Regression())
    with pytest.raises(ValueError, match="process_group"):
        ak.GradAccumulator(model.parameters(), 2, process_group=dist.group.WORLD)
    accumulator = ak.GradAccumulator(model.parameters(), 2)
    model(*batches(1)[0][0]).backward()
    with pytest.raises(ValueError, match="differs between ranks"):
        accumulator.add(1 + dist.get_rank())
    assert accumulator.count == 0 and model.first.weight.grad is not None


@pytest.mark.parametrize("reshard_after_forward", [True, False])
@on_ranks(3)
def test_a_swap_reaches_weights_that_a_forward_left_gathered(reshard_after_forward):
    model, data = Regression(), batches(3)
    one, (x, y) = OneProcess(model), data[0][0]
    step = full_step(sharded(model, reshard_after_forward=reshard_after_forward), False)
    assert_trains_as(one, step, data[:2], 1)
    averaged = Regression()
    step.ema.copy_to(averaged)
    assert_near(averaged.parameters(), one.shadow)
    before = [whole(p).clone() for p in model.parameters()]
    with torch.no_grad():
        live = model(x, y)
        with step.ema.swapped():
            assert model(x, y) == averaged(x, y) != live
        assert_identical(model.parameters(), before)
        assert model(x, y) == live
    assert_trains_as(one, step, data[2:], 1)


@each_optimizer
@pytest.mark.parametrize("layout", ["hybrid", "over tensor parallel"])
@on_ranks(4)
def test_two_dimensional_meshes_train_as_one_process(fused, layout):
    model, grid = Regression(8), mesh(2, 2)
    one = OneProcess(model)
    if layout == "hybrid":
        sharded(model, grid)
        data, rank = batches(3), dist.get_rank()
    else:
        parallelize_module(model, grid["tp"], {"first": ColwiseParallel(), "last": RowwiseParallel()})
        sharded(model, grid["dp"])
        data, rank = batches(3, ranks=2), grid["dp"].get_local_rank()
    assert_trains_as(one, full_step(model, fused, accumulate=2, loss_scale=64.0), data, 2, rank)
    assert_trains_as(OneProcess(gathered(model)), full_step(model, fused), data, 1, rank)


def gathered(model):
    plain = Regression(8)
    plain.load_state_dict({name: whole(t) for name, t in model.state_dict().items()})
    return plain


@pytest.mark.parametrize("use_orig_params", [False, True])
@on_ranks(2)
def test_fsdp1_is_refused_and_never_gives_a_local_norm(use_orig_params):
    model = FullyShardedDataParallel(nn.Linear(3, 3), use_orig_params=use_orig_params, device_id=torch.device("cpu"))
    calls = [
        ak.grad_norm,
        ak.AdamW,
        lambda parameters: ak.clip_grad_norm_(parameters, 1.0),
        lambda parameters: ak.add_grad_noise_(parameters, 1.0),
        lambda parameters: ak.GradAccumulator(parameters, 2),
        lambda parameters: ak.TrainStep(model, torch.optim.SGD(parameters)),
    ]
    for call in calls:
        with pytest.raises(TypeError, match="FSDP1"):
            call(model.parameters())


@on_ranks(2)
def test_a_sharded_parameter_outside_the_optimizer_gets_its_unscaled_gradient():
    batch, grads = batches(1)[0][dist.get_rank()], []
    for loss_scale in (None, 1024.0):
        torch.manual_seed(0)
        model = sharded(Regression())
        optimizer = ak.SGD(model.first.parameters())
        with torch.no_grad():
            model(*batch)  # This leaves the root's weights gathered.
        ak.TrainStep(model, optimizer, loss_scale=loss_scale)(*batch)
        grads.append([p.grad.full_tensor() for p in model.last.parameters()])
    assert_near(*grads)


@on_ranks(2)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_leaf_outside_a_sharded_model_gets_its_unscaled_gradient(accumulate):
    data, results = [batch[dist.get_rank()] for batch in batches(2)], []
    for loss_scale in (None, 1024.0):
        torch.manual_seed(0)
        model, factor = sharded(Regression()), torch.tensor(1.5, requires_grad=True)
        step = ak.TrainStep(
            model,
            ak.SGD(model.parameters(), lr=0.1),
            loss_fn=lambda model, *batch, factor=factor: factor * model(*batch),
            accumulate=accumulate,
            loss_scale=loss_scale,
        )
        losses = [step(*batch).loss for batch in data]
        torch.testing.assert_close(factor.grad, sum(losses) / 1.5)
        results.append([p.full_tensor() for p in model.parameters()])
    assert_near(*results)


@on_ranks(2)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_second_sharded_model_gets_its_unscaled_gradients(accumulate):
    data, results = [batch[dist.get_rank()] for batch in batches(2)], []
    for loss_scale in (None, 1024.0):
        torch.manual_seed(0)
        model, critic = sharded(Regression()), sharded(Regression())
        step = ak.TrainStep(
            model,
            ak.SGD(model.parameters(), lr=0.1),
            loss_fn=lambda model, *batch, critic=critic: model(*batch) * critic(*batch),
            accumulate=accumulate,
            loss_scale=loss_scale,
        )
        for batch in data:
            step(*batch)
        results.append([p.grad.full_tensor() for p in critic.parameters() if p.grad is not None])
    assert results[0]
    assert_near(*results)
    critic.set_requires_gradient_sync(False)
    with pytest.raises(ValueError, match="set_requires_gradient_sync"):
        step(*data[0])
