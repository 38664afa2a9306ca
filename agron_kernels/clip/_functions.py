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
    """A fresh key or the caller's stream for this call's noise. None if the call adds no noise."""
    if checks.is_zero(std) or (first := next((g for g in grads if g is not None), None)) is None:
        return None
    if isinstance(generator, NoiseStream):
        return generator
    if generator is None and distributed.world_size() > 1 and not distributed.any_dtensor(grads):
        raise ValueError(
            "with several ranks, gradient noise needs a generator that is seeded alike on all of them; "
            "each rank's own seed would make the replicas drift apart"
        )
    return fresh_key(generator, first.device)


def grad_norm(parameters: Tensor | Iterable[Tensor], norm_type: float = 2.0, *, backend: str | None = None) -> Tensor:
    """The norm of all gradients as one vector, `sum(abs(g) ** p) ** (1 / p)`, from one read of them.

    The result is a 0-d float32, or a float64 if any gradient is. It is finite whenever the gradients are and it fits.
    A gradient that is listed twice counts once.

    Args:
        parameters: a tensor or an iterable of tensors, whose `.grad` is used. One without a gradient is passed over.
        norm_type: the order p of the norm: any positive number, or inf for the largest magnitude.
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Example:
        >>> weight = nn.Parameter(torch.zeros(2))
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> ak.grad_norm([weight])
        tensor(5.)
    """
    return _ops.grad_norm(_grads(parameters), _order(norm_type), backend)


def grad_norms(parameters: Tensor | Iterable[Tensor], norm_type: float = 2.0, *, backend: str | None = None) -> Tensor:
    """The norm of each parameter's gradient, from one read of them. It shows which layer a spike comes from.

    The result is a float32 vector, or a float64 one if any gradient is. A sharded gradient has the norm of the whole.

    Args:
        parameters: a tensor or an iterable of tensors, whose `.grad` is used. One without a gradient gets 0.
        norm_type: the order p of the norm: any positive number, or inf for the largest magnitude.
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Example:
        >>> weight, bias = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(1))
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> ak.grad_norms([weight, bias])
        tensor([5., 0.])
    """
    return _ops.grad_norms(_grads(parameters), _order(norm_type), backend)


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

    If the norm is not finite, all gradients stay as they are. The noise is that of `add_grad_noise_`.

    Args:
        parameters: a tensor or an iterable of tensors, whose `.grad` is used. One without a gradient is passed over.
        max_norm: the largest norm that is left alone, as a number or a 0-d tensor. `math.inf` only measures.
        norm_type: the order p of the norm: any positive number, or inf for the largest magnitude.
        error_if_nonfinite: raise RuntimeError if the norm is not finite. On a GPU this costs a host sync.
        foreach: ignored, and accepted so that calls of PyTorch's function keep working.
        clip_value: also limit the magnitude of each element to this.
        noise_std: the standard deviation of the noise.
        generator: one key is drawn from this for the call's noise, or else from torch's default generator. With
            several ranks and no DTensor, it is required: seed it alike on all replicas.
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Example:
        >>> weight = nn.Parameter(torch.zeros(2))
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> ak.clip_grad_norm_([weight], max_norm=1.0), weight.grad
        (tensor(5.), tensor([0.6000, 0.8000]))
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

    Args:
        parameters: a tensor or an iterable of tensors, whose `.grad` is used. One without a gradient is passed over.
        std: the standard deviation of the noise, as a number or a 0-d tensor.
        generator: one key is drawn from this for the call's noise, or else from torch's default generator. With
            several ranks and no DTensor, it is required: seed it alike on all replicas.
        backend: "triton", "native" or "reference". None chooses for each tensor.

    Example:
        >>> weight = nn.Parameter(torch.zeros(2))
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> ak.add_grad_noise_([weight], std=0.01)
        >>> weight.grad.round()
        tensor([3., 4.])
    """
    std = checks.scalar("std", std, checks.NON_NEGATIVE)
    grads = _grads(parameters)
    _ops.clip_(grads, None, math.inf, math.inf, std, _source(grads, std, generator), False, backend)
