"""`fit`, a small training loop that runs algorithms without Agron."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .._core import checks, distributed
from ..clip import grad_norm
from ..optim._callers import refuse_other_scheduler
from ..train_step._buffers import BufferGuard
from ._builtin import parameters_if_any_gradient, was_skipped
from ._protocol import AlgorithmContext, BaseAlgorithm, Batch, base_classes, forward, overrides
from ._registry import build_algorithm

# Skipped steps do not count towards max_steps, so without this limit a diverged model would train for ever.
_MOST_SKIPS_IN_A_ROW = 100


def fit(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    data: Any,
    algorithms: Iterable[BaseAlgorithm | str],
    *,
    max_steps: int,
    scheduler: Any = None,
    batch_size: int | None = None,
    collate_fn: Callable[[list[Any]], Batch] | None = None,
) -> list[float]:
    """Train a model with a list of algorithms, and return the mean loss of each optimizer step's micro-batches.

    A step whose gradient is not finite, or that the optimizer's `skip` refuses, is skipped with a warning and is not
    counted. After 100 skipped steps in a row, this raises RuntimeError.

    That check costs a host sync, and the context's `skipped_steps` counts the skips. The losses are this rank's, and
    unweighted. A run starts at step 0. To resume, load each algorithm's state, and set `ctx.step` in an
    `on_train_begin` that is listed first.

    Args:
        model: is called as `model(**batch)`, and returns its loss under the key "loss" or as `.loss`.
        optimizer: any optimizer that needs no closure.
        data: an iterable of dicts or, with `batch_size`, a dataset. It is repeated as often as needed, and an empty
            pass ends the run. Under DDP, each rank passes its own share.
        algorithms: instances, ours or Agron's own, or names. Their hooks run in this order.
        max_steps: the number of optimizer steps to take.
        scheduler: its `step()` is called after each optimizer step.
        batch_size: makes batches from the dataset, in the order of the context's `sampler` if an algorithm sets one.
        collate_fn: joins samples into a batch, as in `DataLoader`. It needs `batch_size`.

    Example:
        >>> class Model(nn.Linear):
        ...     def forward(self, x):
        ...         return {"loss": super().forward(x).square().mean()}
        >>> model, data = Model(2, 1), [{"x": torch.ones(4, 2)}]
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> losses = ak.algorithms.fit(model, optimizer, data, ["gradient_clip", "ema"], max_steps=3)
        >>> len(losses), losses[-1] < losses[0]
        (3, True)
    """
    checks.instance("model", model, nn.Module)
    checks.instance("optimizer", optimizer, torch.optim.Optimizer)
    checks.scheduler(scheduler)
    refuse_other_scheduler(optimizer, scheduler)
    ctx = AlgorithmContext(
        model,
        optimizer,
        scheduler,
        device=optimizer.param_groups[0]["params"][0].device,
        max_steps=checks.integer("max_steps", max_steps, 0),
        world_size=distributed.world_size(),
    )
    if batch_size is not None:
        batch_size = checks.integer("batch_size", batch_size, 1)
        ctx.set("dataset", data)
    elif collate_fn is not None:
        raise ValueError("collate_fn needs batch_size; without one, data holds whole batches")
    elif isinstance(data, Mapping) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise TypeError(f"data must be an iterable of batches, got {type(data).__name__}")

    def one_pass() -> Iterable[Batch]:
        if batch_size is None:
            return data
        # A loader draws a seed even without workers. Its own generator keeps that draw out of the global one.
        unused = torch.Generator()
        return DataLoader(data, batch_size, sampler=ctx.get("sampler"), collate_fn=collate_fn, generator=unused)

    return _Run(ctx, algorithms).train(one_pass)


class _Run:
    def __init__(self, ctx: AlgorithmContext, algorithms: Iterable[BaseAlgorithm | str]) -> None:
        given = [algorithms] if isinstance(algorithms, str) else algorithms
        self._algorithms = [build_algorithm(a) if isinstance(a, str) else a for a in given]
        for i, algorithm in enumerate(self._algorithms):
            if not isinstance(algorithm, base_classes()):
                raise TypeError(f"algorithms[{i}] must be a BaseAlgorithm or a name, got {type(algorithm).__name__}")
        drivers = [a for a in self._algorithms if overrides(a, "train_step")]
        if len(drivers) > 1:
            names = " and ".join(type(driver).__name__ for driver in drivers)
            raise ValueError(f"only one algorithm may drive the step by overriding train_step, but {names} do")
        self._ctx, self._driver, self._skips = ctx, drivers[0] if drivers else None, 0
        self._buffers = BufferGuard()
        ctx.set("algorithms", self._algorithms)
        ctx.set("loss_hooks", self._algorithms)

    def train(self, one_pass: Callable[[], Iterable[Batch]]) -> list[float]:
        ctx, means, losses = self._ctx, [], []
        ctx.model.train()
        with contextlib.ExitStack() as at_end:
            self._clear_gradients()
            at_end.callback(self._clear_gradients)
            self._call("on_train_begin")
            at_end.callback(self._call, "on_train_end")
            for batch in self._batches(one_pass):
                self._buffers.save(ctx.model)
                loss = self._micro_batch(batch)
                self._buffers.restore_if_bad(loss if isinstance(loss, Tensor) and loss.numel() == 1 else None)
                if loss is not None:
                    losses.append(torch.as_tensor(loss).detach())
                if all(algorithm.should_step(ctx) for algorithm in self._algorithms):
                    if not losses and not parameters_if_any_gradient(ctx):
                        raise ValueError(
                            'a step has neither a loss nor a gradient; the model must return its loss as ["loss"] or '
                            ".loss, and may need labels for that"
                        )
                    if self._step(loss):
                        means.append(sum(map(float, losses)) / len(losses) if losses else math.nan)
                    elif len(losses) == 1:  # Of a longer window, nothing says that the last batch was the bad one.
                        self._buffers.restore_if_bad(dropped=True)
                    losses.clear()
        return means

    def _batches(self, one_pass: Callable[[], Iterable[Batch]]) -> Iterator[Batch]:
        """The batches of the run, over all epochs. It never fetches a batch that will not be trained on."""
        ctx, empty = self._ctx, False
        while ctx.step < ctx.max_steps and not empty:
            self._call("on_epoch_begin")
            empty = True
            for batch in one_pass():
                empty = False
                yield batch
                if ctx.step >= ctx.max_steps:
                    return
            ctx.epoch += not empty

    def _micro_batch(self, batch: Batch) -> Tensor | None:
        ctx = self._ctx
        if not isinstance(batch, Mapping):
            raise TypeError(f"a batch must be a dict of the model's arguments, got {type(batch).__name__}")
        batch = {key: value.to(ctx.device) if isinstance(value, Tensor) else value for key, value in batch.items()}
        ctx.set("batch", batch)
        for algorithm in self._algorithms:
            batch = algorithm.on_step_begin(ctx, batch)
        if self._driver is not None:
            return self._driver.train_step(ctx, batch)
        if (loss := forward(ctx, batch)) is not None:
            loss.backward()
        return loss

    def _step(self, loss: Tensor | None) -> bool:
        """Return whether the optimizer ran. All ranks agree on that, since they hold the same reduced gradients."""
        ctx = self._ctx
        self._call("on_before_optimizer_step")
        # The norm is taken after the hooks, because a hook may make a gradient finite or non-finite.
        if not math.isfinite(grad_norm([p for group in ctx.optimizer.param_groups for p in group["params"]])):
            self._skip("a non-finite gradient")
            return False
        ctx.optimizer.step()
        if was_skipped(ctx):
            self._skip("a spike")
            return False
        self._clear_gradients()
        if ctx.scheduler is not None:
            ctx.scheduler.step()
        self._call("on_step_end", loss)
        ctx.step += 1
        self._skips = 0
        return True

    def _skip(self, cause: str) -> None:
        ctx = self._ctx
        self._clear_gradients()
        self._skips += 1
        ctx.set("skipped_steps", ctx.get("skipped_steps", 0) + 1)
        if self._skips == _MOST_SKIPS_IN_A_ROW:
            raise RuntimeError(f"skipped a step {self._skips} times in a row after {ctx.step} steps, for {cause}")
        if self._skips == 1:
            checks.warn(f"skipped an optimizer step with {cause} after {ctx.step} steps")

    def _clear_gradients(self) -> None:
        self._ctx.optimizer.zero_grad()
        # The gradients of parameters outside the optimizer would otherwise pile up, and count in the clip's norm.
        self._ctx.model.zero_grad()

    def _call(self, hook: str, *args: Any) -> None:
        for algorithm in self._algorithms:
            getattr(algorithm, hook)(self._ctx, *args)
