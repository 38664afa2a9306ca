"""The arithmetic of each optimizer. reference/rules.py has the same rules in plain PyTorch.

A rule is two functions, and step.py does everything else. `prepare` runs once for each tensor, in float64. It takes the
step count `t`, which is 1 at the first step, and the hyperparameters in the order of the optimizer's `Rule`. It returns
the factors that all the tensor's elements share. `update` gets those as float32. It returns what to subtract from the
weights `p`, and the new state.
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
def _prepare_adamw(t: tl.tensor, settings: tl.tuple) -> tl.tuple:
    lr, beta1, beta2, eps, weight_decay = settings
    return 1 - beta1, beta2, 1 - beta2, eps, lr * weight_decay, lr / _bias(beta1, t), 1 / tl.sqrt(_bias(beta2, t))


@triton.jit
def _update_adamw(g: tl.tensor, p: tl.tensor, state: tl.tuple, factors: tl.tuple) -> tl.tuple:
    m, v = state
    rate1, beta2, rate2, eps, decay, step_size, root_correction = factors
    m = tl.fma(rate1, g - m, m)
    v = tl.fma(rate2 * g, g, beta2 * v)
    denominator = tl.maximum(tl.fma(exact_sqrt(v), root_correction, eps), _LEAST_ROOT)
    return tl.fma(decay, p, step_size * m / denominator), (m, v)


class TritonRule(NamedTuple):
    prepare: Any
    update: Any
    factors: int  # how many `prepare` returns


RULES = {"adamw": TritonRule(_prepare_adamw, _update_adamw, factors=7)}
