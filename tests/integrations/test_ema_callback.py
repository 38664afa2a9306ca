"""EMACallback moves once a step, and scores what it saves."""

import copy
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from algorithms.algorithm_support import flat
from test_lightning_example import TRAIN, VALIDATION, L, classifier, trainer

import agron_kernels as ak
from agron_kernels.integrations.lightning import EMACallback

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


def with_optimizer(optimizer_class=torch.optim.SGD, seed=0, **options):
    module = classifier(seed)
    module.configure_optimizers = lambda: optimizer_class(module.parameters(), lr=0.1, **options)
    return module


class Steps(L.Callback):
    def __init__(self):
        self.weights = {}

    def on_train_batch_end(self, trainer, module, *_):
        self.weights[trainer.global_step] = flat(module.parameters())


def test_it_moves_once_a_step_also_in_a_second_fit():
    module, start = with_optimizer(), flat(classifier().parameters())
    average = start.double()
    for _ in range(2):
        trainer(max_epochs=1, accumulate_grad_batches=2, callbacks=[steps := Steps()]).fit(module, TRAIN, VALIDATION)
        for step in (1, 2):
            average = 0.9 * average + 0.1 * steps.weights[step]
    assert flat(module.parameters()).equal(steps.weights[2])
    torch.testing.assert_close(flat(module.averaging.ema.shadow.values()) - start, (average - start).float())


@pytest.mark.parametrize(
    ("cls", "options"), [(torch.optim.AdamW, {}), (torch.optim.AdamW, {"fused": True}), (ak.AdamW, {})]
)
def test_a_step_that_the_loss_scaler_skips_does_not_count(cls, options):
    module, factors = with_optimizer(cls, **options), iter([1, math.inf, 1, 1])
    module.net[0].bias.register_hook(lambda grad: grad * next(factors))
    scaling = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 8.0))
    trainer(max_epochs=1, plugins=scaling).fit(module, TRAIN, VALIDATION)
    assert module.averaging.ema.num_updates == 3


def test_validating_a_checkpoint_uses_its_average(tmp_path):
    (run := trainer(max_epochs=1)).fit(with_optimizer(), TRAIN, VALIDATION)
    run.save_checkpoint(tmp_path / "last.ckpt")
    module = with_optimizer(seed=1)
    (metrics,) = trainer().validate(module, VALIDATION, tmp_path / "last.ckpt", verbose=False, weights_only=True)
    assert metrics["val_loss"] == run.callback_metrics["val_loss"].item()
    assert flat(module.parameters()).equal(flat(run.lightning_module.parameters()))
    trainer(max_steps=1).fit(module, TRAIN, VALIDATION)
    assert module.averaging.ema.num_updates == 5


def test_an_error_in_validation_leaves_the_live_weights():
    module = with_optimizer()
    module.validation_step = lambda batch: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer(max_epochs=1, num_sanity_val_steps=0, callbacks=[steps := Steps()]).fit(module, TRAIN, VALIDATION)
    assert flat(module.parameters()).equal(steps.weights[4])


def test_bad_settings_and_states_are_refused():
    with pytest.raises(ValueError, match="warmup"):
        EMACallback(0.9, warmup="slow")
    with pytest.raises(ValueError, match="version"):
        copy.deepcopy(EMACallback()).load_state_dict({"version": 99, "ema": None})
    with pytest.raises(AttributeError, match="decay would have no effect"):
        EMACallback().decay = 0.5


@pytest.mark.parametrize("other", [type("Second", (EMACallback,), {}), L.pytorch.callbacks.WeightAveraging])
def test_a_second_callback_that_swaps_the_weights_is_refused(other):
    with pytest.raises(ValueError, match="both swap"):
        trainer(max_epochs=1, callbacks=[other(), EMACallback()]).fit(with_optimizer(), TRAIN, VALIDATION)


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start"])
def test_the_average_starts_from_weights_that_a_hook_loads_before_the_first_step(hook):
    module, pretrained = with_optimizer(), classifier(seed=1)
    setattr(module, hook, lambda: module.load_state_dict(pretrained.state_dict()))
    trainer(max_steps=1).fit(module, TRAIN, VALIDATION)
    expected = 0.9 * flat(pretrained.parameters()).double() + 0.1 * flat(module.parameters())
    torch.testing.assert_close(flat(module.averaging.ema.shadow.values()), expected.float())


def test_a_checkpoint_from_inside_a_validation_has_the_live_weights(tmp_path):
    module, seen = with_optimizer(), []

    def save():
        seen.append(flat(module.parameters()))
        module.trainer.save_checkpoint(tmp_path / "inside.ckpt")
        seen.append(flat(module.parameters()))

    module.on_validation_epoch_end = save
    trainer(max_epochs=1, num_sanity_val_steps=0).fit(module, TRAIN, VALIDATION)
    saved, average = torch.load(tmp_path / "inside.ckpt"), module.averaging.ema
    torch.testing.assert_close(saved["state_dict"], module.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(saved["callbacks"]["EMACallback"]["ema"]["shadow"], average.shadow, rtol=0, atol=0)
    assert seen[0].equal(flat(average.shadow.values())) and seen[1].equal(seen[0])


def loss_of(weights):
    """With no average in the way."""
    (module := classifier()).load_state_dict(weights)
    return trainer().validate(module, VALIDATION, verbose=False)


def fitted(**options):
    (run := trainer(max_epochs=1, **options)).fit(module := with_optimizer(), TRAIN, VALIDATION)
    return run, module


def test_a_checkpoint_without_an_average_is_not_evaluated_with_one(tmp_path):
    run, module = fitted()
    run.save_checkpoint(path := tmp_path / "weights.ckpt")
    torch.save({key: value for key, value in torch.load(path).items() if key != "callbacks"}, path)
    assert run.validate(module, VALIDATION, path, verbose=False) == loss_of(module.state_dict())


def test_the_best_weights_only_checkpoint_earns_its_score(tmp_path):
    best = L.pytorch.callbacks.ModelCheckpoint(tmp_path, monitor="val_loss", save_weights_only=True)
    _, module = fitted(callbacks=[best])
    (metrics,) = trainer().validate(with_optimizer(seed=1), VALIDATION, best.best_model_path, verbose=False)
    assert metrics["val_loss"] == best.best_model_score.item()
    torch.testing.assert_close(torch.load(best.best_model_path)["state_dict"], module.state_dict(), rtol=0, atol=0)


def test_predictions_are_those_of_the_average():
    run, module = fitted()
    module.predict_step = lambda batch: module.net(batch[0])
    (found, *_), (inputs, _) = run.predict(module, VALIDATION), next(iter(VALIDATION))
    assert not found.equal(module.net(inputs))
    with module.averaging.ema.swapped():
        assert found.equal(module.net(inputs))


def test_weights_that_are_loaded_after_training_are_evaluated_saved_and_trained_as_they_are(tmp_path):
    (run, module), other = fitted(), classifier(seed=1).state_dict()
    trained, averaged = copy.deepcopy(module.state_dict()), run.validate(module, VALIDATION, verbose=False)
    module.load_state_dict(other)
    assert run.validate(module, VALIDATION, verbose=False) == loss_of(other)
    run.save_checkpoint(tmp_path / "other.ckpt")
    assert trainer().validate(classifier(), VALIDATION, tmp_path / "other.ckpt", verbose=False) == loss_of(other)
    module.load_state_dict(trained)
    assert run.validate(module, VALIDATION, verbose=False) == averaged != loss_of(trained)
    module.load_state_dict(other)
    trainer(max_steps=1).fit(module, TRAIN, VALIDATION)
    expected = 0.9 * flat(other.values()) + 0.1 * flat(module.parameters())
    torch.testing.assert_close(flat(module.averaging.ema.shadow.values()), expected)


def test_a_resumed_run_keeps_its_average_when_a_callback_changes_the_weights(tmp_path):
    fitted()[0].save_checkpoint(tmp_path / "last.ckpt")
    (pruning := L.Callback()).on_train_start = lambda _, module: module.net[0].bias.data.zero_()
    trainer(max_epochs=2, callbacks=[pruning]).fit(module := with_optimizer(), TRAIN, ckpt_path=tmp_path / "last.ckpt")
    assert module.averaging.ema.num_updates == 8


def test_weights_that_are_loaded_after_a_tuners_search_start_the_average(tmp_path):
    (module := with_optimizer(seed=1)).lr = 0.1
    trainer(max_steps=1).fit(module, TRAIN)
    L.pytorch.tuner.Tuner(trainer(default_root_dir=tmp_path, max_epochs=1)).lr_find(module, TRAIN, num_training=3)
    module.load_state_dict(classifier().state_dict())
    trainer(max_steps=1).fit(module, TRAIN)
    assert_is_the_average(module, [flat(module.parameters())])


class FineTuneLearningRateFinder(L.pytorch.callbacks.LearningRateFinder):
    """Searches again at the start of each epoch, as in Lightning's manual."""

    def on_fit_start(self, *_):
        pass

    def on_train_epoch_start(self, trainer, module):
        self.lr_find(trainer, module)


class NewOptimizers(L.Callback):
    def __init__(self, hook):
        setattr(self, hook, lambda trainer, *_: trainer.strategy.setup_optimizers(trainer))


def assert_is_the_average(module, weights):
    average = flat(classifier().parameters()).double()
    for own in weights:
        average = 0.9 * average + 0.1 * own
    assert module.averaging.ema.num_updates == len(weights)
    torch.testing.assert_close(flat(module.averaging.ema.shadow.values()), average.float())


each_optimizer = pytest.mark.parametrize("cls", [torch.optim.SGD, ak.SGD])


@each_optimizer
@pytest.mark.parametrize("when", ["search", "on_train_epoch_start", "on_train_batch_start", "on_train_batch_end"])
def test_it_follows_optimizers_that_are_replaced_in_mid_fit(cls, when, tmp_path):
    (module := with_optimizer(cls)).lr, weights = 0.1, []
    change = FineTuneLearningRateFinder(num_training_steps=3) if when == "search" else NewOptimizers(when)
    (steps := L.Callback()).on_train_batch_end = lambda *_: weights.append(flat(module.parameters()))
    callbacks = [module.averaging, change, steps]
    module.configure_callbacks = list
    trainer(max_epochs=3, callbacks=callbacks, default_root_dir=tmp_path).fit(module, TRAIN, VALIDATION)
    assert len(weights) == 12
    assert_is_the_average(module, weights)


@each_optimizer
@pytest.mark.parametrize("count", [1, 2])
def test_under_manual_optimization_it_moves_once_for_each_step_of_the_model(cls, count):
    def training_step(batch):
        for optimizer in module.trainer.optimizers * (2 // count):
            module.zero_grad()
            module.net(batch[0]).square().mean().backward()
            optimizer.step()
            if count == 1 or optimizer is module.trainer.optimizers[-1]:
                weights.append(flat(module.parameters()))
        with pytest.raises(RuntimeError, match="second time"):
            module.averaging.ema.update()

    module, weights = classifier(), []
    module.automatic_optimization, module.training_step = False, training_step
    module.configure_optimizers = lambda: [cls(list(module.parameters())[i::count], 0.1) for i in range(count)]
    trainer(max_epochs=1).fit(module, TRAIN, VALIDATION)
    assert_is_the_average(module, weights)
    module.averaging.ema.update()  # It is the user's again.


@pytest.mark.parametrize("strategy", ["ddp_fork", "ddp_spawn"])
def test_the_average_outlives_the_worker_processes(strategy, tmp_path):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TMPDIR": str(tmp_path),
        "OMP_NUM_THREADS": "1",
    }
    script = Path(__file__).with_name("lightning_workers.py")
    subprocess.run(
        [sys.executable, script, strategy], env=environment | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=300
    )
    assert not list(tmp_path.glob("agron_kernels_*"))


def test_buffers_that_are_written_between_steps_or_in_a_validation_keep_their_values():
    module, seen = with_optimizer(), []
    module.register_buffer("count", torch.zeros(()))
    module.on_train_epoch_end = lambda: module.count.add_(10)
    module.on_validation_epoch_end = lambda: seen.append(module.count.add_(1).item())
    (run := trainer(max_epochs=2, num_sanity_val_steps=0)).fit(module, TRAIN, VALIDATION)
    run.validate(module, VALIDATION, verbose=False)
    assert seen == [1, 12, 23] and module.count == 23


@pytest.mark.parametrize("switches", [True, False])
def test_a_schedule_free_run_is_the_same_with_the_callback(switches):
    def run(averaged):
        module = with_optimizer(pytest.importorskip("schedulefree").AdamWScheduleFree)
        train, evaluate = (
            lambda name=name: getattr(module.trainer.optimizers[0], name)() for name in ("train", "eval")
        )
        module.on_train_start, module.on_train_end = train, evaluate
        if switches:
            module.on_validation_start, module.on_validation_end = evaluate, train
        if not averaged:
            module.configure_callbacks = list
        trainer(max_epochs=2, val_check_interval=2).fit(module, TRAIN, VALIDATION)
        return module

    ours = run(averaged=True)
    torch.testing.assert_close(flat(ours.parameters()), flat(run(averaged=False).parameters()))
    assert ours.averaging.state_dict()["ema"]["num_updates"] == 8


def test_a_schedule_free_run_resumes_although_it_was_saved_in_evaluation_mode(tmp_path):
    def make(*args, **kwargs):
        (optimizer := pytest.importorskip("schedulefree").AdamWScheduleFree(*args, **kwargs)).train()
        return optimizer

    (run := trainer(max_epochs=1)).fit(with_optimizer(make), TRAIN, VALIDATION)
    run.save_checkpoint(path := tmp_path / "last.ckpt")
    resumed, whole = with_optimizer(make), with_optimizer(make)
    trainer(max_epochs=2, num_sanity_val_steps=0).fit(resumed, TRAIN, VALIDATION, ckpt_path=path, weights_only=True)
    trainer(max_epochs=2).fit(whole, TRAIN, VALIDATION)
    torch.testing.assert_close(flat(resumed.parameters()), flat(whole.parameters()))
