"""Threads, forks, long runs, memory, and copies of the classes."""

import copy
import gc
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import oracle
import pytest
import torch
from allocations import allocations, largest_allocation
from oracle import assert_close, assert_same_bits, with_grads
from torch import nn

import agron_kernels as ak
from agron_kernels._backends import extension

needs_extension = pytest.mark.skipif(not extension.module, reason="the extension is not built")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


def some_work(seed):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(40, 5000, generator=generator, requires_grad=True)
    average = torch.zeros_like(logits)
    for _ in range(20):
        ak.z_loss(logits, 1.0).backward()
        ak.clip_grad_norm_([logits], 1.0, noise_std=0.01, generator=generator)
        ak.ema_update_([average], [logits.grad], 0.5)
    return average


@needs_extension
def test_two_python_threads():
    with ThreadPoolExecutor(2) as pool:
        for seed, result in enumerate(pool.map(some_work, range(4))):
            assert_same_bits(result, some_work(seed))


class Norms(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, i):
        return ak.grad_norm(with_grads(torch.full((1 << 20,), float(i + 1))))


@needs_linux
def test_a_forked_data_loader_worker():
    assert Norms()[0] == 1024  # the parent's thread pool is running
    loader = torch.utils.data.DataLoader(Norms(), None, num_workers=1, multiprocessing_context="fork", timeout=60)
    assert list(loader) == [1024, 2048]


class Run:
    """One of each class."""

    def __init__(self):
        self.model = nn.Linear(4, 8)
        self.losses = nn.ModuleList([ak.CrossEntropyLoss(torch.rand(8)), ak.LinearCrossEntropyLoss(), ak.ZLoss()])
        self.ema = ak.EMA(self.model, warmup="ratio")
        self.optimizer = ak.AdamW(self.model.parameters(), max_norm=1.0, noise_std=0.1, ema=self.ema)
        self.accumulator = ak.GradAccumulator(self.model.parameters(), 2)
        self.x, self.target = torch.randn(3, 4), torch.tensor([0, 1, 7])

    def micro_batch(self, everything=True):
        logits = self.model(self.x)
        loss = self.losses[0](logits, self.target)
        if everything:
            loss = loss + self.losses[1](self.x, self.model.weight, self.target) + self.losses[2](logits)
        if self.accumulator.backward(loss):
            self.accumulator.flush()
            self.optimizer.step()
            self.optimizer.zero_grad()


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))], ids=["copy", "pickle"]
)
def test_a_copy_goes_on_alone_and_alike(duplicate):
    run = Run()
    for _ in range(3):
        run.micro_batch()
    twin = duplicate(run)
    for each in (run, twin):
        for _ in range(3):
            each.micro_batch()
        assert each.ema.num_updates == 3
    assert_same_bits(twin.model.weight, run.model.weight)
    assert_same_bits(twin.ema.shadow["weight"], run.ema.shadow["weight"])


@needs_linux
@needs_extension
@pytest.mark.skipif(
    "asan" in Path("/proc/self/maps").read_text() if sys.platform == "linux" else False,
    reason="ASan keeps freed memory",
)
def test_memory_is_flat_over_10000_steps():
    def usage():
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096, sys.getallocatedblocks()

    run = Run()
    run.accumulator = ak.GradAccumulator(run.model.parameters(), 1)
    for _ in range(200):
        run.micro_batch(everything=False)
    resident, objects = usage()
    for _ in range(10_000):
        run.micro_batch(everything=False)
    assert run.ema.num_updates == 10_200
    assert usage()[0] - resident < 1 << 20 and usage()[1] - objects < 1000


@needs_extension
def test_list_ops_allocate_nothing_of_the_models_size():
    model = nn.ParameterList(with_grads(*torch.randn(4, 100_000).bfloat16().clone()))
    ema = ak.EMA(model)
    optimizer = ak.AdamW(model.parameters(), max_norm=1.0, noise_std=0.1, ema=ak.EMA(model))
    assert len(optimizer.state) == 4  # looking at the state allocates it
    for call in (lambda: ak.clip_grad_norm_(model.parameters(), 1.0, noise_std=0.1), ema.update, optimizer.step):
        assert sum(allocations(call)) < 1000


@needs_extension
def test_strided_lists_are_copied_a_piece_at_a_time():
    grads = [torch.ones(1 << 22)[::2] for _ in range(8)]
    parameters = with_grads(*grads)
    assert largest_allocation(lambda: ak.clip_grad_norm_(parameters, 1.0)) == 4 << 21
    assert_close(grads[-1][-1], 1 / oracle.norm([torch.ones(1 << 24)]))


@needs_extension
@pytest.mark.parametrize("inplace", [False, True])
def test_a_loss_allocates_one_gradient_or_none(inplace):
    logits = torch.randn(4, 9, 10_000).bfloat16()[:, :-1].requires_grad_()
    target = torch.zeros(4, 8, dtype=torch.long)
    sizes = allocations(
        lambda: torch.autograd.grad(ak.cross_entropy(logits, target, z_weight=1e-4, inplace_backward=inplace), logits)
    )
    assert [size for size in sizes if size > 1000] == ([] if inplace else [logits.numel() * 2])
