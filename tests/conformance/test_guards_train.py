"""A guard must not stall the run that it guards, and a run that stalls must say so."""

import copy
import io
import json
import math
import pickle
import random
import warnings
from pathlib import Path

import pytest
import torch
from optimizer_support import Linear, holding
from torch import nn

import agron_kernels as ak

STORED = Path(__file__).parents[1] / "data" / "formats" / "guards_v1.pt"


def factors(clip, norms):
    return [clip(torch.tensor([norm], dtype=torch.float64)).item() for norm in norms]


def skips(skip, norms):
    return [bool(skip(torch.tensor(float(norm)))) for norm in norms]


def near_one(count):
    rng = random.Random(count)
    return [rng.gauss(1, 0.05) for _ in range(count)]


def lora_loss(**guards):
    """A rank-4 adapter with B = 0 under a warm-up of the rate, where the gradient of A grows from nothing."""
    torch.manual_seed(0)
    change = torch.randn(32, 4) @ torch.randn(4, 32) / 11
    a, b = params = holding(torch.randn(4, 32) / 32**0.5, torch.zeros(32, 4))
    optimizer = ak.AdamW(params, 3e-3, **guards)
    schedule, losses = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=100), []
    for _ in range(1500):
        x = torch.randn(64, 32)
        losses.append((x @ (b @ a - change).T + 0.05 * torch.randn(64, 32)).square().mean())
        losses[-1].backward()
        optimizer.step(), optimizer.zero_grad(), schedule.step()
    return torch.stack(losses[-100:]).mean().item()


def test_lora_learns_as_without_guards():
    assert lora_loss(clip=ak.AdaGC(), skip=ak.SpikeSkip()) < 1.02 * (plain := lora_loss()) and plain < 0.003


@pytest.mark.parametrize(("silent", "first"), [(0, 1e-12), (500, 1e-12), (0, 1e-37), (0, 1e6)])
def test_adagc_forgets_the_first_gradient_whenever_that_comes(silent, first):
    clip = ak.AdaGC()
    found = [clip(torch.tensor([1.0, norm]))[1].item() for norm in [0] * silent + [first] + [1] * 600]
    assert min(found) == 1 and clip(torch.tensor([1, 100.0]))[1] < 0.011


@pytest.mark.parametrize("rise", [3, 100, 1e30])
def test_adagc_accepts_a_lasting_rise_of_any_size(rise):
    assert factors(ak.AdaGC(), [1] * 200 + [rise] * 400)[-1] == 1


def test_adagc_clips_a_spike_and_the_next():
    found = factors(ak.AdaGC(), [1] * 200 + [100, 1, 100])[-3:]
    assert found == pytest.approx([0.0105, 1, 0.0115], rel=0.01)


@pytest.mark.parametrize(("period", "tiny", "least"), [(10, 1, 0.98), (2, 1, 0.6), (4, 3, 0.2)])
def test_tiny_norms_between_the_usual_ones_do_not_sink_a_level(period, tiny, least):
    norms = [1e-6 if i % period < tiny else 1 for i in range(3000)]
    assert min(factors(ak.AdaGC(), norms)[-100:]) > least


def in_optimizer(model, groups, clip):
    optimizer = ak.SGD(groups, 1.0, clip=clip)
    return optimizer, lambda *grads: (model(*grads).backward(), optimizer.step(), optimizer.zero_grad())


def in_train_step(model, groups, clip):
    step = ak.TrainStep(model, torch.optim.SGD(groups, 1.0), clip=clip)
    return step, step


@pytest.mark.parametrize("make", [in_optimizer, in_train_step])
def test_a_level_stays_with_its_tensor(make):
    def levels(guard):
        return json.loads(guard.state_dict()["levels"])

    first, second, late = (model := Linear(*torch.zeros(3, 1))).weights
    owner, step = make(model, [{"params": [first]}, {"params": [second]}], ak.AdaGC(warmup_steps=1))
    groups, grads = getattr(owner, "optimizer", owner).param_groups, torch.tensor([[1.0], [2.0**-10], [64.0]])
    late.requires_grad_(False), step(*grads)
    owner.load_state_dict(copy.deepcopy(owner.state_dict()))
    twin = pickle.loads(pickle.dumps(owner))
    groups[0]["params"].append(late.requires_grad_())
    assert levels(owner.clip) == [1, 0, 2**-10]
    step(*grads)
    assert levels(owner.clip) == [1, 64, 2**-10] and late.item() == -64
    del groups[0]["params"][0]
    assert levels(owner.clip) == [64, 2**-10]
    getattr(twin, "optimizer", twin).param_groups.reverse()
    assert levels(twin.clip) == [2**-10, 1]


def test_one_adagc_serves_one_optimizer_at_a_time():
    clip, params = ak.AdaGC(warmup_steps=0), holding(torch.zeros(1), torch.zeros(1))
    first = ak.SGD(params[:1], 1.0, clip=clip)
    sum(params).backward(), first.step()
    successor = ak.SGD(list(params)[::-1], 1.0, clip=clip)
    assert json.loads(successor.clip.state_dict()["levels"]) == [0, 1]
    other = ak.SGD(params[1:], 1.0, clip=clip)
    with pytest.raises(ValueError, match="one AdaGC for two optimizers"):
        first.step()
    other.step()
    assert torch.cat(list(params)).tolist() == [-1, -1]


def test_the_first_step_may_run_under_inference_mode(any_backend):
    params = holding(torch.zeros(2))
    options = {"clip": ak.AdaGC(), "skip": ak.SpikeSkip(), "backend": any_backend}
    optimizer, accumulator = ak.SGD(params, 1.0, **options), ak.GradAccumulator(params, 1, backend=any_backend)
    optimizer.noise_std = 1e-9
    for is_first in (True, False):
        params[0].grad = torch.ones(2)
        with torch.inference_mode(is_first):
            accumulator.add(), accumulator.flush(), optimizer.step()
    assert params[0].tolist() == pytest.approx([-2, -2])


@pytest.mark.parametrize("spikes", [{0: 1000, 50: 100}, {0: 1e30, 1: 5}, {i: 10.0 ** (9 - i) for i in range(9)}])
def test_one_spike_hides_no_other(spikes):
    norms = [spikes.get(i - 200, norm) for i, norm in enumerate(near_one(400))]
    assert [i - 200 for i, skipped in enumerate(skips(ak.SpikeSkip(), norms)) if skipped] == list(spikes)


@pytest.mark.parametrize(
    "later",
    [[30.0] * 100, [1e20] * 100, [1.05**i for i in range(300)], ([1e-6] * 9 + [1]) * 30, ([0] * 99 + [1]) * 5],
    ids=["30-fold", "1e20-fold", "growing", "mostly tiny", "mostly zero"],
)
def test_spike_skip_accepts_what_lasts_or_recurs(later):
    norms = [a * b for a, b in zip(later, near_one(len(later)), strict=True)]
    assert not any(skips(ak.SpikeSkip(), near_one(200) + norms)[250:])


@pytest.mark.parametrize("form", ["state", "pickle"])
def test_guards_that_an_earlier_release_left_stalled_or_blind_recover(form):
    """The first level had sunk to 1e-12, the second is 2, and the window holds a spike of 1000."""
    stored, clip, skip = torch.load(STORED, weights_only=True), ak.AdaGC(), ak.SpikeSkip()
    if form == "state":
        clip.load_state_dict(stored["clip"]), skip.load_state_dict(stored["skip"])
    else:
        clip, skip = torch.load(io.BytesIO(stored["pickled guards"].numpy().tobytes()), weights_only=False)
    assert (clip.state_dict(), skip.state_dict()) == (stored["clip"], stored["skip"])
    assert skips(skip, [1, 100]) == [False, True]
    assert clip(torch.tensor([1, 200.0, 5]))[1:].tolist() == pytest.approx([0.0105, 1])
    assert [clip(torch.tensor([1, 2.0, 5])) for _ in range(400)][-1].tolist() == [1, 1, 1]


def test_version_2_of_adagcs_state_has_a_warm_up_for_each_tensor():
    state, clip = {"version": 2, "levels": "[1.0, 1.0, 0.0]", "steps": "[100, 99, 0]"}, ak.AdaGC()
    clip.load_state_dict(state)
    assert clip.state_dict() == state and clip(torch.full((3,), 10.5)).tolist() == pytest.approx([0.1, 1, 1])


class Root(nn.Module):
    """Its loss is finite, and at an input of 0 the gradient of `root` is not."""

    def __init__(self):
        super().__init__()
        self.root, self.other = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))

    def forward(self, x):
        return (self.root * x).sqrt().sum() + self.other.sum()


def loops(backend):
    def plain(model, **options):
        optimizer = ak.SGD(model.named_parameters(), backend=backend, **options)
        return lambda x: (model(x).backward(), optimizer.step(), optimizer.zero_grad())

    def under(kind, **options):
        return lambda model: ak.TrainStep(model, kind(model.parameters()), backend=backend, **options)

    scaled = under(ak.SGD, accumulate=4, loss_scale=8.0)
    return {"optimizer": plain, "fused": under(ak.SGD), "stock": under(torch.optim.SGD), "scaled": scaled}


@pytest.mark.parametrize("loop", loops(None))
def test_a_run_that_skips_every_step_names_the_parameter_once(loop, any_backend):
    step = loops(any_backend)[loop](Root())
    with pytest.warns(UserWarning, match="steps keep being skipped.*gradient of root is not finite") as caught:
        for _ in range(100):
            step(0.0)
    assert len(caught) == 1


def test_a_guard_that_skips_every_step_is_reported_and_a_rare_skip_is_not():
    step = loops(None)["optimizer"](Root())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for i in range(400):
            step(float(i > 20 and i % 50 > 0))
    step = loops(None)["optimizer"](Root(), skip=lambda norm: not math.isnan(norm))
    with pytest.warns(UserWarning, match="skip or clip objects"):
        for _ in range(100):
            step(1.0)
