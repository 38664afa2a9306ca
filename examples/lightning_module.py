"""A LightningModule with the fused clip, noise and EMA. It validates the average, and resumes exactly.

python examples/lightning_module.py
"""

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import agron_kernels as ak
from agron_kernels.integrations.lightning import EMACallback


class Classifier(L.LightningModule):
    def __init__(self, max_norm: float = 1.0, noise_std: float = 1e-3, ema_decay: float = 0.9) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4))
        self.averaging = EMACallback(ema_decay)

    def configure_callbacks(self) -> L.Callback:
        return self.averaging

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # The optimizer clips, adds the noise and updates the average in one pass, so gradient_clip_val stays unset.
        return ak.AdamW(self.parameters(), lr=1e-2, max_norm=self.hparams.max_norm, noise_std=self.hparams.noise_std)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        inputs, target = batch
        return ak.cross_entropy(self.net(inputs), target, z_weight=1e-4)

    def validation_step(self, batch: list[Tensor]) -> None:
        inputs, target = batch
        self.log("val_loss", ak.cross_entropy(self.net(inputs), target), sync_dist=True)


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
