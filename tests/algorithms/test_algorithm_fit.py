import math

import pytest
import torch
from algorithm_support import StartAt, TinyLM, assert_same_weights, batches, flat, sgd
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

import agron_kernels as ak
from agron_kernels.algorithms import EMA, BaseAlgorithm, GradientAccumulation, GradientClip, GradientNoise, fit


class Recorder(BaseAlgorithm):
    """Logs each hook as (label, hook, epoch, step)."""

    def __init__(self, log, label=""):
        def recording(hook):
            def record(ctx, *args):
                self.ctx = ctx
                log.append((label, hook, ctx.epoch, ctx.step))
                return getattr(BaseAlgorithm, hook)(self, ctx, *args)

            return record

        hooks = [name for name in vars(BaseAlgorithm) if name.startswith(("on_", "compute_", "should_"))]
        vars(self).update({hook: recording(hook) for hook in hooks})


def test_the_hooks_run_in_the_order_of_the_protocol_and_of_the_list():
    log, model = [], TinyLM().eval()
    recipe = [Recorder(log, "a"), Recorder(log, "b")]
    fit(model, sgd(model), batches(2), recipe, max_steps=3)
    step = "on_step_begin", "compute_loss", "should_step", "on_before_optimizer_step", "on_step_end"
    expected = [
        ("on_train_begin", 0, 0),
        ("on_epoch_begin", 0, 0),
        *((hook, 0, i) for i in (0, 1) for hook in step),
        ("on_epoch_begin", 1, 2),
        *((hook, 1, 2) for hook in step),
        ("on_train_end", 1, 3),
    ]
    assert log == [(label, *event) for event in expected for label in "ab"]
    ctx = recipe[0].ctx
    assert ctx.get("algorithms") == ctx.get("loss_hooks") == recipe
    assert (ctx.model, ctx.max_steps, ctx.world_size, model.training) == (model, 3, 1, True)


def test_it_is_the_plain_loop():
    model, truth, data = TinyLM(), TinyLM(), batches(2)
    model.head.bias.grad = torch.ones_like(model.head.bias)  # left by something else
    optimizer = sgd(model)
    losses = fit(model, optimizer, data, [], max_steps=3, scheduler=ExponentialLR(optimizer, 0.5))
    for i, batch in enumerate([*data, data[0]]):
        (loss := truth(**batch)["loss"]).backward()
        sgd(truth, 0.5 ** (i + 1)).step()
        truth.zero_grad()
        assert losses[i] == loss.item()
    assert_same_weights(model, truth, atol=0)


def test_a_veto_keeps_the_gradients():
    class EveryOther(BaseAlgorithm):
        due = True

        def should_step(self, ctx):
            self.due = not self.due
            return self.due

    model, truth, data = TinyLM(), TinyLM(), batches(2)
    losses = fit(model, sgd(model), data, [EveryOther()], max_steps=1)
    (total := sum(truth(**batch)["loss"] for batch in data)).backward()
    sgd(truth).step()
    assert_same_weights(model, truth)
    assert losses == [pytest.approx(total.item() / 2)]


def test_an_empty_pass_ends_the_run_and_no_batch_is_taken_in_vain():
    model, stream = TinyLM(), iter(batches(5))
    assert len(fit(model, sgd(model), stream, [], max_steps=2)) == 2
    assert len(fit(model, sgd(model), stream, [GradientAccumulation(2)], max_steps=9)) == 1
    assert fit(model, sgd(model), [], [], max_steps=9) == fit(model, sgd(model), batches(1), [], max_steps=0) == []


def test_a_dataset_is_batched_in_order_without_touching_the_generator():
    model, truth, data = TinyLM(), TinyLM(), batches(3)
    dataset = [{key: rows[i] for key, rows in batch.items()} for batch in data for i in range(2)]
    before = torch.get_rng_state()
    losses = fit(model, sgd(model), dataset, [], max_steps=4, batch_size=2)
    assert torch.equal(torch.get_rng_state(), before)
    assert losses == fit(truth, sgd(truth), data, [], max_steps=4)


def test_an_algorithm_can_set_the_step_from_which_a_run_goes_on():
    model = TinyLM()
    assert len(fit(model, sgd(model), batches(1), [StartAt(7)], max_steps=9)) == 2


@pytest.mark.parametrize("gain", [math.nan, math.inf])
@pytest.mark.parametrize("stabilised", [False, True])
def test_a_non_finite_gradient_skips_the_step_and_is_reported(gain, stabilised):
    def run(data):
        torch.manual_seed(0)
        model, ema, recorder = TinyLM(), EMA(0.5), Recorder([])
        optimizer = torch.optim.AdamW(model.parameters())
        recipe = [GradientAccumulation(2), GradientClip(clip_values=0.01), GradientNoise()] if stabilised else []
        scheduler = ExponentialLR(optimizer, 0.5)
        losses = fit(model, optimizer, data, [*recipe, ema, recorder], max_steps=3, scheduler=scheduler)
        return losses, flat([*model.parameters(), *ema.shadow.values()]).tolist(), recorder.ctx.get("skipped_steps")

    data = batches(6)
    with pytest.warns(UserWarning, match="skipped an optimizer step with a non-finite gradient"):
        *spoilt, skipped = run([*data[:2], *[data[0] | {"gain": gain}] * 2, *data[2:]])
    assert (*spoilt, None) == run(data) and skipped == (1 if stabilised else 2)


def test_a_diverged_run_ends_with_an_error_and_is_wound_up():
    model, log = TinyLM(), []
    with pytest.raises(RuntimeError, match="100 times in a row"), pytest.warns(UserWarning, match="skipped"):
        fit(model, sgd(model), [batches(1)[0] | {"gain": math.nan}], [Recorder(log)], max_steps=1)
    assert_same_weights(model, TinyLM(), atol=0)
    assert log[-1][1] == "on_train_end"


def test_a_model_that_returns_no_loss_is_refused():
    model = TinyLM()
    with pytest.raises(ValueError, match="neither a loss nor a gradient"):
        fit(model, sgd(model), [{"input_ids": batches(1)[0]["input_ids"]}], ["z_loss"], max_steps=1)


@pytest.mark.parametrize(("name", "moved"), [("gradient_clip", 1.0), ("sam", 1000 * 1.05)])
def test_a_stepped_parameter_outside_the_model_is_clipped_and_moved_uphill(name, moved):
    model, outside = torch.nn.Module(), torch.nn.Parameter(torch.ones(()))
    model.forward = lambda: {"loss": 500 * outside**2}
    fit(model, torch.optim.SGD([outside], 1.0), [{}], [name], max_steps=1)
    assert 1 - outside.item() == pytest.approx(moved, rel=1e-5)


def test_a_gradient_outside_the_model_which_may_differ_between_ranks_does_not_change_the_models_clip():
    model, outside = torch.nn.Linear(1, 1, bias=False), torch.nn.Parameter(torch.zeros(()))
    model.forward, start = lambda: {"loss": 3 * model.weight.sum() + 100 * outside}, model.weight.item()
    fit(model, torch.optim.SGD([model.weight, outside], 1.0), [{}], ["gradient_clip"], max_steps=1)
    assert [start - model.weight.item(), -outside.item()] == pytest.approx([1, 1], rel=1e-5)


def test_a_clip_that_would_hide_spikes_from_the_optimizers_skip_is_refused():
    optimizer = ak.SGD((model := TinyLM()).parameters(), 1.0, skip=ak.SpikeSkip())
    with pytest.raises(ValueError, match="gradient_clip would hide spikes"):
        fit(model, optimizer, batches(1), ["gradient_clip"], max_steps=1)
    assert all(map(torch.equal, model.parameters(), TinyLM().parameters()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"algorithms": [GradientAccumulation(), GradientAccumulation()]}, "only one algorithm may drive"),
        ({"algorithms": ["ema", GradientClip]}, r"algorithms\[1\]"),
        ({"max_steps": -1}, "max_steps"),
        ({"batch_size": 0}, "batch_size"),
        ({"collate_fn": list}, "collate_fn needs batch_size"),
        ({"data": batches(1)[0]}, "iterable of batches"),
        ({"data": [(1, 2)]}, "a batch must be a dict"),
        ({"optimizer": "adamw"}, "optimizer"),
        ({"scheduler": ReduceLROnPlateau(sgd(TinyLM()))}, "scheduler"),
    ],
)
def test_a_bad_argument_is_refused_before_any_step(arguments, message):
    model = TinyLM()
    with pytest.raises((TypeError, ValueError), match=message):
        fit(model, **{"optimizer": sgd(model), "data": batches(1), "algorithms": [], "max_steps": 1} | arguments)
    assert_same_weights(model, TinyLM(), atol=0)


def test_a_bad_batch_stays_out_of_batch_norm():
    class Model(torch.nn.BatchNorm1d):
        def forward(self, x):
            return {"loss": super().forward(x).square().sum()}

    model, good = Model(1, momentum=0.5), torch.tensor([[1.0], [3.0]])
    with pytest.warns(UserWarning, match="skipped an optimizer step"):
        fit(model, torch.optim.SGD(model.parameters(), 0.1), [{"x": good / 0}, {"x": good}], [], max_steps=1)
    assert model.running_mean.item() == 1.0
