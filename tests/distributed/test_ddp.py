"""Replicas under DistributedDataParallel."""

import copy

import pytest
import torch
import torch.distributed as dist
from gloo_pool import Collectives, on_ranks
from rank_support import (
    OneProcess,
    Regression,
    assert_identical,
    assert_near,
    assert_same_on_all_ranks,
    assert_trains_as,
    batches,
    from_all_ranks,
    full_step,
    run,
    seeded,
    spoilt_on_last_rank,
)
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel as DDP

import agron_kernels as ak

each_optimizer = pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
each_route = pytest.mark.parametrize(("accumulate", "loss_scale"), [(1, None), (1, 64.0), (3, None), (3, 64.0)])


class Branching(Regression):
    def __init__(self):
        super().__init__()
        self.sometimes, self.never = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))

    def forward(self, x, y, branch=False):
        return super().forward(x, y + self.sometimes if branch else y)


class Normalised(Regression):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x, y):
        return super().forward(self.norm(torch.cat([x, x + 1]))[: len(x)], y)


@each_optimizer
@each_route
@on_ranks(2)
def test_token_weights_across_ranks_give_one_large_batch(fused, accumulate, loss_scale, any_backend):
    model = Regression()
    step = full_step(DDP(model), fused, any_backend, accumulate=accumulate, loss_scale=loss_scale)
    assert_trains_as(OneProcess(model), step, batches(7), accumulate)


@pytest.mark.parametrize("options", [{"gradient_as_bucket_view": True}, {"find_unused_parameters": True}], ids=str)
@on_ranks(3)
def test_ddps_own_options_change_nothing(options):
    model = Regression()
    assert_trains_as(OneProcess(model), full_step(DDP(model, **options), True, accumulate=2), batches(4), 2)


@on_ranks(2)
def test_ddp_is_found_inside_a_compiled_model():
    model = Regression()
    step = full_step(torch.compile(DDP(model), backend="eager"), True, accumulate=2)
    assert_trains_as(OneProcess(model), step, batches(2), 2)
    assert list(step.ema.shadow) == list(step.state_dict()["window"]["shapes"]) == list(model.state_dict())


@each_optimizer
@pytest.mark.parametrize("loss_scale", [None, 64.0])
@on_ranks(2)
def test_a_window_has_one_gradient_reduction(fused, loss_scale):
    model = Regression()
    step = full_step(DDP(model), fused, accumulate=3, loss_scale=loss_scale, noise_std=0.1)
    run(step, batches(3))  # agrees on the key
    with Collectives() as seen:
        run(step, batches(3))
    *checks, (name, size) = seen.calls
    assert checks == [("allreduce", 1)] * (3 if loss_scale else 0), seen.calls
    assert name == "allreduce" and size >= sum(p.numel() for p in model.parameters())


@each_optimizer
@pytest.mark.parametrize("find_unused", [False, True])
@pytest.mark.parametrize("loss_scale", [None, 64.0])
@on_ranks(2)
def test_parameters_may_be_unused_on_some_ranks_or_on_all(fused, find_unused, loss_scale):
    model, data = Branching(), batches(6)
    data[0][1] += (True,)  # the second window leaves its old sum in the buffer
    data[5][0] += (True,)
    step = full_step(DDP(model, find_unused_parameters=find_unused), fused, accumulate=2, loss_scale=loss_scale)
    assert_trains_as(OneProcess(model), step, data, 2)
    assert model.never.tolist() == [1, 1]


@each_optimizer
@pytest.mark.parametrize("count", [0, 1, 3])
@on_ranks(2)
def test_a_rank_may_run_out_of_data(fused, count):
    """Rank 1 has nothing; rank 0 has nothing, a short window or a full one. Buffers must not make it wait either."""
    model = Regression()
    model.register_buffer("constant", torch.ones(2))
    one, step, data = OneProcess(model), full_step(DDP(model), fused, accumulate=3), batches(count, ranks=1)
    results = run(step, data) if dist.get_rank() == 0 else []
    last = results[-1] if len(results) == 3 else step.flush()
    assert (last.stepped, last.overflow, int(step.ema.num_updates)) == (count > 0, False, min(count, 1))
    if count:
        one.step(data)
    assert_near(model.parameters(), one.model.parameters())


@each_optimizer
@on_ranks(3)
def test_replicas_stay_bit_equal_with_noise_however_they_were_seeded(fused, any_backend):
    model, data = Normalised(), batches(4)
    quiet = full_step(DDP(copy.deepcopy(model)), fused, any_backend, accumulate=2)
    torch.manual_seed(dist.get_rank())
    step = full_step(DDP(model), fused, any_backend, accumulate=2, noise_std=0.5)
    run(step, data), run(quiet, data)
    assert_same_on_all_ranks([*model.state_dict().values(), *step.ema.shadow.values()])
    assert (model.first.weight - quiet.model.module.first.weight).abs().max() > 0.01


@on_ranks(2)
def test_adamw_agrees_on_a_key_under_plain_ddp():
    model, data = DDP(Regression(), gradient_as_bucket_view=True), batches(3)
    torch.manual_seed(dist.get_rank())
    optimizer = ak.AdamW(model.parameters(), max_norm=0.5, noise_std=0.5)
    for micro_batch in data:
        optimizer.zero_grad()
        model(*micro_batch[dist.get_rank()]).backward()
        optimizer.step()
    assert_same_on_all_ranks(model.parameters())


@pytest.mark.parametrize("on_optimizer", [False, True])
@on_ranks(3)
def test_a_ddp_of_some_ranks_leaves_the_others_alone(on_optimizer):
    group, model, data = dist.new_group([1, 2]), Regression(), batches(2)
    if dist.get_rank() > 0:
        torch.manual_seed(dist.get_rank())
        optimizer = ak.AdamW(model.parameters(), noise_std=0.5 * on_optimizer)
        step = ak.TrainStep(DDP(model, process_group=group), optimizer, noise_std=0.5 * (not on_optimizer))
        run(step, data)
    untrained, first, second = from_all_ranks(model.first.weight)
    assert torch.equal(first, second) and not torch.equal(first, untrained)


@each_optimizer
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("scaled", [False, True])
@on_ranks(2)
def test_an_overflow_on_one_rank_skips_on_all(fused, accumulate, scaled):
    model, (good, other) = Regression(), batches(2)
    one, scale = OneProcess(model), ak.LossScale(64.0) if scaled else None
    step = full_step(DDP(model), fused, accumulate=accumulate, loss_scale=scale)
    result = run(step, [good] * (accumulate - 1) + [spoilt_on_last_rank(other)])[-1]
    assert result.overflow and not result.stepped and not result.grad_norm.isfinite()
    assert scale is None or scale.value == 32
    kept = [good] * (accumulate - 1) if scaled else []
    rest = [other] * (accumulate - len(kept))
    assert run(step, rest)[-1].stepped
    one.step(kept + rest)
    one.assert_followed_by(model, step.ema)


@on_ranks(2)
def test_a_padding_batch_of_weight_zero_is_no_overflow():
    model, (micro_batch,) = Regression(), batches(1)
    one, step = OneProcess(model), full_step(DDP(model), True, loss_scale=64.0)
    x, y = spoilt_on_last_rank(micro_batch)[dist.get_rank()]
    assert step(x, y, batch_weight=[len(x), 0][dist.get_rank()]).stepped
    one.step([micro_batch[:1]])
    one.assert_followed_by(model, step.ema)


@on_ranks(2)
def test_a_clip_per_micro_batch_is_each_ranks_own():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    step = ak.TrainStep(DDP(model), optimizer, max_norm=1.0, per_micro_batch=["clip"])
    step(torch.tensor([[10.0, 0.5][dist.get_rank()]]))
    assert model.weight.item() == pytest.approx(-0.75)


@on_ranks(2)
def test_each_rank_resumes_its_own_window():
    model, data = Regression(), batches(3)
    steps = [full_step(DDP(copy.deepcopy(model)), True, accumulate=3, noise_std=0.1) for _ in range(2)]
    run(steps[0], data[:2])
    states = [None, None]
    dist.all_gather_object(states, steps[0].state_dict())
    with pytest.raises(ValueError, match="belongs to one rank"):
        steps[1].load_state_dict(states[1 - dist.get_rank()])
    steps[1].load_state_dict(states[dist.get_rank()])
    assert all(run(step, data[2:])[0].stepped for step in steps)
    assert_identical(*(step.model.parameters() for step in steps))


@on_ranks(2)
def test_a_ddp_that_only_the_loss_knows_still_reduces():
    model, data = Regression(), [[(x[:1], y[:1]) for x, y in micro_batch] for micro_batch in batches(4)]
    one, ddp = OneProcess(model), DDP(model)
    assert_trains_as(one, full_step(model, True, loss_fn=lambda _, x, y: ddp(x, y), accumulate=2), data, 2)


@on_ranks(2)
def test_what_a_window_cannot_reduce_as_ddp_would_is_refused():
    ignoring, hooked = Regression(), DDP(Regression())
    DDP._set_params_and_buffers_to_ignore_for_model(ignoring, ["last.bias"])
    hooked.register_comm_hook(None, fp16_compress_hook)
    models = {
        "replicate": replicate(Regression()),
        "whole model": nn.Sequential(DDP(Regression()), nn.Linear(1, 1)),
        "static_graph": DDP(Regression(), static_graph=True),
        "ignored parameters": DDP(ignoring),
        "communication hook": hooked,
    }
    for message, model in models.items():
        with pytest.raises(ValueError, match=message):
            full_step(model, True)
    step = full_step(DDP(Regression()), True)
    with pytest.raises(ValueError, match="join"), step.model.join():
        run(step, batches(1))


# GradAccumulator and the bare functions


@on_ranks(2)
def test_the_accumulator_takes_no_mean_of_means(any_backend):
    p = nn.Parameter(torch.zeros(1))
    accumulator = ak.GradAccumulator([p], 1, process_group=dist.group.WORLD, backend=any_backend)
    gradient, weight = [(4.0, 1), (0.0, 3)][dist.get_rank()]
    assert accumulator.backward(gradient * p.sum(), weight)
    accumulator.flush()
    assert p.grad.item() == 1


@pytest.mark.parametrize("method", ["add", "backward", "add after DDP's own reduction"])
@on_ranks(2)
def test_the_accumulator_under_ddp_equals_one_process(method):
    model, data, synced = Regression(), batches(3), "DDP" in method
    if synced:  # DDP's mean knows no weights
        data = [[(x[:1], y[:1]) for x, y in micro_batch] for micro_batch in data]
    one, ddp = OneProcess(model), DDP(model, gradient_as_bucket_view=True)
    accumulator = ak.GradAccumulator(ddp.parameters(), 3, process_group=None if synced else dist.group.WORLD)
    ddp.require_backward_grad_sync = synced
    for _ in range(2):
        ddp.zero_grad(set_to_none=False)
        for x, y in (micro_batch[dist.get_rank()] for micro_batch in data):
            if method == "backward":
                accumulator.backward(ddp(x, y), len(x))
            else:
                ddp(x, y).backward()
                accumulator.add(len(x))
        accumulator.flush()
        assert_near([p.grad for p in model.parameters()], one.backward(data))


@on_ranks(2)
def test_backward_without_a_group_is_refused():
    model = DDP(Regression())
    with pytest.raises(ValueError, match="process_group"):
        ak.GradAccumulator(model.parameters(), 2).backward(model(*batches(1)[0][0]))
    assert all(p.grad is None for p in model.parameters())


@on_ranks(3)
def test_sparse_dense_and_missing_gradients_are_reduced_alike_on_all_ranks():
    rank = dist.get_rank()
    row, dense = torch.eye(3)[rank, :, None].expand(3, 2).to_sparse(1), torch.ones(3, 2)
    grads = [[row, row, row], [row, dense, None], [None, None, row.to_dense().to_sparse()], [None] * 3]
    parameters = [nn.Parameter(torch.zeros(3, 2)) for _ in grads]
    parameters += [nn.Parameter(torch.zeros(2, dtype=dtype)) for dtype in (torch.float64, torch.complex64)]
    for p, by_rank in zip(parameters, grads, strict=False):
        p.grad = by_rank[rank]
    parameters[4].grad, parameters[5].grad = (torch.full_like(p, rank) for p in parameters[4:])
    accumulator = ak.GradAccumulator(parameters, 1, process_group=dist.group.WORLD)
    accumulator.add([1, 1, 2][rank])
    accumulator.flush()
    rows, mixed, elements, missing, wide, pair = (p.grad for p in parameters)
    assert (rows.sparse_dim(), mixed.is_sparse, elements.sparse_dim(), missing) == (1, False, 2, None)
    assert [g.to_dense()[:, 0].tolist() for g in (rows, mixed, elements)] == [
        [0.25, 0.25, 0.5],
        [0.5, 0.25, 0.25],
        [0, 0, 0.5],
    ]
    assert wide.tolist() == pair.tolist() == [1.25, 1.25]


@on_ranks(2)
def test_the_clip_works_on_bucket_views_without_a_collective(any_backend):
    model, data = Regression(), [[(x[:1], y[:1]) for x, y in batches(1)[0]]]
    one, ddp = OneProcess(model), DDP(model, gradient_as_bucket_view=True)
    ddp(*data[0][dist.get_rank()]).backward()
    assert any(p.grad.data_ptr() % 16 for p in model.parameters())
    with Collectives() as seen:
        norm = ak.clip_grad_norm_(ddp.parameters(), 0.5, backend=any_backend)
    grads = one.backward(data)
    expected = torch.nn.utils.clip_grad_norm_(one.model.parameters(), 0.5)
    assert_near([norm, *(p.grad for p in model.parameters())], [expected, *grads])
    assert seen.calls == []


@on_ranks(2)
def test_bare_noise_needs_a_generator():
    p = nn.Parameter(torch.zeros(8))
    p.grad = torch.zeros(8)
    torch.manual_seed(dist.get_rank())
    for add_noise in (ak.add_grad_noise_, lambda params, std: ak.clip_grad_norm_(params, 1.0, noise_std=std)):
        with pytest.raises(ValueError, match="needs a generator"):
            add_noise([p], 1.0)
    assert not p.grad.any()
    ak.add_grad_noise_([p], 1.0, generator=seeded())
    assert_same_on_all_ranks([p.grad])


@on_ranks(2)
def test_a_gradient_that_nothing_would_reduce_is_refused():
    model = DDP(nn.Linear(1, 1))
    step = ak.TrainStep(model, ak.SGD([model.module.weight], 1.0))
    before = model.module.weight.item()
    with pytest.raises(ValueError, match="bias gets a gradient but is not in the optimizer"):
        step(torch.ones(1))
    assert model.module.weight.item() == before and model.module.bias.grad is None
    model.module.bias.requires_grad_(False)
    assert step(torch.ones(1)).stepped
    with pytest.raises(ValueError, match="must keep its DistributedDataParallel"):
        step.model = model.module
