"""FusedTrainer's fused optimizer, fused head and logs."""

import math

import pytest
import torch
from algorithms.algorithm_support import VOCAB, assert_same_weights, flat, joined
from conformance.loss_support import Products
from faults import frozen
from test_fused_trainer import Trainer, Watch, logged, make, overflowing_on_step_2, trained, weights  # noqa: F401
from transformers_support import samples, tiny, transformers

import agron_kernels as ak
from agron_kernels.integrations.transformers import FusedTrainer, patch_loss

# ruff: noqa: F811
ADAMW = {"optim": "adamw_torch", "adam_beta1": 0.5, "adam_beta2": 0.7, "adam_epsilon": 1e-2, "weight_decay": 0.3}


@pytest.mark.parametrize(
    "args",
    [
        ADAMW | {"max_grad_norm": 0.3, "lr_scheduler_type": "linear"},
        ADAMW | {"optim": "adamw_torch_fused", "max_grad_norm": 0},
        {"optim": "sgd", "optim_args": "momentum=0.9,nesterov=true", "weight_decay": 0.1},
    ],
    ids=lambda args: args["optim"],
)
def test_it_follows_the_stock_trainer_and_averages_in_the_step(make, args):
    stock = trained(make(Trainer, args=args, callbacks=[watch := Watch()]))
    ours = trained(make(args=args, fused_optimizer=True, fuse_linear=True, ema_decay=0.5))
    assert isinstance(ours.optimizer.optimizer, ak.AdamW | ak.SGD) and ours.optimizer.optimizer.ema is ours.ema
    assert_same_weights(ours.model, stock.model, atol=1e-5)
    torch.testing.assert_close(ours.ema.shadow, watch.average(range(3)))
    for key in ("loss", "grad_norm", "learning_rate"):
        assert logged(ours, key) == pytest.approx(logged(stock, key), rel=1e-4)
    assert logged(ours, "skipped_steps") == [0, 0, 0]


def test_lion_takes_the_betas(make):
    optimizer = make(args=ADAMW | {"optim": "lion_32bit"}, fused_optimizer=True).create_optimizer()
    assert isinstance(optimizer, ak.Lion)
    assert [(g["betas"], g["weight_decay"]) for g in optimizer.param_groups] == [((0.5, 0.7), 0.3), ((0.5, 0.7), 0)]


def test_the_noise_has_its_size(make):
    moved = [trained(make(args={"max_steps": 1}, fused_optimizer=True, noise_std=std)).model for std in (0, 0.5)]
    assert (flat(moved[0].parameters()) - flat(moved[1].parameters())).std().item() == pytest.approx(0.05, rel=0.06)


def test_everything_resumes_exactly(make, tmp_path):
    def run(*checkpoint):
        options = {"state_dtype": "bfloat16", "skip": ak.SpikeSkip(), "clip": ak.AdaGC(), "noise_std": 0.01}
        args = ADAMW | {"save_strategy": "steps", "save_steps": 2}
        trainer = trained(make(args=args, fused_optimizer=True, ema_decay=0.5, **options), *checkpoint)
        return weights(trainer.model), trainer.ema.state_dict(), trainer.optimizer.optimizer.clip.state_dict()

    whole, resumed = run(), run(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed[:2], whole[:2], rtol=0, atol=0)
    assert resumed[2] == whole[2]


class Poison(transformers.TrainerCallback):
    def on_substep_end(self, args, state, control, model, **_):
        if state.global_step == 1:
            model.lm_head.weight.grad[0, 0] = math.inf


@pytest.mark.filterwarnings("ignore:skipped step")
@pytest.mark.parametrize(("fused", "expected"), [(True, [0, 1, 0]), (False, [1])])
def test_skipped_steps_are_logged(make, fused, expected):
    trainer = trained(make(fused_optimizer=fused, ema_decay=0.5, callbacks=[Poison(), watch := Watch()]))
    assert logged(trainer, "skipped_steps") == expected and trainer.ema.num_updates == 2
    torch.testing.assert_close(watch.weights[0], watch.weights[1], rtol=0, atol=0)


class Normalised(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(2)

    def forward(self, x):
        return {"loss": (self.norm(x) * x).mean()}


@pytest.mark.filterwarnings("ignore:skipped step")
@pytest.mark.parametrize("fused", [False, True])
def test_a_bad_batch_leaves_the_buffers_as_they_were(make, fused):
    rows, truth = torch.randn(3, 2, 2), Normalised()
    rows[1, 0, 0] = math.nan
    data = {"train_dataset": [{"x": row} for row in rows.flatten(0, 1)], "fused_optimizer": fused}
    model = trained(make(model=Normalised(), args={"gradient_accumulation_steps": 1}, **data)).model
    truth(rows[0]), truth(rows[2])
    torch.testing.assert_close(dict(model.named_buffers()), dict(truth.named_buffers()))


@pytest.mark.filterwarnings("ignore:skipped step")
@pytest.mark.parametrize("cause", ["stock step", "fused step", "spike"])
def test_a_skipped_batch_with_a_finite_loss_leaves_them_too(make, cause):
    rows, truth, verdicts = torch.randn(3, 2, 2), Normalised(), iter([False, True, False])
    options = {"skip": lambda _: torch.tensor(next(verdicts))} if cause == "spike" else {}
    options |= {"train_dataset": [{"x": row} for row in rows.flatten(0, 1)], "fused_optimizer": cause != "stock step"}
    model = Normalised()
    if cause != "spike":
        model.norm.weight.register_hook(lambda grad: grad * (math.nan if next(verdicts) else 1))
    trained(make(model=model, args={"gradient_accumulation_steps": 1}, **options))
    truth(rows[0]), truth(rows[2])
    torch.testing.assert_close(dict(model.named_buffers()), dict(truth.named_buffers()))


def test_a_skip_that_no_log_reports_warns(make):
    with pytest.warns(match="skipped 1 of the steps"):
        make(args={"logging_strategy": "no"}, fused_optimizer=True, callbacks=[Poison()]).train()


@pytest.mark.parametrize("fuse_linear", [False, True])
def test_the_z_term_is_logged(make, fuse_linear):
    trainer = trained(make(args={"max_steps": 1}, z_weight=0.1, fuse_linear=fuse_linear))
    batch = joined([{key: row[None] for key, row in sample.items()} for sample in samples(4)])
    outputs = tiny()(**batch)
    z_term = 0.1 * outputs.logits[:, :-1].double().logsumexp(-1)[batch["labels"][:, 1:] != -100].square().mean()
    assert logged(trainer, "z_loss") == pytest.approx([z_term.item()], rel=1e-5)
    assert logged(trainer, "loss") == pytest.approx([(outputs.loss + z_term).item()], rel=1e-5)


class HeadProducts(Products):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(VOCAB in getattr(t, "shape", ()) for t in args):
            return super().__torch_dispatch__(op, types, args, kwargs)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("way", ["patch_loss", "FusedTrainer"])
def test_the_head_multiplies_only_rows_with_a_target_and_recompute_adds_one_product(make, way, recompute):
    options, args = {"fuse_linear": True, "recompute": recompute}, {"max_steps": 1}
    ours = make(Trainer, patch_loss(tiny(), **options), args) if way == "patch_loss" else make(args=args, **options)
    with HeadProducts() as products:
        ours.train()
    targets = sum((sample["labels"][1:] != -100).sum() for sample in samples(4))
    assert products.multiplications == (3 + recompute) * targets * 16 * VOCAB
    assert_same_weights(ours.model, trained(make(Trainer, args=args)).model, atol=1e-5)


def test_fuse_linear_takes_a_head_that_peft_saves(make, monkeypatch):
    peft = pytest.importorskip("peft")

    def model():
        lora = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"], task_type="CAUSAL_LM")
        return peft.get_peft_model(tiny("phi"), lora)

    stock = trained(make(Trainer, model()))
    monkeypatch.setattr("agron_kernels.integrations._model_loss.cross_entropy", None)
    assert_same_weights(trained(make(model=model(), fuse_linear=True)).model, stock.model, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state_dtype": "int8"}, "set fused_optimizer=True"),
        ({"skip": ak.SpikeSkip()}, "set fused_optimizer=True"),
        ({"fused_optimizer": True, "state_dtype": "int4"}, "state_dtype"),
        ({"fused_optimizer": True, "args": {"optim": "adafactor"}}, "no optimizer for optim='adafactor'"),
        ({"fused_optimizer": True, "args": ADAMW | {"optim_args": "amsgrad=true"}}, "takes no optim_args"),
        ({"fused_optimizer": True, "optimizer_cls_and_kwargs": (torch.optim.SGD, {})}, "but one was given"),
        ({"fused_optimizer": "lamb"}, 'True, False or "muon"'),
        ({"fused_optimizer": "muon", "args": {"optim": "sgd"}}, "not with optim='sgd'"),
        ({"fuse_linear": True, "compute_loss_func": print}, "fuse_linear cannot be applied"),
    ],
)
def test_what_cannot_be_applied_is_refused(make, options, message):
    with pytest.raises(ValueError, match=message):
        make(**options)


def test_a_step_that_the_users_own_guard_skips_is_counted_and_not_averaged(make):
    trainer = make(ema_decay=0.5)
    trainer.optimizer = ak.AdamW(trainer.model.parameters(), skip=lambda norm: norm > 0)
    with pytest.raises(ValueError, match="max_grad_norm would hide spikes"):
        trainer.train()
    trainer.args.max_grad_norm = 0
    assert logged(trained(trainer), "skipped_steps") == [1, 1, 1] and trainer.ema.num_updates == 0


def test_the_clip_may_be_changed_on_the_optimizer_or_in_the_arguments(make):
    seen = []

    class Change(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            if state.global_step == 0:
                optimizer.optimizer.max_norm = 1e-3
            if state.global_step == 2:
                args.max_grad_norm = 0.25

        def on_step_end(self, *_, optimizer, **__):
            seen.append(optimizer.optimizer.max_norm)

    trained(make(fused_optimizer=True, callbacks=[Change()]))
    assert seen == [1e-3, 1e-3, 0.25]


def test_an_optimizer_that_is_assigned_later_is_refused(make):
    trainer = make(fused_optimizer=True)
    trainer.optimizer = ak.AdamW(trainer.model.parameters(), max_norm=0.01)
    with pytest.raises(ValueError, match="one was set"):
        trainer.train()


@pytest.mark.parametrize("way", ["adamw_torch", "adamw_torch_fused", "sgd", "own"])
def test_after_an_overflow_the_rates_and_the_gradients_are_those_of_the_stock_trainer(make, monkeypatch, way):
    def run(cls, own_class, **options):
        model, args = overflowing_on_step_2(), {"lr_scheduler_type": "linear", "max_grad_norm": 0, "adam_epsilon": 0.1}
        if way == "own":
            options = {"optimizers": (own_class(model.parameters(), 0.1, eps=0.1), None)}
        trainer = make(
            cls, model, args | {"optim": way} if way != "own" else args, callbacks=[watch := Watch()], **options
        )
        monkeypatch.setattr(type(trainer.accelerator), "mixed_precision", "fp16")  # accelerate scales only on a GPU
        trainer.accelerator.scaler, trainer.accelerator.native_amp = torch.amp.GradScaler("cpu", 1024.0), True
        return logged(trained(trainer), "learning_rate"), watch.gradients[::2], watch.weights

    ours, stock = run(FusedTrainer, ak.AdamW, fused_optimizer=True), run(Trainer, torch.optim.AdamW)
    assert (stock[0][1] == stock[0][2]) == (way != "adamw_torch_fused")
    torch.testing.assert_close(ours, stock, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_two_runs_from_model_init_are_equal(make, fused):
    guards = {"skip": ak.SpikeSkip(), "clip": ak.AdaGC(), "fused_optimizer": True} if fused else {}
    trainer = make(model_init=lambda: tiny(), args=ADAMW, noise_std=0.01, ema_decay=0.5, **guards)

    def run():
        trainer.train()
        states = [guards[name].state_dict() for name in ("skip", "clip") if fused]
        return frozen([weights(trainer.model), trainer.ema.state_dict(), states])

    assert run() == run()


@pytest.mark.parametrize(
    ("saved", "resumed", "cure"),
    [
        ({"fused_optimizer": True, "state_dtype": "int8"}, {}, "int8 state.*fused_optimizer=True"),
        ({"fused_optimizer": "muon"}, {}, 'fused_optimizer="muon"'),
        ({"fused_optimizer": "muon"}, {"fused_optimizer": True}, 'fused_optimizer="muon"'),
        ({}, {"fused_optimizer": "muon"}, "fused_optimizer=True"),
    ],
)
def test_a_state_that_the_optimizer_cannot_read_is_refused_before_anything_loads(make, saved, resumed, cure):
    args = ADAMW | {"max_steps": 1, "save_strategy": "steps", "save_steps": 1}
    make(args=args, **saved).train()
    trainer = make(args=args, **resumed)
    with pytest.raises(ValueError, match=cure):
        trainer.train(True)
    assert_same_weights(trainer.model, tiny(), atol=0)


def muon_by_hand(model, args):
    """Each group is written out here, so that this shares nothing with `muon_groups`."""
    groups = [
        {
            "params": [p],
            "use_muon": ".layers." in name and p.ndim > 1,
            "weight_decay": args["weight_decay"] * (p.ndim > 1),
        }
        for name, p in model.named_parameters()
    ]
    options = {"betas": (args["adam_beta1"], args["adam_beta2"]), "adam_eps": args["adam_epsilon"]}
    return ak.Muon(groups, 0.1, adjust_lr_fn="match_rms_adamw", **options)


def test_muon_takes_its_settings_from_the_arguments_and_resumes(make, tmp_path):
    args, model = ADAMW | {"save_strategy": "steps", "save_steps": 2}, tiny("phi")
    stock = trained(make(Trainer, model, ADAMW, optimizers=(muon_by_hand(model, ADAMW), None)))
    ours = trained(make(model=tiny("phi"), args=args, fused_optimizer="muon"))
    assert isinstance(ours.optimizer.optimizer, ak.Muon)
    assert_same_weights(ours.model, stock.model, atol=2e-3)
    resumed = trained(make(model=tiny("phi"), args=args, fused_optimizer="muon"), str(tmp_path / "checkpoint-2"))
    assert_same_weights(resumed.model, ours.model, atol=0)
