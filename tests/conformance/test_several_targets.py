"""`token_stats` with one more dimension of targets."""

import math

import oracle
import pytest
import torch
from loss_support import assert_relative, check, named, pairwise
from oracle import assert_close, wide

import agron_kernels as ak


def formula(x, targets, **options):
    """One target at a time. The statistics of a row are 0 only if all its targets are ignored."""
    each = [oracle.token_stats(x, column, **options) for column in targets.unbind(-1)]
    of_rows = oracle.token_stats(x, targets.amax(-1), **options)
    return torch.stack([own[0] for own in each], -1), *of_rows[1:3], torch.stack([own[3] for own in each], -1)


@pytest.mark.parametrize(
    "options",
    pairwise(
        width=[3, 70, 2500], count=[1, 5], temperature=[1.0, 0.7], softcap=[None, 4.0], used=[[0], [1], [0, 1, 2]],
        dtype=[torch.float32, torch.bfloat16],
    ),
    ids=named,
)  # fmt: skip
def test_repeated_and_ignored_targets(any_backend, options):
    options = dict(options)
    width, count, used, dtype = map(options.pop, ("width", "count", "used", "dtype"))
    logits, targets = (2 * torch.randn(2, 4, width)).to(dtype), torch.randint(width, (2, 3, count))
    targets[0, 0], targets[0, 1, 0], targets[1, :, -1] = -100, -100, logits[1, :-1].argmax(-1)
    targets[1, 0, 0] = targets[1, 0, -1]

    def ours(x):
        return tuple(ak.token_stats(x[:, :-1], targets, backend=any_backend, **options))

    check(ours, lambda x: formula(x[:, :-1], targets, **options), logits, used=used)


def test_of_equal_maxima_only_the_first_class_is_on_top(any_backend):
    stats = ak.token_stats(
        torch.tensor([[0.0, 1, 1, 1]] * 2), torch.tensor([[3, 1, 1], [3, 2, 0]]), backend=any_backend
    )
    assert stats.is_top1.tolist() == [[False, True, True], [False] * 3]


def test_a_confident_row_keeps_its_digits_at_any_place(any_backend):
    logits = torch.tensor([[-9.0, 9.0, -9.0]], requires_grad=True)
    logprob, rest = ak.token_stats(logits, torch.tensor([[2, 1]]), backend=any_backend).logprob, math.exp(-18)
    assert_relative(logprob, torch.tensor([[-18, -2 * rest]]), 1e-5)
    assert_relative(*torch.autograd.grad(logprob[0, 1], logits), torch.tensor([[-rest, 2 * rest, -rest]]), 1e-5)


def test_masked_classes_and_rows_of_garbage(any_backend):
    logits = torch.tensor([[0.0, -math.inf, 0.0], [0.0, -math.inf, -math.inf], [math.nan] * 3], requires_grad=True)
    stats = ak.token_stats(logits, torch.tensor([[1, 0], [1, 2], [-100, -100]]), backend=any_backend)
    assert_close(stats.logprob, [[-math.inf, -math.log(2)], [-math.inf, -math.inf], [0, 0]])
    assert_close(*torch.autograd.grad(stats.logprob, logits, torch.ones(3, 2)), [[0, 1, -1], [-2, 1, 1], [0, 0, 0]])


def test_the_gradient_of_a_top_k_divergence_is_rounded_once(any_backend):
    """Near the teacher, it is a small difference of two probabilities."""
    logits = (8 * torch.randn(4, 50)).bfloat16().requires_grad_()
    q, indices = (logits.detach().float() + 0.01 * torch.randn(4, 50)).softmax(1).topk(8)
    x = wide(logits).requires_grad_()
    (found,) = torch.autograd.grad(ak.token_stats(logits, indices, backend=any_backend).logprob, logits, q)
    (truth,) = torch.autograd.grad(x.log_softmax(1).gather(1, indices.cpu()), x, wide(q))
    assert (wide(found) - truth).norm() <= 0.004 * truth.norm()


def test_second_derivatives():
    targets = torch.tensor([[0, 2, 2], [-100, 1, 3], [-100] * 3])
    logits = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: tuple(ak.token_stats(x, targets, softcap=3.0)[:3]), logits)


def test_a_target_out_of_range(any_backend):
    logits, targets = torch.zeros(2, 4), torch.tensor([[0, 4], [1, 2]])
    if logits.is_cpu:
        with pytest.raises(ValueError, match="target holds 4"):
            ak.token_stats(logits, targets, backend=any_backend)
    else:
        assert ak.token_stats(logits, targets, backend=any_backend).logprob.isnan().tolist() == [
            [True] * 2,
            [False] * 2,
        ]


def test_the_rows_must_fit():
    with pytest.raises(ValueError, match=r"target must have shape \(2, 5\)"):
        ak.token_stats(torch.zeros(2, 4), torch.zeros(3, 5).long())
