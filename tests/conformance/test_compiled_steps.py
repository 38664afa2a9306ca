"""`torch.compile` around an optimizer's step, an accumulator or a whole `TrainStep` changes no result."""

import pytest
import torch
from optimizer_support import Linear, assert_all_same, everything

import agron_kernels as ak


def optimizer_step(model, optimizer, backend):
    def run(*grads):
        model(*grads).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run


def accumulated_step(model, optimizer, backend):
    accumulator = ak.GradAccumulator(model.parameters(), 2, backend=backend)

    def run(*grads):
        accumulator.backward(model(*grads))
        model(*grads).backward()
        accumulator.add(2.0)
        accumulator.flush()
        optimizer.step()
        optimizer.zero_grad()

    return run


def train_step(model, optimizer, backend):
    step = ak.TrainStep(model, optimizer, accumulate=2, loss_scale=ak.LossScale(), backend=backend)
    return lambda *grads: (step(*grads), step(*grads), step(*grads), step.flush())


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "after an eager step"])
@pytest.mark.parametrize("loop", [optimizer_step, accumulated_step, train_step])
def test_a_compiled_loop_equals_the_eager_one(loop, warm, any_backend):
    def train(wrap):
        torch.manual_seed(0)
        model = Linear(torch.randn(3, 4), torch.randn(5))
        model.register_buffer("running_mean", torch.zeros(3))
        options = {"max_norm": 1.0, "clip": ak.AdaGC(warmup_steps=1), "ema": ak.EMA(model, backend=any_backend)}
        optimizer = ak.AdamW(model.parameters(), 0.1, backend=any_backend, **options)
        run = loop(model, optimizer, any_backend)
        for function in [run] * warm + [wrap(run)] * 2:
            function(*map(torch.randn_like, model.weights))
        return everything(optimizer)

    torch.compiler.reset()
    assert_all_same(train(lambda run: torch.compile(run, backend="aot_eager")), train(lambda run: run))
