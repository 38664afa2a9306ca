"""The global gradient norm, clipping by it, and gradient noise."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from .._backends.protocol import Column, Scalar
from .._core import checks, distributed
from .._core.tensor_lists import gradients_of
from . import _ops
from ._noise import NoiseStream, fresh_key


def _grads(parameters: Tensor | Iterable[Tensor]) -> Column:
    parameters = checks.as_list("parameters", parameters)
    if not torch.compiler.is_compiling():
        distributed.refuse_hidden_shards(parameters)
    try:
        return gradients_of(parameters)
    except AttributeError:
        checks.tensors("parameters", parameters)
        raise


def _order(norm_type: float | str) -> float:
    return checks.number("norm_type", math.inf if norm_type == "inf" else norm_type, checks.POSITIVE_OR_INF)


def _source(grads: Column, std: Scalar, generator: torch.Generator | NoiseStream | None) -> Tensor | NoiseStream | None:
    """Where this call's noise comes from; None if it has none."""
    first = next((g for g in grads if g is not None), None)
    if first is None or checks.is_zero(std):
        return None
    if isinstance(generator, NoiseStream):
        return generator
    eager = not torch.compiler.is_compiling()
    if eager and generator is None and distributed.world_size() > 1 and not distributed.any_dtensor(grads):
        checks.warn_once(
            "gradient noise without a generator follows each rank's own seed, so replicas drift apart unless "
            "the seeds are equal; pass a generator that is seeded alike on all ranks"
        )
    return fresh_key(generator, first.device)


def grad_norm(parameters: Tensor | Iterable[Tensor], norm_type: float = 2.0, *, backend: str | None = None) -> Tensor:
    """The norm of all gradients as one vector: a 0-d float32 (float64 if any gradient is).

    It is finite whenever the gradients are and the result fits. A gradient that is listed twice counts once.
    """
    return _ops.grad_norm(_grads(parameters), _order(norm_type), backend)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: Scalar,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    clip_value: Scalar | None = None,
    noise_std: Scalar = 0.0,
    generator: torch.Generator | NoiseStream | None = None,
    backend: str | None = None,
) -> Tensor:
    """Replaces `torch.nn.utils.clip_grad_norm_`, and returns the norm before clipping.

    In one read pass and at most one write pass, each gradient becomes

        clamp(g * min(1, max_norm / (norm + 1e-6)), -clip_value, clip_value) + noise_std * N(0, 1)

    If the norm is not finite, all gradients stay as they are; `error_if_nonfinite` then raises RuntimeError, at the
    price of a host read. `foreach` is ignored. The noise is that of `add_grad_noise_`.
    """
    max_norm = checks.scalar("max_norm", max_norm, checks.POSITIVE_OR_INF)
    clip_value = math.inf if clip_value is None else checks.scalar("clip_value", clip_value, checks.POSITIVE_OR_INF)
    noise_std = checks.scalar("noise_std", noise_std, checks.NON_NEGATIVE)
    order, grads = _order(norm_type), _grads(parameters)
    source = _source(grads, noise_std, generator)
    return _ops.clip_(grads, order, max_norm, clip_value, noise_std, source, bool(error_if_nonfinite), backend)


def add_grad_noise_(
    parameters: Tensor | Iterable[Tensor],
    std: Scalar,
    *,
    generator: torch.Generator | NoiseStream | None = None,
    backend: str | None = None,
) -> None:
    """Add `std * N(0, 1)` to every gradient, made inside the kernel from one key drawn from `generator`.

    A value depends only on that key, the parameter's position and the element's row-major index. Noise on a batch
    gradient regularises. It is not differential privacy, which needs per-sample clipping: see Opacus.
    """
    std = checks.scalar("std", std, checks.NON_NEGATIVE)
    grads = _grads(parameters)
    _ops.clip_(grads, None, math.inf, math.inf, std, _source(grads, std, generator), False, backend)
