import itertools
import math
import random

import oracle
import pytest
import torch
import torch.nn.functional as F
from layouts import Guarded
from oracle import assert_close, assert_same_bits, wide
from torch.utils.checkpoint import checkpoint

import agron_kernels as ak

FACTORS = {
    "dtype": [torch.float32, torch.bfloat16, torch.float16],
    "width": [1, 3, 64, 1000, 50257, 262144],
    "weighted": [False, True],
    "ignore_index": [-100, 0],
    "reduction": ["mean", "sum", "none"],
    "label_smoothing": [0.0, 0.1],
    "z_weight": [0.0, 0.01],
    "softcap": [None, 5.0],
    "inplace_backward": [False, True],
}


def pairwise(factors):
    """Few combinations in which every two settings meet."""
    rng, cases = random.Random(0), []
    settings = [[(name, value) for value in values] for name, values in factors.items()]
    unmet = {pair for a, b in itertools.combinations(settings, 2) for pair in itertools.product(a, b)}
    while unmet:
        candidates = [[rng.choice(options) for options in settings] for _ in range(200)]
        best = max(candidates, key=lambda case: len(unmet.intersection(itertools.combinations(case, 2))))
        unmet.difference_update(itertools.combinations(best, 2))
        cases.append(dict(best))
    return cases


def gradient_of(logits, target, backend, **options):
    logits = torch.as_tensor(logits).requires_grad_()
    loss = ak.cross_entropy(logits, torch.tensor(target), backend=backend, **options)
    return loss, torch.autograd.grad(loss.sum(), logits)[0]


@pytest.mark.parametrize("case", pairwise(FACTORS), ids=lambda case: "-".join(map(str, case.values())))
def test_options_in_pairs(backend, case):
    options = dict(case)
    dtype, width, inplace = options.pop("dtype"), options.pop("width"), options.pop("inplace_backward")
    options["weight"] = torch.rand(width) + 0.5 if options.pop("weighted") else None
    rows = 3 if width > 1000 else 12
    logits, target = (3 * torch.randn(rows, width)).to(dtype).requires_grad_(), torch.randint(width, (rows,))
    target[1] = options["ignore_index"]
    x = wide(logits).requires_grad_()

    loss, z_term = ak.cross_entropy(
        logits, target, return_z_loss=True, inplace_backward=inplace, backend=backend, **options
    )
    truth, true_z = oracle.cross_entropy(x, target, **options)
    assert_close(loss, truth)
    assert_close(z_term, true_z)
    assert loss.dtype is torch.float32 and not z_term.requires_grad
    upstream = 100 * torch.rand_like(loss)
    grad, true_grad = *torch.autograd.grad(loss, logits, upstream), *torch.autograd.grad(truth, x, wide(upstream))
    # One class has a softmax of 1, so that the terms cancel. Elsewhere each row is judged without its target too.
    assert_close(grad, true_grad, scale=float(upstream.max()) if width == 1 else None)
    others = torch.arange(width) != target[:, None]
    assert_close(grad[others], true_grad[others.cpu()])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_oracle_is_torchs_definition(reduction):
    x, weight = torch.randn(9, 5, dtype=torch.float64), torch.rand(5, dtype=torch.float64)
    target = torch.tensor([0, 1, 2, 3, 4, -100, 0, 1, -100])
    expected = F.cross_entropy(x, target, weight, reduction=reduction, label_smoothing=0.2)
    assert_close(oracle.cross_entropy(x, target, weight, reduction=reduction, label_smoothing=0.2)[0], expected)
    assert_close(ak.cross_entropy(x, target, weight, reduction=reduction, label_smoothing=0.2), expected)


@pytest.mark.parametrize("options", [{}, {"z_weight": 0.01}, {"z_weight": 0.01, "reduction": "sum", "softcap": 5.0}])
def test_the_usual_options_on_many_narrow_rows(backend, dtype, options):
    """Rows of very different sizes share a batch, between ignored ones, and the last batch is not full."""
    for width in (5, 64, 131):
        logits = (torch.randn(2, 21, width) + 30 * torch.randn(2, 21, 1)).to(dtype).requires_grad_()
        target = torch.randint(width, (2, 21)).masked_fill(torch.rand(2, 21) < 0.2, -100)
        x = wide(logits).requires_grad_()
        loss = ak.cross_entropy(logits, target, backend=backend, **options)
        truth, _ = oracle.cross_entropy(x.flatten(0, 1), target.flatten(), **options)
        assert_close(loss, truth)
        scale = 1 if "softcap" in options else None  # a saturated cap has no relative accuracy
        assert_close(*torch.autograd.grad(3 * loss, logits), *torch.autograd.grad(3 * truth, x), scale=scale)


@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32, torch.uint8])
def test_shifted_targets_of_any_integer_type(any_backend, index_dtype):
    logits, labels = torch.randn(2, 3, 5, requires_grad=True), torch.tensor([[4, 1, 200, 0], [4, 200, 200, 3]])
    loss = ak.cross_entropy(logits, labels.to(index_dtype)[:, 1:], ignore_index=200, backend=any_backend)
    x = wide(logits).requires_grad_()
    truth = oracle.cross_entropy(x, labels[:, 1:], ignore_index=200)[0]
    assert_close(loss, truth)
    assert_close(*torch.autograd.grad(loss, logits), *torch.autograd.grad(truth, x))


def test_asking_for_the_z_term_changes_no_bit(any_backend):
    logits, target = torch.randn(40, 9, requires_grad=True), torch.randint(9, (40,))
    loss = ak.cross_entropy(logits, target, z_weight=0.1, backend=any_backend)
    logged, _ = ak.cross_entropy(logits, target, z_weight=0.1, return_z_loss=True, backend=any_backend)
    assert_same_bits(logged, loss)
    assert_same_bits(*torch.autograd.grad(logged, logits), *torch.autograd.grad(loss, logits))


def test_leading_block_of_minus_infinity(backend):
    logits = torch.full((1, 70000), -math.inf)
    logits[0, -1] = 0
    loss, grad = gradient_of(logits, [69999], backend)
    assert loss == 0 and not grad.any()


def test_minus_infinity_survives_the_softcap(backend):
    loss, grad = gradient_of([[0.0, -math.inf, 0.0]], [0], backend, softcap=2.0)
    assert_close(loss, math.log(2))
    assert_close(grad, [[-0.5, 0, 0.5]])


@pytest.mark.parametrize("garbage", [-math.inf, math.nan])
def test_an_ignored_row_may_hold_anything(backend, garbage):
    loss, grad = gradient_of([[0.0, 0.0], [garbage, garbage]], [0, -100], backend)
    assert_close(loss, 0.693147)
    assert_close(grad[0], [-0.5, 0.5])
    assert not grad[1].any()


@pytest.mark.parametrize("weighted", [False, True])
def test_nothing_to_learn_from(any_backend, weighted):
    weight = torch.ones(4) if weighted else None
    loss, grad = gradient_of(torch.zeros(2, 4), [-100, -100], any_backend, weight=weight, z_weight=0.1)
    assert loss == 0 and not grad.any()


def test_logits_that_an_earlier_op_saved(backend):
    x = torch.tensor([[1.0, 2.0, 3.0]], requires_grad=True)
    loss = ak.cross_entropy(x.softmax(-1), torch.tensor([0]), backend=backend)
    assert_close(loss, 1.372401)
    for _ in range(2):
        assert_close(*torch.autograd.grad(loss, x, retain_graph=True), [[-0.094664, -0.002216, 0.096880]], 1e-3)


def test_upstream_gradient_of_stride_zero(backend):
    assert_close(gradient_of(torch.zeros(3, 2), [0, 0, 0], backend, reduction="none")[1], [[-0.5, 0.5]] * 3)


@pytest.mark.parametrize("view", [lambda x: x[:, :-1], lambda x: x.transpose(0, 1)], ids=["shifted", "transposed"])
def test_views_of_a_batch_are_not_copied(backend, view):
    """Only a gradient that was made in the view's own memory can be found there."""
    base = Guarded(torch.randn(2, 5, 7))
    logits = view(base.tensor).requires_grad_()
    target, x = torch.randint(7, logits.shape[:-1]), wide(logits).requires_grad_()
    loss = ak.cross_entropy(logits, target, inplace_backward=True, backend=backend)
    truth = oracle.cross_entropy(x, target)[0]
    (grad,) = torch.autograd.grad(loss, logits)
    assert_close(loss, truth)
    assert_close(grad, *torch.autograd.grad(truth, x))
    assert grad.data_ptr() == logits.data_ptr()
    base.assert_intact()


@pytest.mark.parametrize("smoothing", [0.0, 0.3])
def test_large_common_offset(backend, smoothing):
    loss, _ = gradient_of([[1e8, 1e8]], [0], backend, label_smoothing=smoothing)
    assert_close(loss, 0.693147)


@pytest.mark.parametrize("width", [1, 3, 50257, 65537])
def test_uniform_logits_give_the_log_of_the_width(backend, dtype, width):
    assert_close(gradient_of(torch.zeros(1, width, dtype=dtype), [0], backend)[0], math.log(width))


def test_padding_stays_out_of_the_z_term(backend):
    logits = torch.zeros(2, 4, requires_grad=True)
    loss, z_term = ak.cross_entropy(logits, torch.tensor([0, -100]), z_weight=1e-4, return_z_loss=True, backend=backend)
    loss.backward()
    assert_close(z_term, 1.921812e-4)
    assert not logits.grad[1].any()


def test_row_offsets_beyond_32_bits(backend):
    logits = torch.empty(2**31 + 4, dtype=torch.bfloat16).as_strided((3, 4), (2**30, 1)).zero_()
    loss, grad = gradient_of(logits, [0, 1, 2], backend, reduction="none", inplace_backward=True)
    assert_close(loss, [1.386294] * 3)
    assert_close(grad, 0.25 - torch.eye(3, 4))


@pytest.mark.parametrize("bad", [4, -1])
def test_a_target_out_of_range(backend, bad):
    logits, target = torch.zeros(2, 4), torch.tensor([0, bad])
    if logits.is_cpu:
        with pytest.raises(ValueError, match=f"target holds {bad}"):
            ak.cross_entropy(logits, target, backend=backend)
    else:
        assert_close(ak.cross_entropy(logits, target, reduction="none", backend=backend), [math.log(4), math.nan])


def test_inplace_backward_waits_for_backward_and_tells_autograd(any_backend):
    x = torch.randn(4, 9, requires_grad=True)
    logits, target = x.softmax(-1), torch.randint(9, (4,))
    before = logits.detach().clone()
    loss = ak.cross_entropy(logits, target, inplace_backward=True, backend=any_backend)
    assert_same_bits(logits, before)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):  # softmax needs its output
        loss.backward()


def test_inplace_backward_spares_logits_whose_rows_share_memory(any_backend):
    row, target = torch.randn(9, requires_grad=True), torch.randint(9, (4,))
    x = wide(row).requires_grad_()
    ak.cross_entropy(row.expand(4, 9), target, inplace_backward=True, backend=any_backend).backward()
    assert_close(row.grad, *torch.autograd.grad(oracle.cross_entropy(x.expand(4, 9), target)[0], x))
    assert_close(row, x, 0)


def test_a_target_changed_before_backward_is_an_error(any_backend):
    target = torch.tensor([0, 1])
    loss = ak.cross_entropy(torch.randn(2, 3, requires_grad=True), target, backend=any_backend)
    target.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("how", ["checkpoint", "reentrant", "autocast", "multiplied in place"])
def test_inside_autograd_features(any_backend, how, reduction):
    logits, target = torch.randn(2, 3, 9, requires_grad=True), torch.randint(9, (2, 3))
    module = ak.CrossEntropyLoss(reduction=reduction, backend=any_backend)
    with torch.autocast(logits.device.type, torch.bfloat16, enabled=how == "autocast"):
        reentrant = {"checkpoint": False, "reentrant": True}.get(how)
        loss = (
            module(logits, target) if reentrant is None else checkpoint(module, logits, target, use_reentrant=reentrant)
        )
    loss = loss.mul_(3) if how == "multiplied in place" else loss * 3
    loss.sum().backward()
    x = wide(logits).requires_grad_()
    assert_close(
        logits.grad, *torch.autograd.grad(3 * oracle.cross_entropy(x, target, reduction=reduction)[0].sum(), x)
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd(any_backend, mode):
    with mode():
        logits, target = torch.randn(3, 9), torch.randint(9, (3,), dtype=torch.int32)
        assert_close(
            ak.cross_entropy(logits, target, backend=any_backend), oracle.cross_entropy(wide(logits), target)[0]
        )


@pytest.mark.parametrize("plain", [False, True])
def test_second_derivatives(any_backend, plain):
    logits, target = torch.randn(4, 6, requires_grad=True), torch.tensor([0, -100, 2, 5])
    options = {"z_weight": 0.1, "softcap": 3.0} | ({} if plain else {"weight": torch.rand(6), "label_smoothing": 0.1})

    def penalty_gradient(loss, x):
        (grad,) = torch.autograd.grad(loss**2, x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)[0]

    x = wide(logits).requires_grad_()
    truth = penalty_gradient(oracle.cross_entropy(x, target, **options)[0], x)
    assert_close(penalty_gradient(ak.cross_entropy(logits, target, backend=any_backend, **options), logits), truth)


def test_the_module_moves_its_class_weights():
    module = ak.CrossEntropyLoss(torch.rand(5), z_weight=0.1, label_smoothing=0.2).double()
    x, target = torch.randn(4, 5, dtype=torch.float64), torch.randint(5, (4,))
    assert module.weight.dtype is torch.float64
    assert_close(
        module(x, target), oracle.cross_entropy(x, target, module.weight, z_weight=0.1, label_smoothing=0.2)[0]
    )


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (TypeError, "target", torch.zeros(2)),
        (TypeError, "target", [0, 1]),
        (ValueError, "target", torch.zeros(3, dtype=torch.long)),
        (ValueError, "target", torch.zeros(2, dtype=torch.long, device="meta")),
        (ValueError, "weight", torch.ones(2)),
        (ValueError, "weight", torch.ones(3, requires_grad=True)),
        (TypeError, "ignore_index", 0.5),
        (ValueError, "ignore_index", 2**63),
        (ValueError, "label_smoothing", 1.5),
        (ValueError, "z_weight", -1e-4),
        (ValueError, "softcap", 0.0),
    ],
)
def test_bad_arguments(error, name, value):
    with pytest.raises(error, match=name):
        ak.cross_entropy(**{"logits": torch.zeros(2, 3), "target": torch.tensor([0, 1]), name: value})


def test_inplace_backward_spares_logits_where_checkpointing_hides_the_write(any_backend):
    hidden, target = torch.randn(4, 9, requires_grad=True), torch.randint(9, (4,))
    loss = ak.CrossEntropyLoss(inplace_backward=True, backend=any_backend)
    checkpoint(lambda h: loss(h.tanh(), target), hidden, use_reentrant=False).backward()
    x = wide(hidden).requires_grad_()
    assert_close(hidden.grad, *torch.autograd.grad(oracle.cross_entropy(x.tanh(), target)[0], x))
