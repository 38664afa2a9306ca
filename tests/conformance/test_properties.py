"""Random lists and logits against float64, with guard bytes around everything that is written."""

import math

import oracle
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from layouts import Guarded
from oracle import assert_close, assert_same_bits, wide, with_grads

import agron_kernels as ak

quick = settings(
    max_examples=40, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
shapes = st.lists(st.integers(0, 9), max_size=3) | st.lists(st.integers(1, 5000), min_size=1, max_size=1)
FINITE = [0.0, -0.0, 1e-42, 1e-30, -1e30, 6e4]
ANY = [*FINITE, math.inf, -math.inf, math.nan]


@st.composite
def tensors(draw, shape=None, dtype=None, specials=ANY):
    shape, dtype = draw(shapes) if shape is None else shape, dtype or draw(dtypes)
    torch.manual_seed(draw(st.integers(0, 99)))
    values = torch.randn(shape)
    if values.numel() and specials and draw(st.integers(0, 3)) == 3:
        values.view(-1)[draw(st.integers(0, values.numel() - 1))] = draw(st.sampled_from(specials))
    layout = {"offset": draw(st.integers(0, 9))}
    if draw(st.booleans()):
        layout["order"] = draw(st.permutations(range(len(shape))))
        layout |= {"step": draw(st.sampled_from([1, 1, 2])), "padding": draw(st.sampled_from([0, 0, 1]))}
    return Guarded(values.to(dtype), **layout)


@st.composite
def pairs(draw, **options):
    first = draw(tensors(**options))
    return first, draw(tensors(shape=first.tensor.shape, **options))


def with_repeats(data, items):
    return items + data.draw(st.lists(st.sampled_from(items), max_size=2))


@quick
@given(
    st.lists(tensors(), min_size=1, max_size=8), st.sampled_from([1.0, 2.0, 2.5, math.inf]), st.booleans(), st.data()
)
def test_clip_and_noise(backend, guarded, p, noisy, data):
    grads = [g.tensor for g in guarded]
    before, norm, truth = [g.clone() for g in grads], oracle.norm(grads, p), oracle.clipped(grads, 0.5, p)
    generator, key = oracle.seeded()
    parameters = with_grads(*with_repeats(data, grads))
    found = ak.clip_grad_norm_(parameters, 0.5, p, noise_std=float(noisy), generator=generator, backend=backend)
    assert_close(found, norm) if math.isfinite(norm) else assert_close(found.isfinite().float(), 0)
    for i, g in enumerate(guarded):
        g.assert_intact()
        if not math.isfinite(norm):
            assert_same_bits(g.tensor, before[i])
        elif noisy:
            assert_close(g.tensor, truth[i] + oracle.normals(key, i, g.tensor.shape), scale=250)  # 1e-3 of the std
        else:
            assert_close(g.tensor, truth[i], scale=0)


@quick
@given(st.lists(pairs(), min_size=1, max_size=6), st.sampled_from([0.25, 0.5, 0.999]), st.data())
def test_ema(backend, guarded, decay, data):
    if any(average.tensor.itemsize == 2 for average, _ in guarded):
        decay = min(decay, 0.96)  # A higher one is refused.
    truth = [decay * wide(a.tensor) + (1 - decay) * wide(t.tensor) for a, t in guarded]
    listed = with_repeats(data, guarded)
    ak.ema_update_([a.tensor for a, _ in listed], [t.tensor for _, t in listed], decay, backend=backend)
    for (average, tensor), expected in zip(guarded, truth, strict=True):
        overflows = expected.to(average.tensor.dtype).isinf()
        assert_close(average.tensor, torch.where(overflows, expected * math.inf, expected), scale=1)
        average.assert_intact()
        tensor.assert_intact()


@quick
@given(st.lists(pairs(dtype=torch.bfloat16) | pairs(dtype=torch.float32), min_size=1, max_size=6))
def test_accumulation(buffer_backend, guarded):
    parameters = with_grads(*(first.tensor for first, _ in guarded))
    accumulator = ak.GradAccumulator(parameters, 2, backend=buffer_backend)
    accumulator.add(1)
    for p, (_, second) in zip(parameters, guarded, strict=True):
        p.grad = second.tensor
    accumulator.add(3)
    accumulator.flush()
    for p, (first, second) in zip(parameters, guarded, strict=True):
        assert_close(p.grad, (wide(first.tensor) + 3 * wide(second.tensor)) / 4, scale=1)


@quick
@given(st.lists(dtypes.flatmap(lambda kind: pairs(dtype=kind, specials=[0.0, 1e-42, 6e4])), min_size=1, max_size=5))
def test_adamw(backend, guarded):
    parameters = [torch.nn.Parameter(weight.tensor) for weight, _ in guarded]
    truths = [oracle.AdamW(p) for p in parameters]
    optimizer = ak.AdamW(parameters, 0.5, backend=backend)
    for p, (_, grad) in zip(parameters, guarded, strict=True):
        p.grad = grad.tensor
    optimizer.step()
    for (weight, grad), truth in zip(guarded, truths, strict=True):
        truth.step(wide(grad.tensor), 0.5)
        assert_close(weight.tensor, truth.p, scale=1)
        weight.assert_intact()
        grad.assert_intact()


@quick
@given(st.lists(st.integers(0, 4), max_size=3), st.integers(2, 40) | st.integers(2, 3000), st.booleans(), st.data())
def test_cross_entropy(backend, leading, width, inplace, data):
    guarded = data.draw(tensors(shape=[*leading, width], specials=[0.0, 1e-42, -6e4, -math.inf, math.nan]))
    logits, target = guarded.tensor.requires_grad_(), torch.randint(-1, width, leading)
    x, options = wide(logits).requires_grad_(), {"ignore_index": -1, "reduction": "none", "z_weight": 0.01}
    truth = oracle.cross_entropy(x, target, **options)[0]
    loss = ak.cross_entropy(logits, target, inplace_backward=inplace, backend=backend, **options)
    assert_close(loss, truth)
    assert_close(*torch.autograd.grad(loss.sum(), logits), *torch.autograd.grad(truth.sum(), x), scale=1)
    guarded.assert_intact()


@pytest.mark.parametrize("shift", [1, 7, 8])
def test_a_source_that_overlaps_its_average_is_refused(any_backend, shift):
    storage = torch.arange(17.0)
    with pytest.raises(ValueError, match="overlap"):
        ak.ema_update_([storage[:9]], [storage[shift : shift + 9]], 0.5, backend=any_backend)
