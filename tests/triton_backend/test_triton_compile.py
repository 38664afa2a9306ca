"""The kernels build for every GPU, build only a few times, and run under the interpreter."""

from __future__ import annotations

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from adamw_settings import adamw
from triton_support import DEVICE, batch, kernels, needs_ptxsim, randn, tensor

import agron_kernels as ak
from agron_kernels._backends.protocol import Adjustment, Blend, Noise
from agron_kernels._backends.triton.runtime import Kernel

triton = pytest.importorskip("triton")

BF16 = torch.bfloat16
TARGETS = [*(("cuda", arch, 32) for arch in (75, 80, 90, 100, 120)), ("hip", "gfx942", 64)]


def all_kernels() -> set[str]:
    modules = [module for name, module in sys.modules.items() if name.startswith(kernels.__name__ + ".")]
    return {name for module in modules for name in vars(module) if name.endswith("_kernel")}


def launch_every_kernel() -> None:
    """Each kernel once, and each option in one kernel at least."""
    one = tensor(1.0)
    kernels.probe(DEVICE)
    narrow, wide = randn(1, 1, 7).requires_grad_(), randn(1, 1, 5000, dtype=BF16).requires_grad_()
    options = {"label_smoothing": 0.1, "softcap": 30.0, "backend": "triton"}
    ak.cross_entropy(narrow, tensor([[0]]), randn(7), **options).backward()
    ak.z_loss(wide, one, backend="triton").backward()
    for logits, beta in ((narrow, 0.5), (wide, 1.0)):
        ak.distillation_loss(logits, logits.float(), beta=beta, backend="triton").backward()
    ak.cross_entropy(wide, wide.detach(), dim=-1, **options).backward()
    ak.token_stats(wide, tensor([[0]]), temperature=2.0, backend="triton").entropy.backward()
    ak.linear_cross_entropy(wide[0, :, :1], wide[0].T, tensor([0]), backend="triton")  # with a draft

    column = [randn(8)]
    kernels.norm(batch(column), 2)
    kernels.scale_noise_(batch(column), Adjustment(noise=Noise(1.0, tensor(1), tensor(0))))
    kernels.blend_(batch([randn(8, dtype=torch.float16)], column), Blend.LERP, 0.5)
    columns = batch(column, column, column, column, [None], column, counts=[one])
    kernels.step_(columns, Adjustment(one), adamw(0.1, 0.9, 0.999, 1e-8, 0.1))
    for kind, state_dtype in ((ak.LAMB, "int8"), (ak.Muon, "bfloat16")):
        weight = randn(128, 32, dtype=BF16).requires_grad_()
        weight.grad = torch.zeros_like(weight)
        kind([weight], state_dtype=state_dtype, backend="triton").step()


class CompileOnly:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, target) -> None:
        self.target = triton.backends.compiler.GPUTarget(*target)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target  # only a key for Triton's cache of kernels

    def get_active_torch_device(self):
        return DEVICE

    def get_current_stream(self, device):
        return 0


@needs_ptxsim
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: str(target[1]))
def test_every_kernel_compiles(target, monkeypatch):
    run, built = triton.JITFunction.run, {}

    def compile_only(self, *args, warmup, **kwargs):
        built[self.__name__] = run(self, *args, warmup=True, **kwargs)

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(triton.runtime.driver, "_active", CompileOnly(target))
    launch_every_kernel()
    assert set(built) == all_kernels()
    assert all(kernel.metadata.target.arch == target[1] and kernel.kernel for kernel in built.values())


def test_no_kernel_unpacks_a_nested_tuple():
    """Triton 3.6 fails on `(a, b), c = ...`, and later releases do not."""
    modules = [module for name, module in sys.modules.items() if name.startswith(kernels.__name__ + ".")]
    functions = {getattr(value, "jit", value) for module in modules for value in vars(module).values() if is_jit(value)}
    assert len(functions) > 50
    for function in functions:
        for node in ast.walk(ast.parse(function.src)):
            if isinstance(node, ast.Tuple) and isinstance(node.ctx, ast.Store):
                assert not any(isinstance(item, ast.Tuple) for item in node.elts), function.__name__


def is_jit(value) -> bool:
    return isinstance(value, Kernel | triton.JITFunction)


def test_new_values_and_lengths_compile_nothing(monkeypatch):
    model = torch.nn.ParameterList([randn(40)])
    optimizer = ak.AdamW(model.parameters(), max_norm=1.0, ema=ak.EMA(model, backend="triton"), backend="triton")

    def step(batch_size: int, length: int, value: float) -> None:
        for width in (64, 4099):
            logits = randn(batch_size, length + 1, width, dtype=BF16).requires_grad_()
            target = torch.zeros(batch_size, length, dtype=torch.int64, device=DEVICE)
            ak.cross_entropy(logits[:, :-1], target, z_weight=value, backend="triton").backward()
            ak.z_loss(logits, value, backend="triton").backward()
        parameters = [randn(length, shift=batch_size).requires_grad_() for _ in range(batch_size)]
        for p in (*parameters, *model):
            p.grad = randn(len(p), shift=length)
        ak.clip_grad_norm_(parameters, value, 2 * value, noise_std=value, backend="triton")
        ak.ema_update_([p.grad for p in parameters], [p.to(BF16) for p in parameters], 1 / value, backend="triton")
        optimizer.param_groups[0]["lr"] = value
        optimizer.step()

    step(2, 3, 1.5)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **event: compiled.append(event["repr"]))
    for arguments in [(1, 1, 1), (16, 16, 16), (3, 17, 2.5), (1, 32, 1e30)]:
        step(*arguments)
    assert compiled == []


def test_accepts_only_the_device_of_the_driver():
    assert kernels.accepts(DEVICE) and not kernels.accepts(torch.device("meta"))
    kernels.probe(DEVICE)


@needs_ptxsim
def test_accepts_nothing_without_a_driver(monkeypatch):
    monkeypatch.setattr(triton.runtime.driver, "_active", None)
    assert not kernels.accepts(DEVICE)


def test_interpreter():
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": str(Path(ak.__file__).parents[1])}
    script = Path(__file__).with_name("triton_interpreted.py")
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
