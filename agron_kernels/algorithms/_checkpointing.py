"""Activation checkpointing for the length of a run."""

from __future__ import annotations

from torch import nn

from .._core import checks
from .._core.modules import bare
from ._builtin import Builtin
from ._protocol import AlgorithmContext


class ActivationCheckpointing(Builtin):
    """Switches the model's activation checkpointing on for the length of a run.

    It calls the model's `gradient_checkpointing_enable` and `gradient_checkpointing_disable`, or their successors in
    Transformers. If that fails, it warns and the run goes on.

    Args:
        backend: is checked and otherwise unused, because this algorithm runs no kernel.

    Example:
        >>> class Model(nn.Module):
        ...     def gradient_checkpointing_enable(self):
        ...         print("enabled")
        >>> ak.algorithms.ActivationCheckpointing().on_train_begin(ak.algorithms.AlgorithmContext(Model()))
        enabled
    """

    name = "activation_checkpointing"
    category = "memory"
    description = "Has the model make its activations again in backward, instead of keeping them."

    def __init__(self, *, backend: str | None = None) -> None:
        super().__init__(backend)
        self._refused = False

    def on_train_begin(self, ctx: AlgorithmContext) -> None:
        """Switch checkpointing on."""
        self._refused = not _switch(ctx.model, "enable")

    def on_train_end(self, ctx: AlgorithmContext) -> None:
        """Switch checkpointing off, if it could be switched on."""
        if not self._refused:
            _switch(ctx.model, "disable")


def _switch(model: nn.Module, action: str) -> bool:
    model = bare(model)
    # Transformers has renamed the methods, and deprecated the old names.
    kind = "activation" if hasattr(model, f"activation_checkpointing_{action}") else "gradient"
    try:
        getattr(model, f"{kind}_checkpointing_{action}")()
    except Exception as error:  # checkpointing only saves memory, so the run can go on without it
        cause = f"{type(error).__name__}: {error}"
        checks.warn(f"cannot {action} activation checkpointing on {type(model).__name__} ({cause})")
        return False
    return True
