"""Bytes, instructions, launches and programs of the public ops, as ptxsim counts them."""

from __future__ import annotations

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from triton_support import needs_ptxsim, randn

import agron_kernels as ak
from agron_kernels._backends.triton.shapes import SHAPES

triton = pytest.importorskip("triton")
ptxsim = pytest.importorskip("ptxsim")
triton_counts = pytest.importorskip("triton_counts")

pytestmark = needs_ptxsim

MULTIPROCESSORS = 132
EACH_CASE = pytest.mark.parametrize("case", triton_counts.CASES, ids=lambda case: case.name)

count = functools.cache(triton_counts.count)


@EACH_CASE
def test_our_kernels_meet_their_targets(case):
    counts = count(case)
    assert case.floor <= counts.bytes <= triton_counts.MAX_BYTES_OVER_FLOOR * case.floor
    assert counts.wide_share >= triton_counts.MIN_WIDE_SHARE
    assert counts.instructions <= case.instructions
    assert counts.launches <= case.launches
    assert counts.spill_bytes == 0


@EACH_CASE
def test_few_torch_kernels_run_beside_ours(case):
    assert len(count(case).torch_kernels) <= case.torch_kernels


def test_the_head_reads_each_logit_once():
    (case,) = (case for case in triton_counts.CASES if "head" in case.name)
    assert count(case).bytes <= 6.5


def test_few_wide_rows_fill_the_gpu():
    logits = randn(4, 262144, dtype=torch.bfloat16).requires_grad_()
    with ptxsim.record() as launches:
        ak.z_loss(logits, backend="triton").backward()
    forward, _merge, backward = (launch.grid[0] * launch.grid[1] for launch in launches)
    assert min(forward, backward) >= MULTIPROCESSORS


USUAL_LOSSES = {
    "z-loss": lambda x, target, mask, z: ak.z_loss(x, mask=mask, reduction="sum", backend="triton"),
    "cross-entropy": lambda x, target, mask, z: ak.cross_entropy(x, target, inplace_backward=True, backend="triton"),
    "every option": lambda x, target, mask, z: ak.cross_entropy(
        x, target, label_smoothing=0.1, z_weight=z, softcap=5.0, return_z_loss=True, backend="triton"
    )[0],
    "each row": lambda x, target, mask, z: ak.cross_entropy(x, target, reduction="none", backend="triton"),
    "logprob": lambda x, target, mask, z: ak.token_stats(x, target, backend="triton").logprob,
    "entropy": lambda x, target, mask, z: ak.token_stats(x, target, backend="triton").entropy,
    "distillation": lambda x, target, mask, z: ak.distillation_loss(x, x.detach(), mask=mask, backend="triton"),
    "soft targets": lambda x, target, mask, z: ak.cross_entropy(x, x.detach(), z_weight=z, backend="triton"),
}


@pytest.mark.parametrize("width", [64, 9000], ids=["narrow", "cut into segments"])
@pytest.mark.parametrize("loss", USUAL_LOSSES.values(), ids=USUAL_LOSSES)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_usual_loss_of_sliced_logits_takes_three_launches(loss, width, checkpointed):
    """Checkpointing runs the two of forward again."""
    logits, upstream = randn(2, 4, width, dtype=torch.bfloat16)[:, :-1].requires_grad_(), torch.tensor(0.5)
    target, z = torch.tensor([[0, -100, 2], [3, 4, 5]]), torch.tensor(0.01)
    mask = target > 0
    with ptxsim.record() as launches, triton_counts.TorchKernels() as torch_kernels:
        value = (functools.partial(checkpoint, loss, use_reentrant=False) if checkpointed else loss)(
            logits, target, mask, z
        )
        torch.autograd.grad(value, logits, upstream.expand_as(value))
    # The range of a z weight is checked only if it is a CPU tensor, as ptxsim's are.
    assert len(launches) == 3 + 2 * checkpointed and set(torch_kernels.names) <= {"_local_scalar_dense"}


def test_a_repeated_loss_follows_the_launch_shapes(monkeypatch):
    logits, grids = randn(4, 262144, dtype=torch.bfloat16).requires_grad_(), []
    for programs in (8, 8, 16):
        monkeypatch.setattr(SHAPES, "wide_programs", programs)
        with ptxsim.record() as launches:
            ak.z_loss(logits, backend="triton").backward()
        grids.append([launch.grid[0] * launch.grid[1] for launch in launches])
    assert grids == [[8, 4, 8], [8, 4, 8], [16, 4, 16]]


def test_one_huge_tensor_fills_the_gpu():
    parameter = torch.empty(2**22, requires_grad=True)
    parameter.grad = torch.ones(2**22)
    with ptxsim.record() as launches:
        ak.clip_grad_norm_(parameter, 1.0, backend="triton")
    norm, _total, scale = (launch.grid[0] for launch in launches)
    assert min(norm, scale) >= MULTIPROCESSORS


_ROWS_SPREAD_OUT = pytest.mark.xfail(
    triton.__version__.startswith("3.6."), reason="Triton 3.6 lays the threads along the first axis of the narrow tile"
)


@pytest.mark.parametrize("width", [*(pytest.param(odd, marks=_ROWS_SPREAD_OUT) for odd in (15, 63)), 64, 256])
def test_narrow_rows_share_programs(width):
    """The bound on instructions fails if a compiler lays the tile out so that a thread works on many rows."""
    logits = randn(1024, width, dtype=torch.bfloat16).requires_grad_()
    with ptxsim.record() as launches:
        ak.z_loss(logits, backend="triton").backward()
    assert [launch.grid[0] <= 1024 // 8 for launch in launches] == [True, True, True]
    assert sum(launch.instructions for launch in launches) <= 70 * logits.numel()


def test_launches_follow_the_dtypes_and_not_the_tensors():
    parameters = [torch.ones(4, dtype=dtype, requires_grad=True) for dtype in (torch.float32, torch.bfloat16) * 100]
    for p in parameters:
        p.grad = torch.ones_like(p)
    with ptxsim.record() as launches:
        ak.clip_grad_norm_(parameters, 1.0, backend="triton")
    assert len(launches) == 2 + 1 + 2
