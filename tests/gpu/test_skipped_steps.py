"""Noticing a stalled run and guarding the buffers make the host wait for nothing."""

import contextlib
import math

import pytest
import torch
from devices import HAS_GPU
from torch import nn

import agron_kernels as ak

pytestmark = [pytest.mark.gpu, pytest.mark.deselect_if(not HAS_GPU, reason="needs a GPU or the pretend device")]


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_stalled_run_is_reported():
    weight = nn.Parameter(torch.ones(3, device="cuda"))
    optimizer, weight.grad = ak.SGD([("weight", weight)]), torch.full_like(weight, math.nan)
    optimizer.step()
    with pytest.warns(UserWarning, match="gradient of weight is not finite"):
        for _ in range(99):
            with no_host_sync():
                optimizer.step()
            optimizer.grad_norm.item()  # as a loop that logs its loss does


def test_a_bad_batch_inside_a_window_leaves_the_buffers():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).to("cuda")
    model.register_buffer("cache", torch.ones(2, device="cuda"), persistent=False)
    step = ak.TrainStep(model, ak.SGD(model.parameters()), loss_fn=lambda model, x: model(x).sum(), accumulate=4)
    x = torch.randn(4, 3, device="cuda")
    step(x)
    before = [t.clone() for t in model.buffers()]
    with no_host_sync():
        step(x * math.inf)
    assert all(map(torch.equal, model.buffers(), before))
    with no_host_sync():
        step(x)
    assert model[1].num_batches_tracked == 2
