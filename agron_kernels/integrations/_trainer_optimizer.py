"""The fused optimizer that a `TrainingArguments` names."""

from __future__ import annotations

from typing import Any

import torch
from transformers import Trainer, TrainingArguments

from ..optim import SGD, AdamW, Lion

_CLASSES = {"adamw_torch": AdamW, "adamw_torch_fused": AdamW, "sgd": SGD, "lion_32bit": Lion}


def class_and_options(args: TrainingArguments) -> tuple[type, dict[str, Any]]:
    """In the form of Trainer's `optimizer_cls_and_kwargs`. Trainer itself makes the groups, with their weight decay."""
    name = str(getattr(args.optim, "value", args.optim))
    if name not in _CLASSES:
        raise ValueError(
            f"fused_optimizer=True has no optimizer for optim={name!r}, only for {', '.join(_CLASSES)}. "
            'For 8-bit state, give one of those state_dtype="int8"'
        )
    if args.optim_args and name != "sgd":
        raise ValueError(f"optim={name!r} takes no optim_args, got {args.optim_args!r}")
    options: dict[str, Any] = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2)}
    if name != "lion_32bit":  # for which Trainer would import bitsandbytes
        options = Trainer.get_optimizer_cls_and_kwargs(args)[1]
        options.pop("fused", None)
    return _CLASSES[name], options | {"generator": torch.Generator().manual_seed(args.seed)}
