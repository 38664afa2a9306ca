"""The losses as `nn.Module`s."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from .._backends.protocol import Scalar
from .._core import checks, dispatch
from . import _arguments
from ._functions import cross_entropy, z_loss
from ._linear_functions import linear_cross_entropy


class _Loss(nn.Module):
    """A loss function's keyword arguments, kept as attributes that may be changed between calls."""

    def _keep(self, **settings: Any) -> None:
        dispatch.requested(settings["backend"])
        if settings.get("dim") is not None:
            checks.integer("dim", settings["dim"])
        self._names = tuple(settings)
        for name, value in settings.items():
            setattr(self, name, value)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._settings().items() if value is not None)


class ZLoss(_Loss):
    """`z_loss` as a module: `weight * logsumexp(logits) ** 2`. The settings are attributes that may be changed.

    Args:
        weight: A number or a 0-d tensor.
        reduction: "mean", "sum" or "none". The mean of no row is 0.
        dim: The dimension of the classes. None means the last.
        vocab_group: A process group whose ranks each hold a consecutive slice of the classes. All of them get the
            result for whole rows. A DTensor that is sharded on its last dimension needs no group.
        backend: "triton", "native" or "reference". None chooses by device and dtype.

    Example:
        >>> ak.ZLoss(0.1)(torch.zeros(2, 4))
        tensor(0.1922)
    """

    def __init__(
        self,
        weight: Scalar = 1e-4,
        *,
        reduction: str = "mean",
        dim: int | None = None,
        vocab_group: Any = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        weight = checks.scalar("weight", weight, checks.NON_NEGATIVE)
        reduction = _arguments.check_reduction(reduction)
        self._keep(weight=weight, reduction=reduction, dim=dim, vocab_group=vocab_group, backend=backend)

    def forward(self, logits: Tensor, mask: Tensor | None = None) -> Tensor:
        """The loss of `logits` [..., classes], over the rows where the boolean `mask` [...] is true."""
        return z_loss(logits, mask=mask, **self._settings())


class _CrossEntropy(_Loss):
    weight: Tensor | None

    def __init__(self, weight: Tensor | None, options: _arguments.Options, **settings: Any) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self._keep(
            **options._replace(z_weight=0.0 if options.z_weight is None else options.z_weight)._asdict(), **settings
        )


class CrossEntropyLoss(_CrossEntropy):
    """`cross_entropy` as a module: `-log(softmax(logits)[target]) + z_weight * logsumexp(logits) ** 2`.

    The settings are attributes that may be changed.

    Args:
        weight: The weight of each class, [classes].
        ignore_index: Rows with this target give exactly 0 loss and 0 gradient, whatever they hold.
        reduction: "mean", "sum" or "none". The mean of no row is 0.
        label_smoothing: The share of the target's probability that is spread evenly over all classes.
        z_weight: The weight of the z term, a number or a 0-d tensor. The term takes no class weight, and its mean
            divides by the number of rows that are not ignored.
        softcap: If given, each logit is first mapped to `softcap * tanh(logit / softcap)`. -inf stays -inf.
        return_z_loss: Return `(loss, z_term)`. The term is detached, and `loss` includes it.
        inplace_backward: Let backward write the gradient over `logits`, so that it allocates nothing of their size.
        dim: The dimension of the classes. None means the last.
        vocab_group: A process group whose ranks each hold a consecutive slice of the classes. All of them get the
            result for whole rows. A DTensor that is sharded on its last dimension needs no group.
        backend: "triton", "native" or "reference". None chooses by device and dtype.

    Example:
        >>> ak.CrossEntropyLoss(z_weight=0.1)(torch.zeros(2, 4), torch.tensor([0, 3]))
        tensor(1.5785)
    """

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
        dim: int | None = None,
        vocab_group: Any = None,
        backend: str | None = None,
    ) -> None:
        super().__init__(
            weight,
            _arguments.checked_options(ignore_index, reduction, label_smoothing, z_weight, softcap),
            return_z_loss=return_z_loss,
            inplace_backward=inplace_backward,
            dim=dim,
            vocab_group=vocab_group,
            backend=backend,
        )

    def forward(self, logits: Tensor, target: Tensor) -> Any:
        """The loss of `logits` [..., classes] for class indices [...] or probabilities [..., classes]."""
        return cross_entropy(logits, target, self.weight, **self._settings())


class LinearCrossEntropyLoss(_CrossEntropy):
    """`linear_cross_entropy` as a module: `cross_entropy(F.linear(hidden, linear_weight, linear_bias), target)`.

    It does not own the layer. The settings are attributes that may be changed.

    Args:
        weight: The weight of each class, [classes].
        ignore_index: Rows with this target give exactly 0 loss and 0 gradient, whatever they hold.
        reduction: "mean", "sum" or "none". The mean of no row is 0.
        label_smoothing: The share of the target's probability that is spread evenly over all classes.
        z_weight: The weight of the z term, a number or a 0-d tensor. The term takes no class weight, and its mean
            divides by the number of rows that are not ignored.
        softcap: If given, each logit is first mapped to `softcap * tanh(logit / softcap)`. -inf stays -inf.
        return_z_loss: Return `(loss, z_term)`. The term is detached, and `loss` includes it.
        chunk_size, logit_scale, return_stats, vocab_group, recompute: As for `linear_cross_entropy`.
        backend: "triton", "native" or "reference". None chooses by device and dtype.

    Example:
        >>> ak.LinearCrossEntropyLoss()(torch.ones(2, 8), torch.zeros(4, 8), torch.tensor([0, 3]))
        tensor(1.3863)
    """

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
        logit_scale: float = 1.0,
        return_stats: bool = False,
        vocab_group: Any = None,
        backend: str | None = None,
        recompute: bool = False,
    ) -> None:
        options = _arguments.checked_options(ignore_index, reduction, label_smoothing, z_weight, softcap)
        chunk_size = _arguments.checked_chunk_size(chunk_size)
        _arguments.checked_shaping(logit_scale, None, 1.0)
        super().__init__(
            weight,
            options,
            return_z_loss=return_z_loss,
            chunk_size=chunk_size,
            logit_scale=logit_scale,
            return_stats=return_stats,
            vocab_group=vocab_group,
            backend=backend,
            recompute=recompute,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of an earlier release gets the settings that have come since, so that they can be changed."""
        since = {"logit_scale": 1.0, "return_stats": False, "vocab_group": None, "recompute": False}
        super().__setstate__(since | state | {"_names": tuple(dict.fromkeys([*state["_names"], *since]))})

    def forward(
        self,
        hidden: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        linear_bias: Tensor | None = None,
        token_weight: Tensor | None = None,
    ) -> Any:
        """The loss of `hidden` [..., features] under `linear_weight` [classes, features], for `target` [...]."""
        settings = self._settings()
        return linear_cross_entropy(
            hidden,
            linear_weight,
            target,
            linear_bias=linear_bias,
            weight=self.weight,
            token_weight=token_weight,
            **settings,
        )
