"""Soft targets, and classes in any dimension."""

import functools
import math
import warnings

import oracle
import pytest
import torch
import torch.nn.functional as F
from allocations import allocations
from loss_support import WIDTHS, check, named, pairwise
from oracle import assert_close, assert_same_bits, wide

import agron_kernels as ak


def test_soft_targets_at_every_width(backend):
    for width in [*WIDTHS, 262_144]:
        target = torch.randn(3, width).softmax(1)
        ours = functools.partial(ak.cross_entropy, target=target, reduction="none", backend=backend)
        check(
            ours,
            lambda x, t=target: oracle.soft_cross_entropy(x, wide(t), None, "none"),
            torch.randn(3, width).bfloat16(),
        )


@pytest.mark.parametrize(
    "options",
    pairwise(
        weight=[None, True],
        reduction=["mean", "sum", "none"],
        label_smoothing=[0.0, 0.2],
        z_weight=[0.0, 0.05],
        softcap=[None, 3.0],
        width=[21, 2100],
    ),
    ids=named,
)
def test_soft_targets_with_options_and_their_own_gradient(any_backend, options):
    options = dict(options)
    width = options.pop("width")
    options["weight"] = options["weight"] and torch.rand(width) + 0.5
    ours = functools.partial(ak.cross_entropy, dim=-1, backend=any_backend, **options)
    check(
        ours,
        functools.partial(oracle.soft_cross_entropy, **options),
        2 * torch.randn(2, 3, width),
        torch.rand(2, 3, width),
    )


def test_a_masked_class_of_probability_0_adds_nothing(backend):
    logits, target = torch.tensor([[0.0, 0.0, -math.inf]], requires_grad=True), torch.tensor([[0.25, 0.75, 0.0]])
    loss, z_term = ak.cross_entropy(logits, target, return_z_loss=True, inplace_backward=True, backend=backend)
    assert_close(torch.stack([loss, z_term]), [math.log(2), 0])
    assert_close(torch.autograd.grad(loss, logits)[0], [[0.25, -0.25, 0]])


def test_soft_targets_have_second_derivatives():
    logits, target = (torch.rand(3, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    loss = functools.partial(ak.cross_entropy, label_smoothing=0.1, z_weight=0.1, softcap=2.0)
    assert torch.autograd.gradgradcheck(loss, (logits, target))


def test_pytorchs_own_samples(any_backend):
    with torch.backends.__allow_nonbracketed_mutation():  # The import would freeze torch's flags for other tests.
        from torch.testing._internal.common_methods_invocations import op_db
    (info,) = [info for info in op_db if info.name == "nn.functional.cross_entropy"]
    samples = list(info.sample_inputs(torch.empty(0).device, torch.float32))
    assert len(samples) > 10
    for sample in samples:
        (target,), options, dim = sample.args, sample.kwargs, min(1, sample.input.ndim - 1)
        truth_options = options | ({"weight": wide(options["weight"])} if "weight" in options else {})
        truth_target = wide(target) if target.is_floating_point() else target.cpu()
        ours = functools.partial(ak.cross_entropy, target=target, dim=dim, backend=any_backend, **options)
        check(ours, functools.partial(F.cross_entropy, target=truth_target, **truth_options), sample.input)


ON_IMAGES = {
    "logsumexp": lambda x, y, **options: ak.logsumexp(x, **options),
    "z_loss": lambda x, y, **options: ak.ZLoss(**options)(x, y > 0),
    "cross_entropy": lambda x, y, **options: ak.CrossEntropyLoss(**options)(x, y),
    "soft targets": lambda x, y, **options: ak.cross_entropy(x, x.detach().square(), **options),
    "token_stats": lambda x, y, **options: ak.token_stats(x, y, **options).entropy,
    "distillation": lambda x, y, **options: ak.distillation_loss(x, x.square(), mask=y > 0, **options),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", ON_IMAGES)
def test_dim_1_is_the_same_as_moving_it_last(name, layout, any_backend):
    logits, target = (
        torch.randn(2, 4, 4, 4).contiguous(memory_format=layout).requires_grad_(),
        torch.randint(4, (2, 4, 4)),
    )
    results = []
    for x, dim in ((logits, 1), (logits.permute(0, 2, 3, 1).contiguous(), -1)):
        loss = ON_IMAGES[name](x, target, dim=dim, backend=any_backend)
        results.append((loss, *torch.autograd.grad(loss.sum(), logits)))
    for first, second in zip(*results, strict=True):
        assert_same_bits(first, second)


def test_channels_last_logits_are_not_copied():
    logits = torch.randn(2, 21, 32, 32).contiguous(memory_format=torch.channels_last).requires_grad_()
    target = torch.randint(21, (2, 32, 32))
    sizes = allocations(lambda: ak.cross_entropy(logits, target, dim=1, backend="native").backward())
    assert sizes.count(logits.nbytes) == 1 and logits.grad.stride() == logits.stride()


@pytest.mark.parametrize("name", [name for name in ON_IMAGES if name != "logsumexp"])
@pytest.mark.parametrize("compiled", [False, True])
def test_shapes_that_fit_both_readings_need_dim(name, compiled):
    logits, target = torch.randn(2, 4, 4, 4), torch.randint(4, (2, 4, 4))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for dim in (1, -1):
            ON_IMAGES[name](logits, target, dim=dim)
        ON_IMAGES[name](logits[0, 0], target[0, 0])
        assert_same_bits(ON_IMAGES[name](logits[0], target[0]), ON_IMAGES[name](logits[0], target[0], dim=-1))
    torch.compiler.reset()
    with pytest.raises(ValueError, match="pass dim=1 or dim=-1"):
        (torch.compile(ON_IMAGES[name], backend="eager") if compiled else ON_IMAGES[name])(logits, target)


def test_bad_soft_targets_are_named():
    logits = torch.ones(2, 3)
    with pytest.raises(ValueError, match=r"target must have shape \(2, 3\)"):
        ak.cross_entropy(logits, torch.ones(2, 4))
    with pytest.raises(ValueError, match="ignore_index"):
        ak.cross_entropy(logits, logits, ignore_index=0)


def test_a_second_matrix_fits_both_readings_at_any_shape_and_a_target_does_not():
    logits = torch.ones(2, 21, 16, 16)
    for loss in (ak.cross_entropy, ak.distillation_loss):
        with pytest.raises(ValueError, match="pass dim=1"):
            loss(logits, logits)
    assert_close(ak.cross_entropy(logits, torch.zeros(2, 21, 16).long()), math.log(16))


def test_an_error_names_the_shapes_as_the_user_has_them():
    with pytest.raises(ValueError, match=r"shape \(2, 5, 4, 3\).* got \(2, 6, 4, 3\)"):
        ak.cross_entropy(torch.ones(2, 5, 4, 3), torch.ones(2, 6, 4, 3), dim=1)


def test_a_confident_row_keeps_its_gradient_under_weighted_soft_targets(any_backend):
    logits, weight = torch.tensor([[9.0, -9, -9]] * 3, requires_grad=True), torch.tensor([0.3, 0.7, 0.9])
    ak.cross_entropy(logits, torch.eye(3)[[0, 0, 0]], weight, backend=any_backend).backward()
    expected = 0.1 * math.exp(-18) * torch.tensor([[-2.0, 1, 1]] * 3)
    torch.testing.assert_close(logits.grad, expected, rtol=1e-4, atol=0)
