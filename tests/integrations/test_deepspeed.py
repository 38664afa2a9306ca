"""The fused loss and head under the real DeepSpeed, on two gloo ranks. Run as a script, this is one of them."""

import importlib.util
import os
import sys

import pytest
import torch
from algorithms.algorithm_support import as_a_rank, run_on_two_ranks
from test_fused_trainer import Trainer, logged
from test_liger import LIGER
from transformers_support import arguments, config, samples, transformers

import agron_kernels as ak
from agron_kernels.integrations.transformers import FusedTrainer, patch_loss

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("deepspeed", "liger_kernel"))), reason="DeepSpeed or Liger is not installed"
)
SETUPS = [(1, True), (2, True), (2, False), (3, True), (3, False)]  # the ZeRO stage, and whether the head is tied
ARGS = {"per_device_train_batch_size": 1, "optim": "adamw_torch", "adam_epsilon": 0.1, "max_steps": 3}


def model_of(tied):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config("llama" if tied else "phi", tie_word_embeddings=tied))


def under(stage):
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    if stage == 3:  # or so small a weight would never be partitioned
        zero = {"stage": 3, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
        zero |= {"stage3_max_reuse_distance": 0, "stage3_gather_16bit_weights_on_model_save": True}
    auto = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    settings = dict.fromkeys(auto, "auto") | {"zero_optimization": zero}
    return ARGS | {"ddp_backend": "gloo", "deepspeed": settings, "use_cpu": False}


def trainer_of(cls, model, name, stage, settings=(), **options):
    saving = {"save_strategy": "steps", "save_steps": 2} if name == "ours" else {}
    args = arguments(f"{sys.argv[1]}/{name}", **under(stage) | saving | dict(settings))
    return cls(model, args, train_dataset=samples(), eval_dataset=samples(4), **options)


def fresh(tied):
    """Transformers would make the model in partitions, and with other values, under the last run's configuration."""
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    return model_of(tied)


def outcome(trainer, *checkpoint):
    logits = []
    trainer.model.register_forward_hook(lambda _, __, outputs: logits.append(outputs.logits is not None))
    trainer.train(*checkpoint)
    made, state = any(logits), trainer.accelerator.get_state_dict(trainer.deepspeed)
    logs = {key: logged(trainer, key) for key in ("loss", "grad_norm", "learning_rate")}
    return {"run": (state, logs, trainer.evaluate()["eval_loss"]), "logits": made, "z": logged(trainer, "z_loss")}


def runs(rank):
    found = {}
    for stage, tied in SETUPS:
        found[stage, tied, "stock"] = outcome(trainer_of(Trainer, fresh(tied), "stock", stage))
        found[stage, tied, "ours"] = outcome(trainer_of(FusedTrainer, fresh(tied), "ours", stage, fuse_linear=True))
        resumed = trainer_of(FusedTrainer, fresh(tied), "resumed", stage, fuse_linear=True)
        found[stage, tied, "resumed"] = outcome(resumed, f"{sys.argv[1]}/ours/checkpoint-2")
    found["z"] = outcome(trainer_of(FusedTrainer, fresh(True), "z", 3, z_weight=0.1))
    patched = patch_loss(fresh(True), z_weight=0.1, fuse_linear=True, recompute=True)  # backward needs the weight
    found["z, patch_loss"] = outcome(trainer_of(Trainer, patched, "z", 3))
    return found | {"fused": resumed.fused}


def under_trl(rank):
    """TRL gathers the head for the forward pass only. The stock run gets the z term from a formula."""
    import test_trl as t

    def run(kind, rows, tied, cls=None, settings=(), **options):
        trainer = t.trainer_of(kind, sys.argv[1], rows, fresh(tied), under(3) | dict(settings), cls, **options)
        with pytest.MonkeyPatch.context() as monkeypatch:
            if cls is not None:
                t.forbid_trls_heads(monkeypatch)
            trainer.train()
        return trainer.accelerator.get_state_dict(trainer.deepspeed), logged(trainer, "loss")

    found = {}
    for tied in (True, False):
        ours = run("SFT", t.PLAIN, tied, t.FusedSFT, {"label_smoothing_factor": 0.2}, z_weight=0.1, recompute=not tied)
        found["SFT", tied] = ours, run("SFT", t.PLAIN, tied, compute_loss_func=t.formula)
    found["DPO", False] = [run("DPO", t.CHOICES, False, cls, ref_model=fresh(False)) for cls in (t.FusedDPO, None)]
    return found


def refusals(rank):
    messages = []
    for options in ({"noise_std": 0.1}, {"ema_decay": 0.9}, {"fused_optimizer": True}, {"optimizers": None}):
        model = fresh(True)
        if "optimizers" in options:
            options = {"optimizers": (ak.AdamW(model.parameters(), max_norm=1.0), None)}
        with pytest.raises(ValueError, match="DeepSpeed keeps the clip and the step") as caught:
            trainer_of(FusedTrainer, model, "refused", 2, **options)
        messages.append(str(caught.value))
    return messages


def with_liger(rank):
    """It comes last, since Liger changes Transformers' modules for good."""
    return outcome(trainer_of(FusedTrainer, fresh(True), "liger", 3, LIGER, z_weight=0.1))


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return run_on_two_ranks(__file__, tmp_path_factory.mktemp("ranks"))[0]


@pytest.mark.parametrize(("stage", "tied"), SETUPS)
def test_it_follows_the_stock_run_without_logits_and_resumes(found, stage, tied):
    stock, ours, resumed = (found["runs"][stage, tied, name] for name in ("stock", "ours", "resumed"))
    assert stock["logits"] and not ours["logits"] and not resumed["logits"]
    assert (stock["run"][0]["lm_head.weight"] - model_of(tied).lm_head.weight).abs().max() > 0.01
    torch.testing.assert_close((ours["run"], resumed["run"]), (stock["run"],) * 2, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("way", ["z", "z, patch_loss"])
def test_with_the_z_term_it_follows_one_process(found, way, tmp_path):
    args = arguments(tmp_path, **ARGS | {"per_device_train_batch_size": 2})
    truth = FusedTrainer(model_of(True), args, train_dataset=samples(), z_weight=0.1)
    truth.train()
    state, logs, _ = found["runs"][way]["run"]
    torch.testing.assert_close(
        (state, logs["loss"]), (truth.model.state_dict(), logged(truth, "loss")), rtol=1e-4, atol=1e-5
    )
    assert way != "z" or found["runs"][way]["z"] == pytest.approx(logged(truth, "z_loss"), rel=1e-4)


@pytest.mark.parametrize(("kind", "tied"), [("SFT", True), ("SFT", False), ("DPO", False)])
def test_trl_follows_its_stock_run_under_stage_3(found, kind, tied):
    ours, stock = found["under_trl"][kind, tied]
    assert (stock[0]["lm_head.weight"] - model_of(tied).lm_head.weight).abs().max() > 0.001
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-5)


def test_liger_keeps_its_layers_under_stage_3(found):
    assert not found["with_liger"]["logits"]
    torch.testing.assert_close(found["with_liger"]["run"], found["runs"]["z"]["run"], rtol=1e-4, atol=1e-5)


def test_what_deepspeed_keeps_is_reported_and_refused_by_name(found):
    assert list(found["runs"]["fused"].values())[:4] == [
        *["fused"] * 2, "DeepSpeed keeps the clip", "DeepSpeed keeps the step"
    ]  # fmt: skip
    for name, message in zip(("noise_std", "ema_decay", "fused_optimizer", "max_norm"), found["refusals"], strict=True):
        assert name in message


if __name__ == "__main__":
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TRITON_INTERPRET"] = "1"  # for Liger
    import accelerate
    import deepspeed

    # Accelerate looks for DeepSpeed's ranks only on GPUs.
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first; gloo does the same
    as_a_rank(runs, under_trl, refusals, with_liger)
