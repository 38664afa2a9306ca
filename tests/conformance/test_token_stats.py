"""`token_stats`, and the digits that it and cross-entropy keep in confident rows."""

import functools
import itertools
import math

import oracle
import pytest
import torch
from allocations import largest_allocation
from loss_support import WIDTHS, assert_relative, check, named, pairwise
from oracle import assert_close

import agron_kernels as ak


def check_tokens(logits, target, backend, used=None, **options):
    ours = functools.partial(ak.token_stats, target=target, backend=backend, **options)
    check(ours, functools.partial(oracle.token_stats, target=target, **options), logits, used=used)


def sample(width, dtype=torch.float32, rows=5):
    """One row's target is its top class, and one row is ignored."""
    logits, target = (3 * torch.randn(rows, width)).to(dtype), torch.randint(width, (rows,))
    target[0], target[1], logits[1] = logits[0].argmax(), -100, math.nan
    return logits, target


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_every_width(backend, kind):
    for width in [*WIDTHS, 262_144]:
        check_tokens(*sample(width, kind, 3), backend)


@pytest.mark.parametrize(
    "options",
    pairwise(
        temperature=[1.0, 0.7], softcap=[None, 4.0], used=[[0], [1], [2], [0, 1, 2]], width=[50, 4099], masked=[0, 1]
    ),
    ids=named,
)
def test_options(any_backend, options):
    options = dict(options)
    logits, target = sample(options.pop("width"), torch.float16 if options["softcap"] else torch.float32)
    if options.pop("masked"):
        logits[:, 5:30], target = -math.inf, torch.where(target > 0, 31, target)
    check_tokens(logits, target, any_backend, **options)


@pytest.mark.parametrize("width", [8, 3000, 140_000])
def test_the_first_of_equal_maxima_is_top1(backend, width):
    places = [0, 1, width // 2, width - 2, width - 1]
    cases = [(first, second, target) for first, second in itertools.pairwise(places) for target in (first, second)]
    logits = torch.zeros(len(cases), width)
    for row, (first, second, _) in enumerate(cases):
        logits[row, [first, second]] = 1
    found = ak.token_stats(logits, torch.tensor([case[2] for case in cases]), backend=backend).is_top1
    assert found.tolist() == [True, False] * 4


@pytest.mark.parametrize("width", [3, 5000, 70_000])
@pytest.mark.parametrize("gap", [5.0, 18.0, 60.0])
def test_a_confident_row_keeps_its_digits(backend, width, gap):
    """With one class `gap` above the others, everything has a closed form in their total probability."""
    gap += math.ceil(math.log(width))
    logits, target = torch.full((3, width), -gap / 2), torch.tensor([0, width // 2, width - 1])
    logits[range(3), target] = gap / 2
    rest = (width - 1) * math.exp(-gap)
    nll, others = math.log1p(rest), rest / (1 + rest)
    grad = torch.full((3, width), others / (width - 1), dtype=torch.float64, device="cpu")
    grad[range(3), target.cpu()] = -others

    stats = ak.token_stats(logits.requires_grad_(), target, backend=backend)
    one_hot = torch.zeros_like(logits).scatter_(1, target[:, None], 1.0)
    for loss in (
        ak.cross_entropy(logits, target, reduction="sum", backend=backend),
        ak.cross_entropy(logits, target, reduction="none", backend=backend).sum(),
        ak.cross_entropy(logits, one_hot, reduction="sum", backend=backend),
        -stats.logprob.sum(),
    ):
        assert_relative(loss, 3 * nll, 2e-5)
        assert_relative(torch.autograd.grad(loss, logits, retain_graph=True)[0], grad, 2e-5)
    assert_relative(stats.entropy, [nll + gap * others] * 3, 2e-5)
    assert_relative(torch.autograd.grad(stats.entropy.sum(), logits)[0], grad * gap * (1 - others), 2e-5)
    wrong = ak.token_stats(logits, (target + 1) % width, backend=backend)
    assert_relative(wrong.entropy, stats.entropy, 1e-6)


def test_outputs_may_be_changed_in_place_and_have_second_derivatives():
    logits, target = torch.randn(3, 5, dtype=torch.float64, requires_grad=True), torch.tensor([0, -100, 4])

    def stats(x):
        return tuple(out.mul_(2) for out in ak.token_stats(x, target, temperature=0.5, softcap=2.0)[:3])

    assert torch.autograd.gradcheck(stats, logits) and torch.autograd.gradgradcheck(stats, logits)


def test_no_float32_copy_of_16_bit_logits():
    logits, target = torch.randn(64, 4096).bfloat16().requires_grad_(), torch.zeros(64, dtype=torch.int64)
    for loss in (
        lambda: sum(ak.token_stats(logits, target, temperature=2.0, backend="native")[:3]).sum(),
        lambda: ak.distillation_loss(logits, logits, beta=0.5, backend="native"),
        lambda: ak.cross_entropy(logits, logits.detach(), backend="native"),
    ):
        assert largest_allocation(lambda loss=loss: torch.autograd.grad(loss(), logits)) == logits.nbytes


def test_no_rows_and_one_row(any_backend):
    assert ak.token_stats(torch.ones(0, 2, 5), torch.ones(0, 2).long(), backend=any_backend).entropy.shape == (0, 2)
    assert_close(ak.token_stats(torch.ones(4), torch.tensor(0).int(), backend=any_backend).entropy, math.log(4))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": torch.tensor(1.0)},
        {"softcap": -1},
        {"dim": 2},
        {"dim": 0.0},
        {"ignore_index": None},
    ],
    ids=named,
)
def test_a_bad_setting_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        ak.token_stats(torch.ones(2, 3), torch.tensor([0, 1]), **options)
