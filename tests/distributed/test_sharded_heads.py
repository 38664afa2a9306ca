"""Token statistics, distillation, soft targets and the linear forms, over classes that three ranks split."""

import copy
import math
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from gloo_pool import on_ranks
from rank_support import assert_near, from_all_ranks, mesh
from test_sharded_vocabulary import WIDTHS, assert_own_gradient, gradients, over_ranks, own
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import agron_kernels as ak
from agron_kernels.losses import _plan


@pytest.mark.parametrize("widths", WIDTHS, ids=str)
@on_ranks(3)
def test_token_stats(widths, any_backend):
    logits, target = torch.randn(13, 11).mul(2).round(), torch.tensor([*range(11), -100, 3])  # rounding makes ties
    logits[12, :3] = logits[12, 4:] = -math.inf
    wide = logits.double().requires_grad_()
    stats, x = over_ranks(ak.token_stats, logits, widths, target, temperature=0.5, backend=any_backend)
    truth = oracle.token_stats(wide, target, 0.5)
    assert_near(stats, truth)
    assert_own_gradient(*gradients(torch.stack(stats[:3]), x, torch.stack(truth[:3]), wide), widths)
    tied = ak.token_stats(own(torch.ones(11, 11), widths), torch.arange(11), vocab_group=dist.group.WORLD)
    assert tied.is_top1.tolist() == [True] + [False] * 10


@on_ranks(3)
def test_a_confident_row_keeps_its_digits(any_backend):
    logits, target = torch.tensor([[-9.0, 9.0, -9.0]]), torch.tensor([1])
    stats, x = over_ranks(ak.token_stats, logits, (1, 1, 1), target, backend=any_backend)
    rest = 2 * math.exp(-18)
    found = [*stats[:2], *torch.autograd.grad(stats.logprob, x)]
    assert_near(found, map(torch.tensor, ([-rest], [19 * rest], [[rest if dist.get_rank() == 1 else -rest / 2]])))


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
@on_ranks(3)
def test_distillation(beta, any_backend):
    for widths, noise in zip(WIDTHS * 2, [3.0] * 3 + [1e-3] * 3, strict=True):
        teacher, mask = 2 * torch.randn(4, 11), torch.tensor([True, True, False, True])
        logits = teacher + noise * torch.randn(4, 11)
        logits[0, :4] = teacher[0, :4] = -math.inf
        wide, options = (
            logits.double().requires_grad_(),
            {"beta": beta, "temperature": 2.0, "mask": mask, "reduction": "none"},
        )
        loss, x = over_ranks(ak.distillation_loss, logits, widths, own(teacher, widths), backend=any_backend, **options)
        truth = oracle.distillation(wide, teacher, **options)
        assert_near([loss], [truth], 5e-5)
        assert_own_gradient(*gradients(loss, x, truth, wide), widths, 5e-5)


@pytest.mark.parametrize("as_dtensor", [False, True])
@on_ranks(3)
def test_soft_targets(as_dtensor, any_backend):
    logits, target, weight, widths = torch.randn(4, 11), torch.rand(4, 11), torch.rand(11), WIDTHS[not as_dtensor]
    wide, options = logits.double().requires_grad_(), {"label_smoothing": 0.2, "z_weight": 0.1, "softcap": 2.0}
    truth = oracle.soft_cross_entropy(wide, target.double(), weight, **options)
    if as_dtensor:
        x = distribute_tensor(logits, mesh(), [Shard(1)]).requires_grad_()
        loss = ak.cross_entropy(x, target, weight, backend=any_backend, **options)
    else:
        arguments = own(target, widths), own(weight, widths)
        loss, x = over_ranks(ak.cross_entropy, logits, widths, *arguments, backend=any_backend, **options)
    actual, expected = gradients(loss, x, truth, wide)
    assert_near([loss], [truth])
    assert_own_gradient(actual.to_local() if as_dtensor else actual, expected, widths)


def all_forms(hidden, weight, bias, target, **options):
    options |= {"linear_bias": bias, "chunk_size": 4}
    stats = ak.linear_token_stats(hidden, weight, target, **options)
    loss = ak.linear_cross_entropy(hidden, weight, target, label_smoothing=0.1, **options)
    return (
        loss
        + (stats.logprob + stats.entropy).mean()
        + ak.linear_distillation_loss(hidden, weight, -hidden, weight, **options)
    )


def formula(hidden, weight, bias, target):
    logits = F.linear(hidden, weight, bias)
    loss = (
        oracle.cross_entropy(logits, target, label_smoothing=0.1)[0]
        + sum(oracle.token_stats(logits, target)[:2]).mean()
    )
    return loss + oracle.distillation(logits, F.linear(-hidden, weight))


@pytest.mark.parametrize("how", ["group", "group, compiled", "tensor parallel", "tensor parallel, plain hidden"])
@on_ranks(3)
def test_a_head_that_is_split_over_the_classes(how):
    tensors, target, widths = (
        (torch.randn(6, 5), torch.randn(11, 5), torch.randn(11)),
        torch.tensor([0, 10, -100, 4, 5, 1]),
        WIDTHS[1],
    )
    wide = [t.double().requires_grad_() for t in tensors]
    truth, loss_of, options = formula(*wide, target), all_forms, {}
    expected = list(torch.autograd.grad(truth, wide))
    if how.startswith("group"):
        leaves, options = (
            [tensors[0], *(t.split(widths)[dist.get_rank()] for t in tensors[1:])],
            {"vocab_group": dist.group.WORLD},
        )
        expected[1:] = [t.split(widths)[dist.get_rank()] for t in expected[1:]]
        loss_of = torch.compile(all_forms, fullgraph=True, backend="aot_eager") if "compiled" in how else all_forms
    else:
        hidden = tensors[0] if "plain" in how else distribute_tensor(tensors[0], mesh())
        leaves = [hidden, *(distribute_tensor(t, mesh(), [Shard(0)]) for t in tensors[1:])]
    loss = loss_of(*(t.requires_grad_() for t in leaves), target, **options)
    assert_near([loss, *torch.autograd.grad(loss, leaves)], [truth, *expected])


@pytest.mark.parametrize("options", [{}, {"chunk_size": 4}, {"recompute": True}], ids=str)
@on_ranks(3)
def test_a_bfloat16_head_on_very_uneven_shards(options, any_backend):
    """Only the last rank makes its logits again in several blocks of classes."""
    widths, targets = (0, 3, 1300), torch.tensor([[0, 700], [1302, 2], [-100, -100], [5, 5], [-100, 1], [9, 8]])
    hidden, weight = torch.randn(6, 8).bfloat16(), torch.randn(sum(widths), 8).bfloat16()
    wide = [t.double().requires_grad_() for t in (hidden, weight)]
    leaves = [hidden.requires_grad_(), weight.split(widths)[dist.get_rank()].requires_grad_()]
    options = options | {"vocab_group": dist.group.WORLD, "backend": any_backend}
    with mock.patch.object(_plan, "_TILE_BYTES", 1 << 14):
        loss = ak.linear_token_stats(*leaves, targets, **options).logprob.sum()
        loss = loss + ak.linear_cross_entropy(*leaves, targets[:, 0], z_weight=0.01, **options)
        found = torch.autograd.grad(loss, leaves)
    truth = sum(oracle.token_stats(F.linear(*wide), column)[0].sum() for column in targets.T)
    truth = truth + oracle.cross_entropy(F.linear(*wide), targets[:, 0], z_weight=0.01)[0]
    of_hidden, of_weight = torch.autograd.grad(truth, wide)
    assert_near([loss], [truth])
    assert_near(found[:1], [of_hidden], 0.02)
    assert_own_gradient(found[1].T, of_weight.T, widths, 0.02)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(3, 5), nn.Linear(5, 11)

    def forward(self, x, target, loss=all_forms):
        return loss(self.body(x), self.head.weight, self.head.bias, target)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks(3)
def test_a_head_that_fsdp2_shards_on_its_own_gets_the_mean_gradient(dtype):
    model, x, target = Model(), torch.randn(6, 3) + dist.get_rank(), torch.randint(11, (6,))
    twin = copy.deepcopy(model).double()
    for module in (model.head, model):
        fully_shard(module, mesh=mesh(), mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
    model(x, target).backward()
    (sum(twin(part.double(), target, formula) for part in from_all_ranks(x)) / 3).backward()
    assert_near(
        *([p.grad for p in side.parameters()] for side in (model, twin)), 5e-6 if dtype is torch.float32 else 0.03
    )
