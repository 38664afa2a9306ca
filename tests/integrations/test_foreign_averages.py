"""A run goes on from the state of diffusers' `EMAModel` or timm's `ModelEmaV3`, with the settings of docs/ema.md."""

import importlib.util
import runpy
from pathlib import Path

import pytest
import torch
from algorithms.algorithm_support import through_a_file
from torch import nn

import agron_kernels as ak


def network():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 3))
    model[0].bias.requires_grad_(False)
    model[3].weight = model[2].weight
    return model


def train(model):
    model(torch.randn(5, 3))
    for p in model.parameters():
        p.data += torch.randn_like(p) * p.requires_grad


def timms_class():
    """From its own file, which needs only torch. The package imports torchvision, so `pip install --no-deps timm`."""
    if (spec := importlib.util.find_spec("timm")) is None:
        pytest.skip("timm is not installed")
    return runpy.run_path(str(Path(spec.origin).parent / "utils" / "model_ema.py"))["ModelEmaV3"]


def power(decay, t):
    return (1 - (1 + t / 2.0) ** -0.75).clamp(0.4, decay)


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {"warmup": "ratio", "start_after": 1}),
        ({"use_ema_warmup": True, "update_after_step": 5}, {"warmup": "power", "start_after": 6}),
        (
            {"use_ema_warmup": True, "inv_gamma": 2.0, "power": 0.75, "min_decay": 0.4},
            {"warmup": power, "start_after": 1},
        ),
    ],
)
def test_diffusers(theirs, ours, trainable):
    model = network()
    parameters = [p for p in model.parameters() if p.requires_grad or not trainable]
    truth = pytest.importorskip("diffusers.training_utils").EMAModel(parameters, 0.7, **theirs)
    ema = ak.EMA(model, 0.7, **ours)
    for step in range(20):
        if step == 4:
            ema.load_state_dict(through_a_file(truth.state_dict()))
        train(model)
        truth.step(parameters)
        if step >= 4:
            ema.update()
            with ema.swapped():
                torch.testing.assert_close(parameters, truth.shadow_params)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: torch.compile(model, backend="eager")])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {"buffers": "average", "start_after": 1}),
        ({"exclude_buffers": True, "update_after_step": 5}, {"start_after": 6}),
        ({"use_warmup": True}, {"warmup": "power", "start_after": 1, "trainable_only": True}),
        ({"use_warmup": True, "warmup_gamma": 2.0, "warmup_power": 0.75, "min_decay": 0.4},
         {"warmup": power, "start_after": 1, "buffers": "ignore"}),
    ],
)  # fmt: skip
def test_timm(theirs, ours, wrap):
    model = network()
    model[3].weight = nn.Parameter(torch.ones(3, 3))  # timm would move a tied weight twice a step.
    truth, ema = timms_class()(wrap(model), 0.7, **theirs), ak.EMA(model, 0.7, **ours)
    for step in range(20):
        if step == 4:
            with pytest.raises(ValueError, match="num_updates"):
                ema.load_state_dict(truth.state_dict())
            ema.load_state_dict(through_a_file(truth.state_dict()) | {"num_updates": step})
        train(model)
        truth.update(wrap(model), step + 1)
        if step >= 4:
            ema.update()
            expected = dict(zip(model.state_dict(), truth.state_dict().values(), strict=True))
            torch.testing.assert_close(ema.shadow, {name: expected[name] for name in ema.shadow})


def test_timms_layout_with_a_tied_weight():
    truth, ema = nn.ModuleDict({"module": network()}), ak.EMA(model := network())
    ema.load_state_dict(truth.state_dict())
    ema.copy_to(model)
    torch.testing.assert_close(model.state_dict(), truth.module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"shadow_params": [torch.ones(1)], "optimization_step": 1}, "has 1 tensors, but the model has 2"),
        ({"shadow_params": [torch.ones(1), torch.ones(1, 2)], "optimization_step": 1}, "other shape"),
        ({"shadow_params": [torch.ones(1, 2), torch.ones(1)]}, "optimization_step"),
        ({"shadow_params": None, "optimization_step": 1}, "shadow_params"),
        ({"module.weight": torch.ones(1, 2)}, "missing: bias"),
        ({"module.weight": torch.ones(1, 2), "module.bias": torch.ones(1), "module.gain": torch.ones(1)}, "gain"),
    ],
)
def test_a_state_of_another_model_changes_nothing(state, message):
    ema = ak.EMA(model := nn.Linear(2, 1))
    with pytest.raises((TypeError, ValueError), match=message):
        ema.load_state_dict(state)
    torch.testing.assert_close(ema.shadow, dict(model.named_parameters()), rtol=0, atol=0)
