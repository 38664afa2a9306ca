"""What the public ops cost on a GPU, counted by ptxsim for sm_90. These are counts, not times.

The tests hold each case to its targets, and benchmarks/gpu_counts.py prints them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import ptxsim
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import agron_kernels as ak

MAX_BYTES_OVER_FLOOR = 1.15
MIN_WIDE_SHARE = 0.85

ROWS = 256
SIZES = (2304 * 768, 2304, 768 * 768, 768, 768, 768)  # the attention half of a GPT-2 block

Work = tuple[Callable[[], object], int]  # a call, and the elements that it works on


class Case(NamedTuple):
    """`floor` is the fewest bytes an element that the work can move. The rest are upper limits."""

    name: str
    prepare: Callable[[], Work]
    floor: float
    launches: int
    instructions: float
    torch_kernels: int


class Counts(NamedTuple):
    elements: int
    bytes: float  # per element
    wide_share: float  # of the bytes, in 16-byte accesses
    instructions: float  # PTX, per element
    launches: int
    torch_kernels: tuple[str, ...]
    registers: int
    spill_bytes: int


def _loss(width: int, cross_entropy: bool) -> Work:
    logits = torch.randn(ROWS, width, dtype=torch.bfloat16, requires_grad=True)
    target, upstream = torch.randint(width, (ROWS,)), torch.tensor(0.5)
    loss = partial(ak.cross_entropy, target=target, z_weight=1e-4) if cross_entropy else ak.z_loss
    return lambda: torch.autograd.grad(loss(logits, backend="triton"), logits, upstream), logits.numel()


def _on_two(loss: Callable) -> Work:
    logits, other = torch.randn(2, ROWS // 4, 50257, dtype=torch.bfloat16).unbind()
    logits, other, target = logits.clone().requires_grad_(), other.clone(), torch.randint(50257, (len(logits),))
    return lambda: torch.autograd.grad(loss(logits, other, target), logits), logits.numel()


def _tokens(logits, _, target):
    return sum(ak.token_stats(logits, target, backend="triton")[:2]).sum()


def _distillation(beta: float) -> Work:
    return _on_two(lambda logits, teacher, _: ak.distillation_loss(logits, teacher, beta=beta, backend="triton"))


def _soft_targets(logits, target, _):
    return ak.cross_entropy(logits, target, backend="triton")


def _head() -> Work:
    hidden, weight = (torch.randn(rows, 16).bfloat16().requires_grad_() for rows in (ROWS, 50257))
    loss = partial(ak.linear_cross_entropy, target=torch.arange(len(hidden)), z_weight=1e-4, backend="triton")
    return lambda: torch.autograd.grad(loss(hidden / 2, weight), [hidden, weight]), len(hidden) * len(weight)


def _model(dtype: torch.dtype = torch.float32) -> torch.nn.ParameterList:
    model = torch.nn.ParameterList(torch.randn(n, dtype=dtype) for n in SIZES)
    for p in model:
        p.grad = torch.randn_like(p)
    return model


def _clip(max_norm: float, noise_std: float = 0.0) -> Work:
    return partial(ak.clip_grad_norm_, list(_model()), max_norm, noise_std=noise_std, backend="triton"), sum(SIZES)


def _ema() -> Work:
    return partial(ak.ema_update_, list(_model()), list(_model(torch.bfloat16)), 0.999, backend="triton"), sum(SIZES)


def _step(kind: Callable = ak.AdamW, dtype: torch.dtype = torch.float32, averages: int = 1, **options) -> Work:
    model = _model(dtype)
    emas = [ak.EMA(model, backend="triton") for _ in range(averages)]
    optimizer = kind(model.parameters(), max_norm=1.0, ema=emas, backend="triton", **options)
    optimizer.step()  # makes the moments
    return optimizer.step, sum(SIZES)


_bf16_step = partial(_step, dtype=torch.bfloat16, averages=0)

CASES = (
    Case("z-loss, bf16, 32,000 wide", partial(_loss, 32000, False), 6, 3, 20, 0),
    Case("z-loss, bf16, 50,257 wide", partial(_loss, 50257, False), 6, 3, 20, 0),
    Case("cross-entropy + z-loss, bf16, 32,000 wide", partial(_loss, 32000, True), 6, 3, 22, 0),
    Case("cross-entropy + z-loss, bf16, 50,257 wide", partial(_loss, 50257, True), 6, 3, 22, 0),
    Case("logprob + entropy, bf16", partial(_on_two, _tokens), 6, 3, 8 * 6, 4),
    Case("distillation, bf16", partial(_distillation, 0.0), 10, 3, 8 * 10, 1),
    # A mixture misses the target of 8 instructions for each byte, so its limit only keeps it from growing.
    Case("distillation at beta 0.5, bf16", partial(_distillation, 0.5), 14, 4, 160, 1),
    Case("soft targets, bf16", partial(_on_two, _soft_targets), 10, 3, 8 * 10, 1),
    Case("the head's cross-entropy + z-loss, bf16, without its products", _head, 6, 5, 8 * 6, 195),
    Case("clip, fp32", partial(_clip, 1.0), 12, 3, 20, 0),
    Case("clip with nothing to clip, fp32", partial(_clip, 1e9), 4, 3, 12, 0),
    Case("clip + noise, fp32", partial(_clip, 1.0, 1e-3), 12, 3, 60, 1),
    Case("EMA, bf16 into fp32", _ema, 10, 1, 15, 0),
    Case("clip + AdamW + EMA, fp32", _step, 40, 4, 70, 0),
    Case("clip + AdamW + 4 EMAs, fp32", partial(_step, averages=4), 64, 4, 8 * 64, 0),
    Case("clip + AdamW, bf16", partial(_bf16_step, state_dtype="float32"), 32, 4, 8 * 32, 0),
    Case("clip + AdamW, bf16, bfloat16 state", partial(_bf16_step, state_dtype="bfloat16"), 20, 4, 8 * 20, 0),
    Case("clip + AdamW, bf16, int8 state", partial(_bf16_step, state_dtype="int8"), 14.5, 5, 112, 0),
    Case("clip + SGD + EMA, fp32", partial(_step, ak.SGD, momentum=0.9), 32, 4, 8 * 32, 0),
    Case("clip + Lion + EMA, fp32", partial(_step, ak.Lion), 32, 4, 8 * 32, 0),
    Case("clip + LAMB + EMA, fp32", partial(_step, ak.LAMB), 56, 7, 8 * 56, 0),
)


class TorchKernels(TorchDispatchMode):
    """Notes the aten ops that would launch a kernel: all but views and allocations."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if func.namespace == "aten" and not (func.is_view or "empty" in name or name == "_unsafe_view"):
            self.names.append(name)
        return func(*args, **(kwargs or {}))


def count(case: Case) -> Counts:
    torch.manual_seed(0)
    call, elements = case.prepare()
    with ptxsim.record() as launches, TorchKernels() as torch_kernels:
        call()
    moved = sum(k.bytes_read + k.bytes_written for k in launches)
    return Counts(
        elements,
        moved / elements,
        sum(k.wide_bytes_read + k.wide_bytes_written for k in launches) / moved,
        sum(k.instructions for k in launches) / elements,
        len(launches),
        tuple(torch_kernels.names),
        max(k.registers for k in launches),
        sum(k.spill_bytes for k in launches),
    )
