"""A Muon of the release before `flatten`, with the filters of a one-dimensional convolution, loads and continues.

That release wrote the fixture once, with itself on the path:

    python -c "import test_muon_released as test; test.write()"
"""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import agron_kernels as ak

FIXTURE = Path(__file__).parent / "data" / "formats" / "muon_filters_v2.pt"
SHAPES = [(16, 8, 32), (6,)]


def moves(optimizer, steps):
    params = optimizer.param_groups[0]["params"]
    starts = [p.detach().clone() for p in params]
    for step in steps:
        for p in params:
            p.grad = torch.sin(torch.arange(p.numel(), dtype=torch.float64) ** 2 + step).float().view(p.shape)
        optimizer.step()
    return [p.detach() - start for p, start in zip(params, starts, strict=True)]


def make(**options):
    return ak.Muon([nn.Parameter(torch.zeros(shape)) for shape in SHAPES], 0.1, weight_decay=0.0, **options)


def write():
    moves(optimizer := make(state_dtype="int8"), range(3))
    saved = {"pickle": pickle.dumps(optimizer), "state": copy.deepcopy(optimizer.state_dict())}
    torch.save(saved | {"moves": moves(optimizer, [3, 4])}, FIXTURE)


@pytest.mark.parametrize("form", ["pickle", "state"])
def test_it_continues(form):
    saved = torch.load(FIXTURE)
    if form == "pickle":
        optimizer = pickle.loads(saved["pickle"])
    else:
        (optimizer := make(state_dtype="int8", flatten=True)).load_state_dict(saved["state"])
    for found, expected in zip(moves(optimizer, [3, 4]), saved["moves"], strict=True):
        assert (found - expected).norm() < 0.03 * expected.norm()  # That release iterated in bfloat16.
