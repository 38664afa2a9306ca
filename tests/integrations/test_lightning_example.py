import copy
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from algorithms.algorithm_support import assert_same_weights, flat

import agron_kernels as ak

L = pytest.importorskip("lightning")

example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "lightning_module.py"))
TRAIN, VALIDATION = example["loader"](128, seed=0), example["loader"](32, seed=1)

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


def classifier(seed=0, **options):
    torch.manual_seed(seed)
    return example["Classifier"](**options)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(c, L.pytorch.callbacks.ModelCheckpoint) for c in options.get("callbacks", ()))
    return L.Trainer(accelerator="cpu", enable_checkpointing=saves, **quiet, **options)


def test_the_example_learns():
    assert example["main"]() < 0.5


def test_it_is_plain_pytorch_and_validates_the_average():
    module = classifier(max_norm=0.1, noise_std=0.0)
    net, average = copy.deepcopy(module.net), copy.deepcopy(module.net)
    (run := trainer(max_epochs=2, accumulate_grad_batches=2)).fit(module, TRAIN, VALIDATION)

    optimizer = torch.optim.AdamW(net.parameters(), 1e-2)
    for i, (inputs, target) in enumerate([*TRAIN, *TRAIN]):
        logits = net(inputs)
        ((F.cross_entropy(logits, target) + 1e-4 * logits.logsumexp(-1).square().mean()) / 2).backward()
        if i % 2:
            assert torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1) > 0.1
            optimizer.step()
            optimizer.zero_grad()
            for shadow, p in zip(average.parameters(), net.parameters(), strict=True):
                shadow.data.lerp_(p.data, 0.1)
    assert_same_weights(module.net, net, atol=1e-5)
    ((inputs, target),) = VALIDATION
    torch.testing.assert_close(run.callback_metrics["val_loss"], F.cross_entropy(average(inputs), target))


def test_under_a_loss_scale_the_clip_and_the_noise_meet_unscaled_gradients():
    def gradient(**options):
        module = classifier(**options)
        scaling = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1024.0))
        (run := trainer(max_steps=1, plugins=scaling)).fit(module, TRAIN, VALIDATION)
        return flat(state["exp_avg"] for state in run.optimizers[0].state.values()) / (1 - 0.9)

    clipped = gradient(max_norm=0.1, noise_std=0.0)
    assert clipped.norm().item() == pytest.approx(0.1, rel=1e-3)
    assert (gradient(max_norm=0.1, noise_std=0.01) - clipped).std().item() == pytest.approx(0.01, rel=0.08)


def test_a_checkpoint_made_after_validation_resumes_exactly(tmp_path):
    saving = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, save_on_train_epoch_end=False)
    whole, resumed = classifier(), classifier(seed=1)
    trainer(max_epochs=2, callbacks=[saving]).fit(whole, TRAIN, VALIDATION)
    trainer(max_epochs=2).fit(resumed, TRAIN, VALIDATION, ckpt_path=tmp_path / "epoch=0.ckpt", weights_only=True)
    assert_same_weights(resumed, whole, atol=0)
    torch.testing.assert_close(resumed.averaging.state_dict(), whole.averaging.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_gradient_clip_val_works_as_with_torchs_plain_adamw(precision):
    def clipped_gradient(optimizer_class):
        module = classifier()
        module.configure_optimizers = lambda: optimizer_class(module.parameters())
        scaler = torch.amp.GradScaler("cpu", 1024.0) if precision == "16-mixed" else None
        plugin = L.pytorch.plugins.MixedPrecision(precision, "cpu", scaler)
        (run := trainer(max_steps=1, plugins=plugin, gradient_clip_val=0.1)).fit(module, TRAIN, VALIDATION)
        return flat(state["exp_avg"] for state in run.optimizers[0].state.values()) / (1 - 0.9)

    ours = clipped_gradient(ak.AdamW)
    assert ours.norm().item() == pytest.approx(0.1, rel=1e-3)
    torch.testing.assert_close(ours, clipped_gradient(torch.optim.AdamW))
