"""examples/train_lm.py, on a very small model."""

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


@pytest.mark.slow
def test_a_pretrained_model(demo):
    pytest.importorskip("transformers")
    assert demo(["--model", "distilbert/distilgpt2", "--steps", "2"]) == 0
