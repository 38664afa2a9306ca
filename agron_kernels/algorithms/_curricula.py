"""Curricula: shorter sequences first, and shorter samples first."""

from __future__ import annotations

import math
import numbers
import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Sampler

from .._core import checks
from ._builtin import Builtin
from ._protocol import AlgorithmContext, Batch

_PER_POSITION = ("input_ids", "labels", "shift_labels", "attention_mask", "position_ids", "token_type_ids")


class Curriculum(Builtin):
    """Trains on the first part of each sequence, and lets that part grow over the run.

        ratio = start_ratio + (end_ratio - start_ratio) * progress
        kept = max(1, round(length * ratio))

    The ratio is left in the context as `seq_len_ratio`, which is 1.0 whenever nothing is cut.

    It cuts `input_ids`, `labels` and `attention_mask`. Unlike Agron's, it also cuts `shift_labels`, `position_ids`,
    `token_type_ids` and both axes of a square mask, and it leaves one label a sample alone.

    Args:
        start_ratio: the share of each sequence that is kept on the first step.
        end_ratio: the share that is kept at `ctx.max_steps`.
        schedule: with `t = step / max_steps`, progress is `t` for "linear" and `(1 - cos(pi * t)) / 2` for "cosine".
        backend: is checked and otherwise unused, because this algorithm runs no kernel.

    Example:
        >>> ctx, batch = ak.algorithms.AlgorithmContext(step=50, max_steps=100), {"input_ids": torch.ones(2, 8)}
        >>> ak.algorithms.Curriculum(start_ratio=0.5).on_step_begin(ctx, batch)["input_ids"].shape
        torch.Size([2, 6])
    """

    name = "curriculum"
    category = "data"
    description = "Cuts sequences short at first, and lets them grow over the run."

    def __init__(
        self, start_ratio: float = 0.25, end_ratio: float = 1.0, schedule: str = "linear", *, backend: str | None = None
    ) -> None:
        super().__init__(backend, start_ratio=start_ratio, end_ratio=end_ratio, schedule=schedule)
        self.start_ratio = checks.number("start_ratio", start_ratio, checks.NON_NEGATIVE)
        self.end_ratio = checks.number("end_ratio", end_ratio, checks.NON_NEGATIVE)
        self.schedule = checks.choice("schedule", schedule, ("linear", "cosine"))

    def on_step_begin(self, ctx: AlgorithmContext, batch: Batch) -> Batch:
        """Return the batch with its tokens, labels, mask, positions and token types cut to this step's length."""
        t = min(1.0, ctx.step / max(1, ctx.max_steps))
        if self.schedule == "cosine":
            t = (1 - math.cos(math.pi * t)) / 2
        ratio = self.start_ratio + (self.end_ratio - self.start_ratio) * t
        if batch.get("input_ids") is None:
            raise ValueError(f"{self.name} needs input_ids to cut, but the batch has {list(batch)}")
        length = batch["input_ids"].shape[1]
        kept = max(1, round(length * ratio))
        ctx.set("seq_len_ratio", ratio if kept < length else 1.0)
        if kept >= length:
            return batch
        return {**batch, **{key: _cut(key, batch[key], kept) for key in _PER_POSITION if batch.get(key) is not None}}


def _cut(key: str, values: Tensor, kept: int) -> Tensor:
    if key == "position_ids":  # [length], [batch, length] or, for multimodal rotary positions, [3, batch, length]
        values = values[..., :kept]
    elif key == "attention_mask" and values.ndim > 2:  # the last two dimensions are queries and keys
        values = values[..., :kept, :kept]
    elif values.ndim > 1:  # a classifier's labels, one for each sample, are left whole
        values = values[:, :kept]
    return values.contiguous()  # models flatten these with view(), which needs contiguous memory


class DifficultyCurriculum(Builtin):
    """Orders the context's `dataset` by the length of its samples. A dict has the length of its `input_ids`.

    It sets two entries of the context. `sample_order` holds the stably sorted indices. `sampler` yields them in that
    order, except that each chunk of consecutive indices is shuffled anew in every epoch.

    Args:
        chunk_size: the number of samples in a chunk.
        easy_first: start with the shortest samples. If false, start with the longest.
        backend: is checked and otherwise unused, because this algorithm runs no kernel.

    Example:
        >>> ctx = ak.algorithms.AlgorithmContext(extra={"dataset": [[7, 7, 7], [7], [7, 7]]})
        >>> ak.algorithms.DifficultyCurriculum().on_train_begin(ctx)
        >>> ctx.get("sample_order")
        [1, 2, 0]
    """

    name = "difficulty_curriculum"
    category = "data"
    description = "Reads the dataset in order of length, shuffled only among samples of like length."

    def __init__(self, chunk_size: int = 64, easy_first: bool = True, *, backend: str | None = None) -> None:
        super().__init__(backend, chunk_size=chunk_size, easy_first=easy_first)
        self.chunk_size = checks.integer("chunk_size", chunk_size, 1)
        self.easy_first = bool(easy_first)

    def on_train_begin(self, ctx: AlgorithmContext) -> None:
        """Sort the dataset. It is an error if there is none, or its samples have no length."""
        if (dataset := ctx.get("dataset")) is None:
            raise ValueError(f'{self.name} needs a "dataset" in the context, which fit() sets if it has a batch_size')
        try:
            lengths = [_length(dataset[i]) for i in range(len(dataset))]
        except (TypeError, KeyError, NotImplementedError) as error:
            raise ValueError(f"{self.name} cannot get the lengths of the dataset's samples ({error!r})") from error
        order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=not self.easy_first)
        ctx.set("sample_order", order)
        ctx.set("sampler", _ChunkSampler(order, self.chunk_size))

    def on_epoch_begin(self, ctx: AlgorithmContext) -> None:
        """Give the sampler this epoch's shuffle."""
        if isinstance(sampler := ctx.get("sampler"), _ChunkSampler):
            sampler.set_epoch(ctx.epoch)


def _length(sample: Any) -> int:
    if isinstance(sample, Mapping):
        ids = sample["input_ids"]
        return ids.shape[-1] if getattr(ids, "ndim", 0) else len(ids)  # a tokenizer's tensors are [1, length]
    if isinstance(sample, tuple) and not all(isinstance(item, numbers.Number) for item in sample):
        raise TypeError("a sample is a tuple of fields, not a sequence or a dict with input_ids")
    return len(sample)


class _ChunkSampler(Sampler[int]):
    """Shuffles within chunks. The order depends only on torch's seed and the epoch, and uses no global generator."""

    def __init__(self, order: list[int], chunk_size: int) -> None:
        self._order, self._chunk_size, self._seed, self._epoch = order, chunk_size, torch.initial_seed(), 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[int]:
        generator = random.Random(f"{self._seed} {self._epoch}")
        for begin in range(0, len(self._order), self._chunk_size):
            chunk = self._order[begin : begin + self._chunk_size]
            yield from generator.sample(chunk, len(chunk))
