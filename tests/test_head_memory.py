"""The peak memory of the head: counted on the GPU's path at the sizes of real models, and measured on a CPU."""

import head_counts
import pytest
import torch
from allocations import peak_memory

import agron_kernels as ak

SHAPES = [*head_counts.SHAPES, (256, 640, 262144), (4100, 640, 262144), (2200, 576, 50257), (65536, 4096, 32000)]
FORMS = {
    "cross-entropy": ak.linear_cross_entropy,
    "logprob": lambda *x, **o: ak.linear_token_stats(*x, **o).logprob.sum(),
    "distillation": lambda h, w, _, **o: ak.linear_distillation_loss(h, w, h, w, **o),
}


def on_gpu(form, *arguments, **options):
    return head_counts.count(FORMS[form], *arguments, **options)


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
def test_no_more_than_the_unfused_loss_or_plain_chunks(form, dtype, frozen):
    for shape in SHAPES:
        assert on_gpu(form, shape, dtype, frozen).peak <= limit(lesser_baseline(form, shape, dtype.itemsize, frozen)), (
            shape
        )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("frozen", [False, True])
def test_recompute_holds_the_results_and_a_sum_for_hidden(form, frozen):
    for rows, features, classes in SHAPES:
        results = 2 * features * (rows + (0 if frozen else classes))
        counts = on_gpu(form, (rows, features, classes), frozen=frozen, recompute=True)
        assert counts.peak <= limit(results + 4 * rows * features), (rows, features, classes)


@pytest.mark.parametrize(("rows", "products"), [(8192, 3), (8200, 4)])
def test_logprob_takes_three_products_up_to_twice_as_many_rows_as_features(rows, products):
    assert on_gpu("logprob", (rows, 4096, 128256)).multiplications == products * rows * 4096 * 128256


@pytest.mark.parametrize("options", [{}, {"chunk_size": 8}, {"recompute": True}], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_cpu_holds_the_weight_gradient_once(dtype, options):
    """Beside it there is only a float32 sum for chunks of 16 bits, and a few blocks that are widened."""
    hidden, weight = (torch.randn(rows, 512).to(dtype).requires_grad_() for rows in (16, 40000))
    peak = peak_memory(lambda: ak.linear_cross_entropy(hidden, weight, torch.arange(16), **options).backward())
    needs_sum = dtype is torch.bfloat16 and "chunk_size" in options
    assert weight.nbytes <= peak <= weight.nbytes * (3 if needs_sum else 1) + 13e6
