"""A stand-in for Agron, which is not on PyPI. `with installed():` makes it importable as `agron_nets`.

It holds its guests to what Agron does: its own base class, one driver, the registry, and two direct imports.
"""

import contextlib
import dataclasses
import sys
import types

import torch

from agron_kernels import algorithms
from agron_kernels.integrations import agron

MODULES = {
    "stability": {
        "GradientClip": "gradient_clip",
        "GradientNoise": "gradient_noise",
        "GradientAccumulation": "gradient_accumulation",
        "ZLoss": "z_loss",
        "ActivationCheckpointing": "activation_checkpointing",
    },
    "averaging": {"EMA": "ema", "SWA": "swa"},
    "data": {"Curriculum": "curriculum", "DifficultyCurriculum": "difficulty_curriculum"},
    "wrappers": {"SAM": "sam"},
}
DRIVERS = ("GradientAccumulation", "SAM")


class BaseAlgorithm:
    """The host's own algorithms do nothing but count their steps, so any effect on training is a guest's."""

    name, steps_seen = "base", 0

    def __init__(self, **options):
        self.options = options

    def _ignore(self, *_):
        pass

    on_train_begin = on_epoch_begin = on_before_optimizer_step = on_train_end = load_state_dict = _ignore

    def on_step_begin(self, ctx, batch):
        return batch

    def compute_loss(self, ctx, batch, outputs, loss):
        return loss

    def train_step(self, ctx, batch):
        return _forward_and_backward(ctx, batch)

    def should_step(self, ctx):
        return True

    def on_step_end(self, ctx, loss):
        self.steps_seen += 1

    def state_dict(self):
        return {}


def _forward_and_backward(ctx, batch):
    outputs = ctx.model(**batch)
    loss = outputs["loss"]
    for algorithm in ctx.get("loss_hooks"):
        loss = algorithm.compute_loss(ctx, batch, outputs, loss)
    loss.backward()
    return loss


@dataclasses.dataclass
class TrainerConfig:
    max_steps: int = 1000
    grad_clip: float | None = 1.0
    seed: int = 42


class AgronTrainer:
    def __init__(self, model, optimizer, algorithms=(), config=None):
        from agron_nets.algorithms import ALGORITHMS
        from agron_nets.algorithms.stability import GradientClip

        self.model, self.optimizer, self.config, self.step = model, optimizer, config or TrainerConfig(), 0
        self.algorithms = [ALGORITHMS[a]["class"]() if isinstance(a, str) else a for a in algorithms]
        if self.config.grad_clip is not None and "gradient_clip" not in [a.name for a in self.algorithms]:
            self.algorithms.append(GradientClip(max_norm=self.config.grad_clip))
        if strangers := [a for a in self.algorithms if not isinstance(a, BaseAlgorithm)]:
            raise TypeError(f"not algorithms of this host: {strangers}")

    def fit(self, batches):
        drivers = [a for a in self.algorithms if type(a).train_step is not BaseAlgorithm.train_step]
        if len(drivers) > 1:
            raise ValueError(f"more than one driver: {drivers}")
        torch.manual_seed(self.config.seed)
        extra = {"algorithms": self.algorithms, "loss_hooks": self.algorithms}
        ctx = types.SimpleNamespace(model=self.model, optimizer=self.optimizer, get=extra.get, set=extra.__setitem__)
        ctx.step, ctx.epoch, ctx.max_steps = self.step, 0, self.config.max_steps
        self._each("on_train_begin", ctx)
        self._each("on_epoch_begin", ctx)
        for batch in batches:
            if ctx.step == ctx.max_steps:
                break
            for algorithm in self.algorithms:
                batch = algorithm.on_step_begin(ctx, batch)
            loss = (drivers[0].train_step if drivers else _forward_and_backward)(ctx, batch)
            if all(self._each("should_step", ctx)):
                self._each("on_before_optimizer_step", ctx)
                self.optimizer.step()
                self.optimizer.zero_grad()
                self._each("on_step_end", ctx, loss)
                self.step = ctx.step = ctx.step + 1
        self._each("on_train_end", ctx)

    def checkpoint(self):
        states = {a.name: a.state_dict() for a in self.algorithms}
        return {"step": self.step, "model": self.model.state_dict(), "algorithms": states}

    def resume(self, checkpoint):
        self.step = checkpoint["step"]
        self.model.load_state_dict(checkpoint["model"])
        for algorithm in self.algorithms:
            algorithm.load_state_dict(checkpoint["algorithms"][algorithm.name])

    def _each(self, hook, *args):
        return [getattr(algorithm, hook)(*args) for algorithm in self.algorithms]


def add_module(name, **members):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(members, __path__=[])
    if "." in name:
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, module)
    return module


def _stock(class_name, name):
    drives = {"train_step": lambda self, *args: _forward_and_backward(*args)} if class_name in DRIVERS else {}
    return type(class_name, (BaseAlgorithm,), {"name": name} | drives)


@contextlib.contextmanager
def installed():
    host, bases = add_module("agron_nets"), algorithms.BaseAlgorithm.__bases__
    package = add_module("agron_nets.algorithms", ALGORITHMS={}, BaseAlgorithm=BaseAlgorithm)
    add_module("agron_nets.algorithms.base", BaseAlgorithm=BaseAlgorithm)
    add_module("agron_nets.training", AgronTrainer=AgronTrainer, TrainerConfig=TrainerConfig)
    for module, names in MODULES.items():
        classes = {class_name: _stock(class_name, name) for class_name, name in names.items()}
        add_module(f"agron_nets.algorithms.{module}", **classes)
        vars(package).update(classes)
        package.ALGORITHMS.update({cls.name: {"name": cls.name, "class": cls} for cls in classes.values()})
    try:
        yield host
    finally:
        agron.unpatch()
        algorithms.BaseAlgorithm.__bases__ = bases
        for name in [name for name in sys.modules if name.split(".")[0] == "agron_nets"]:
            del sys.modules[name]
