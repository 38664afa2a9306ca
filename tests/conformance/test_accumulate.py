import math

import pytest
import torch
from layouts import LAYOUTS, SIZES, Guarded
from oracle import assert_close, assert_same_bits, wide
from torch import nn

import agron_kernels as ak


def parameters(*shapes, dtype=torch.float32):
    return [nn.Parameter(torch.zeros(shape, dtype=dtype)) for shape in shapes]


def check_window(params, make_grad, backend, weights=(2.0, 0.5, 3.0)):
    accumulator = ak.GradAccumulator(params, len(weights), backend=backend)
    for _ in range(2):  # the second window meets the first one's sums
        sums = [0] * len(params)
        for k, weight in enumerate(weights, 1):
            for i, p in enumerate(params):
                p.grad = make_grad(p)
                sums[i] = sums[i] + float(weight) * wide(p.grad)
            assert accumulator.add(weight) == (k == len(weights))
            assert accumulator.count == k and all(p.grad is None for p in params)
        accumulator.flush()
        assert accumulator.count == 0
        for p, total in zip(params, sums, strict=True):
            assert_close(p.grad, total / sum(map(float, weights)), scale=1)


@pytest.mark.parametrize("offset", [0, 1])
def test_sizes_at_every_tile_edge(buffer_backend, dtype, offset):
    params = parameters((), *SIZES, 65537, dtype=dtype)
    check_window(params, lambda p: Guarded(torch.randn_like(p), offset=offset).tensor, buffer_backend)


def test_many_parameters_of_mixed_dtypes_and_tensor_weights(buffer_backend):
    params = [p for kind in (torch.float32, torch.bfloat16, torch.float16) for p in parameters(*[3] * 90, dtype=kind)]
    check_window(params, torch.randn_like, buffer_backend, (torch.tensor(7), torch.tensor(0.5)))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_strides(buffer_backend, layout):
    params = [nn.Parameter(Guarded(torch.zeros(3, 4, 5), **own).tensor) for own in LAYOUTS.values()]
    check_window(params, lambda p: Guarded(torch.randn(3, 4, 5), **layout).tensor, buffer_backend)


def test_float64_and_complex_keep_their_precision():
    check_window([*parameters(5, dtype=torch.float64), *parameters(5, dtype=torch.complex64)], torch.randn_like, None)


def mean_of(backend, steps, pairs, dtype=torch.float32):
    (p,) = parameters(1, dtype=dtype)
    accumulator = ak.GradAccumulator([p, p], steps, backend=backend)
    for grad, weight in pairs:
        p.grad = torch.full_like(p, grad)
        accumulator.add(weight)
    accumulator.flush()
    return p.grad.item()


def test_not_a_mean_of_means(buffer_backend):
    assert mean_of(buffer_backend, 2, [(4, 1), (0, 3)]) == 1


def test_a_short_last_window(buffer_backend):
    assert mean_of(buffer_backend, 4, [(1, 1), (1, 1)]) == 1


def test_the_running_sum_is_float32(buffer_backend):
    assert mean_of(buffer_backend, 512, [(1, 1)] * 512, torch.bfloat16) == 1


def test_a_micro_batch_without_tokens_counts_for_nothing(buffer_backend):
    assert mean_of(buffer_backend, 3, [(math.nan, 0), (2, 5), (math.nan, 0)]) == 2
    assert mean_of(buffer_backend, 1, [(math.nan, 0)]) == 0


@pytest.mark.parametrize("set_to_none", [True, False])
def test_backward_equals_one_large_batch(buffer_backend, set_to_none):
    model, unused = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)), nn.Parameter(torch.ones(2))
    accumulator = ak.GradAccumulator([*model.parameters(), unused], 3, backend=buffer_backend)
    for _ in range(2):
        x = torch.randn(10, 4)
        exact = {name: wide(p).requires_grad_() for name, p in model.named_parameters()}
        truth = torch.autograd.grad(
            torch.func.functional_call(model, exact, wide(x)).square().mean(), list(exact.values())
        )
        for part in x.split([1, 6, 3]):
            accumulator.backward(model(part).square().mean(), len(part))
        accumulator.flush()
        for p, expected in zip(model.parameters(), truth, strict=True):
            assert_close(p.grad, expected)
        assert unused.grad is None
        model.zero_grad(set_to_none)


def test_backward_frees_each_gradient_as_it_comes():
    first, last = parameters(2, 2)
    hidden, seen = first + 1, []
    hidden.register_hook(lambda _: seen.append(last.grad))
    ak.GradAccumulator([first, last], 2).backward((hidden.exp() * last).sum())
    assert seen == [None] and not last._post_accumulate_grad_hooks


@pytest.mark.needs_card("sparse tensors")
def test_sparse_gradients_stay_sparse(any_backend):
    table = nn.Embedding(6, 2, sparse=True)
    accumulator = ak.GradAccumulator(table.parameters(), 2, backend=any_backend)
    accumulator.backward(table(torch.tensor([1, 1, 4])).sum(), 3)
    accumulator.backward(table(torch.tensor([4])).sum(), 1)
    accumulator.flush()
    assert table.weight.grad.is_sparse
    assert_close(table.weight.grad, [[v, v] for v in (0, 1.5, 0, 0, 1, 0)])


def test_a_parameter_unfrozen_inside_a_window(any_backend):
    a, b = parameters(2, 2)
    accumulator = ak.GradAccumulator([a, b.requires_grad_(False)], 2, backend=any_backend)
    accumulator.backward((a + b).sum())
    accumulator.backward((a + b.requires_grad_()).sum())
    accumulator.flush()
    assert a.grad.tolist() == [1, 1] and b.grad.tolist() == [0.5, 0.5]


def test_empty_full_and_reset_windows():
    (p,) = parameters(1)
    accumulator = ak.GradAccumulator([p], 1)
    accumulator.flush()
    assert p.grad is None
    accumulator.backward(p.sum())
    p.grad = torch.ones(1)
    with pytest.raises(RuntimeError, match="window is full"):
        accumulator.add()
    accumulator.reset()
    accumulator.flush()
    assert p.grad == 1 and accumulator.count == 0


def test_an_open_window_is_saved(any_backend, tmp_path):
    (p,), (q,) = parameters(5), parameters(5)
    first, second = ak.GradAccumulator([p], 3, backend=any_backend), ak.GradAccumulator([q], 3, backend=any_backend)
    x, y = torch.randn(2, 5)
    first.backward(p @ x, 3)
    torch.save(first.state_dict(), tmp_path / "window.pt")
    second.load_state_dict(torch.load(tmp_path / "window.pt", weights_only=True))
    for accumulator, parameter in ((first, p), (second, q)):
        accumulator.backward(parameter @ y, 2)
        accumulator.flush()
    assert_same_bits(q.grad, p.grad)
    with pytest.raises(ValueError, match="other shape"):
        ak.GradAccumulator(parameters(4), 3).load_state_dict(first.state_dict())


def test_bad_arguments():
    for error, match, arguments in [
        (ValueError, "steps", (parameters(1), 0)),
        (TypeError, "steps", (parameters(1), 2.0)),
        (ValueError, "empty", ([], 2)),
        (TypeError, r"parameters\[0\]", (["weight"], 2)),
    ]:
        with pytest.raises(error, match=match):
            ak.GradAccumulator(*arguments)
    with pytest.raises(ValueError, match="weight"):
        ak.GradAccumulator(parameters(1), 2).add(-1)
