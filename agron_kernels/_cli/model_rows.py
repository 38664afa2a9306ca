"""The rows of `bench --model`, and the memory that they need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .cases import Case, Kind, Row, losses, post_training, step
from .cases.table import DTYPE_NAMES, Op, Size
from .cases.work import elements
from .model_shapes import ModelShapes
from .reading import InputError

DTYPES = {name: dtype for dtype, short in DTYPE_NAMES.items() for name in (short, str(dtype).removeprefix("torch."))}

# Each op has the bytes that it needs for a logit or a weight, in float32 and in 16 bits. They cover its inputs, the
# state of every variant and the temporaries of the hungriest baseline.
_ON_LOGITS = [
    (Op("z_loss", "z-loss", losses.ZLoss), 22, 22),
    (Op("cross_entropy", "cross-entropy + z", losses.CrossEntropy), 28, 30),
    (Op("token_stats", "logprob + entropy", post_training.TokenStats), 32, 32),
    (Op("distillation", "distillation", post_training.Distillation), 32, 34),
]
_LINEAR = Op("linear_cross_entropy", "linear + cross-entropy", losses.LinearCrossEntropy)
_LINEAR_LOGIT_BYTES, _LINEAR_INPUT_BYTES = 16, 16
_STEP = Op("adamw", "clip + AdamW + EMA", step.FusedStep)
_ON_WEIGHTS = [
    (_STEP.but("clip + AdamW", averaged=False), 28, 42),
    (_STEP, 32, 46),
    (_STEP.but("clip + AdamW, int8 state", state_dtype="int8", averaged=False), 32, 38),
]
_SAMPLE_ROWS, _SAMPLE_SIDE, _SAMPLE_TENSORS = 32, 128, 8
OPS = list(dict.fromkeys([*(op.key for op, _, _ in _ON_LOGITS), _LINEAR.key, _STEP.key]))


def sample_of(case: Case) -> Case:
    """Return a part of a case that is small enough for float64. Rows of logits keep all their classes."""
    shapes = case.size.shapes
    if case.op.key == _STEP.key:
        shapes = [tuple(min(n, _SAMPLE_SIDE) for n in shape) for shape in shapes[:_SAMPLE_TENSORS]]
    elif case.op is _LINEAR:
        (tokens, features), (classes, _) = shapes
        shapes = [(min(tokens, _SAMPLE_ROWS), min(features, _SAMPLE_SIDE)), (classes, min(features, _SAMPLE_SIDE))]
    else:
        shapes = [(min(tokens, _SAMPLE_ROWS), classes) for tokens, classes in shapes]
    return case._replace(size=case.size._replace(shapes=shapes))


class ModelRun(NamedTuple):
    """A model, and the batch on which its losses are timed."""

    shapes: ModelShapes
    tokens: int
    dtype: torch.dtype

    def describe(self) -> dict[str, str | int]:
        name, parameters, classes, features = self.shapes
        sizes = {"weights": elements(parameters), "tensors": len(parameters), "classes": classes, "features": features}
        return {"name": name, **sizes, "tokens": self.tokens, "dtype": DTYPE_NAMES[self.dtype]}

    def needs(self) -> list[tuple[Case, int]]:
        """Return each case with the bytes that timing it takes."""
        (_, parameters, classes, features), tokens = self.shapes, self.tokens
        logits = Size(f"{tokens}x{classes}", [(tokens, classes)])
        layer = Size(f"{tokens}x{features}x{classes}", [(tokens, features), (classes, features)])
        weights = Size(f"{elements(parameters):,} weights", parameters)

        def sized(ops: Sequence[tuple[Op, int, int]], size: Size) -> list[tuple[Case, int]]:
            count, is_wide = elements(size.shapes), self.dtype is torch.float32
            return [(Case(op, size, self.dtype), count * (wide if is_wide else narrow)) for op, wide, narrow in ops]

        linear = _LINEAR_LOGIT_BYTES * tokens * classes + _LINEAR_INPUT_BYTES * elements(layer.shapes)
        return [*sized(_ON_LOGITS, logits), (Case(_LINEAR, layer, self.dtype), linear), *sized(_ON_WEIGHTS, weights)]

    def rows(self) -> list[Row]:
        return [Row("Speed", Kind.SPEED, case, None) for case, _ in self.needs()]

    def refuse_what_does_not_fit(self, ops: Sequence[str], free_bytes: int) -> None:
        chosen = [(case, size) for case, size in self.needs() if not ops or case.op.key in ops]
        too_large = {case.op.key for case, size in chosen if size > free_bytes}
        if not too_large:
            return
        case, size = max(chosen, key=lambda item: item[1])
        message = (
            f"{self.shapes.name} does not fit: {case.op.label} on {case.size.label} needs about {size / 1e9:,.1f} GB "
            f"of memory with its baselines, and {free_bytes / 1e9:,.1f} GB are free."
        )
        if too_large != {_STEP.key}:
            message += " Pass fewer --tokens."
        if _STEP.key in too_large:
            message += " The optimizer's step does not fit at any number of tokens."
        if fitting := [op for op in ops or OPS if op not in too_large]:
            message += f" These fit: --op {' --op '.join(fitting)}"
        raise InputError(message)
