"""Token statistics, distillation and the further options of cross-entropy, with the output layer fused in."""

import contextlib
import functools
import math

import oracle
import pytest
import torch
import torch.nn.functional as F
from allocations import largest_allocation
from loss_support import Products, assert_near, check, named, pairwise
from oracle import wide

import agron_kernels as ak

ROWS, FEATURES, CLASSES = 14, 8, 67
TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # the logits' gradient is rounded


def layer(dtype=torch.float32, features=FEATURES):
    return [
        t.to(dtype)
        for t in (torch.randn(2, ROWS // 2, features), torch.randn(CLASSES, features) / 2, torch.randn(CLASSES))
    ]


def targets():
    return torch.randint(CLASSES, (2, ROWS // 2)).index_fill_(1, torch.tensor(2), -100)


def check_layer(ours, formula, tensors, frozen, **options):
    """`frozen` leaves only `hidden` to get a gradient."""
    tolerance, (leaves, rest) = TOLERANCE[tensors[0].dtype], (tensors[:1], tensors[1:]) if frozen else (tensors, [])
    check(
        lambda *x: ours(*x, *rest),
        lambda *x: formula(F.linear(*x, *map(wide, rest))),
        *leaves,
        tolerance=tolerance,
        **options,
    )


@pytest.mark.parametrize(
    "options",
    pairwise(
        temperature=[1.0, 0.7], softcap=[None, 4.0], logit_scale=[1.0, 0.5], used=[[0], [1], [0, 1, 2]],
        frozen=[False, True], chunk_size=[None, 4], dtype=list(TOLERANCE),
    ),
    ids=named,
)  # fmt: skip
def test_token_stats(any_backend, options):
    options, target = dict(options), targets()
    used, frozen, scale, chunk_size, dtype = map(options.pop, ("used", "frozen", "logit_scale", "chunk_size", "dtype"))

    def ours(hidden, weight, bias):
        settings = {"logit_scale": scale, "chunk_size": chunk_size, "backend": any_backend, **options}
        return ak.linear_token_stats(hidden, weight, target, linear_bias=bias, **settings)

    check_layer(ours, lambda x: oracle.token_stats(scale * x, target, **options), layer(dtype), frozen, used=used)


@pytest.mark.parametrize(
    "options",
    pairwise(
        beta=[0.0, 0.4, 1.0], reduction=["mean", "none"], frozen=[False, True], dtype=[torch.float32, torch.float16]
    ),
    ids=named,
)
def test_distillation_from_a_wider_teacher(any_backend, options):
    options, teacher = options | {"mask": targets() >= 0, "temperature": 2.0}, layer(features=12)
    frozen, dtype = options.pop("frozen"), options.pop("dtype")
    teacher[0][0, 2] = math.nan

    def ours(hidden, weight, bias):
        biases = {"linear_bias": bias, "teacher_bias": teacher[2]}
        return ak.linear_distillation_loss(
            hidden, weight, *teacher[:2], **biases, chunk_size=5, backend=any_backend, **options
        )

    check_layer(ours, lambda x: oracle.distillation(x, F.linear(*map(wide, teacher)), **options), layer(dtype), frozen)


@pytest.mark.parametrize(
    "options",
    pairwise(reduction=["mean", "sum", "none"], label_smoothing=[0.0, 0.1], softcap=[None, 4.0], frozen=[False, True]),
    ids=named,
)
def test_cross_entropy_with_a_scale_token_weights_and_statistics(any_backend, options):
    options, target, token_weight = dict(options, z_weight=0.01), targets(), torch.randn(2, ROWS // 2)
    frozen, reduction = options.pop("frozen"), options.pop("reduction")
    extras = {"logit_scale": 0.5, "return_stats": True, "return_z_loss": True, "chunk_size": 6, "backend": any_backend}
    module = ak.LinearCrossEntropyLoss(reduction=reduction, **extras, **options)

    def ours(hidden, weight, bias):
        loss, z_term, stats = module(hidden, weight, target, bias, token_weight)
        assert not any(t.requires_grad for t in stats)
        return loss, z_term, *stats

    def formula(x):
        rows = [t * wide(token_weight) for t in oracle.cross_entropy(0.5 * x, target, reduction="none", **options)]
        divisor = int((target >= 0).sum()) if reduction == "mean" else 1
        losses = rows if reduction == "none" else [t.sum() / divisor for t in rows]
        return *losses, *oracle.token_stats(0.5 * x, target, softcap=options["softcap"])

    check_layer(ours, formula, layer(), frozen)


FORMS = {
    "logprob": lambda h, w, y, **o: ak.linear_token_stats(h, w, y, **o).logprob.exp().sum(),
    "entropy": lambda h, w, y, **o: sum(ak.linear_token_stats(h, w, y, **o)[:2]).sum(),
    "weighted": lambda h, w, y, **o: ak.linear_cross_entropy(h, w, y, token_weight=y / 7, return_stats=True, **o)[0],
    "distillation": lambda h, w, y, **o: ak.linear_distillation_loss(h, w, h.square(), w, beta=0.5, **o),
}


@pytest.mark.parametrize(
    ("name", "trained", "frozen"), [("logprob", 4, 2), ("entropy", 4, 4), ("weighted", 3, 2), ("distillation", 4, 3)]
)
def test_the_number_of_matrix_products(name, trained, frozen):
    """Distillation has one more, for its teacher."""
    for needs_weight, expected in ((True, trained), (False, frozen)):
        hidden, weight, _ = layer()
        with Products() as products:
            FORMS[name](
                hidden.requires_grad_(), weight.requires_grad_(needs_weight), targets().clamp(0), chunk_size=4
            ).backward()
        assert products.multiplications == expected * ROWS * FEATURES * CLASSES


@pytest.mark.parametrize("name", FORMS)
def test_only_a_chunk_of_logits_exists(name):
    hidden, weight = torch.randn(256, 4, requires_grad=True), torch.randn(1000, 4, requires_grad=True)
    target = torch.randint(1000, (256,))
    assert largest_allocation(lambda: FORMS[name](hidden, weight, target, chunk_size=16).backward()) == 16 * 1000 * 4


@pytest.mark.parametrize("how", ["bfloat16", "float16", "compile"])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_under_autocast_a_loss_scale_and_compile(name, frozen, how):
    """The gradients are so small that float16 holds them only with the scale."""
    (hidden, weight, _), target, loss = layer(), targets(), FORMS[name]
    leaves = [hidden.requires_grad_(), weight.requires_grad_(not frozen)][: 2 - frozen]
    expected = torch.autograd.grad(1e-7 * loss(hidden, weight, target), leaves)
    if how == "compile":
        torch.compiler.reset()
        loss = torch.compile(loss, fullgraph=True, backend="aot_eager")
    with contextlib.nullcontext() if how == "compile" else torch.autocast("cpu", getattr(torch, how)):
        value = 1e-7 * loss(hidden, weight, target)
    for found, truth in zip(torch.autograd.grad(value * 2**24, leaves), expected, strict=True):
        assert_near(
            found / 2**24, wide(truth), TOLERANCE[getattr(torch, how, None) if how != "compile" else torch.float32]
        )


def test_the_losses_on_logits_compile_into_one_graph():
    def losses(x, other, target):
        stats = ak.token_stats(x, target, temperature=0.5, dim=1)
        soft = ak.cross_entropy(x, other.softmax(1), label_smoothing=0.1, dim=1)
        return (
            (stats.logprob + stats.entropy * stats.is_top1).sum()
            + soft
            + ak.distillation_loss(x, other, beta=0.5, dim=1)
        )

    arguments = torch.randn(2, 5, 3, requires_grad=True), torch.randn(2, 5, 3), torch.randint(5, (2, 3))
    results = [
        function(*arguments) for function in (torch.compile(losses, fullgraph=True, backend="aot_eager"), losses)
    ]
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, arguments[0])] for loss in results))


@pytest.mark.parametrize(
    ("match", "call"),
    [
        ("token_weight must have shape", lambda h, w, y: ak.linear_cross_entropy(h, w, y, token_weight=y[0])),
        ("token_weight requires grad", lambda h, w, y: ak.linear_cross_entropy(h, w, y, token_weight=h[..., 0])),
        ("logit_scale", functools.partial(ak.linear_token_stats, logit_scale=0)),
        ("teacher's logits", lambda h, w, y: ak.linear_distillation_loss(h, w, h, w[1:])),
        ("teacher_weight must have shape", lambda h, w, y: ak.linear_distillation_loss(h, w, h, w.T)),
    ],
)
def test_a_bad_argument_is_named(match, call):
    hidden, weight, _ = layer()
    with pytest.raises(ValueError, match=match):
        call(hidden.requires_grad_(), weight, targets())


def test_train_step_hands_back_the_second_value_of_its_loss_function():
    def loss_fn(model, hidden, target):
        return ak.linear_cross_entropy(hidden, model.weight, target, return_stats=True)

    model, target = torch.nn.Linear(FEATURES, CLASSES, bias=False), targets()
    step = ak.TrainStep(model, ak.SGD(model.parameters()), loss_fn=loss_fn, accumulate=2)
    for expected in (False, True):
        loss, _, stepped, _ = result = step(layer()[0], target)
        assert stepped is expected
        oracle.assert_close(loss, -result.aux.logprob[target >= 0].mean())


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_token_of_weight_0_adds_nothing_whatever_it_holds(any_backend, reduction):
    (hidden, weight, bias), target, weights = layer(), targets(), torch.randn(2, ROWS // 2)
    weights[:, 0] = 0
    poisoned = hidden.index_fill(1, torch.tensor(0), math.nan).requires_grad_()
    options = {"token_weight": weights, "reduction": reduction, "backend": any_backend}
    loss = ak.linear_cross_entropy(poisoned, weight.requires_grad_(), target, linear_bias=bias, **options).sum()
    leaves = [wide(t).requires_grad_() for t in (hidden, weight.detach())]
    truth = (F.cross_entropy(F.linear(*leaves, wide(bias)).mT, target.cpu(), reduction="none") * wide(weights)).sum()
    found, expected = torch.autograd.grad(loss, (poisoned, weight)), torch.autograd.grad(truth, leaves)
    for ours, theirs in zip((loss, *found), (truth, *expected), strict=True):
        assert_near(ours, theirs, 1e-5)
