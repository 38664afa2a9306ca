"""The list primitives against float64, at the edges of their tiles and of the number range."""

from __future__ import annotations

import math

import pytest
import torch
from adamw_settings import adamw
from triton_support import DEVICE, assert_close, assert_same, batch, kernels, needs_ptxsim, randn, tensor

from agron_kernels._backends.protocol import Adjustment, Blend, Noise
from agron_kernels._backends.reference.noise import standard_normal
from agron_kernels._backends.triton import table
from agron_kernels._backends.triton.shapes import SHAPES

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
EDGES = [n + k for n in (8, 512, 1024, 2048, SHAPES.chunk, 2 * SHAPES.chunk) for k in (-1, 0, 1)]
SIZES = [0, 1, *EDGES, 0]


def tensors(dtype=F32, seed=0):
    """Every size aligned, an absent row, and a few sizes that are aligned to one element only."""
    aligned = [randn(n, dtype=dtype, seed=seed) for n in SIZES]
    return [*aligned, None, *(randn(n, dtype=dtype, shift=1, seed=seed) for n in (3, 513, SHAPES.chunk + 9))]


def flat(column):
    return torch.cat([t for t in column if t is not None])


def noise_of(noise: Noise, column):
    return torch.cat([noise.std * standard_normal(noise, i, t).double() for i, t in enumerate(column) if t is not None])


def norm_of(values, p):
    return kernels.norm(batch([tensor(v) for v in values]), p)


@pytest.mark.parametrize("p", [0.25, 1, 2, 3, math.inf])
def test_norm_of_mixed_dtypes(p):
    column = tensors() + tensors(BF16) + tensors(F16)
    assert_close(kernels.norm(batch(column), p), torch.linalg.vector_norm(flat(column).double(), p), rtol=1e-7)


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, 1000, math.inf])
@pytest.mark.parametrize("unit", [1e-42, 1e-30, 1e-12, 1e19, 8e37])
def test_norm_neither_overflows_nor_underflows(p, unit):
    values = tensor([3 * unit, 0, -4 * unit, 4 * unit]).double()
    truth = 4 * unit * torch.linalg.vector_norm(values / (4 * unit), p)
    assert_close(norm_of([values[:3].tolist(), [0.0], values[3:].tolist()], p), truth, atol=0, rtol=1e-7)


def test_norm_below_one_feels_tiny_elements():
    assert_close(norm_of([[1e30, 1e-30]], 0.01), (tensor([1e30, 1e-30]).double() ** 0.01).sum() ** 100)


@pytest.mark.parametrize("p", [0.5, 1, 2, math.inf])
def test_norm_of_nothing_and_of_bad_values(p):
    assert norm_of([], p) == 0 and norm_of([[]], p) == 0 and norm_of([[0.0, 0.0]], p) == 0
    assert norm_of([[math.nan]], p).isnan() and norm_of([[1.0, math.nan, 3.0], [math.inf]], p).isnan()
    assert norm_of([[1.0], [-math.inf, 2.0, math.inf]], p) == math.inf


def test_long_sum_does_not_drift():
    x = torch.full((2**22,), 0.1, device=DEVICE)
    assert_close(kernels.norm(batch([x]), 2), x[0].double() * 2**11, rtol=1e-7)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_scale_and_clamp(dtype):
    column = tensors(dtype)
    column[1][0] = math.nan
    truth = (flat(column).double() * 0.5 * 3 / (4 + 1e-6)).clamp(-0.25, 0.25)
    kernels.scale_noise_(batch(column), Adjustment(tensor(4.0), max_norm=3, scale=0.5, clip_value=0.25))
    assert_close(flat(column), truth)


def test_coefficient_below_the_range_of_float32():
    grad = tensor([3e38, -1e37])
    kernels.scale_noise_(batch([grad]), Adjustment(tensor(3e38), max_norm=1e-3))
    assert_close(grad, tensor([1e-3, -1e-3 / 30], torch.float64), atol=0)


def test_scalars_as_tensors_of_any_dtype():
    grad = tensor([1.0, -8.0])
    adjustment = Adjustment(tensor(4.0, torch.float64), tensor(2), tensor(0.5, BF16), tensor(1.5, F16))
    kernels.scale_noise_(batch([grad]), adjustment)
    assert_close(grad, tensor([0.25, -1.5]))


@needs_ptxsim
@pytest.mark.parametrize("norm", [0.5, math.inf, math.nan])
def test_identity_and_bad_norm_touch_no_gradient(norm):
    import ptxsim

    with ptxsim.record() as launches:
        kernels.scale_noise_(batch(tensors()), Adjustment(tensor(norm), max_norm=1.0))
    assert [(launch.wide_bytes_read, launch.bytes_written) for launch in launches] == [(0, 0)]


@pytest.mark.parametrize("approximate", ["0", "1"])
@pytest.mark.parametrize("start", [None, 1, 2, 3, 2**34 - 6, 2**40])
def test_noise_is_the_reference_stream(start, approximate, monkeypatch):
    monkeypatch.setenv("PTXSIM_APPROX", approximate)
    column = tensors()
    starts = None if start is None else [start + 4 * i for i in range(len(column))]
    noise = Noise(2.0, tensor(-(2**62) - 12345), tensor(2**32 + 7), 5, starts)
    truth = flat(column).double() / 2 + noise_of(noise, column)
    kernels.scale_noise_(batch(column), Adjustment(scale=0.5, noise=noise))
    assert_close(flat(column), truth, atol=2e-3)


@needs_ptxsim
def test_noise_where_the_uniform_is_nearly_one(monkeypatch):
    """There the square root magnifies the absolute error of the approximate logarithm most."""
    monkeypatch.setenv("PTXSIM_APPROX", "1")
    for start in (33674056, 18930378, 21096628):  # its three largest values
        noise, grad = Noise(1.0, tensor(1), tensor(0), 0, [start]), torch.zeros(2)
        truth = standard_normal(noise, 0, grad)
        assert truth.norm() < 5e-4
        kernels.scale_noise_(batch([grad]), Adjustment(noise=noise))
        assert_close(grad, truth, atol=1e-3)


def test_elements_beyond_32_bits():
    """Only the last chunk is launched, so the other pages of the tensor are never touched."""
    grad = torch.empty(2**31 + 2**20 + 100, dtype=BF16, device=DEVICE)
    tail = grad[-64:].zero_()
    noise = Noise(1.0, key=2**40 + 1, step=3)
    plan = table.table_of(whole := batch([grad]))
    whole.kept = plan._replace(groups=((), (plan.groups[1][0]._replace(first=plan.chunks - 1, chunks=1),)))
    kernels.scale_noise_(whole, Adjustment(noise=noise))
    assert_close(tail, noise_of(noise._replace(starts=[len(grad) - 64]), [tail]), atol=1e-3)


@pytest.mark.parametrize("mode", Blend)
@pytest.mark.parametrize(("dtype", "source_dtype"), [(F32, BF16), (F16, F32)])
def test_blend(mode, dtype, source_dtype):
    outs, sources = tensors(dtype), tensors(source_dtype, seed=1)
    sources[5] = randn(len(outs[5]), dtype=source_dtype, shift=1)  # only one of the pair is misaligned
    old, x = flat(outs).double(), flat(sources).double()
    kernels.blend_(batch(outs, sources), mode, 0.3)
    assert_close(flat(outs), {Blend.SCALE: 0, Blend.ADD: old, Blend.LERP: 0.7 * old}[mode] + 0.3 * x)


@pytest.mark.parametrize(
    ("mode", "weight", "old", "source", "expected"),
    [
        (Blend.SCALE, 0, math.nan, math.nan, 0.0),
        (Blend.SCALE, 2, math.nan, 1.0, 2.0),
        (Blend.ADD, 0, 1.0, math.inf, 1.0),
        (Blend.LERP, 0, 1.0, math.nan, 1.0),
        (Blend.LERP, 1, math.nan, 1.0, 1.0),
        (Blend.LERP, 1, 1e30, 1.0, 1.0),
        (Blend.LERP, 0.1, -math.inf, -math.inf, -math.inf),
        (Blend.LERP, 0.1, 3.0, 3.0, 3.0),
        (Blend.LERP, 0.5, -(2.0**127), 2.0**127, 0.0),
    ],
)
def test_blend_edges(mode, weight, old, source, expected):
    out = tensor([old] * 9)
    kernels.blend_(batch([out], [tensor([source] * 9, BF16)]), mode, weight)
    assert_same(out, tensor([expected] * 9))


def adamw_state(dtype):
    """The columns and the step counts, which differ from row to row. One row has no average."""
    grads, params, exp_avgs, averages = tensors(dtype), tensors(dtype, 1), tensors(F32, 2), tensors(F32, 3)
    exp_avg_sqs = [t if t is None else t.abs_().add_(0.01) for t in tensors(F32, 4)]
    # A residual is less than half a unit in its parameter's last place.
    pairs = zip(tensors(F32, 5), params, strict=True)
    residuals = [None if t is None or dtype == F32 else t.tanh_().mul_(p).mul_(2**-9) for t, p in pairs]
    averages[-6] = None
    steps = [g if g is None else tensor(float(i % 3 * 50)) for i, g in enumerate(grads)]
    return [grads, params, exp_avgs, exp_avg_sqs, residuals, averages], steps


def adamw_step(dtype, columns, steps, step, norm=4.0) -> Noise | None:
    noise = None if dtype == F32 else Noise(0.01, tensor(9), tensor(2))
    kernels.step_(batch(*columns, counts=steps), Adjustment(tensor(norm), 3.0, 0.5, noise=noise), step)
    return noise


@pytest.mark.parametrize("approximate", ["0", "1"])
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(("beta1", "beta2", "ema_weight"), [(0.9, 0.999, 0.1), (0, 0.5, 1), (0.5, 0.9, 0)])
def test_adamw(dtype, beta1, beta2, ema_weight, approximate, monkeypatch):
    monkeypatch.setenv("PTXSIM_APPROX", approximate)
    (columns, steps), (before, steps_before) = adamw_state(dtype), adamw_state(dtype)
    noise = adamw_step(dtype, columns, steps, adamw(0.1, beta1, beta2, 1e-8, 0.2, ema_weight))
    slack = 1e-6 if noise is None else 1e-5

    for i, (grad, param, exp_avg, exp_avg_sq, residual, average) in batch(*columns).entries():
        g, p, m, v, r, a = (0 if column[i] is None else column[i].double() for column in before)
        t = steps_before[i].item() + 1
        assert steps[i] == t
        assert_same(grad, before[0][i])
        g = g * 0.5 * 3 / (4 + 1e-6) + (0 if noise is None else noise.std * standard_normal(noise, i, grad))
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
        p = (p + r) * (1 - 0.1 * 0.2) - 0.1 * m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + 1e-8)
        for actual, truth in ((exp_avg, m), (exp_avg_sq, v), (param, p)):
            assert_close(actual, truth, atol=slack)
        if residual is not None:
            assert_close(param + residual, p, atol=slack)
        if average is not None:
            assert_close(average, a + ema_weight * (param.double() - a))


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.99, 0.99999), (0, 0)])
def test_first_adamw_step_is_the_learning_rate(betas):
    count = 200  # more than one program of the kernel that advances the steps
    params, exp_avgs, exp_avg_sqs = (torch.zeros(count, 1, device=DEVICE) for _ in range(3))
    steps = torch.zeros(count, device=DEVICE)
    columns = [list(params + 1), list(params), list(exp_avgs), list(exp_avg_sqs), [None] * count, [None] * count]
    adamw_step(F32, columns, list(steps), adamw(0.1, *betas, 0, 0))
    assert_close(params, torch.full_like(params, -0.1), atol=0, rtol=5e-7)
    assert (steps == 1).all()


@pytest.mark.parametrize("norm", [math.inf, math.nan])
def test_adamw_writes_nothing_under_a_bad_norm(norm):
    state = adamw_state(BF16)
    adamw_step(BF16, *state, adamw(0.1, 0.9, 0.999, 1e-8, 0.1, 0.1), norm)
    assert_same(state, adamw_state(BF16))


@needs_ptxsim
def test_same_bits_in_any_order_of_threads(monkeypatch):
    results = []
    for order in ("forward", "reverse", "shuffle:1"):
        monkeypatch.setenv("PTXSIM_ORDER", order)
        grads, averages, state = tensors(), tensors(), adamw_state(BF16)
        norms = [kernels.norm(batch(grads), p) for p in (2, 3)]
        kernels.scale_noise_(batch(grads), Adjustment(noise=Noise(1.0, tensor(1), tensor(0))))
        kernels.blend_(batch(averages, tensors(BF16, 1)), Blend.LERP, 0.1)
        adamw_step(BF16, *state, adamw(0.1, 0.9, 0.999, 1e-8, 0.1, 0.1))
        results.append((norms, grads, averages, state))
    assert_same(results[1:], results[:1] * 2)
