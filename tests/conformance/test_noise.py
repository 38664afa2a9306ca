import math

import oracle
import pytest
import torch
from layouts import LAYOUTS, SIZES, Guarded
from oracle import assert_close, assert_same_bits, seeded, wide, with_grads

import agron_kernels as ak
from agron_kernels._backends.protocol import Adjustment, Noise
from agron_kernels._core import tensor_lists


def assert_noise(actual, expected, std=1.0):
    """To 1e-3 of `std`, besides the rounding on store."""
    torch.testing.assert_close(wide(actual), expected, rtol=oracle.TOLERANCE[actual.dtype], atol=1e-3 * std)


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_the_oracle_gives_the_known_answers_of_random123(counter, key, expected):
    assert [int(word) for word in oracle.philox(counter, key)] == expected


def test_the_stream_at_every_tile_edge(backend, dtype):
    guarded = [Guarded(torch.zeros(size, dtype=dtype), offset=size % 3) for size in [*SIZES, 65536 + 300]]
    generator, key = seeded()
    ak.add_grad_noise_(with_grads(*(g.tensor for g in guarded)), 0.5, generator=generator, backend=backend)
    for position, g in enumerate(guarded):
        assert_noise(g.tensor, 0.5 * oracle.normals(key, position, g.tensor.shape), 0.5)
        g.assert_intact()


def test_noise_follows_position_and_logical_index(backend):
    grads = [None, *(Guarded(torch.zeros(3, 4, 5), **layout).tensor for layout in LAYOUTS.values())]
    generator, key = seeded()
    ak.add_grad_noise_(with_grads(*grads, grads[1]), torch.tensor(1.0), generator=generator, backend=backend)
    for position, grad in enumerate(grads[1:], 1):
        assert_noise(grad, oracle.normals(key, position, grad.shape))


@pytest.mark.parametrize("start", [1, 6, 2**34 - 301])
def test_a_shard_starts_anywhere_in_the_stream(backend, start):
    grad = torch.zeros(5000)
    plan = tensor_lists.plan([[grad]], tensor_lists.Signature(("{}",), (True,), row_major=True), backend)
    noise = Noise(1.0, key=2**62 + 5, step=7, first_position=3, starts=[start])
    plan.update("scale_noise_", Adjustment(noise=noise))
    assert_noise(grad, oracle.normals(2**62 + 5, 3, grad.shape, count=7, start=start))


def test_the_clip_adds_the_same_noise_after_clipping(backend):
    grad = 10 * torch.randn(1000)
    (clipped,), (generator, key) = oracle.clipped([grad], 1.0, clip_value=0.05), seeded()
    ak.clip_grad_norm_(with_grads(grad), 1.0, clip_value=0.05, noise_std=0.01, generator=generator, backend=backend)
    assert_noise(grad, clipped + 0.01 * oracle.normals(key, 0, grad.shape), 0.01)


def test_tensors_and_calls_are_independent_normals(any_backend):
    draws = torch.zeros(4, 65536)
    for call in draws.split(2):
        ak.add_grad_noise_(with_grads(*call), 1.0, backend=any_backend)
    assert (torch.corrcoef(draws) - torch.eye(4)).abs().max() < 0.02
    ordered = wide(draws).flatten().sort().values
    ranks = torch.linspace(0, 1, len(ordered), dtype=torch.float64, device="cpu")
    assert (torch.special.ndtr(ordered) - ranks).abs().max() < 2 / math.sqrt(len(ordered))  # Kolmogorov-Smirnov


def test_manual_seed_repeats_a_run(any_backend):
    draws = torch.zeros(2, 100)
    for draw in draws:
        torch.manual_seed(3)
        ak.add_grad_noise_(with_grads(draw), 1.0, backend=any_backend)
    assert draws.all()
    assert_same_bits(*draws)


def test_no_noise_draws_no_key(any_backend):
    grad, generator = torch.ones(3), torch.Generator()
    state = generator.get_state()
    ak.add_grad_noise_(with_grads(grad), 0.0, generator=generator, backend=any_backend)
    assert_close(grad, [1, 1, 1], 0)
    assert torch.equal(generator.get_state(), state)


def test_noise_keeps_a_nan(backend):
    grad = torch.tensor([math.nan, math.inf])
    ak.add_grad_noise_(with_grads(grad), 1.0, backend=backend)
    assert_close(grad, [math.nan, math.inf])
