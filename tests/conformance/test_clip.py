import math

import oracle
import pytest
import torch
from layouts import LAYOUTS, SIZES, Guarded
from oracle import assert_close, assert_same_bits, wide, with_grads

import agron_kernels as ak


def check_clip(grads, backend, max_norm=1.0, p=2.0, clip_value=None):
    norm, truth = oracle.norm(grads, p), oracle.clipped(grads, float(max_norm), p, clip_value or math.inf)
    parameters = with_grads(*grads)
    assert_close(ak.grad_norm(parameters, p, backend=backend), norm)
    assert_close(ak.clip_grad_norm_(parameters, max_norm, p, clip_value=clip_value, backend=backend), norm)
    for grad, expected in zip(grads, truth, strict=True):
        assert_close(grad, expected)


@pytest.mark.parametrize("offset", [0, 1])
def test_sizes_at_every_tile_edge(backend, dtype, offset):
    guarded = [Guarded(torch.randn(size).to(dtype), offset=offset) for size in [*SIZES, 65536, 65537]]
    check_clip([g.tensor for g in guarded], backend)
    for g in guarded:
        g.assert_intact()


@pytest.mark.parametrize("p", [0.5, 1.0, 2.0, 3.0, 40.0, math.inf])
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e25])
def test_any_order_at_any_magnitude(backend, p, size):
    grads = [size * torch.randn(n) for n in (5, 300, 5000)] + [torch.zeros(3)]
    check_clip(grads, backend, max_norm=0.5, p=p)


def test_mixed_dtypes_and_a_value_clip(backend):
    grads = [torch.randn(()), torch.randn(70).bfloat16(), torch.randn(3, 50).half(), torch.randn(9)]
    check_clip(grads, backend, max_norm=torch.tensor(5.0), clip_value=0.2)


def test_a_value_clip_alone(backend):
    check_clip([torch.randn(100)], backend, max_norm=math.inf, clip_value=0.5)


def test_any_strides(backend):
    guarded = [Guarded(torch.randn(3, 4, 5), **layout) for layout in LAYOUTS.values()]
    check_clip([g.tensor for g in guarded] + [torch._neg_view(torch.randn(7))], backend)
    for g in guarded:
        g.assert_intact()


def test_column_slices_of_one_matrix(any_backend):
    check_clip(list(torch.randn(6, 10).split([3, 3, 4], dim=1)), any_backend)


@pytest.mark.parametrize(
    ("values", "kind", "max_norm", "norm", "result"),
    [
        ([40000] * 4, torch.float16, 1.0, 80000, [0.5] * 4),
        ([3e19, 4e19], torch.float32, 1.0, 5e19, [0.6, 0.8]),
        ([1.8e38, 2.4e38], torch.float32, 1e-3, 3e38, [6e-4, 8e-4]),
    ],
)
def test_the_squares_overflow_but_the_norm_does_not(backend, values, kind, max_norm, norm, result):
    grad = torch.tensor(values, dtype=kind)
    assert_close(ak.clip_grad_norm_(with_grads(grad), max_norm, backend=backend), norm)
    assert_close(grad, result)


def test_one_long_sum(backend):
    assert_close(ak.grad_norm(with_grads(torch.full((2**24,), 0.1)), backend=backend), 409.6, 1e-6)


@pytest.mark.parametrize("same", ["parameter", "gradient"])
def test_a_tensor_listed_twice_counts_once(any_backend, same):
    grad = torch.tensor([3.0, 4.0])
    parameters = with_grads(grad) * 2 if same == "parameter" else with_grads(grad, grad)
    assert_close(ak.clip_grad_norm_(parameters, 1.0, backend=any_backend), 5.0)
    assert_close(grad, [0.6, 0.8])


@pytest.mark.parametrize("p", [1.0, 2.0, 3.0, math.inf])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_one_bad_value_leaves_everything_untouched(backend, bad, p):
    grads = [torch.tensor([2.0]), torch.tensor([bad, 1, 2, 3]), torch.randn(100)]
    before = [g.clone() for g in grads]
    norm = ak.clip_grad_norm_(with_grads(*grads), 1.0, p, clip_value=0.1, noise_std=1.0, backend=backend)
    assert not norm.isfinite()
    with pytest.raises(RuntimeError, match="non-finite"):
        ak.clip_grad_norm_(with_grads(*grads), 1.0, p, True, backend=backend)
    for grad, original in zip(grads, before, strict=True):
        assert_same_bits(grad, original)


def test_empty_tensors_anywhere(any_backend):
    grads = [t for _ in range(200) for t in (torch.empty(0, 3), torch.randn(2))] + [torch.empty(0)]
    check_clip(grads, any_backend)
    check_clip([torch.empty(0)], any_backend, p=math.inf)


@pytest.mark.parametrize("max_norm", [1e3, math.inf])
def test_nothing_to_clip_keeps_every_bit(backend, max_norm):
    grad = torch.cat([torch.randn(100), torch.tensor([1e-42, -0.0])])
    before = grad.clone()
    ak.clip_grad_norm_(with_grads(grad), max_norm, backend=backend)
    assert_same_bits(grad, before)


def test_autograd_hears_of_the_write(any_backend):
    grad = torch.randn(5)
    product = (torch.ones(5, requires_grad=True) * grad).sum()
    ak.clip_grad_norm_(with_grads(grad), 0.1, backend=any_backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize("clip_value", [None, 0.3])
@pytest.mark.needs_card("sparse tensors")
def test_sparse_gradients_sum_their_duplicates(any_backend, clip_value):
    sparse = torch.sparse_coo_tensor([[1, 1, 3]], torch.randn(3, 2), (5, 2), check_invariants=True)
    check_clip([torch.randn(4), sparse], any_backend, clip_value=clip_value)
    assert sparse.is_sparse
    with pytest.raises(ValueError, match=r"parameters\[0\].grad is sparse"):
        ak.clip_grad_norm_(with_grads(sparse), 1.0, noise_std=0.1, backend=any_backend)


def test_float64_and_complex_go_to_the_reference():
    grads = [torch.randn(4), torch.randn(5, dtype=torch.float64), torch.randn(3, dtype=torch.complex64).conj()]
    norm, before = oracle.norm([g.resolve_conj() for g in grads], 3.0), [wide(g) for g in grads]
    found = ak.clip_grad_norm_(with_grads(*grads), 1.0, 3.0)
    assert found.dtype is torch.float64
    assert_close(found, norm, 1e-6)
    for grad, original in zip(grads, before, strict=True):
        assert_close(grad, original / norm, 2e-6)


def test_it_takes_what_torch_takes():
    (p,) = with_grads(torch.tensor([3.0, -4.0]))
    assert ak.clip_grad_norm_(p, 100, "inf", False, True) == 4
    assert ak.clip_grad_norm_(iter([p, *with_grads(None)]), max_norm=100, norm_type=1, foreach=False) == 7


@pytest.mark.parametrize("parameters", [[], with_grads(None)])
def test_no_gradient_warns(parameters):
    with pytest.warns(UserWarning, match="no parameter has a gradient"):
        assert ak.clip_grad_norm_(parameters, 1.0, noise_std=1.0) == 0


def freed():
    t = torch.ones(100)
    t.untyped_storage().resize_(8)
    return t


@pytest.mark.parametrize(
    ("match", "make"),
    [
        (r"parameters\[1\].grad is an expanded view", lambda good: torch.ones(1).expand(3)),
        (r"storage of parameters\[1\].grad", lambda good: freed()),
    ],
)
def test_bad_gradients_are_refused_before_any_write(any_backend, match, make):
    good = torch.full((6,), 10.0)
    with pytest.raises(ValueError, match=match):
        ak.clip_grad_norm_(with_grads(good, make(good)), 1.0, backend=any_backend)
    assert (good == 10).all()


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        *((ValueError, "max_norm", bad) for bad in (0, -1.0, math.nan, torch.tensor(-1.0), torch.ones(2))),
        *((ValueError, "norm_type", bad) for bad in (0, -math.inf)),
        (TypeError, "max_norm", "1"),
        (ValueError, "clip_value", 0.0),
        (ValueError, "noise_std", -1.0),
        (TypeError, "generator", 7),
        (TypeError, "parameters", 3),
        (TypeError, "parameters", [{"params": []}]),
    ],
)
def test_bad_arguments(error, name, value):
    with pytest.raises(error, match=name):
        ak.clip_grad_norm_(**{"parameters": with_grads(torch.ones(2)), "max_norm": 1.0, "noise_std": 1.0, name: value})


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
def test_two_parameters_whose_gradients_autograd_put_in_one_memory(any_backend, shape):
    a, b = torch.zeros(2, requires_grad=True), torch.zeros(shape, requires_grad=True)
    (torch.tensor([[3.0, 4.0]]) * (a[None] + b.view(1, 2))).sum().backward()
    assert a.grad.data_ptr() == b.grad.data_ptr()
    assert_close(ak.grad_norm([a, b], backend=any_backend), 50**0.5)
    assert_close(ak.clip_grad_norm_([a, b], 1.0, backend=any_backend), 50**0.5)
    assert_close(torch.cat([a.grad, b.grad.flatten()]), [x / 50**0.5 for x in (3, 4, 3, 4)])


def test_the_epsilon_is_torchs(backend):
    check_clip([torch.tensor([3e-6, 4e-6])], backend, max_norm=1e-6)


@pytest.mark.parametrize("part", [slice(2, None), slice(None, 4), slice(1, None, 2)], ids=["end", "start", "gaps"])
def test_gradients_that_overlap_are_clipped_as_independent_copies(any_backend, part):
    whole = torch.arange(1.0, 7.0)
    parameters, before = with_grads(whole, whole[part]), [whole.clone(), whole[part].clone()]
    assert_close(ak.grad_norm(parameters, backend=any_backend), oracle.norm(before))
    assert_close(ak.clip_grad_norm_(parameters, 1.0, backend=any_backend), oracle.norm(before))
    for p, expected in zip(parameters, oracle.clipped(before, 1.0), strict=True):
        assert_close(p.grad, expected)


@pytest.mark.parametrize("way", ["clip", "SGD", "AdamW"])
def test_the_overlapping_views_that_autograd_leaves(any_backend, way):
    model, x = torch.nn.ParameterList(map(torch.zeros, [(1, 2), (1, 3), (5,)])), torch.arange(1.0, 6.0)
    grads = oracle.clipped([x[None, :2], x[None, 2:], x], 1.0)

    def loss_fn(model):
        return ((torch.cat([model[0], model[1]], 1) + model[2][None]) * x).sum()

    if way == "clip":
        loss_fn(model).backward()
        assert model[0].grad.data_ptr() == model[2].grad.data_ptr()
        ak.clip_grad_norm_(model.parameters(), 1.0, backend=any_backend)
        found = [p.grad for p in model]
    else:
        fused = ak.AdamW(model.parameters(), betas=(0.0, 0.5), backend=any_backend)
        optimizer = fused if way == "AdamW" else torch.optim.SGD(model.parameters(), 1.0)
        ak.TrainStep(model, optimizer, loss_fn=loss_fn, max_norm=1.0, backend=any_backend)()
        found = [fused.state[p]["exp_avg"] if way == "AdamW" else -p for p in model]
    for value, expected in zip(found, grads, strict=True):
        assert_close(value, expected)
