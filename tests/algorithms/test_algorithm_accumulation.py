from types import SimpleNamespace

import pytest
import torch
from algorithm_support import TinyLM, assert_same_weights, batches, flat, joined, sgd
from torch import nn

from agron_kernels.algorithms import AlgorithmContext, BaseAlgorithm, GradientAccumulation, fit


class Weighted(nn.Module):
    """The gradient is `x`."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.w = nn.Parameter(torch.ones((), dtype=dtype))

    def forward(self, x, **_):
        return SimpleNamespace(loss=None if x is None else self.w * x)


def feed(algorithm, ctx, values):
    return [algorithm.train_step(ctx, {"x": x}) for x in values]


@pytest.mark.parametrize(("steps", "window"), [(3, 3), (1, 1), (0, 1)])
def test_it_steps_on_the_mean_of_the_micro_batches(any_backend, steps, window):
    model, truth, data = TinyLM(), TinyLM(), batches(2 * window)
    losses = fit(model, sgd(model), data, [GradientAccumulation(steps, backend=any_backend)], max_steps=2)
    for i, optimizer in enumerate([sgd(truth)] * 2):
        (loss := sum(truth(**batch)["loss"] for batch in data[i * window :][:window]) / window).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert losses[i] == pytest.approx(loss.item(), rel=1e-6)
    assert_same_weights(model, truth)


def test_token_weights_make_a_window_one_large_batch(any_backend):
    model, truth, data = TinyLM(), TinyLM(), batches(4)
    data[1]["labels"][:, 1:] = -100  # its mean loss is NaN, and has no weight
    fit(model, sgd(model), data, [GradientAccumulation(4, weight_by_tokens=True, backend=any_backend)], max_steps=1)
    truth(**joined(data))["loss"].backward()
    sgd(truth).step()
    assert_same_weights(model, truth)


@pytest.mark.parametrize(
    ("attributes", "key", "shape", "count"),
    [
        ({}, "labels", (2, 3), 4),
        ({}, "labels", (5,), 5),
        ({}, "shift_labels", (2, 3), 6),
        ({"loss_type": "ForMaskedLM"}, "labels", (2, 3), 6),
        ({"config": SimpleNamespace(is_encoder_decoder=True)}, "labels", (2, 3), 6),
    ],
)
def test_the_tokens_counted_are_those_that_the_model_predicts(attributes, key, shape, count):
    algorithm, ctx = GradientAccumulation(2, weight_by_tokens=True), AlgorithmContext(Weighted())
    vars(ctx.model).update(attributes)
    algorithm.train_step(ctx, {"x": 1.0, "labels": torch.tensor([0, -100])})
    algorithm.train_step(ctx, {"x": 0.0, key: torch.zeros(shape, dtype=torch.long)})
    assert ctx.model.w.grad == pytest.approx(1 / (1 + count))


def test_token_weights_need_labels():
    with pytest.raises(TypeError, match=r"weight_by_tokens.*labels"):
        feed(GradientAccumulation(weight_by_tokens=True), AlgorithmContext(Weighted()), [1.0])


def test_it_returns_the_undivided_loss_and_counts_in_the_context():
    algorithm, ctx = GradientAccumulation(3), AlgorithmContext(Weighted())
    seen = [(feed(algorithm, ctx, [6.0])[0], ctx.get("accum_step"), algorithm.should_step(ctx)) for _ in range(4)]
    assert seen == [(6, 1, False), (6, 2, False), (6, 0, True), (6, 1, False)]


def test_16_bit_gradients_are_summed_in_float32():
    ctx = AlgorithmContext(Weighted(torch.bfloat16))
    feed(GradientAccumulation(512), ctx, [1.0] * 512)
    assert ctx.model.w.grad == 1  # a bfloat16 sum stops at 0.5


def test_a_micro_batch_without_a_loss_counts_as_0():
    ctx = AlgorithmContext(Weighted())
    assert feed(GradientAccumulation(2), ctx, [4.0, None]) == [4, None]
    assert ctx.model.w.grad == 2


def test_the_mean_of_a_vetoed_window_is_added_to_the_next():
    ctx = AlgorithmContext(Weighted())
    feed(GradientAccumulation(2), ctx, [1.0, 3.0, 10.0, 30.0, 100.0, 300.0])
    assert ctx.model.w.grad == 222


@pytest.mark.parametrize("boundary", ["on_train_end", "on_train_begin"])
def test_a_partial_window_does_not_leak_into_the_next_run(boundary):
    algorithm, ctx = GradientAccumulation(2), AlgorithmContext(Weighted())
    feed(algorithm, ctx, [100.0])
    getattr(algorithm, boundary)(ctx)
    assert ctx.get("accum_step") == 0 and ctx.model.w.grad is None
    feed(algorithm, ctx, [1.0, 3.0])
    assert ctx.model.w.grad == 2


def test_a_change_of_steps_holds_from_the_next_window():
    algorithm, ctx = GradientAccumulation(3), AlgorithmContext(Weighted())
    feed(algorithm, ctx, [3.0, 3.0])
    algorithm.steps = 1
    feed(algorithm, ctx, [6.0, 10.0])
    assert ctx.model.w.grad == 4 + 10


def test_a_parameter_of_a_loss_hook_gets_the_mean_too():
    class Learned(BaseAlgorithm):
        offset = nn.Parameter(torch.zeros(()))

        def compute_loss(self, ctx, batch, outputs, loss):
            return loss + self.offset

    model = Weighted()
    optimizer = torch.optim.SGD([model.w, Learned.offset], 1.0)
    fit(model, optimizer, [{"x": 3.0}], [Learned(), GradientAccumulation(4)], max_steps=1)
    assert flat([model.w, Learned.offset]).tolist() == [-2, -1]
