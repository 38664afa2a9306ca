"""Under ZeroRedundancyOptimizer each rank steps a share of the parameters, but the norm and the skip are of all."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from gloo_pool import on_ranks
from rank_support import assert_identical, assert_near, assert_same_on_all_ranks
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import agron_kernels as ak


@on_ranks(3)  # the third has no parameter
def test_one_norm_and_one_skip():
    model, twin = (nn.ParameterList([torch.ones(1), torch.ones(1)]) for _ in range(2))
    zero = ZeroRedundancyOptimizer(list(model), ak.AdamW, eps=1.0, max_norm=1.0)
    stock = torch.optim.AdamW(twin.parameters(), eps=1.0)
    for p, q, g in zip(model, twin, (3.0, 4.0), strict=True):
        p.grad, q.grad = torch.tensor([g]), torch.tensor([g / 5])
    zero.step()
    stock.step()
    assert zero.optim.grad_norm == 5
    assert_near([1 - p for p in model], [1 - p for p in twin], 1e-3)

    before = [p.detach().clone() for p in model]
    model[1].grad[0] = math.inf
    zero.step()
    assert zero.optim.skipped
    assert_identical(model, before)


@on_ranks(2)
def test_noise_and_an_ema_are_refused():
    model = nn.Linear(2, 2)
    for options in ({"noise_std": 0.1}, {"ema": ak.EMA(model)}):
        with pytest.raises(ValueError, match="under ZeroRedundancyOptimizer"):
            ZeroRedundancyOptimizer(list(model.parameters()), ak.AdamW, **options)


@on_ranks(2)
def test_a_rank_that_reloads_its_optimizer_alone_does_not_wait_for_the_others():
    weight = nn.Parameter(torch.ones(3))
    optimizer, weight.grad = ak.AdamW([weight], noise_std=1.0), torch.ones(3)
    optimizer.step()
    if dist.get_rank() == 1:
        optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert_same_on_all_ranks([weight])


@on_ranks(2)
def test_compact_state_resumes_although_it_is_assigned_as_it_was_saved():
    def make(model):
        return ZeroRedundancyOptimizer(list(model), ak.SGD, lr=0.1, momentum=0.9, state_dtype="int8")

    def train(zero, model):
        for p in model:
            p.grad = torch.linspace(-1, 1, p.numel()).view_as(p).to(p.dtype)
        zero.step()

    model = nn.ParameterList([torch.ones(shape).bfloat16() for shape in ((128, 32), (128, 32), (5,))])
    train(first := make(model), model)
    for rank in range(2):
        first.consolidate_state_dict(rank)
        if rank == dist.get_rank():
            saved = copy.deepcopy(first.state_dict())
    second = make(twin := copy.deepcopy(model))
    second.load_state_dict(saved)
    train(first, model), train(second, twin)
    assert_identical(twin, model)
