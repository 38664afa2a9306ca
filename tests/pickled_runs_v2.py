"""Runs that hold the classes which `pickled_runs` lacks. They are saved whole, and as the states of their parts.

That release wrote the fixture once, with itself on the path:

    python -c "import pickled_runs_v2 as runs; runs.save('tests/data/formats/pickles_v2.pt', runs.RUNS)"

Gradients do not depend on the weights, and spikes are gross. So what a run returns follows from what was stored, and
not from the details of a guard or of Muon's iteration. The classes of this file keep their names and attributes.
"""

import copy

import pickled_runs
import torch
from pickled_runs import AFTER, BEFORE, LanguageModel, data, results, tokens
from torch import nn

import agron_kernels as ak
from agron_kernels.integrations import _agron_optimizers


def noise(seed, *shape):
    """Of full rank, unlike `data`, and independent of torch's generator."""
    return torch.sin(torch.arange(torch.Size(shape).numel(), dtype=torch.float64) ** 2 + seed).float().view(shape)


class Run:
    tolerance = 1e-4  # of each result's size

    def parts(self):
        return {name: part for name, part in vars(self).items() if hasattr(part, "state_dict")}


class Optimizer(Run):
    """Returns how far the weights move, and the averages."""

    shapes, dtype = ((8, 6), (6,)), torch.float32

    def __init__(self):
        self.model = nn.ParameterList(data(i, *shape).to(self.dtype) for i, shape in enumerate(self.shapes))
        self.ema = ak.EMA(self.model, 0.5, warmup="debias", start_after=1, trainable_only=True)
        self.optimizer = self.make(*self.model)
        self.optimizer.ema = self.ema

    def gradient(self, call, i, shape):
        return noise(10 * call + i, *shape)

    def __call__(self, call):
        before = [p.detach().float().clone() for p in self.model]
        for i, p in enumerate(self.model):
            p.grad = self.gradient(call, i, p.shape).to(p.dtype)
        self.optimizer.step()
        return [*(p - old for p, old in zip(self.model, before, strict=True)), *self.ema.shadow.values()]


class Adam(Optimizer):
    def make(self, *parameters):
        return ak.Adam(parameters, 0.1, weight_decay=0.1, amsgrad=True, max_norm=2.0, noise_std=0.1)


class CompactAdamW(Optimizer):
    shapes, dtype, tolerance = ((128, 32), (6,)), torch.bfloat16, 2e-2

    def make(self, matrix, vector):
        return ak.AdamW([{"params": [matrix]}, {"params": [vector], "state_dtype": "bfloat16"}], 1, state_dtype="int8")


class SGD(Optimizer):
    def make(self, *parameters):
        return ak.SGD(parameters, 0.1, momentum=0.9, dampening=0.5, weight_decay=0.1, maximize=True)


class Lion(Optimizer):
    def make(self, *parameters):
        return ak.Lion(parameters, 0.1, weight_decay=0.1)


class LAMB(Optimizer):
    """The group without decay took the trust ratio when it was saved, and goes on taking it."""

    def make(self, matrix, vector):
        return ak.LAMB([{"params": [matrix]}, {"params": [vector], "weight_decay": 0.0}], 0.1)


class Muon(Optimizer):
    shapes, tolerance = ((8, 6), (4, 2, 3, 3), (6,)), 0.1  # The directions were iterated in bfloat16.

    def make(self, matrix, filters, vector):
        groups = [{"params": [matrix, filters]}, {"params": [vector], "use_muon": False}]
        return ak.Muon(groups, 0.1, adjust_lr_fn="match_rms_adamw")


class Agron(Optimizer):
    options = ()

    def make(self, *parameters):
        return _agron_optimizers.CLASSES[type(self).__name__.removeprefix("Agron")](parameters, 0.1, *self.options)


class AgronAdam(Agron):
    options = ((0.9, 0.99), 1e-8, 0.1, True)


class AgronAdamW(Agron):
    dtype, tolerance = torch.bfloat16, 5e-2


class AgronSGD(Agron):
    options = (0.9, 0.5)


class AgronLion(Agron):
    pass


class AgronLAMB(Agron):
    options = ((0.9, 0.99), 1e-6, 0.0)


class AgronMuon(Agron):
    tolerance = 0.1


class Guards(Run):
    """Both meet a spike first after the save. A guard that had lost its state would let it through."""

    tolerance = 0.25

    def __init__(self):
        self.skip, self.clip = ak.SpikeSkip(window=6), ak.AdaGC(warmup_steps=2)

    def __call__(self, call):
        usual = torch.tensor([1.0, 100.0]) * (1 + 0.01 * (-1) ** call)
        norms = usual * (1000 if call == AFTER[0] else 1)
        return [self.skip(norms.norm()), self.clip(norms) * norms / usual]


class GuardedOptimizer(Optimizer):
    """After the save, the vector has a spike that only the clip sees, and then the matrix has one that is skipped."""

    tolerance = 0.25

    def make(self, *parameters):
        return ak.SGD(parameters, 0.1, skip=ak.SpikeSkip(window=6), clip=ak.AdaGC(warmup_steps=2))

    def gradient(self, call, i, shape):
        is_spike = (call, i) in ((AFTER[0], 1), (AFTER[1], 0))
        return noise(i, *shape) * (1 + 0.01 * (-1) ** call) * (1, 1e-3)[i] * (100 if is_spike else 1)


def linear_loss(model, gradients):
    return sum((p * gradient).sum() for p, gradient in zip(model, gradients, strict=True))


class GuardedStep(GuardedOptimizer):
    """The same guards, in a `TrainStep` around a stock optimizer."""

    def __init__(self):
        self.model = nn.ParameterList(data(i, *shape) for i, shape in enumerate(self.shapes))
        self.optimizer = torch.optim.SGD(self.model, 0.1)
        guards = {"skip": ak.SpikeSkip(window=6), "clip": ak.AdaGC(warmup_steps=2)}
        self.step = ak.TrainStep(self.model, self.optimizer, loss_fn=linear_loss, **guards)

    def __call__(self, call):
        before = [p.detach().clone() for p in self.model]
        self.result = self.step([self.gradient(call, i, p.shape) for i, p in enumerate(self.model)])
        return [self.result.grad_norms, *(p - old for p, old in zip(self.model, before, strict=True))]


class Losses(Run):
    def __init__(self):
        self.z_loss = ak.ZLoss(0.1, dim=1)
        self.cross_entropy = ak.CrossEntropyLoss(data(0, 7) + 2, label_smoothing=0.1, z_weight=0.01, dim=1)
        self.linear = ak.LinearCrossEntropyLoss(logit_scale=0.5, softcap=3.0, return_stats=True, chunk_size=5)
        self.functions = [ak.token_stats, ak.linear_token_stats, ak.distillation_loss, ak.linear_distillation_loss]
        self.named = [getattr(ak, name) for name in ak.__all__ if callable(getattr(ak, name))]
        self.stats, self.error = ak.token_stats(data(0, 2, 6, 7), tokens(0)), ak.MismatchError("they differ")

    def __call__(self, call):
        assert type(self.stats) is ak.TokenStats and type(self.error) is ak.MismatchError
        logits, target, weight = data(call, 2, 6, 7), tokens(call), noise(0, 7, 7)
        stats, linear_stats, distil, linear_distil = self.functions
        loss, own_stats = self.linear(logits, weight, target)
        found = [self.z_loss(logits.mT), self.cross_entropy(logits.mT, target), loss, *own_stats, *self.stats]
        found += [*stats(logits, target), *linear_stats(logits, weight, target)]
        return [
            *found,
            distil(logits, noise(1, 2, 6, 7), dim=-1),
            linear_distil(logits, weight, logits, noise(2, 7, 7)),
        ]


class Embedded(LanguageModel):
    def get_input_embeddings(self):
        return self.embed

    def forward(self, input_ids=None, labels=None, attention_mask=None, inputs_embeds=None):
        logits = self.head(self.embed(input_ids) if inputs_embeds is None else inputs_embeds)
        loss = None if labels is None else nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
        return {"loss": loss, "logits": logits}


class Algorithms(Run):
    """SAM drives the step. The other drivers only compute their losses."""

    def __init__(self):
        a = ak.algorithms
        self.model, self.swa, self.lookahead = Embedded(), a.SWA(1, 1), a.Lookahead(2, 0.5)
        self.hooks = [a.LabelSmoothing(0.2), a.ZLoss(0.1, ignore_padding="labels"), a.SAM(0.1, adaptive=True)]
        self.hooks += [a.WeightDecaySchedule(0.1, 0.5), self.swa, self.lookahead]
        self.drivers = [a.Distillation(Embedded(), 3.0, 0.25), a.DPO(0.5, Embedded(), 0.1), a.Mixup(2.0)]
        optimizer, extra = torch.optim.SGD(self.model.parameters(), 0.5), {"loss_hooks": self.hooks}
        self.ctx = a.AlgorithmContext(self.model, optimizer, max_steps=6, extra=extra)
        self.begin()

    def begin(self):
        for hook in self.hooks:
            hook.on_train_begin(self.ctx)

    def __call__(self, call):
        ctx, batch, alone = self.ctx, {"input_ids": tokens(call), "labels": tokens(call + 1)}, copy.copy(self.ctx)
        ctx.step, alone.extra = call, {}
        torch.manual_seed(call)
        pair = {"chosen_input_ids": tokens(call), "rejected_input_ids": tokens(call + 1)}
        losses = [driver.train_step(alone, b) for driver, b in zip(self.drivers, (batch, pair, batch), strict=True)]
        ctx.optimizer.zero_grad()
        for hook in self.hooks:
            batch = hook.on_step_begin(ctx, batch)
        losses.append(self.hooks[2].train_step(ctx, batch))
        ctx.optimizer.step()
        for hook in self.hooks:
            hook.on_step_end(ctx, None)
        return [*losses, *self.model.parameters(), *self.swa.state_dict()["weights"].values()]


RUNS = [Adam, CompactAdamW, SGD, Lion, LAMB, Muon, *Agron.__subclasses__()]
RUNS += [Guards, GuardedOptimizer, GuardedStep, Losses, Algorithms]


def record(kind):
    torch.manual_seed(0)
    run = kind()
    results(run, BEFORE)
    states = copy.deepcopy({name: part.state_dict() for name, part in run.parts().items()})
    return {"pickle": pickled_runs.pickled(run), "states": states, "after": results(run, AFTER)}


def save(path, kinds):
    torch.save({kind.__name__: record(kind) for kind in kinds}, path)


def resumed(kind, states):
    """A new run with the saved states of its parts."""
    torch.manual_seed(0)
    run = kind()
    for name, state in states.items():
        getattr(run, name).load_state_dict(state)
    getattr(run, "begin", lambda: None)()
    return run


def assert_continues(run, after):
    for tensors, expected in zip(results(run, AFTER), after, strict=True):
        for i, (tensor, value) in enumerate(zip(tensors, expected, strict=True)):
            assert tensor.shape == value.shape, i
            assert (tensor.double() - value.double()).norm() <= run.tolerance * value.double().norm(), i
