"""Lists that mix plain, sharded, replicated and partial gradients."""

import math

import pytest
import torch
import torch.distributed as dist
from gloo_pool import Collectives, on_ranks
from rank_support import (
    ADAMW,
    OneProcess,
    Regression,
    assert_identical,
    assert_near,
    assert_same_on_all_ranks,
    assert_trains_as,
    from_all_ranks,
    full_step,
    mesh,
    seeded,
    whole,
)
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform

import agron_kernels as ak

PLACEMENTS = [None, Shard(0), Shard(1), Replicate(), Partial(), Partial("avg")]


def spread(value, over, *placements):
    """`value` as a DTensor, or plain for a placement of None. The parts of a Partial differ between ranks."""
    if placements == (None,):
        return value.clone()
    settled = [Replicate() if p.is_partial() else p for p in placements]
    shard = distribute_tensor(value, over, settled, src_data_rank=None).to_local().clone()
    for p, index, parts in zip(placements, over.get_coordinate(), over.shape, strict=True):
        if p.is_partial():
            shard *= (index + 1) / sum(range(parts + 1)) * (parts if p.reduce_op == "avg" else 1)
    return DTensor.from_local(shard, over, placements, shape=value.shape, stride=value.stride())


def with_gradient(value, over, *placements):
    settled = [Replicate() if p is not None and p.is_partial() else p for p in placements]
    p = nn.Parameter(spread(torch.ones_like(value), over, *settled))
    p.grad = spread(value, over, *placements)
    return p


def mixed_list(placements=PLACEMENTS, shape=(7, 2)):
    """Parameters with a gradient of each placement, and the same in float64 in one process."""
    values = [torch.randn(shape) for _ in placements]
    ours = [with_gradient(value, mesh(), placement) for value, placement in zip(values, placements, strict=True)]
    return ours, [with_gradient(value.double(), None, None) for value in values]


def grads(parameters):
    return [p.grad for p in parameters]


def shard(t):
    return t.to_local() if isinstance(t, DTensor) else t


@pytest.mark.parametrize("replica", [None, Replicate()], ids=["plain", "replicate"])
@on_ranks(2)
def test_a_replica_counts_once(replica, any_backend):
    parameters = [with_gradient(torch.tensor([3.0, 4.0]), mesh(), Shard(0))]
    parameters += [with_gradient(torch.tensor([12.0]), mesh(), replica), parameters[0]]
    assert ak.grad_norm(parameters, backend=any_backend).item() == 13


@pytest.mark.parametrize("order", [1.0, 2.0, 3.5, math.inf])
@on_ranks(3)
def test_a_mixed_list_is_clipped_as_in_one_process(order, any_backend):
    ours, plain = mixed_list()
    norm = ak.clip_grad_norm_(ours, 0.5, order, clip_value=0.05, backend=any_backend)
    expected = torch.nn.utils.clip_grad_norm_(plain, 0.5, order)
    torch.nn.utils.clip_grad_value_(plain, 0.05)
    assert type(norm) is torch.Tensor
    assert_same_on_all_ranks([norm])
    assert_near([norm, *grads(ours)], [expected, *grads(plain)])
    assert [p.grad.placements[0] for p in ours[1:]] == PLACEMENTS[1:]


@on_ranks(2)
def test_a_long_list_takes_no_more_collectives():
    settled, partial = mixed_list(PLACEMENTS[:4] * 10)[0], mixed_list([Partial()] * 10)[0]
    norm, key, parts = ("allreduce", 40), ("broadcast", 1), ("allreduce", 10 * 14)
    for parameters, std, expected in [
        (settled, 0, [norm]),
        (settled, 1, [norm, key]),
        (partial, 0, [parts, ("allreduce", 10)]),
    ]:
        with Collectives() as seen:
            ak.clip_grad_norm_(parameters, 0.5, noise_std=std)
        assert seen.calls == expected, seen.calls


@pytest.mark.parametrize("order", [2.0, math.inf])
@on_ranks(2)
def test_one_bad_value_on_one_rank_stops_the_clip_on_all(order, any_backend):
    """gloo's MAX can drop a NaN, and a replica that is not counted can hold one."""
    for bad in (math.nan, math.inf):
        for position in range(4):
            for rank in range(2):
                parameters = mixed_list(PLACEMENTS[:4])[0]
                if dist.get_rank() == rank:
                    shard(parameters[position].grad)[0, 0] = bad
                before = [shard(g).clone() for g in grads(parameters)]
                assert not ak.clip_grad_norm_(parameters, 0.5, order, noise_std=1, backend=any_backend).isfinite()
                torch.testing.assert_close(list(map(shard, grads(parameters))), before, rtol=0, atol=0, equal_nan=True)
    with pytest.raises(RuntimeError, match="non-finite"):
        ak.clip_grad_norm_(parameters, 0.5, order, error_if_nonfinite=True, backend=any_backend)


@on_ranks(2)
def test_a_norm_that_float32_holds_is_finite(any_backend):
    p = with_gradient(torch.tensor([3e30, 4e30]), mesh(), Shard(0))
    assert_near(
        [ak.clip_grad_norm_(p, 1.0, backend=any_backend), p.grad], [torch.tensor(5e30), torch.tensor([0.6, 0.8])]
    )


@on_ranks(2)
def test_replicas_get_equal_noise_and_shards_independent_noise(any_backend):
    ours, plain = ([with_gradient(torch.zeros(90, 90), mesh(), p) for p in side] for side in (PLACEMENTS, [None] * 6))
    ak.add_grad_noise_(plain, 1.0, generator=seeded(0), backend="reference")
    torch.manual_seed(dist.get_rank())
    ak.add_grad_noise_(ours, 1.0, backend=any_backend)
    assert_same_on_all_ranks([shard(ours[i].grad) for i in (0, 3)])
    assert_near(grads(ours[:2] + ours[3:]), grads(plain[:2] + plain[3:]), 3e-4)
    pieces = torch.stack([piece.flatten() for p in ours[1:3] for piece in from_all_ranks(shard(p.grad))])
    assert (pieces.corrcoef() - torch.eye(4)).abs().max() < 0.06
    assert (pieces.std(1) - 1).abs().max() < 0.05


@on_ranks(3)
def test_adamw_steps_a_mixed_list_as_one_process(any_backend):
    ours, plain = mixed_list()
    ours[1].grad = ours[1].grad.redistribute(placements=[Replicate()])  # not placed as its parameter is
    before = [shard(g).clone() for g in grads(ours)]
    optimizer, expected = ak.AdamW(ours, **ADAMW, max_norm=0.01, backend=any_backend), torch.optim.AdamW(plain, **ADAMW)
    norm = torch.nn.utils.clip_grad_norm_(plain, 0.01)
    versions = [p._version for p in ours]
    for _ in range(2):
        optimizer.step(), expected.step()
    assert_near([optimizer.grad_norm, *ours], [norm, *plain])
    assert_identical(map(shard, grads(ours)), before)
    assert all(p._version > version for p, version in zip(ours, versions, strict=True))


@on_ranks(3)
def test_ema_and_accumulation_take_a_mixed_list(any_backend):
    ours, plain = mixed_list()
    accumulator = ak.GradAccumulator(ours, 1, backend=any_backend)
    accumulator.add(3)
    accumulator.flush()
    assert_near(grads(ours), grads(plain))
    averages = [p.detach().clone() for p in ours]
    with Collectives() as seen:
        ak.ema_update_(averages, grads(ours), 0.75, backend=any_backend)
    assert_near(averages, [0.75 + 0.25 * g for g in grads(plain)])
    assert seen.calls == []


@pytest.mark.parametrize(("accumulate", "loss_scale", "count"), [(1, None, 2), (1, 8.0, 2), (3, None, 2), (3, 8.0, 8)])
@on_ranks(2)
def test_a_window_costs_a_few_small_all_reduces(accumulate, loss_scale, count):
    model = nn.ParameterList(mixed_list([Replicate()] * 10)[0])
    step = full_step(
        model, True, loss_fn=lambda m: sum(p.sum() for p in m), accumulate=accumulate, loss_scale=loss_scale
    )
    with Collectives() as seen:
        assert [step(batch_weight=5) for _ in range(accumulate)][-1].stepped
    assert seen.calls == [("allreduce", 2), ("allreduce", 10)] * (count // 2), seen.calls


class Gained(Regression):
    def __init__(self):
        super().__init__(8)
        self.norm, self.gain = nn.LayerNorm(3), nn.Parameter(torch.ones(2))

    def forward(self, x, y):
        return super().forward(self.norm(x), y * self.gain)


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize(("accumulate", "loss_scale"), [(1, None), (2, None), (2, 64.0)])
@on_ranks(2)
def test_a_tensor_parallel_model_trains_as_one_process(fused, accumulate, loss_scale):
    """`norm` sees a slice of the rows on each rank, so its gradients are Partial. `gain` is plain."""
    model, data = Gained(), [[(torch.randn(rows, 3), 3 * torch.randn(rows, 2))] for rows in (2, 6, 4)]
    one = OneProcess(model)
    model.norm.register_forward_pre_hook(lambda _, args: args[0].chunk(2)[dist.get_rank()])
    plan = {
        "norm": SequenceParallel(sequence_dim=0),
        "first": ColwiseParallel(input_layouts=Shard(0)),
        "last": RowwiseParallel(),
    }
    parallelize_module(model, mesh(), plan)
    model(*data[0][0]).backward()
    assert model.norm.weight.grad.placements == (Partial(),)
    assert_trains_as(one, full_step(model, fused, accumulate=accumulate, loss_scale=loss_scale), data, accumulate, 0)


@on_ranks(4)
def test_a_list_over_several_meshes_costs_one_all_reduce_for_each():
    grid, values = mesh(2, 2), [torch.randn(5, 3) for _ in range(7)]
    layouts = [
        (grid, Shard(0), Shard(0)),
        (grid, Replicate(), Shard(0)),
        (grid, Shard(1), Replicate()),
        (grid["dp"], Shard(0)),
        (grid["tp"], Shard(1)),
        (None, None),
        (grid, Shard(0), Partial()),
    ]
    ours = [with_gradient(value, *layout) for value, layout in zip(values, layouts, strict=True)]
    plain = [with_gradient(value.double(), None, None) for value in values]
    with Collectives() as seen:
        ak.grad_norm(ours[:-1])
    assert seen.calls == [("allreduce", len(ours) - 1)] * 3, seen.calls
    norm = ak.clip_grad_norm_(ours, 0.5)
    assert_near([norm, *grads(ours)], [torch.nn.utils.clip_grad_norm_(plain, 0.5), *grads(plain)])
    assert_same_on_all_ranks([norm])

    ak.add_grad_noise_(ours, 1.0, generator=seeded(dist.get_rank()))
    ak.add_grad_noise_(plain, 1.0, generator=seeded(0))
    assert_same_on_all_ranks(map(whole, grads(ours)))
    in_rows = (0, 1, 3, 5, 6)
    assert_near([ours[i].grad for i in in_rows], [plain[i].grad for i in in_rows], 1e-3)


@on_ranks(2)
def test_what_has_no_right_answer_is_refused():
    p = with_gradient(torch.ones(4), mesh(), Partial("max"))
    with pytest.raises(TypeError, match="only sum and avg"):
        ak.grad_norm(p)
    with pytest.raises(ValueError, match="same mesh and placements"):
        ak.ema_update_(*(spread(torch.ones(4, 4), mesh(), Shard(dim)) for dim in (0, 1)), 0.5)

    localised = parallelize_module(Regression(8), mesh(), {"first": ColwiseParallel()})
    _pre_dp_module_transform(localised)  # what DDP does to a tensor-parallel model
    with pytest.raises(TypeError, match="DDP over tensor parallel"):
        ak.grad_norm(localised.parameters())

    p = nn.Parameter(distribute_tensor(torch.ones(4), DeviceMesh("cpu", [0]), [Shard(0)]))
    p.grad = p.detach()
    if dist.get_rank() == 0:
        assert ak.grad_norm(p) == 2
    else:
        with pytest.raises(ValueError, match="not part of"):
            ak.grad_norm(p)


@on_ranks(2)
def test_shards_that_megatron_or_deepspeed_marked_are_refused():
    p = with_gradient(torch.ones(4), None, None)
    p.tensor_model_parallel = False
    assert ak.grad_norm(p) == 2
    for mark, value, owner in [("ds_id", 0, "DeepSpeed"), ("tensor_model_parallel", True, "Megatron")]:
        setattr(p, mark, value)
        with pytest.raises(TypeError, match=owner):
            ak.grad_norm(p)
