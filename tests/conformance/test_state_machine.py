"""Random sequences of what users do to a training run, beside a twin in plain float64 PyTorch.

After every action, the weights, buffers, averages and learning rates of both must agree. A failure lists the actions
that led to it. An optimizer joins with one line in OPTIMIZERS, and an action with one method and one line in ACTIONS.
"""

import contextlib
import copy
import functools
import io
import math
import pickle
import random

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import agron_kernels as ak

# Our class, its twin, and the arguments of both. With a large eps, the size of a gradient shows in the step.
OPTIMIZERS = {
    "AdamW": (ak.AdamW, torch.optim.AdamW, {"lr": 0.02, "eps": 1e-2, "weight_decay": 0.1}),
    "SGD": (ak.SGD, torch.optim.SGD, {"lr": 0.02, "momentum": 0.8, "dampening": 0.1, "weight_decay": 0.1}),
}
SCHEDULERS = [
    functools.partial(lr_scheduler.ExponentialLR, gamma=0.95),
    functools.partial(lr_scheduler.StepLR, step_size=2, gamma=0.5),
    functools.partial(lr_scheduler.LinearLR, start_factor=1.0, end_factor=0.0, total_iters=4),
]
ACTIONS = {  # and how often each is drawn
    "train": 14,
    "train_on_a_bad_batch": 2,
    "train_with_a_pre_hook": 2,
    "fail_in_forward": 1,
    "fail_in_backward": 1,
    "flush": 2,
    "freeze_or_unfreeze": 3,
    "add_a_group": 1,
    "cast": 2,
    "tie_or_untie": 1,
    "change_the_settings": 1,
    "evaluate_the_average": 1,
    "resume_from_state_dicts": 2,
    "resume_from_a_pickle": 1,
}
DECAY, TOLERANCE = 0.8, 5e-5


class Planted(Exception):
    """The error that an action raises on purpose."""


def fail(*_):
    raise Planted


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4)
        self.middle, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.adapter = nn.Linear(4, 4).requires_grad_(False)  # It joins the optimizer later.
        # Its gradient is exact in bfloat16, and nothing else depends on it. So the twin can follow it in any dtype.
        self.side = nn.ParameterList([torch.randn(5)])

    def forward(self, x, y, slope, fault=None):
        dtype, side = self.first.weight.dtype, self.side[0]
        late = torch.zeros((), requires_grad=True) * 1  # Backward reaches this after all parameters.
        hidden = self.middle(self.norm(self.first(x.to(dtype))).tanh())
        if fault == "forward":
            fail()
        if fault == "backward":
            late.register_hook(fail)
        error = self.last(hidden.tanh()) + self.adapter(hidden) - y.to(dtype)
        return late + error.square().mean() + (side * slope.to(side.dtype)).sum()


def optimized(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def floats(model):
    """The parameters and the running statistics, with a tied weight under its first name."""
    named = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: t.detach() for name, t in named.items() if t.is_floating_point()}


class Twin:
    """What the documentation of TrainStep says, written with nothing of agron_kernels."""

    def __init__(self, model, optimizer, accumulate, has_loss_scale):
        self.model, self.optimizer, self.accumulate, self.has_loss_scale = model, optimizer, accumulate, has_loss_scale
        self.scheduler = self.max_norm = self.pre_hook = None
        self.drop_window()
        self.restart_average()

    def drop_window(self):
        self.sums, self.weight, self.count = {}, 0, 0

    def restart_average(self):
        self.shadow = {name: t.clone() for name, t in floats(self.model).items()}

    def __call__(self, *batch, batch_weight):
        """Returns the last three fields of a StepResult."""
        norm, before = self.model.norm, copy.deepcopy(self.model.norm)
        self.optimizer.zero_grad()
        loss = self.model(*batch)
        try:
            loss.backward()
        except Planted:
            self.drop_window()
            raise
        if not norm.running_var.isfinite().all():
            norm.running_mean, norm.running_var = before.running_mean, before.running_var
        terms = {
            p: batch_weight * p.grad if batch_weight else torch.zeros_like(p)
            for p in optimized(self.optimizer)
            if p.grad is not None
        }
        if self.has_loss_scale and not all(term.isfinite().all() for term in terms.values()):
            return None, False, True
        self.sums |= {p: self.sums.get(p, 0) + term for p, term in terms.items()}
        self.weight, self.count = self.weight + batch_weight, self.count + 1
        return self.flush() if self.count == self.accumulate else (None, False, False)

    def flush(self):
        means = {p: total / (self.weight or 1) for p, total in self.sums.items()}
        self.drop_window()
        if not means:
            return None, False, False
        if not all(mean.isfinite().all() for mean in means.values()):
            return None, False, True
        for p in optimized(self.optimizer):
            p.grad = means.get(p)
        if self.pre_hook is not None:
            self.pre_hook(self.model)
        norm = nn.utils.clip_grad_norm_(optimized(self.optimizer), self.max_norm or math.inf)
        self.optimizer.step()
        if self.scheduler is not None:
            self.scheduler.step()
        self.shadow = {name: DECAY * self.shadow[name] + (1 - DECAY) * t for name, t in floats(self.model).items()}
        return norm.item(), True, False


class Machine:
    def __init__(self, optimizer_name, backend, seed):
        self.random, self.backend = random.Random(seed), backend
        self.optimizer_class, twin_class, self.arguments = OPTIMIZERS[optimizer_name]
        self.accumulate, self.has_loss_scale = (3, 2, 1)[seed % 3], seed % 2 == 0
        self.make_scheduler, self.may_cast = None, True
        torch.manual_seed(seed)
        model = Network()
        wide = copy.deepcopy(model).double()
        self.step = self.assemble(model, [[p for p in model.parameters() if p.requires_grad]])
        optimizer = twin_class([p for p in wide.parameters() if p.requires_grad], **self.arguments)
        self.twin = Twin(wide, optimizer, self.accumulate, self.has_loss_scale)
        self.change_the_settings()

    def assemble(self, model, groups):
        optimizer = self.optimizer_class([{"params": g} for g in groups], **self.arguments, backend=self.backend)
        return ak.TrainStep(
            model,
            optimizer,
            accumulate=self.accumulate,
            ema=self.new_average(model),
            loss_scale=ak.LossScale(64.0, window=3, minimum=2.0**-20) if self.has_loss_scale else None,
            scheduler=self.make_scheduler and self.make_scheduler(optimizer),
            backend=self.backend,
        )

    def new_average(self, model):
        return ak.EMA(model, DECAY, buffers="average", backend=self.backend)

    @property
    def both(self):
        return self.step, self.twin

    # What must hold after every action

    def check(self):
        step, twin = self.both
        self.assert_agree(floats(step.model), floats(twin.model))
        self.assert_agree(step.ema.shadow, twin.shadow)
        assert all(p.grad is None for p in step.model.parameters())
        rates = [[group["lr"] for group in side.optimizer.param_groups] for side in self.both]
        assert rates[0] == pytest.approx(rates[1])

    def assert_agree(self, found, expected):
        for name, value in expected.items():
            rounding = 2**-8 if name == "side.0" and self.step.model.side[0].dtype is torch.bfloat16 else 0
            error = (found[name].double() - value).abs().max().item()
            assert error <= (TOLERANCE + rounding) * max(1, value.abs().max().item()), name

    def assert_same_result(self, result, expected):
        norm, stepped, overflow = expected
        assert (result.stepped, result.overflow) == (stepped, overflow)
        if stepped:
            self.may_cast = True
            assert result.grad_norm.item() == pytest.approx(norm, rel=10 * TOLERANCE)

    # The actions

    def batch(self, spoilt=False):
        rows = self.random.randint(4, 7)
        return torch.randn(rows, 3) + (math.inf if spoilt else 0), torch.randn(rows, 4), torch.randint(-8, 9, (5,)) / 8

    def train(self, spoilt=False):
        batch, weight = self.batch(spoilt), self.random.choice([0, 1, 1, 2, 5, 5])
        self.assert_same_result(*(side(*batch, batch_weight=weight) for side in self.both))

    def train_on_a_bad_batch(self):
        self.train(spoilt=True)

    def train_with_a_pre_hook(self):
        dtype = self.step.model.side[0].dtype

        def edit(model):
            side = model.side[0]
            side.grad = -side.grad.to(dtype).to(side.dtype)  # The mean is written out in the parameter's dtype.
            model.middle.bias.grad = None

        self.twin.pre_hook = edit
        with self.step.optimizer.register_step_pre_hook(lambda *_: edit(self.step.model)):
            self.train()
        self.twin.pre_hook = None

    def fail_in_forward(self, fault="forward"):
        batch = self.batch()
        for side in self.both:
            with pytest.raises(Planted):
                side(*batch, fault, batch_weight=1)

    def fail_in_backward(self):
        self.fail_in_forward("backward")

    def flush(self):
        self.assert_same_result(self.step.flush(), self.twin.flush())

    def freeze_or_unfreeze(self):
        name = self.random.choice(["first.weight", "norm.bias", "middle.weight", "middle.bias", "last.weight"])
        for side in self.both:
            p = side.model.get_parameter(name)
            p.requires_grad_(not p.requires_grad)

    def add_a_group(self):
        for side in self.both:
            if waiting := [p for p in side.model.adapter.parameters() if not p.requires_grad]:
                side.optimizer.add_param_group({"params": waiting[0].requires_grad_(), "lr": 0.01, "weight_decay": 0})

    def cast(self):
        """A cast keeps only what the new dtype holds, so the twin continues from the values that it has left."""
        if not self.may_cast:  # Until its next step the optimizer keeps the master weight, which the twin has dropped.
            return
        model, self.may_cast = self.step.model, False
        if self.backend == "reference" and self.random.random() < 0.4:  # The other back ends refuse float64.
            model.to(torch.float32 if model.first.weight.dtype is torch.float64 else torch.float64)
        else:
            model.side.to(torch.float32 if model.side[0].dtype is torch.bfloat16 else torch.bfloat16)
        self.twin.model.side[0].data.copy_(model.side[0].detach())
        self.twin.shadow["side.0"].copy_(self.step.ema.shadow["side.0"])

    def tie_or_untie(self):
        """The weight that a tie replaces stays in the optimizer. The model has other tensors, so it gets a new EMA."""
        for side in self.both:
            last, middle = side.model.last, side.model.middle
            if last.weight is middle.weight:
                last.weight = nn.Parameter(middle.weight.detach().clone())
                side.optimizer.add_param_group({"params": last.weight})
            else:
                last.weight = middle.weight
        self.step.ema = self.new_average(self.step.model)
        self.twin.restart_average()

    def change_the_settings(self):
        self.make_scheduler, max_norm = self.random.choice(SCHEDULERS), self.random.choice([None, 0.5, 2.0])
        for side in self.both:
            for group in side.optimizer.param_groups:
                group["lr"] = self.arguments["lr"]
            side.scheduler, side.max_norm = self.make_scheduler(side.optimizer), max_norm

    def evaluate_the_average(self):
        model = self.step.model
        before = copy.deepcopy(floats(model))
        with contextlib.suppress(Planted), self.step.ema.swapped():
            self.assert_agree(
                floats(model), {name: t.double() for name, t in self.step.ema.shadow.items() if name in before}
            )
            model(*self.batch(), self.random.choice([None, "forward"]))
        assert all(torch.equal(t, before[name]) for name, t in floats(model).items())

    def resume_from_state_dicts(self):
        old, file = self.step, io.BytesIO()
        torch.save([part.state_dict() for part in (old.model, old.optimizer, old.scheduler, old.ema, old)], file)
        model, groups = copy.deepcopy((old.model, [group["params"] for group in old.optimizer.param_groups]))
        for t in floats(model).values():
            t.fill_(7)
        new = self.step = self.assemble(model, groups)
        states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        for part, state in zip((new.model, new.optimizer, new.scheduler, new.ema, new), states, strict=True):
            part.load_state_dict(state)
        new.max_norm = old.max_norm

    def resume_from_a_pickle(self):
        self.step = pickle.loads(pickle.dumps(self.step))


def run(optimizer_name, backend, seed, decks):
    """A deck holds every action as often as ACTIONS says. Each is shuffled and played to its end."""
    machine, done = Machine(optimizer_name, backend, seed), []
    deck = [name for name, count in ACTIONS.items() for _ in range(count)]
    for _ in range(decks):
        for name in machine.random.sample(deck, len(deck)):
            done.append(name)
            try:
                getattr(machine, name)()
                machine.check()
            except Exception as error:
                raise AssertionError(f"seed {seed}, after {', '.join(done)}") from error


@pytest.mark.filterwarnings("ignore:Seems like `optimizer.step")  # torch's schedulers say so of any copied optimizer
@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
def test_a_run_follows_its_float64_twin(optimizer_name, any_backend):
    # Six seeds cover every length of the window, with and without a loss scale. Simulated GPU kernels are slow.
    is_simulated = any_backend == "triton" and not torch.cuda.is_available()
    for seed in range(2 if is_simulated else 6):
        run(optimizer_name, any_backend, seed, decks=1)
