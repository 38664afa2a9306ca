"""FusedTrainer under accelerate's FSDP2. Accelerate turns that on only for GPUs, so its state is set by hand."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from algorithms.algorithm_support import VOCAB, batches
from gloo_pool import on_ranks
from integrations.transformers_support import arguments, samples, transformers
from rank_support import assert_near, mesh, whole
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import agron_kernels as ak
from agron_kernels.integrations.transformers import FusedTrainer, patch_loss

accelerate = pytest.importorskip("accelerate")
ADAMW = {"optim": "adamw_torch", "adam_epsilon": 1e-2, "learning_rate": 0.02, "weight_decay": 0.1, "max_grad_norm": 0.5}


def llama(tied):
    """Its matrices are large enough for 8-bit state."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCAB, tie_word_embeddings=tied, **sizes))


@contextlib.contextmanager
def launched():
    """What torchrun tells a rank. The process group exists already."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    told = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "OMP_NUM_THREADS": "1"}
    with mock.patch.dict(os.environ, told | {"MASTER_ADDR": "127.0.0.1"}):
        try:
            yield
        finally:
            accelerate.state.AcceleratorState._reset_state(True)


def trainer_of(cls, directory, tied, form="FULL_STATE_DICT", args=(), **options):
    class Sharded(cls):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            state, self.is_fsdp_enabled = self.accelerator.state, True
            state.distributed_type = accelerate.PartialState().distributed_type = accelerate.DistributedType.FSDP
            state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
                fsdp_version=2,
                auto_wrap_policy="transformer_based_wrap",
                reshard_after_forward=True,
                state_dict_type=form,
            )

    accelerate.state.AcceleratorState._reset_state(True)
    args = (
        ADAMW
        | {"gradient_accumulation_steps": 4 // dist.get_world_size(), "per_device_train_batch_size": 1}
        | dict(args)
    )
    return Sharded(
        llama(tied), arguments(directory, **args), train_dataset=samples(), eval_dataset=samples(4), **options
    )


def whole_weights(trainer):
    return {name: whole(p) for name, p in trainer.model.named_parameters()}


@pytest.mark.parametrize(("tied", "fused_optimizer"), [(True, True), (False, True), (False, False)])
@on_ranks(2)
def test_it_follows_the_stock_trainer(tied, fused_optimizer, tmp_path):
    class Averaging(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            for name, p in whole_weights(stock).items():
                average[name] = (average[name] + p) / 2

    with (
        launched(),
        mock.patch("agron_kernels.integrations._model_loss.cross_entropy", wraps=ak.cross_entropy) as unfused,
    ):
        average = dict(llama(tied).named_parameters())
        (stock := trainer_of(transformers.Trainer, tmp_path, tied, callbacks=[Averaging()])).train()
        options = {"fuse_linear": True, "fused_optimizer": fused_optimizer, "ema_decay": 0.5}
        (ours := trainer_of(FusedTrainer, tmp_path, tied, **options)).train()
        assert not unfused.called and ours.model.lm_head.weight.to_local().shape[0] < VOCAB
        assert_near(whole_weights(ours).values(), whole_weights(stock).values(), 1e-4)
        assert_near(ours.ema.shadow.values(), average.values(), 1e-4)
        for found, expected in zip(ours.state.log_history[:3], stock.state.log_history[:3], strict=True):
            assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-4)
        averaged, trained = ours.evaluate()["eval_loss"], whole_weights(ours)
        ours.ema.copy_to(stock.model)
        assert averaged == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)
        assert_near(whole_weights(ours).values(), trained.values(), 0)


@on_ranks(2)
def test_the_best_model_and_the_exported_average_are_whole_and_earned_the_metric(tmp_path):
    args = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    args |= {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 2}
    with launched():
        (ours := trainer_of(FusedTrainer, tmp_path, True, args=args, fused_optimizer="muon", ema_decay=0.5)).train()
        ours.save_model(str(tmp_path / "best"))
        dist.barrier()
        assert ours.state.best_global_step == 1
        assert ours.evaluate()["eval_loss"] == pytest.approx(ours.state.best_metric, rel=1e-5)
        for folder in ("best", "best/ema"):
            saved = transformers.LlamaForCausalLM.from_pretrained(tmp_path / folder)
            assert_near(saved.parameters(), [whole(average) for average in ours.ema.shadow.values()], 0)
        ours._return_to_live_weights()  # as `train` does first
        live = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "checkpoint-1")
        assert_near(whole_weights(ours).values(), live.parameters(), 0)


def everything(directory, form, checkpoint=None):
    options = {"fuse_linear": True, "fused_optimizer": True, "state_dtype": "int8", "z_weight": 0.1, "noise_std": 1e-3}
    options |= {"ema_decay": 0.5, "skip": ak.SpikeSkip(), "clip": ak.AdaGC()}
    with launched():
        trainer = trainer_of(
            FusedTrainer, directory, True, form, {"save_strategy": "steps", "save_steps": 2}, **options
        )
        trainer.train(checkpoint)
        assert any(key.endswith("_codes") for state in trainer.optimizer.state.values() for key in state)
        return [*whole_weights(trainer).values(), *map(whole, trainer.ema.shadow.values())]


@on_ranks(2)
def run_and_resume(directory, form):
    truth = everything(directory, form)
    dist.barrier()
    assert_near(everything(directory / "again", form, str(directory / "checkpoint-2")), truth, 0)
    if dist.get_rank() == 0:
        torch.save(truth, directory / "truth.pt")


@on_ranks(4)
def resume_on_more_ranks(directory, form):
    assert_near(
        everything(directory / "more", form, str(directory / "checkpoint-2")), torch.load(directory / "truth.pt"), 1e-4
    )


@pytest.mark.parametrize("form", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_it_resumes_exactly_and_on_another_number_of_ranks(form, tmp_path):
    run_and_resume(directory=tmp_path, form=form)
    resume_on_more_ranks(directory=tmp_path, form=form)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@on_ranks(2)
def test_a_head_that_is_freed_after_its_forward(dtype):
    """In float16, backward needs the weight again."""

    def loss_and_gradients(model):
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, output_dtype=dtype)
        fully_shard(model.lm_head, mesh=mesh(), reshard_after_forward=True, mp_policy=policy)
        fully_shard(model, mesh=mesh(), mp_policy=MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32))
        for batch in batches(4)[dist.get_rank() :: 2]:
            (loss := model(**batch).loss).backward()
        return [loss], [p.grad for p in model.parameters()]

    ours, stock = loss_and_gradients(patch_loss(llama(False), fuse_linear=True)), loss_and_gradients(llama(False))
    assert_near(ours[0], stock[0], 2e-5)
    assert_near(ours[1], stock[1], 1e-5 if dtype is torch.float32 else 1e-2)
