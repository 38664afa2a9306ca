import functools
import math

import oracle
import pytest
import torch
from layouts import LAYOUTS, Guarded
from loss_support import WIDTHS, assert_relative, check, named, pairwise
from oracle import assert_same_bits, wide

import agron_kernels as ak

every_beta = pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])


def check_loss(logits, teacher, backend, **options):
    ours = functools.partial(ak.distillation_loss, teacher_logits=teacher, backend=backend, **options)
    check(ours, functools.partial(oracle.distillation, teacher=teacher, **options), logits)


@every_beta
def test_every_width(backend, beta):
    for width in [*WIDTHS, 262_144]:
        check_loss(*(2 * torch.randn(2, 3, width)).bfloat16(), backend, beta=beta, reduction="none")


@pytest.mark.parametrize(
    "options",
    pairwise(
        beta=[0.0, 0.9, 1.0],
        temperature=[1.0, 2.5],
        reduction=["mean", "sum", "none"],
        width=[50, 4099],
        filler=[None, -math.inf, torch.finfo(torch.float32).min],
    ),
    ids=named,
)
def test_options_with_another_dtype_for_the_teacher(any_backend, options):
    options = dict(options)
    (logits, teacher), filler = 3 * torch.randn(2, 2, 3, options.pop("width")), options.pop("filler")
    teacher, mask = teacher.half() if filler in (None, -math.inf) else teacher, None
    if filler is not None:
        logits[..., 7:-9] = teacher[..., 7:-9] = filler
        mask = torch.tensor([[True, False, True], [True, True, False]])
        logits[0, 1] = teacher[1, 2] = math.nan
    check_loss(logits, teacher, any_backend, mask=mask, **options)


@every_beta
@pytest.mark.parametrize("width", [10, 5000])
@pytest.mark.parametrize(("noise", "shift"), [(1e-2, 0.0), (1e-4, 0.0), (1e-2, 7.0)])
def test_a_student_that_nearly_equals_its_teacher(backend, beta, width, noise, shift):
    teacher = 3 * torch.randn(4, width)
    logits = (teacher + noise * torch.randn(4, width) + shift).requires_grad_()
    twin, options = wide(logits).requires_grad_(), {"beta": beta, "temperature": 0.8, "reduction": "none"}
    loss, truth = (
        ak.distillation_loss(logits, teacher, backend=backend, **options),
        oracle.distillation(twin, teacher, **options),
    )
    assert_relative(loss, truth, 2e-4)
    grad, expected = torch.autograd.grad(loss.sum(), logits)[0], torch.autograd.grad(truth.sum(), twin)[0]
    assert ((wide(grad) - expected).norm(dim=1) <= 2e-4 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("beta", [2e-5, 0.01, 0.5, 0.999])
def test_a_mixture_keeps_its_digits_at_every_distance(backend, beta):
    """The rows' log-ratios run through the ranges of the series, across their edges, and far beyond."""
    teacher, noise = 3 * torch.randn(24, 10), torch.logspace(-1.5, 1.5, 24)[:, None]
    logits = (teacher + noise * torch.randn(24, 10)).requires_grad_()
    twin = wide(logits).requires_grad_()
    loss = ak.distillation_loss(logits, teacher, beta=beta, reduction="none", backend=backend)
    truth = oracle.distillation(twin, teacher, beta=beta, reduction="none")
    assert_relative(loss, truth, 3e-5)
    grad, expected = torch.autograd.grad(loss.sum(), logits)[0], torch.autograd.grad(truth.sum(), twin)[0]
    assert (wide(grad) - expected).norm() <= 5e-6 * expected.norm()


@every_beta
def test_two_near_certain_rows(backend, beta):
    logits, teacher = torch.tensor([[9.0, -9.0, -8.0]]), torch.tensor([[12.0, -9.0, -4.0]])
    assert_relative(
        ak.distillation_loss(logits, teacher, beta=beta, backend=backend),
        oracle.distillation(wide(logits), teacher, beta),
        2e-5,
    )


@every_beta
def test_equal_logits_give_exactly_0(any_backend, beta):
    logits = torch.randn(3, 3000, requires_grad=True)
    loss = ak.distillation_loss(logits, logits, beta=beta, backend=any_backend)
    assert loss == 0 and not torch.autograd.grad(loss, logits)[0].any()


@pytest.mark.parametrize("width", [4, 6000])
def test_classes_that_only_one_side_masks(backend, width):
    free, masked = torch.randn(2, 2, width)
    masked[0, : width // 2] = masked[1, width // 2 :] = -math.inf
    for student, teacher, betas in ((free, masked, (0.0, 0.5)), (masked, free, (0.5, 1.0))):
        for beta in betas:
            check_loss(student, teacher, backend, beta=beta)
    assert ak.distillation_loss(masked, free, reduction="none", backend=backend).tolist() == [math.inf] * 2


@every_beta
@pytest.mark.parametrize("side", [0, 1])
def test_a_nan_is_never_hidden(backend, beta, side):
    both = torch.randn(2, 2, 3000)
    both[side, 0, 2500] = math.nan
    logits = both[0].requires_grad_()
    loss = ak.distillation_loss(logits, both[1], beta=beta, reduction="none", backend=backend)
    assert loss.isnan().tolist() == torch.autograd.grad(loss.sum(), logits)[0].isnan().any(1).tolist() == [True, False]


@pytest.mark.parametrize("width", [16, 2051])
def test_any_strides(any_backend, width):
    layouts = list(LAYOUTS.values())
    for own, other in zip(layouts, layouts[2:] + layouts[:2], strict=True):
        logits, teacher = (Guarded(torch.randn(2, 3, width), **layout).tensor for layout in (own, other))
        check_loss(logits, teacher, any_backend)
    check_loss(torch.randn(2, 4, width)[:, 1:], torch.randn(1, 1, width).expand(2, 3, width), any_backend)


@every_beta
def test_second_derivatives(beta):
    logits, teacher = torch.randn(2, 3, 5, dtype=torch.float64)
    loss = functools.partial(ak.distillation_loss, teacher_logits=teacher, beta=beta, temperature=2.0)
    assert torch.autograd.gradgradcheck(loss, logits.requires_grad_())


def test_the_teacher_gets_no_gradient_and_results_repeat(any_backend):
    logits, teacher = (torch.randn(3, 3000, requires_grad=True) for _ in range(2))
    losses = [ak.distillation_loss(logits, teacher, beta=0.5, backend=any_backend) for _ in range(2)]
    losses[0].backward()
    assert teacher.grad is None and logits.grad.any()
    assert_same_bits(*losses)


@pytest.mark.parametrize(
    "options",
    [
        {"teacher_logits": torch.ones(2, 4)},
        {"teacher_logits": torch.ones(2, 3).long()},
        {"teacher_logits": None},
        {"beta": 1.5},
        {"temperature": -1.0},
        {"mask": torch.ones(2)},
        {"reduction": "batchmean"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_argument_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        ak.distillation_loss(torch.ones(2, 3), **{"teacher_logits": torch.ones(2, 3)} | options)
