"""Muon orthogonalises each matrix once among the ranks, however they hold it."""

import copy
import math
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from conformance.muon_support import Products, error, llama_layer, orthogonalised
from gloo_pool import Collectives, on_ranks
from rank_support import assert_identical, assert_same_on_all_ranks, from_all_ranks, mesh, seeded, whole
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.parallel import DistributedDataParallel as DDP

import agron_kernels as ak
from agron_kernels.optim import _owners

# Over three ranks these have uneven shards, and empty ones.
GROUPS = [
    ({}, [(7, 20), (2, 9), (20, 7), (7, 20), (8, 2)]),
    ({"flatten": False}, [(5, 8, 14), (2, 7, 4)]),
    ({"flatten": True}, [(7, 4, 5), (5, 2, 3, 3)]),
    ({"split": (9, 2, 2)}, [(13, 8)]),
    ({"flatten": False, "split": (5, 5)}, [(4, 10, 7)]),
]


def placed(t, placements, shape=()):
    return t if placements is None else distribute_tensor(t, mesh(*shape), placements, src_data_rank=None)


class Run:
    """The gradients depend only on the step. Without `placements`, the tensors are plain."""

    def __init__(self, groups=GROUPS, placements=None, shape=(), **options):
        self.place = lambda t: placed(t, placements, shape)
        groups = [{"params": [nn.Parameter(self.place(torch.zeros(s))) for s in own], **keys} for keys, own in groups]
        self.params = [p for group in groups for p in group["params"]]
        self.optimizer = ak.Muon(groups, 0.1, max_norm=1.0, **options)

    def step(self, seed, unused=(), spoilt=None):
        for i, p in enumerate(self.params):
            grad = torch.randn(p.shape, generator=seeded(100 * seed + i))
            grad.view(-1)[0] *= math.inf if i == spoilt else 1
            p.grad = None if i in unused else self.place(grad)
        with Collectives() as self.collectives, Products() as self.products:
            self.optimizer.step()
        return self


def assert_alike(found, expected):
    """Now and then a norm that is summed in another order rounds a direction the other way."""
    for p, q in zip(found, expected, strict=True):
        assert (whole(p) - q).norm() <= 0.01 * q.norm()


def check_against_one_process(shared, **options):
    alone = Run(**options)
    for run in (shared, alone):
        run.step(0).step(1, unused=(0, 5)).step(2, spoilt=1)
        assert run.optimizer.skipped
        run.step(3)
    assert_alike(shared.params, alone.params)
    assert_same_on_all_ranks(map(whole, shared.params))
    assert sum(from_all_ranks(torch.tensor(shared.products.multiply_adds))) == alone.products.multiply_adds


@pytest.mark.parametrize("placement", ["rows", "second", "last", "replicas"])
@on_ranks(3)
def test_one_dimension_of_ranks(placement):
    placement = {"rows": Shard(0), "second": Shard(1), "last": Shard(-1), "replicas": Replicate()}[placement]
    check_against_one_process(Run(placements=[placement]))
    with mock.patch.object(_owners, "_ROUND_ELEMENTS", 150):
        check_against_one_process(Run(placements=[placement]))


@on_ranks(3)
def test_replicas_and_shards_on_every_back_end(any_backend):
    check_against_one_process(Run(process_group=dist.group.WORLD, backend=any_backend))
    check_against_one_process(Run(placements=[Shard(0)], backend=any_backend))


@pytest.mark.parametrize("dims", [(None, 0), (0, None), (0, 0), (0, 1), (1, 0), (1, -1), (None, None)], ids=str)
@on_ranks(4)
def test_two_dimensions_of_ranks(dims):
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    check_against_one_process(Run(placements=placements, shape=(2, 2)))


@on_ranks(2)
def test_a_fused_projection_whose_parts_are_each_sharded():
    groups = [({"split": (8, 4, 4)}, [(16, 6)])]
    shared = Run(groups, [_StridedShard(0, split_factor=2)]).step(0)
    assert_alike(shared.params, Run(groups).step(0).params)


@on_ranks(4)
def test_fsdp2_over_tensor_parallel():
    model = nn.Sequential(nn.Linear(9, 14), nn.Tanh(), nn.Linear(14, 5))
    twin, grid = copy.deepcopy(model), mesh(2, 2)
    fully_shard(
        parallelize_module(model, grid["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()}), mesh=grid["dp"]
    )
    x = torch.randn(32, 9)
    for own in (model, twin):
        own(x).square().sum().backward()
        groups = [{"params": own[0].parameters(), "split": (10, 4)}, {"params": own[2].parameters()}]
        ak.Muon(groups, 1.0, 1.0).step()  # which leaves only the direction
    assert_alike(model.parameters(), twin.parameters())


@pytest.mark.parametrize("kind", ["shards", "replicas"])
@on_ranks(4)
def test_a_ranks_share_of_the_arithmetic_and_its_collectives(kind):
    groups = [({}, llama_layer(16) * 6)]
    shared = Run(groups, **({"placements": [Shard(0)]} if kind == "shards" else {"process_group": dist.group.WORLD}))
    assert shared.step(0).products.multiply_adds <= 1.2 / 4 * Run(groups).step(0).products.multiply_adds
    assert len(shared.collectives.calls) == 3  # one for the norms


@on_ranks(3)
def test_a_round_bounds_what_travels_at_once():
    with mock.patch.object(_owners, "_ROUND_ELEMENTS", 4 * 96):
        run = Run([({}, [(6, 16)] * 36)], [Shard(0)]).step(0)
    assert [size for _, size in run.collectives.calls[1:]] == [4 * 96] * 6


@on_ranks(3)
def test_fewer_matrices_than_ranks():
    groups = [({}, [(2, 9), (5,)])]
    for options in ({"placements": [Shard(0)]}, {"process_group": dist.group.WORLD}):
        run = Run(groups, **options).step(0)
        assert (run.products.multiply_adds > 0) == (dist.get_rank() == 0)
        assert_alike(run.params, Run(groups).step(0).params)


@on_ranks(3)
def test_experts_that_a_rank_holds_whole_never_travel():
    run = Run(GROUPS[1:2], [Shard(0)]).step(0)
    assert len(run.collectives.calls) == 1  # for the norms
    assert_alike(run.params, Run(GROUPS[1:2]).step(0).params)


@on_ranks(2)
def test_false_keeps_each_replica_to_itself():
    alone = Run().step(0)
    for placements in (None, [Replicate()]):
        run = Run(placements=placements, process_group=False).step(0)
        assert run.products.multiply_adds == alone.products.multiply_adds
        assert len(run.collectives.calls) == (placements is not None)


@pytest.mark.parametrize("difference", ["values", "parameters"])
@on_ranks(2)
def test_replicas_whose_gradients_differ_are_refused(difference):
    run, rank = Run([({}, [(4, 8)] * 2)], process_group=dist.group.WORLD), dist.get_rank()
    run.params[rank * (difference == "parameters")].grad = torch.full((4, 8), 1.0 + rank * (difference == "values"))
    with pytest.raises(RuntimeError, match="different gradients"):
        run.optimizer.step()
    assert not any(p.any() for p in run.params)


@on_ranks(2)
def test_no_pickle_or_state_holds_the_group():
    optimizer = Run(process_group=dist.group.WORLD).step(0).optimizer
    assert pickle.loads(pickle.dumps(optimizer)).process_group is None
    optimizer.load_state_dict(pickle.loads(pickle.dumps(optimizer.state_dict())))
    assert optimizer.process_group is dist.group.WORLD


class Branches(nn.Module):
    """Each rank uses a branch of its own, and none the last."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(12, 4, bias=False) for _ in range(4))

    def forward(self, x):
        return self.branches[dist.get_rank()](x).square().mean()


@pytest.mark.parametrize("driver", ["TrainStep", "loop"])
@on_ranks(3)
def test_ddp_with_unused_parameters(driver):
    model, x = Branches(), torch.randn(16, 12)
    starts = [p.detach().clone() for p in model.parameters()]
    optimizer = ak.Muon(model.parameters(), 1.0, 0.0, process_group=dist.group.WORLD if driver == "loop" else None)
    with Products() as seen:
        if driver == "loop":
            wrapped = DDP(model, find_unused_parameters=True)
            wrapped(x).backward()
            optimizer.step()
        else:
            ak.TrainStep(DDP(model), optimizer)(x)
    assert optimizer.process_group is dist.group.WORLD and seen.multiply_adds > 0
    assert_same_on_all_ranks(model.parameters())
    *used, (unused, start) = zip(model.parameters(), starts, strict=True)
    assert torch.equal(unused, start)
    for p, start in used:
        assert error(start - p.detach(), orthogonalised(start @ x.T @ x)) < 0.02


@on_ranks(2)
def test_under_zero_redundancy_each_rank_steps_its_own():
    run, alone = Run(GROUPS[:1]).step(0), Run(GROUPS[:1]).step(0)
    zero = ZeroRedundancyOptimizer(run.params, ak.Muon, lr=0.1)
    assert zero.optim.process_group is False
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        zero.optim.process_group = dist.group.WORLD
    zero.step()
    ak.Muon(alone.params, 0.1).step()
    assert_identical(run.params, alone.params)


@pytest.mark.parametrize("wrap", [DDP, fully_shard])
@on_ranks(3)
def test_the_groups_of_a_wrapped_model(wrap):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Conv1d(7, 2, 2), nn.Linear(3, 4), nn.Linear(4, 5))
    model[2].experts = nn.Parameter(torch.ones(2, 4, 4))
    expected = [[name for name, _ in group["params"]] for group in ak.muon_groups(model)]
    assert expected[:2] == [["1.weight", "2.weight"], ["2.experts"]]
    wrapped = wrap(model)
    with torch.no_grad():
        wrapped(torch.zeros(1, 7, dtype=torch.long))  # after which FSDP2 holds gathered weights
    groups = ak.muon_groups(wrapped)
    assert [[name for name, _ in group["params"]] for group in groups] == expected
    assert all(isinstance(p, DTensor) == (wrap is fully_shard) for group in groups for _, p in group["params"])


@on_ranks(3)
def test_noise_guards_and_compact_state_keep_the_replicas_equal():
    options = {"noise_std": 0.01, "skip": ak.SpikeSkip(), "state_dtype": "int8"}
    shared, alone = (
        Run(
            [({}, [(64, 64), (96, 64)])], **copy.deepcopy(options), clip=ak.AdaGC(), generator=seeded(), process_group=g
        )
        for g in (dist.group.WORLD, False)
    )
    for run in (shared, alone):
        run.step(0).step(1).step(2)
    assert_identical(shared.params, alone.params)
    assert_same_on_all_ranks(shared.params)


def state_of(run):
    return {"weights": nn.ParameterList(run.params), "optimizer": run.optimizer}


@on_ranks(3)
def save_on_three(folder):
    dcp.save(state_of(Run(placements=[Shard(0)]).step(0).step(1)), checkpoint_id=folder)


@on_ranks(2)
def resume_on_two(folder):
    run = Run(placements=[Shard(0)])
    dcp.load(state_of(run), checkpoint_id=folder)
    assert isinstance(run.optimizer.state[run.params[0]]["momentum_buffer"], DTensor)
    assert_alike(run.step(2).params, Run().step(0).step(1).step(2).params)


def test_a_run_resumes_on_another_number_of_ranks(tmp_path):
    save_on_three(folder=tmp_path)
    resume_on_two(folder=tmp_path)
