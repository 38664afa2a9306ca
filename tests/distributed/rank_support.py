"""What the ranks of the distributed tests share: a model, its data, and one process's training in float64."""

import copy
import functools
import math

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import agron_kernels as ak

ADAMW = {"lr": 0.02, "eps": 1e-3, "weight_decay": 0.1}  # with a large eps, a gradient's scale shows in the step
MAX_NORM, DECAY = 0.5, 0.8


@functools.cache
def mesh(*shape):
    """By default of all ranks."""
    shape = shape or (dist.get_world_size(),)
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[: len(shape)])


def whole(t):
    return (t.full_tensor() if isinstance(t, DTensor) else t).detach()


def seeded(seed=1):
    return torch.Generator().manual_seed(seed)


def from_all_ranks(t):
    parts = [torch.empty_like(t) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, t.detach().contiguous())
    return parts


def assert_same_on_all_ranks(tensors):
    for t in tensors:
        assert all(torch.equal(part, t) for part in from_all_ranks(t)), "the ranks differ"


def assert_near(actual, expected, tolerance=5e-6):
    """Errors are judged against the largest finite value of each tensor."""
    for a, e in zip(actual, expected, strict=True):
        a, e = whole(a).double(), whole(e).double()
        size = e.nan_to_num(0, 0, 0).abs().max().item() if e.numel() else 0
        torch.testing.assert_close(a, e, rtol=0, atol=tolerance * size)


def assert_identical(actual, expected):
    assert_near(actual, expected, 0)


class Regression(nn.Module):
    """Over three ranks, 7 rows give uneven shards and 2 rows an empty one."""

    def __init__(self, width=7):
        super().__init__()
        self.first, self.last = nn.Linear(3, width), nn.Linear(width, 2)

    def forward(self, x, y):
        return (self.last(self.first(x).tanh()) - y).square().mean()


def sharded(model, over=None, **options):
    for module in (model.first, model):
        fully_shard(module, mesh=over or mesh(), **options)
    return model


def batches(count, ranks=None):
    """`[micro-batch][rank]`, of 1 to 5 rows that differ between ranks."""
    sizes = [[1 + (3 * i + 2 * rank) % 5 for rank in range(ranks or dist.get_world_size())] for i in range(count)]
    return [[(torch.randn(n, 3), 3 * torch.randn(n, 2)) for n in row] for row in sizes]


def spoilt_on_last_rank(micro_batch):
    *others, (x, y) = micro_batch
    return [*others, (x, y + math.inf)]


def full_step(model, fused, backend=None, **options):
    """With the clip and the EMA of `OneProcess`."""
    optimizer = (functools.partial(ak.AdamW, backend=backend) if fused else torch.optim.AdamW)(
        model.parameters(), **ADAMW
    )
    ema = ak.EMA(model, DECAY, backend=backend)
    return ak.TrainStep(model, optimizer, max_norm=MAX_NORM, ema=ema, backend=backend, **options)


def run(step, data, rank=None):
    own = [micro_batch[dist.get_rank() if rank is None else rank] for micro_batch in data]
    return [step(*batch, batch_weight=len(batch[0])) for batch in own]


class OneProcess:
    """Plain PyTorch, which steps on the token-weighted mean loss of all ranks' batches of a window."""

    def __init__(self, model):
        self.model = copy.deepcopy(model).double()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **ADAMW)
        self.shadow = [p.detach().clone() for p in self.model.parameters()]

    def backward(self, window):
        self.optimizer.zero_grad()
        every = [batch for micro_batch in window for batch in micro_batch]
        total = sum(len(x) * self.model(x.double(), y.double(), *rest) for x, y, *rest in every)
        (total / sum(len(batch[0]) for batch in every)).backward()
        return [p.grad for p in self.model.parameters()]

    def step(self, window):
        self.backward(window)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
        assert norm > MAX_NORM, "the clip has nothing to do"
        self.optimizer.step()
        for average, p in zip(self.shadow, self.model.parameters(), strict=True):
            average.lerp_(p.detach(), 1 - DECAY)
        return norm

    def assert_followed_by(self, model, ema):
        assert_near(model.parameters(), self.model.parameters())
        assert_near(ema.shadow.values(), self.shadow)


def assert_trains_as(one, step, data, accumulate, rank=None):
    """The last window may be short."""
    for start in range(0, len(data), accumulate):
        window = data[start : start + accumulate]
        last = run(step, window, rank)[-1]
        last = last if len(window) == accumulate else step.flush()
        assert last.stepped and type(last.grad_norm) is torch.Tensor
        assert_near([last.grad_norm], [one.step(window)])
        assert_same_on_all_ranks([last.grad_norm])
    one.assert_followed_by(step.model, step.ema)
