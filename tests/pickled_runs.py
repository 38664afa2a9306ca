"""Short runs that together hold every public class, for the test that whole pickled objects keep loading.

Each run is pickled after three calls, which leaves windows open, and then makes three more. A release writes its
fixture once, with that release on the path:

    python -c "import pickled_runs; pickled_runs.save('tests/data/formats/pickles_v1.pt')"

The classes of this file are named inside the fixtures, so they keep their names and attributes.
"""

import io

import torch
from torch import nn

import agron_kernels as ak

BEFORE, AFTER = range(3), range(3, 6)


def data(call, *shape):
    return torch.sin(torch.arange(torch.Size(shape).numel()) * 0.7 + call).view(shape)


def tokens(call):
    return (torch.arange(12).view(2, 6) * (call + 2)) % 7


def square_loss(model, x):
    return model(x).float().square().sum()


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


class FusedStep:
    def __init__(self):
        self.model = network()
        self.ema = ak.EMA(self.model, 0.9, warmup="ratio", update_every=2, buffers="average")
        self.optimizer = ak.AdamW(self.model.parameters(), 0.1, eps=0.1, max_norm=1.0, noise_std=0.1, ema=self.ema)
        options = {"loss_fn": square_loss, "accumulate": 2, "loss_scale": ak.LossScale(8.0, window=2)}
        self.step = ak.TrainStep(self.model, self.optimizer, **options)

    def __call__(self, call):
        self.result = self.step(data(call, 5, 3), batch_weight=call + 1)
        with self.ema.swapped():
            averages = [p.detach().clone() for p in self.model.parameters()]
        return [self.result.loss, torch.tensor(self.step.loss_scale.value), *self.model.parameters(), *averages]


class StockStep(FusedStep):
    def __init__(self):
        self.model = network()
        self.ema = ak.EMA(self.model, 0.9)
        optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)
        options = {"max_norm": 1.0, "noise_std": 0.1, "ema": self.ema, "per_micro_batch": ["clip"]}
        self.step = ak.TrainStep(
            self.model, optimizer, loss_fn=square_loss, accumulate=2, loss_scale=ak.LossScale(4.0), **options
        )


class Accumulation:
    def __init__(self):
        self.model = nn.Linear(3, 2).bfloat16()
        self.accumulator = ak.GradAccumulator(self.model.parameters(), 2)
        self.optimizer = ak.AdamW(self.model.parameters(), 0.1, noise_std=0.1)
        self.average = torch.optim.swa_utils.AveragedModel(self.model, multi_avg_fn=ak.ema_multi_avg_fn(0.5))

    def __call__(self, call):
        if self.accumulator.backward(self.model(data(call, 3).bfloat16()).sum(), call + 1):
            self.accumulator.flush()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.average.update_parameters(self.model)
        return [*self.model.parameters(), *self.average.module.parameters()]


class Losses:
    def __init__(self):
        options = {"label_smoothing": 0.1, "z_weight": 0.01, "softcap": 3.0, "ignore_index": 2}
        self.z_loss = ak.ZLoss(0.1, reduction="sum")
        self.cross_entropy = ak.CrossEntropyLoss(data(0, 7) + 2, **options)
        self.linear = ak.LinearCrossEntropyLoss(data(1, 7) + 2, chunk_size=5, **options)
        self.functions = [ak.logsumexp, ak.z_loss]
        self.named = [getattr(ak, name) for name in ak.__all__ if callable(getattr(ak, name))]

    def __call__(self, call):
        logits, target = data(call, 2, 6, 7), tokens(call)
        modules = [self.z_loss(logits), self.cross_entropy(logits, target), self.linear(logits, data(0, 7, 7), target)]
        return [*modules, *(function(logits) for function in self.functions)]


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)

    def forward(self, input_ids, labels):
        logits = self.head(self.embed(input_ids))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


class Algorithms:
    """The hooks are called by hand, because `fit` never stops inside a window."""

    def __init__(self):
        a = ak.algorithms
        self.driver, self.ema = a.GradientAccumulation(2), a.EMA(0.9)
        self.hooks = [a.ZLoss(0.1), a.Curriculum(0.5), a.DifficultyCurriculum(2), self.driver]
        self.hooks += [a.GradientClip(0.5), a.GradientNoise(0.1), self.ema, a.BaseAlgorithm(option=1)]
        self.unused = [a.ActivationCheckpointing(), a.fit, a.build_algorithm, a.compose_loss]
        model = LanguageModel()
        extra = {"algorithms": self.hooks, "loss_hooks": self.hooks, "dataset": [[0] * n for n in (3, 1, 2, 4)]}
        self.ctx = a.AlgorithmContext(model, torch.optim.SGD(model.parameters(), 0.5), max_steps=3, extra=extra)
        for hook in self.hooks:
            hook.on_train_begin(self.ctx)

    def __call__(self, call):
        ctx, batch = self.ctx, {"input_ids": tokens(call), "labels": tokens(call + 1)}
        for hook in self.hooks:
            batch = hook.on_step_begin(ctx, batch)
        loss = self.driver.train_step(ctx, batch)
        if self.driver.should_step(ctx):
            for hook in self.hooks:
                hook.on_before_optimizer_step(ctx)
            ctx.optimizer.step()
            ctx.optimizer.zero_grad()
            for hook in self.hooks:
                hook.on_step_end(ctx, loss)
            ctx.step += 1
        return [loss, torch.tensor(list(ctx.get("sampler"))), *ctx.model.parameters(), *self.ema.shadow.values()]


class PatchedModel:
    """A model under `patch_loss`, and the EMA that `FusedTrainer` has kept of it."""

    def __init__(self):
        import tempfile

        from integrations.transformers_support import arguments, samples, tiny

        from agron_kernels.integrations.transformers import FusedTrainer, patch_loss

        self.model = tiny()
        with tempfile.TemporaryDirectory() as folder:
            trainer = FusedTrainer(self.model, arguments(folder), train_dataset=samples(), ema_decay=0.5)
            trainer.train()
        self.ema, self.named = trainer.ema, [FusedTrainer, patch_loss]
        patch_loss(self.model, z_weight=0.1, label_smoothing=0.1, fuse_linear=True).train()

    def __call__(self, call):
        outputs = self.model(tokens(call), labels=tokens(call))
        assert outputs.logits is None
        outputs.loss.backward()
        torch.optim.SGD(self.model.parameters(), 0.1).step()
        self.model.zero_grad()
        self.ema.update()
        return [outputs.loss, self.model.lm_head.weight, self.ema.shadow["lm_head.weight"]]


RUNS = [FusedStep, StockStep, Accumulation, Losses, Algorithms, PatchedModel]


def results(run, calls):
    return [[t.detach().clone() for t in run(call)] for call in calls]


def pickled(run):
    file = io.BytesIO()
    torch.save(run, file)
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def unpickled(saved):
    return torch.load(io.BytesIO(saved.numpy().tobytes()), weights_only=False)


def record(kind):
    torch.manual_seed(0)
    run = kind()
    results(run, BEFORE)
    return {"pickle": pickled(run), "after": results(run, AFTER)}


def save(path):
    torch.save({kind.__name__: record(kind) for kind in RUNS}, path)
