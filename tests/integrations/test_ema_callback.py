"""EMACallback with PyTorch's optimizers. The example's tests cover it with ours."""

import copy
import math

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


def test_a_weights_only_checkpoint_is_not_evaluated_with_a_later_average(tmp_path):
    (run := trainer(max_epochs=1)).fit(module := with_optimizer(), TRAIN, VALIDATION)
    run.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    (with_weights := classifier()).load_state_dict(module.state_dict())
    (expected,) = trainer().validate(with_weights, VALIDATION, verbose=False)
    with pytest.warns(UserWarning, match="no state of EMACallback"):
        assert run.validate(module, VALIDATION, tmp_path / "weights.ckpt", verbose=False) == [expected]
