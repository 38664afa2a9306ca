"""The row primitives against float64, at the edges of their tiles and of the number range."""

from __future__ import annotations

import math
from typing import NamedTuple

import oracle
import pytest
import torch
from triton_support import DEVICE, assert_close, assert_same, kernels, needs_ptxsim, randn, tensor

from agron_kernels._backends.loss_protocol import Kind, Loss, Stat, Upstream
from agron_kernels._backends.triton.shapes import SHAPES

BF16 = torch.bfloat16
BOTH_KERNELS = pytest.mark.parametrize("width", [7, 5001], ids=["narrow", "wide"])


class Rows(NamedTuple):
    logits: torch.Tensor
    keep: torch.Tensor | None = None
    target: torch.Tensor | None = None
    class_weight: torch.Tensor | None = None
    softcap: float | None = None

    def loss(self, **settings) -> Loss:
        smooths, fields = self.class_weight is not None, {name: getattr(self, name) for name in self._fields[1:]}
        kind = Kind.LOGSUMEXP if self.target is None else Kind.CROSS_ENTROPY
        return Loss(kind, spread=0.1 * smooths, with_nll_sum=smooths, **fields, **settings)

    def stats(self) -> torch.Tensor:
        return kernels.loss_stats(self.logits, None, self.loss()).values


def plain(logits, **options) -> Rows:
    outer, inner, width = logits.shape
    return Rows(logits, target=torch.arange(outer * inner, device=DEVICE) * 7919 % width, **options)


def full(logits, softcap=30.0, **options) -> Rows:
    """Every option at once: NLL_SUM and the `c` term come with the class weights."""
    return plain(logits, class_weight=randn(logits.shape[2]).abs(), softcap=softcap, **options)


def run(rows: Rows, out=None):
    """The statistics, the gradient, and the factors (a, b, c) that it was made with."""
    count = len(rows.target)
    smooth = rows.class_weight is not None
    a, g, stats = randn(count, seed=1), randn(count, seed=2).sign() * 0.75, rows.stats()
    out = torch.full(rows.logits.shape, math.nan, dtype=rows.logits.dtype, device=DEVICE) if out is None else out
    upstream = Upstream(value=g, logsumexp=a - g)
    kernels.loss_grad(rows.logits, None, rows.loss(), stats, tensor([1.0, smooth / 64, 0.0, 0.0]), upstream, out)
    return stats, out, (upstream.logsumexp + g, -g, -g / 64 if smooth else None)


def check(rows: Rows, out=None) -> None:
    x = rows.logits.flatten(0, 1).to(torch.float64, copy=True).requires_grad_()
    stats, out, (a, b, c) = run(rows, out)

    y = x if rows.softcap is None else torch.where(x == -math.inf, x, rows.softcap * torch.tanh(x / rows.softcap))
    top = y.detach().amax(1, keepdim=True)
    log_sum = (y - top).logsumexp(1, keepdim=True)
    nll = (top - y) + log_sum
    truth = [top, log_sum, top + log_sum, nll.gather(1, rows.target[:, None])]
    objective = a[:, None] * log_sum + b[:, None] * y.gather(1, rows.target[:, None])
    if c is not None:
        truth.append((rows.class_weight * nll).sum(1, keepdim=True))
        objective = objective + c[:, None] * (rows.class_weight * y).sum(1, keepdim=True)
    (grad,) = torch.autograd.grad(objective.sum(), x)

    kept = tensor(True) if rows.keep is None else rows.keep[:, None]
    assert_close(stats.T, torch.where(kept, torch.cat(truth, 1), 0), atol=2e-6)
    assert_close(out.flatten(0, 1), torch.where(kept, grad, 0), atol=3e-7, rtol=1e-5)


@pytest.mark.parametrize("width", [1, 2, 15, 16, 17, 63, 64, 65, 255, 256, 257, 1023, 1024])
def test_narrow_widths(width):
    for count in (1, 2, 31, 32, 33, 129):
        check(plain(randn(1, count, width, dtype=BF16)))


@pytest.mark.parametrize("width", [1025, 4095, 4096, 4097, 8191, 8192, 8193, 12288, 50257, 262144])
def test_wide_rows_cut_into_segments(width):
    check(plain(randn(1, 3, width, dtype=BF16)))


@pytest.mark.parametrize(("count", "width"), [(511, 4097), (512, 1025), (512, 4096), (513, 8193), (1, 2**20 + 1)])
def test_either_side_of_the_cut(count, width):
    check(plain(randn(1, count, width, dtype=BF16)))


@pytest.mark.parametrize("width", [1, 7, 15, 2047, 2048, 2049, 6001])
def test_weights_smoothing_and_softcap(width):
    check(full(randn(2, 3, width) * 4, softcap=5.0))


@pytest.mark.parametrize("width", [16, 4104])
@pytest.mark.parametrize(("shift", "out_shift"), [(0, 1), (1, 0), (3, 3), (3, 11), (7, 62), (63, 63)])
def test_logits_and_out_are_misaligned_independently(width, shift, out_shift):
    out = randn(1, 2, width, dtype=BF16, shift=out_shift)
    check(plain(randn(1, 2, width, dtype=BF16, shift=shift)), out)


def test_target_in_head_body_and_tail():
    target = tensor([0, 1, 30, 31, 32, 4095, 4096, 4097, 4126, 4127, 8191, 8192, 8199])
    check(Rows(randn(1, 1, 8200, dtype=BF16, shift=1).expand(1, len(target), -1), target=target))


@BOTH_KERNELS
def test_two_leading_strides_and_nothing_written_between_rows(width):
    logits = randn(3, 5, width, dtype=BF16)
    check(plain(logits[:, :-1]))
    padded = torch.full((5, 3, width + 3), 7.0, dtype=BF16, device=DEVICE)
    check(plain(logits.transpose(0, 1)), padded[:, :, 1:-2])
    assert (padded[:, :, [0, -2, -1]] == 7).all()


@BOTH_KERNELS
def test_in_place(width):
    logits = randn(2, 3, width, dtype=BF16)
    check(plain(logits), logits)


@BOTH_KERNELS
def test_offsets_beyond_32_bits(width):
    storage = torch.empty(2**31 + width, dtype=BF16, device=DEVICE)  # its other pages are never touched
    logits = storage.as_strided((1, 3, width), (0, 2**30, 1)).copy_(randn(1, 3, width))
    check(plain(logits), logits)


@BOTH_KERNELS
def test_skipped_rows_give_zeros_whatever_they_hold(width):
    keep = tensor([True, False, False, True])
    for rows in (plain(randn(1, 4, width, dtype=BF16), keep=keep), full(randn(1, 4, width), keep=keep)):
        rows.logits[0, 1:3] = math.nan
        check(rows)
        rows.target[1:3] = -100
        stats, grad, _ = run(rows)
        assert not stats[:, 1:3].any() and not grad[0, 1:3].any()


@needs_ptxsim
def test_skipped_rows_are_not_read():
    import ptxsim

    logits = randn(1, 256, 8192, dtype=BF16)
    with ptxsim.record() as launches:
        run(plain(logits, keep=torch.zeros(256, dtype=torch.bool)))
    assert sum(launch.wide_bytes_read for launch in launches) == 0


@BOTH_KERNELS
@pytest.mark.parametrize("bad", [-1, "width", 2**32, -(2**40)])
def test_target_out_of_range_gives_nan(width, bad):
    stats, grad, _ = run(Rows(randn(1, 2, width, dtype=BF16), target=tensor([width if bad == "width" else bad, 0])))
    assert stats[Stat.NLL, 0].isnan() and grad[0, 0].isnan().all()
    assert stats[: Stat.NLL].isfinite().all() and stats[Stat.NLL, 1].isfinite() and grad[0, 1].isfinite().all()


@pytest.mark.parametrize("width", [7, 70000])
@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(BF16).min])
def test_masked_up_to_the_last_class(width, mask):
    logits = torch.full((1, 2, width), mask, dtype=BF16, device=DEVICE)
    logits[0, :, -1] = tensor([1.0, 3e38])
    check(Rows(logits, target=tensor([width - 1] * 2)))


@BOTH_KERNELS
def test_rows_that_are_not_finite(width):
    logits = randn(1, 5, width, dtype=BF16)
    logits[0, 0] = logits[0, 4] = -math.inf
    logits[0, 1, 3] = logits[0, 3, 0] = math.inf
    logits[0, 2:, -1] = math.nan
    stats = Rows(logits).stats()
    expected = tensor([-math.inf, math.inf, math.nan, math.nan, math.nan])
    assert_same(stats[Stat.LOG_SUM], expected)
    assert_same(stats[Stat.LOGSUMEXP], expected)
    assert stats[Stat.MAX, :2].isfinite().all()


@BOTH_KERNELS
def test_large_common_offset(width):
    offsets = tensor([1e8, -1e8])[:, None]
    check(full(randn(1, 2, width) * 8 + offsets, softcap=None))


@BOTH_KERNELS
def test_masked_classes_of_weight_zero_leave_the_sum_finite(width):
    rows = full(randn(1, 2, width), softcap=None)
    rows.logits[:, :, : width - 2] = torch.finfo(torch.float32).min
    rows.class_weight[: width - 2] = 0
    check(rows)


def test_softcap_keeps_relative_accuracy_and_minus_infinity():
    x = torch.cat([torch.logspace(-30, 4, 3000), torch.linspace(0, 150, 3000)]).to(DEVICE)
    x = torch.cat([x, -x, tensor([math.inf])])
    stats = full(x.view(1, -1, 1)).stats()
    assert_close(stats[Stat.MAX], 30 * torch.tanh(x.double() / 30), atol=0, rtol=4e-7)

    stats = full(tensor([[[0.0, -math.inf, -math.inf]]]), softcap=1.0).stats()
    assert_close(stats[Stat.LOGSUMEXP], tensor([0.0]))


@needs_ptxsim
@BOTH_KERNELS
def test_approximate_instructions_stay_in_tolerance(width, monkeypatch):
    monkeypatch.setenv("PTXSIM_APPROX", "1")
    check(plain(randn(1, 9, width, dtype=BF16)))
    check(full(randn(1, 9, width) * 2, softcap=5.0))


def test_same_bits_wherever_the_allocator_puts_the_logits():
    results = [run(plain(randn(1, 16, 9001, dtype=BF16, shift=shift)))[:2] for shift in (0, 32, 64, 96)]
    assert_same(results[1:], results[:1] * 3)


@needs_ptxsim
@pytest.mark.parametrize("width", [7, 64, 1023, 1024, 9001])
def test_same_bits_in_any_order_of_threads(width, monkeypatch):
    results = []
    for order in ("forward", "reverse", "shuffle:1"):
        monkeypatch.setenv("PTXSIM_ORDER", order)
        logits = randn(2, 5, width, dtype=BF16)
        results.append(run(plain(logits), logits)[:2])
    assert_same(results[1:], results[:1] * 2)


def check_reduced_loss(rows: Rows, reduction: str = "mean") -> list[torch.Tensor]:
    x, loss = oracle.wide(rows.logits).requires_grad_(), rows.loss(reduction=reduction, z_weight=0.01, with_z_term=True)
    truth, true_z = oracle.cross_entropy(x, rows.target[None], z_weight=0.01, reduction=reduction)
    stats, factors, value, z_term, *_ = kernels.loss_finish(kernels.loss_stats(rows.logits, None, loss, True), loss)
    grad = torch.full(x.shape, math.nan, dtype=rows.logits.dtype, device=DEVICE)
    kernels.loss_grad(rows.logits, None, loss, stats, factors, Upstream(tensor(3.0)), grad)
    oracle.assert_close(value, truth)
    oracle.assert_close(z_term, true_z)
    oracle.assert_close(grad, *torch.autograd.grad(3 * truth, x))
    return [value, z_term, grad]


def with_ignored_rows(count: int, width: int, shift: int = 0) -> Rows:
    rows = plain(randn(1, count, width, dtype=BF16, shift=shift))
    rows.target[1::3] = -100
    return rows


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(("count", "width"), [(1, 7), (512, 7), (513, 7), (70_000, 7), (130, 4097), (2, 300_000)])
def test_a_reduced_loss_over_any_number_of_programs_and_segments(count, width, reduction):
    check_reduced_loss(with_ignored_rows(count, width), reduction)


@needs_ptxsim
@pytest.mark.parametrize(("count", "width"), [(3000, 7), (9, 9001)])
def test_a_reduced_loss_has_the_same_bits_whichever_program_is_last(count, width, monkeypatch):
    results = []
    for order in ("forward", "reverse", "shuffle:1"):
        monkeypatch.setenv("PTXSIM_ORDER", order)
        results.append(check_reduced_loss(with_ignored_rows(count, width)))
    assert_same(results[1:], results[:1] * 2)


@pytest.mark.parametrize(
    "shapes",
    [
        {"narrow_warps": 1, "narrow_tile": 4096, "wide_warps": 1, "wide_loads": 2, "finish_tile": 256},
        {"narrow_warps": 16, "narrow_tile": 1024, "wide_warps": 16, "wide_loads": 1, "finish_warps": 16},
    ],
    ids=["few threads", "many threads"],
)
def test_other_launch_shapes(shapes, monkeypatch):
    for name, value in shapes.items():
        monkeypatch.setattr(SHAPES, name, value)
    # At a shift of 1 and this width, the head and the tail of the first row hold more elements than a warp has threads.
    for count, width, shift in (600, 16, 0), (3, 9006, 1):
        check_reduced_loss(with_ignored_rows(count, width, shift))
