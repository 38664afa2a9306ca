"""The rows of `agron-kernels bench` that have baselines, as a pytest-benchmark suite that can save and compare runs.

    pytest benchmarks -k "clip and LoRA" --benchmark-autosave
    pytest benchmarks --quick -k ours --benchmark-compare

Variants are timed one after the other here, so take ratios from `bench`, which interleaves them.
"""

import functools

import pytest
import torch

from agron_kernels._cli import cases, machine, measure
from agron_kernels._cli.bench import Settings

DEVICE = machine.gpu() or machine.CPU


def pytest_generate_tests(metafunc):
    # The baselines depend on the op, dtype and device but not on the size, so the quick rows can supply their names.
    rows = zip(cases.rows(metafunc.config.getoption("quick")), cases.rows(quick=True), strict=True)
    params = [
        pytest.param(row.case, variant, id=f"{row.case}: {variant}")
        for row, small in rows
        if row.kind is cases.Kind.SPEED
        for variant in ("ours", *small.case.build(DEVICE).peers())
    ]
    metafunc.parametrize(("case", "variant"), params)


def test_op(benchmark, pytestconfig, case, variant):
    settings = Settings(DEVICE, pytestconfig.getoption("quick"), pytestconfig.getoption("compile_lists"))
    if reason := settings.left_out(variant):
        pytest.skip(reason)
    measure.start_afresh(DEVICE)
    work = case.build(DEVICE)
    try:
        run = {"ours": functools.partial(work.ours, None), **work.peers()}[variant]()
    except (ImportError, NotImplementedError) as error:
        pytest.skip(str(error))

    def restore():
        work.restore()
        measure.synchronize(DEVICE)

    def finished_run():
        result = run()
        measure.synchronize(DEVICE)
        return result

    benchmark.group = str(case)
    benchmark.extra_info.update(bytes=sum(work.traffic().values()), threads=torch.get_num_threads())
    benchmark.pedantic(finished_run, setup=restore, rounds=7, warmup_rounds=1)
