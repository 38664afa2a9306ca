"""Times what the host does for a Triton list op, launches aside. It needs no GPU.

    python benchmarks/triton_host.py --json benchmarks/results/triton_host.json

The ops run on CPU tensors through the Triton back end, and each launch is counted instead of made.
"""

from __future__ import annotations

import argparse
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"  # lets the back end take CPU tensors; Triton reads it on import

import torch
from triton.runtime.interpreter import InterpretedFunction

import agron_kernels as ak
from agron_kernels._cli import machine, measure, output

TARGET_SECONDS = 1e-3  # for 1,000 tensors


def operations(tensors: int) -> dict[str, Callable[[], Any]]:
    model = torch.nn.ParameterList(torch.randn(16) for _ in range(tensors))
    params = list(model)
    for p in params:
        p.grad = torch.randn_like(p)
    averages, ema = [p.detach().clone() for p in params], ak.EMA(model, backend="triton")
    return {
        "clip": lambda: ak.clip_grad_norm_(params, 1.0, backend="triton"),
        "clip + noise": lambda: ak.clip_grad_norm_(params, 1.0, noise_std=0.1, backend="triton"),
        "ema_update_": lambda: ak.ema_update_(averages, params, 0.999, backend="triton"),
        "EMA.update": ema.update,
        "clip + AdamW": ak.AdamW(params, max_norm=1.0, backend="triton").step,
        "clip + AdamW + EMA": ak.AdamW(params, max_norm=1.0, ema=ema, backend="triton").step,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, help="write the result here")
    parser.add_argument("--tensors", type=int, default=1000, help="the length of the lists (default: 1000)")
    args = parser.parse_args()
    launched: list[Any] = []
    runs, rows = operations(args.tensors), []
    with mock.patch.object(InterpretedFunction, "run", lambda kernel, *_, **__: launched.append(kernel)):
        for name, run in runs.items():
            run()
            launched.clear()
            run()
            rows.append({"work": name, "launches": len(launched), "times": []})
        for _ in range(10):  # in turns, so that a drift of the machine hits all alike
            for row, run in zip(rows, runs.values(), strict=True):
                row["times"] += [measure.seconds(measure.Contender(run), machine.CPU) for _ in range(100)]
    print(f"{machine.summary(machine.describe())}.\n\n| work | launches | ms | at most |\n| --- | ---: | ---: | ---: |")
    for row in rows:
        row["seconds"] = seconds = statistics.median(row.pop("times"))
        verdict = "" if seconds < TARGET_SECONDS else " miss"
        print(f"| {row['work']} | {row['launches']} | {seconds * 1e3:.2f} | {TARGET_SECONDS * 1e3:g}{verdict} |")
    if args.json:
        output.write_json(args.json, "triton_host", machine.describe() | {"tensors": args.tensors, "rows": rows})


if __name__ == "__main__":
    main()
