"""The peak memory and the products of a head on a GPU, counted on `meta` tensors at the sizes of real models.

The kernels only allocate their results, which is all that ours do. The tests hold these counts to their limits, and
benchmarks/gpu_counts.py publishes them.
"""

import types
import weakref
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import agron_kernels as ak
from agron_kernels._backends.loss_protocol import Stats, new_results, new_stats
from agron_kernels._core import dispatch
from agron_kernels.losses import _products

SHAPES = [(1024, 4096, 128256), (2048, 4096, 128256), (8192, 4096, 128256), (16384, 2048, 128256)]
VARIANTS = {
    "`F.linear`, `F.cross_entropy` in float32": lambda h, w, y: F.cross_entropy(F.linear(h, w).float(), y),
    "`F.linear`, ours in place": lambda h, w, y: ak.cross_entropy(F.linear(h, w), y, inplace_backward=True),
    "`linear_cross_entropy`": ak.linear_cross_entropy,
    "with `recompute=True`": lambda *inputs: ak.linear_cross_entropy(*inputs, recompute=True),
}

_KERNELS = types.SimpleNamespace(
    loss_stats=lambda logits, other, loss, *_: Stats(new_stats(logits, loss)),
    loss_finish=lambda stats, loss: new_results(stats.values, loss),
    loss_grad=lambda *_: None,
)


class Counts(TorchDispatchMode):
    """`peak` is the most bytes that were alive at once in the storages that ops have made."""

    def __init__(self):
        super().__init__()
        self.live = self.peak = self.multiplications = 0

    def _free(self, size):
        self.live -= size

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket is torch.ops.aten.addmm:  # `meta` has no product into a wider dtype
            self.multiplications += args[1].numel() * args[2].shape[1]
            return kwargs["out"]
        result = op(*args, **(kwargs or {}))
        given = [t.untyped_storage() for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        for t in tree_leaves(result):
            if isinstance(t, torch.Tensor) and not any(t.untyped_storage() is storage for storage in given):
                self.live += t.untyped_storage().nbytes()
                weakref.finalize(t.untyped_storage(), self._free, t.untyped_storage().nbytes())
        self.peak = max(self.peak, self.live)
        return result


def count(loss_of, shape, dtype=torch.bfloat16, frozen=False, **options):
    """Forward and backward of `loss_of(hidden, weight, target)`, for [rows, features, classes]."""
    with torch.device("meta"):
        hidden, weight = (torch.empty(n, shape[1], dtype=dtype, requires_grad=True) for n in shape[::2])
        target, leaves = torch.empty(shape[0], dtype=torch.long), [hidden] if frozen else [hidden, weight]
    with (
        mock.patch.object(dispatch, "implementation", lambda name: _KERNELS),
        mock.patch.object(_products, "_has_wide_product", lambda a: True),
        Counts() as counts,
    ):
        torch.autograd.grad(loss_of(hidden, weight.requires_grad_(not frozen), target, **options), leaves)
    return counts
