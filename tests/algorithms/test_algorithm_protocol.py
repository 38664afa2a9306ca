"""What all algorithms have in common."""

import copy
import math
import pickle
import subprocess
import sys

import pytest
import torch
from algorithm_support import TinyLM, assert_same_weights, batches, sgd, through_a_file

from agron_kernels import algorithms
from agron_kernels.algorithms import AlgorithmContext, BaseAlgorithm, build_algorithm, compose_loss, fit

ALL = {
    "gradient_clip": ("GradientClip", "stability", {"max_norm": 1.0, "norm_type": 2.0, "clip_values": 0.0}),
    "gradient_noise": ("GradientNoise", "stability", {"sigma": 1e-3}),
    "gradient_accumulation": ("GradientAccumulation", "stability", {"steps": 4, "weight_by_tokens": False}),
    "z_loss": ("ZLoss", "stability", {"weight": 1e-4, "ignore_padding": False}),
    "activation_checkpointing": ("ActivationCheckpointing", "memory", {}),
    "ema": ("EMA", "averaging", {"decay": 0.999, "warmup_steps": 0, "use_buffers": False}),
    "curriculum": ("Curriculum", "data", {"start_ratio": 0.25, "end_ratio": 1.0, "schedule": "linear"}),
    "difficulty_curriculum": ("DifficultyCurriculum", "data", {"chunk_size": 64, "easy_first": True}),
    "label_smoothing": ("LabelSmoothing", "regularisation", {"epsilon": 0.1}),
    "mixup": ("Mixup", "regularisation", {"alpha": 0.2}),
    "weight_decay_schedule": ("WeightDecaySchedule", "regularisation", {"start": 0.0, "end": 0.1}),
    "distillation": ("Distillation", "objective", {"temperature": 2.0, "alpha": 0.5}),
    "dpo": ("DPO", "objective", {"beta": 0.1, "label_smoothing": 0.0}),
    "sam": ("SAM", "optimisation", {"rho": 0.05, "adaptive": False}),
    "lookahead": ("Lookahead", "optimisation", {"k": 5, "alpha": 0.5}),
    "swa": ("SWA", "averaging", {"start_step": 100, "interval": 10}),
}
DRIVERS = ("gradient_accumulation", "mixup", "distillation", "dpo", "sam")


@pytest.mark.parametrize("name", ALL)
def test_names_categories_and_defaults(name):
    class_name, category, defaults = ALL[name]
    algorithm = build_algorithm(f" {name.upper()} ")
    assert type(algorithm) is getattr(algorithms, class_name)
    assert (algorithm.name, algorithm.category) == (name, category) and algorithm.description
    assert {key: getattr(algorithm, key) for key in defaults} == algorithm.config == defaults
    assert (type(algorithm).train_step is not BaseAlgorithm.train_step) == (name in DRIVERS)


@pytest.mark.parametrize("name", ALL)
def test_a_state_has_a_version_and_a_newer_one_is_refused(name):
    state = through_a_file(build_algorithm(name).state_dict())
    assert state["version"] == 1
    build_algorithm(name).load_state_dict(state)
    with pytest.raises(ValueError, match="version 2; upgrade"):
        build_algorithm(name).load_state_dict(state | {"version": 2})


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        *((name, "backend", "cuda") for name in ALL),
        ("gradient_clip", "max_norm", 0),
        ("gradient_clip", "norm_type", -1),
        ("gradient_clip", "clip_values", math.nan),
        ("gradient_noise", "sigma", math.inf),
        ("gradient_accumulation", "steps", 2.5),
        ("z_loss", "weight", -1),
        ("ema", "decay", 1.5),
        ("curriculum", "schedule", "cos"),
        ("curriculum", "start_ratio", "half"),
        ("difficulty_curriculum", "chunk_size", 0),
        ("label_smoothing", "epsilon", 1.5),
        ("mixup", "alpha", math.nan),
        ("weight_decay_schedule", "end", -0.1),
        ("distillation", "teacher", "gpt2"),
        ("distillation", "temperature", 0),
        ("distillation", "alpha", 2),
        ("dpo", "beta", -0.1),
        ("dpo", "reference_model", "gpt2"),
        ("sam", "rho", -1),
        ("lookahead", "k", 2.5),
        ("lookahead", "alpha", 1.5),
        ("swa", "start_step", 0.75),
    ],
)
def test_a_bad_argument_is_named(name, argument, value):
    with pytest.raises((TypeError, ValueError), match=argument):
        build_algorithm(name, **{argument: value})


def test_an_unknown_name_lists_the_known():
    with pytest.raises(ValueError, match=r"'gradient_clip'.*got 'shampoo'"):
        build_algorithm("shampoo")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"])
def test_a_copy_made_inside_a_window_goes_on_alike(clone):
    def run(ctx, data):
        for batch in data:
            ctx.get("algorithms")[0].train_step(ctx, batch)
            if ctx.get("accum_step") == 0:
                for algorithm in ctx.get("algorithms"):
                    algorithm.on_before_optimizer_step(ctx)
                ctx.optimizer.step()
                ctx.optimizer.zero_grad()
                ctx.get("algorithms")[-1].on_step_end(ctx, None)

    model, data = TinyLM(), batches(8)
    recipe = [build_algorithm(name) for name in ("gradient_accumulation", "gradient_clip", "gradient_noise", "ema")]
    ctx = AlgorithmContext(model, sgd(model), extra={"algorithms": recipe, "unused": list(map(build_algorithm, ALL))})
    run(ctx, data[:6])
    twin = clone(ctx)
    run(ctx, data[6:])
    run(twin, data[6:])
    assert_same_weights(twin.model, model, atol=0)
    torch.testing.assert_close(twin.get("algorithms")[-1].shadow, recipe[-1].shadow, rtol=0, atol=0)


def test_the_base_algorithm_changes_nothing():
    plain, hooked = TinyLM(), TinyLM()
    losses = fit(plain, sgd(plain), batches(3), [], max_steps=3)
    assert fit(hooked, sgd(hooked), batches(3), [BaseAlgorithm()], max_steps=3) == losses
    assert BaseAlgorithm().state_dict() == {}


def test_contexts_share_nothing():
    first, second = AlgorithmContext(), AlgorithmContext()
    first.set("key", 1)
    assert (first.get("key"), second.get("key"), second.get("key", 2)) == (1, None, 2)


class Affine(BaseAlgorithm):
    def __init__(self, offset):
        self.offset = offset

    def compute_loss(self, ctx, batch, outputs, loss):
        return 10 * loss + self.offset


def test_compose_loss_applies_the_hooks_in_order_but_the_skipped_one():
    hooks = [Affine(1), Affine(2), Affine(3)]
    ctx = AlgorithmContext(extra={"loss_hooks": hooks})
    assert compose_loss(ctx, {}, None, 0) == 123
    assert compose_loss(ctx, {}, None, 0, skip=hooks[1]) == 13
    assert compose_loss(AlgorithmContext(), {}, None, 7) == 7


def test_the_default_train_step_applies_each_hook_once():
    model, truth, (batch,), hooks = TinyLM(), TinyLM(), batches(1), [Affine(1), Affine(2)]
    loss = hooks[1].train_step(AlgorithmContext(model, extra={"loss_hooks": hooks}), batch)
    (expected := 100 * truth(**batch)["loss"] + 21).backward()
    torch.testing.assert_close((loss, model.head.weight.grad), (expected, truth.head.weight.grad))


def test_importing_the_algorithms_imports_no_framework():
    names = "agron_kernels.integrations", "transformers", "triton", "agron_nets"
    code = f"import sys, agron_kernels.algorithms; print([name for name in {names} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_swa_takes_a_start_that_was_computed_as_a_float():
    assert algorithms.SWA(start_step=0.75 * 100).start_step == 75
