"""The runs of `pickled_runs_v2` that need Lightning or Transformers. They are saved in pickled_hosts_v2.pt."""

import tempfile

import pytest
import torch
from integrations.transformers_support import arguments, samples, tiny
from pickled_runs import data, tokens
from pickled_runs_v2 import Run
from torch.utils.data import DataLoader

import agron_kernels as ak

L = pytest.importorskip("lightning")
from agron_kernels.integrations.lightning import EMACallback  # noqa: E402
from agron_kernels.integrations.transformers import FusedTrainer, patch_loss  # noqa: E402


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(3, 2)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return ak.SGD(self.parameters(), 0.1)


class Callback(Run):
    """Each call scores the average, and then is a fit of two steps."""

    def __init__(self):
        self.module, self.callback = Regression(), EMACallback(0.9, warmup="ratio", update_every=4)

    def __call__(self, call):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = L.Trainer(accelerator="cpu", max_epochs=1, callbacks=[self.callback], **quiet)
        (metrics,) = trainer.validate(self.module, DataLoader(data(0, 4, 3), 4), verbose=False)
        trainer.fit(self.module, DataLoader(data(call, 8, 3), 4))
        ema = self.callback.ema
        return [torch.tensor(metrics["loss"]), ema.num_updates, *ema.shadow.values(), *self.module.parameters()]


class Trained(Run):
    """What a `FusedTrainer` holds after training, and its model under `patch_loss`, with a capped head."""

    def __init__(self):
        self.model = tiny("gemma2")
        options = {"ema_decay": 0.5, "z_weight": 0.1, "noise_std": 0.01, "fuse_linear": True, "fused_optimizer": True}
        guards = {"skip": ak.SpikeSkip(), "clip": ak.AdaGC()}  # Neither acts so early in a run.
        with tempfile.TemporaryDirectory() as folder:
            settings = arguments(folder, optim="adamw_torch", adam_epsilon=0.1, lr_scheduler_type="inverse_sqrt")
            trainer = FusedTrainer(self.model, settings, train_dataset=samples(), **options, **guards)
            trainer.train()
        self.ema, self.optimizer = trainer.ema, trainer.optimizer.optimizer
        patch_loss(self.model, z_weight=0.1, label_smoothing=0.1, fuse_linear=True).train()

    def __call__(self, call):
        outputs = self.model(tokens(call), labels=tokens(call))
        assert outputs.logits is None
        outputs.loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return [outputs.loss, self.ema.num_updates, *self.model.parameters(), *self.ema.shadow.values()]


RUNS = [Callback, Trained]
