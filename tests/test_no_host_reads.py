"""Every public op on `meta` tensors, where reading a value raises, and on fake ones, which have no memory."""

import pytest
import torch
from oracle import with_grads
from torch import nn
from torch._subclasses import FakeTensorMode

import agron_kernels as ak


@pytest.fixture(autouse=True)
def _on_meta():
    with torch.device("meta"):
        yield


def scalar():
    return torch.empty(())


def trained(model):
    model(torch.empty(5, 3)).sum().backward()
    return model


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_losses(reduction):
    hidden, weight = torch.empty(6, 4, requires_grad=True), torch.empty(9, 4, requires_grad=True)
    logits, target = hidden @ weight.T, torch.empty(6, dtype=torch.long)
    options = {"weight": torch.empty(9), "label_smoothing": 0.1, "z_weight": scalar(), "softcap": 3.0}
    losses = [
        ak.logsumexp(logits),
        ak.z_loss(logits, scalar(), mask=target > 0, reduction=reduction),
        ak.cross_entropy(logits, target, reduction=reduction, **options),
        ak.linear_cross_entropy(hidden, weight, target, reduction=reduction, chunk_size=4, **options),
    ]
    sum(loss.sum() for loss in losses).backward()
    assert weight.grad.is_meta and weight.grad.shape == (9, 4)


def test_clip_and_noise():
    parameters = with_grads(torch.empty(3), torch.empty(2, 2).half())
    ak.add_grad_noise_(parameters, scalar(), generator=torch.Generator())
    assert ak.grad_norm(parameters, 3.0).is_meta
    assert ak.clip_grad_norm_(parameters, scalar(), clip_value=scalar(), noise_std=scalar()).is_meta
    with pytest.raises(RuntimeError, match="meta"):  # the one read that a caller can ask for
        ak.clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True)


@pytest.mark.parametrize("warmup", [None, "exponential", "ratio", "power", "debias"])
def test_ema(warmup):
    ak.ema_update_([torch.empty(3)], [torch.empty(3).half()], scalar())
    with pytest.raises(TypeError, match="cannot be checked"):  # whether a 16-bit average would stall
        ak.ema_update_([torch.empty(3).half()], [torch.empty(3)], scalar())
    ema = ak.EMA(network(), scalar(), warmup=warmup, update_every=2)
    ema.update()
    with ema.swapped():
        assert ema.num_updates.is_meta


def test_accumulation():
    model = trained(network())
    accumulator = ak.GradAccumulator(model.parameters(), 2)
    assert not accumulator.add(scalar())
    assert accumulator.backward(model(torch.empty(5, 3)).sum(), scalar())
    accumulator.flush()
    assert model[0].weight.grad.is_meta


def test_adamw():
    model = trained(network())
    ema = ak.EMA(model, warmup="ratio", update_every=2)
    optimizer = ak.AdamW(model.parameters(), scalar(), max_norm=scalar(), noise_std=scalar(), ema=ema)
    optimizer.grad_scale, optimizer.found_inf = scalar(), scalar()
    optimizer.step()
    assert optimizer.skipped.is_meta and optimizer.grad_norm.is_meta


def test_fake_cpu_tensors_never_reach_a_kernel():
    with FakeTensorMode(), torch.device("cpu"):
        logits = torch.empty(4, 9, requires_grad=True)
        ak.cross_entropy(logits, torch.empty(4, dtype=torch.long)).backward()
        ak.ema_update_([torch.empty(4, 9)], [logits], 0.9)
        assert ak.backend_for(logits) == "reference"
        assert ak.clip_grad_norm_([logits], 1.0, noise_std=0.1).shape == ()
