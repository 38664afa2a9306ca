"""Our two heads beside TRL's own, on bfloat16 inputs like a trained model's."""

import pytest
import torch
import torch.nn.functional as F
from conformance.loss_support import Products

pytest.importorskip("trl")
kernels = pytest.importorskip("trl.kernels")
heads = pytest.importorskip("agron_kernels.integrations._trl_heads")
divergence = pytest.importorskip("trl.kernels.chunked_divergence").ChunkedDivergenceFunction

ROWS, FEATURES, CLASSES, PADDED = 24, 32, 300, 320
OURS = heads.LogProbHead(kernels.ChunkedLogProbFunction, None), heads.DivergenceHead(divergence, None)


def layer():
    hidden, weight = torch.randn(ROWS, FEATURES), torch.randn(PADDED, FEATURES) / 2
    hidden[:, 0], weight[:, 0] = 25, 1
    return hidden.bfloat16(), weight.bfloat16()


def shaped(hidden, weight, scale, softcap):
    logits = scale * F.linear(hidden, weight[:CLASSES])
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def results(function, tensors, dtype=torch.bfloat16):
    """The outputs of a function, then the gradients of a fixed sum of the first."""
    leaves = [t.to(dtype).requires_grad_() for t in tensors]
    loss, *others = function(*leaves)
    return [t.detach().double() for t in (loss, *others, *torch.autograd.grad(loss.sum(), leaves))]


def assert_at_least_as_exact(ours, theirs, truth):
    """Two results that are both right but for their last roundings may differ by those."""
    for own, other, true in zip(ours, theirs, truth, strict=True):
        errors = [float((found - true).norm() / true.norm()) for found in (own, other)]
        assert errors[0] <= min(0.02, 1.25 * errors[1] + 1e-5), errors


@pytest.mark.parametrize(("scale", "softcap"), [(1.0, None), (0.5, 30.0)])
def test_log_probabilities_scores_and_logged_outputs(scale, softcap):
    tensors, ids, weights = layer(), torch.randint(CLASSES, (ROWS, 5)), torch.rand(ROWS, 5)
    ids[::3, -1] = -1

    def through(head):
        def function(hidden, weight):
            names = "entropy", "log_sum_sq_probs", "mean_logits"
            found = head.apply(
                hidden, weight, None, ids[:, 0], 0.8, 128, softcap, scale, names, None, ids[:, 1:], CLASSES
            )
            return torch.cat([found[0][:, None], found[5]], 1) * weights, *found[1:4]

        return results(function, tensors)

    def formula(hidden, weight):
        log_p = (logits := shaped(hidden, weight, scale, softcap) / 0.8).log_softmax(1)
        picked = log_p.gather(1, ids.clamp(0)) * (ids >= 0) * weights
        return picked, -(log_p.exp() * log_p).sum(1), (2 * log_p).logsumexp(1), logits.mean(1)

    with Products() as products:
        ours = through(OURS[0])
    assert products.multiplications == 3 * ROWS * FEATURES * CLASSES
    assert_at_least_as_exact(ours, through(OURS[0].original), results(formula, tensors, torch.float64))


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("shaping", [(1.0, None, 1.0, None), (0.5, 30.0, 0.5, 31.0)])
def test_distillation_near_the_teacher(beta, shaping):
    tensors = layer()
    teacher = (tensors[0] + 0.02 * torch.randn(ROWS, FEATURES)).bfloat16(), tensors[1].clone()

    def through(head):
        return results(lambda *own: head.apply(*own, None, *teacher, None, beta, 2.0, *shaping, CLASSES), tensors)

    def formula(hidden, weight):
        log_p = (shaped(hidden, weight, *shaping[:2]) / 2).log_softmax(1)
        log_q = (shaped(*(t.double() for t in teacher), *shaping[2:]) / 2).log_softmax(1)
        log_m = torch.lerp(log_p.exp(), log_q.exp(), beta).log()
        pairs = {0.0: [(log_q, log_p)], 1.0: [(log_p, log_q)], 0.5: [(log_q, log_m), (log_p, log_m)]}[beta]
        return sum((a.exp() * (a - b)).sum(1) for a, b in pairs) / len(pairs), -(log_p.exp() * log_p).sum(1)

    assert_at_least_as_exact(through(OURS[1]), through(divergence), results(formula, tensors, torch.float64))


def test_a_call_that_we_do_not_cover_goes_to_trl_and_says_so():
    ids = torch.randint(CLASSES, (ROWS, 4))
    arguments = *layer(), None, ids[:, 0], 1.0, 128, None, 1.0, (), ids, None, CLASSES
    with pytest.warns(UserWarning, match="leaves this call to TRL's own head: it has support_ids"):
        ours = OURS[0].apply(*arguments)
    torch.testing.assert_close(ours[0], OURS[0].original.apply(*arguments)[0], rtol=0, atol=0)
