import math

import oracle
import pytest
import torch
from layouts import LAYOUTS, SIZES, Guarded
from oracle import assert_close, assert_same_bits, wide

import agron_kernels as ak


def check(loss_fn, truth_fn, logits):
    logits = logits.requires_grad_()
    x = wide(logits).requires_grad_()
    loss, truth = loss_fn(logits), truth_fn(x)
    upstream = torch.randn_like(loss)
    assert loss.dtype == torch.promote_types(logits.dtype, torch.float32)
    assert_close(loss, truth)
    assert_close(*torch.autograd.grad(loss, logits, upstream), *torch.autograd.grad(truth, x, wide(upstream)))


def test_logsumexp_at_every_tile_edge(backend, dtype):
    for width in [*SIZES[1:], 50257, 65537]:
        logits = (3 * torch.randn(3, width)).to(dtype)
        check(lambda x: ak.logsumexp(x, backend=backend), lambda x: x.logsumexp(-1), logits)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(37,), (300, 8), (2, 3, 4, 100)])
def test_z_loss_with_and_without_mask(any_backend, shape, reduction):
    for mask in (None, torch.rand(shape[:-1]) < 0.7):
        check(
            lambda x, mask=mask: ak.z_loss(x, 0.01, mask=mask, reduction=reduction, backend=any_backend),
            lambda x, mask=mask: oracle.z_loss(x, 0.01, mask, reduction),
            torch.randn(shape),
        )


@pytest.mark.parametrize("layout", [*LAYOUTS.values(), {"order": (1, 0, 2)}], ids=[*LAYOUTS, "batch transposed"])
def test_any_strides(backend, layout):
    logits = Guarded(torch.randn(3, 5, 70), **layout).tensor
    check(lambda x: ak.z_loss(x, 0.1, backend=backend), lambda x: oracle.z_loss(x, 0.1), logits)


def test_expanded_and_negated_logits(any_backend):
    for logits in (torch.randn(9).expand(4, 9), torch.randn(4, 1).expand(4, 9), torch._neg_view(torch.randn(4, 9))):
        assert_close(ak.logsumexp(logits, backend=any_backend), wide(logits).logsumexp(-1))


@pytest.mark.parametrize("width", [5, 3000, 70000])
def test_non_finite_rows(backend, width):
    logits = torch.randn(5, width)
    logits[0], logits[1, 1], logits[2, -1], logits[3, :-1] = -math.inf, math.inf, math.nan, -math.inf
    logits[4, 0], logits[4, -1] = math.inf, math.nan
    assert_close(ak.logsumexp(logits, backend=backend), [-math.inf, math.inf, math.nan, float(logits[3, -1]), math.nan])


@pytest.mark.parametrize("width", [7, 100])
def test_a_non_finite_row_spoils_its_own_gradient_and_no_other(backend, dtype, width):
    def gradient(logits, upstream):
        logits = logits.clone().requires_grad_()
        return torch.autograd.grad(ak.logsumexp(logits, backend=backend), logits, upstream)[0]

    logits, upstream = torch.randn(20, width).to(dtype), torch.randn(20)
    clean = gradient(logits, upstream)
    logits[2, 3], logits[5, 4], logits[9] = math.nan, math.inf, -math.inf
    upstream.view(torch.int32)[11] = 0x7FFFFFFF  # a NaN that a rounding carry would turn into -0
    found, spoiled = gradient(logits, upstream), torch.isin(torch.arange(20), torch.tensor([2, 5, 9, 11]))
    assert_same_bits(found[~spoiled], clean[~spoiled])
    assert found[[2, 9, 11]].isnan().all() and found[5, 4].isnan()


def test_large_common_offset_keeps_the_gradient(backend):
    logits = torch.full((1, 2), 1e8, requires_grad=True)
    ak.logsumexp(logits, backend=backend).backward()
    assert_close(logits.grad, [[0.5, 0.5]])


def test_a_sum_beyond_float32_is_infinite(any_backend):
    assert ak.z_loss(torch.full((4, 4), 1e21), reduction="sum", backend=any_backend) == math.inf
    assert_close(ak.z_loss(torch.full((4, 4), 1e21), backend=any_backend), 1e38)


def test_a_view_without_memory_is_refused(any_backend):
    zeros = torch._efficientzerotensor(5, device=torch.empty(0).device)  # this factory ignores the default device
    with pytest.raises(ValueError, match="storage of logits"):
        ak.z_loss(zeros[2:], backend=any_backend)


def test_float16_is_squared_in_float32(backend):
    assert_close(ak.z_loss(torch.tensor([[300.0, 0.0]], dtype=torch.float16), backend=backend), 9.0)


def test_masked_rows_may_hold_anything(backend):
    logits = torch.tensor([[0.0, 0.0], [math.nan, math.inf]], requires_grad=True)
    loss = ak.z_loss(logits, 1.0, mask=torch.tensor([True, False]), backend=backend)
    loss.backward()
    assert_close(loss, math.log(2) ** 2)
    assert_close(logits.grad[0], [math.log(2)] * 2)
    assert not logits.grad[1].any()


@pytest.mark.parametrize("rows", [0, 3])
def test_the_mean_of_no_row_is_zero(any_backend, rows):
    logits = torch.randn(rows, 4, requires_grad=True)
    loss = ak.z_loss(logits, mask=torch.zeros(rows, dtype=torch.bool), backend=any_backend)
    loss.backward()
    assert loss == 0 and not logits.grad.any()


def test_weight_as_a_tensor_and_in_the_module(any_backend):
    logits, mask = torch.randn(6, 10), torch.rand(6) < 0.5
    module = ak.ZLoss(torch.tensor(0.25, dtype=torch.float64), reduction="sum", backend=any_backend)
    check(lambda x: module(x, mask), lambda x: oracle.z_loss(x, 0.25, mask, "sum"), logits)
    module.weight = 0.5
    check(module, lambda x: oracle.z_loss(x, 0.5, None, "sum"), logits)


def test_a_strided_mask_with_each_kind_of_backward(any_backend):
    logits, mask = torch.randn(2, 3, 5, requires_grad=True), torch.tensor([[1, 0], [0, 1], [1, 1]]).bool().t()
    x = wide(logits).requires_grad_()
    (truth,) = torch.autograd.grad(0.1 * x.logsumexp(-1)[mask.cpu()].square().mean(), x)
    loss, one = ak.z_loss(logits, 0.1, mask=mask, backend=any_backend), torch.tensor(1.0)
    assert_close(*torch.autograd.grad(loss, logits, one, retain_graph=True), truth)
    assert_close(*torch.autograd.grad(loss, logits, torch._neg_view(-one), retain_graph=True), truth)
    assert_close(*torch.autograd.grad(loss, logits, one, create_graph=True), truth)


def test_float64_stays_float64():
    check(lambda x: ak.z_loss(x, 0.1), lambda x: oracle.z_loss(x, 0.1), torch.randn(4, 9, dtype=torch.float64))


def test_logits_are_only_read(backend):
    logits = torch.randn(4, 100, requires_grad=True)
    before = logits.detach().clone()
    ak.z_loss(logits, backend=backend).backward()
    assert_same_bits(logits, before)


@pytest.mark.parametrize(
    ("error", "match", "logits", "options"),
    [
        (TypeError, "logits", [1.0], {}),
        (TypeError, "logits", torch.ones(2, 2, dtype=torch.long), {}),
        (TypeError, "logits", torch.eye(2).to_sparse(), {}),
        (ValueError, "logits", torch.tensor(1.0), {}),
        (ValueError, "no classes", torch.ones(2, 0), {}),
        (ValueError, "weight", torch.ones(2, 2), {"weight": -1}),
        (ValueError, "weight", torch.ones(2, 2), {"weight": math.nan}),
        (ValueError, "requires grad", torch.ones(2, 2), {"weight": torch.ones((), requires_grad=True)}),
        (ValueError, "mask", torch.ones(2, 2), {"mask": torch.ones(3, dtype=torch.bool)}),
        (TypeError, "mask", torch.ones(2, 2), {"mask": torch.ones(2)}),
        (ValueError, "reduction", torch.ones(2, 2), {"reduction": "avg"}),
        (ValueError, "backend", torch.ones(2, 2), {"backend": "cuda"}),
        (TypeError, "vocab_group", torch.ones(2, 2), {"vocab_group": 2}),
    ],
)
def test_bad_arguments(error, match, logits, options):
    with pytest.raises(error, match=match):
        ak.z_loss(logits, **options)


def test_a_peak_is_found_at_the_edge_of_any_block(backend, dtype):
    """A missed peak of 200 would overflow. The second one comes after a block that holds +inf."""
    places = torch.tensor([0, 2047, 2048, 4095, 4096, 6143, 6144, 6200])
    for first, peak in ((0.0, 200.0), (0.0, math.inf), (math.inf, math.inf), (math.inf, math.nan)):
        logits = torch.randn(len(places), 6201).to(dtype)
        logits[:, 1], logits[range(len(places)), places] = first, peak
        assert_close(ak.logsumexp(logits, backend=backend), [peak] * len(places))
