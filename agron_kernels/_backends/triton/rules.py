"""The arithmetic of each optimizer. reference/rules.py has the same rules in plain PyTorch.

A rule is two functions, and step.py does everything else. `prepare` runs once for each tensor, in float64. It takes the
step count `t`, which is 1 at the first step, and the hyperparameters in the order of the optimizer's `Rule`. It returns
the factors that all the tensor's elements share, of which the first two are the rate and the decay. If the step has
`norms`, the third is 0 unless their ratio applies. `direction` gets the factors as float32, with the slots that the
tensor has. It returns the direction and the new state.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .elements import exact_sqrt

# The floor of the denominator, which avoids 0 / 0 when `v` and `eps` are 0. It is the root of the smallest float32.
_LEAST_ROOT = tl.constexpr(2.0**-74.5)


@triton.jit
def _bias(beta: tl.tensor, t: tl.tensor) -> tl.tensor:
    """1 - beta ** t. It needs float64: at 0.999 and t = 1, float32 would keep four digits."""
    return 1 - tl.exp(t * tl.log(beta))


@triton.jit
def _prepare_adam(t: tl.tensor, settings: tl.tuple) -> tl.tuple:
    lr, beta1, beta2, eps, weight_decay, amsgrad, is_decoupled = settings
    decay, coupled_decay = lr * weight_decay * is_decoupled, weight_decay * (1 - is_decoupled)
    root_correction = 1 / tl.sqrt(_bias(beta2, t))
    return lr / _bias(beta1, t), decay, coupled_decay, 1 - beta1, beta2, 1 - beta2, eps, root_correction, amsgrad


@triton.jit
def _adam(g: tl.tensor, p: tl.tensor, state: tl.tuple, factors: tl.tuple) -> tl.tuple:
    """With a third slot, this can be AMSGrad."""
    coupled_decay, rate1, beta2, rate2, eps, root_correction, amsgrad = factors[2:9]
    g = tl.fma(coupled_decay, p, g)
    m = tl.fma(rate1, g - state[0], state[0])
    v = tl.fma(rate2 * g, g, beta2 * state[1])
    divisor = v
    new: tl.tuple = (m, v)
    if len(state) == 3:
        peak = tl.where(amsgrad != 0, tl.maximum(state[2], v), state[2])
        divisor = tl.where(amsgrad != 0, peak, v)
        new += (peak,)
    return m / tl.maximum(tl.fma(exact_sqrt(divisor), root_correction, eps), _LEAST_ROOT), new


@triton.jit
def _prepare_sgd(t: tl.tensor, settings: tl.tuple) -> tl.tuple:
    lr, momentum, dampening, weight_decay, nesterov = settings
    is_on = momentum != 0  # otherwise a buffer that exists stays as it is
    keep, intake = tl.where(is_on, momentum, 1.0), tl.where(is_on, tl.where(t == 1, 1.0, 1 - dampening), 0.0)
    of_gradient = tl.where(is_on, nesterov, 1.0)
    return lr, tl.zeros_like(lr), weight_decay, keep, intake, of_gradient, tl.where(of_gradient != 0, momentum, 1.0)


@triton.jit
def _sgd(g: tl.tensor, p: tl.tensor, state: tl.tuple, factors: tl.tuple) -> tl.tuple:
    coupled_decay, keep, intake, of_gradient, of_momentum = factors[2:]
    g = tl.fma(coupled_decay, p, g)
    if len(state) == 1:
        state = (tl.fma(keep, state[0], intake * g),)
        g = tl.fma(of_momentum, state[0], of_gradient * g)
    return g, state


@triton.jit
def _prepare_lion(t: tl.tensor, settings: tl.tuple) -> tl.tuple:
    lr, beta1, beta2, weight_decay = settings
    return lr, lr * weight_decay, beta1, 1 - beta1, beta2, 1 - beta2


@triton.jit
def _lion(g: tl.tensor, p: tl.tensor, state: tl.tuple, factors: tl.tuple) -> tl.tuple:
    beta1, rate1, beta2, rate2 = factors[2:]
    mix = tl.fma(beta1, state[0], rate1 * g)
    return tl.where(mix > 0, 1.0, tl.where(mix < 0, -1.0, 0.0)), (tl.fma(beta2, state[0], rate2 * g),)


@triton.jit
def _prepare_adamw(t: tl.tensor, settings: tl.tuple) -> tl.tuple:
    return _prepare_adam(t, settings + (tl.zeros_like(t), tl.zeros_like(t) + 1))  # noqa: RUF005


@triton.jit
def _prepare_lamb(t: tl.tensor, settings: tl.tuple) -> tl.tuple:
    """Its own three factors, and then AdamW's at a learning rate of 1."""
    lr, beta1, beta2, eps, weight_decay, always_adapt = settings
    adamw = _prepare_adamw(t, (tl.zeros_like(t) + 1, beta1, beta2, eps, weight_decay))
    return (lr, tl.zeros_like(lr), tl.where(weight_decay != 0, 1.0, always_adapt)) + adamw  # noqa: RUF005


@triton.jit
def _lamb(g: tl.tensor, p: tl.tensor, state: tl.tuple, factors: tl.tuple) -> tl.tuple:
    u, state = _adam(g, p, state, factors[3:])
    return tl.fma(factors[4], p, factors[3] * u), state


@triton.jit
def _prepare_muon(t: tl.tensor, settings: tl.tuple) -> tl.tuple:
    """The factors of a matrix, and then AdamW's. Both share the rate `lr`."""
    lr, _, _, _, weight_decay, momentum, nesterov, _ = settings
    own = (lr, lr * weight_decay, momentum, 1 - momentum, nesterov)
    return own + _prepare_adamw(t, (tl.zeros_like(t) + 1,) + settings[1:5])  # noqa: RUF005


@triton.jit
def _muon(g: tl.tensor, p: tl.tensor, state: tl.tuple, factors: tl.tuple) -> tl.tuple:
    """A weight with two slots takes AdamW. The direction of the others is orthogonalised before it is used."""
    if len(state) == 2:
        u, state = _adam(g, p, state, factors[5:])
        u *= factors[5]
    else:
        keep, intake, nesterov = factors[2:5]
        state = (tl.fma(keep, state[0], intake * g),)
        u = tl.where(nesterov != 0, tl.fma(keep, state[0], intake * g), state[0])
    return u, state


class TritonRule(NamedTuple):
    prepare: Any
    direction: Any
    factors: int  # how many `prepare` returns


RULES = {
    "adam": TritonRule(_prepare_adam, _adam, factors=9),
    "sgd": TritonRule(_prepare_sgd, _sgd, factors=7),
    "lion": TritonRule(_prepare_lion, _lion, factors=6),
    "lamb": TritonRule(_prepare_lamb, _lamb, factors=12),
    "muon": TritonRule(_prepare_muon, _muon, factors=14),
}
