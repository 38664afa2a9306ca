"""Replaces TRL's two fused heads with ours, and tells a trainer that calls neither."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .._core import checks
from ._model_loss import ModelLoss, language_model, patched_loss
from ._trl_heads import DivergenceHead, LogProbHead, has_kernels, summed_loss

_COVERED = ("SFT", "DPO", "KTO", "GRPO", "RLOO", "Distillation")


class Options(NamedTuple):
    backend: str | None = None
    recompute: bool = False


@dataclasses.dataclass
class _Patch:
    options: Options
    replaced: list[tuple[Any, str, Any]]  # the owner, the name, and TRL's own value or None if that is inherited
    is_trained_through: bool = False  # whether a head has run with gradients in this training step


_patches: list[_Patch] = []  # none or one


def install(options: Options) -> None:
    """Raises RuntimeError, and leaves TRL unpatched, if its private functions are not those that we replace."""
    remove()
    patch = _Patch(options, [])
    for owner, name, value in _changes(patch):
        patch.replaced.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, value)
    _patches.append(patch)


def remove() -> None:
    for owner, name, value in _patches.pop().replaced if _patches else ():
        if value is None:
            delattr(owner, name)
        else:
            setattr(owner, name, value)


@contextlib.contextmanager
def installed(options: Options) -> Iterator[None]:
    """Inside the block TRL is patched, with these options added to those of `trl.patch`."""
    before = _patches[0].options if _patches else None
    if before is not None:
        options = Options(options.backend or before.backend, options.recompute or before.recompute)
    if options == before:
        yield
        return
    install(options)
    try:
        yield
    finally:
        remove() if before is None else install(before)


def kind_of(trainer: Any) -> str | None:
    """The TRL class that this trainer is, or derives from."""
    return next((cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")), None)


def is_a(trainer: Any, *kinds: str) -> bool:
    names = {cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.trainer.")}
    return any(f"{kind}Trainer" in names for kind in kinds)


def sums_its_tokens(trainer: Any) -> bool:
    """Whether this is SFT with the plain cross-entropy, the only loss of TRL's that can take our options."""
    is_plain = is_a(trainer, "SFT") and trainer.args.loss_type == "nll"
    return is_plain and trainer.compute_loss_func is None and trainer.label_smoother is None


def why_uncovered(trainer: Any) -> str | None:
    """Why this TRL trainer would not call our heads, as far as that shows before it runs."""
    if not is_a(trainer, *_COVERED):
        return f"{kind_of(trainer)} does not compute its loss with TRL's fused head"
    if is_a(trainer, "SFT") and trainer.compute_loss_func is not None:
        return "compute_loss_func needs the logits"
    if is_a(trainer, "SFT") and trainer.label_smoother is not None and trainer.args.loss_type == "nll":
        return "label_smoothing_factor makes it compute the logits; give the smoothing to patch_loss"
    return None


def why_unpatchable() -> str | None:
    try:
        if not _patches:
            _changes(_Patch(Options(), []))
    except RuntimeError as misfit:
        return str(misfit)
    return None


def _changes(patch: _Patch) -> list[tuple[Any, str, Any]]:
    utils, distillation, sft, base = map(_module, ("utils", "distillation_trainer", "sft_trainer", "base_trainer"))
    changes: list[tuple[Any, str, Any]] = []
    for module, name, head in (
        (utils, "_ChunkedLogProbFunction", LogProbHead),
        (distillation, "ChunkedDivergenceFunction", DivergenceHead),
    ):
        original = getattr(module, name, None)
        # TRL 1.21 has added a last argument, which 1.20 does not pass.
        ours = [argument for argument in _arguments(head.apply)[1:] if argument != "vocab_size"]
        _require(name, getattr(original, "forward", None), ours, _arguments(head.apply)[1:], skip=1)
        changes.append((module, name, _NotedHead(head(original, *patch.options), patch)))
        # These two modules ask this only to decide whether to leave out the padding before they call the head.
        drops_padding = _require("_use_triton", vars(module).get("_use_triton"), ["device"])
        changes.append((module, "_use_triton", functools.partial(_either, drops_padding)))
    arguments = ["self", "model", "inputs", "return_outputs", "num_items_in_batch"]
    compute_loss = _require("SFTTrainer.compute_loss", vars(sft.SFTTrainer).get("compute_loss"), arguments)
    changes.append((sft.SFTTrainer, "compute_loss", _announcing_a_sum(compute_loss)))
    if (trainer := vars(base).get("_BaseTrainer")) is None:
        raise _misfit("it has no _BaseTrainer")
    return [*changes, (trainer, "training_step", _reporting_own_code(trainer, patch))]


def _module(name: str) -> Any:
    if importlib.util.find_spec(f"trl.trainer.{name}") is None:
        raise _misfit(f"it has no trl.trainer.{name}")
    return importlib.import_module(f"trl.trainer.{name}")


def _misfit(reason: str) -> RuntimeError:
    version = importlib.import_module("trl").__version__
    return RuntimeError(f"TRL {version} cannot be patched: {reason}. The patch is tested with TRL 1.20 and 1.21")


def _arguments(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def _require(name: str, function: Any, *accepted: list[str], skip: int = 0) -> Any:
    if not callable(function):
        raise _misfit(f"it has no {name}")
    if (found := _arguments(function)[skip:]) not in accepted:
        raise _misfit(f"{name} takes ({', '.join(found)}), not ({', '.join(accepted[-1])})")
    return function


def _either(drops_padding: Callable[[Any], bool], device: Any) -> bool:
    return has_kernels(device) or drops_padding(device)


@dataclasses.dataclass(frozen=True)
class _NotedHead:
    head: Any
    patch: _Patch

    @torch.compiler.disable
    def apply(self, *args: Any) -> Any:
        self.patch.is_trained_through |= torch.is_grad_enabled()
        return self.head.apply(*args)


def _announcing_a_sum(compute_loss: Callable[..., Any]) -> Callable[..., Any]:
    """SFT's `compute_loss`, which now tells the head when its tokens will be summed, and with which options."""

    @functools.wraps(compute_loss)
    def announcing(self: Any, *args: Any, **kwargs: Any) -> Any:
        context, model = contextvars.copy_context(), language_model(self.model)
        if sums_its_tokens(self):
            context.run(summed_loss.set, patched_loss(model) or ModelLoss(model))
        return context.run(compute_loss, self, *args, **kwargs)

    return announcing


def _reporting_own_code(base: Any, patch: _Patch) -> Callable[..., Any]:
    """The `training_step` of all TRL trainers, which now says if the patch has done nothing for it."""
    own = vars(base).get("training_step")

    def training_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        patch.is_trained_through = False
        loss = (super(base, self).training_step if own is None else own.__get__(self))(*args, **kwargs)
        if not patch.is_trained_through:
            reason = why_uncovered(self) or "it does not call TRL's fused head"
            checks.warn_once(f"trl.patch() leaves {type(self).__name__} on TRL's own code: {reason}")
        return loss

    return training_step
