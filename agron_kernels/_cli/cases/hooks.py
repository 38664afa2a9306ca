"""The hooks of `agron_kernels.algorithms`. Their baselines do the same work with ordinary PyTorch loops."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from agron_kernels import algorithms

from . import noise
from .lists import DECAY
from .losses import Z_WEIGHT, ZLoss
from .step import Model
from .work import Peers, Run

_STOCK = "stock hooks"


class ZLossHook(ZLoss):
    def ours(self, backend: str | None) -> Run:
        hook, context = algorithms.ZLoss(Z_WEIGHT), algorithms.AlgorithmContext()
        other_loss = torch.zeros((), device=self.device)
        return self.differentiate(lambda logits: hook.compute_loss(context, {}, {"logits": logits}, other_loss))

    def peers(self) -> Peers:
        return {_STOCK: super().peers()["eager"]}


class StepHooks(Model):
    """Runs the clip, noise and EMA hooks that surround an optimizer step, but not the step itself."""

    def ours(self, backend: str | None) -> Run:
        ema = algorithms.EMA(DECAY)
        hooks = [algorithms.GradientClip(self.max_norm), algorithms.GradientNoise(self.noise_std), ema]
        optimizer = torch.optim.SGD(self.params)
        context = algorithms.AlgorithmContext(self.model, optimizer, device=self.device, extra={"algorithms": hooks})
        for hook in hooks:
            hook.on_train_begin(context)
        self.share_averages(ema.shadow)

        def run() -> None:
            for hook in hooks:
                hook.on_before_optimizer_step(context)
            for hook in hooks:
                hook.on_step_end(context, None)

        return run

    def peers(self) -> Peers:
        return {_STOCK: lambda: self._stock}

    def traffic(self) -> dict[str, int]:
        return super().traffic() | {"blend": self.size + 8 * self.count}

    def _stock(self) -> Tensor:
        norm = nn.utils.clip_grad_norm_(self.params, self.max_norm)
        for grad in self.grads if self.noisy else ():
            grad.add_(torch.randn_like(grad), alpha=noise.STD)
        for average, weight in zip(self.averages, self.weights, strict=True):
            average.mul_(DECAY).add_(weight, alpha=1 - DECAY)
        return norm
