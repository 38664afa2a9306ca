"""The algorithms keep their state and the model's weights through interrupts, bad checkpoints and a changed model."""

import copy

import pytest
import torch
from algorithm_support import StartAt, TinyLM, batches, pairs, sgd
from faults import corrupted, each_interrupt, frozen
from torch import nn

import agron_kernels as ak
from agron_kernels import algorithms
from agron_kernels.algorithms import EMA, AlgorithmContext, fit
from agron_kernels.algorithms._registry import CLASSES


class Run:
    def __init__(self, value=1.0, applied=False):
        torch.manual_seed(0)
        self.model, self.ema = nn.Linear(2, 1), EMA(0.5)
        ctx = AlgorithmContext(self.model)
        self.ema.on_train_begin(ctx)
        for p in self.model.parameters():
            nn.init.constant_(p, value)
        self.ema.on_step_end(ctx, None)
        self.live = self.weights()
        if applied:
            self.ema.apply_shadow(self.model)

    def weights(self):
        return frozen(self.model.state_dict())


@pytest.mark.parametrize(("method", "applied"), [("apply_shadow", False), ("apply_shadow", True), ("restore", True)])
def test_after_an_interrupt_at_any_line_the_weights_are_unmixed_and_can_be_restored(method, applied):
    for run in each_interrupt(lambda: Run(applied=applied), lambda run: getattr(run.ema, method)(run.model)):
        assert run.weights() == run.live or (applied and run.weights() == frozen(run.ema.shadow))
        run.ema.restore(run.model)
        assert run.weights() == run.live


def test_an_interrupt_at_any_line_of_a_load_does_all_or_nothing():
    state, before = Run(5.0).ema.state_dict(), frozen(Run().ema.state_dict())
    for run in each_interrupt(Run, lambda run: run.ema.load_state_dict(state)):
        found = frozen(run.ema.state_dict())
        assert found in (before, frozen(state))
        run.ema.on_train_begin(AlgorithmContext(run.model))  # keeps the average only if it was loaded
        assert frozen(run.ema.shadow) == (run.live if found == before else frozen(state["shadow"]))


def test_restore_returns_every_tensor_of_a_model_that_has_changed():
    run = Run(applied=True)
    tensors = run.model.state_dict(keep_vars=True)
    run.model.bias = None
    run.ema.restore(run.model)
    assert frozen(tensors) == run.live


def test_a_copy_with_the_shadow_applied_restores_its_own_model():
    run = copy.deepcopy(Run(applied=True))
    run.ema.restore(run.model)
    assert run.weights() == run.live


def test_a_pickle_of_the_first_release_with_the_shadow_applied_restores():
    run = Run()
    state = {key: value for key, value in vars(run.ema).items() if key != "_restorers"}
    state["_backups"] = {run.model: ak.EMA(run.model)}
    nn.init.zeros_(run.model.weight)
    (loaded := EMA.__new__(EMA)).__setstate__(state)
    loaded.restore(run.model)
    assert run.weights() == run.live


@pytest.mark.parametrize("name", CLASSES)
def test_a_corrupted_state_works_or_changes_nothing(name):
    def next_one(samples):
        return samples[0]

    def train():
        fit(model, sgd(model, 0.01), data, [StartAt(1), algorithm], max_steps=2, batch_size=1, collate_fn=next_one)

    options = {"swa": {"start_step": 0, "interval": 1}, "lookahead": {"k": 1}, "distillation": {"teacher": TinyLM(1)}}
    options = options.get(name, {})
    model, data, algorithm = TinyLM(), [batches(1)[0] | pairs(1)[0]], algorithms.build_algorithm(name, **options)
    model.gradient_checkpointing_enable = model.gradient_checkpointing_disable = model.train
    train()
    good, refused = copy.deepcopy(algorithm.state_dict()), 0
    for description, state in corrupted(good):
        before = frozen(algorithm.state_dict())
        try:
            algorithm.load_state_dict(state)
        except (TypeError, ValueError):
            assert frozen(algorithm.state_dict()) == before, description
            refused += 1
        else:
            train()
    assert refused >= 4 and all(p.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("spoil", [lambda t: t.to("meta"), torch.Tensor.to_sparse, lambda t: t.cpu().numpy()])
def test_a_bad_value_is_refused_before_there_is_a_model(spoil):
    ema = EMA()
    with pytest.raises(TypeError, match="bias in the saved shadow"):
        ema.load_state_dict({"shadow": {"weight": torch.ones(1), "bias": spoil(torch.ones(1))}})
    assert ema.shadow == {}


def test_a_later_run_of_a_resized_model_starts_a_new_average_only_if_told_to():
    run = Run()
    run.model.weight.data = torch.ones(1, 5)
    with pytest.raises(ValueError, match=r"weight \(1, 2\).*to start a new average"):
        run.ema.on_train_begin(AlgorithmContext(run.model, step=3))
    run.ema.shadow = {}
    run.ema.on_train_begin(AlgorithmContext(run.model, step=3))
    assert frozen(run.ema.shadow) == run.weights()
