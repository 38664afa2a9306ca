"""`bench` and the scripts of benchmarks/. Nothing here depends on how long anything takes."""

import json
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from agron_kernels._cli import bench, cases, machine, main, measure, tables, verify
from agron_kernels._cli.cases import Kind, lists, table

ROOT = Path(__file__).resolve().parents[1]
QUICK = bench.Settings(machine.CPU, quick=True)

pytestmark = pytest.mark.filterwarnings("ignore:agron_kernels uses plain PyTorch")


def script(name):
    return SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / name)))


def shrunk(case):
    """The same work on a few elements."""
    is_list = not case.op.key.startswith("linear") and len(case.size.shapes) > 1
    shapes = [tuple(min(n, 40) for n in shape) for shape in case.size.shapes[:3]]
    return case._replace(size=case.size._replace(shapes=[(40, 3), (), (7,)] if is_list else shapes))


def tiny_row(op, dtype=torch.float32):
    row = next(row for row in cases.rows(quick=False) if row.case.op.key == op and row.case.dtype == dtype)
    return row._replace(case=shrunk(row.case))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The JSON file of the whole benchmark, with its targets, on tiny inputs."""
    path = tmp_path_factory.mktemp("bench") / "bench.json"
    rows = [r._replace(case=shrunk(r.case), baseline=r.baseline and shrunk(r.baseline)) for r in cases.rows(False)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cases, "rows", lambda quick: rows)
        patch.setattr(measure, "start_afresh", lambda device: None)  # slow in a process that has imported much
        assert main(["bench", "--cpu", "--quick", "--json", str(path)]) == 0
    return path


def test_the_lists_are_those_of_the_real_models():
    sizes = {row.case.size.label: row.case.size.shapes for row in cases.rows(quick=False)}
    assert (len(sizes["GPT-2"]), lists.elements(sizes["GPT-2"])) == (148, 124_439_808)
    assert sizes["LoRA"] == [(16, 1024)] * 448


def test_every_row_is_measured_and_its_figures_agree(saved):
    result = json.loads(saved.read_text(), parse_constant=pytest.fail)
    assert result["version"] == 1 and result["complete"] and result["machine"]["threads"] == torch.get_num_threads()
    assert len(result["rows"]) == len(cases.rows(quick=False))
    for row in tables.finished(result, Kind.SPEED):
        assert row["ratio"] == min(peer["seconds"] for peer in row["others"].values()) / row["ours"]["seconds"]
        assert all(name.startswith(cases.COMPILED) or "does not have" in why for name, why in row["left_out"].items())
    for row in tables.finished(result, Kind.CONTRAST):
        assert row["ratio"] == row["ours"]["seconds"] / row["others"][row["against"]]["seconds"]


def test_peers_do_the_same_work_and_so_does_a_restored_run():
    for case in {str(case): shrunk(case) for case in (row.case for row in cases.rows(quick=True))}.values():
        sample = case.build(machine.CPU)
        rounds_logits = case.op.key.startswith("linear") and case.dtype.itemsize == 2
        if sample.noisy or case.op.key == "hooks" or "denormal" in case.op.label or rounds_logits:
            continue
        for name in (name for name in sample.peers() if not QUICK.left_out(name) and "16-bit" not in name):
            work = case.build(machine.CPU)
            failure = verify.judge(work, work.peers()[name])["failure"]
            assert failure is None or "does not have" in failure, (str(case), name)
            work.restore()
            torch.testing.assert_close(work.truth(), sample.truth(), rtol=0, atol=0)


def test_compiled_peers_do_the_same_work(monkeypatch):
    compile_ = torch.compile  # tracing is what can go wrong here, and Inductor would take minutes
    monkeypatch.setattr(torch, "compile", lambda f, **options: compile_(f, backend="eager", **options))
    for op in ("cross_entropy", "clip", "accumulate", "adamw"):
        case = tiny_row(op, torch.bfloat16 if op == "accumulate" else torch.float32).case
        for name in (name for name in case.build(machine.CPU).peers() if name.startswith(cases.COMPILED)):
            work = case.build(machine.CPU)
            assert verify.judge(work, work.peers()[name])["failure"] is None, (op, name)


def test_a_list_of_equal_tensors_is_compiled_in_groups(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    work = lists.Clip([(3,)] * 64, torch.float32, machine.CPU)
    assert verify.judge(work, work.peers()["compile, by 32"])["failure"] is None


def test_fused_and_stock_hooks_change_the_same_tensors_alike():
    results = []
    for variant in (lambda work: work.ours(None), lambda work: work.peers()["stock hooks"]()):
        work = table.hooks.StepHooks([(40, 3), (7,)], torch.float32, machine.CPU)
        variant(work)()
        results.append(work.written)
    torch.testing.assert_close(*results)


def test_the_peers_noise_reaches_every_element_once():
    grads = [torch.zeros(n) for n in (700_000, 700_000, 5000, 5000)]  # more than one filling of the scratch buffer
    lists.noise.through_scratch(grads)()
    assert [float(g.std()) for g in grads] == pytest.approx([lists.noise.STD] * 4, rel=0.1)
    assert not torch.equal(grads[0], grads[1]) and not torch.equal(grads[2], grads[3])


def test_contenders_take_turns_on_restored_inputs():
    events = []
    contenders = [measure.Contender(lambda n=n: events.append(n), lambda: events.append("-")) for n in "ab"]
    measure.interleaved(contenders, machine.CPU, measure.Effort())
    assert "".join(events).startswith("-a-b-b-a-a-b")


def test_a_peer_that_is_far_behind_stops_early(monkeypatch):
    monkeypatch.setattr(measure, "seconds", lambda contender, device: contender.run())
    contenders = [measure.Contender(lambda t=t: t) for t in (0.9, 0.1, 0.12, 0.5, 5.0)]
    assert [len(times) for times in measure.interleaved(contenders, machine.CPU, measure.Effort())] == [7, 7, 7, 3, 1]


def test_the_share_of_the_bandwidth_weighs_each_mix_by_its_own_probe(monkeypatch):
    monkeypatch.setattr(measure, "seconds", lambda contender, device: 2.0)
    monkeypatch.setattr(bench, "_FEWEST_STREAMED", 0)
    bandwidth = measure.Bandwidth(machine.CPU, 1000)
    assert bandwidth.rates() == {"read": 500, "copy": 1000, "update": 1000, "blend": 1500}
    assert bandwidth.seconds_for({"read": 2000, "blend": 9000}) == 4 + 6
    row = bench.measured(tiny_row("ema"), QUICK, bandwidth)
    assert row["bandwidth_share"] == pytest.approx(row["bytes"] / 1500 / 2)


def test_peak_memory_sees_a_temporary_and_not_the_inputs():
    x = torch.ones(16 << 20)
    temporary, _ = measure.peak_extra_bytes(measure.Contender(lambda: (x + 1).sum()), machine.CPU)
    if temporary is None:
        pytest.skip("this system cannot reset its peak resident size")
    assert temporary == pytest.approx(x.nbytes, rel=0.1)
    assert measure.peak_extra_bytes(measure.Contender(x.neg_), machine.CPU)[0] < 0.1 * x.nbytes


def test_a_peer_that_cannot_run_is_reported_with_the_reason(monkeypatch):
    peers = lists.EMA.peers
    monkeypatch.setattr(lists.EMA, "peers", lambda self: peers(self) | {"absent": lambda: __import__("no_such_peer")})
    row = bench.measured(tiny_row("ema"), QUICK, measure.Bandwidth(machine.CPU, 1024))
    assert row["left_out"]["absent"] == "ModuleNotFoundError: No module named 'no_such_peer'"
    assert list(row["others"]) == ["eager", "foreach"]
    assert row["bytes"] == 12 * 128


def test_a_failure_of_ours_exits_1_and_keeps_the_other_rows(monkeypatch, capsys):
    rows = [tiny_row("ema"), tiny_row("clip")]
    monkeypatch.setattr(cases, "rows", lambda quick: rows)
    monkeypatch.setattr(lists.EMA, "ours", lambda self, backend: lambda: 1 / 0)
    assert main(["bench", "--cpu", "--quick"]) == 1
    printed = capsys.readouterr().out
    assert "FAILED: EMA, GPT-2: ZeroDivisionError" in printed and " of 1 rows." in printed


@pytest.mark.parametrize(
    ("kind", "ratio", "expected"),
    [("speed", 2.1, True), ("speed", 1.9, False), ("contrast", 2.1, False), ("memory", 1.9, True)],
)
def test_targets_are_read_the_right_way_round(kind, ratio, expected):
    assert script("publish.py").met({"kind": kind, "ratio": ratio, "target": 2.0}) is expected


@pytest.mark.parametrize(
    "fields, shown",
    [
        ({"bandwidth_share": 1.2}, "2x miss"),
        ({"target_peer": "TRL", "others": {"TRL": {"seconds": 3.0}}}, "2x TRL (3.00x)"),
        ({"target_peer": "TRL", "others": {"TRL": {"seconds": 1.9}}}, "2x TRL (1.90x) miss"),
        ({"target_peer": "TRL", "others": {}}, "2x TRL (-)"),
    ],
)
def test_a_target_may_name_its_peer_and_never_gives_way(fields, shown):
    assert (
        script("publish.py").target({"kind": "speed", "ratio": 1.5, "target": 2.0, "ours": {"seconds": 1.0}} | fields)
        == shown
    )


def test_a_saved_result_becomes_markdown_and_a_plot(saved, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    report = script("report.py")
    report.main([str(saved), "--plot", str(tmp_path / "plot.svg")])
    assert "\n| clip + AdamW + EMA | LoRA | " in capsys.readouterr().out
    assert "clip + AdamW + EMA  (LoRA)" in (tmp_path / "plot.svg").read_text()
    (tmp_path / "newer.json").write_text(json.dumps(json.loads(saved.read_text()) | {"version": 2}))
    with pytest.raises(SystemExit, match="2"):
        report.main([str(tmp_path / "newer.json")])


def test_a_result_of_version_1_still_opens(capsys):
    script("report.py").main([str(ROOT / "tests" / "data" / "formats" / "bench_v1.json")])
    assert "| z-loss | 1024x50257 | 28.2 | 92.8 | 3.29x | compile | 8.84x |" in capsys.readouterr().out


def test_the_pytest_benchmark_suite_runs():
    pytest.importorskip("pytest_benchmark")
    options = ["-q", "-p", "no:cacheprovider", "--quick", "--benchmark-disable", "-k", "accumulate and adapters"]
    done = subprocess.run([sys.executable, "-m", "pytest", "benchmarks", *options], cwd=ROOT, capture_output=True)
    assert b"3 passed, 2 skipped" in done.stdout, done.stdout.decode()
