"""The fused optimizer that a `TrainingArguments` describes."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

from ..optim import SGD, AdamW, Lion, Muon, muon_groups
from ..optim._muon import share_among_replicas
from . import _trainer_state

_CLASSES = {"adamw_torch": AdamW, "adamw_torch_fused": AdamW, "sgd": SGD, "lion_32bit": Lion}


def _name(args: TrainingArguments) -> str:
    return str(getattr(args.optim, "value", args.optim))


def class_and_options(args: TrainingArguments, uses_muon: bool) -> tuple[type, dict[str, Any]]:
    """In the form of Trainer's `optimizer_cls_and_kwargs`. Trainer itself makes the groups, with their weight decay."""
    name, generator = _name(args), torch.Generator().manual_seed(args.seed)
    if name not in _CLASSES:
        raise ValueError(
            f"fused_optimizer has no optimizer for optim={name!r}, only for {', '.join(_CLASSES)}. "
            'For 8-bit state, give one of those state_dtype="int8"'
        )
    if uses_muon and _CLASSES[name] is not AdamW:
        raise ValueError(f'fused_optimizer="muon" steps with Muon and AdamW, not with optim={name!r}; leave that unset')
    if args.optim_args and name != "sgd":
        raise ValueError(f"optim={name!r} takes no optim_args, got {args.optim_args!r}")
    options: dict[str, Any] = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2)}
    if uses_muon:
        options |= {"adam_eps": args.adam_epsilon, "weight_decay": args.weight_decay, "adjust_lr_fn": "match_rms_adamw"}
    elif name != "lion_32bit":  # for which Trainer would import bitsandbytes
        options = Trainer.get_optimizer_cls_and_kwargs(args)[1]
        options.pop("fused", None)
    return Muon if uses_muon else _CLASSES[name], options | {"generator": generator}


def muon_groups_of(model: nn.Module, decaying: Collection[str]) -> list[dict[str, Any]]:
    """`muon_groups`, each divided into the parameters that Trainer decays and those that it does not."""
    names = set(decaying)
    decays = {id(p) for name, p in model.named_parameters() if name in names}
    groups = []
    for group in muon_groups(model):
        groups.append(group | {"params": [pair for pair in group["params"] if id(pair[1]) in decays]})
        groups.append(group | {"params": [pair for pair in group["params"] if id(pair[1]) not in decays]})
        groups[-1]["weight_decay"] = 0.0
    return [group for group in groups if group["params"]]


def share_under_ddp(optimizer: Any, model: nn.Module | None) -> None:
    """Let Muon orthogonalise each matrix on only one of the replicas."""
    for module in model.modules() if model is not None else ():  # torch.compile may wrap it
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return share_among_replicas(optimizer, module.process_group)


def holds_scheduler(args: TrainingArguments, uses_muon: bool) -> bool:
    """Whether the stock optimizer would hold the scheduler for an overflow. torch's fused AdamW does not."""
    return uses_muon or _name(args) != "adamw_torch_fused"


def check_checkpoint(directory: str, is_fused: bool, uses_muon: bool) -> None:
    """Refuse a saved optimizer that Trainer's own, or the one of `fused_optimizer`, could not read."""
    for name in ("optimizer.pt", "optimizer.bin"):  # the second is FSDP's
        groups = _trainer_state.read(os.path.join(directory, name), {}).get("param_groups", ())
        is_muon = any("use_muon" in group and "ns_steps" in group for group in groups)
        is_int8 = any(group.get("state_dtype") == "int8" for group in groups)
        if groups and (is_muon != uses_muon or (is_int8 and not is_fused)):
            kind, setting = ("Muon's", '"muon"') if is_muon else ("int8" if is_int8 else "no Muon", "True")
            raise ValueError(
                f"{name} of this checkpoint holds {kind} state, which this trainer's optimizer cannot read; resume "
                f"with fused_optimizer={setting}"
            )
