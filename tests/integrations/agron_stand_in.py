"""A stand-in for Agron, which is not on PyPI. `with installed():` makes it importable as `agron_nets`.

It has Agron's rules (its own base class, one driver, the registries, the direct imports), its constructors, recipes and
saved layouts, and its formulas in plain PyTorch. On a float64 model, it is the truth for a patched run.
"""

import contextlib
import dataclasses
import math
import sys
import types

import torch
import torch.nn.functional as F
from torch import nn

from agron_kernels import algorithms
from agron_kernels.integrations import agron

RECIPES = {
    "vanilla": ("adamw", []),
    "stable": ("adamw", ["gradient_clip", "z_loss", "label_smoothing"]),
    "fast": ("lion", ["gradient_clip", "ema"]),
    "memory_efficient": ("adafactor", ["gradient_accumulation", "activation_checkpointing"]),
    "flat_minima": ("adamw", ["sam", "gradient_clip"]),
    "long_horizon": ("kahan", ["gradient_clip", "ema", "weight_decay_schedule"]),
    "second_order": ("sophia", ["gradient_clip"]),
    "orthogonal": ("muon", ["gradient_clip", "ema"]),
    "curriculum": ("adamw", ["curriculum", "gradient_clip"]),
    "mixup": ("adamw", ["mixup", "gradient_clip"]),
}


def _keep(self, arguments):
    vars(self).update({name: value for name, value in arguments.items() if name not in ("self", "__class__")})


def causal_lm_loss(logits, labels, label_smoothing=0.0):
    if labels is None:
        return None
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=label_smoothing)


class AgronPreTrainedModel(nn.Module):
    def _compute_loss(self, logits, labels=None, shift_labels=True, label_smoothing=0.0):
        if shift_labels or labels is None:
            return causal_lm_loss(logits, labels, label_smoothing)
        return F.cross_entropy(logits.mT, labels, label_smoothing=label_smoothing)


class Model(AgronPreTrainedModel):
    """Like Agron's own models, it finds its loss in its own module. Equal for one seed, whatever the global one is."""

    def __init__(self, seed=0, vocabulary=19, width=8):
        super().__init__()
        self.embed_tokens, self.lm_head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        generator = torch.Generator(self.lm_head.weight.device).manual_seed(seed)
        for p in self.parameters():
            nn.init.normal_(p, std=0.5, generator=generator)

    def get_input_embeddings(self):
        return self.embed_tokens

    def gradient_checkpointing_enable(self):
        """There is nothing between its two layers to make again."""

    gradient_checkpointing_disable = gradient_checkpointing_enable

    def forward(self, input_ids=None, attention_mask=None, inputs_embeds=None, labels=None):
        logits = self.lm_head(self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds)
        return {
            "logits": logits,
            "loss": sys.modules["agron_nets.architectures.transformer"].causal_lm_loss(logits, labels),
        }


class BaseAlgorithm:
    name = "base"

    def _ignore(self, *_):
        pass

    on_train_begin = on_epoch_begin = on_before_optimizer_step = on_step_end = on_train_end = load_state_dict = _ignore

    def on_step_begin(self, ctx, batch):
        return batch

    def compute_loss(self, ctx, batch, outputs, loss):
        return loss

    def train_step(self, ctx, batch):
        return _backward(_hooked_loss(ctx, batch))

    def should_step(self, ctx):
        return True

    def state_dict(self):
        return {}


def _hooked_loss(ctx, batch):
    outputs = ctx.model(**batch)
    loss = outputs["loss"]
    for algorithm in ctx.get("loss_hooks"):
        loss = algorithm.compute_loss(ctx, batch, outputs, loss)
    return loss


def _backward(loss):
    loss.backward()
    return loss


def _weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


def _norm(model):
    return math.sqrt(sum(p.grad.square().sum().item() for p in model.parameters() if p.grad is not None))


class GradientClip(BaseAlgorithm):
    name = "gradient_clip"

    def __init__(self, max_norm=1.0, norm_type=2.0, clip_values=0.0):
        _keep(self, locals())

    def on_before_optimizer_step(self, ctx):
        nn.utils.clip_grad_norm_(ctx.model.parameters(), self.max_norm, self.norm_type)
        nn.utils.clip_grad_value_(ctx.model.parameters(), self.clip_values or math.inf)


class GradientNoise(BaseAlgorithm):
    """Ours draws another stream, so there is no result to compare."""

    name = "gradient_noise"

    def __init__(self, sigma=1e-3):
        _keep(self, locals())


class GradientAccumulation(BaseAlgorithm):
    name, seen = "gradient_accumulation", 0

    def __init__(self, steps=4):
        _keep(self, locals())

    def train_step(self, ctx, batch):
        self.seen += 1
        return _backward(_hooked_loss(ctx, batch) / self.steps) * self.steps

    def should_step(self, ctx):
        return self.seen % self.steps == 0


class ZLoss(BaseAlgorithm):
    name = "z_loss"

    def __init__(self, weight=1e-4):
        _keep(self, locals())

    def compute_loss(self, ctx, batch, outputs, loss):
        return loss + (self.weight * torch.logsumexp(outputs["logits"], -1) ** 2).mean()


class ActivationCheckpointing(BaseAlgorithm):
    name = "activation_checkpointing"


class Curriculum(BaseAlgorithm):
    name = "curriculum"

    def __init__(self, start_ratio=0.25, end_ratio=1.0, schedule="linear"):
        _keep(self, locals())

    def on_step_begin(self, ctx, batch):
        ratio = self.start_ratio + (self.end_ratio - self.start_ratio) * (ctx.step / ctx.max_steps)
        return {key: rows[:, : max(1, round(rows.shape[1] * ratio))] for key, rows in batch.items()}


class DifficultyCurriculum(BaseAlgorithm):
    name = "difficulty_curriculum"

    def __init__(self, chunk_size=64, easy_first=True):
        _keep(self, locals())


class EMA(BaseAlgorithm):
    name = "ema"

    def __init__(self, decay=0.999, warmup_steps=0, use_buffers=False):
        _keep(self, locals())

    def on_train_begin(self, ctx):
        self.shadow = _weights(ctx.model)

    def on_step_end(self, ctx, loss):
        self.shadow = {name: p.lerp(self.shadow[name], self.decay) for name, p in _weights(ctx.model).items()}

    def state_dict(self):
        return {"shadow": self.shadow}


class SWA(BaseAlgorithm):
    name = "swa"

    def __init__(self, start_step=100, interval=10):
        _keep(self, locals())

    def on_train_begin(self, ctx):
        self.taken = []

    def on_step_end(self, ctx, loss):
        if ctx.step >= self.start_step and ctx.step % self.interval == 0:
            self.taken.append(_weights(ctx.model))

    def apply_average(self, model):
        if self.taken:
            model.load_state_dict({name: sum(w[name] for w in self.taken) / len(self.taken) for name in self.taken[0]})
        return bool(self.taken)


class Lookahead(BaseAlgorithm):
    name = "lookahead"

    def __init__(self, k=5, alpha=0.5):
        _keep(self, locals())

    def on_train_begin(self, ctx):
        self.slow = _weights(ctx.model)

    def on_step_end(self, ctx, loss):
        if ctx.step % self.k == self.k - 1:
            self.slow = {name: self.slow[name].lerp(p, self.alpha) for name, p in _weights(ctx.model).items()}
            ctx.model.load_state_dict(self.slow)


class SAM(BaseAlgorithm):
    name = "sam"

    def __init__(self, rho=0.05, adaptive=False, **kwargs):
        _keep(self, locals())

    def train_step(self, ctx, batch):
        _backward(_hooked_loss(ctx, batch))
        start, reach = _weights(ctx.model), self.rho / (_norm(ctx.model) + 1e-12)
        for p in ctx.model.parameters():
            p.data += reach * p.grad * (p.data.abs() if self.adaptive else 1)
        ctx.optimizer.zero_grad()
        loss = _backward(_hooked_loss(ctx, batch))
        ctx.model.load_state_dict(start)
        return loss


class LabelSmoothing(BaseAlgorithm):
    """It drops the loss that it is given."""

    name = "label_smoothing"

    def __init__(self, epsilon=0.1):
        _keep(self, locals())

    def compute_loss(self, ctx, batch, outputs, loss):
        return causal_lm_loss(outputs["logits"], batch["labels"], self.epsilon) if "labels" in batch else loss


class Mixup(BaseAlgorithm):
    """Like Distillation and DPO, it calls no loss hook."""

    name = "mixup"

    def __init__(self, alpha=0.2):
        _keep(self, locals())

    def train_step(self, ctx, batch):
        if self.alpha <= 0:
            return super().train_step(ctx, batch)
        share = torch.distributions.Beta(self.alpha, self.alpha).sample().item()
        sides = (share, slice(None)), (1 - share, torch.randperm(len(batch["labels"])))
        embedded = ctx.model.get_input_embeddings()(batch["input_ids"])
        logits = ctx.model(inputs_embeds=sum(weight * embedded[rows] for weight, rows in sides))["logits"]
        return _backward(sum(weight * causal_lm_loss(logits, batch["labels"][rows]) for weight, rows in sides))


class WeightDecaySchedule(BaseAlgorithm):
    name = "weight_decay_schedule"

    def __init__(self, start=0.0, end=0.1):
        _keep(self, locals())

    def on_step_begin(self, ctx, batch):
        for group in ctx.optimizer.param_groups:
            group["weight_decay"] = self.start + ctx.step * (self.end - self.start) / max(1, ctx.max_steps - 1)
        return batch


class Distillation(BaseAlgorithm):
    name = "distillation"

    def __init__(self, teacher=None, temperature=2.0, alpha=0.5):
        _keep(self, locals())

    def train_step(self, ctx, batch):
        logits, taught = ctx.model(**batch)["logits"], self.teacher(batch["input_ids"])["logits"].detach()
        log_p, log_q = ((x / self.temperature).log_softmax(-1) for x in (logits, taught))
        loss = self.alpha * self.temperature**2 * (log_q.exp() * (log_q - log_p)).sum((1, 2)).mean()
        return _backward(
            loss + (1 - self.alpha) * causal_lm_loss(logits, batch["labels"]) if "labels" in batch else loss
        )


class DPO(BaseAlgorithm):
    name = "dpo"

    def __init__(self, beta=0.1, reference_model=None, label_smoothing=0.0):
        _keep(self, locals())

    def train_step(self, ctx, batch):
        def likelihood(model, side):
            ids = batch[f"{side}_input_ids"]
            surprise = F.cross_entropy(model(ids)["logits"][:, :-1].mT, ids[:, 1:], reduction="none")
            return -(surprise * batch.get(f"{side}_attention_mask", torch.ones_like(ids))[:, 1:]).sum(1)

        lead = likelihood(ctx.model, "chosen") - likelihood(ctx.model, "rejected")
        if (reference := self.reference_model) is not None:
            lead = lead - (likelihood(reference, "chosen") - likelihood(reference, "rejected")).detach()
        return _backward(-torch.sigmoid(self.beta * lead - self.label_smoothing).log().mean())


class _Optimizer(torch.optim.Optimizer):
    """A subclass's `direction` is what a weight goes back along, times the learning rate."""

    def _start(self, arguments, **more):
        settings = {name: value for name, value in arguments.items() if name not in ("self", "params", "__class__")}
        super().__init__(arguments["params"], settings | more)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                p -= group["lr"] * self.direction(p, self.state[p], types.SimpleNamespace(**group))


def _adam(g, state, betas, eps, amsgrad=False):
    if not state:
        state.update(dict.fromkeys(["step", "m", "v", *["max_v"] * amsgrad], 0))
    t = state["step"] = state["step"] + 1
    m = state["m"] = betas[0] * state["m"] + (1 - betas[0]) * g
    v = state["v"] = betas[1] * state["v"] + (1 - betas[1]) * g * g
    if amsgrad:
        v = state["max_v"] = v.clamp(min=state["max_v"])
    return m / (1 - betas[0] ** t) / ((v / (1 - betas[1] ** t)).sqrt() + eps)


class Adam(_Optimizer):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, amsgrad=False):
        self._start(locals())

    def direction(self, p, state, s):
        return _adam(p.grad + s.weight_decay * p, state, s.betas, s.eps, s.amsgrad)


class AdamW(_Optimizer):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01, amsgrad=False):
        self._start(locals())

    def direction(self, p, state, s):
        return _adam(p.grad, state, s.betas, s.eps, s.amsgrad) + s.weight_decay * p


class SGD(_Optimizer):
    def __init__(self, params, lr=1e-2, momentum=0.0, dampening=0.0, weight_decay=0.0, nesterov=False):
        self._start(locals())

    def direction(self, p, state, s):
        g, old = p.grad + s.weight_decay * p, state.get("momentum_buffer")
        if not s.momentum:
            return g
        new = state["momentum_buffer"] = g if old is None else s.momentum * old + (1 - s.dampening) * g
        return g + s.momentum * new if s.nesterov else new


class Lion(_Optimizer):
    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.01):
        self._start(locals())

    def direction(self, p, state, s):
        now, state["m"] = (beta * state.get("m", 0) + (1 - beta) * p.grad for beta in s.betas)
        return now.sign() + s.weight_decay * p


class LAMB(_Optimizer):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.01):
        self._start(locals())

    def direction(self, p, state, s):
        u = _adam(p.grad, state, s.betas, s.eps) + s.weight_decay * p
        return u * (p.norm() / u.norm() if p.any() and u.any() else 1)


class Muon(_Optimizer):
    def __init__(
        self, params, lr=0.02, momentum=0.95, nesterov=True, weight_decay=0.0, ns_steps=5, eps=1e-8,
        adam_betas=(0.9, 0.999),
    ):  # fmt: skip
        self._start(locals(), ns_coefficients=(3.4445, -4.775, 2.0315))

    def direction(self, p, state, s):
        if p.ndim < 2:
            return _adam(p.grad, state, s.adam_betas, s.eps) + s.weight_decay * p
        total = state["momentum"] = s.momentum * state.get("momentum", 0) + p.grad  # a sum, and not a mean
        # The iteration applies one odd polynomial to each singular value.
        left, values, right = torch.linalg.svd(p.grad + s.momentum * total if s.nesterov else total, False)
        values = values / (values.norm() + 1e-7)
        for _ in range(s.ns_steps):
            values = sum(c * values**power for c, power in zip(s.ns_coefficients, (1, 3, 5), strict=True))
        return math.sqrt(max(1, len(p) / p.shape[1])) * (left * values) @ right + s.weight_decay * p


class Unmatched(_Optimizer):
    """Stands for each optimizer whose formula is none of ours, such as Adafactor."""

    def __init__(self, params, lr=1e-3, weight_decay=0.0):
        self._start(locals())

    def direction(self, p, state, s):
        return p.grad.tanh() + s.weight_decay * p


@dataclasses.dataclass
class TrainerConfig:
    max_steps: int = 1000
    grad_clip: float | None = 1.0
    seed: int = 42


class AgronTrainer:
    def __init__(self, model, optimizer="adamw", scheduler=None, algorithms=(), config=None, optimizer_kwargs=None):
        from agron_nets.algorithms import ALGORITHMS
        from agron_nets.algorithms.stability import GradientClip
        from agron_nets.optimizers import OPTIMIZERS

        if isinstance(optimizer, str):
            optimizer = OPTIMIZERS[optimizer]["class"](list(model.parameters()), **optimizer_kwargs or {})
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        self.config, self.step, self.history = config or TrainerConfig(), 0, []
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
            loss = (drivers[0] if drivers else BaseAlgorithm()).train_step(ctx, batch)
            if all(self._each("should_step", ctx)):
                self._each("on_before_optimizer_step", ctx)
                self.history.append({"loss": loss.item(), "grad_norm": self._grad_norm()})
                self.optimizer.step()
                self.optimizer.zero_grad()
                if self.scheduler is not None:
                    self.scheduler.step()
                self._each("on_step_end", ctx, loss)
                self.step = ctx.step = ctx.step + 1
        self._each("on_train_end", ctx)

    def checkpoint(self):
        parts = {"model": self.model, "optimizer": self.optimizer} | {a.name: a for a in self.algorithms}
        return {"step": self.step} | {name: part.state_dict() for name, part in parts.items()}

    def resume(self, checkpoint):
        self.step = checkpoint["step"]
        self.model.load_state_dict(checkpoint["model"])
        self.optimizer.load_state_dict(checkpoint["optimizer"])
        for algorithm in self.algorithms:
            algorithm.load_state_dict(checkpoint[algorithm.name])

    def _grad_norm(self):
        return _norm(self.model)

    def _each(self, hook, *args):
        return [getattr(algorithm, hook)(*args) for algorithm in self.algorithms]


ALGORITHM_MODULES = {
    "stability": (GradientClip, GradientNoise, GradientAccumulation, ZLoss, ActivationCheckpointing),
    "averaging": (EMA, SWA),
    "data": (Curriculum, DifficultyCurriculum),
    "wrappers": (SAM, Lookahead),
    "regularization": (LabelSmoothing, Mixup, WeightDecaySchedule),
    "objectives": (Distillation, DPO),
}
OPTIMIZERS = {cls.__name__.lower(): cls for cls in (Adam, AdamW, SGD, Lion, LAMB, Muon)}
OPTIMIZERS |= dict.fromkeys(("adafactor", "kahan", "sophia"), Unmatched)


def add_module(name, *named, **members):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update({value.__name__: value for value in named} | members, __path__=[])
    if "." in name:
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, module)
    return module


@contextlib.contextmanager
def installed():
    host, bases = add_module("agron_nets"), algorithms.BaseAlgorithm.__bases__
    classes = [cls for group in ALGORITHM_MODULES.values() for cls in group]
    add_module("agron_nets.algorithms", BaseAlgorithm, *classes, ALGORITHMS={c.name: {"class": c} for c in classes})
    add_module("agron_nets.algorithms.base", BaseAlgorithm)
    for name, group in ALGORITHM_MODULES.items():
        add_module(f"agron_nets.algorithms.{name}", *group)
    registry = {name: {"class": cls} for name, cls in OPTIMIZERS.items()}
    add_module("agron_nets.optimizers", *OPTIMIZERS.values(), OPTIMIZERS=registry)
    add_module("agron_nets.architectures")
    for name in ("base", "transformer"):
        add_module(f"agron_nets.architectures.{name}", AgronPreTrainedModel, causal_lm_loss)
    for name in ("training", "training.engine"):
        add_module(f"agron_nets.{name}", AgronTrainer, TrainerConfig)
    try:
        yield host
    finally:
        agron.unpatch()
        algorithms.BaseAlgorithm.__bases__ = bases
        for name in [name for name in sys.modules if name.split(".")[0] == "agron_nets"]:
            del sys.modules[name]
