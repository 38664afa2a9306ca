"""The losses. A run is forward plus backward."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import agron_kernels as ak

from .compiled import COMPILED, compiled
from .work import Outputs, Peers, Run, Shape, Work, exact

Z_WEIGHT = 1e-2  # large enough to show in the gradient
_UPSTREAM = 100.0  # the loss's incoming gradient; with 1, some kernels would skip a pass
_IGNORED = -100
_LOGIT_STD = 3.0  # of a head, as in a trained model

Formula = Callable[..., Any]


def _ordinary(normal: Tensor) -> Tensor:
    return 2 * normal


def _far_below(normal: Tensor) -> Tensor:
    """Put most logits 85 to 105 below the row's maximum, where `exp` gives denormals and then 0."""
    return torch.where(normal > 2.5, 0.0, 3 * normal - 95)


class Loss(Work):
    leaves: dict[str, Tensor]

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device, far_below: bool = False):
        super().__init__(dtype, device)
        (logits,) = self.random(shapes, shaped=_far_below if far_below else _ordinary)
        self.leaves = {"logits": logits.requires_grad_()}

    @abc.abstractmethod
    def formula(self, *leaves: Tensor) -> Tensor:
        """Compute the loss in plain PyTorch, in the dtype and on the device of its arguments."""

    def differentiate(self, loss_of: Formula, leaves: Sequence[Tensor] = ()) -> Run:
        leaves = leaves or list(self.leaves.values())
        upstream = torch.tensor(_UPSTREAM, device=leaves[0].device)

        def run() -> tuple[Tensor, ...]:
            loss = loss_of(*leaves)
            return loss, *torch.autograd.grad(loss, leaves, upstream.to(loss.dtype).expand_as(loss))

        return run

    def written_as(self, formula: Formula, suffix: str = "") -> Peers:
        """Return the baselines of one formula: eager in float32, eager in 16 bits where that applies, and compiled."""

        def widened(logits: Tensor) -> Tensor:
            return formula(logits.float())

        peers: Peers = {f"eager{suffix}": lambda: self.differentiate(widened)}
        if self.dtype.itemsize < 4:  # faster, and far less exact
            peers[f"eager{suffix}, 16-bit"] = lambda: self.differentiate(formula)
        return peers | {f"{COMPILED}{suffix}": lambda: self.differentiate(compiled(widened))}

    def peers(self) -> Peers:
        return self.written_as(self.formula)

    def truth(self) -> Outputs:
        leaves = [t.requires_grad_() for t in exact(list(self.leaves.values()))]
        return self.outputs(self.differentiate(self.formula, leaves)())

    def outputs(self, returned: Any) -> Outputs:
        names = ["loss", *(f"gradient of {name}" for name in self.leaves)]
        return {name: [tensor] for name, tensor in zip(names, returned, strict=True)}

    def traffic(self) -> dict[str, int]:
        size = self.leaves["logits"].nbytes
        return {"read": size, "copy": 2 * size}

    def targets(self, rows: int, classes: int) -> Tensor:
        return torch.randint(classes, (rows,), generator=self.generator, device="cpu").to(self.device)


def _z_term(lse: Tensor) -> Tensor:
    return Z_WEIGHT * lse.square().mean()


class LogSumExp(Loss):
    def ours(self, backend: str | None) -> Run:
        return self.differentiate(functools.partial(ak.logsumexp, backend=backend))

    def formula(self, *leaves: Tensor) -> Tensor:
        return leaves[0].logsumexp(-1)


class ZLoss(Loss):
    def ours(self, backend: str | None) -> Run:
        return self.differentiate(functools.partial(ak.z_loss, weight=Z_WEIGHT, backend=backend))

    def formula(self, *leaves: Tensor) -> Tensor:
        return _z_term(leaves[0].logsumexp(-1))


class CrossEntropy(Loss):
    """Cross-entropy plus z-loss."""

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device, far_below: bool = False):
        super().__init__(shapes, dtype, device, far_below)
        self.target = self.targets(*shapes[0])
        self.options: dict[str, Any] = {"z_weight": Z_WEIGHT}

    def ours(self, backend: str | None) -> Run:
        return self.differentiate(lambda logits: ak.cross_entropy(logits, self.target, **self.options, backend=backend))

    def formula(self, *leaves: Tensor) -> Tensor:
        (logits,) = leaves
        return F.cross_entropy(logits, self.target.to(logits.device)) + _z_term(logits.logsumexp(-1))

    def peers(self) -> Peers:
        peers = super().peers() | self.written_as(self._with_one_logsumexp, ", one logsumexp")
        return peers if self.device.type == "cpu" else peers | {"Liger": self._liger}

    def _with_one_logsumexp(self, logits: Tensor) -> Tensor:
        lse = logits.logsumexp(-1)
        return (lse - logits.gather(1, self.target[:, None])[:, 0]).mean() + _z_term(lse)

    def _liger(self) -> Run:
        from liger_kernel.transformers import LigerCrossEntropyLoss

        self.written = {"logits": [self.leaves["logits"]]}  # Liger overwrites the logits with their gradient
        loss = LigerCrossEntropyLoss(lse_square_scale=Z_WEIGHT)
        return self.differentiate(lambda logits: loss(logits, self.target))


class ForwardOnly(CrossEntropy):
    def differentiate(self, loss_of: Formula, leaves: Sequence[Tensor] = ()) -> Run:
        logits = (leaves or [self.leaves["logits"]])[0].detach()
        return lambda: loss_of(logits)

    def outputs(self, returned: Any) -> Outputs:
        return {"loss": [returned]}

    def traffic(self) -> dict[str, int]:
        return {"read": self.leaves["logits"].nbytes}


class OneRead(ForwardOnly):
    """The floor of a forward pass: PyTorch's quickest way to touch every byte."""

    def ours(self, backend: str | None) -> Run:
        return self.leaves["logits"].detach().flatten().view(torch.float32).sum


class BareCrossEntropy(Loss):
    """Cross-entropy with only PyTorch's options, so that the baseline is a single call into its C++."""

    def __init__(
        self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device, weighted: bool = False, **options: Any
    ):
        super().__init__(shapes, dtype, device)
        self.target, self.options = self.targets(*shapes[0]), options
        self.weight = self.random([shapes[0][1:]], dtype, lambda normal: 0.5 + normal.abs())[0] if weighted else None

    def ours(self, backend: str | None) -> Run:
        options: dict[str, Any] = self.options | {"backend": backend}
        return self.differentiate(lambda logits: _total(ak.cross_entropy(logits, self.target, self.weight, **options)))

    def formula(self, *leaves: Tensor) -> Tensor:
        (logits,) = leaves
        weight = None if self.weight is None else self.weight.to(logits)
        return _total(F.cross_entropy(logits, self.target.to(logits.device), weight, **self.options))


def _total(loss: Tensor) -> Tensor:
    return loss.mean() if loss.ndim else loss


class CrossEntropyWithOptions(CrossEntropy):
    """Cross-entropy plus z-loss with class weights, ignored rows, label smoothing and a softcap."""

    _SMOOTHING, _SOFTCAP = 0.1, 5.0

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device):
        super().__init__(shapes, dtype, device)
        self.target[1::3] = _IGNORED
        (self.weight,) = self.random([shapes[0][1:]], torch.float32, lambda normal: 0.5 + normal.abs())
        self.options |= {"weight": self.weight, "label_smoothing": self._SMOOTHING, "softcap": self._SOFTCAP}

    def formula(self, *leaves: Tensor) -> Tensor:
        logits, target = self._SOFTCAP * torch.tanh(leaves[0] / self._SOFTCAP), self.target.to(leaves[0].device)
        loss = F.cross_entropy(logits, target, self.weight.to(logits), label_smoothing=self._SMOOTHING)
        return loss + _z_term(logits.logsumexp(-1)[target != _IGNORED])

    def peers(self) -> Peers:
        return self.written_as(self.formula)


class LinearCrossEntropy(Loss):
    """This has no z-loss, because `F.linear_cross_entropy` has none. The shapes are those of hidden and weight."""

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device, **options: Any):
        Work.__init__(self, dtype, device)
        (tokens, features), (classes, _) = shapes
        (hidden,) = self.random(shapes[:1])
        (weight,) = self.random(shapes[1:], shaped=lambda normal: _LOGIT_STD * normal / features**0.5)
        self.leaves = {"hidden": hidden.requires_grad_(), "weight": weight.requires_grad_()}
        self.target, self.options = self.targets(tokens, classes), options

    def ours(self, backend: str | None) -> Run:
        options = {**self.options, "backend": backend}
        return self.differentiate(lambda x, weight: ak.linear_cross_entropy(x, weight, self.target, **options))

    def formula(self, *leaves: Tensor) -> Tensor:
        logits = F.linear(*leaves)
        return F.cross_entropy(logits.float() if logits.itemsize < 4 else logits, self.target.to(logits.device))

    def peers(self) -> Peers:
        peers: Peers = {
            "eager": lambda: self.differentiate(self.formula),
            COMPILED: lambda: self.differentiate(compiled(self.formula)),
            "F.linear_cross_entropy": self._chunked,
        }
        return peers if self.device.type == "cpu" else peers | {"Liger": self._liger}

    def tolerance(self, output: str) -> float:
        """The gradient of the logits is rounded for the two products that take it."""
        return super().tolerance(output) + (0 if output == "loss" else torch.finfo(self.dtype).eps)

    def traffic(self) -> dict[str, int]:
        return {}  # the matrix products limit this op, not the bandwidth

    def _chunked(self) -> Run:
        if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
            raise NotImplementedError(f"torch {torch.__version__} does not have it")
        options = torch.nn.LinearCrossEntropyOptions()  # without them it is the eager formula
        return self.differentiate(lambda h, w: F.linear_cross_entropy(h, w, self.target, options=options))

    def _liger(self) -> Run:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        loss = LigerFusedLinearCrossEntropyLoss()
        return self.differentiate(lambda hidden, weight: loss(weight, hidden, self.target))
