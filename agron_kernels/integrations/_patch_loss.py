"""`patch_loss`, which gives a Transformers model the fused loss for good."""

from __future__ import annotations

import dataclasses
from typing import TypeVar

from torch import nn

from .._core import checks, dispatch, torch_compat
from . import _bypass, _forward
from ._head import fusable_head
from ._model_loss import language_model, loss_of

Model = TypeVar("Model", bound=nn.Module)


def patch_loss(
    model: Model,
    *,
    z_weight: float = 0.0,
    label_smoothing: float = 0.0,
    fuse_linear: bool = False,
    recompute: bool = False,
    backend: str | None = None,
) -> Model:
    """Give a causal, masked or encoder-decoder language model the fused cross-entropy, in place, and return the model.

        loss = mean(cross_entropy(logits, target) + z_weight * logsumexp(logits) ** 2)

    A later call replaces the options. A backward pass that would lose the z term or the smoothing raises RuntimeError:
    one that trains the model on another loss than its own, or on the loss of evaluation mode.

    Args:
        model: a Transformers model. It may be compiled, or wrapped by DDP, FSDP2, DeepSpeed, accelerate or peft.
        z_weight: the factor of the z-loss, which is added in training mode only.
        label_smoothing: the share of each target that is spread over all classes, in [0, 1].
        fuse_linear: in training mode and with labels, compute the head inside the loss, for the rows that have a
            target, and return `logits=None`. The head must be a plain `nn.Linear`, which may be sharded or in peft's
            `modules_to_save`. The model may reshape its logits, and give them a scale, a bias and a softcap. Anything
            else raises ValueError.
        recompute: as in `agron_kernels.linear_cross_entropy`, save memory at the cost of one more matrix product.
            It needs `fuse_linear`.
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> from agron_kernels.integrations.transformers import patch_loss
        >>> config = GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
        >>> ids = torch.randint(16, (2, 5))
        >>> model = patch_loss(GPT2LMHeadModel(config), z_weight=1e-4, fuse_linear=True)
        >>> outputs = model(ids, labels=ids)
        >>> outputs.loss.backward()
        >>> outputs.logits is None
        True
    """
    checks.instance("model", model, nn.Module)
    dispatch.requested(backend)
    z_weight = checks.number("z_weight", z_weight, checks.NON_NEGATIVE)
    label_smoothing = checks.number("label_smoothing", label_smoothing, checks.UNIT)
    checks.instance("recompute", recompute, bool)
    if recompute and not fuse_linear:
        raise ValueError("recompute is a schedule of the fused head; set fuse_linear=True")
    inner = language_model(model)
    try:
        loss = loss_of(inner)
    except TypeError as reason:
        raise TypeError(f"patch_loss cannot replace this model's loss: {reason}") from None
    loss = dataclasses.replace(
        loss, z_weight=z_weight, label_smoothing=label_smoothing, fuse_linear=bool(fuse_linear), recompute=recompute,
        backend=backend,
    )  # fmt: skip
    if fuse_linear:
        fusable_head(inner)
    if isinstance(model, nn.DataParallel) and _forward.needs_wrapper(loss):
        raise ValueError(_forward.NO_DATA_PARALLEL)

    if z_weight or label_smoothing:
        _bypass.watch(inner)
    for module in (inner, model):  # peft skips the hooks of the model inside it
        if _forward.keep_patched not in torch_compat.forward_pre_hooks(module):
            module.register_forward_pre_hook(_forward.keep_patched, with_kwargs=True)
    _forward.set_loss(inner, loss)
    return model
