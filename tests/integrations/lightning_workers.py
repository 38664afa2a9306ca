"""Fits and validates under the strategy that the argument names. It is a program of its own, as spawning needs."""

import sys

import lightning as L
import pytest
import torch
from pickled_runs import data
from torch.utils.data import DataLoader

from agron_kernels.integrations.lightning import EMACallback

LOADER = DataLoader(data(0, 8, 3), 4)


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(3, 2)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3)


def trainer(callback, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return L.Trainer(accelerator="cpu", max_epochs=2, callbacks=[callback], **quiet, **options)


def loss(run, module):
    return pytest.approx(run.validate(module, LOADER, verbose=False)[0]["loss"])


if __name__ == "__main__":
    module, callback = Regression(), EMACallback(0.9)
    (run := trainer(callback, strategy=sys.argv[1], devices=2)).fit(module, LOADER, LOADER)
    averaged = run.callback_metrics["loss"].item()
    assert averaged == loss(run, module)
    assert averaged == loss(trainer(callback), module) and callback.ema.num_updates == 2
    assert averaged != loss(trainer(EMACallback()), module)
    module.load_state_dict(Regression().state_dict())
    assert module.training_step(LOADER.dataset).item() == loss(trainer(callback), module)
