"""What the tests of the fused optimizers share."""

import pytest
import torch
from oracle import assert_same_bits, wide
from torch import nn

# The settings of two groups for each optimizer. All values differ, because kernels take them by position.
GROUPS = {
    "AdamW": ({"weight_decay": 0.1, "amsgrad": True}, {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.0}),
    "Adam": ({"weight_decay": 0.1, "eps": 1e-4}, {"betas": (0.8, 0.7), "eps": 1e-3, "amsgrad": True}),
    "SGD": ({"momentum": 0.9, "nesterov": True}, {"momentum": 0.7, "dampening": 0.2, "weight_decay": 0.1}),
    "Lion": ({"weight_decay": 0.1}, {"betas": (0.613, 0.8)}),
    "LAMB": ({"weight_decay": 0.1}, {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.03}),
    "Muon": (
        {"adjust_lr_fn": "match_rms_adamw", "adam_eps": 1e-4, "ns_steps": 3},
        {"momentum": 0.7, "nesterov": False, "weight_decay": 0.2, "betas": (0.6, 0.8), "adam_eps": 1e-3},
    ),
}
every_optimizer = pytest.mark.parametrize("name", GROUPS)
every_storage = pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8"])
compact_storages = pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])


def holding(*values):
    return nn.ParameterList([nn.Parameter(value) for value in values])


class Linear(nn.Module):
    """A model whose gradients are its inputs."""

    def __init__(self, *values):
        super().__init__()
        self.weights = holding(*values)

    def forward(self, *grads):
        return sum((p * g).sum() for p, g in zip(self.weights, grads, strict=True))


def grouped(name, params):
    """The parameters take turns between the two groups. Returns the groups, and each parameter's settings."""
    groups = [{"params": list(params)[k::2], **settings} for k, settings in enumerate(GROUPS[name])]
    return groups, [GROUPS[name][i % 2] for i in range(len(params))]


def everything(optimizer):
    """Copies of all tensors that a step may write."""
    params = [p for group in optimizer.param_groups for p in group["params"]]
    tensors = [t for p in params for t in (p, *(value for _, value in sorted(optimizer.state.get(p, {}).items())))]
    for ema in optimizer.ema if isinstance(optimizer.ema, list) else filter(None, [optimizer.ema]):
        tensors += [*ema.shadow.values(), ema.num_updates]
    return [t.detach().clone() for t in tensors]


def assert_all_same(first, second):
    for a, b in zip(first, second, strict=True):
        assert_same_bits(a, b)


def step_with(optimizer, params, seeds, size=1.0):
    """One step on random gradients for each seed."""
    for seed in seeds:
        torch.manual_seed(seed)
        for p in params:
            p.grad = size * torch.randn_like(p)
        optimizer.step()


def slot_of(state, key):
    """A slot in float64, read as the docs describe it."""
    if key in state:
        return wide(state[key])
    c, scales = wide(state[f"{key}_codes"]), wide(state[f"{key}_scales"]).repeat_interleave(32, -1)
    return scales * (c / (254 - c.abs()) if state[f"{key}_codes"].dtype is torch.int8 else (c / 255) ** 2)


def master_of(optimizer, p):
    """The weight with its residual, in float64. An integer residual is a share of the way to the next 16-bit number."""
    state, p = optimizer.state[p], p.detach().cpu()
    for key, whole in (("residual_int16", 2**16), ("residual_int8", 2**8)):
        if key in state:
            share = wide(state[key]) / whole
            neighbour = p.nextafter(torch.where(share > 0, torch.inf, 0).to(p.dtype).copysign(p))
            return wide(p) + share.abs() * (wide(neighbour) - wide(p))
    return wide(p) + wide(state.get("residual", 0.0))
