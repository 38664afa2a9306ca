"""A small model, its data, and the same training in plain float64 PyTorch."""

import copy
import math

import torch
from torch import nn

import agron_kernels as ak

ADAMW = {"lr": 0.02, "eps": 1e-3, "weight_decay": 0.1}  # with a large eps, a gradient's scale shows in the step
OPTIMIZERS = {
    "fused": lambda params, backend, **options: ak.AdamW(params, **ADAMW, backend=backend, **options),
    "unfused": lambda params, backend: torch.optim.AdamW(params, **ADAMW),
}


class Regression(nn.Module):
    def __init__(self, width=5):
        super().__init__()
        self.first, self.last = nn.Linear(3, width), nn.Linear(width, 2)

    def forward(self, x, y):
        dtype = self.first.weight.dtype
        return (self.last(self.first(x.to(dtype)).tanh()) - y.to(dtype)).square().mean()


class Dot(nn.Module):
    """Its gradient is its input."""

    def __init__(self, size=1, dtype=torch.float32):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(size, dtype=dtype))

    def forward(self, *gradient):
        return (self.w * self.w.new_tensor(gradient)).sum()


def descent(model, **options):
    """A step after which the weights are minus the gradient that the optimizer saw."""
    return ak.TrainStep(model, torch.optim.SGD(model.parameters(), lr=1.0), **options)


def batches(count):
    """Of 1 to 5 rows."""
    return [(torch.randn(rows, 3), 3 * torch.randn(rows, 2)) for rows in (1 + 3 * i % 5 for i in range(count))]


def spoilt(batch):
    return batch[0], batch[1] + math.inf


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def full_step(model, kind, backend, **options):
    """With clip, scheduler and EMA, as `PlainRun` has them."""
    optimizer, ema = OPTIMIZERS[kind](model.parameters(), backend), ak.EMA(model, 0.8, backend=backend)
    return ak.TrainStep(model, optimizer, max_norm=1.5, ema=ema, scheduler=decay(optimizer), backend=backend, **options)


class PlainRun:
    """Steps on each window as one large batch."""

    def __init__(self, model):
        self.model = copy.deepcopy(model).double()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **ADAMW)
        self.scheduler = decay(self.optimizer)
        self.shadow = [p.detach().clone() for p in self.model.parameters()]

    def step(self, window):
        self.optimizer.zero_grad()
        self.model(*map(torch.cat, zip(*window, strict=True))).backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.5)
        self.optimizer.step()
        self.scheduler.step()
        self.shadow = [0.8 * s + 0.2 * p.detach() for s, p in zip(self.shadow, self.model.parameters(), strict=True)]
        return norm

    def assert_followed_by(self, step):
        assert_near(step.model.parameters(), self.model.parameters())
        assert_near(step.ema.shadow.values(), self.shadow)
        assert step.scheduler.get_last_lr() == self.scheduler.get_last_lr()


def assert_near(actual, expected, tolerance=3e-6):
    """Errors are judged against the largest value of each tensor."""
    for a, e in zip(actual, expected, strict=True):
        a, e = a.detach().double(), e.detach().double()
        torch.testing.assert_close(a, e, rtol=0, atol=tolerance * e.abs().max().item())


def saved(step):
    """A copy of the state of every part."""
    parts = {name: getattr(step, name) for name in ("model", "optimizer", "scheduler", "ema")} | {"step": step}
    return copy.deepcopy({name: part.state_dict() for name, part in parts.items() if part is not None})


def restore(step, state):
    for name, value in state.items():
        (step if name == "step" else getattr(step, name)).load_state_dict(value)


def assert_identical(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_identical(actual[key], expected[key])
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    else:
        assert actual == expected


def noisy_step(kind, backend):
    """Has every kind of state. Its weights and its noise key are drawn from torch's generator."""
    return full_step(Regression(), kind, backend, accumulate=3, noise_std=0.1, loss_scale=ak.LossScale(64.0, window=3))


def run(step, data):
    return [step(x, y, batch_weight=len(x)) for x, y in data]
