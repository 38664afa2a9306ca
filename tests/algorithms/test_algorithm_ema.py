import pytest
import torch
from algorithm_support import TinyLM, assert_same_weights, batches, sgd, through_a_file
from torch import nn

import agron_kernels as ak
from agron_kernels.algorithms import EMA, AlgorithmContext, BaseAlgorithm, fit


def scalar_model(value=1.0, dtype=torch.float32):
    model = nn.Module()
    model.w = nn.Parameter(torch.full((1,), value, dtype=dtype))
    model.register_buffer("seen", torch.zeros((), dtype=torch.int64))
    model.register_buffer("cache", torch.zeros(2), persistent=False)
    return model


def run(ema, model, weights, start=0):
    """One run, in which the optimizer steps leave these weights."""
    ctx = AlgorithmContext(model, step=start)
    ema.on_train_begin(ctx)
    for ctx.step, weight in enumerate(weights, start):
        nn.init.constant_(model.w, weight)
        model.seen += 1
        ema.on_step_end(ctx, None)
    ema.on_train_end(ctx)
    return ema


@pytest.mark.parametrize(("warmup_steps", "start"), [(0, 0), (5, 0), (5, 7)])
def test_it_follows_the_formula(any_backend, warmup_steps, start):
    weights, truth = [2.0, -1.0, 5.0, 0.5], 1.0
    for t, weight in enumerate(weights, start + 1):
        decay = min(0.55, (1 + t) / (10 + t)) if warmup_steps else 0.55
        truth = decay * truth + (1 - decay) * weight
    ema = run(EMA(0.55, warmup_steps, backend=any_backend), scalar_model(), weights, start)
    assert list(ema.shadow) == ["w"] and ema.shadow["w"].item() == pytest.approx(truth, rel=1e-6)


def test_the_average_of_a_bfloat16_model_moves():
    ema = run(EMA(0.999), scalar_model(dtype=torch.bfloat16), [2.0] * 300)
    assert ema.shadow["w"].item() == pytest.approx(2 - 0.999**300, rel=1e-5)


def test_buffers_are_copied():
    assert run(EMA(use_buffers=True), scalar_model(), [2.0] * 3).shadow["seen"] == 3


def test_a_loaded_state_survives_the_start_of_one_run():
    ema, state = EMA(0.5), through_a_file(run(EMA(0.5), scalar_model(), [9.0]).state_dict())
    ema.load_state_dict(state)
    assert run(ema, scalar_model(), [7.0]).shadow["w"] == 6
    assert run(ema, scalar_model(), [7.0]).shadow["w"] == 4  # a new run from step 0
    ema.load_state_dict(state)
    assert run(ema, scalar_model(), [7.0]).shadow["w"] == 6
    assert run(ema, scalar_model(), [8.0], start=1).shadow["w"] == 7  # the same run goes on
    assert state["shadow"]["w"] == 5


def test_agrons_state_loads_with_its_prefixes_dtype_and_extra_buffers():
    model, ema = nn.DataParallel(scalar_model()), EMA(use_buffers=True)
    shadow = {"module.w": torch.tensor([3.0]).bfloat16(), "module.seen": torch.tensor(4), "module.cache": torch.ones(2)}
    ema.load_state_dict({"shadow": shadow})
    ema.on_train_begin(AlgorithmContext(model))
    torch.testing.assert_close(ema.shadow, {"w": torch.tensor([3.0]), "seen": torch.tensor(4)}, check_device=False)


def test_a_state_saved_before_any_run_starts_a_new_average():
    ema = EMA(0.5)
    ema.load_state_dict({"shadow": {}})
    assert run(ema, scalar_model(), [3.0]).shadow["w"] == 2


def test_a_state_of_another_model_is_refused():
    state, running, waiting = {"shadow": {"v": torch.ones(1)}}, run(EMA(0.5), scalar_model(), [3.0]), EMA()
    with pytest.raises(ValueError, match="missing: w; unexpected: v"):
        running.load_state_dict(state)
    assert running.shadow["w"] == 2
    waiting.load_state_dict(state)
    with pytest.raises(ValueError, match="missing: w"):
        run(waiting, scalar_model(), [])
    with pytest.raises(TypeError, match="shadow"):
        waiting.load_state_dict({})


def test_apply_shadow_twice_keeps_the_live_weights(dtype):
    model, ema = TinyLM().to(dtype), EMA(0.5)
    fit(model, sgd(model), batches(2), [ema], max_steps=2)
    live = TinyLM().to(dtype)
    live.load_state_dict(model.state_dict())
    for _ in range(2):
        ema.apply_shadow(model)
        assert torch.equal(model.head.weight, ema.shadow["head.weight"].to(dtype))
        assert not torch.equal(model.head.weight, live.head.weight)
    for _ in range(2):
        ema.restore(model)
        assert_same_weights(model, live, atol=0)


def test_a_loaded_average_can_be_applied_to_models_without_a_run():
    ema, first, second = EMA(), scalar_model(1.0), scalar_model(2.0)
    with pytest.raises(RuntimeError, match="no average yet"):
        ema.apply_shadow(first)
    ema.load_state_dict({"shadow": {"w": torch.tensor([5.0])}})
    ema.apply_shadow(first)
    ema.apply_shadow(second)
    ema.restore(first)
    assert (first.w, second.w) == (1, 5)
    ema.restore(second)
    assert second.w == 2


def test_it_follows_the_trained_model_after_it_was_applied_to_another():
    ema, ctx = EMA(0.5), AlgorithmContext(scalar_model(3.0))
    ema.load_state_dict({"shadow": {"w": torch.tensor([5.0])}})
    ema.apply_shadow(scalar_model())
    ema.on_step_end(ctx, None)
    assert ema.shadow["w"] == 4


@pytest.mark.parametrize("hook", [None, "on_epoch_begin", "should_step", "on_step_end"])
def test_training_a_model_that_holds_the_averages_is_refused_and_loses_nothing(hook):
    def apply(*_):
        live.load_state_dict(model.state_dict())
        ema.apply_shadow(model)
        return True

    model, live, ema, other = TinyLM(), TinyLM(), EMA(0.5), BaseAlgorithm()
    fit(model, sgd(model), batches(2), [ema], max_steps=2)
    setattr(other, hook, apply) if hook else apply()
    with pytest.raises(RuntimeError, match=r"call restore\(model\)"):
        fit(model, sgd(model), batches(2), [ema, other], max_steps=2)
    torch.testing.assert_close(dict(model.named_parameters()), ema.shadow, rtol=0, atol=0)
    ema.restore(model)
    assert_same_weights(model, live, atol=0)


def test_it_cannot_be_listed_twice():
    with pytest.raises(ValueError, match="twice"):
        fit(model := TinyLM(), sgd(model), batches(1), [EMA()] * 2, max_steps=1)


def test_a_step_that_the_optimizers_guard_skips_advances_nothing():
    def trained(data):
        optimizer = ak.SGD((model := TinyLM()).parameters(), 0.5, skip=lambda norm: norm > 100)
        losses = fit(model, optimizer, data, [ema := EMA(0.5)], max_steps=3)
        return losses, [average.tolist() for average in ema.shadow.values()]

    data = batches(3)
    with pytest.warns(UserWarning, match="skipped an optimizer step with a spike"):
        assert trained([data[0], data[0] | {"gain": 1e4}, *data[1:]]) == trained(data)


def test_restore_says_that_it_has_undone_a_resize():
    ema = run(EMA(0.5), model := scalar_model(), [3.0])
    ema.apply_shadow(model)
    model.w.data = torch.zeros(2)
    with pytest.raises(RuntimeError, match="w changed shape"):
        ema.restore(model)
    assert model.w.tolist() == [3]
