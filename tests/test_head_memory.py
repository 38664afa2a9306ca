"""The peak memory of the head at the sizes of real models.

The GPU's path runs on `meta` tensors, with kernels that only allocate their results. The CPU's runs for real.
"""

import types
import weakref

import pytest
import torch
from allocations import peak_memory
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import agron_kernels as ak
from agron_kernels._backends.loss_protocol import Stats, new_results, new_stats
from agron_kernels._core import dispatch
from agron_kernels.losses import _products

SHAPES = [
    (1024, 4096, 128256), (2048, 4096, 128256), (8192, 4096, 128256), (16384, 2048, 128256),
    (256, 640, 262144), (4100, 640, 262144), (2200, 576, 50257), (65536, 4096, 32000),
]  # fmt: skip
FORMS = {
    "cross-entropy": ak.linear_cross_entropy,
    "logprob": lambda *x, **o: ak.linear_token_stats(*x, **o).logprob.sum(),
    "distillation": lambda h, w, _, **o: ak.linear_distillation_loss(h, w, h, w, **o),
}


class Peak(TorchDispatchMode):
    """The most bytes that were alive at once in the storages that ops have made."""

    def __init__(self):
        super().__init__()
        self.live = self.most = self.multiplications = 0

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
        self.most = max(self.most, self.live)
        return result


@pytest.fixture
def on_gpu(monkeypatch):
    """Runs a form, forward and backward, and returns its `Peak`."""
    kernels = types.SimpleNamespace(
        loss_stats=lambda logits, other, loss, *_: Stats(new_stats(logits, loss)),
        loss_finish=lambda stats, loss: new_results(stats.values, loss),
        loss_grad=lambda *_: None,
    )
    monkeypatch.setattr(dispatch, "implementation", lambda name: kernels)
    monkeypatch.setattr(_products, "_has_wide_product", lambda a: True)

    def run(form, shape, dtype=torch.bfloat16, frozen=False, **options):
        with torch.device("meta"):
            hidden, weight = (torch.empty(n, shape[1], dtype=dtype, requires_grad=True) for n in shape[::2])
            target, leaves = torch.empty(shape[0], dtype=torch.long), [hidden] if frozen else [hidden, weight]
        with Peak() as peak:
            torch.autograd.grad(FORMS[form](hidden, weight.requires_grad_(not frozen), target, **options), leaves)
        return peak

    return run


def limit(bytes):
    return 1.05 * bytes + 150e6


def lesser_baseline(form, shape, size, frozen):
    """`F.linear` with a loss in place, or chunks of 512 MiB or 1,024 rows into a float32 dW that is then rounded."""
    (rows, features, classes), matrices = shape, 1 + (form == "distillation")
    row, weight = matrices * classes * size, 0 if frozen else classes * features
    chunk = -(-rows // -(-rows // max(1024, (512 << 20) // row))) * row
    return rows * features * size + min(rows * row + weight * size, 4 * weight + max(chunk, weight * size))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("frozen", [False, True])
def test_no_more_than_the_unfused_loss_or_plain_chunks(on_gpu, form, dtype, frozen):
    for shape in SHAPES:
        assert on_gpu(form, shape, dtype, frozen).most <= limit(lesser_baseline(form, shape, dtype.itemsize, frozen)), (
            shape
        )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("frozen", [False, True])
def test_recompute_holds_the_results_and_a_sum_for_hidden(on_gpu, form, frozen):
    for rows, features, classes in SHAPES:
        results = 2 * features * (rows + (0 if frozen else classes))
        peak = on_gpu(form, (rows, features, classes), frozen=frozen, recompute=True)
        assert peak.most <= limit(results + 4 * rows * features), (rows, features, classes)


@pytest.mark.parametrize(("rows", "products"), [(8192, 3), (8200, 4)])
def test_logprob_takes_three_products_up_to_twice_as_many_rows_as_features(on_gpu, rows, products):
    assert on_gpu("logprob", (rows, 4096, 128256)).multiplications == products * rows * 4096 * 128256


@pytest.mark.parametrize("options", [{}, {"chunk_size": 8}, {"recompute": True}], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_cpu_holds_the_weight_gradient_once(dtype, options):
    """Beside it there is only a float32 sum for chunks of 16 bits, and a few blocks that are widened."""
    hidden, weight = (torch.randn(rows, 512).to(dtype).requires_grad_() for rows in (16, 40000))
    peak = peak_memory(lambda: ak.linear_cross_entropy(hidden, weight, torch.arange(16), **options).backward())
    needs_sum = dtype is torch.bfloat16 and "chunk_size" in options
    assert weight.nbytes <= peak <= weight.nbytes * (3 if needs_sum else 1) + 13e6
