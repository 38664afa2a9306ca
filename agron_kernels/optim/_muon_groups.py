"""Sorts a model's parameters into those that Muon takes and those that AdamW does."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .._core import checks, modules

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CONTAINERS = (nn.ParameterList, nn.ParameterDict, nn.utils.parametrize.ParametrizationList)
# Models keep many tables and biases as bare parameters, which only their names tell from a linear map.
_NO_MAP = re.compile(
    r"(^|_)(bias\w*|emb|embed\w*|pos|position\w*|w?pe|tokens?|table|latents|queries|codebook|gamma|beta|scale|log)(_|\d|$)",
    re.IGNORECASE,
)
_NO_MAP_MODULE = re.compile(r"(Embedding|Norm(\dd)?)$")
_ADAPTED = ("base_layer", "original_module")  # where peft's wrappers keep the layer that they stand for

_MATRIX, _STACK, _ADAMW = range(3)
_SETTINGS = ({"use_muon": True, "flatten": True}, {"use_muon": True, "flatten": False}, {"use_muon": False})


def muon_groups(model: nn.Module) -> list[dict[str, Any]]:
    """The parameter groups for `Muon`, with each trainable parameter once, as `(name, parameter)`.

    They come in this order, and an empty one is left out:

        "use_muon": True, "flatten": True     matrices, and the filters of convolutions
        "use_muon": True, "flatten": False    stacks of matrices, such as experts
        "use_muon": False                     embeddings, position tables, the output layer and all that is no matrix

    The output layer is what `get_output_embeddings()` gives, or else the last `nn.Linear`. A parameter outside
    PyTorch's own layers is judged by its shape and name, so look at the result for a model of your own.

    Args:
        model: any module, also under peft, DDP, FSDP2 or `torch.compile`. Shard it first.

    Example:
        >>> model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 4), nn.Linear(4, 10, bias=False))
        >>> [(group["use_muon"], [name for name, _ in group["params"]]) for group in ak.muon_groups(model)]
        [(True, ['1.weight']), (False, ['0.weight', '1.bias', '2.weight'])]
    """
    checks.instance("model", model, nn.Module)
    modules.reshard(model)
    output = {id(p) for layer in _output_layers(model) for p in layer.parameters()}
    found: dict[int, tuple[str, Tensor, int]] = {}
    for name, p, owner, role in _parameters(model, "", None, ""):
        if nn.parameter.is_lazy(p):
            raise ValueError(f"{name} has no shape yet; run a forward pass before muon_groups")
        if p.requires_grad:
            first_name, _, other_use = found.get(id(p), (name, p, _MATRIX))
            found[id(p)] = first_name, p, max(other_use, _ADAMW if id(p) in output else _kind(p, owner, role))
    members = [[(name, p) for name, p, own in found.values() if own == kind] for kind in range(len(_SETTINGS))]
    return [{"params": params, **settings} for params, settings in zip(members, _SETTINGS, strict=True) if params]


def _parameters(module: nn.Module, prefix: str, owner: Any, role: str) -> Iterator[tuple[str, Tensor, nn.Module, str]]:
    """Each parameter with its name, the layer that uses it, and what that layer calls it or its container."""
    module = modules.bare(module)
    is_container = owner is not None and (isinstance(module, _CONTAINERS) or role == "parametrizations")
    owner = owner if is_container else module
    for key, p in module.named_parameters(recurse=False, remove_duplicate=False):
        yield prefix + key, p, owner, f"{role}_{key}" if is_container else key
    for key, child in module.named_children():
        yield from _parameters(child, f"{prefix}{key}.", owner, key)


def _kind(p: Tensor, owner: nn.Module, role: str) -> int:
    layer = type(owner).__name__
    if p.ndim < 2 or p.is_complex() or _NO_MAP.search(role):
        return _ADAMW
    if not isinstance(owner, (nn.Linear, *_CONVOLUTIONS)) and (
        isinstance(owner, nn.Embedding | nn.EmbeddingBag) or _NO_MAP_MODULE.search(layer)
    ):
        return _ADAMW
    if p.ndim == 3 and not (isinstance(owner, (nn.Bilinear, *_CONVOLUTIONS)) or "Conv" in layer):
        return _STACK if min(p.shape[1:]) > 1 and (len(p) > 1 or "Expert" in layer) else _ADAMW
    return _MATRIX if 1 < len(p) < p.numel() else _ADAMW


def _output_layers(model: nn.Module) -> list[nn.Module]:
    every = list(model.modules())
    getters = [module.get_output_embeddings for module in every if hasattr(type(module), "get_output_embeddings")]
    if named := [layer for get in getters if isinstance(layer := get(), nn.Module)]:  # type: ignore[operator]
        return named
    last = [module for module in every if isinstance(module, nn.Linear)][-1:]
    wrappers = [module for module in every if any(name in _ADAPTED for name, _ in module.named_children())]
    return [*last, *(wrapper for wrapper in wrappers if not set(last).isdisjoint(wrapper.modules()))]
