"""The examples that train the small language model, on very little of it."""

import runpy
from pathlib import Path

import pytest

import agron_kernels as ak

SMALL = ["--steps", "3", "--width", "8"]

pytestmark = pytest.mark.filterwarnings("ignore:agron_kernels uses plain PyTorch")


@pytest.fixture
def demo(monkeypatch):
    main = runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples" / "train_lm.py"))["main"]
    monkeypatch.setitem(main.__globals__, "LENGTH", 8)
    return main


@pytest.mark.parametrize("loss", ["z_loss", "cross_entropy", "linear_cross_entropy"])
def test_each_loss_follows_the_stock_curve(demo, loss, capsys):
    assert demo([*SMALL, "--loss", loss]) == 0
    printed = capsys.readouterr().out
    for expected in ("back end", "stock PyTorch", "separate ops", "fused step", "clip, noise", "The curves agree"):
        assert expected in printed


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_curves_that_disagree_exit_1(demo, factor, monkeypatch, capsys):
    right = ak.cross_entropy
    monkeypatch.setattr(ak, "cross_entropy", lambda *args, **options: factor * right(*args, **options))
    assert demo(SMALL) == 1
    assert "DISAGREE" in capsys.readouterr().out


@pytest.fixture
def example(monkeypatch):
    folder = Path(__file__).resolve().parents[1] / "examples"
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr("train_lm.LENGTH", 4)
    return lambda name: runpy.run_path(str(folder / f"{name}.py"))["main"]


def test_the_compact_forms_follow_float32(example, capsys):
    assert example("compact_state")(["--steps", "3", "--seeds", "1"]) == 0
    assert "int8" in capsys.readouterr().out


def test_the_bad_batches_are_plotted(example, tmp_path, capsys):
    example("bad_batches")(["--steps", "20", "--plot", str(tmp_path / "plot.png")])
    assert (tmp_path / "plot.png").stat().st_size and "SpikeSkip" in capsys.readouterr().out


@pytest.mark.slow
def test_a_pretrained_model(demo):
    pytest.importorskip("transformers")
    assert demo(["--model", "distilbert/distilgpt2", "--steps", "2"]) == 0
