"""The ops under the settings, tools and extremes that reach other code on a card than on the CPU."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from devices import HAS_GPU, IS_PRETEND
from gpu_support import Card, card_only, in_new_process, logits_and_target, parameters
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import agron_kernels as ak
from agron_kernels._backends import extension
from agron_kernels._core import torch_compat

IS_CARD = HAS_GPU and not IS_PRETEND
IS_LARGE_CARD = IS_CARD and torch.cuda.get_device_properties(0).total_memory > 38e9


def check_head(rig, dtype, rows=24, features=64, classes=203, chunk_size=10, around=None):
    leaves = parameters(rig, shapes=[(rows, features), (classes, features), (classes,)], dtype=dtype)
    (hidden, weight, bias), target = leaves, torch.randint(classes, (rows,), device=rig.device)
    weight.detach().div_(8)
    with around or contextlib.nullcontext():
        options = {"linear_bias": bias, "chunk_size": chunk_size, "backend": rig.backend}
        found = torch.autograd.grad(ak.linear_cross_entropy(hidden, weight, target, **options), leaves)
    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    for own, truth in zip(found, torch.autograd.grad(F.cross_entropy(F.linear(*wide), target), wide), strict=True):
        assert (own - truth).norm() <= 0.03 * truth.norm()


def test_a_16_bit_head_under_the_flop_counter(rig):
    check_head(rig, torch.bfloat16, around=(counter := FlopCounterMode(display=False)))
    assert counter.get_total_flops() >= 2 * 24 * 64 * 203  # It does not count products in place.


def test_a_float16_head_while_products_may_accumulate_in_float16(rig):
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        check_head(rig, torch.float16)
        assert torch.backends.cuda.matmul.allow_fp16_accumulation
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.fixture(params=["cublas", "cublaslt"] if IS_CARD else ["default"])
def _each_blas_with_nan_in_new_memory(request):
    torch.use_deterministic_algorithms(True, warn_only=True)  # has `torch.empty` fill its result
    torch.backends.cuda.preferred_blas_library(request.param)
    yield
    torch.backends.cuda.preferred_blas_library("default")
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("_each_blas_with_nan_in_new_memory")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sizes", [(41, 64, 1001, 40), (1, 64, 9, 1), (6, 3, 1003, 1), (64, 64, 7, 8)])
def test_the_products_of_a_head_with_one_row_or_class_left_over(rig, dtype, sizes):
    check_head(rig, dtype, *sizes)


def optimizer_step(rig):
    optimizer = ak.AdamW(params := parameters(rig), 0.1, max_norm=1.0, backend=rig.backend)
    return (lambda: optimizer.step()), params


def ema_update(rig):
    ema = ak.EMA(params := parameters(rig), 0.5, backend=rig.backend)
    for p in params:
        p.detach().add_(1)
    return (lambda: ema.update()), list(ema.shadow.values())


@pytest.mark.needs_card("compiler")
@pytest.mark.parametrize("eager_calls", [0, 1])
@pytest.mark.parametrize("make", [optimizer_step, ema_update])
def test_a_compiled_call_writes_what_the_eager_one_does(rig, make, eager_calls):
    """After an eager call the tables are cached, and a tracer would get as far as the launch."""
    (call, found), (eager, expected) = make(rig), make(rig)
    for run in (*[call] * eager_calls, *[torch.compile(call)] * 3, *[eager] * (eager_calls + 3)):
        run()
    assert_close(found, expected)


def test_a_grad_scaler_with_an_overflow_needs_no_host_sync(rig):
    sides, factors = [], torch.tensor([1.0, 2.0, math.inf, 3.0], device=rig.device)
    for kind, options in ((ak.AdamW, {"backend": rig.backend}), (torch.optim.AdamW, {"fused": True})):
        optimizer, scaler = kind(params := parameters(rig), 0.1, **options), torch.amp.GradScaler(rig.device, 1024.0)
        for i in range(4):
            optimizer.zero_grad()
            scaler.scale(sum(p.square().sum() for p in params) * factors[i]).backward()
            with rig.no_host_sync() if i and kind is ak.AdamW else contextlib.nullcontext():
                scaler.step(optimizer)
                scaler.update()
        sides.append(params)
    assert_close(*sides)


def test_no_value_of_a_scalar_selects_a_variant(rig):
    """Triton would specialise on 1 and on multiples of 16, but a launch looks its variant up without the values."""
    for rows, classes, ignored in ((1, 16, 1), (16, 16, 16), (7, 13, -100), (1, 2048, 1), (3, 2049, 2**40)):
        logits, target = logits_and_target(rig, rows, classes)
        found = ak.cross_entropy(logits, target.zero_(), ignore_index=ignored, backend=rig.backend)
        assert_close(found, F.cross_entropy(logits, target, ignore_index=ignored))
    on_device = torch.tensor(2.0, device=rig.device)
    for limit in (1, 16, 0.3, on_device, on_device.double() + 1, torch.tensor(4.0), 1):
        ak.clip_grad_norm_(params := parameters(rig), limit, backend=rig.backend)
        assert ak.grad_norm(params, backend=rig.backend).item() == pytest.approx(float(limit), rel=1e-5)


def check_a_step_with_noise_and_dither(rig):
    params, reference = (parameters(rig, shapes=[(4160,)], dtype=torch.bfloat16) for _ in range(2))
    for own, backend in ((params, rig.backend), (reference, "reference")):
        options = {"noise_std": 0.1, "generator": torch.Generator().manual_seed(0), "state_dtype": "int8"}
        ak.SGD(own, 0.1, momentum=0.9, backend=backend, **options).step()
    assert_close(params, reference)


@pytest.mark.needs_card("processes")
def test_products_that_wrap_on_purpose_pass_under_triton_debug(rig):
    in_new_process(rig, check_a_step_with_noise_and_dither, TRITON_DEBUG="1")


def check_first_use_without_memory(_):
    logits = torch.ones(8, 1 << 18, device="cuda")  # in the pool of large blocks, so a small one needs a new segment
    torch.cuda.set_per_process_memory_fraction(1e-6)
    with pytest.raises(torch.OutOfMemoryError):
        ak.z_loss(logits)
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert ak.backend_for(logits) == "triton"


@card_only("limit on memory")
def test_a_lack_of_memory_at_the_first_launch_is_not_remembered():
    in_new_process(Card(), check_first_use_without_memory)


@card_only("launcher")
def test_no_fast_path_has_fallen_back():
    from agron_kernels._backends.triton import direct, norms

    ak.grad_norm(parameters(Card()))
    variants = norms.total_norm_kernel._variants
    assert variants and all(variants.values()) and not direct.has_launch_hooks() and torch_compat._raw_stream
    assert extension.module.calls_libtorch_directly()
    assert torch.version.hip or extension.cuda_launcher(torch.device("cuda", 0))[1] is None


@pytest.mark.gpu
@pytest.mark.deselect_if(not IS_LARGE_CARD, reason="needs a card with 40 GB")
def test_more_than_2_to_the_31_elements():
    """It is one test, so that parallel workers never hold two such tensors. It takes about 25 GB."""
    p = torch.zeros(2**31 + 4097, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    p.grad = torch.ones_like(p)
    assert ak.grad_norm([p]).item() == pytest.approx(p.numel() ** 0.5, rel=1e-2)
    window = ak.GradAccumulator([p], 1)
    window.add()
    window.flush()
    del window
    ak.SGD([p], 0.5).step()
    assert [bound.item() for bound in p.detach().aminmax()] == [-0.5, -0.5]
    del p
    for rows, classes in ((17000, 128256), (2**21 + 5, 1024)):
        logits = torch.randn(rows, classes, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        target, last = torch.ones(rows, dtype=torch.long, device="cuda"), logits[-8:].detach().double().requires_grad_()
        ak.cross_entropy(logits, target, reduction="sum").backward()
        F.cross_entropy(last, target[-8:], reduction="sum").backward()
        assert_close(logits.grad[-8:].double(), last.grad, rtol=1e-2, atol=1e-7)
        del logits
    torch.cuda.empty_cache()
