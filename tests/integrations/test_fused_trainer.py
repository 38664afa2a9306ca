"""FusedTrainer against the stock Trainer. Run as a script, this is one rank of the distributed tests."""

import logging
import math
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from algorithms.algorithm_support import as_a_rank, assert_same_weights, batches, flat, joined, run_on_two_ranks
from torch.utils.flop_counter import FlopCounterMode
from transformers_support import arguments, config, samples, tiny, transformers, with_lora

from agron_kernels.integrations.transformers import FusedTrainer, patch_loss

Trainer = transformers.Trainer
EVERYTHING = {"z_weight": 0.1, "noise_std": 0.01, "ema_decay": 0.5}


@pytest.fixture
def make(tmp_path):
    def make(cls=FusedTrainer, model=None, args=(), **options):
        model = None if "model_init" in options else tiny() if model is None else model
        options = {"train_dataset": samples(), "eval_dataset": samples(4)} | options
        return cls(model, arguments(tmp_path, **dict(args)), **options)

    return make


def trained(trainer, *args):
    trainer.train(*args)
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


class Watch(transformers.TrainerCallback):
    def __init__(self):
        self.gradients, self.weights = [], []

    def on_pre_optimizer_step(self, *_, model, **__):
        self.gradients.append([p.grad.clone() for p in model.parameters() if p.grad is not None])

    def on_step_end(self, *_, model, **__):
        self.weights.append(weights(model))

    def average(self, steps, decay=0.5):
        shadow = weights(tiny())
        for step in steps:
            shadow = {name: decay * value + (1 - decay) * self.weights[step][name] for name, value in shadow.items()}
        return shadow


def assert_same_run(ours, stock):
    assert_same_weights(ours.model, stock.model, atol=1e-5)
    for key in ("loss", "grad_norm"):
        assert logged(ours, key) == pytest.approx(logged(stock, key), rel=1e-5)


@pytest.mark.parametrize("fuse_linear", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_it_follows_the_stock_trainer_under_accumulation_with_uneven_token_counts(make, family, fuse_linear):
    model = patch_loss(tiny(family), fuse_linear=True) if fuse_linear else tiny(family)
    ours, stock = trained(make(model=model)), trained(make(Trainer, tiny(family)))
    assert_same_run(ours, stock)
    assert max(logged(stock, "grad_norm")) > 1  # it did clip
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)
    torch.testing.assert_close(*(t.predict(samples(2)).predictions for t in (ours, stock)), rtol=0, atol=1e-4)


@pytest.mark.parametrize("args", [{"max_grad_norm": 0}, {"label_smoothing_factor": 0.2}], ids=str)
def test_it_follows_the_stock_trainer_with(make, args):
    ours, stock = trained(make(args=args)), trained(make(Trainer, args=args))
    assert_same_run(ours, stock)
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)


def test_the_stock_trainer_takes_a_patched_model(make):
    assert_same_run(trained(make(Trainer, patch_loss(tiny(), fuse_linear=True))), trained(make(Trainer)))


def test_the_stock_trainers_smoothing_is_refused_beside_the_z_term(make):
    model = patch_loss(tiny(), z_weight=0.1)
    with pytest.raises(RuntimeError, match="Under label_smoothing_factor, use FusedTrainer"):
        make(Trainer, model, {"label_smoothing_factor": 0.1}).train()
    assert_same_weights(model, tiny(), atol=0)


def test_fuse_linear_works_under_accelerates_autocast(make):
    model, logits = patch_loss(tiny(), fuse_linear=True), []
    model.register_forward_hook(lambda model, inputs, outputs: logits.append(outputs.logits))
    ours, stock = trained(make(model=model, args={"bf16": True})), trained(make(Trainer, args={"bf16": True}))
    assert logits == [None] * 6
    assert logged(ours, "loss") == pytest.approx(logged(stock, "loss"), rel=0.01)


@pytest.mark.parametrize("how", ["argument", "patch_loss", "model_init"])
def test_the_z_term_is_trained_on_beside_label_smoothing(make, how):
    options = {
        "argument": {"z_weight": 0.1},
        "patch_loss": {"model": patch_loss(tiny(), z_weight=0.1, fuse_linear=True)},
        "model_init": {"z_weight": 0.1, "model_init": lambda: tiny()},
    }
    ours = trained(make(args={"max_steps": 1, "max_grad_norm": 0, "label_smoothing_factor": 0.2}, **options[how]))
    truth, batch = tiny(), joined(batches(2))
    logits, target = truth(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
    z = logits[target != -100].logsumexp(-1).square().mean()
    (F.cross_entropy(logits.mT, target, label_smoothing=0.2) + 0.1 * z).backward()
    torch.optim.SGD(truth.parameters(), 0.1).step()
    assert_same_weights(ours.model, truth, atol=1e-5)


def test_the_z_term_leaks_neither_into_eval_loss_nor_into_the_next_trainer(make):
    ours = trained(make(z_weight=0.1))
    assert ours.evaluate()["eval_loss"] == pytest.approx(make(Trainer, ours.model).evaluate()["eval_loss"], rel=1e-5)
    ours.model.load_state_dict(tiny().state_dict())
    assert_same_run(trained(make(model=ours.model)), trained(make(Trainer)))


@pytest.mark.parametrize("max_grad_norm", [0, 0.5])
def test_noise_is_added_once_after_the_clip_and_without_one(make, max_grad_norm):
    noisy, clean, args = Watch(), Watch(), {"max_grad_norm": max_grad_norm, "learning_rate": 0.0}
    make(args=args, noise_std=0.1, callbacks=[noisy]).train()
    make(Trainer, args=args, callbacks=[clean]).train()
    noise = torch.stack([flat(a) - flat(b) for a, b in zip(noisy.gradients, clean.gradients, strict=True)])
    assert noise.std(1).tolist() == pytest.approx([0.1] * 3, rel=0.05)
    assert (torch.corrcoef(noise) - torch.eye(3)).abs().max() < 0.08


def test_evaluation_uses_the_average_and_training_the_live_weights(make):
    watch, averaged = Watch(), tiny()
    ours = trained(make(args={"eval_strategy": "steps", "eval_steps": 1}, ema_decay=0.5, callbacks=[watch]))
    assert_same_run(ours, trained(make(Trainer)))
    torch.testing.assert_close(ours.ema.shadow, watch.average(range(3)))
    averaged.load_state_dict(watch.average(range(3)))
    truth = make(Trainer, averaged).evaluate()["eval_loss"]
    ours_losses = logged(ours, "eval_loss")[-1], ours.predict(samples(4)).metrics["test_loss"]
    assert ours_losses == pytest.approx((truth, truth), rel=1e-5)
    torch.testing.assert_close(weights(ours.model), watch.weights[-1], rtol=0, atol=0)


SAVING = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch", "learning_rate": 0.01}


@pytest.mark.parametrize("model", [tiny, lambda: with_lora(tiny(), "q_proj")], ids=["full", "lora"])
def test_a_resumed_run_repeats_exactly(make, tmp_path, model):
    whole = trained(make(model=model(), args=SAVING, **EVERYTHING))
    shutil.rmtree(tmp_path / "checkpoint-4")
    resumed = trained(make(model=model(), args=SAVING | {"seed": 5}, **EVERYTHING), True)
    assert_same_weights(resumed.model, whole.model, atol=0)
    torch.testing.assert_close(resumed.ema.state_dict(), whole.ema.state_dict(), rtol=0, atol=0)
    assert list(whole.ema.shadow) == [name for name, p in whole.model.named_parameters() if p.requires_grad]


def test_a_stock_checkpoint_resumes_with_a_new_average_and_a_newer_one_does_not(make, tmp_path):
    make(Trainer, args=SAVING).train()
    assert trained(make(args=SAVING, **EVERYTHING), str(tmp_path / "checkpoint-2")).ema.num_updates == 2
    state = torch.load(path := tmp_path / "checkpoint-4" / "agron_kernels.pt", weights_only=True)
    assert (state["version"], state["noise"]["count"]) == (1, 4)
    torch.save(state | {"version": 2}, path)
    trainer = make(args=SAVING, **EVERYTHING)
    with pytest.raises(ValueError, match="version 2; upgrade"):
        trainer.train(True)
    assert_same_weights(trainer.model, tiny(), atol=0)


def overflowing_on_step_2():
    model, factors = tiny(), iter([1, 1, math.inf, 1, 1, 1])
    model.lm_head.weight.register_hook(lambda grad: grad * next(factors))
    return model


def test_a_non_finite_step_changes_neither_weights_nor_average(make):
    watch = Watch()
    with pytest.warns(UserWarning, match="skipped step 2"):
        ours = trained(
            make(model=overflowing_on_step_2(), args={"optim": "adamw_torch"}, callbacks=[watch], **EVERYTHING)
        )
    torch.testing.assert_close(watch.weights[1], watch.weights[0], rtol=0, atol=0)
    torch.testing.assert_close(ours.ema.shadow, watch.average([0, 2]))


@pytest.mark.parametrize(("optim", "max_grad_norm"), [("sgd", 0), ("adamw_torch_fused", 1.0)])
def test_under_a_loss_scale_gradients_are_unscaled_once_and_the_average_skips_too(
    make, monkeypatch, optim, max_grad_norm
):
    def run(cls, **options):
        watch, args = Watch(), {"optim": optim, "max_grad_norm": max_grad_norm, "learning_rate": 1e-3}
        trainer = make(cls, overflowing_on_step_2(), args, callbacks=[watch], **options)
        # Accelerate makes a scaler only on a GPU.
        monkeypatch.setattr(type(trainer.accelerator), "mixed_precision", "fp16")
        trainer.accelerator.scaler, trainer.accelerator.native_amp = torch.amp.GradScaler("cpu", 1024.0), True
        trainer.train()
        assert trainer.accelerator.scaler.get_scale() == 512
        return trainer, watch

    (ours, watch), (_, stock) = run(FusedTrainer, ema_decay=0.5), run(Trainer)
    torch.testing.assert_close(watch.gradients[::2], stock.gradients[::2], rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(ours.ema.shadow, watch.average([0, 2]))


def test_a_model_with_another_loss_keeps_it(make):
    def classifier():
        torch.manual_seed(0)
        return transformers.LlamaForSequenceClassification(config())

    data = {"train_dataset": [sample | {"labels": i % 2} for i, sample in enumerate(samples())]}
    args = {"label_smoothing_factor": 0.1}
    assert_same_run(*(trained(make(cls, classifier(), args, **data)) for cls in (FusedTrainer, Trainer)))
    with pytest.raises(ValueError, match=r"z_weight cannot be applied.*ForSequenceClassificationLoss"):
        make(model=classifier(), z_weight=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"z_weight": -1}, "z_weight"),
        ({"noise_std": math.nan}, "noise_std"),
        ({"ema_decay": 2}, "ema_decay"),
        ({"ema_options": {"warmup": "debias"}}, "needs ema_decay"),
        ({"ema_decay": 0.5, "ema_options": {"warmup": "slow"}}, "warmup"),
        ({"recompute": True}, "fuse_linear is not set"),
        ({"z_weight": 0.1, "compute_loss_func": print}, "compute_loss_func replaces"),
    ],
)
def test_bad_options_are_refused(make, options, message):
    with pytest.raises(ValueError, match=message):
        make(**options)


@pytest.mark.parametrize(("name", "values"), [("z_weight", (0.2, 0.1)), ("backend", ("native", "reference"))])
def test_two_values_of_one_option_are_refused(make, name, values):
    with pytest.raises(ValueError, match="set only one"):
        make(model=patch_loss(tiny(), **{name: values[0]}), **{name: values[1]})


def test_a_trainer_leaves_nothing_on_the_model_even_if_it_is_refused(make, monkeypatch):
    model = tiny()
    before = set(vars(model))
    make(model=model, z_weight=0.1, fuse_linear=True).train()
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)
    with pytest.raises(ValueError, match="DataParallel"):
        make(model=model, fuse_linear=True)
    assert set(vars(model)) - before <= {"_is_accelerate_prepared"}


def test_the_report_says_what_is_fused_and_is_logged_once(make, caplog, monkeypatch):
    assert make(model=with_lora(tiny(), "lm_head")).fused["head"].startswith("the head is a peft.")
    assert make(compute_loss_func=print).fused["loss"] == "compute_loss_func replaces the model's loss"
    assert make().fused == {
        "loss": "fused",
        "head": "fuse_linear is not set",
        "clip": "fused",
        "optimizer": "fused_optimizer is not set",
        "ema": "ema_decay is not set",
    }
    monkeypatch.setattr(logging.getLogger("transformers.trainer"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("transformers.trainer"), "propagate", False)
    trainer = trained(make(fuse_linear=True, fused_optimizer=True, ema_decay=0.5))
    assert set(trainer.fused.values()) == {"fused"}
    assert caplog.text.count("loss: fused; head: fused; clip: fused; optimizer: fused; ema: fused") == 1


def test_a_compiled_model_is_compiled_once(make):
    torch.compiler.reset()
    graphs = []
    model = torch.compile(tiny(), backend=lambda graph, _: graphs.append(graph) or graph)
    options = {
        "args": {"remove_unused_columns": False, "label_names": ["labels"]},
        "z_weight": 0.1,
        "fuse_linear": True,
    }
    with torch.compiler.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        ours = trained(make(model=model, **options))
    assert graphs and logged(ours, "loss") == pytest.approx(logged(trained(make(**options)), "loss"), rel=1e-5)


@pytest.mark.parametrize("library", ["MEGATRON_LM", "FSDP"])
def test_a_library_that_owns_the_gradients_is_refused(make, monkeypatch, library):
    from accelerate import Accelerator, DistributedType

    monkeypatch.setattr(Accelerator, "distributed_type", DistributedType(library))
    with pytest.raises(ValueError, match=f"not with {library}"):
        make()


def test_a_trainer_without_the_private_hook_is_refused(make, monkeypatch):
    monkeypatch.delattr(Trainer, "_clip_grad_norm")
    with pytest.raises(RuntimeError, match=r"Trainer\._clip_grad_norm, which transformers .* does not have"):
        make()


def test_noise_is_not_lost_silently_to_an_override(make):
    class Overriding(FusedTrainer):
        _clip_grad_norm = Trainer._clip_grad_norm

    with pytest.raises(RuntimeError, match="no noise was added"):
        make(Overriding, noise_std=0.1).train()


def under_ddp(rank):
    args = arguments(sys.argv[1], seed=42 + rank, ddp_backend="gloo", gradient_accumulation_steps=3, max_steps=2)
    args.per_device_train_batch_size = 1
    trainer = trained(FusedTrainer(patch_loss(tiny(), fuse_linear=True), args, train_dataset=samples(), **EVERYTHING))
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return weights(trainer.model), trainer.ema.shadow


def with_muon(args):
    """The weights, and the multiplications of the optimizer's steps."""

    class Counting(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            flops.append(FlopCounterMode(display=False).__enter__())

        def on_optimizer_step(self, *_, **__):
            flops[-1].__exit__(None, None, None)

    flops = []
    trainer = FusedTrainer(tiny(), args, train_dataset=samples(), fused_optimizer="muon", callbacks=[Counting()])
    return weights(trained(trainer).model), sum(counter.get_total_flops() for counter in flops)


MUON = {"optim": "adamw_torch", "adam_epsilon": 0.1, "learning_rate": 0.01}


def muon_under_ddp(rank):
    return with_muon(arguments(sys.argv[1], ddp_backend="gloo", per_device_train_batch_size=1, **MUON))


def fuse_linear_under_fsdp2(rank):
    from torch.distributed.fsdp import fully_shard

    model = patch_loss(fully_shard(tiny(), mesh=torch.distributed.init_device_mesh("cpu", (2,))), fuse_linear=True)
    (outputs := model(**batches(2)[rank])).loss.backward()
    assert outputs.logits is None
    return [p.grad.full_tensor() for p in model.parameters()]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_on_two_ranks(__file__, tmp_path_factory.mktemp("ranks"))


def test_a_sharded_model_can_be_patched_for_a_loop_of_ones_own(ranks):
    truth = tiny()
    (sum(truth(**batch).loss for batch in batches(2)) / 2).backward()
    torch.testing.assert_close(ranks[0]["fuse_linear_under_fsdp2"], [p.grad for p in truth.parameters()])


def test_ranks_seeded_apart_stay_bit_equal_and_follow_one_process(make, ranks):
    first, second = (results["under_ddp"] for results in ranks)
    truth = trained(make(args={"gradient_accumulation_steps": 3, "max_steps": 2}, **EVERYTHING))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, (weights(truth.model), truth.ema.shadow))


def test_muon_shares_its_matrices_among_the_ranks(ranks, tmp_path):
    (first, one), (second, other) = (results["muon_under_ddp"] for results in ranks)
    alone, whole = with_muon(arguments(tmp_path, **MUON))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, alone, rtol=0, atol=2e-4)
    assert one + other == whole and 0 < max(one, other) < 0.7 * whole


if __name__ == "__main__":
    as_a_rank(under_ddp, muon_under_ddp, fuse_linear_under_fsdp2)
