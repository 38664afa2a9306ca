"""torch.compile(fullgraph=True), with Inductor."""

import math

import oracle
import pytest
import torch
from oracle import assert_close, wide, with_grads
from torch._dynamo.testing import CompileCounterWithBackend

import agron_kernels as ak
from agron_kernels._backends.loss_protocol import Kind, Loss, Upstream
from agron_kernels.losses._layer import Layer
from agron_kernels.losses._plan import CHUNKS, HOLD, Plan
from agron_kernels.losses._records import flattened


@pytest.fixture
def compiled():
    """Compiles a function, and checks afterwards that it made at most two graphs: a static, then a dynamic one."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    yield lambda function: torch.compile(function, backend=counter, fullgraph=True)
    assert 1 <= counter.frame_count <= 2


CALLS = [(5, 0.1), (7, 0.2), (8, 0.3), (11, 0.4), (3, 0.5)]  # a length and a scalar


def test_losses(compiled):
    weight, options = torch.rand(20) + 0.5, {"label_smoothing": 0.1, "softcap": 5.0}

    @compiled
    def loss_of(logits, target, z):
        loss, z_term = ak.cross_entropy(
            logits[:, :-1], target, weight, z_weight=z, return_z_loss=True, inplace_backward=True, **options
        )
        return loss + ak.z_loss(logits, z, mask=logits[..., 0] > 0) + ak.logsumexp(logits).sum(), z_term

    for length, z in CALLS:
        logits, target = torch.randn(2, length + 1, 20, requires_grad=True), torch.randint(20, (2, length))
        target[0, 0], x = -100, wide(logits).requires_grad_()
        truth, true_z = oracle.cross_entropy(x[:, :-1], target, weight, z_weight=z, **options)
        truth = truth + oracle.z_loss(x, z, x[..., 0] > 0) + x.logsumexp(-1).sum()
        loss, z_term = loss_of(logits, target, z)
        assert_close(loss, truth)
        assert_close(z_term, true_z)
        assert not z_term.requires_grad
        assert_close(*torch.autograd.grad(loss, logits), *torch.autograd.grad(truth, x))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("chunk_size", [4, None])
def test_linear_cross_entropy(compiled, reduction, chunk_size):
    module = ak.LinearCrossEntropyLoss(reduction=reduction, chunk_size=chunk_size)
    function = compiled(module)
    for length, z in CALLS:
        layer = [torch.randn(shape, requires_grad=True) for shape in ((length, 6), (20, 6), (20,))]
        target, exact, module.z_weight = torch.randint(20, (length,)), [wide(t).requires_grad_() for t in layer], z
        loss = function(layer[0], layer[1], target, layer[2]).sum()
        truth = oracle.cross_entropy(torch.nn.functional.linear(*exact), target, reduction=reduction, z_weight=z)[
            0
        ].sum()
        assert_close(loss, truth)
        for grad, expected in zip(torch.autograd.grad(loss, layer), torch.autograd.grad(truth, exact), strict=True):
            assert_close(grad, expected)


def test_what_the_head_returns_for_logs_has_no_graph():
    hidden, weight = torch.randn(4, 8, requires_grad=True), torch.randn(9, 8, requires_grad=True)
    function = torch.compile(ak.linear_cross_entropy, backend="aot_eager", fullgraph=True)
    loss, z_term, stats = function(hidden, weight, torch.arange(4), z_weight=0.1, return_z_loss=True, return_stats=True)
    assert loss.requires_grad and not any(t.requires_grad for t in (z_term, *stats))


def test_new_lengths_compile_nothing_in_the_losses_of_post_training():
    def total(hidden, weight, target):
        logits, teacher = hidden @ weight.T, (hidden.detach().flip(-1), weight.detach())
        other = torch.nn.functional.linear(*teacher)
        tokens = *ak.token_stats(logits, target)[:3], *ak.linear_token_stats(hidden, weight, target)[:3]
        several = torch.stack([target, target.flip(0)], -1)
        losses = [
            ak.token_stats(logits, several).logprob,
            ak.linear_token_stats(hidden, weight, several).logprob,
            ak.distillation_loss(logits, other, beta=0.5, dim=-1),
            ak.cross_entropy(logits, other.softmax(-1), dim=-1),
            ak.linear_distillation_loss(hidden, weight, *teacher),
            ak.linear_cross_entropy(hidden, weight, target, token_weight=target / 7),
        ]
        return sum(part.sum() for part in (*tokens, *losses))

    torch.compiler.reset()
    function = torch.compile(total, backend=(counter := CompileCounterWithBackend("aot_eager")), fullgraph=True)
    for length, _ in CALLS:
        layer = [torch.randn(shape, requires_grad=True) for shape in ((2, length, 6), (20, 6))]
        target = torch.randint(20, (2, length))
        found, eager = (torch.autograd.grad(f(*layer, target), layer) for f in (function, total))
        torch.testing.assert_close(found, eager, rtol=1e-4, atol=1e-4)
    assert counter.frame_count == 2


def test_clip_with_noise(compiled):
    parameters = with_grads(torch.zeros(20000), None, torch.zeros(100, 200).T)
    clip = compiled(lambda max_norm, std: ak.clip_grad_norm_(parameters + parameters[:1], max_norm, noise_std=std))
    draws = []
    for _, scalar in CALLS:
        grads = parameters[0].grad, parameters[2].grad = torch.randn(20000), torch.randn(100, 200).T
        norm, truth = oracle.norm(grads), oracle.clipped(grads, 100 * scalar)
        assert_close(clip(100 * scalar, scalar / 1000), norm)
        draws += [(wide(g) - expected).flatten() / (scalar / 1000) for g, expected in zip(grads, truth, strict=True)]
    assert (torch.cov(torch.stack(draws)) - torch.eye(len(draws))).abs().max() < 0.05


def test_norm_and_noise_apart(compiled):
    parameters = with_grads(None, torch.zeros(50))

    @compiled
    def noise_then_norm():
        ak.add_grad_noise_(parameters, 0.5)
        return ak.grad_norm(parameters, math.inf)

    with torch._inductor.config.patch(fallback_random=True):  # so that the key is the one that eager code draws
        torch.manual_seed(1)
        assert_close(noise_then_norm(), 0.5 * oracle.normals(oracle.seeded(1)[1], 1, (50,)).abs().max(), 1e-4)


def test_ema_update(compiled):
    update = compiled(ak.ema_update_)
    for length, decay in CALLS:
        average, weight = torch.randn(length), torch.randn(length).bfloat16().requires_grad_()
        count, truth = torch.tensor(0), decay * wide(average) + (1 - decay) * wide(weight)
        update([average, count], [weight, torch.tensor(length)], decay)
        assert_close(average, truth)
        assert count == length


def test_sparse_gradients_run_outside_the_graph():
    parameters = with_grads(torch.tensor([0.0, 3.0, 4.0]).to_sparse())
    assert_close(torch.compile(lambda: ak.clip_grad_norm_(parameters, 1.0), backend="aot_eager")(), 5.0)
    assert_close(parameters[0].grad, [0, 0.6, 0.8])


def op_arguments(name):
    logits, target, one = torch.randn(2, 4, 9)[:, :-1], torch.randint(9, (6,)), torch.tensor(0.5)
    grads, stats, factors = [torch.randn(3), torch.randn(2, 2).half()], torch.ones(8, 6), torch.rand(4)
    layer = Layer(torch.randn(6, 4), torch.randn(9, 4), torch.randn(9), torch.bfloat16)
    loss = flattened([Loss], [Loss(Kind.CROSS_ENTROPY, "mean", z_weight=one, with_z_term=True, target=target)])
    pair = flattened([Loss], [Loss(Kind.FORWARD_KL, temperature=0.5, keep=target > 1)])
    several = flattened([Loss], [Loss(Kind.TOKENS, with_entropy=True, target_sets=torch.randint(9, (6, 2)))])
    head, upstream = (*layer, *[None] * 4, *loss), Upstream(one)
    return {
        "logits_forward": (logits, None, *several),
        "logits_backward": (logits, torch.randn(2, 3, 9), stats, factors, *pair, *upstream, False),
        "head_forward keep": (*head, *Plan(HOLD, None, False, True, True, True)),
        "head_forward chunks": (*head, *Plan(CHUNKS, 4, False, True, False, True)),
        "head_backward": (*head, *Plan(HOLD, 4, True, True, True, True), stats, factors, None, None, *upstream, False),
        "grad_norm": (grads, 2.0, None),
        "clip_": (grads, [0, 2], 2.0, one, one, one, torch.tensor(7), False, None),
        "ema_update_": ([torch.randn(3), torch.randn(2, 2)], grads, one, None),
    }[name]


LOSS_OPERATORS = ["logits_forward", "logits_backward", "head_forward keep", "head_forward chunks", "head_backward"]


@pytest.mark.parametrize("name", [*LOSS_OPERATORS, "grad_norm", "clip_", "ema_update_"])
@torch.no_grad()
def test_opcheck(name):
    results = torch.library.opcheck(getattr(torch.ops.agron_kernels, name.split()[0]).default, op_arguments(name))
    assert set(results.values()) == {"SUCCESS"}


def test_gradients_in_one_memory_are_refused_in_a_graph():
    grad, one = torch.ones(2), torch.tensor(1.0)
    with pytest.raises(ValueError, match=r"parameters\[3\].grad shares its memory"):
        torch.ops.agron_kernels.clip_([grad, grad[:]], [0, 3], 2.0, one, one, one, None, False, None)
