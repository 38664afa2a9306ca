"""An EMA never loses a weight: not to an interrupt, a model that changes, or a bad saved state."""

import contextlib
import copy
import math
import pickle
import random
import signal
import sys

import pytest
import torch
from faults import Interrupt, corrupted, each_interrupt, frozen
from oracle import assert_close
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import TorchDispatchMode

import agron_kernels as ak


class Run:
    """A model whose weights all differ from their averages."""

    def __init__(self, tied=False, **options):
        torch.manual_seed(0)
        self.model = self.make_model()
        if tied:
            self.model.head.weight = self.model.body.weight
        self.ema = ak.EMA(self.model, 0.5, **options)
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            tensor.detach().add_(1)
        self.live = self.weights()

    def make_model(self):
        model = nn.ModuleDict({"body": nn.Linear(3, 3), "head": nn.Linear(3, 3)})
        model.register_buffer("scale", torch.ones(3))
        model.register_buffer("seen", torch.zeros((), dtype=torch.int64))
        return model

    def weights(self):
        return frozen(self.model.state_dict())

    def state(self):
        return frozen(self.ema.state_dict())

    def assert_live(self):
        assert self.weights() == self.live and torch.is_grad_enabled()
        self.ema.update()  # raises if the EMA takes itself to be still swapped


class SmallRun(Run):
    """Each tensor adds lines, and the time to interrupt all lines grows with the square of their number."""

    def make_model(self):
        model = nn.Module()
        model.weight = nn.Parameter(torch.randn(2))
        model.register_buffer("scale", torch.ones(2))
        return model


def plain_block(run):
    with run.ema.swapped():
        assert run.weights() == frozen(run.ema.shadow)


def failing_block(run):
    with contextlib.suppress(KeyError), run.ema.swapped():
        raise KeyError


def nested_blocks(run):
    with run.ema.swapped(), run.ema.swapped():
        pass


@pytest.mark.parametrize("block", [plain_block, failing_block, nested_blocks])
def test_an_interrupt_at_any_line_of_a_swap_leaves_the_live_weights(block):
    def act(run):
        try:
            block(run)
        except Interrupt as error:
            run.seen, run.error = run.weights(), error  # the traceback stays alive, as it does in a notebook
            raise

    for run in each_interrupt(SmallRun, act):
        assert run.seen == run.live
        run.assert_live()


def test_an_interrupt_before_the_first_line_of_exit_leaves_the_live_weights():
    def on_call(frame, *_):
        if frame.f_code.co_name == "__exit__":
            raise Interrupt

    run, previous = Run(), sys.gettrace()
    block = run.ema.swapped()
    with pytest.raises(Interrupt) as kept, block:
        sys.settrace(on_call)
    sys.settrace(previous)
    assert kept.traceback[-2].name == "__exit__"
    run.assert_live()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_real_signals_in_a_loop_of_short_blocks():
    def interrupt(*_):
        raise Interrupt

    run, delays = Run(), random.Random(0)
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-4, 1e-3))
                for _ in range(1000):
                    with run.ema.swapped():
                        pass
            except Interrupt:
                assert run.weights() == run.live
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    run.assert_live()


def test_a_swap_can_decorate_join_an_exit_stack_and_end_out_of_order():
    run = Run()
    decorated = run.ema.swapped()(run.weights)
    assert decorated() == decorated() == frozen(run.ema.shadow)
    first, second = contextlib.ExitStack(), contextlib.ExitStack()
    block = run.ema.swapped()
    first.enter_context(block)
    assert hasattr(block, "__exit__") and run.weights() == frozen(run.ema.shadow)
    second.enter_context(run.ema.swapped())
    first.close()
    second.close()
    run.assert_live()


INSIDE = {
    "wider head": lambda model: model.update({"head": nn.Linear(3, 5)}),
    "no head": lambda model: model.pop("head"),
    "no bias": lambda model: setattr(model.head, "bias", None),
    "pruned": lambda model: prune.l1_unstructured(model.head, "weight", 0.5),
    "tied": lambda model: setattr(model.head, "weight", model.body.weight),
}


@pytest.mark.parametrize("change", INSIDE)
def test_every_swapped_tensor_returns_whatever_happened_to_the_model(change):
    run = Run()
    tensors = run.model.state_dict(keep_vars=True)
    with run.ema.swapped():
        INSIDE[change](run.model)
    assert frozen(tensors) == run.live


def test_a_tensor_that_was_resized_in_place_returns_with_an_error():
    run = Run()
    with pytest.raises(RuntimeError, match=r"head\.weight changed shape"), run.ema.swapped():
        run.model.head.weight.data = run.model.head.weight.data[:2].clone()
    run.assert_live()


def test_copies_of_the_averages_get_the_live_weights_and_a_fresh_head_keeps_its_own():
    run, fresh = Run(tied=True), nn.Linear(3, 3)
    with run.ema.swapped():
        run.model.head.weight = nn.Parameter(run.model.head.weight.detach().clone())
        run.model.scale = run.model.scale * 2
        run.model.double()
    assert frozen(run.model.float().state_dict()) == run.live
    run, before = Run(), frozen(fresh.state_dict())
    with run.ema.swapped():
        run.model["head"] = fresh
    assert frozen(fresh.state_dict()) == before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda ema: pickle.loads(pickle.dumps(ema))])
def test_a_copy_that_was_made_inside_a_swap_works(clone):
    run = Run()
    with run.ema.swapped():
        twin = clone(run.ema)
    twin.update()
    assert twin.num_updates == 1 and run.ema.num_updates == 0
    run.assert_live()


def later_state(kind=Run):
    run = kind(update_every=2)
    for _ in range(3):
        run.ema.update()
    return run.ema.state_dict()


def test_an_interrupt_at_any_line_of_a_load_or_a_copy_does_all_or_nothing():
    state, fresh = later_state(SmallRun), SmallRun(update_every=2)
    loads = each_interrupt(lambda: SmallRun(update_every=2), lambda run: run.ema.load_state_dict(state))
    assert {repr(run.state()) for run in loads} == {repr(fresh.state()), repr(frozen(state))}
    copies = each_interrupt(SmallRun, lambda run: run.ema.copy_to(run.model))
    assert {repr(run.weights()) for run in copies} == {repr(fresh.live), repr(frozen(fresh.ema.shadow))}


def test_a_corrupted_state_works_or_changes_nothing():
    refused = []
    for description, state in corrupted(later_state()):
        run = Run(update_every=2)
        before = run.state()
        try:
            run.ema.load_state_dict(state)
        except (TypeError, ValueError):
            assert run.state() == before, description
            refused.append(description)
        run.assert_live()
    assert sum("'head.bias'" in description for description in refused) == 11  # all but other float32 values


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize("spoil", [lambda t: t.to("meta"), torch.Tensor.to_sparse, torch.Tensor.long, freed])
@pytest.mark.parametrize("side", ["average", "weight"])
def test_copy_to_names_a_bad_tensor_and_writes_nothing(spoil, side):
    run = Run()
    if side == "average":
        run.ema.shadow["head.bias"] = spoil(run.ema.shadow["head.bias"])
    else:
        run.model.head.bias = nn.Parameter(spoil(run.model.head.bias.detach()), requires_grad=False)
    with pytest.raises((TypeError, ValueError), match=r"head\.bias"):
        run.ema.copy_to(run.model)
    assert frozen(run.model.body.weight) == run.live["body.weight"]


def test_a_state_that_shares_memory_with_the_shadow_loads():
    run = Run()
    shadow = run.ema.shadow
    crossed = shadow | {"body.bias": shadow["head.bias"], "head.bias": shadow["body.bias"]}
    crossed["head.weight"] = shadow["head.weight"].T
    expected = frozen(crossed)
    run.ema.load_state_dict({"shadow": crossed})
    assert frozen(shadow) == expected


class MemoryFor(TorchDispatchMode):
    """Allows this many operations that allocate, and refuses all later ones."""

    def __init__(self, allocations):
        super().__init__()
        self.left = allocations

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(name in function.__name__ for name in ("_to_copy", "clone", "empty")):
            self.left -= 1
            if self.left < 0:
                raise torch.OutOfMemoryError
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("allocations", range(6))
def test_a_swap_without_enough_memory_changes_nothing(allocations):
    run = Run()
    with pytest.raises(torch.OutOfMemoryError), MemoryFor(allocations), run.ema.swapped():
        pass
    run.assert_live()


def test_a_load_and_a_copy_need_no_memory():
    run, state = Run(update_every=2), later_state()
    with MemoryFor(0):
        run.ema.load_state_dict(state)
        run.ema.copy_to(run.model)
    assert run.weights() == frozen(state["shadow"])


CHANGES = {
    "head.weight": lambda model: setattr(model.head, "weight", nn.Parameter(model.head.weight.detach().clone())),
    "head.gate": lambda model: model.head.register_parameter("gate", nn.Parameter(torch.ones(1))),
    "head.adapter.weight": lambda model: model.head.add_module("adapter", nn.Linear(3, 3)),
    "unexpected: head.weight": lambda model: model.load_state_dict(model.state_dict(), assign=True),
    "body.weight_g": lambda model: nn.utils.weight_norm(model.body),
    "body.parametrizations.weight": lambda model: parametrizations.weight_norm(model.body),
    "body.weight_orig": lambda model: prune.l1_unstructured(model.body, "weight", 0.5),
    "missing: head.bias": lambda model: setattr(model.head, "bias", None),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_of_the_model_is_refused_by_name(name):
    run = Run(tied=True)
    optimizer = ak.AdamW(run.model.parameters(), ema=run.ema)
    for p in run.model.parameters():
        p.grad = torch.ones_like(p)
    optimizer.step()
    CHANGES[name](run.model)
    before = run.weights(), run.state()
    with pytest.raises(ValueError, match=f"model has changed.*{name}"):
        optimizer.step()
    optimizer.ema = None
    for call in (run.ema.update, lambda: plain_block(run), lambda: run.ema.copy_to(run.model)):
        with pytest.raises(ValueError, match=f"model has changed.*{name}"):
            call()
    assert (run.weights(), run.state()) == before


def test_a_weight_that_is_tied_later_is_swapped_and_returns():
    run = Run()
    run.model.head.weight = run.model.body.weight
    run.live = run.weights()
    with run.ema.swapped():
        assert torch.equal(run.model.body.weight, run.ema.shadow["head.weight"])
    run.assert_live()


def test_a_tensor_that_was_resized_in_place_is_refused_by_name():
    run = Run()
    run.ema.update()
    run.model.head.bias.data = torch.ones(5)
    with pytest.raises(ValueError, match=r"head\.bias \(5,\)"):
        run.ema.update()


def test_assigned_tensors_are_followed_and_the_pairs_are_kept_until_then():
    run = Run()
    pairs, start = run.ema._pairs(), run.ema.shadow["head.bias"].double()
    plain_block(run)
    assert run.ema._pairs() is pairs
    run.model.load_state_dict({name: t * 0 for name, t in run.model.state_dict().items()}, assign=True)
    run.ema.update()
    assert_close(run.ema.shadow["head.bias"], start / 2)


@pytest.mark.parametrize("fused", [False, True])
def test_an_averaged_buffer_passes_over_values_that_are_not_finite(any_backend, fused):
    run = Run(buffers="average", backend=any_backend)
    step = ak.AdamW(run.model.parameters(), ema=run.ema).step if fused else run.ema.update
    run.model.scale.copy_(torch.tensor([math.inf, math.nan, 3.0]))
    step()
    assert run.ema.shadow["scale"].tolist() == [1, 1, 2]
    run.model.scale.fill_(5)
    run.ema.shadow["scale"][0] = math.nan  # as in a checkpoint of a run that has met a bad batch
    step()
    assert run.ema.shadow["scale"].tolist() == [5, 3, 3.5]
