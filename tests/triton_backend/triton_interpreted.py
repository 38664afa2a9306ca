"""Run by a test under TRITON_INTERPRET=1, which Triton reads on import: each primitive against the reference."""

from __future__ import annotations

import math
import warnings

import torch
from adamw_settings import adamw

import agron_kernels as ak
from agron_kernels._backends import reference
from agron_kernels._backends import triton as kernels
from agron_kernels._backends.loss_protocol import Kind, Loss, Upstream
from agron_kernels._backends.protocol import Adjustment, Attached, Batch, Blend, Noise

CPU, BF16 = torch.device("cpu"), torch.bfloat16


def column(dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
    return [torch.rand(2051).to(dtype), torch.rand(0).to(dtype), torch.rand(10).to(dtype)[1:]]


def results(backend) -> list[object]:
    torch.manual_seed(0)
    found: list[object] = []
    for width, softcap in ((7, None), (64, 5.0), (1025, 5.0), (4099, None)):
        logits = torch.randn(1, 2, width).to(BF16)
        logits[0, 0, 1] = -math.inf
        smoothed = Loss(Kind.CROSS_ENTROPY, hit=0.9, spread=0.1, classes=width, softcap=softcap, with_nll_sum=True)
        keep, weight = torch.tensor([True, width == 64]), torch.rand(width)
        masked = smoothed._replace(keep=keep, target=torch.tensor([3, 4]), class_weight=weight)
        mean = smoothed._replace(reduction="mean", z_weight=0.1, with_z_term=True, target=torch.tensor([3, -100]))
        for x, loss, upstream in (logits, masked, torch.rand(2)), (logits.clamp(-9), mean, torch.tensor(0.5)):
            results, grad = backend.loss_finish(backend.loss_stats(x, None, loss, True), loss), torch.empty_like(x)
            backend.loss_grad(x, None, loss, results.stats, results.factors, Upstream(upstream), grad)
            found += [*(t for t in results if t is not None), grad]

    grads = column()
    found += [backend.norm(Batch([grads], CPU), p).float() for p in (0.5, 2, math.inf)]
    noise = Noise(0.1, 2**31 + 5, 3, 1, [0, 0, 2**33 + 1])
    adjustment = Adjustment(torch.tensor(4.0), 3.0, torch.tensor(0.5, dtype=BF16), noise=noise)
    backend.scale_noise_(Batch([grads], CPU), adjustment._replace(clip_value=0.25))
    state = [grads, column(BF16), column(), column(), [t / 1000 for t in column()], [*column()[:2], None]]
    steps = [torch.tensor(float(i)) for i in range(3)]
    step = adamw(0.1, 0.9, 0.999, 1e-8, 0.1, 0.1)._replace(counters=[torch.tensor(7)])
    step = step._replace(settings=step.settings._replace(tensors={2: torch.tensor(0.2)}))
    backend.step_(Batch(state, CPU, attached=Attached(steps), typed=5), adjustment, step)
    return [*found, state, steps, step.counters]


def optimized(backend: str) -> list[torch.Tensor]:
    found = []
    for kind, state_dtype in ((ak.LAMB, "int8"), (ak.Muon, "bfloat16"), (ak.SGD, "float32"), (ak.Lion, "float32")):
        torch.manual_seed(0)
        weights = [torch.randn(shape).to(BF16).requires_grad_() for shape in ((128, 32), (5,))]
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        kind(weights, 0.1, state_dtype=state_dtype, backend=backend).step()
        found += weights
    return found


def check_bfloat16_conversions() -> None:
    """Every bfloat16 widens exactly, and float32 values at and beside each tie round as in PyTorch."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(BF16)
    near_ties = torch.cat([every[::29].float().view(torch.int32) + k for k in (0x7FFF, 0x8000, 0x8001)])
    for source, dtype in ((every, torch.float32), (near_ties.view(torch.float32), BF16)):
        out = torch.empty_like(source, dtype=dtype)
        kernels.blend_(Batch([[out], [source]], CPU), Blend.SCALE, 1.0)
        torch.testing.assert_close(out, source.to(dtype), rtol=0, atol=0, equal_nan=True)


if __name__ == "__main__":
    warnings.simplefilter("error", RuntimeWarning)
    assert kernels.accepts(CPU)
    kernels.probe(CPU)
    torch.testing.assert_close(results(kernels), results(reference))
    torch.testing.assert_close(optimized("triton"), optimized("reference"), rtol=0.02, atol=0.002)
    check_bfloat16_conversions()
