"""Runs tests on every rank of a gloo world on loopback.

Importing torch takes seconds, so one server does it and the ranks are forked from that. A world then serves all
tests of its size. One that fails or hangs is killed, since its ranks may be stuck in a collective.
"""

import atexit
import contextlib
import datetime
import functools
import importlib
import multiprocessing
import os
import socket
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from agron_kernels._core import checks

TIMEOUT_SECONDS = 240
LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"])
_worlds = {}


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size, timeout=timeout)
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(_outcome(*pipe.recv()))


def _outcome(module, name, arguments):
    """The traceback of a failure, or None."""
    try:
        if arguments.get("any_backend") == "triton":
            _simulate_gpu()
        torch.manual_seed(0)
        checks._warned.clear()
        with warnings.catch_warnings():
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
        dist.barrier()  # a collective that only some ranks made shows here, and not in the next test
    except BaseException:
        return traceback.format_exc()


@functools.cache
def _simulate_gpu():
    if not os.environ.get("TRITON_INTERPRET"):
        importlib.import_module("ptxsim").install()


class World:
    def __init__(self, size):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(rank, size, f"{self._folder.name}/store", theirs))
            process.daemon = True
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        atexit.register(self.close)

    def run(self, job):
        """The first failure of any rank, or None."""
        for pipe in self._pipes:
            pipe.send(job)
        busy, deadline = {pipe: rank for rank, pipe in enumerate(self._pipes)}, time.monotonic() + TIMEOUT_SECONDS
        while busy:
            if not (ready := wait(busy, deadline - time.monotonic())):
                return f"ranks {list(busy.values())} hang"
            for pipe in ready:
                rank = busy.pop(pipe)
                try:
                    if failure := pipe.recv():
                        return f"rank {rank}: {failure}"
                except (EOFError, ConnectionError):
                    return f"rank {rank} died"

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def on_ranks(size):
    """Makes a module-level function run on each of `size` ranks, all seeded alike. Its arguments must pickle."""

    def decorate(function):
        @functools.wraps(function)
        def run(**arguments):
            if arguments.get("any_backend") == "triton" and torch.cuda.is_available():
                pytest.skip("these ranks hold CPU tensors")
            world = _worlds.pop(size, None) or World(size)
            if failure := world.run((function.__module__, function.__name__, arguments)):
                world.close()
                pytest.fail(failure, pytrace=False)
            _worlds[size] = world

        return run

    return decorate


class Collectives(TorchDispatchMode):
    """Records the name and the element count of each collective, those that DTensor makes included."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # comes back as ops on shards
        name = function.__name__.split(".")[0].strip("_")
        if "c10d" in function.namespace and name not in ("wait_tensor", "wrap_tensor_autograd"):
            first = args[0][0] if isinstance(args[0], list) else args[0]
            self.calls.append((name, first.numel() if isinstance(first, torch.Tensor) else None))
        return function(*args, **(kwargs or {}))
