"""Activation checkpointing for the length of a run."""

from __future__ import annotations

from torch import nn

from .._core import checks
from .._core.modules import bare
from ._builtin import Builtin
from ._protocol import AlgorithmContext


class ActivationCheckpointing(Builtin):
    """Calls the model's `gradient_checkpointing_enable` and `_disable` around a run, and warns where that fails."""

    name = "activation_checkpointing"
    category = "memory"
    description = "Has the model make its activations again in backward, instead of keeping them."

    def __init__(self, *, backend: str | None = None) -> None:
        super().__init__(backend)
        self._refused = False

    def on_train_begin(self, ctx: AlgorithmContext) -> None:
        self._refused = not _switch(ctx.model, "enable")

    def on_train_end(self, ctx: AlgorithmContext) -> None:
        if not self._refused:
            _switch(ctx.model, "disable")


def _switch(model: nn.Module, action: str) -> bool:
    model = bare(model)
    # Transformers has renamed the methods, and deprecated the old names.
    kind = "activation" if hasattr(model, f"activation_checkpointing_{action}") else "gradient"
    try:
        getattr(model, f"{kind}_checkpointing_{action}")()
    except Exception as error:  # the run gives the same results without it, so it goes on
        cause = f"{type(error).__name__}: {error}"
        checks.warn(f"cannot {action} activation checkpointing on {type(model).__name__} ({cause})")
        return False
    return True
