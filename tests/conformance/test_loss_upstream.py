"""What autograd may hand to the backward of a loss: zeros, batches, and saved tensors in another form."""

import math
from functools import partial

import oracle
import pytest
import torch
from oracle import assert_close, wide
from torch._subclasses import FakeTensorMode
from torch.autograd.functional import jacobian, jvp
from torch.utils.checkpoint import checkpoint

import agron_kernels as ak

WIDTH = 5


def target():
    return torch.tensor([0, 3, -100, 1])


def cross_entropy(reduction):
    return (
        lambda x, **o: ak.cross_entropy(x, target(), z_weight=0.1, reduction=reduction, **o),
        lambda x: oracle.cross_entropy(x, target(), z_weight=0.1, reduction=reduction)[0],
    )


def linear(reduction):
    """The weight is the identity, so the hidden states are the logits."""
    return (
        lambda x, **o: ak.linear_cross_entropy(x, torch.eye(WIDTH), target(), z_weight=0.1, reduction=reduction, **o),
        cross_entropy(reduction)[1],
    )


def z_loss(reduction):
    return lambda x, **o: ak.z_loss(x, 0.1, reduction=reduction, **o), lambda x: oracle.z_loss(x, 0.1, None, reduction)


def other():
    return torch.arange(4.0 * WIDTH).view(4, WIDTH).sin().softmax(-1)


def distillation(beta):
    return (
        lambda x, **o: ak.distillation_loss(x, other(), beta=beta, temperature=0.5, mask=target() >= 0, **o),
        lambda x: oracle.distillation(x, other(), beta, 0.5, (target() >= 0).cpu()),
    )


LOSSES = {"logsumexp": (ak.logsumexp, lambda x: x.logsumexp(-1))}
LOSSES["logprob"] = (
    lambda x, **o: ak.token_stats(x, target(), temperature=0.5, **o).logprob,
    lambda x: oracle.token_stats(x, target(), 0.5)[0],
)
LOSSES["several targets"] = (
    lambda x, **o: ak.token_stats(x, torch.stack([target(), target().roll(1)], 1), softcap=2.0, **o).logprob.sum(1),
    lambda x: sum(oracle.token_stats(x, labels, softcap=2.0)[0] for labels in (target(), target().roll(1))),
)
LOSSES["soft targets"] = (
    lambda x, **o: ak.cross_entropy(x, other(), other()[0], z_weight=0.1, **o),
    lambda x: oracle.soft_cross_entropy(x, wide(other()), other()[0], z_weight=0.1),
)
LOSSES |= {"forward KL": distillation(0.0), "reverse KL": distillation(1.0)}
LOSSES |= {f"{f.__name__} {r}": f(r) for f in (z_loss, cross_entropy, linear) for r in ("none", "mean")}
each_loss = pytest.mark.parametrize("name", LOSSES)


@each_loss
@pytest.mark.parametrize("garbage", [-math.inf, math.nan])
def test_a_row_whose_upstream_gradient_is_zero_gets_zero(any_backend, name, garbage):
    ours, formula = LOSSES[name]
    logits = torch.randn(4, WIDTH)
    x = wide(logits).requires_grad_()
    logits[1] = garbage
    loss = ours(logits.requires_grad_(), backend=any_backend)
    upstream = torch.tensor([2.0, 0.0, 1.0, 3.0] if loss.ndim else 0.0)
    (truth,) = torch.autograd.grad(formula(x), x, wide(upstream))
    for create_graph in (False,) if "linear" in name else (False, True):
        (grad,) = torch.autograd.grad(loss, logits, upstream, retain_graph=True, create_graph=create_graph)
        assert_close(grad, truth)
        assert not grad[1].any()


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("batched", [False, True])
def test_such_a_row_adds_nothing_to_the_layers_gradient(any_backend, reduction, batched):
    hidden = torch.tensor([[1.0], [math.nan]])
    weight, bias = torch.zeros(2, 1, requires_grad=True), torch.zeros(2, requires_grad=True)
    options = {"linear_bias": bias, "reduction": reduction, "backend": any_backend}
    loss = ak.linear_cross_entropy(hidden, weight, torch.tensor([0, 1]), **options)
    upstream = torch.tensor([2.0, 0.0] if loss.ndim else 0.0)
    for grad in torch.autograd.grad(
        loss, (weight, bias), upstream[None] if batched else upstream, is_grads_batched=batched
    ):
        assert grad.flatten().tolist() == pytest.approx([-1, 1] if loss.ndim else [0, 0])


@pytest.mark.parametrize("name", [name for name in LOSSES if "linear" not in name])
def test_the_gradient_stays_differentiable_at_an_upstream_gradient_of_zero(any_backend, name):
    """`jvp` differentiates backward with respect to an upstream gradient of zeros."""
    (ours, formula), logits, direction = LOSSES[name], torch.randn(4, WIDTH), torch.randn(4, WIDTH)
    _, found = jvp(lambda x: ours(x, backend=any_backend), logits, direction)
    assert_close(found, jvp(formula, wide(logits), wide(direction))[1], scale=1)


@each_loss
def test_a_vectorized_jacobian(any_backend, name):
    (ours, formula), logits = LOSSES[name], torch.randn(4, WIDTH)
    found = jacobian(lambda x: ours(x, backend=any_backend), logits, vectorize=True)
    assert_close(found, jacobian(formula, wide(logits)))


@each_loss
def test_an_upstream_gradient_of_lazy_zeros(any_backend, name):
    logits = torch.randn(4, WIDTH, requires_grad=True)
    LOSSES[name][0](logits, backend=any_backend).sgn().sum().backward()
    assert not logits.grad.any()


@each_loss
def test_saved_tensor_hooks_that_change_strides(any_backend, name):
    (ours, formula), logits = LOSSES[name], torch.randn(4, WIDTH, requires_grad=True)
    x = wide(logits).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: torch.stack([t.detach()] * 2, -1), lambda t: t[..., 0]):
        loss = ours(logits, backend=any_backend)
    assert_close(*torch.autograd.grad(loss.sum(), logits), *torch.autograd.grad(formula(x).sum(), x))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("argument", ["target", "weight", "z_weight"])
def test_a_subclass_beside_plain_logits(argument, reduction):
    logits = torch.randn(4, WIDTH, requires_grad=True)
    x, options = wide(logits).requires_grad_(), {"target": target(), "z_weight": torch.tensor(0.1)}
    options |= {"weight": torch.rand(WIDTH), "label_smoothing": 0.1} if argument == "weight" else {}
    truth = oracle.cross_entropy(x, reduction=reduction, **options)[0].sum()
    options[argument] = options[argument].as_subclass(Tagged)
    ak.cross_entropy(logits, reduction=reduction, **options).sum().backward()
    assert_close(logits.grad, *torch.autograd.grad(truth, x))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_cpu_z_weight_is_refused_during_graph_capture(reduction, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    z = torch.tensor(0.1)
    with FakeTensorMode():
        x, labels = torch.empty(4, 4, device="cuda"), torch.empty(4, dtype=torch.long, device="cuda")
    for loss in (
        lambda: ak.z_loss(x, z, reduction=reduction),
        lambda: ak.cross_entropy(x, labels, z_weight=z, reduction=reduction),
        lambda: ak.linear_cross_entropy(x, x, labels, z_weight=z, reduction=reduction),
    ):
        with pytest.raises(RuntimeError, match="CUDA graph would freeze"):
            loss()


def test_a_repeated_call_is_checked_as_the_first(any_backend):
    def loss(logits, labels, **options):
        return ak.cross_entropy(logits, labels, backend=any_backend, **options)

    logits, freed = torch.randn(2, 2, WIDTH), torch.randn(2, 2, WIDTH)
    labels = target().view(2, 2)
    freed.untyped_storage().resize_(0)
    for values in (logits, logits, torch._neg_view(logits), logits.transpose(0, 1)):
        assert_close(loss(values, labels), oracle.cross_entropy(wide(values), labels)[0])
    with pytest.raises(ValueError, match="storage of logits"):
        loss(freed, labels)
    with pytest.raises(ValueError, match="target must have shape"):
        loss(logits, labels.flatten())
    with pytest.raises(TypeError, match="label_smoothing"):
        loss(logits, labels, label_smoothing=False)
    if logits.is_cpu:
        with pytest.raises(ValueError, match="target holds 8"):
            loss(logits, labels + 5 * (labels > 0))


ON_TWO_MATRICES = {
    "teacher_logits": (ak.distillation_loss, oracle.distillation),
    "target": (ak.cross_entropy, lambda x, y: oracle.soft_cross_entropy(x, wide(y))),
}


@pytest.mark.parametrize("name", ON_TWO_MATRICES)
def test_a_repeated_call_on_two_matrices_is_checked_as_the_first(any_backend, name):
    def loss(logits, second):
        return ON_TWO_MATRICES[name][0](logits, second, dim=-1, backend=any_backend)

    logits, second = torch.randn(2, 3, 8, requires_grad=True), torch.rand(2, 3, 8)
    x, strided = wide(logits).requires_grad_(), [torch.rand(3, 2, 8).transpose(0, 1), torch.rand(2, 3, 9)[..., 1:]]
    for y in (second, second, second.bfloat16(), torch._neg_view(-second), *strided, torch.rand(49)[1:].view(2, 3, 8)):
        found, truth = loss(logits, y), ON_TWO_MATRICES[name][1](x, y)
        assert_close(found, truth)
        assert_close(*torch.autograd.grad(found, logits), *torch.autograd.grad(truth, x))
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        loss(logits, second.view(3, 2, 8))

    def flat_loss(second):
        return ON_TWO_MATRICES[name][0](logits.view(6, 8), second, backend=any_backend)

    changed, freed = flat_loss(torch.rand(6, 8)), flat_loss(second := torch.rand(6, 8))
    second.untyped_storage().resize_(0)
    for call in (freed.backward, lambda: flat_loss(second)):
        with pytest.raises(ValueError, match=f"storage of {name}"):
            call()
    logits.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        changed.backward()


def test_soft_targets_get_their_gradient_after_calls_that_wanted_none(any_backend):
    logits, y = torch.randn(4, WIDTH), other()
    ak.cross_entropy(logits, y, backend=any_backend)
    ak.cross_entropy(logits, y.requires_grad_(), backend=any_backend).backward()
    assert_close(y.grad, -wide(logits).log_softmax(-1) / 4)


@pytest.mark.parametrize("labels", [target, other])
def test_class_weights_that_want_a_gradient_are_refused_after_a_call_without_autograd(any_backend, labels):
    logits, weight = torch.randn(4, WIDTH), torch.ones(WIDTH, requires_grad=True)
    with torch.no_grad():
        ak.cross_entropy(logits, labels(), weight, backend=any_backend)
    with pytest.raises(ValueError, match="weight requires grad"):
        ak.cross_entropy(logits, labels(), weight, backend=any_backend)


@pytest.mark.parametrize("width", [WIDTH, 9000])
def test_token_statistics_may_have_any_shape_and_be_changed(any_backend, width):
    for shape in ((4,), (2, 2), (1, 4, 1)):
        logits, labels = torch.randn(*shape, width, requires_grad=True), target().view(shape)
        x = wide(logits).requires_grad_()
        found, truth = ak.token_stats(logits, labels, dim=-1, backend=any_backend), oracle.token_stats(x, labels)
        assert found.is_top1.tolist() == truth[3].tolist() and not found.is_top1.requires_grad
        for own, true in zip(found[:3], truth, strict=False):
            assert_close(own.mul_(2), 2 * true)
            grads = (
                torch.autograd.grad(y.sum(), leaf, retain_graph=True)[0] for y, leaf in ((own, logits), (2 * true, x))
            )
            assert_close(*grads)


@pytest.mark.parametrize("order", [(True, False), (False, True)])
def test_inplace_backward_with_targets_that_sometimes_share_the_logits_storage(any_backend, order):
    for is_shared in order:
        both = torch.rand(2, 4, 16)
        logits, soft = both[..., :8].requires_grad_(), (both if is_shared else both.clone())[..., 8:]
        x = wide(logits).requires_grad_()
        (truth,) = torch.autograd.grad(oracle.soft_cross_entropy(x, wide(soft)), x)
        loss = ak.cross_entropy(logits, soft, inplace_backward=True, dim=-1, backend=any_backend)
        assert_close(*torch.autograd.grad(loss, logits), truth)


@pytest.mark.parametrize(
    ("ours", "formula", "second"),
    [
        (lambda x, y, **o: ak.token_stats(x, y, **o).logprob, lambda x, y: oracle.token_stats(x, y)[0], target),
        (
            partial(ak.cross_entropy, reduction="none"),
            lambda x, y: oracle.cross_entropy(x, y, reduction="none")[0],
            target,
        ),
        (partial(ak.distillation_loss, beta=1.0), partial(oracle.distillation, beta=1.0), other),
        (ak.cross_entropy, lambda x, y: oracle.soft_cross_entropy(x, wide(y)), other),
    ],
)
def test_checkpointing_whose_inputs_come_back_in_another_layout(any_backend, ours, formula, second):
    logits, strided = torch.randn(4, WIDTH, requires_grad=True), torch.stack([second()] * 2, -1)[..., 0]
    x = wide(logits).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        loss = checkpoint(lambda x, y: ours(x * 1, y, backend=any_backend), logits, strided, use_reentrant=False)
    assert_close(*torch.autograd.grad(loss.sum(), logits), *torch.autograd.grad(formula(x, second()).sum(), x))
