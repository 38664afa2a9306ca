"""Cross-entropy and z-loss on logits."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._backends.loss_protocol import Kind, Loss
from .._backends.protocol import Scalar, real_dtype
from .._core import checks
from . import _arguments, _description, _logits, _vocabulary
from ._arguments import Options
from ._layout import may_overwrite_saved, readable


def _shaped(loss: Tensor, logits: Tensor) -> Tensor:
    return loss.view(logits.shape[:-1]) if loss.ndim and logits.ndim != 2 else loss


def logsumexp(logits: Tensor, *, dim: int | None = None, vocab_group: Any = None, backend: str | None = None) -> Tensor:
    """`log(sum(exp(logits)))` over the classes, in float32 (float64 for float64), from one read.

    Args:
        logits: [..., classes].
        dim: The dimension of the classes. None means the last.
        vocab_group: A process group whose ranks each hold a consecutive slice of the classes. All of them get the
            result for whole rows. A DTensor that is sharded on its last dimension needs no group.
        backend: "triton", "native" or "reference". None chooses by device and dtype.

    Example:
        >>> ak.logsumexp(torch.zeros(2, 4))
        tensor([1.3863, 1.3863])
    """
    checks.not_jit_traced()
    logits, group = _vocabulary.local_logits("logits", _arguments.classes_last("logits", logits, dim), vocab_group)
    return _shaped(_logits.run(logits, None, Loss(Kind.LOGSUMEXP, group=group, backend=backend)).logsumexp, logits)


def z_loss(
    logits: Tensor,
    weight: Scalar = 1e-4,
    *,
    mask: Tensor | None = None,
    reduction: str = "mean",
    dim: int | None = None,
    vocab_group: Any = None,
    backend: str | None = None,
) -> Tensor:
    """`weight * logsumexp(logits) ** 2` for each row, which keeps the softmax's normaliser near 1.

    Args:
        logits: [..., classes].
        weight: A number or a 0-d tensor.
        mask: Boolean, [...]. Rows where it is false give exactly 0 loss and 0 gradient, whatever they hold.
        reduction: "mean", "sum" or "none". The mean of no row is 0.
        dim: The dimension of the classes. None means the last.
        vocab_group: A process group whose ranks each hold a consecutive slice of the classes. All of them get the
            result for whole rows. A DTensor that is sharded on its last dimension needs no group.
        backend: "triton", "native" or "reference". None chooses by device and dtype.

    Example:
        >>> ak.z_loss(torch.zeros(2, 4), 0.1, mask=torch.tensor([True, False]))
        tensor(0.1922)
    """
    checks.not_jit_traced()
    logits = _arguments.classes_last("logits", logits, dim)
    local, group = _vocabulary.local_logits("logits", logits, vocab_group)
    weight = checks.scalar("weight", weight, checks.NON_NEGATIVE)
    if mask is not None:
        mask = _arguments.checked_mask(_vocabulary.whole(mask), local.shape[:-1], local.device)
        _arguments.refuse_if_dim_1_fits(logits, dim)
    loss = _description.z_loss(local, weight, mask, _arguments.check_reduction(reduction), group, backend)
    return _shaped(_logits.run(local, None, loss).value, local)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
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
) -> Any:
    """`-log(softmax(logits)[target]) + z_weight * logsumexp(logits) ** 2` for each row.

    The first term is `F.cross_entropy`, except that by default the classes are the last dimension. Pass `dim=1` for its
    layout.

    Args:
        logits: [..., classes].
        target: Class indices, [...]. One that is out of range raises on the CPU, and makes its loss NaN on a GPU.
            A floating-point tensor of the logits' shape holds class probabilities.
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
        vocab_group: As for `logsumexp`. `weight` is then this rank's slice, and targets index all classes.
        backend: "triton", "native" or "reference". None chooses by device and dtype.

    Example:
        >>> ak.cross_entropy(torch.zeros(2, 4), torch.tensor([0, -100]), z_weight=0.1, return_z_loss=True)
        (tensor(1.5785), tensor(0.1922))
    """
    checks.not_jit_traced()
    logits = _arguments.classes_last("logits", logits, dim)
    local, group = _vocabulary.local_logits("logits", logits, vocab_group)
    options = _arguments.checked_options(ignore_index, reduction, label_smoothing, z_weight, softcap)
    classes, width, with_z_term = logits.shape[-1], local.shape[-1], bool(return_z_loss)
    weight, soft = _vocabulary.own_weights(weight, classes, width, group), None
    if isinstance(target, Tensor) and target.is_floating_point():
        _arguments.check_class_weight(weight, width, local.device)
        soft, options = _soft_targets(target, logits, local, dim, options, vocab_group)
        _arguments.refuse_if_dim_1_fits(logits, dim, always=weight is None or logits.shape[1:2] == (classes,))
        loss = _description.soft_targets(local, classes, weight, options, with_z_term, group, backend)
    else:
        _arguments.check_target(target := _vocabulary.whole(target), local.shape[:-1], local.device)
        _arguments.check_class_weight(weight, width, local.device)
        _arguments.refuse_if_dim_1_fits(logits, dim)
        loss = _description.cross_entropy(local, width, target, weight, options, with_z_term, group, backend)
    found = _logits.run(local, soft, loss, overwrite=bool(inplace_backward) and may_overwrite_saved())
    return (_shaped(found.value, local), _shaped(found.z_term, local)) if with_z_term else _shaped(found.value, local)


def _soft_targets(
    target: Tensor, logits: Tensor, local: Tensor, dim: int | None, options: Options, vocab_group: Any
) -> tuple[Tensor, Options]:
    """This rank's checked class probabilities, and the options that are left to apply."""
    if target.ndim != logits.ndim:
        raise TypeError(f"target must hold class indices, or probabilities in the logits' shape; got {target.dtype}")
    if options.ignore_index >= 0:
        raise ValueError("ignore_index needs class indices, but target holds probabilities")
    target = _vocabulary.local_like("target", _arguments.like_logits("target", target, logits, dim), logits, local)
    if vocab_group is None or not (smoothing := options.label_smoothing):
        return target, options
    # The kernels need the number of all classes on the host, and reading it there would be a host sync.
    wide = readable("target", target).to(real_dtype(local.dtype))
    classes = _vocabulary.total(wide.new_full((), local.shape[-1]), vocab_group)
    return (1 - smoothing) * wide + smoothing / classes, options._replace(label_smoothing=0.0)
