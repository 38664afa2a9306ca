"""Measure what each Triton op costs the host: its launches, and its CPU time. It needs a C compiler, but no GPU.

    python benchmarks/host_cost.py [--json FILE] [--launches-only]

The ops go through Triton's real launcher, which calls a CUDA driver that runs nothing (idle_driver.c). Launches include
PyTorch's own kernels. Time is given in units of one tiny `torch.add`, timed in the same rounds, so that it means about
the same on any processor. The tensors lie on the CPU, which leaves out device guards, uploads and the driver's time.
The limits for launches stand in brackets, and a miss exits with 1.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import gc
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import agron_kernels as ak
from agron_kernels._cli import commands, machine, output

CALLS, ROUNDS = 12, 15
_DRIVER_FOLDER = "AGRON_IDLE_DRIVER"

Call = Callable[[], Any]


class Row(NamedTuple):
    name: str
    call: Call
    most_launches: int
    before: Call = lambda: None  # runs before each call, untimed


def rows() -> Iterator[Row]:
    triton: dict[str, Any] = {"backend": "triton"}
    yield Row("z-loss, router", _loss(lambda x, _: ak.z_loss(x, **triton), 64, 64), 3)
    yield Row("cross-entropy + z", _loss(lambda x, y: ak.cross_entropy(x, y, z_weight=1e-4, **triton), 1024, 1040), 3)
    yield from _post_training_rows()
    yield from _list_rows(148)
    yield from _list_rows(448)


def _post_training_rows() -> Iterator[Row]:
    """The log-probabilities get one upstream gradient each."""
    other = torch.zeros(1024, 1040, dtype=torch.bfloat16)
    losses: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "logprob": lambda x, y: ak.token_stats(x, y, backend="triton").logprob,
        "distillation": lambda x, _: ak.distillation_loss(x, other, backend="triton"),
        "soft targets": lambda x, _: ak.cross_entropy(x, other, backend="triton"),
    }
    return (Row(name, _loss(loss, *other.shape), 3) for name, loss in losses.items())


def _list_rows(count: int) -> Iterator[Row]:
    model = torch.nn.ParameterList(torch.zeros(16384) for _ in range(count))
    params: list[Any] = list(model)
    for p in params:
        p.grad = torch.ones_like(p)
    averages = [torch.zeros_like(p) for p in params]
    groups = [{"params": [p], "lr": 1e-3 + 1e-6 * i} for i, p in enumerate(params)]
    step, grouped = (
        ak.AdamW(members, max_norm=1.0, ema=ak.EMA(model, backend="triton"), backend="triton").step
        for members in (params, groups)
    )
    yield Row(f"clip, {count} tensors", lambda: ak.clip_grad_norm_(params, 1.0, backend="triton"), 3)
    yield Row(f"EMA, {count} tensors", lambda: ak.ema_update_(averages, params, 0.999, backend="triton"), 1)
    yield Row(f"clip + AdamW + EMA, {count} tensors", step, 4)
    yield Row("  with gradients that move", step, 4, _mover(params))
    yield Row("  with a group for each tensor", grouped, 4)
    others: list[tuple[str, Any, int]] = [
        ("AdamW, int8 state", functools.partial(ak.AdamW, state_dtype="int8"), 4),
        ("SGD", functools.partial(ak.SGD, momentum=0.9), 4),
        ("Lion", ak.Lion, 4),
        ("LAMB", ak.LAMB, 7),  # its trust ratios take a pass of their own
    ]
    for name, kind, most_launches in others:
        optimizer = kind(params, max_norm=1.0, ema=ak.EMA(model, backend="triton"), backend="triton")
        yield Row(f"  with {name}", optimizer.step, most_launches)


def _loss(function: Callable[[Tensor, Tensor], Tensor], rows: int, width: int) -> Call:
    logits, target = torch.zeros(rows, width, dtype=torch.bfloat16, requires_grad=True), torch.zeros(rows).long()
    upstream = torch.ones_like(function(logits, target))
    return lambda: torch.autograd.grad(function(logits, target), logits, upstream)


def _stock_z(logits: Tensor, _: Any = None) -> Tensor:
    return 1e-4 * logits.float().logsumexp(-1).square().mean()


def _mover(params: list[Tensor]) -> Call:
    """Each call gives the gradients addresses that they never had, as changing sequence lengths do."""
    size, shifts = params[0].numel(), itertools.count(0, 16)
    memory = torch.empty(len(params) * size + 16 * (CALLS * ROUNDS + 9))

    def move() -> None:
        for p, grad in zip(params, memory[next(shifts) :].split(size), strict=False):
            p.grad = grad

    return move


class _TorchKernels(TorchDispatchMode):
    """Counts the PyTorch ops that would each launch at least one kernel on a GPU."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        self.count += not (op.is_view or "empty" in name or name.startswith(("_record_function", "lift_fresh")))
        return op(*args, **(kwargs or {}))


def launches(call: Call) -> int:
    counter = ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), "launches")
    call()  # compiles the kernels
    first = counter.value
    with _TorchKernels() as kernels:
        call()
    return counter.value - first + kernels.count


def _seconds(call: Call, before: Call = lambda: None) -> float:
    total = 0.0
    for _ in range(CALLS):
        before()
        start = time.thread_time()
        call()
        total += time.thread_time() - start
    return total / CALLS


def units(call: Call, before: Call = lambda: None) -> float:
    x = torch.ones(4)
    rounds = [(_seconds(call, before), _seconds(lambda: [torch.add(x, x) for _ in range(50)])) for _ in range(ROUNDS)]
    own, adds = map(min, zip(*rounds, strict=True))
    return 50 * own / adds


def _run_again_with_idle_driver() -> int:
    """The loader must find the idle driver before Python starts, so this takes a new process."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("idle_driver.c"), Path(folder, "libcuda.so.1")
        subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", source, "-o", library], check=True)
        Path(folder, "libcuda.so").symlink_to(library)
        settings = dict.fromkeys([_DRIVER_FOLDER, "LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"], folder)
        settings |= {"OMP_NUM_THREADS": "1", "TRITON_CACHE_DIR": os.path.expanduser("~/.cache/agron_idle_driver")}
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | settings
        return subprocess.run([sys.executable, *sys.argv], env=environment).returncode


def _activate_idle_driver() -> None:
    """Triton's own CUDA driver class, told that there is one H100 and that its tensors lie on the CPU."""
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    torch._C._cuda_getCurrentRawStream = lambda index: 0
    driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda index=None: 0
    driver.get_device_capability, driver.get_active_torch_device = lambda index: (9, 0), lambda: torch.device("cpu")
    triton.runtime.driver.set_active(driver)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=commands.writable, metavar="FILE", help="also save the result")
    parser.add_argument("--launches-only", action="store_true", help="time nothing")
    args = parser.parse_args()
    if _DRIVER_FOLDER not in os.environ:
        return _run_again_with_idle_driver()
    _activate_idle_driver()
    gc.disable()

    results = []
    print(f"{'':36}{'launches':>12}{'units':>13}")
    for name, call, most_launches, before in rows():
        count, cost = launches(call), None if args.launches_only else round(units(call, before), 1)
        met = 0 < count <= most_launches
        timed = "" if cost is None else f"{cost:13.0f}"
        print(f"{name:36}{count:7} ({most_launches:2}){timed}{'' if met else '  miss'}", flush=True)
        results.append(
            {"work": name.strip(), "launches": count, "units": cost, "limits": {"launches": most_launches}, "met": met}
        )
    eager = {}
    if not args.launches_only:
        eager["z-loss"] = units(_loss(_stock_z, 2, 8))
        eager["cross-entropy + z"] = units(_loss(lambda x, y: F.cross_entropy(x.float(), y) + _stock_z(x), 2, 8))
        print("Eager PyTorch on 2 x 8 logits:", ", ".join(f"{name} {cost:.0f} units" for name, cost in eager.items()))
    within = sum(result["met"] for result in results)
    print(f"{within} of {len(results)} rows are within their limits.")
    if args.json:
        output.write_json(args.json, "host_cost", machine.describe() | {"rows": results, "eager_units": eager})
    return int(within < len(results))


if __name__ == "__main__":
    sys.exit(main())
