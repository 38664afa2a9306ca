"""A mask, target or class weight whose storage was freed gives an error, where reading it would crash."""

import pytest
import torch

import agron_kernels as ak

LOSSES = {
    "mask": lambda x, t, **options: ak.z_loss(x, mask=t, **options),
    "target": ak.cross_entropy,
    "token target": lambda x, t, **options: ak.token_stats(x, t, **options).logprob.sum(),
    "linear target": lambda x, t, **options: ak.linear_cross_entropy(x, torch.eye(4), t, **options),
    "weight": lambda x, t, **options: ak.cross_entropy(x, torch.arange(4), t, **options),
}
CASES = [
    ("mask", torch.bool),
    ("target", torch.int64),
    ("token target", torch.int64),
    ("target", torch.int32),
    ("linear target", torch.int64),
    ("weight", torch.float32),
]


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("name", "kind"), CASES)
def test_freed_before_forward(any_backend, name, kind, stride):
    labels = torch.ones(4 * stride, dtype=kind)[::stride]
    labels.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"storage of {name.split()[-1]}"):
        LOSSES[name](torch.randn(4, 4), labels, backend=any_backend)


@pytest.mark.parametrize(("name", "kind"), CASES[:3])
@pytest.mark.parametrize("create_graph", [False, True])
def test_freed_before_backward(any_backend, name, kind, create_graph):
    logits, labels = torch.randn(4, 4, requires_grad=True), torch.ones(4, dtype=kind)
    loss = LOSSES[name](logits, labels, backend=any_backend)
    labels.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"storage of {name.split()[-1]}"):
        torch.autograd.grad(loss, logits, create_graph=create_graph)
