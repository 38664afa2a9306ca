"""Activation checkpointing for the length of a run."""

from __future__ import annotations

from torch import nn

from .._core.modules import bare
from ._builtin import Builtin
from ._protocol import AlgorithmContext


class ActivationCheckpointing(Builtin):
    """Switches the model's activation checkpointing on for the length of a run.

    It calls the model's `gradient_checkpointing_enable` and `gradient_checkpointing_disable`, or their successors in
    Transformers. A model that already has it on keeps it on.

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
    _was_on = False  # before the run

    def __init__(self, *, backend: str | None = None) -> None:
        super().__init__(backend)

    def on_train_begin(self, ctx: AlgorithmContext) -> None:
        """Switch checkpointing on."""
        model = bare(ctx.model)
        self._was_on = bool(getattr(model, f"is_{_kind(model)}_checkpointing", False))
        if not self._was_on:
            _switch(model, "enable")

    def on_train_end(self, ctx: AlgorithmContext) -> None:
        """Leave the model as it was."""
        if not self._was_on:
            _switch(bare(ctx.model), "disable")


def _kind(model: nn.Module) -> str:
    """Transformers has renamed the methods, and deprecated the old names."""
    return "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"


def _switch(model: nn.Module, action: str) -> None:
    if (switch := getattr(model, name := f"{_kind(model)}_checkpointing_{action}", None)) is None:
        raise TypeError(f"activation_checkpointing needs a model with {name}(), and {type(model).__name__} has none")
    switch()
