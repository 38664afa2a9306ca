"""Each optimizer in plain PyTorch: as a formula for one tensor, and as the stock optimizer that is its baseline."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import agron_kernels as ak

LR, BETAS, EPS, WEIGHT_DECAY = 0.25, (0.9, 0.95), 1e-8, 0.1  # large enough to change a 16-bit weight
STEPS_TAKEN = 10  # a first step is only the gradient's sign, which would hide the clip
_MOMENTUM, _MOST_HIDDEN = 0.9, 16384  # a larger matrix is an embedding
_DEBIAS = tuple(1 / (1 - beta ** (STEPS_TAKEN + 1)) for beta in BETAS)
_SHARED: dict[str, Any] = {"lr": LR, "weight_decay": WEIGHT_DECAY}
_MOMENTS = ("exp_avg", "exp_avg_sq")

Optimizers = Sequence[torch.optim.Optimizer]


def _adam_direction(grad: Tensor, mean: Tensor, square: Tensor) -> Tensor:
    mean.lerp_(grad.to(mean.dtype), 1 - BETAS[0])
    square.lerp_((grad * grad).to(square.dtype), 1 - BETAS[1])
    return mean * _DEBIAS[0] / ((square * _DEBIAS[1]).sqrt() + EPS)


def _adamw_(grad: Tensor, weight: Tensor, *moments: Tensor) -> None:
    weight.mul_(1 - LR * WEIGHT_DECAY).sub_(LR * _adam_direction(grad, *moments))


def _adam_(grad: Tensor, weight: Tensor, *moments: Tensor) -> None:
    weight.sub_(LR * _adam_direction(grad + WEIGHT_DECAY * weight, *moments))


def _sgd_(grad: Tensor, weight: Tensor, mean: Tensor) -> None:
    weight.sub_(LR * mean.mul_(_MOMENTUM).add_(grad + WEIGHT_DECAY * weight))


def _lion_(grad: Tensor, weight: Tensor, mean: Tensor) -> None:
    weight.mul_(1 - LR * WEIGHT_DECAY).sub_(LR * mean.lerp(grad, 1 - BETAS[0]).sign())
    mean.lerp_(grad, 1 - BETAS[1])


def _lamb_(grad: Tensor, weight: Tensor, *moments: Tensor) -> None:
    direction = _adam_direction(grad, *moments) + WEIGHT_DECAY * weight
    weight.sub_(LR * weight.norm() / direction.norm() * direction)


def _is_hidden_matrix(weight: Tensor) -> bool:
    return weight.ndim == 2 and 0 < min(weight.shape) <= max(weight.shape) < _MOST_HIDDEN


def _muon_(grad: Tensor, weight: Tensor, mean: Tensor, square: Tensor) -> None:
    if not _is_hidden_matrix(weight):
        return _adamw_(grad, weight, mean, square)
    x = grad.lerp(mean.lerp_(grad, 1 - _MOMENTUM), _MOMENTUM)
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    weight.mul_(1 - LR * WEIGHT_DECAY).sub_(LR * 0.2 * max(x.shape) ** 0.5 * x)


def _foreach_lion_(grads: list[Tensor], weights: list[Tensor], means: list[Tensor]) -> None:
    directions = torch._foreach_lerp(means, grads, 1 - BETAS[0])
    torch._foreach_sign_(directions)
    torch._foreach_mul_(weights, 1 - LR * WEIGHT_DECAY)
    torch._foreach_add_(weights, directions, alpha=-LR)
    torch._foreach_lerp_(means, grads, 1 - BETAS[1])


def _foreach_lamb_(grads: list[Tensor], weights: list[Tensor], means: list[Tensor], squares: list[Tensor]) -> None:
    torch._foreach_lerp_(means, grads, 1 - BETAS[0])
    torch._foreach_mul_(squares, BETAS[1])
    torch._foreach_addcmul_(squares, grads, grads, 1 - BETAS[1])
    roots = torch._foreach_sqrt(squares)
    torch._foreach_add_(roots, EPS / _DEBIAS[1] ** 0.5)
    directions = torch._foreach_mul(weights, WEIGHT_DECAY)
    torch._foreach_addcdiv_(directions, means, roots, _DEBIAS[0] / _DEBIAS[1] ** 0.5)
    ratios = torch._foreach_div(torch._foreach_norm(weights), torch._foreach_norm(directions))
    torch._foreach_addcmul_(weights, directions, ratios, -LR)


class _HandWritten(torch.optim.Optimizer):
    """For an optimizer that PyTorch lacks. `update_` takes lists: the gradients, the weights and each slot."""

    def __init__(self, update_: Callable[..., Any], keys: Sequence[str], params: list[Tensor]) -> None:
        super().__init__(params, {})
        self._update, self._keys = update_, keys

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        params = self.param_groups[0]["params"]
        self._update([p.grad for p in params], params, *([self.state[p][key] for p in params] for key in self._keys))


class Rule(NamedTuple):
    ours: Callable[..., Any]
    keys: tuple[str, ...]  # of its slots, of which the second is a mean square
    update_: Callable[..., None]  # takes a gradient, its weight and each slot
    stock: dict[str, Callable[[list[Tensor]], Optimizers]]  # by the name of the baseline

    def keys_of(self, weight: Tensor) -> tuple[str, ...]:
        return ("momentum_buffer",) if self is MUON and _is_hidden_matrix(weight) else self.keys


def _like_torch(name: str, keys: tuple[str, ...], update_: Callable[..., None], **settings: Any) -> Rule:
    def stock(params: list[Tensor], **how: bool) -> Optimizers:
        return [getattr(torch.optim, name)(params, **_SHARED, **settings, **how)]

    ways: dict[str, dict[str, Any]] = {
        "eager": {"foreach": False},
        "foreach": {"foreach": True},
        "fused": {"fused": True},
    }
    ours = functools.partial(getattr(ak, name), **_SHARED, **settings)
    return Rule(ours, keys, update_, {way: functools.partial(stock, **how) for way, how in ways.items()})


def _by_hand(ours: Any, keys: tuple[str, ...], update_: Callable[..., None], foreach_: Callable[..., None]) -> Rule:
    stock: dict[str, Callable[[list[Tensor]], Optimizers]] = {
        "eager": lambda params: [_HandWritten(lambda *columns: list(map(update_, *columns)), keys, params)],
        "foreach": lambda params: [_HandWritten(foreach_, keys, params)],
    }
    return Rule(functools.partial(ours, **_SHARED, betas=BETAS), keys, update_, stock)


_MUON: dict[str, Any] = {**_SHARED, "momentum": _MOMENTUM, "adjust_lr_fn": "match_rms_adamw"}


def _our_muon(params: list[Tensor], **options: Any) -> ak.Muon:
    groups = [{"params": [p for p in params if _is_hidden_matrix(p) == use], "use_muon": use} for use in (True, False)]
    return ak.Muon(groups, **_MUON, betas=BETAS, adam_eps=EPS, **options)


def _stock_muon(params: list[Tensor], **how: bool) -> Optimizers:
    matrices, others = ([p for p in params if _is_hidden_matrix(p) == use] for use in (True, False))
    return [torch.optim.Muon(matrices, **_MUON), torch.optim.AdamW(others, **_SHARED, betas=BETAS, eps=EPS, **how)]


ADAMW = _like_torch("AdamW", _MOMENTS, _adamw_, betas=BETAS, eps=EPS)
ADAM = _like_torch("Adam", _MOMENTS, _adam_, betas=BETAS, eps=EPS)
SGD = _like_torch("SGD", ("momentum_buffer",), _sgd_, momentum=_MOMENTUM)
LION = _by_hand(ak.Lion, _MOMENTS[:1], _lion_, _foreach_lion_)
LAMB = _by_hand(functools.partial(ak.LAMB, eps=EPS), _MOMENTS, _lamb_, _foreach_lamb_)
MUON = Rule(_our_muon, _MOMENTS, _muon_, {"eager": _stock_muon, "fused": functools.partial(_stock_muon, fused=True)})
