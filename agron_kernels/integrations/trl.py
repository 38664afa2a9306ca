"""Puts the fused heads under TRL's trainers."""

from __future__ import annotations

import contextvars
import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

if importlib.util.find_spec("trl") is None:
    raise ModuleNotFoundError("this integration needs TRL: pip install 'agron-kernels[trl]'", name="trl")

from .._core import dispatch
from ._causal_loss import CausalLoss, language_model
from ._trl_heads import DivergenceHead, LogProbHead, has_kernels, summed_loss

__all__ = ["patch", "unpatch"]

_replaced: list[tuple[Any, str, Any]] = []  # the owner, the name and TRL's own value


def patch(*, backend: str | None = None) -> None:
    """Make TRL's SFT, DPO, KTO, GRPO, RLOO and distillation trainers use our output layer. Their formulas stay theirs.

    It also holds for trainers that exist already. A call that our kernels do not cover goes to TRL's own code.
    A release of TRL whose private functions have changed raises RuntimeError, and is left as it is.

    Args:
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Example:
        >>> from agron_kernels.integrations import trl
        >>> trl.patch()
        >>> trl.unpatch()
    """
    dispatch.requested(backend)
    unpatch()
    utils, distillation, sft = (_module(name) for name in ("utils", "distillation_trainer", "sft_trainer"))
    changes: list[tuple[Any, str, Any]] = []
    for module, name, head in (
        (utils, "_ChunkedLogProbFunction", LogProbHead),
        (distillation, "ChunkedDivergenceFunction", DivergenceHead),
    ):
        original = getattr(module, name, None)
        _require(name, getattr(original, "forward", None), _arguments(head.apply)[1:], skip=1)
        changes.append((module, name, head(original, backend)))
        # These two modules ask this only to decide whether to leave out the padding before they call the head.
        drops_padding = _require("_use_triton", vars(module).get("_use_triton"), ["device"])
        changes.append((module, "_use_triton", functools.partial(_either, drops_padding)))
    arguments = ["self", "model", "inputs", "return_outputs", "num_items_in_batch"]
    compute_loss = _require("SFTTrainer.compute_loss", vars(sft.SFTTrainer).get("compute_loss"), arguments)
    changes.append((sft.SFTTrainer, "compute_loss", _announcing_a_sum(compute_loss)))
    for owner, name, value in changes:
        _replaced.append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)


def unpatch() -> None:
    """Give TRL its own functions back. Without a patch, this does nothing.

    Example:
        >>> from agron_kernels.integrations import trl
        >>> trl.unpatch()
    """
    while _replaced:
        setattr(*_replaced.pop())


def _module(name: str) -> Any:
    if importlib.util.find_spec(f"trl.trainer.{name}") is None:
        raise _misfit(f"it has no trl.trainer.{name}")
    return importlib.import_module(f"trl.trainer.{name}")


def _misfit(reason: str) -> RuntimeError:
    version = importlib.import_module("trl").__version__
    return RuntimeError(f"TRL {version} cannot be patched: {reason}. The patch is tested with TRL 1.20")


def _arguments(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def _require(name: str, function: Any, expected: list[str], skip: int = 0) -> Any:
    if not callable(function):
        raise _misfit(f"it has no {name}")
    if (found := _arguments(function)[skip:]) != expected:
        raise _misfit(f"{name} takes ({', '.join(found)}), not ({', '.join(expected)})")
    return function


def _either(drops_padding: Callable[[Any], bool], device: Any) -> bool:
    return has_kernels(device) or drops_padding(device)


def _announcing_a_sum(compute_loss: Callable[..., Any]) -> Callable[..., Any]:
    """SFT's `compute_loss`, which now tells the head when its tokens will be summed, and with which options."""

    @functools.wraps(compute_loss)
    def announcing(self: Any, *args: Any, **kwargs: Any) -> Any:
        context, model = contextvars.copy_context(), language_model(self.model)
        if self.args.loss_type == "nll" and self.compute_loss_func is None and self.label_smoother is None:
            loss = model.loss_function
            context.run(summed_loss.set, loss if isinstance(loss, CausalLoss) else CausalLoss(model))
        return context.run(compute_loss, self, *args, **kwargs)

    vars(announcing)["announces_a_sum"] = True
    return announcing
