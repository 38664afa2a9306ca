"""SAM, Lookahead, SWA and the schedule of the weight decay."""

import copy
import math

import pytest
import torch
from algorithm_support import StartAt, TinyLM, batches, flat, sgd, through_a_file
from faults import each_interrupt, frozen
from torch import nn

from agron_kernels import algorithms
from agron_kernels.algorithms import SAM, SWA, AlgorithmContext, Lookahead, fit


class Bowl(nn.Module):
    """Its gradient is its weight. It notes where it was called."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        edges = torch.tensor([0.0, -0.0, torch.finfo(dtype).tiny / 4, 1e-3])
        self.weight, self.seen = nn.Parameter(torch.cat([edges, torch.linspace(-2, 3, 60)]).to(dtype)), []
        self.frozen = nn.Parameter(torch.ones(2, dtype=torch.int8), requires_grad=False)

    def forward(self, gains=(1.0, 1.0)):
        self.seen.append(self.weight.detach().clone())
        return {"loss": gains[len(self.seen) - 1] * self.weight.float().square().sum() / 2}


@pytest.mark.parametrize("adaptive", [False, True])
def test_sam_takes_the_gradient_uphill_and_puts_the_weights_back_bit_for_bit(any_backend, dtype, adaptive):
    model = Bowl(dtype)
    before, start = frozen(model.state_dict()), model.weight.detach().double()
    SAM(2.0, adaptive, backend=any_backend).train_step(AlgorithmContext(model), {})
    nearby = start + 2.0 * start / start.norm() * (start.abs() if adaptive else 1)
    assert (model.weight.grad - nearby).abs().max() <= 2 * torch.finfo(dtype).eps * nearby.abs().max()
    assert frozen(model.state_dict()) == before


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sam_moves_16_bit_weights_whose_shares_are_far_below_their_spacing(any_backend, dtype, adaptive):
    model, rho = Bowl(dtype), 32 * torch.finfo(dtype).eps  # a sixteenth of the spacing above 1, for each weight
    model.weight = nn.Parameter(torch.tensor([1, -1], dtype=dtype).repeat(2**17))
    random = torch.get_rng_state()
    SAM(rho, adaptive, backend=any_backend).train_step(AlgorithmContext(model), {})
    start, nearby = (weight.double() for weight in model.seen)
    assert (nearby - start) @ start / start.norm() == pytest.approx(rho, rel=0.03)
    assert (nearby - start).abs().max() == torch.finfo(dtype).eps and torch.equal(random, torch.get_rng_state())


@pytest.mark.parametrize("gain", [math.inf, math.nan])
def test_sam_does_not_move_along_a_non_finite_gradient(gain, dtype):
    model = Bowl(dtype)
    SAM().train_step(AlgorithmContext(model), {"gains": (gain, gain)})
    assert torch.equal(*model.seen) and not model.weight.grad.isfinite().any()


def test_sam_puts_the_weights_back_after_an_error_in_its_second_pass():
    model = Bowl()
    with pytest.raises(IndexError):
        SAM().train_step(AlgorithmContext(model), {"gains": (1.0,)})
    assert not torch.equal(*model.seen) and frozen(model.state_dict()) == frozen(Bowl().state_dict())


def test_sam_puts_the_weights_back_after_an_interrupt_at_any_of_its_lines():
    def step(model):
        SAM().train_step(AlgorithmContext(model), {})

    models = list(each_interrupt(Bowl, step, tuple(algorithms.__path__)))
    assert any(len(model.seen) == 2 for model in models)
    assert all(frozen(model.state_dict()) == frozen(Bowl().state_dict()) for model in models)


def test_sam_under_autocast_sees_the_moved_weights():
    model, truth, (batch,) = TinyLM(), TinyLM(), batches(1)
    model.embed.requires_grad_(False), truth.embed.requires_grad_(False)
    expected = SAM(1.0).train_step(AlgorithmContext(truth), batch)
    with torch.autocast("cpu", torch.bfloat16):
        found, after = SAM(1.0).train_step(AlgorithmContext(model), batch), model(**batch)["loss"]
    assert [found.item(), after.item()] == pytest.approx([expected.item(), truth(**batch)["loss"].item()], rel=0.01)


def test_sam_takes_sparse_gradients():
    sparse, dense, (batch,) = TinyLM(), TinyLM(), batches(1)
    sparse.embed.sparse = True
    for model in (sparse, dense):
        SAM(1.0).train_step(AlgorithmContext(model), batch)
    torch.testing.assert_close(sparse.embed.weight.grad.to_dense(), dense.embed.weight.grad)


def test_sam_takes_only_the_keywords_of_the_runs_other_algorithms():
    sam = SAM(k=3)
    with pytest.raises(TypeError, match="has a setting k"):
        sam.on_train_begin(AlgorithmContext(extra={"algorithms": [sam]}))
    sam.on_train_begin(AlgorithmContext(extra={"algorithms": [sam, Lookahead(k=3)]}))


def follow(algorithm, model, values, first_step=0):
    """Each value stands for the weights after an optimizer step."""
    algorithm.on_train_begin(AlgorithmContext(model, step=first_step))
    for step, value in enumerate(values, first_step):
        model.weight.data.copy_(value)
        algorithm.on_step_end(AlgorithmContext(model, step=step), None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_swa_of_16_bit_weights_is_float32(any_backend, dtype):
    model, values = Bowl(dtype), (3e4 + 1e3 * torch.randn(12, 64)).to(dtype)  # In float16 their sum overflows.
    follow(swa := SWA(3, 2, backend=any_backend), model, values)
    kept, truth = swa.state_dict()["weights"]["weight"], values[4::2].double().mean(0)
    assert kept.dtype is torch.float32 and (kept - truth).abs().max() < 1e-6 * truth.max()
    assert swa.apply_average(other := Bowl(dtype)) and torch.equal(other.weight, kept.to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_lookahead_of_16_bit_weights_adds_up_moves_that_each_round_away(any_backend, dtype):
    model, gap = Bowl(dtype), torch.finfo(dtype).eps
    nn.init.ones_(model.weight)
    follow(lookahead := Lookahead(1, 0.25, backend=any_backend), model, [torch.tensor(1 + gap)] * 4)
    slow = lookahead.state_dict()["weights"]["weight"]
    assert (slow.double() - (1 + gap * (1 - 0.75**4))).abs().max() < 1e-6 and (model.weight == 1 + gap).all()


def test_swa_applies_nothing_before_its_first_step():
    follow(swa := SWA(5, 1), model := Bowl(), torch.ones(5))
    assert not swa.apply_average(other := Bowl()) and not torch.equal(other.weight, model.weight)


@pytest.mark.parametrize("is_resumed", [False, True], ids=["from step 0", "from Agron's empty state"])
def test_a_later_run_starts_afresh_as_in_agron(is_resumed):
    for algorithm, expected in [(SWA(0, 1), 4.0), (Lookahead(1), 6.0)]:
        follow(algorithm, model := Bowl(), torch.ones(3))
        if is_resumed:
            algorithm.load_state_dict({})
        nn.init.constant_(model.weight, 8.0)
        follow(algorithm, model, [torch.tensor(4.0)], first_step=3 if is_resumed else 0)
        assert (algorithm.state_dict()["weights"]["weight"] == expected).all()


@pytest.mark.parametrize(("algorithm", "expected"), [(SWA(0, 1), 3.0), (Lookahead(1), 4.0)])
def test_version_1_of_the_state_loads_and_continues(algorithm, expected):
    saved = {"version": 1, "weights": {"weight": torch.full((1, 1), 2.0)}, "count": 3}
    algorithm.load_state_dict(saved)
    assert frozen(through_a_file(algorithm.state_dict())) == frozen(saved)
    follow(algorithm, nn.Linear(1, 1, bias=False), [torch.tensor(6.0)], first_step=3)
    assert algorithm.state_dict()["weights"]["weight"] == expected and saved["weights"]["weight"] == 2


def test_a_loaded_mean_applies_without_a_run_and_only_to_a_model_that_it_fits():
    fit(model := TinyLM(), sgd(model), batches(3), [first := SWA(0, 1)], max_steps=3)
    (swa := SWA()).load_state_dict(through_a_file(first.state_dict()))
    assert first.apply_average(model) and swa.apply_average(other := TinyLM(1))
    assert torch.equal(flat(other.parameters()), flat(model.parameters()))
    before = copy.deepcopy(stranger := Bowl())
    for refused in (lambda: swa.apply_average(stranger), lambda: swa.on_train_begin(AlgorithmContext(stranger))):
        with pytest.raises(ValueError, match="does not fit"):
            refused()
    assert frozen(stranger.state_dict()) == frozen(before.state_dict())


def test_the_weight_decay_runs_from_start_to_end_in_every_group():
    model, schedule, seen = TinyLM(), algorithms.WeightDecaySchedule(0.4, 0.0), []
    optimizer = torch.optim.SGD([{"params": part.parameters()} for part in model.children()])
    optimizer.register_step_pre_hook(lambda own, *_: seen.extend(group["weight_decay"] for group in own.param_groups))
    fit(model, optimizer, batches(3), [schedule], max_steps=3)
    assert seen == [0.4, 0.4, 0.2, 0.2, 0.0, 0.0]
    with pytest.raises(ValueError, match="Rprop has no weight_decay"):
        fit(model, torch.optim.Rprop(model.parameters()), batches(1), [schedule], max_steps=1)


@pytest.mark.parametrize("make", [lambda: SWA(0, 1), lambda: Lookahead(3)])
def test_a_run_in_two_parts_keeps_its_slow_weights(make):
    def state_after(*parts):
        model, algorithm = TinyLM(), make()
        for start, end in parts:
            fit(model, sgd(model), batches(4)[start:], [StartAt(start), algorithm], max_steps=end)
        return frozen(algorithm.state_dict())

    assert state_after((0, 2), (2, 4)) == state_after((0, 4))


def test_sam_adds_to_the_gradient_that_a_vetoed_step_has_left():
    class Square(nn.Linear):
        def forward(self, sign):
            return {"loss": sign * self.weight.square().sum()}

    model = Square(1, 1, bias=False)
    nn.init.ones_(model.weight)
    for sign in (1, -1):
        SAM(rho=0.5).train_step(AlgorithmContext(model), {"sign": sign})
    assert model.weight.item() == 1 and model.weight.grad.item() == pytest.approx(2 * 1.5 - 2 * 0.5)
