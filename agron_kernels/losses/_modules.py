"""The losses as `nn.Module`s."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from .._backends.protocol import Scalar
from .._core import checks, dispatch
from . import _objective
from ._functions import cross_entropy, z_loss
from ._linear import _check_chunk_size, linear_cross_entropy


class _Loss(nn.Module):
    """A loss function's keyword arguments, kept as attributes that may be changed between calls."""

    def _keep(self, **settings: Any) -> None:
        dispatch.requested(settings["backend"])
        self._names = tuple(settings)
        for name, value in settings.items():
            setattr(self, name, value)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._settings().items() if value is not None)


class ZLoss(_Loss):
    """`z_loss` as a module: `ZLoss(1e-4)(logits, mask)`."""

    def __init__(
        self, weight: Scalar = 1e-4, *, reduction: str = "mean", vocab_group: Any = None, backend: str | None = None
    ) -> None:
        super().__init__()
        weight = checks.scalar("weight", weight, checks.NON_NEGATIVE)
        reduction = _objective.check_reduction(reduction)
        self._keep(weight=weight, reduction=reduction, vocab_group=vocab_group, backend=backend)

    def forward(self, logits: Tensor, mask: Tensor | None = None) -> Tensor:
        return z_loss(logits, mask=mask, **self._settings())


class _CrossEntropy(_Loss):
    weight: Tensor | None

    def __init__(self, weight: Tensor | None, options: _objective.Options, **settings: Any) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self._keep(
            **options._replace(z_weight=0.0 if options.z_weight is None else options.z_weight)._asdict(), **settings
        )


class CrossEntropyLoss(_CrossEntropy):
    """`cross_entropy` as a module: `CrossEntropyLoss(z_weight=1e-4)(logits, target)`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_weight: Scalar = 0.0,
        softcap: float | None = None,
        return_z_loss: bool = False,
        inplace_backward: bool = False,
        vocab_group: Any = None,
        backend: str | None = None,
    ) -> None:
        super().__init__(
            weight,
            _objective.checked_options(ignore_index, reduction, label_smoothing, z_weight, softcap),
            return_z_loss=return_z_loss,
            inplace_backward=inplace_backward,
            vocab_group=vocab_group,
            backend=backend,
        )

    def forward(self, logits: Tensor, target: Tensor) -> Any:
        return cross_entropy(logits, target, self.weight, **self._settings())


class LinearCrossEntropyLoss(_CrossEntropy):
    """`linear_cross_entropy` as a module: `loss(hidden, head.weight, target, head.bias)`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_weight: Scalar = 0.0,
        softcap: float | None = None,
        return_z_loss: bool = False,
        chunk_size: int | None = None,
        backend: str | None = None,
    ) -> None:
        options = _objective.checked_options(ignore_index, reduction, label_smoothing, z_weight, softcap)
        chunk_size = _check_chunk_size(chunk_size)
        super().__init__(weight, options, return_z_loss=return_z_loss, chunk_size=chunk_size, backend=backend)

    def forward(self, hidden: Tensor, linear_weight: Tensor, target: Tensor, linear_bias: Tensor | None = None) -> Any:
        settings = self._settings()
        return linear_cross_entropy(
            hidden, linear_weight, target, linear_bias=linear_bias, weight=self.weight, **settings
        )
