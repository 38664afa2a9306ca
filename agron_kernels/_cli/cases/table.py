"""Lists the cases that are verified and timed, with their sizes and targets."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ...optim._newton_schulz import product_dtype
from . import hooks, lists, losses, post_training, rules, step
from .work import Shape, Work

DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_FP32, _BF16 = torch.float32, torch.bfloat16


class Size(NamedTuple):
    label: str
    shapes: Sequence[Shape]


class Op(NamedTuple):
    key: str  # the name that --op takes
    label: str
    work: Callable[..., Work]

    def but(self, label: str, **options: object) -> Op:
        return Op(self.key, label, functools.partial(self.work, **options))


class Case(NamedTuple):
    op: Op
    size: Size
    dtype: torch.dtype = _FP32

    @property
    def labels(self) -> dict[str, str]:
        return {"op": self.op.key, "work": self.op.label, "size": self.size.label, "dtype": DTYPE_NAMES[self.dtype]}

    def __str__(self) -> str:
        return "{work}, {size}, {dtype}".format(**self.labels)

    def build(self, device: torch.device) -> Work:
        return self.op.work(self.size.shapes, self.dtype, device)


class Kind(str, enum.Enum):
    """The meaning of a row's ratio."""

    SPEED = "speed"  # the fastest baseline's time over ours, which should reach the target
    CONTRAST = "contrast"  # our time over our own on an easier case, which should stay within the target
    MEMORY = "memory"  # our peak extra memory over eager PyTorch's, which should stay within the target


class Row(NamedTuple):
    group: str
    kind: Kind
    case: Case
    target: float | None
    baseline: Case | None = None
    uncompiled_target: bool = False  # the target is set against the fastest baseline that is not compiled
    target_peer: str | None = None  # or against this baseline alone


def _logits(rows: int, classes: int) -> Size:
    return Size(f"{rows}x{classes}", [(rows, classes)])


def _layer(tokens: int, features: int, classes: int) -> Size:
    return Size(f"{tokens}x{features}x{classes}", [(tokens, features), (classes, features)])


def _alike(count: int, elements: int) -> Size:
    return Size(f"{count} of {elements}", [(elements,)] * count)


def _gpt2(label: str, layers: int, width: int, vocabulary: int) -> Size:
    block: list[Shape] = [(width,)] * 4  # two layer norms
    for inputs, outputs in ((1, 3), (1, 1), (1, 4), (4, 1)):
        block += [(inputs * width, outputs * width), (outputs * width,)]
    return Size(label, [(vocabulary, width), (1024, width), *block * layers, (width,), (width,)])


def _llama(label: str, layers: int, width: int, vocabulary: int) -> Size:
    attention = [(width, width), (width // 4, width), (width // 4, width), (width, width)]
    block: list[Shape] = [*attention, (4 * width, width), (4 * width, width), (width, 4 * width), (width,), (width,)]
    return Size(label, [(vocabulary, width), *block * layers, (width,)])


_LOGSUMEXP = Op("logsumexp", "logsumexp", losses.LogSumExp)
_Z_LOSS = Op("z_loss", "z-loss", losses.ZLoss)
_CROSS_ENTROPY = Op("cross_entropy", "cross-entropy + z", losses.CrossEntropy)
_BARE_CROSS_ENTROPY = Op("cross_entropy", "cross-entropy", losses.BareCrossEntropy)
_ONE_OPTION = [
    _BARE_CROSS_ENTROPY.but("cross-entropy, smoothing", label_smoothing=0.1),
    _BARE_CROSS_ENTROPY.but("cross-entropy, class weights", weighted=True),
    _BARE_CROSS_ENTROPY.but("cross-entropy, no reduction", reduction="none"),
]
_ALL_OPTIONS = Op("cross_entropy", "cross-entropy, options", losses.CrossEntropyWithOptions)
_LINEAR = Op("linear_cross_entropy", "linear + cross-entropy", losses.LinearCrossEntropy)
_TOKENS = Op("token_stats", "logprob + entropy", post_training.TokenStats)
_DISTILLATION = Op("distillation", "distillation", post_training.Distillation)
_OTHER_BETAS = [_DISTILLATION.but(f"distillation, beta {beta:g}", beta=beta) for beta in (0.5, 1.0)]
_SOFT_TARGETS = Op("soft_targets", "soft targets", post_training.SoftTargets)
_LINEAR_TOKENS = Op("linear_token_stats", "linear + logprob", post_training.LinearTokenStats)
_FROZEN_HEAD = _LINEAR_TOKENS.but("frozen linear + logprob", frozen=True)
_LINEAR_WITH_STATS = _LINEAR_TOKENS.but("linear + cross-entropy + stats", as_cross_entropy=True)
_LINEAR_DISTILLATION = Op("linear_distillation", "linear + distillation", post_training.LinearDistillation)
_LINEAR_FORMS = (_LINEAR, _LINEAR_TOKENS, _FROZEN_HEAD, _LINEAR_WITH_STATS, _LINEAR_DISTILLATION)
_RECOMPUTED = _LINEAR.but("linear + cross-entropy, recompute", recompute=True)
_TOP_K = Op("linear_token_stats", "linear + top-k logprobs", post_training.LinearTopK)
_CAPPED_DISTILLATION = _LINEAR_DISTILLATION.but("linear + distillation, softcap", softcap=5.0)
_FORWARD = Op("cross_entropy", "cross-entropy + z, forward", losses.ForwardOnly)
_ONE_READ = Op("cross_entropy", "one read of the logits", losses.OneRead)
_NORM = Op("grad_norm", "norm", lists.GradNorm)
_NORMS = Op("grad_norms", "norm of each tensor", lists.GradNorms)
_CLIP = Op("clip", "clip", lists.Clip)
_LOOSE_CLIP = _CLIP.but("nothing to clip", loose=True)
_NOISY_CLIP = Op("noise", "clip + noise", functools.partial(lists.Clip, noisy=True))
_NOISE = Op("noise", "noise", lists.Noise)
_EMA = Op("ema", "EMA", lists.EMA)
_ACCUMULATE = Op("accumulate", "accumulate", lists.Accumulate)
_STEP = Op("adamw", "clip + AdamW + EMA", step.FusedStep)
_NOISY_STEP = _STEP.but("clip + noise + AdamW + EMA", noisy=True)
_GUARDED_STEP = _STEP.but("the step with skip and AdaGC", guarded=True)
_BF16_STATE, _INT8_STATE = (
    _STEP.but(f"clip + AdamW, {name} state", state_dtype=name, averaged=False) for name in ("bfloat16", "int8")
)
_ADAM, _SGD, _LION, _LAMB = (
    Op(name.lower(), f"clip + {name} + EMA", functools.partial(step.FusedStep, rule=getattr(rules, name.upper())))
    for name in ("Adam", "SGD", "Lion", "LAMB")
)
_MUON = Op("muon", "clip + Muon + AdamW", functools.partial(step.FusedStep, rule=rules.MUON, averaged=False))
_TRAIN_STEP = Op("train_step", "TrainStep", step.TrainStep)
_Z_LOSS_HOOK = Op("hooks", "z-loss hook", hooks.ZLossHook)
_STEP_HOOKS = Op("hooks", "clip, noise, EMA hooks", functools.partial(hooks.StepHooks, noisy=True))

# These sizes are small enough for Triton's interpreter. They lie below and above the kernels' tile sizes, and are not
# multiples of them.
_WIDE, _NARROW = _logits(4, 9001), _logits(67, 12)
_RAGGED = Size("5 tensors", [(130, 131), (), (0, 3), (7,), (2, 1024)])
_BLOCKS = Size("4 tensors", [(33, 160), (), (7,), (64, 33)])  # the first can have 8-bit state
_LIST_OPS = (_NORM, _NORMS, _CLIP, _LOOSE_CLIP, _NOISE, _NOISY_CLIP, _EMA, _ACCUMULATE, _STEP, _NOISY_STEP, _TRAIN_STEP)
CHECKS = [
    Case(op, size, dtype)
    for op, size in [
        *((op, size) for op in (_LOGSUMEXP, _Z_LOSS, _CROSS_ENTROPY, _ALL_OPTIONS) for size in (_WIDE, _NARROW)),
        *((op, size) for op in (_TOKENS, _DISTILLATION, *_OTHER_BETAS, _SOFT_TARGETS) for size in (_WIDE, _NARROW)),
        *((op.but(op.label, chunk_size=8), _layer(19, 24, 517)) for op in _LINEAR_FORMS),
        *((op, _layer(5, 24, 1101)) for op in (_LINEAR, _RECOMPUTED, _LINEAR_TOKENS, _TOP_K, _CAPPED_DISTILLATION)),
        *((op, _RAGGED) for op in _LIST_OPS),
        *((op, _BLOCKS) for op in (_GUARDED_STEP, _BF16_STATE, _INT8_STATE, _ADAM, _SGD, _LION, _LAMB, _MUON)),
    ]
    for dtype in DTYPE_NAMES
]


class _Sizes(NamedTuple):
    vocabulary: Size
    router: Size
    head: Size
    long_head: Size
    model: Size
    adapters: Size
    rows: int  # the rows of logits in the base case of the scaling rows
    elements: int  # the length of each of the ten tensors in that base case
    logits_dtypes: Sequence[torch.dtype] = (_FP32, _BF16)
    head_dtype: torch.dtype = _FP32
    muon_model: Size | None = None  # in place of `model`


_FULL = _Sizes(
    _logits(1024, 50257),
    _logits(65536, 64),
    _layer(2048, 576, 50257),
    _layer(16384, 576, 50257),
    _gpt2("GPT-2", 12, 768, 50257),
    Size("LoRA", [(16, 1024)] * 448),
    rows=400,  # 80 MB
    elements=1_600_000,  # 64 MB a list
)
_GPU = _FULL._replace(
    vocabulary=_logits(8192, 128256),
    head=_layer(8192, 4096, 128256),
    long_head=_layer(16384, 4096, 128256),
    model=_llama("Llama 1B", 16, 2048, 128256),
    logits_dtypes=(_BF16,),
    head_dtype=_BF16,
)
_QUICK = _Sizes(
    _logits(32, 50257),
    _logits(4096, 64),
    _layer(128, 64, 8191),
    _layer(512, 64, 8191),
    _gpt2("small model", 2, 128, 4099),
    Size("few adapters", [(16, 1024)] * 32),
    rows=4,
    elements=10_000,
)


def _against_peers(sizes: _Sizes) -> list[Row]:
    main = [
        *((Case(_Z_LOSS, sizes.vocabulary, dtype), 2.5) for dtype in sizes.logits_dtypes),
        (Case(_Z_LOSS, sizes.router), 1.2),
        *((Case(_CROSS_ENTROPY, sizes.vocabulary, dtype), 5.0) for dtype in sizes.logits_dtypes),
        (Case(_LINEAR, sizes.head, sizes.head_dtype), 1.0),
    ]
    for op, dtype, on_model, on_adapters in (
        (_CLIP, _FP32, 1.4, 2.0),
        (_LOOSE_CLIP, _FP32, 3.0, 5.0),
        (_NOISY_CLIP, _FP32, 6.0, 6.0),
        (_EMA, _FP32, 0.95, 1.5),
        (_EMA, _BF16, 2.0, 2.0),
        (_ACCUMULATE, _BF16, 1.5, 1.5),
        (_STEP, _FP32, 1.5, 3.0),
        (_NOISY_STEP, _FP32, 4.0, 4.0),
    ):
        main += [(Case(op, sizes.model, dtype), on_model), (Case(op, sizes.adapters, dtype), on_adapters)]
    (tokens, features), (classes, _) = sizes.head.shapes
    half_head, dtype = _layer(tokens // 2, features, classes), sizes.logits_dtypes[0]
    post = [
        (Case(op, sizes.vocabulary, dtype), target)
        for op, target in ((_TOKENS, 3.5), (_DISTILLATION, 2.5), (_SOFT_TARGETS, 2.5))
    ]
    heads = [
        (Case(op, half_head, sizes.head_dtype), target)
        for op, target in ((_FROZEN_HEAD, 3.0), (_LINEAR_WITH_STATS, 2.3))
    ]
    post += [(Case(_LINEAR_TOKENS, half_head, sizes.head_dtype), 1.15)]
    schedules = [Case(op, half_head, sizes.head_dtype) for op in (_TOP_K, _RECOMPUTED)]
    if sizes.head_dtype is not _BF16 and product_dtype(torch.device("cpu")) is _BF16:  # or the peers would take minutes
        schedules.append(Case(_LINEAR_TOKENS, half_head, _BF16))
    uncompiled = [
        (Case(_BF16_STATE, sizes.model, _BF16), 1.7),
        (Case(_INT8_STATE, sizes.model, _BF16), 1.0),
        (Case(_SGD, sizes.model), 1.5),
        (Case(_SGD, sizes.adapters), 2.5),
        (Case(_LION, sizes.model), 2.5),
        (Case(_LAMB, sizes.model), 2.5),
        (Case(_MUON, sizes.muon_model or sizes.model), 1.5),
    ]
    small = [Case(op, _logits(8, 1000)) for op in (_Z_LOSS, _CROSS_ENTROPY, _BARE_CROSS_ENTROPY)]
    small += [Case(op, _alike(1000, 4)) for op in (_CLIP, _EMA, _STEP)]
    hooked = [Case(_Z_LOSS_HOOK, sizes.vocabulary, sizes.logits_dtypes[0])]
    hooked += [Case(_STEP_HOOKS, sizes.model), Case(_STEP_HOOKS, sizes.adapters)]
    return [
        *(Row("Speed", Kind.SPEED, case, goal) for case, goal in main),
        *(Row("Post-training", Kind.SPEED, case, target) for case, target in post),
        *(Row("Post-training", Kind.SPEED, case, target, target_peer="TRL") for case, target in heads),
        *(Row("Post-training", Kind.SPEED, case, None) for case in schedules),
        *(Row("Optimizers", Kind.SPEED, case, target, uncompiled_target=True) for case, target in uncompiled),
        *(Row("Small inputs", Kind.SPEED, case, 1.0) for case in small),
        *(Row("Small inputs", Kind.SPEED, Case(op, _logits(8, 1000)), 0.7) for op in _ONE_OPTION),
        *(Row("Algorithm hooks", Kind.SPEED, case, None) for case in hooked),
    ]


def _against_ourselves(sizes: _Sizes) -> list[Row]:
    logits, tensors = _logits(sizes.rows, 50257), _alike(10, sizes.elements)
    on_logits = (_CROSS_ENTROPY, _TOKENS, _DISTILLATION, _SOFT_TARGETS)
    scaled = [(op, _logits(10 * sizes.rows, 50257), logits) for op in on_logits]
    for op in (_LINEAR_TOKENS, _LINEAR_DISTILLATION):  # The base case is one chunk, so the memory should not grow.
        large, base = (_layer(chunks * sizes.rows, 64, 50257) for chunks in (10, 1))
        scaled.append((op.but(op.label, chunk_size=sizes.rows), large, base))
    scaled += [(op, _alike(100, sizes.elements), tensors) for op in (_BF16_STATE, _INT8_STATE, _SGD, _LION, _LAMB)]
    large, base = (Size(f"{count} of {sizes.rows}x{sizes.rows}", [(sizes.rows,) * 2] * count) for count in (100, 10))
    scaled.append((_MUON, large, base))
    for op in (_NOISY_CLIP, _EMA, _STEP):
        scaled += [(op, _alike(10, 10 * sizes.elements), tensors), (op, _alike(100, sizes.elements), tensors)]
    awkward = [(op, op.but(f"{op.label}, far below max", far_below=True), logits) for op in (_Z_LOSS, _CROSS_ENTROPY)]
    awkward += [(op, op.but(f"{op.label}, denormal", denormal=True), tensors) for op in (_CLIP, _EMA, _STEP)]
    whole = sizes.vocabulary, _BF16
    return [
        *(
            Row("Ten times the work", Kind.CONTRAST, Case(op, large), 11.0, Case(op, base))
            for op, large, base in scaled
        ),
        *(Row("Awkward values", Kind.CONTRAST, Case(odd, size), 1.25, Case(op, size)) for op, odd, size in awkward),
        Row("Against one read", Kind.CONTRAST, Case(_FORWARD, *whole), 1.5, Case(_ONE_READ, *whole)),
        *(
            Row("Guards", Kind.CONTRAST, Case(_GUARDED_STEP, size), 1.05, Case(_STEP, size))
            for size in (sizes.model, sizes.adapters)
        ),
    ]


def _peak_memory(sizes: _Sizes) -> Row:
    return Row("Peak memory", Kind.MEMORY, Case(_LINEAR, sizes.long_head, sizes.head_dtype), 0.1)


def rows(quick: bool) -> list[Row]:
    """Return the benchmark's rows for a CPU or a small GPU. The targets are for the full sizes, so quick has none."""
    sizes = _QUICK if quick else _FULL
    if not quick and product_dtype(torch.device("cpu")) is not _BF16:  # PyTorch's Muon would take minutes a step
        sizes = sizes._replace(muon_model=_gpt2("GPT-2, quarter width", 12, 192, 50257))
    table = [*_against_peers(sizes), *_against_ourselves(sizes), _peak_memory(sizes)]
    return [row._replace(target=None) for row in table] if quick else table


def gpu_rows() -> list[Row]:
    """Return the benchmark's rows for a large GPU, at the sizes of real training.

    The small inputs are left out to save compile time, since the router and LoRA rows already show the host's cost.
    """
    usual = [row for row in _against_peers(_GPU) if row.group != "Small inputs"]
    distilling = Row("Post-training", Kind.SPEED, Case(_LINEAR_DISTILLATION, _layer(4096, 4096, 128256), _BF16), 1.0)
    return [*usual, distilling, _peak_memory(_GPU)]


VERIFIED_OPS = list(dict.fromkeys(case.op.key for case in CHECKS))
BENCHED_OPS = list(dict.fromkeys(row.case.op.key for row in rows(quick=True)))
