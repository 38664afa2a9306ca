"""The schedules of the head: each gives the values of float32 logits, with the products that it promises."""

import math
import runpy
from pathlib import Path

import oracle
import pytest
import torch
import torch.nn.functional as F
from loss_support import Products, named, pairwise
from oracle import assert_close, wide
from torch.autograd.functional import jacobian
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import agron_kernels as ak
from agron_kernels.losses import _plan

ROWS, FEATURES, CLASSES = 11, 24, 1301
SCHEDULES = {"hold": {}, "chunks": {"chunk_size": 4}, "recompute": {"recompute": True}}
SCHEDULES["recompute in chunks"] = {"recompute": True, "chunk_size": 4}
each_schedule = pytest.mark.parametrize("schedule", SCHEDULES)


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    """Three rows or 128 classes at a time, so that every loop runs."""
    monkeypatch.setattr(_plan, "_TILE_BYTES", 3 * 4 * CLASSES)
    monkeypatch.setattr(_plan, "_CHUNK_BYTES", 3 * 4 * CLASSES)


def trained_layer(dtype=torch.bfloat16, rows=ROWS):
    """As in a trained model, all logits share an offset of 25, and a few stand far above the rest."""
    weight = torch.randn(CLASSES, FEATURES) / 2
    target = torch.randint(CLASSES, (rows,))
    hidden = torch.randn(rows, FEATURES) + 2 * torch.rand(rows, 1) * weight[target]
    hidden[:, 0], weight[:, 0] = 25, 1
    return [t.to(dtype).requires_grad_() for t in (hidden, weight, torch.randn(CLASSES))], target


def error(found, truth):
    return float((wide(found) - truth.detach()).norm() / truth.detach().norm())


def assert_gradients(loss, leaves, truth, twins, tolerance=0.006):
    upstream = 100 * (torch.rand_like(loss) + 0.5)
    found, expected = torch.autograd.grad(loss, leaves, upstream), torch.autograd.grad(truth, twins, wide(upstream))
    for grad, leaf, true_grad in zip(found, leaves, expected, strict=True):
        assert grad.dtype is leaf.dtype and error(grad, true_grad) <= tolerance


def twins_of(layer):
    return [wide(t).requires_grad_() for t in layer]


@pytest.mark.parametrize(
    "options",
    pairwise(
        schedule=list(SCHEDULES), reduction=["mean", "none"], label_smoothing=[0.0, 0.1], softcap=[None, 30.0],
        weighted=[False, True], dtype=[torch.bfloat16, torch.float16, torch.float32],
    ),
    ids=named,
)  # fmt: skip
def test_cross_entropy_has_the_values_of_float32_logits(any_backend, options):
    options = dict(options, z_weight=1e-3)
    schedule, dtype = SCHEDULES[options.pop("schedule")], options.pop("dtype")
    options["weight"] = torch.rand(CLASSES) + 0.5 if options.pop("weighted") else None
    layer, target = trained_layer(dtype)
    target[2], twins = -100, twins_of(layer)
    loss = ak.linear_cross_entropy(*layer[:2], target, linear_bias=layer[2], backend=any_backend, **schedule, **options)
    truth = oracle.cross_entropy(F.linear(*twins), target, **options)[0]
    assert (wide(loss) - truth).abs().max() <= 1e-4
    assert_gradients(loss, layer, truth, twins, 0.006 if dtype.itemsize == 2 else 2e-5)


@each_schedule
@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_log_probabilities_of_a_bfloat16_head(any_backend, schedule, several, frozen):
    layer, target = trained_layer()
    columns = [target, target.roll(1), target, torch.full_like(target, -100)] if several else [target]
    targets, twins = torch.stack(columns, 1) if several else target, twins_of(layer)
    weight, bias = (t.detach() if frozen else t for t in layer[1:])
    options = {"linear_bias": bias, "temperature": 0.8, "backend": any_backend, **SCHEDULES[schedule]}
    stats = ak.linear_token_stats(layer[0], weight, targets, **options)
    truth = torch.stack([oracle.token_stats(F.linear(*twins), own, 0.8)[0] for own in columns], 1).view(targets.shape)
    assert (wide(stats.logprob) - truth).abs().max() <= 1e-4
    assert_gradients(stats.logprob, layer[: 1 if frozen else 3], truth, twins[: 1 if frozen else 3])


@each_schedule
@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_distillation_near_the_teacher(any_backend, schedule, beta):
    (hidden, weight, _), _ = trained_layer()
    teacher, twins = (
        (hidden.detach().float() + 0.02 * torch.randn(ROWS, FEATURES)).bfloat16(),
        twins_of([hidden, weight]),
    )
    options = {"beta": beta, "backend": any_backend, **SCHEDULES[schedule]}
    loss = ak.linear_distillation_loss(hidden, weight, teacher, weight, **options)
    truth = oracle.distillation(F.linear(*twins), F.linear(wide(teacher), wide(weight)), beta)
    assert truth < 0.002 and error(loss, truth) <= 1e-3
    assert_gradients(loss, [hidden, weight], truth, twins, 0.02)


@pytest.mark.parametrize(
    "options",
    pairwise(
        beta=[0.0, 0.3, 1.0], softcap=[None, 20.0], teacher_softcap=[None, 15.0], logit_scale=[1.0, 0.5],
        teacher_logit_scale=[1.0, 0.25], recompute=[False, True],
    ),
    ids=named,
)  # fmt: skip
def test_distillation_with_a_scale_and_a_softcap_on_each_side(backend, options):
    def shaped(logits, scale, softcap):
        return scale * logits if softcap is None else softcap * torch.tanh(scale * logits / softcap)

    layer, teacher = (trained_layer(torch.float32, rows=3)[0][:2] for _ in range(2))
    loss = ak.linear_distillation_loss(*layer, *teacher, temperature=2.0, backend=backend, **options)
    own = shaped(F.linear(*(twins := twins_of(layer))), options["logit_scale"], options["softcap"])
    other = shaped(F.linear(*map(wide, teacher)), options["teacher_logit_scale"], options["teacher_softcap"])
    truth = oracle.distillation(own, other, options["beta"], 2.0)
    assert error(loss, truth) <= 1e-5
    assert_gradients(loss, layer, truth, twins, 5e-5)


@each_schedule
def test_hopeless_confident_and_masked_targets(any_backend, schedule):
    """Each row has a feature of its own, so that dW shows the gradient of its logits."""
    logits, target = torch.randn(6, CLASSES), torch.tensor([5, 1300, 7, 8, 9, 10])
    logits[0, 5], logits[1, 1300], logits[2, 7], logits[3, 8], logits[4, 3] = -200, -28, 30, -3e4, 3e4
    bias = torch.zeros(CLASSES).index_fill(0, torch.tensor([0, 10]), -math.inf).bfloat16()
    weight, hidden = logits.T.bfloat16().requires_grad_(), torch.eye(6).bfloat16()
    options = {"linear_bias": bias, "reduction": "sum", "return_stats": True, "backend": any_backend}
    loss, stats = ak.linear_cross_entropy(hidden, weight, target, **options, **SCHEDULES[schedule])
    log_p = (wide(weight).T + wide(bias)).log_softmax(1)
    torch.testing.assert_close(wide(stats.logprob), log_p[range(6), target.cpu()], rtol=1e-4, atol=0)
    truth = log_p.exp()
    truth[range(6), target.cpu()] = log_p[range(6), target.cpu()].expm1()
    torch.testing.assert_close(wide(*torch.autograd.grad(loss, weight)).T, truth, rtol=0.012, atol=1e-30)


@each_schedule
def test_a_z_term_that_cancels_the_softmax(any_backend, schedule):
    """At a logsumexp of -1 / (2 * z_weight), only the target has a gradient."""
    weight = torch.full((CLASSES, 1), -1e4).index_fill(0, torch.tensor([3]), -2.0).bfloat16().requires_grad_()
    options = {"z_weight": 0.25, "backend": any_backend, **SCHEDULES[schedule]}
    ak.linear_cross_entropy(torch.ones(5, 1).bfloat16(), weight, torch.full((5,), 3), **options).backward()
    assert_close(weight.grad[:, 0], -(torch.arange(CLASSES) == 3).double(), 0.01)


@each_schedule
def test_a_row_without_an_upstream_gradient_may_hold_anything(any_backend, schedule):
    layer, target = trained_layer()
    twins, upstream = twins_of(layer[:2]), torch.rand(ROWS).index_fill(0, torch.tensor([1, 4]), 0)
    with torch.no_grad():
        layer[0][1], layer[0][4, 3] = math.nan, math.inf
    logprob = ak.linear_token_stats(*layer[:2], target, backend=any_backend, **SCHEDULES[schedule]).logprob
    truth = torch.autograd.grad(oracle.token_stats(F.linear(*twins), target)[0], twins, wide(upstream))
    for found, expected in zip(
        torch.autograd.grad(logprob, layer[:2], upstream, retain_graph=True), truth, strict=True
    ):
        assert error(found, expected) <= 0.006
    of_hidden, of_weight = torch.autograd.grad(logprob.sum(), layer[:2])
    assert of_hidden[1].isnan().all() and of_hidden[0].isfinite().all() and of_weight.isnan().any()


@each_schedule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_retained_graph_and_checkpointing_give_the_same_bits(any_backend, schedule, dtype):
    (hidden, weight, _), target = trained_layer(dtype)

    def losses(hidden):
        options = {"backend": any_backend, **SCHEDULES[schedule]}
        several = ak.linear_token_stats(hidden, weight, torch.stack([target, target.flip(0)], 1), **options).logprob
        return 3 * ak.linear_cross_entropy(hidden, weight, target, **options) + several.exp().sum()

    loss = losses(hidden)
    results = [torch.autograd.grad(loss, [hidden, weight], retain_graph=again) for again in (True, True, False)]
    results.append(torch.autograd.grad(checkpoint(losses, hidden, use_reentrant=False), [hidden, weight]))
    torch.testing.assert_close(results[1:], results[:1] * 3, rtol=0, atol=0)


@pytest.mark.parametrize("schedule", ["hold", "recompute"])
def test_upstream_gradients_of_several_targets_that_add_up_to_0(any_backend, schedule):
    (hidden, weight, _), target = trained_layer()
    pair, twins = torch.stack([target, (target + 1) % CLASSES], 1), twins_of([hidden, weight])
    logprob = ak.linear_token_stats(hidden, weight, pair, backend=any_backend, **SCHEDULES[schedule]).logprob
    truth = F.linear(*twins).gather(1, pair.cpu())
    assert_gradients(logprob[:, 0] - logprob[:, 1], [hidden, weight], truth[:, 0] - truth[:, 1], twins)


def test_all_classes_at_a_time_where_a_sum_for_hidden_would_hold_more(any_backend):
    hidden, weight = (torch.randn(rows, 64).half().requires_grad_() for rows in (50, 9))
    target, twins = torch.randint(9, (50,)), twins_of([hidden, weight])
    loss = ak.linear_cross_entropy(hidden, weight, target, chunk_size=16, backend=any_backend)
    assert_gradients(loss, [hidden, weight], oracle.cross_entropy(F.linear(*twins), target)[0], twins, 1e-3)


@each_schedule
@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("several", [(), (0,), (2,)])
def test_no_row_counts(any_backend, schedule, rows, several):
    layer, _ = trained_layer(rows=rows)
    options = {"linear_bias": layer[2], "backend": any_backend, **SCHEDULES[schedule]}
    stats = ak.linear_token_stats(*layer[:2], torch.full((rows, *several), -100), **options)
    loss = ak.linear_cross_entropy(*layer[:2], torch.full((rows,), -100), **options) + stats.logprob.sum()
    assert stats.logprob.shape == (rows, *several) and loss == 0
    assert not any(grad.any() for grad in torch.autograd.grad(loss, layer))


@each_schedule
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("several", [False, True])
def test_the_upstream_gradient_of_an_ignored_target_may_be_anything(any_backend, schedule, frozen, several):
    layer, target = trained_layer()
    target = (torch.stack([target, target.flip(0)], 1) if several else target).index_fill(0, torch.tensor(2), -100)
    target.view(-1)[1], leaves = -100, layer[: 1 if frozen else 2]
    options = {"backend": any_backend, **SCHEDULES[schedule]}
    logprob = ak.linear_token_stats(layer[0], layer[1].requires_grad_(not frozen), target, **options).logprob
    found = [
        torch.autograd.grad(logprob, leaves, torch.where(target < 0, odd, 0.7), retain_graph=True)
        for odd in (0.0, math.nan, 1e30)
    ]
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)


@each_schedule
def test_saved_tensor_hooks_keep_their_memory(schedule):
    (hidden, weight, _), target = trained_layer(torch.float32)
    packed = []

    def pack(t):
        packed.append((t.detach().clone(), t.detach().clone()))
        return packed[-1][0]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        several = ak.linear_token_stats(hidden, weight, torch.stack([target] * 2, 1), **SCHEDULES[schedule]).logprob
        loss = ak.linear_cross_entropy(hidden, weight, target, **SCHEDULES[schedule]) + several.sum()
    (3 * loss).backward()
    torch.testing.assert_close(*zip(*packed, strict=True), rtol=0, atol=0)


@pytest.mark.parametrize("schedule", ["hold", "chunks"])
def test_a_sum_needs_neither_its_labels_nor_a_normal_tensor_of_hidden_states_afterwards(schedule):
    (hidden, weight, _), target = trained_layer(torch.float32)
    twin, z_weight = wide(weight).requires_grad_(), torch.tensor(0.01)
    truth = oracle.cross_entropy(F.linear(wide(hidden), twin), target, z_weight=0.01)[0]
    with torch.inference_mode():
        frozen = hidden.detach().clone()
    loss = ak.linear_cross_entropy(frozen, weight, target, z_weight=z_weight, **SCHEDULES[schedule])
    target.zero_(), z_weight.zero_()
    assert_gradients(loss, [weight], truth, [twin], 2e-5)


@each_schedule
def test_a_vectorized_jacobian_of_distillation(schedule):
    (hidden, weight, _), _ = trained_layer(torch.float32, rows=5)
    teacher, options = hidden.detach().flip(0), {"reduction": "none", **SCHEDULES[schedule]}
    found = jacobian(
        lambda h: ak.linear_distillation_loss(h, weight, teacher, weight, **options), hidden, vectorize=True
    )
    other = F.linear(wide(teacher), wide(weight))
    truth = jacobian(lambda h: oracle.distillation(F.linear(h, wide(weight)), other, reduction="none"), wide(hidden))
    assert error(found, truth) <= 1e-4


@pytest.mark.parametrize("frozen", [False, True])
def test_recompute_under_autocast(any_backend, frozen):
    (hidden, weight, _), target = trained_layer()
    layer, twins = [hidden.float(), weight.detach().float().requires_grad_(not frozen)], twins_of([hidden, weight])
    with torch.autocast(hidden.device.type, torch.bfloat16):
        loss = ak.linear_cross_entropy(*layer, target, recompute=True, backend=any_backend)
    assert_gradients(loss, layer[: 2 - frozen], oracle.cross_entropy(F.linear(*twins), target)[0], twins[: 2 - frozen])


def logprob(hidden, weight, target, **options):
    return ak.linear_token_stats(hidden, weight, target, **options).logprob.exp().sum()


FORMS = {
    "mean": ak.linear_cross_entropy,
    "each row": lambda *x, **o: ak.linear_cross_entropy(*x, reduction="none", **o).square().sum(),
    "logprob": logprob,
    "top k": lambda h, w, y, **o: logprob(h, w, torch.stack([y, y.roll(1)], 1), **o),
    "entropy": lambda *x, **o: sum(ak.linear_token_stats(*x, **o)[:2]).sum(),
}


@pytest.mark.parametrize(
    ("form", "options", "trained", "frozen"),
    [
        *((form, {}, 3, 2) for form in ("mean", "each row", "logprob", "top k")),
        *((form, {"recompute": True}, 4, 3) for form in ("mean", "logprob")),
        ("entropy", {}, 4, 4),
    ],
)
def test_the_number_of_products(any_backend, form, options, trained, frozen):
    (hidden, weight, _), target = trained_layer()
    for own, expected in ((weight, trained), (weight.detach(), frozen)):
        with Products() as products:
            FORMS[form](hidden, own, target, backend=any_backend, **options).backward()
        assert products.multiplications == expected * ROWS * FEATURES * CLASSES


def test_a_flop_counter_sees_three_products(any_backend):
    (hidden, weight, _), target = trained_layer()
    with FlopCounterMode(display=False) as counter:
        ak.linear_cross_entropy(hidden, weight, target, chunk_size=4, backend=any_backend).backward()
    assert counter.get_total_flops() == 3 * 2 * ROWS * FEATURES * CLASSES


def test_float16_products_sum_in_float32_whatever_torch_allows(any_backend, request):
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    (hidden, weight, _), target = trained_layer(torch.float16)
    twins, loss = twins_of([hidden, weight]), ak.linear_cross_entropy(hidden, weight, target, backend=any_backend)
    assert_gradients(loss, [hidden, weight], oracle.cross_entropy(F.linear(*twins), target)[0], twins, 1e-3)
    assert torch.backends.cuda.matmul.allow_fp16_accumulation


@pytest.mark.slow
def test_a_pretrained_models_log_probabilities():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "head_error.py"))
    errors = tool["measure"](tool["MODEL"])["the linear forms"]
    assert errors["logprob"] <= 1e-3 and errors["gradients"] <= 0.006 and errors["distillation_gradients"] <= 0.02


def test_float16_factors_are_not_rounded_to_bfloat16_whatever_torch_allows(request, monkeypatch):
    """Only a CPU with AMX acts on the setting, so the test watches the setting itself."""
    matmul, addmm, seen = torch.backends.mkldnn.matmul, torch.addmm, set()
    matmul.fp32_precision = "bf16"
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", "none"))
    monkeypatch.setattr(
        torch, "addmm", lambda *args, **kwargs: seen.add(matmul.fp32_precision) or addmm(*args, **kwargs)
    )
    (hidden, weight, _), target = trained_layer(torch.float16)
    ak.linear_cross_entropy(hidden, weight, target).backward()
    assert seen == {"ieee"} and matmul.fp32_precision == "bf16"


def test_an_inherited_precision_goes_on_following_its_source(request):
    torch.backends.fp32_precision = "bf16"
    request.addfinalizer(lambda: setattr(torch.backends, "fp32_precision", "none"))
    (hidden, weight, _), target = trained_layer(torch.float16)
    ak.linear_cross_entropy(hidden, weight, target)
    assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
