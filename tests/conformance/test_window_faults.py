"""Interrupts at every line, errors and corrupted states never leave a window half changed."""

import copy
import math
import os

import pytest
import torch
from faults import PACKAGE, corrupted, each_interrupt, frozen
from torch import nn

import agron_kernels as ak
from agron_kernels.accumulate import _flat_buffer

# The optimizers and the kernels have tests of their own. An interrupt inside them is an error at one of these lines.
OWN_CODE = tuple(PACKAGE + part for part in ("accumulate", "train_step", "loss_scale", f"_core{os.sep}atomic"))


class Pair(nn.Module):
    """The gradient of both parameters is the input, so that half of a micro-batch would show."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))

    def forward(self, gradient):
        return ((self.a + self.b * 1) * gradient).sum()

    def grads(self):
        return [None if p.grad is None else p.grad.item() for p in self.parameters()]


def held(window):
    """The count, the weight and the sums of a saved window."""
    return window["count"], window["weight"], [value.item() for value in window["sums"].values()]


EMPTY, FIRST, BOTH = (0, 0, []), (1, 1, [2, 2]), (2, 4, [20, 20])  # 2 with weight 1, and then 6 with weight 3


def accumulator_holding(*gradients, steps=3):
    model = Pair()
    accumulator = ak.GradAccumulator(model.parameters(), steps)
    for gradient in gradients:
        accumulator.backward(model(gradient))
    return model, accumulator


def step_holding(*gradients, fused=False, **options):
    model = Pair()
    optimizer = (ak.AdamW if fused else torch.optim.SGD)(model.parameters(), lr=1.0)
    step = ak.TrainStep(model, optimizer, **{"accumulate": 3} | options)
    for gradient in gradients:
        step(gradient)
    return step


def assert_no_hook_is_alive(model):
    model.zero_grad()
    model(5.0).backward()
    assert model.grads() == [5, 5]
    model.zero_grad()


# Interrupts


@pytest.mark.parametrize("method", ["backward", "add"])
def test_an_interrupted_micro_batch_is_added_whole_or_not_at_all_or_drops_the_window(method):
    def act(subject):
        model, accumulator = subject
        if method == "backward":
            accumulator.backward(model(6.0), 3)
        else:
            model(6.0).backward()
            accumulator.add(3)

    seen = []
    for model, accumulator in each_interrupt(lambda: accumulator_holding(2.0), act, OWN_CODE):
        seen.append(held(accumulator.state_dict()))
        assert seen[-1] in (FIRST, BOTH, EMPTY)
        assert seen[-1] == FIRST or model.grads() == [None, None]
        assert_no_hook_is_alive(model)
        assert held(accumulator.state_dict()) == seen[-1]
    assert all(outcome in seen for outcome in (FIRST, BOTH, EMPTY))


def test_an_interrupted_flush_completes_or_changes_nothing():
    seen = [
        (held(accumulator.state_dict()), model.grads())
        for model, accumulator in each_interrupt(lambda: accumulator_holding(2.0), lambda s: s[1].flush(), OWN_CODE)
    ]
    assert set(map(repr, seen)) == {repr(((1, 1.0, [2.0, 2.0]), [None, None])), repr(((0, 0.0, []), [2.0, 2.0]))}


@pytest.mark.parametrize("before", [(), (7.0, 9.0)], ids=["no buffer yet", "an open window"])
@pytest.mark.parametrize("owner", ["GradAccumulator", "TrainStep"])
def test_an_interrupted_load_completes_or_changes_nothing(owner, before):
    def make(*gradients):
        if owner == "GradAccumulator":
            return accumulator_holding(*gradients)[1]
        options = {"noise_std": 0.1, "generator": torch.Generator().manual_seed(len(gradients))}
        return step_holding(*gradients, loss_scale=ak.LossScale(2.0 ** len(gradients)), **options)

    state = make(2.0).state_dict()
    old, new = frozen(make(*before).state_dict()), frozen(state)
    subjects = each_interrupt(lambda: make(*before), lambda subject: subject.load_state_dict(state), OWN_CODE)
    seen = [frozen(subject.state_dict()) for subject in subjects]
    assert all(outcome in (old, new) for outcome in seen) and old in seen and new in seen


@pytest.mark.parametrize("overflow", [False, True])
def test_an_interrupted_loss_scale_updates_whole_or_not_at_all(overflow):
    def make():
        scale = ak.LossScale(8.0, window=2)
        scale.update(False)
        return scale

    for scale in each_interrupt(make, lambda scale: scale.update(overflow)):
        assert (scale.value, scale.state_dict()["clean"]) in ((8, 1), (4 if overflow else 16, 0))


@pytest.mark.parametrize(
    ("fused", "accumulate", "loss_scale", "ending"),
    [(False, 2, None, "call"), (True, 2, 8.0, "call"), (False, 1, 8.0, "call"), (True, 3, None, "flush")],
)
def test_an_interrupted_step_is_taken_once_or_not_at_all(fused, accumulate, loss_scale, ending):
    def make():
        step = step_holding(*[2.0][: accumulate - 1], fused=fused, accumulate=accumulate, loss_scale=loss_scale)
        step.ema, step.scheduler = ak.EMA(step.model, 0.5), torch.optim.lr_scheduler.StepLR(step.optimizer, 9)
        return step

    def act(step):
        return step(6.0, batch_weight=3) if ending == "call" else step.flush()

    whole, stages_seen = make(), set()
    untouched = held(whole.state_dict()["window"])
    act(whole)
    for step in each_interrupt(make, act, OWN_CODE):
        stepped, window = step.model.a.item() != 0, held(step.state_dict()["window"])
        assert [p.item() for p in step.model.parameters()] == [whole.model.a.item() * stepped] * 2
        assert window == EMPTY or (window == untouched and not stepped)
        stages_seen.add((stepped, step.scheduler.last_epoch, int(step.ema.num_updates)))
        assert_no_hook_is_alive(step.model)
        if window == EMPTY:  # Nothing of the interrupted window may reach the next one.
            assert [step(5.0, batch_weight=7) for _ in range(accumulate)][-1].grad_norm == pytest.approx(5 * 2**0.5)
    in_between = {(True, 0, 1)} if fused else {(True, 0, 0), (True, 1, 0)}
    assert stages_seen == {(False, 0, 0), *in_between, (True, 1, 1)}


# Errors


def test_a_tensor_that_cannot_get_a_gradient_is_refused():
    model = Pair()
    with pytest.raises(ValueError, match=r"parameters\[1\] is not a leaf"):
        ak.GradAccumulator([model.a, model.b * 2], 2)


def run_out_of_memory(*_, **__):
    raise torch.OutOfMemoryError


def test_an_optimizer_that_raises_leaves_an_empty_window():
    step = step_holding(2.0, 2.0, fused=True)
    with step.optimizer.register_step_pre_hook(run_out_of_memory), pytest.raises(torch.OutOfMemoryError):
        step(2.0)
    assert held(step.state_dict()["window"]) == EMPTY and step.model.grads() == [None, None]


def test_a_load_that_runs_out_of_memory_changes_nothing(monkeypatch):
    state = step_holding(2.0, loss_scale=ak.LossScale(4.0)).state_dict()
    step = step_holding(7.0, 9.0, loss_scale=ak.LossScale(8.0))
    step.model.double()  # The load must now make a new buffer.
    before = frozen(step.state_dict())
    monkeypatch.setattr(_flat_buffer.FlatBuffer, "__init__", run_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        step.load_state_dict(state)
    assert frozen(step.state_dict()) == before


def test_a_flush_that_runs_out_of_memory_can_be_repeated(monkeypatch):
    model, accumulator = accumulator_holding(2.0, 4.0)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(torch, "empty_like", run_out_of_memory)
        accumulator.flush()
    accumulator.flush()
    assert model.grads() == [3, 3]


# Corrupted states


def refused_or_loaded(make, state):
    """Yields the description and the subject of each corrupted state that loads. All others must change nothing."""
    subject, refused = make(), 0
    before = frozen(subject.state_dict())
    for description, bad in corrupted(state):
        try:
            subject.load_state_dict(bad)
        except (TypeError, ValueError):
            refused += 1
            assert frozen(subject.state_dict()) == before, description
        else:
            yield description, subject
            subject = make()
    assert refused > 10


def test_a_corrupted_train_step_is_refused_or_trains_on():
    def make():
        options = {"noise_std": 0.1, "generator": torch.Generator().manual_seed(0)}
        return step_holding(7.0, 9.0, loss_scale=ak.LossScale(8.0), **options)

    state = step_holding(2.0, loss_scale=ak.LossScale(4.0), noise_std=0.1).state_dict()
    for description, step in refused_or_loaded(make, state):
        assert not step(1.0).stepped and step(1.0).stepped, description
        assert all(p.isfinite().all() for p in step.model.parameters()), description


def test_a_corrupted_accumulator_is_refused_or_gives_the_mean_of_what_was_loaded():
    models = []

    def make():
        model, accumulator = accumulator_holding(7.0, 9.0)
        models.append(model)
        return accumulator

    for description, accumulator in refused_or_loaded(make, accumulator_holding(2.0)[1].state_dict()):
        sums = [value.to_dense().item() for value in accumulator.state_dict()["sums"].values()]
        accumulator.backward(models[-1](4.0))
        accumulator.flush()
        assert models[-1].grads() == pytest.approx([(value + 4) / 2 for value in sums], nan_ok=True), description


def test_a_corrupted_loss_scale_is_refused_unless_only_its_version_differs():
    state = ak.LossScale(4.0).state_dict()
    for description, scale in refused_or_loaded(ak.LossScale, state):
        assert "version" in description and scale.state_dict() == state


def test_a_window_that_holds_a_bad_batch_resumes_and_is_dropped():
    state = copy.deepcopy(step_holding(math.inf).state_dict())
    step = step_holding()
    step.load_state_dict(state)
    assert step.flush().overflow and step.model.a.item() == 0
    with pytest.raises(ValueError, match="not finite"):
        step_holding(loss_scale=8.0).load_state_dict(state)


def test_a_sum_whose_storage_was_freed_is_refused():
    state = step_holding(2.0).state_dict()
    state["window"]["sums"]["b"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage of the saved sum of b"):
        step_holding().load_state_dict(state)
