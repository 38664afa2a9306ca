"""The fused cross-entropy as the `loss_function` of a Transformers model."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from .._core import checks, dispatch, modules, torch_compat
from ..losses import cross_entropy
from . import _bypass
from ._deferred_logits import DeferredLogits, DeferringForward
from ._head import fusable_head

Model = TypeVar("Model", bound=nn.Module)


@dataclasses.dataclass(frozen=True, eq=False)
class CausalLoss:
    """A replacement for Transformers' `ForCausalLMLoss`, with the same arguments.

    It is not an nn.Module, because assigning one to `model.loss_function` would register a submodule and leave the
    loss as it was.
    """

    model: nn.Module = dataclasses.field(repr=False)
    z_weight: float = 0.0
    label_smoothing: float = 0.0
    fuse_linear: bool = False
    backend: str | None = None
    usage: _bypass.Usage = dataclasses.field(default_factory=_bypass.Usage, repr=False)
    z_totals: Tensor | None = None  # if given, the sum of the z terms and the number of their tokens are added to it

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"usage": _bypass.Usage()} | state)  # pickles of the first release have none

    def __call__(
        self,
        logits: Tensor | DeferredLogits,
        labels: Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        if shift_labels is None:
            # Shifting the labels instead of slicing the logits saves a copy of the logits' gradient.
            shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        target = shift_labels.reshape(logits.shape[:-1]).to(logits.device)
        reduction, logs_z = "mean" if num_items_in_batch is None else "sum", self.z_totals is not None
        options = self.options()
        options.update(ignore_index=ignore_index, reduction=reduction, return_z_loss=logs_z)
        if isinstance(logits, DeferredLogits):
            loss = logits.cross_entropy(target, **options)
        else:
            loss = cross_entropy(logits, target, dim=-1, **options)
        if logs_z:
            (loss, z_term), tokens = loss, (target != ignore_index).sum()
            self.record(loss, z_term * tokens if reduction == "mean" else z_term, tokens)
        else:
            self.usage.count_backward_passes(loss)
        if num_items_in_batch is None:
            return loss
        # This counts the targets of all accumulated micro-batches. If there are none, the loss is 0.
        count = num_items_in_batch.to(loss.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
        return loss / (count + (count == 0))

    def options(self) -> dict[str, Any]:
        """Those of `cross_entropy`. Only training has a z term, so that `eval_loss` stays a log-perplexity."""
        z_weight = self.z_weight if self.model.training else 0.0
        return {"label_smoothing": self.label_smoothing, "z_weight": z_weight, "backend": self.backend}

    def record(self, loss: Tensor, z_sum: Tensor, tokens: Tensor | int) -> None:
        """Note that `loss` was computed with these options."""
        self.usage.count_backward_passes(loss)
        if self.z_totals is not None and self.model.training:
            self.z_totals.add_(torch.stack([z_sum, torch.zeros_like(z_sum) + tokens]).to(self.z_totals.device))


def language_model(model: Any) -> Any:
    """The model that computes the loss, under DDP, torch.compile and peft."""
    model = modules.bare(model)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def why_unpatchable(model: nn.Module) -> str | None:
    """The reason why this model's loss cannot be replaced, or None if it can."""
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        return f"{name} is not a Transformers model"
    forwards = [inspect.unwrap(vars(cls)["forward"]) for cls in type(model).__mro__ if "forward" in vars(cls)]
    if not any("loss_function" in forward.__code__.co_names for forward in forwards):
        return f"{name}.forward does not call self.loss_function"
    loss = model.loss_function
    if loss is not ForCausalLMLoss and not isinstance(loss, CausalLoss):
        return f"the loss of {name} is {getattr(loss, '__name__', type(loss).__name__)}, not a causal language model's"
    return None


def patch_loss(
    model: Model,
    *,
    z_weight: float = 0.0,
    label_smoothing: float = 0.0,
    fuse_linear: bool = False,
    backend: str | None = None,
) -> Model:
    """Give a causal language model the fused cross-entropy, in place, and return the model.

        loss = mean(cross_entropy(logits, next_token) + z_weight * logsumexp(logits) ** 2)

    A later call replaces the options. If the model is then trained on some other loss, the z-loss and the smoothing
    cannot be applied, and a warning says so. TRL's SFT applies them after `trl.patch()`.

    Args:
        model: a Transformers model. It may be compiled, or wrapped by DDP, FSDP2, accelerate or peft.
        z_weight: the factor of the z-loss, which is added in training mode only.
        label_smoothing: the share of each target that is spread over all classes, in [0, 1].
        fuse_linear: in training mode and with labels, compute the head inside the loss, a chunk at a time, and return
            `logits=None`. The head must be a plain `nn.Linear`, which may be in peft's `modules_to_save` or under
            FSDP2. The model may only scale and softcap its output. Anything else raises ValueError.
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
    inner = language_model(model)
    if reason := why_unpatchable(inner):
        raise TypeError(f"patch_loss cannot replace this model's loss: {reason}")
    if fuse_linear:
        defer_logits(inner)
    if z_weight or label_smoothing:
        _bypass.watch(inner)
        if _warn_if_bypassed not in torch_compat.forward_pre_hooks(model):
            model.register_forward_pre_hook(_warn_if_bypassed, with_kwargs=True)
    inner.loss_function = CausalLoss(inner, z_weight, label_smoothing, bool(fuse_linear), backend)
    return model


def defer_logits(model: Any) -> None:
    """Make the model withhold its logits whenever its `loss_function` has `fuse_linear` set."""
    fusable_head(model)
    # An earlier call may have installed a DeferringForward, which accelerate may have wrapped since.
    if not isinstance(inspect.unwrap(model.forward, stop=_is_deferring), DeferringForward):
        model.forward = DeferringForward(model)


def _is_deferring(forward: Any) -> bool:
    return isinstance(forward, DeferringForward)


def _warn_if_bypassed(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A forward pre-hook that notices withheld labels. Unlike `_bypass.watch`, it also serves a compiled model."""
    if torch.compiler.is_compiling() or not (model.training and torch.is_grad_enabled()):
        return
    if len(args) <= 1 and kwargs.get("labels") is None:
        _bypass.warn_if_options_are_lost(language_model(model).loss_function)
