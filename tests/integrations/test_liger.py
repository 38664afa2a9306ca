"""Beside the real Liger, which keeps the layers while the loss is ours.

Liger changes Transformers' modules for good and needs Triton's interpreter here, so it runs in a process of its own.
"""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch
from algorithms.algorithm_support import batches
from test_fused_trainer import Trainer, logged, weights
from transformers_support import arguments, samples, tiny

from agron_kernels.integrations.transformers import FusedTrainer, patch_loss

pytestmark = pytest.mark.skipif(importlib.util.find_spec("liger_kernel") is None, reason="Liger is not installed")
LIGER = {"use_liger_kernel": True, "liger_kernel_config": {"rms_norm": False, "swiglu": False}}  # these need a card
OPTIONS = {"z_weight": 0.1, "label_smoothing": 0.2}


def run(folder, cls, model, args=(), **options):
    """What a run has learnt and logged, and for each call of the model whether it has made logits."""
    logits = []
    model.register_forward_hook(lambda _, __, outputs: logits.append(outputs.logits is not None))
    settings = arguments(folder, max_steps=2, **dict(args))
    trainer = cls(model, settings, train_dataset=samples(), eval_dataset=samples(2), **options)
    trainer.train()
    logs = [*logged(trainer, "loss"), *logged(trainer, "grad_norm"), trainer.evaluate()["eval_loss"]]
    return {"run": (weights(model), logs), "logits": logits, "fused": getattr(trainer, "fused", None)}


def sft(folder, liger):
    from test_trl import PLAIN, fused, outcome, trainer_of

    fused.patch()
    moved, logs = outcome(trainer_of("SFT", folder, PLAIN, patch_loss(tiny(), **OPTIONS), liger))
    fused.unpatch()
    return moved, logs


def with_liger(folder):
    from liger_kernel.ops.rope import LigerRopeFunction
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    found, rope, ropes = {"stock": run(folder, Trainer, tiny(), LIGER)}, LigerRopeFunction.apply, []
    LigerRopeFunction.apply = lambda *args: ropes.append(1) or rope(*args)
    found["plain"] = run(folder, FusedTrainer, tiny(), LIGER) | {"ropes": len(ropes)}
    found["FusedTrainer"] = run(folder, FusedTrainer, tiny(), LIGER | {"label_smoothing_factor": 0.2}, z_weight=0.1)
    found["patch_loss"] = run(folder, Trainer, patch_loss(tiny(), fuse_linear=True, **OPTIONS), LIGER)
    found["sft"] = sft(folder, LIGER)
    apply_liger_kernel_to_llama(**LIGER["liger_kernel_config"])  # as `AutoLigerKernelForCausalLM` does, on the class
    found["class"] = run(folder, Trainer, patch_loss(tiny(), **OPTIONS))
    hooked = tiny()
    hooked.lm_head.register_forward_hook(lambda *_: None)
    found["unfusable"] = run(folder, FusedTrainer, hooked, {"label_smoothing_factor": 0.2}, z_weight=0.1)
    found["asked"] = patch_loss(tiny())(**batches(1)[0], skip_logits=False).logits
    return found


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("liger")
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__, folder], env=env, check=True, timeout=300)
    return torch.load(folder / "found.pt")


def test_it_follows_the_stock_run_with_ligers_layers_and_no_more_logits(found):
    ours, stock = found["plain"], found["stock"]
    torch.testing.assert_close(ours["run"], stock["run"], rtol=1e-4, atol=1e-5)
    assert ours["logits"] == stock["logits"] == [False] * 5 and ours["ropes"] == 5
    assert ours["fused"]["loss"] == ours["fused"]["head"] == "fused"
    assert found["asked"].shape[:2] == (2, 8)


@pytest.mark.parametrize("way", ["FusedTrainer", "patch_loss", "class", "unfusable"])
def test_the_z_term_and_the_smoothing_are_applied(found, way, tmp_path):
    truth = run(tmp_path, Trainer, patch_loss(tiny(), **OPTIONS))
    torch.testing.assert_close(found[way]["run"], truth["run"], rtol=1e-4, atol=1e-5)
    assert found[way]["logits"][1:4] == [way == "unfusable"] * 3


def test_patched_sft_follows_its_run_without_liger(found, tmp_path):
    from test_trl import assert_same_outcome

    assert_same_outcome(found["sft"], sft(tmp_path, {}))


if __name__ == "__main__":
    torch.save(with_liger(sys.argv[1]), f"{sys.argv[1]}/found.pt")
