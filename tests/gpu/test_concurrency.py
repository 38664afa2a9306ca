"""Races: between the programs of one launch, between streams, between threads, and of the host with the device."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from gpu_support import Card, assert_equal, card_only, logits_and_target, parameters
from torch.testing import assert_close

import agron_kernels as ak

needs_streams = pytest.mark.needs_card("streams")


@needs_streams
@pytest.mark.parametrize(("rows", "classes"), [(1 << 20, 16), (300, 40000), (4096, 1100)])
def test_the_last_program_of_a_loss_sees_all_partial_sums(rig, rows, classes):
    """Two inputs take turns while the scratch memory keeps its address, so a stale sum shows."""
    rows = rig.scaled(rows, 1 + 30000 // classes)
    inputs = [torch.randn(rows, classes, device=rig.device) * spread for spread in (1, 5)]
    target = torch.zeros(rows, dtype=torch.long, device=rig.device)
    expected = torch.stack([ak.cross_entropy(logits, target, backend=rig.backend) for logits in inputs])
    assert_close(expected, torch.stack([F.cross_entropy(logits.double(), target) for logits in inputs]).float())
    found = []
    for i in range(rig.scaled(4000, 2)):
        if i % 20 == 0:
            rig.compete()
        found.append(ak.cross_entropy(inputs[i % 2], target, backend=rig.backend))
    assert (torch.stack(found).view(-1, 2) == expected).all()


def test_a_step_on_8_bit_state_gives_the_same_bits_every_time(rig):
    """One launch reads and writes the scales of the blocks."""

    def stepped():
        shapes = rig.scaled([(1 << 22,), (1000, 1003), (77,)], [(4500,), (77,)])
        params = parameters(rig, shapes=shapes, dtype=torch.bfloat16)
        optimizer = ak.AdamW(params, 0.01, amsgrad=True, state_dtype="int8", backend=rig.backend)
        for _ in range(rig.scaled(20, 2)):
            optimizer.step()
        return params

    first = stepped()
    for _ in range(rig.scaled(10, 1)):
        assert_equal(stepped(), first)


@pytest.mark.parametrize(("rows", "classes"), [(50001, 10), (20000, 1000), (300, 50257)])
def test_a_gradient_that_overwrites_its_logits_gives_the_same_bits_every_time(rig, rows, classes):
    logits, target = logits_and_target(rig, rig.scaled(rows, 1 + 10000 // classes), classes, torch.bfloat16)

    def gradient(**options):
        return torch.autograd.grad(ak.cross_entropy(logits * 1, target, backend=rig.backend, **options), logits)

    expected = gradient()
    for _ in range(rig.scaled(30, 1)):
        assert_equal(gradient(inplace_backward=True), expected)


@card_only("streams")
def test_threads_share_tables_and_scratch_memory():
    """The lists have equal sizes. The threads are new, with no CUDA context, and half of them share a stream."""

    def norms(k):
        with torch.cuda.stream(torch.cuda.Stream() if k % 2 else None):
            return torch.stack([ak.grad_norm(lists[k]) for _ in range(2000)]).unique().tolist()

    lists, interval = [parameters(Card(), seed) for seed in range(8)], sys.getswitchinterval()
    expected = [[ak.grad_norm(params).item()] for params in lists]
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(norms, range(8))) == expected
    finally:
        sys.setswitchinterval(interval)


@card_only("streams")
def test_an_upload_that_leaves_the_cache_outlives_its_kernel():
    """600 rates overflow the cache while their stream is stalled, and another stream asks for memory of their size."""
    ours, theirs = parameters(card := Card()), parameters(card)
    optimizers = ak.SGD(ours, 0.0), torch.optim.SGD(theirs, 0.0)
    optimizers[0].step()
    with card.side_stream():
        card.stall(1_000_000_000)
        for i in range(600):
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = 1e-5 * i
                optimizer.step()
            with torch.cuda.stream(torch.cuda.default_stream()):
                torch.zeros(32, dtype=torch.long).pin_memory().cuda(non_blocking=True)
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@card_only("streams")
def test_the_accumulator_follows_branches_on_two_streams():
    """Each hook launches on the stream of its branch and frees the gradient at once. `flush` reads on the main one."""
    params, side = [torch.zeros(1 << 20, device="cuda", requires_grad=True) for _ in range(2)], torch.cuda.Stream()
    window = ak.GradAccumulator(params, 4)
    for _ in range(3):
        for slope in (1, 2, 3, 4):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                branch = params[1] * 1
                branch.register_hook(lambda _: Card().stall(20_000_000))
                late = (branch * slope).sum()
            torch.cuda.current_stream().wait_stream(side)
            window.backward(params[0].sum() * slope + late)
        window.flush()
        for p in params:
            assert_close(p.grad, torch.full_like(p, 2.5))
            p.grad = None


@card_only("streams")
def test_the_host_runs_ahead_of_a_busy_gpu():
    """A new rate and moved gradients pin memory in every step. That could wait, unseen by `set_sync_debug_mode`."""
    params = parameters(card := Card())
    optimizer, steps = ak.AdamW(params, max_norm=1.0), [[p.grad.clone() for p in params] for _ in range(50)]
    optimizer.step()
    card.stall(10_000_000_000)  # some seconds
    (stall_is_over := torch.cuda.Event()).record()
    for i, grads in enumerate(steps):
        optimizer.param_groups[0]["lr"] = 1e-3 / (i + 2)
        for p, grad in zip(params, grads, strict=True):
            p.grad = grad
        optimizer.step()
    assert not stall_is_over.query()
    torch.cuda.synchronize()
