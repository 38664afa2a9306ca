"""The two rigs that the GPU tests run on, and their inputs.

On `Rehearsal` the Triton kernels go through ptxsim, and nothing stands behind streams and graphs. That shows nothing
about a GPU, but keeps the tests' bodies right until one is at hand.
"""

import contextlib
import functools
import gc
import os
import subprocess
import sys

import pytest
import torch
from devices import HAS_GPU, IS_PRETEND
from torch import nn


class Card:
    device, backend = "cuda", None  # the automatic choice, which includes the accumulation buffer's CUDA kernel

    @contextlib.contextmanager
    def no_host_sync(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    @contextlib.contextmanager
    def side_stream(self):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            yield
        torch.cuda.synchronize()

    def stall(self, cycles=100_000_000):
        """Holds up the current stream, so that a kernel on any other runs before its inputs are written."""
        torch.cuda._sleep(cycles)

    def compete(self):
        """Gives another stream enough work to take a share of the GPU."""
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.ones(4096, 4096, device="cuda").matrix_power(2)

    def capture(self, function):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = function()

        def replay():
            graph.replay()
            return results

        return replay

    def compile_with_graphs(self, function):
        return torch.compile(function, mode="reduce-overhead", fullgraph=True)

    def free_cached_memory(self):
        """Afterwards, whatever a graph or a pending copy relies on without holding it is gone or overwritten."""
        gc.collect()
        for words in (8, 32, 64, 128, 512):
            torch.full((words,), -1).pin_memory()
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()

    def scaled(self, on_card, in_rehearsal):
        """A size or a count. A simulated kernel cannot have many."""
        return in_rehearsal if IS_PRETEND else on_card


class Rehearsal:
    device, backend = "cpu", "triton"
    no_host_sync = side_stream = staticmethod(contextlib.nullcontext)

    def stall(self, cycles=0):
        pass

    def compete(self):
        pass

    def capture(self, function):
        return function

    def compile_with_graphs(self, function):
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    def free_cached_memory(self):
        pass

    def scaled(self, on_card, in_rehearsal):
        return in_rehearsal


def card_only(feature):
    """For a test that cannot be rehearsed. Without a card it is deselected, as a skip would fail `make gpu-check`."""
    marks = [
        pytest.mark.gpu,
        pytest.mark.needs_card(feature),
        pytest.mark.deselect_if(not HAS_GPU, reason="needs a card"),
    ]
    return lambda test: functools.reduce(lambda marked, mark: mark(marked), marks, test)


def in_new_process(rig, check, **environment):
    """Call `check(rig)` where no op has run yet, with these further environment variables."""
    simulator = "import ptxsim; ptxsim.install()" if isinstance(rig, Rehearsal) else ""
    call = f"{check.__module__}.{check.__name__}(gpu_support.{type(rig).__name__}())"
    code = f"{simulator}\nimport gpu_support, {check.__module__}\n{call}"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=300)


def parameters(rig, seed=0, shapes=((33, 16), (4160,), (30, 257)), dtype=torch.float32):
    """With gradients. They are equal for one seed."""
    generator = torch.Generator().manual_seed(seed)
    made = [nn.Parameter(torch.randn(shape, generator=generator).to(rig.device, dtype)) for shape in shapes]
    for p in made:
        p.grad = torch.randn(p.shape, generator=generator).to(rig.device, dtype)
    return made


def logits_and_target(rig, rows, classes, dtype=torch.float32):
    logits = torch.randn(rows, classes, device=rig.device).to(dtype).requires_grad_()
    return logits, torch.randint(classes, (rows,), device=rig.device)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
