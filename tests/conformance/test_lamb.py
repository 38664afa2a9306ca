"""When LAMB takes its trust ratio. test_optimizers.py has its formula, and test_pickles_v2.py its older states."""

import copy
import pickle

import oracle
import pytest
import torch
from optimizer_support import holding, step_with
from oracle import assert_close, wide

import agron_kernels as ak


def test_a_zero_bias_without_decay_moves_at_the_rate():
    (bias,) = params = holding(torch.zeros(4))
    optimizer, bias.grad = ak.LAMB([{"params": params, "weight_decay": 0.0}], 1e-3), torch.ones(4)
    for _ in range(1000):
        optimizer.step()
    torch.testing.assert_close(bias.detach(), -torch.ones(4), rtol=1e-4, atol=0)


@pytest.mark.parametrize("number", [float, torch.tensor])
def test_a_group_takes_the_ratio_if_it_decays_or_always_adapts(number, backend):
    settings = [(0.0, False), (0.0, True), (0.1, False), (0.1, True)]
    params = holding(*(10 * torch.randn(40) for _ in settings))
    starts, groups = list(map(wide, params)), []
    for p, (decay, always) in zip(params, settings, strict=True):
        p.grad = torch.randn(40)
        groups.append({"params": [p], "weight_decay": number(decay), "always_adapt": always})
    ak.LAMB(groups, 0.1, backend=backend).step()
    for p, start, (decay, always) in zip(params, starts, settings, strict=True):
        u = oracle.Adam(start, eps=1e-6).direction(wide(p.grad)) + decay * start
        assert_close(p, start - 0.1 * u * (start.norm() / u.norm() if decay or always else 1))


@pytest.mark.parametrize("always_adapt", [False, True])
def test_the_choice_is_saved(always_adapt):
    params = holding(torch.randn(3))
    first, second = ak.LAMB(params, always_adapt=always_adapt), ak.LAMB(params, always_adapt=not always_adapt)
    step_with(first, params, [0])
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for optimizer in (second, pickle.loads(pickle.dumps(first))):
        assert optimizer.param_groups[0]["always_adapt"] is always_adapt


def test_a_state_of_adam_leaves_the_choice_alone():
    optimizer = ak.LAMB(params := holding(torch.randn(3)))
    for kind in (ak.AdamW, torch.optim.AdamW):
        optimizer.load_state_dict(kind(params).state_dict())
        assert optimizer.param_groups[0]["always_adapt"] is False
