"""Whole pickled objects of every release load and continue, and every released import path works."""

import importlib
from pathlib import Path

import pickled_runs
import pytest
import torch
from oracle import assert_close, assert_same_bits

import agron_kernels as ak

FIXTURE = Path(__file__).parent / "data" / "formats" / "pickles_v1.pt"
each_run = pytest.mark.parametrize("kind", pickled_runs.RUNS, ids=lambda kind: kind.__name__)

RELEASED_PATHS = {
    "accumulate": ["GradAccumulator"],
    "clip": ["add_grad_noise_", "clip_grad_norm_", "grad_norm"],
    "ema": ["EMA", "ema_multi_avg_fn", "ema_update_"],
    "loss_scale": ["LossScale"],
    "losses": ["CrossEntropyLoss", "ZLoss", "cross_entropy", "logsumexp", "z_loss"],
    "optim": ["AdamW"],
    "train_step": ["StepResult", "TrainStep"],
}


@pytest.fixture(autouse=True)
def _hosts(request):
    if "PatchedModel" in request.node.name:
        pytest.importorskip("transformers")


@each_run
def test_a_pickle_of_version_1_continues(kind):
    saved = torch.load(FIXTURE, weights_only=True)[kind.__name__]
    found = pickled_runs.results(pickled_runs.unpickled(saved["pickle"]), pickled_runs.AFTER)
    for tensors, expected in zip(found, saved["after"], strict=True):
        for tensor, value in zip(tensors, expected, strict=True):
            # Instruction sets differ in the last bits, which a 16-bit weight may turn into a whole step of its own.
            assert_close(tensor.float(), value.float(), tolerance=1e-2 if value.itemsize == 2 else 1e-4, scale=25)


@each_run
def test_a_pickle_of_today_continues_bit_for_bit(kind):
    saved = pickled_runs.record(kind)
    found = pickled_runs.results(pickled_runs.unpickled(saved["pickle"]), pickled_runs.AFTER)
    for tensors, expected in zip(found, saved["after"], strict=True):
        for tensor, value in zip(tensors, expected, strict=True):
            assert_same_bits(tensor, value)


@pytest.mark.parametrize("module", RELEASED_PATHS)
def test_released_import_paths(module):
    """A pickle names a class by its `__module__`, and so does `torch.serialization.safe_globals`."""
    found = importlib.import_module(f"agron_kernels.{module}")
    for name in RELEASED_PATHS[module]:
        assert getattr(found, name) is getattr(ak, name) and name in found.__all__
        assert getattr(ak, name).__module__ == found.__name__
