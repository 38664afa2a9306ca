"""What FusedTrainer scores, keeps and saves are the same weights."""

import pytest
import torch
from algorithms.algorithm_support import assert_same_weights
from test_fused_trainer import SAVING, Trainer, Watch, logged, make, trained, weights  # noqa: F401
from transformers_support import tiny, transformers, with_lora

import agron_kernels as ak
from agron_kernels.integrations import _trainer_state

# ruff: noqa: F811
both_steps = pytest.mark.parametrize("fused", [False, True], ids=["stock step", "fused step"])
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
BEST |= SAVING | {"eval_strategy": "steps", "eval_steps": 2}


class Start(transformers.TrainerCallback):
    def on_train_begin(self, *_, model, **__):
        self.weights = weights(model)


@both_steps
def test_the_best_model_is_the_one_that_earned_the_metric(make, fused, tmp_path):
    watch, start = Watch(), Start()
    ours = trained(make(args=BEST, ema_decay=0.5, fused_optimizer=fused, callbacks=[watch, start]))
    assert ours.state.best_global_step == 2
    torch.testing.assert_close((weights(ours.model), ours.ema.shadow), (watch.average(range(2)),) * 2)
    ours.save_model(str(tmp_path / "best"))
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "best")
    for trainer in (ours, make(Trainer, saved)):
        assert trainer.evaluate()["eval_loss"] == pytest.approx(ours.state.best_metric, rel=1e-5)

    live = watch.weights[1]
    ours.train()
    torch.testing.assert_close(start.weights, live, rtol=0, atol=0)
    ours.model.load_state_dict(tiny().state_dict())
    ours.train()
    torch.testing.assert_close(start.weights, weights(tiny()), rtol=0, atol=0)


def test_a_best_checkpoint_without_an_average_keeps_its_own_weights(make, tmp_path):
    stock = trained(make(Trainer, args=BEST))
    ours = trained(make(args=BEST, ema_decay=0.0), str(tmp_path / "checkpoint-2"))
    assert ours.state.best_global_step == 2
    assert_same_weights(ours.model, stock.model, atol=0)
    assert ours.evaluate()["eval_loss"] == pytest.approx(ours.state.best_metric, rel=1e-5)


@both_steps
def test_weights_that_are_loaded_after_training_are_the_ones_evaluated_and_saved(make, fused, tmp_path):
    ours = trained(make(ema_decay=0.5, fused_optimizer=fused))
    averaged, live = ours.evaluate()["eval_loss"], weights(ours.model)
    ours.model.load_state_dict(tiny().state_dict())
    with pytest.raises(ValueError, match="No valid checkpoint"):
        ours.train(True)
    assert ours.evaluate()["eval_loss"] == pytest.approx(make(Trainer).evaluate()["eval_loss"], rel=1e-5)
    ours.save_model(str(tmp_path / "other"))
    assert not list((tmp_path / "other").glob("*ema*")) and not list((tmp_path / "other").glob("agron*"))
    ours.model.load_state_dict(live)
    assert ours.evaluate()["eval_loss"] == averaged


def test_save_model_writes_the_average_as_a_model_but_a_checkpoint_does_not(make, tmp_path):
    ours = trained(make(model=tiny("gpt2"), args=SAVING, ema_decay=0.5))
    live = weights(ours.model)
    ours.save_model()
    found = [weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)) for name in ("", "ema")]
    torch.testing.assert_close([*found, weights(ours.model)], [live, ours.ema.shadow, live], rtol=0, atol=0)
    assert not list(tmp_path.glob("checkpoint-*/ema"))


def test_under_peft_the_average_is_an_adapter_that_a_resumed_run_leaves_alone(make, tmp_path):
    peft = pytest.importorskip("peft")
    ours = trained(make(model=with_lora(tiny(), "q_proj"), ema_decay=0.5))
    ours.save_model()
    ours.save_state()
    loaded = weights(peft.PeftModel.from_pretrained(tiny(), tmp_path / "ema"))
    torch.testing.assert_close({name: loaded[name] for name in ours.ema.shadow}, ours.ema.shadow, rtol=0, atol=0)
    resumed = trained(make(model=with_lora(tiny(), "q_proj"), args={"max_steps": 4}, ema_decay=0.5), str(tmp_path))
    assert list(resumed.model.peft_config) == ["default"] and resumed.ema.num_updates == 4


@pytest.mark.parametrize("noise_std", [0.0, 0.1])
def test_a_saved_model_that_is_overwritten_has_the_earlier_average_moved_aside(make, tmp_path, noise_std):
    (first := trained(make(ema_decay=0.5))).save_model(final := str(tmp_path / "final"))
    second = trained(make(noise_std=noise_std))
    with pytest.warns(match="agron_kernels.pt and ema may not fit these weights"):
        second.save_model(final)
    second.save_model(final)
    (aside,) = (tmp_path / "final").glob("_earlier-*")
    assert not (tmp_path / "final" / "ema").exists() and _trainer_state.load(final)["ema"] is None
    kept = transformers.AutoModelForCausalLM.from_pretrained(aside / "ema")
    torch.testing.assert_close(weights(kept), first.ema.shadow, rtol=0, atol=0)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_schedule_free_optimizer_keeps_its_average_in_evaluation_mode(make, tmp_path, by_hand):
    pytest.importorskip("schedulefree")
    ours = trained(make(args={"optim": "schedule_free_adamw", "learning_rate": 0.01}, ema_decay=0.5))
    if by_hand:
        ours.optimizer.eval()
    first = ours.evaluate()["eval_loss"]
    ours.save_model()
    average = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ema")
    assert ours.evaluate()["eval_loss"] == first == pytest.approx(make(Trainer, average).evaluate()["eval_loss"])


def test_a_checkpoint_that_is_overwritten_keeps_no_average_of_the_earlier_run(make, tmp_path):
    make(args=SAVING, ema_decay=0.5).train()
    make(args=SAVING).train()
    assert trained(make(args=SAVING, ema_decay=0.5), str(tmp_path / "checkpoint-2")).ema.num_updates == 2


@both_steps
@pytest.mark.parametrize("options", [{"warmup": "debias"}, {"update_every": 2}, {"start_after": 1, "buffers": "copy"}])
def test_the_options_reach_the_average(make, fused, options):
    model, watch = tiny(), Watch()
    model.register_buffer("count", torch.ones(1))
    ours = trained(make(model=model, ema_decay=0.5, ema_options=options, fused_optimizer=fused, callbacks=[watch]))
    truth = ak.EMA(model := tiny(), 0.5, **options)
    for step in watch.weights:
        model.load_state_dict(step)
        truth.update()
    torch.testing.assert_close(
        ours.ema.shadow, truth.shadow | ({"count": torch.ones(1)} if "buffers" in options else {})
    )


def test_an_average_on_another_device_moves_after_the_fused_step(make, monkeypatch):
    monkeypatch.setattr("agron_kernels.integrations._trainer_step.is_beside_model", lambda _: False)
    ours = trained(
        make(ema_decay=0.5, ema_options={"device": "cpu"}, fused_optimizer=True, callbacks=[watch := Watch()])
    )
    assert ours.optimizer.optimizer.ema is None
    torch.testing.assert_close(ours.ema.shadow, watch.average(range(3)))


@both_steps
def test_a_parameter_that_is_unfrozen_in_mid_run_is_averaged_from_then_on(make, fused):
    class Unfreeze(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **_):
            if state.global_step == 1:
                optimizer.param_groups[0]["params"].append(model.lm_head.weight.requires_grad_())

    model, watch = tiny(), Watch()
    model.lm_head.requires_grad_(False)
    ours = trained(make(model=model, ema_decay=0.5, fused_optimizer=fused, callbacks=[Unfreeze(), watch]))
    first, *_, last = (step["lm_head.weight"] for step in watch.weights)
    assert 0 < (ours.ema.shadow["lm_head.weight"] - last).norm() < (first - last).norm()


@both_steps
def test_weights_that_a_callback_loads_start_the_average(make, fused):
    class Load(transformers.TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            model.load_state_dict(tiny().state_dict())

    model = tiny()
    torch.nn.init.ones_(model.lm_head.weight)
    ours = trained(make(model=model, ema_decay=0.5, fused_optimizer=fused, callbacks=[Load(), watch := Watch()]))
    torch.testing.assert_close(ours.ema.shadow, watch.average(range(3)))


def test_a_second_run_from_model_init_leaves_the_first_runs_best_model_alone(make):
    ours = trained(make(model_init=lambda: tiny(), args=BEST, ema_decay=0.5))
    first, best = ours.model, weights(ours.model)
    assert trained(ours).model is not first
    torch.testing.assert_close(weights(first), best, rtol=0, atol=0)


def test_another_model_is_saved_without_the_average(make, tmp_path):
    ours = trained(make(ema_decay=0.5))
    ours.model = ours.model_wrapped = tiny()
    ours.save_model()
    assert not (tmp_path / "ema").exists()


@pytest.mark.parametrize("early", [False, True], ids=["in a callback", "before training"])
def test_an_average_that_is_assigned_to_the_trainers_fused_optimizer_is_refused(make, early):
    class Assign(transformers.TrainerCallback):
        def on_train_begin(self, *_, model, optimizer, **__):
            optimizer.optimizer.ema = ak.EMA(model)

    ours = make(fused_optimizer=True, callbacks=[] if early else [Assign()])
    if early:
        ours.create_optimizer().ema = ak.EMA(ours.model)
    with pytest.raises(ValueError, match="pass ema_decay"):
        ours.train()
    assert_same_weights(ours.model, tiny(), atol=0)


def test_the_average_may_be_cleared_between_two_runs(make):
    ours = trained(make(ema_decay=0.5, fused_optimizer=True))
    ours.ema = None
    assert trained(ours).ema.num_updates == 3
