import math

import pytest
import torch
from algorithm_support import flat, through_a_file
from torch import nn

from agron_kernels.algorithms import AlgorithmContext, BaseAlgorithm, GradientClip, GradientNoise
from agron_kernels.clip import _ops

GRADIENT = torch.linspace(-1, 2, 6000)


def step(recipe, gradient=GRADIENT, at=0):
    """The gradient after the hooks of one optimizer step. The first parameter has none."""
    model = nn.ParameterList(torch.zeros(size) for size in (3, 1000, 5000))
    for p, part in zip(model[1:], gradient.split([1000, 5000]), strict=True):
        p.grad = part.to(p.device, copy=True)
    ctx = AlgorithmContext(model, step=at, extra={"algorithms": recipe})
    for hook in ("on_train_begin", "on_before_optimizer_step"):
        for algorithm in recipe:
            getattr(algorithm, hook)(ctx)
    assert model[0].grad is None
    return flat(p.grad for p in model[1:]).cpu()


def noise(algorithm, at=0):
    return step([algorithm], torch.zeros(6000), at)


def correlation(a, b):
    return abs(float(torch.corrcoef(torch.stack([a, b]))[0, 1]))


@pytest.fixture
def calls(monkeypatch):
    """The calls of the op that clips and adds noise."""
    seen, clip_ = [], _ops.clip_
    monkeypatch.setattr(_ops, "clip_", lambda *args: seen.append(args) or clip_(*args))
    return seen


@pytest.mark.parametrize(
    ("max_norm", "norm_type", "clip_values"), [(1, 2, 0), (1e3, 2, -1), (50, 2, 0.5), (1e3, 2, 0.5), (1, math.inf, 0)]
)
def test_the_norm_is_clipped_and_then_the_values(any_backend, max_norm, norm_type, clip_values):
    truth = GRADIENT.double()
    truth = truth * min(1, max_norm / (truth.norm(norm_type) + 1e-6))
    truth = truth.clamp(-clip_values, clip_values) if clip_values > 0 else truth
    clipped = step([GradientClip(max_norm, norm_type, clip_values, backend=any_backend)])
    torch.testing.assert_close(clipped, truth.float())


def test_the_clip_leaves_the_norm_in_the_context():
    ctx = AlgorithmContext(nn.ParameterList([torch.zeros(2)]))
    ctx.model[0].grad = torch.tensor([3.0, 4.0])
    GradientClip().on_before_optimizer_step(ctx)
    assert ctx.get("grad_norm") == 5


@pytest.mark.filterwarnings("error")
def test_a_model_without_gradients_is_left_alone(calls):
    for algorithm in (GradientClip(), GradientNoise()):
        algorithm.on_before_optimizer_step(AlgorithmContext(nn.Linear(2, 2)))
    assert not calls


def test_the_noise_is_gaussian_and_new_on_each_step(any_backend):
    algorithm = GradientNoise(0.5, backend=any_backend)
    first, second = noise(algorithm), noise(algorithm)
    assert abs(first.mean()) < 0.03 and abs(first.std() - 0.5) < 0.02
    assert abs((first.abs() < 0.5).float().mean() - math.erf(0.5**0.5)) < 0.03
    assert correlation(first, second) < 0.06 and correlation(first[:1000], first[1000:2000]) < 0.13


@pytest.mark.parametrize("sigma", [0, -1])
def test_noise_that_is_off_changes_and_draws_nothing(sigma):
    before = torch.get_rng_state()
    assert torch.equal(step([GradientClip(1e3), GradientNoise(sigma)]), GRADIENT)
    assert torch.equal(torch.get_rng_state(), before)


def test_noise_straight_after_the_clip_is_one_op_with_the_same_result(any_backend, calls):
    def two_steps(*between):
        torch.manual_seed(0)
        recipe = [GradientClip(backend=any_backend), *between, GradientNoise(0.1, backend=any_backend)]
        return step(recipe), step(recipe)

    fused = two_steps()
    assert len(calls) == 2
    torch.testing.assert_close(fused, two_steps(BaseAlgorithm()))
    assert len(calls) == 2 + 4
    assert abs((fused[1] - GRADIENT / GRADIENT.norm()).std() - 0.1) < 0.005


def test_noise_listed_before_the_clip_is_clipped():
    assert step([GradientNoise(1.0), GradientClip()]).norm() == pytest.approx(1)


def test_a_subclass_that_decides_about_its_noise_is_not_fused():
    class Never(GradientNoise):
        def on_before_optimizer_step(self, ctx):
            pass

    assert torch.equal(step([GradientClip(1e3), Never(1.0)]), GRADIENT)


def test_a_resumed_run_continues_the_stream_whatever_its_seed():
    algorithm, resumed = GradientNoise(), GradientNoise()
    noise(algorithm)
    resumed.load_state_dict(through_a_file(algorithm.state_dict()))
    torch.manual_seed(5)
    assert torch.equal(noise(resumed, at=1), noise(algorithm, at=1))


def test_a_run_resumed_from_agrons_empty_state_does_not_repeat_step_0():
    algorithm, resumed = GradientNoise(), GradientNoise()
    first, second = noise(algorithm), noise(algorithm, at=1)
    resumed.load_state_dict({})
    torch.manual_seed(0)  # as Agron does at the start of every run
    assert torch.equal(noise(resumed, at=1), second) and correlation(first, second) < 0.06
