"""A LightningModule with the fused clip, noise and EMA. It validates the average, and resumes exactly.

python examples/lightning_module.py
"""

import contextlib
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import agron_kernels as ak


class Classifier(L.LightningModule):
    def __init__(self, max_norm: float = 1.0, noise_std: float = 1e-3, ema_decay: float = 0.9) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4))
        self.ema = ak.EMA(self.net, ema_decay)
        self.validating = contextlib.ExitStack()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # The net has only now been moved to its device, so the average is made again there.
        earlier, self.ema = self.ema, ak.EMA(self.net, self.hparams.ema_decay)
        if earlier.num_updates:
            self.ema.load_state_dict(earlier.state_dict())
        # The optimizer clips, adds the noise and updates the average in one pass, so gradient_clip_val stays unset.
        return ak.AdamW(
            self.parameters(), lr=1e-2, max_norm=self.hparams.max_norm, noise_std=self.hparams.noise_std, ema=self.ema
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        inputs, target = batch
        return ak.cross_entropy(self.net(inputs), target, z_weight=1e-4)

    def validation_step(self, batch: list[Tensor]) -> None:
        inputs, target = batch
        self.log("val_loss", ak.cross_entropy(self.net(inputs), target), sync_dist=True)

    def on_validation_epoch_start(self) -> None:
        self.validating.enter_context(self.ema.swapped())

    def on_validation_epoch_end(self) -> None:
        # on_validation_end would be too late: ModelCheckpoint saves before it, and would store the averages as weights.
        self.validating.close()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["ema"] = self.ema.state_dict()  # the noise stream is part of the optimizer's state

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.ema.load_state_dict(checkpoint["ema"])


def loader(samples: int, seed: int) -> DataLoader:
    """The class is the place of the largest of the first four features."""
    inputs = torch.randn(samples, 16, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(inputs, inputs[:, :4].argmax(1)), batch_size=32)


def main() -> float:
    L.seed_everything(0)
    trainer = L.Trainer(max_epochs=4, logger=False, enable_checkpointing=False)
    trainer.fit(Classifier(), loader(512, seed=0), loader(128, seed=1))
    loss = trainer.callback_metrics["val_loss"].item()
    print(f"validation loss of the averaged weights: {loss:.3f}")
    return loss


if __name__ == "__main__":
    main()
