"""Losses over classes that are split between three ranks."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from gloo_pool import Collectives, on_ranks
from rank_support import assert_near, assert_same_on_all_ranks, mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import agron_kernels as ak

WIDTHS = [(4, 4, 3), (1, 10, 0), (0, 2, 9)]
EVERYTHING = {"weight": True, "label_smoothing": 0.2, "z_weight": 0.05, "softcap": 3.0, "ignore_index": 4}
OPTIONS = [{}, *({name: value} for name, value in EVERYTHING.items()), EVERYTHING]


def own(t, widths):
    return t.split(widths, -1)[dist.get_rank()]


def over_ranks(loss, logits, widths, *args, **options):
    """The loss, and this rank's logits."""
    local = own(logits, widths).detach().clone().requires_grad_()
    return loss(local, *args, vocab_group=dist.group.WORLD, **options), local


def formula(x, target, weight=None, *, reduction="mean", z_weight=0.0, softcap=None, ignore_index=-100, **options):
    """Cross-entropy with its z term, and that term."""
    x = x if softcap is None else softcap * torch.tanh(x / softcap)
    keep = target != ignore_index
    z = z_weight * x.logsumexp(-1).square() * keep
    z = {"none": z, "sum": z.sum(), "mean": z.sum() / keep.sum()}[reduction]
    options |= {"reduction": reduction, "ignore_index": ignore_index}
    return F.cross_entropy(x.movedim(-1, 1), target, weight, **options) + z, z


def inputs(options):
    """Every class is some row's target."""
    target = torch.tensor([*range(11), options.get("ignore_index", -100)]).view(2, 6)
    weight = torch.rand(11) + 0.5 if options.get("weight") else None
    return 3 * torch.randn(2, 6, 11), target, weight, {k: v for k, v in options.items() if k != "weight"}


def gradients(loss, x, truth, wide):
    upstream = torch.rand(loss.shape) + 0.5
    return torch.autograd.grad(loss, x, upstream)[0], torch.autograd.grad(truth, wide, upstream.double())[0]


def assert_own_gradient(actual, expected, widths, tolerance=5e-6):
    size = expected.abs().max().item()
    torch.testing.assert_close(actual.double(), own(expected, widths), rtol=0, atol=tolerance * size)


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "+".join(options) or "plain")
@on_ranks(3)
def test_cross_entropy_over_slices_of_any_width(options, any_backend):
    logits, target, weight, options = inputs(options)
    wide = logits.double().requires_grad_()
    for widths, reduction in zip(WIDTHS * 2, ["mean"] * 3 + ["none", "sum", "none"], strict=True):
        options["reduction"] = reduction
        truth, z_truth = formula(wide, target, None if weight is None else weight.double(), **options)
        arguments = target, None if weight is None else own(weight, widths)
        (loss, z), x = over_ranks(
            ak.cross_entropy, logits, widths, *arguments, return_z_loss=True, backend=any_backend, **options
        )
        assert_near([loss, z], [truth, z_truth])
        assert_same_on_all_ranks([loss])
        assert_own_gradient(*gradients(loss, x, truth, wide), widths)


@pytest.mark.parametrize("widths", WIDTHS, ids=str)
@on_ranks(3)
def test_logsumexp_and_z_loss_over_slices(widths, any_backend):
    logits, mask = 3 * torch.randn(2, 6, 11), torch.rand(2, 6) < 0.6
    wide = logits.double().requires_grad_()
    cases = [
        (ak.logsumexp, logits, {}, wide.logsumexp(-1)),
        (ak.z_loss, logits, {"weight": 0.1}, 0.1 * wide.logsumexp(-1).square().mean()),
        (
            ak.z_loss,
            logits.where(mask[..., None], math.nan),
            {"mask": mask},
            1e-4 * wide.logsumexp(-1)[mask].square().mean(),
        ),
    ]
    for function, values, options, truth in cases:
        loss, x = over_ranks(function, values, widths, backend=any_backend, **options)
        assert_near([loss], [truth])
        assert_own_gradient(*gradients(loss, x, truth, wide), widths)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@on_ranks(3)
def test_sixteen_bit_slices_may_be_overwritten_by_their_gradient(dtype, any_backend):
    logits, target, _, _ = inputs({})
    wide = logits.to(dtype).double().requires_grad_()
    truth, _ = formula(wide, target, z_weight=0.05)
    options = {"z_weight": 0.05, "inplace_backward": True, "backend": any_backend}
    loss, x = over_ranks(ak.cross_entropy, logits.to(dtype), WIDTHS[1], target, **options)
    assert loss.dtype is torch.float32
    assert_near([loss], [truth])
    assert_own_gradient(*gradients(loss, x, truth, wide), WIDTHS[1], torch.finfo(dtype).eps)


@on_ranks(3)
def test_hard_rows_are_right_across_slices(any_backend):
    inf, nan, ln2 = math.inf, math.nan, math.log(2)
    rows = [  # logits, target, loss, gradient
        ([1e8, 1e8, -inf], 0, ln2, [-0.5, 0.5, 0]),
        ([-inf, -inf, 5], 2, 0, [0, 0, 0]),
        ([-inf, 0, 0], 0, inf, [-1, 0.5, 0.5]),
        ([-3e38, 3e38, 0], 1, 0, [0, 0, 0]),
        ([nan, inf, -inf], -100, 0, [0, 0, 0]),
        ([0, nan, 0], 0, nan, [nan, nan, nan]),
    ]
    logits, target, losses, grads = map(torch.tensor, zip(*rows, strict=True))
    loss, x = over_ranks(ak.cross_entropy, logits, (1, 1, 1), target, reduction="none", backend=any_backend)
    loss.sum().backward()
    torch.testing.assert_close([loss, x.grad], [losses, own(grads, (1, 1, 1))], equal_nan=True, rtol=1e-6, atol=0)


@pytest.mark.parametrize("rows", [0, 2])
@on_ranks(3)
def test_with_no_row_left_the_mean_is_zero(rows):
    target, weight = torch.full((rows,), -100), own(torch.ones(11), WIDTHS[1])
    loss, x = over_ranks(ak.cross_entropy, torch.randn(rows, 11), WIDTHS[1], target, weight, label_smoothing=0.1)
    loss.backward()
    assert loss == 0 and not x.grad.any()


@pytest.mark.parametrize("form", ["whole", "own", "sharded"])
@pytest.mark.parametrize("classes", [11, 2])
@on_ranks(3)
def test_dtensor_logits_need_no_group(form, classes, any_backend):
    logits, target, weight, options = inputs(EVERYTHING)
    logits, target, weight = (
        logits[..., :classes].clone(),
        target.where(target == 4, target % classes),
        weight[:classes],
    )
    wide, x = logits.double().requires_grad_(), distribute_tensor(logits, mesh(), [Shard(2)]).requires_grad_()
    truth, _ = formula(wide, target, weight.double(), **options)
    if form != "whole":
        weight = distribute_tensor(weight, mesh(), [Shard(0)])
        target, weight = (target, weight.to_local()) if form == "own" else (distribute_tensor(target, mesh()), weight)
    loss = ak.cross_entropy(x, target, weight, backend=any_backend, **options) + ak.z_loss(x, 0.1, backend=any_backend)
    truth = truth + 0.1 * wide.logsumexp(-1).square().mean()
    actual, expected = gradients(loss, x, truth, wide)
    assert type(loss) is torch.Tensor and actual.placements == x.placements
    assert_near([loss, actual], [truth, expected])


@on_ranks(2)
def test_a_column_parallel_head_trains_without_gathering_its_logits():
    head, hidden, target = torch.nn.Linear(4, 1000), torch.randn(6, 4, requires_grad=True), torch.randint(1000, (6,))
    wide = [t.detach().double().requires_grad_() for t in (hidden, head.weight, head.bias)]
    formula(F.linear(*wide), target, z_weight=0.05)[0].backward()
    logits = parallelize_module(head, mesh(), ColwiseParallel(use_local_output=False))(hidden)
    with Collectives() as seen:
        loss = ak.CrossEntropyLoss(z_weight=0.05, inplace_backward=True)(logits, target)
    loss.backward()
    assert seen.calls == [("allreduce", 2), ("allreduce", 2 * 5 * 6)], seen.calls  # the widths; five numbers a row
    assert_near([hidden.grad, head.weight.grad, head.bias.grad], [t.grad for t in wide])


@pytest.mark.parametrize("placements", [(Replicate(), Shard(2)), (Shard(2), Replicate()), (Replicate(),) * 2], ids=str)
@on_ranks(4)
def test_other_mesh_dimensions_may_replicate_the_logits(placements):
    logits, target, _, _ = inputs({})
    wide, x = logits.double().requires_grad_(), distribute_tensor(logits, mesh(2, 2), placements).requires_grad_()
    loss, (truth, _) = ak.cross_entropy(x, target), formula(wide, target)
    actual, expected = gradients(loss, x, truth, wide)
    assert_near([loss, actual], [truth, expected])


@pytest.mark.parametrize("as_dtensor", [False, True])
@on_ranks(3)
def test_a_sharded_loss_compiles_into_one_graph(as_dtensor):
    logits, target, weight, options = inputs(EVERYTHING)
    wide, widths = logits.double().requires_grad_(), WIDTHS[0]
    truth, _ = formula(wide, target, weight.double(), reduction="none", **options)
    x = (distribute_tensor(logits, mesh(), [Shard(2)]) if as_dtensor else own(logits, widths).clone()).requires_grad_()
    group = None if as_dtensor else dist.group.WORLD
    module = ak.CrossEntropyLoss(own(weight, widths), reduction="none", vocab_group=group, **options)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    loss = compiled(x, target)
    actual, expected = gradients(loss, x, truth, wide)
    assert_near([loss], [truth])
    assert_own_gradient(actual.to_local() if as_dtensor else actual, expected, widths)
    assert torch.equal(compiled(x, target.where(target != 3, 11)).isnan(), target == 3)


@on_ranks(3)
def test_bad_input_raises_on_all_ranks():
    logits, target = torch.randn(2, 11), torch.tensor([0, 10])
    sharded = distribute_tensor(logits, mesh(), [Shard(1)])
    for bad in (11, -1):
        with pytest.raises(ValueError, match=rf"target holds {bad}, which is no class in \[0, 11\)"):
            over_ranks(ak.cross_entropy, logits, WIDTHS[1], torch.tensor([0, bad]))
    for wrong in (distribute_tensor(logits, mesh(), [Shard(0)]), DTensor.from_local(logits, mesh(), [Partial()])):
        with pytest.raises(ValueError, match="last dimension only"):
            ak.cross_entropy(wrong, target)
    with pytest.raises(ValueError, match="leave vocab_group unset"):
        ak.z_loss(sharded, vocab_group=dist.group.WORLD)
    with pytest.raises(TypeError, match="vocab_group"):
        ak.z_loss(logits, vocab_group=mesh())
    with pytest.raises(ValueError, match="leave vocab_group unset"):
        ak.linear_cross_entropy(logits, sharded, target, vocab_group=dist.group.WORLD)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(*over_ranks(ak.z_loss, logits, WIDTHS[1]), create_graph=True)
