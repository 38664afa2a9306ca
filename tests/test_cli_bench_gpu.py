"""The GPU path of `bench`, on a stand-in for `torch.cuda` that keeps a timeline. Its times are made up."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from agron_kernels._cli import bench, cases, gpu_clock, machine, verify
from agron_kernels._cli.cases import lists, step, table

SHAPES = [(40, 3), (), (7,), (5,), (9, 2), (3,), (4,), (6,)]

pytestmark = pytest.mark.filterwarnings("ignore:agron_kernels uses plain PyTorch")


class Timeline:
    """One stream. Work starts once it is launched and the work before it has ended."""

    def __init__(self):
        self.now = self.busy_until = 0.0
        self.log = []

    def launch(self, device_seconds, host_seconds=1e-6):
        self.now += host_seconds
        self.busy_until = max(self.busy_until, self.now) + device_seconds

    def perf_counter(self):
        self.now += 1e-9
        return self.now

    def synchronize(self, device=None):
        self.now = max(self.now, self.busy_until)

    def _sleep(self, cycles):
        self.log.append("stall")
        self.launch(cycles / 1.7e9)

    def get_device_properties(self, device):
        return SimpleNamespace(L2_cache_size=1024)

    def Event(self, enable_timing):
        event = SimpleNamespace()

        def record():
            self.log.append("event")
            self.launch(1e-9)
            event.time = self.busy_until

        event.record, event.query = record, lambda: event.time <= self.now
        event.elapsed_time = lambda end: 1e3 * (end.time - event.time)
        return event


@pytest.fixture
def timeline(monkeypatch):
    timeline = Timeline()
    monkeypatch.setattr(gpu_clock, "time", timeline)
    return timeline


@pytest.fixture
def clock(timeline):
    return gpu_clock.GpuClock(machine.CPU, timeline)


@pytest.mark.parametrize(("device", "host"), [(2e-6, 1e-3), (1e-2, 1e-5)], ids=["host-bound", "device-bound"])
def test_neither_time_includes_the_other(timeline, clock, device, host):
    split = clock.split(lambda: [timeline.launch(device, host) for _ in range(10)])
    assert split == (pytest.approx(10 * device, rel=0.01), pytest.approx(10 * host, rel=0.01), False)


def test_a_run_with_a_host_sync_is_flagged(timeline, clock):
    split = clock.split(lambda: (timeline.launch(1e-5), timeline.synchronize(), timeline.launch(1e-5, 1e-3)))
    assert split.device_waited
    clean = gpu_clock.Split(1e-5, 1e-3, False)
    assert gpu_clock.median([split, split, clean])[::2] == (1e-5, False) and gpu_clock.median([split]).device_waited


def test_the_cache_is_emptied_after_the_restore_and_outside_the_events(timeline, clock, monkeypatch):
    note = timeline.log.append
    monkeypatch.setattr(clock, "_empty_cache", lambda: note("empty"))
    timeline.log.clear()
    clock.split(lambda: note("run"), lambda: note("restore"))
    assert timeline.log == ["restore", "run", "restore", "stall", "empty", "event", "run", "event"]


@pytest.mark.parametrize("op", [lists.Clip, lists.Accumulate, step.FusedStep])
def test_moving_gradients_have_new_addresses_and_give_the_same_results(op, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    for name in ("ours", *op(SHAPES, torch.float32, machine.CPU).peers()):
        work = op(SHAPES, torch.float32, machine.CPU)
        work.let_gradients_move()
        variant = (lambda work=work: work.ours(None)) if name == "ours" else work.peers()[name]
        assert verify.judge(work, variant)["failure"] is None, name
    seen = []
    for _ in range(200):
        work.restore()
        seen.append(tuple(p.grad.data_ptr() for p in work.params))
        assert len(seen) == 1 or all(new != old for new, old in zip(*seen[-2:], strict=True))
    assert len(set(seen)) == len(seen)


def test_a_result_has_both_times_for_every_variant(clock, tmp_path, monkeypatch, capsys):
    row = next(row for row in cases.gpu_rows() if row.case.op.key == "clip")
    row = row._replace(case=row.case._replace(size=table.Size("tiny", SHAPES)))
    addresses, ours = [], lists.Clip.ours

    def watched(work, backend):
        run = ours(work, backend)
        return lambda: (addresses.append(tuple(g.data_ptr() for g in work.grads)), run())

    monkeypatch.setattr(lists.Clip, "ours", watched)
    monkeypatch.setattr(cases, "rows", lambda quick: [row])
    monkeypatch.setattr(bench, "_FEWEST_STREAMED", 0)
    assert bench.run([], bench.Settings(machine.CPU, quick=True, clock=clock), tmp_path / "gpu.json", None) == 0
    assert len(set(addresses)) == len(addresses) > 14
    (saved,) = json.loads((tmp_path / "gpu.json").read_text())["rows"]
    for variant in (saved["ours"], saved["others"]["eager"], saved["others"]["foreach"]):
        assert min(variant[key] for key in ("seconds", "device_seconds", "host_seconds")) > 0
    assert "Device and host time" in capsys.readouterr().out
    runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "report.py"))["main"]([str(tmp_path / "gpu.json")])
    assert "| work | size | variant | device, ms | host, ms |" in capsys.readouterr().out


def test_a_large_gpu_gets_the_sizes_of_real_training(monkeypatch):
    settings = bench.Settings(torch.device("cuda", 0))
    monkeypatch.setattr(machine, "memory", lambda card: 79 << 30)
    names = {str(row.case) for row in settings.rows()}
    assert {"cross-entropy + z, 8192x128256, bf16", "linear + cross-entropy, 8192x4096x128256, bf16"} <= names
    assert {"z-loss, 65536x64, fp32", "clip + AdamW + EMA, LoRA, fp32", "clip + AdamW + EMA, Llama 1B, fp32"} <= names
    sizes = {row.case.size.label: row.case.size.shapes for row in settings.rows()}
    assert lists.elements(sizes["Llama 1B"]) == 1_235_814_400
    assert {row.case.op.key for row in settings.rows()} == set(cases.BENCHED_OPS)
    monkeypatch.setattr(machine, "memory", lambda card: 24 << 30)
    assert [str(row.case) for row in settings.rows()] == [str(row.case) for row in cases.rows(quick=False)]
