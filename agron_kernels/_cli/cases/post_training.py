"""Token statistics, distillation and soft targets, on logits and with the output layer fused in."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import agron_kernels as ak

from .losses import LinearCrossEntropy, Loss
from .work import Peers, Run, Shape

_ENTROPY_BONUS = 0.3


def _logits(hidden: Tensor, weight: Tensor) -> Tensor:
    return F.linear(hidden, weight).to(torch.promote_types(hidden.dtype, torch.float32))


def _token_loss(logits: Tensor, target: Tensor, bonus: float) -> Tensor:
    log_p = logits.log_softmax(-1)
    logprob = log_p.gather(1, target.to(logits.device)[:, None])[:, 0]
    return (logprob - bonus * (log_p.exp() * log_p).sum(-1)).mean()


def _divergence(logits: Tensor, teacher: Tensor, beta: float) -> Tensor:
    log_p, log_q = logits.log_softmax(-1), teacher.to(logits).log_softmax(-1)
    divergence = functools.partial(F.kl_div, reduction="batchmean", log_target=True)
    if beta in (0, 1):
        return divergence(log_q, log_p) if beta else divergence(log_p, log_q)
    log_m = torch.lerp(log_p.exp(), log_q.exp(), beta).log()
    return beta * divergence(log_m, log_q) + (1 - beta) * divergence(log_m, log_p)


class TokenStats(Loss):
    """The loss is the mean log-probability with an entropy bonus."""

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device):
        super().__init__(shapes, dtype, device)
        self.target = self.targets(*shapes[0])

    def ours(self, backend: str | None) -> Run:
        def loss(logits: Tensor) -> Tensor:
            stats = ak.token_stats(logits, self.target, backend=backend)
            return (stats.logprob + _ENTROPY_BONUS * stats.entropy).mean()

        return self.differentiate(loss)

    def formula(self, *leaves: Tensor) -> Tensor:
        return _token_loss(leaves[0], self.target, _ENTROPY_BONUS)


class Distillation(Loss):
    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device, beta: float = 0.0):
        super().__init__(shapes, dtype, device)
        (self.other,), self.beta = self.random(shapes), beta

    def ours(self, backend: str | None) -> Run:
        return self.differentiate(lambda x: ak.distillation_loss(x, self.other, beta=self.beta, backend=backend))

    def formula(self, *leaves: Tensor) -> Tensor:
        return _divergence(leaves[0], self.other, self.beta)

    def traffic(self) -> dict[str, int]:
        return {"read": (5 if 0 < self.beta < 1 else 3) * self.other.nbytes, "copy": 2 * self.other.nbytes}


class SoftTargets(Distillation):
    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device):
        super().__init__(shapes, dtype, device)
        self.other = self.other.softmax(-1)

    def ours(self, backend: str | None) -> Run:
        return self.differentiate(lambda logits: ak.cross_entropy(logits, self.other, backend=backend))

    def formula(self, *leaves: Tensor) -> Tensor:
        return F.cross_entropy(leaves[0], self.other.to(leaves[0]))


class LinearTokenStats(LinearCrossEntropy):
    """The loss is the mean log-probability, and the entropy is only measured, as in DPO and GRPO.

    With `as_cross_entropy`, ours is told the weight of each token in advance.
    """

    def __init__(
        self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device,
        frozen: bool = False, as_cross_entropy: bool = False, **options: Any,
    ):  # fmt: skip
        super().__init__(shapes, dtype, device, **options)
        self.as_cross_entropy, self.frozen = as_cross_entropy, self.leaves.pop("weight").detach() if frozen else None

    def _layer(self, leaves: Sequence[Tensor]) -> Sequence[Any]:
        return leaves if self.frozen is None else (leaves[0], self.frozen.to(leaves[0]))

    def ours(self, backend: str | None) -> Run:
        options: dict[str, Any] = {"target": self.target, "backend": backend, **self.options}
        if self.as_cross_entropy:
            return self.differentiate(lambda h, w: -ak.linear_cross_entropy(h, w, return_stats=True, **options)[0])
        return self.differentiate(lambda *x: ak.linear_token_stats(*self._layer(x), **options).logprob.mean())

    def formula(self, *leaves: Tensor) -> Tensor:
        log_p = _logits(*self._layer(leaves)).log_softmax(-1)
        self.entropy = -(log_p.detach().exp() * log_p.detach()).sum(-1)
        return log_p.gather(1, self.target.to(log_p.device)[:, None]).mean()

    def peers(self) -> Peers:
        """Eager PyTorch holds all logits, which these ops are there to avoid. TRL's head works in chunks too."""
        return {"eager": lambda: self.differentiate(self.formula), "TRL": self._trl}

    def _trl(self) -> Run:
        from trl.kernels import ChunkedLogProbFunction as head

        # The temperature, the tile of classes that TRL's trainers use, no softcap, the scale and the outputs.
        settings = 1.0, 32768, None, 1.0, ("log_probs", "entropy", "is_top1")
        return self.differentiate(lambda *x: head.apply(*self._layer(x), None, self.target, *settings)[0].mean())


class LinearTopK(LinearCrossEntropy):
    """Distillation from the probabilities that a teacher gives its likeliest classes."""

    _COUNT = 8

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device, **options: Any):
        super().__init__(shapes, dtype, device, **options)
        (tokens, _), (classes, _) = shapes
        self.target = self.targets(tokens * self._COUNT, classes).view(tokens, self._COUNT)
        self.shares = self.random([(tokens, self._COUNT)], torch.float32)[0].softmax(-1)

    def ours(self, backend: str | None) -> Run:
        stats = functools.partial(ak.linear_token_stats, target=self.target, **self.options, backend=backend)
        return self.differentiate(lambda *layer: -(self.shares * stats(*layer).logprob).sum(1).mean())

    def formula(self, *leaves: Tensor) -> Tensor:
        log_p = _logits(*leaves).log_softmax(-1)
        return -(self.shares.to(log_p) * log_p.gather(1, self.target.to(log_p.device))).sum(1).mean()

    def peers(self) -> Peers:
        return {"eager": lambda: self.differentiate(self.formula)}


class LinearDistillation(LinearCrossEntropy):
    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device, **options: Any):
        super().__init__(shapes, dtype, device, **options)
        self.teacher = [t.detach().flip(-1) * 0.5 for t in self.leaves.values()]

    def ours(self, backend: str | None) -> Run:
        loss = functools.partial(ak.linear_distillation_loss, **self.options, backend=backend)
        return self.differentiate(lambda *layer: loss(*layer, *self.teacher))

    def formula(self, *leaves: Tensor) -> Tensor:
        logits, softcap = _logits(*leaves), self.options.get("softcap")
        logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
        return _divergence(logits, F.linear(*(t.to(leaves[0]) for t in self.teacher)), 0.0)

    def peers(self) -> Peers:
        return {"eager": lambda: self.differentiate(self.formula)}
