"""A bad micro-batch leaves the model's buffers as they were, whatever they are called and however they are written."""

import contextlib
import copy
import math

import devices
import pytest
import torch
from torch import nn
from train_step_support import assert_identical

import agron_kernels as ak
from agron_kernels.train_step import _buffers


class Centring(nn.Module):
    """Subtracts a running mean, which it keeps in one of several ways."""

    def __init__(self, how):
        super().__init__()
        self.how = how
        if how != "registered late":
            self.register_buffer("centre", None if how == "None" else torch.zeros(4), persistent=how != "a cache")
        if how == "with a view":
            self.register_buffer("start", self.centre[:2])

    def forward(self, x):
        mean = x.detach().mean(0)
        if getattr(self, "centre", None) is None:
            self.register_buffer("centre", mean)
        elif self.how == "assigned":
            self.centre = self.centre.lerp(mean, 0.1)
        elif self.how == "data":
            self.centre.data = self.centre.lerp(mean, 0.1)
        else:
            self.centre.data.lerp_(mean, 0.1)
        return x - self.centre


def fake_quantize(**options):
    return torch.ao.quantization.FakeQuantize(**options)


def per_channel():
    observer = torch.ao.quantization.MovingAveragePerChannelMinMaxObserver
    return fake_quantize(observer=observer, ch_axis=1, qscheme=torch.per_channel_symmetric)


WAYS = ["in place", "assigned", "data", "None", "registered late", "a cache", "with a view"]
LAYERS = {how: lambda how=how: Centring(how) for how in WAYS}
LAYERS |= {"BatchNorm": lambda: nn.BatchNorm1d(4), "lazy": lambda: nn.LazyBatchNorm1d(affine=False)}
if not devices.IS_PRETEND:  # PyTorch's observers do not run there.
    LAYERS |= {"FakeQuantize": fake_quantize, "per channel": per_channel}


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)] if devices.HAS_GPU else ["cpu"])
def _on_each_device(request):
    with devices.gpu_by_default() if request.param == "gpu" else contextlib.nullcontext():
        yield


def buffers(model):
    return {name: t.clone() for name, t in model.named_buffers()}


def loss_fn(model, x):
    return model(x).pow(3).mean()


def step_of(model, **options):
    return ak.TrainStep(model, ak.SGD(model.parameters(), 0.01), loss_fn=loss_fn, **options)


def attempt(step, x):
    """An observer may raise on a NaN, after it has taken it in."""
    try:
        return step(x)
    except (AssertionError, RuntimeError):
        return None


@pytest.mark.filterwarnings("ignore:must run observer", "ignore::DeprecationWarning")
@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"accumulate": 2, "loss_scale": 8.0}], ids=str)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.usefixtures("_on_each_device")
def test_a_run_with_bad_batches_equals_one_without(layer, bad, options):
    models = [nn.Sequential(LAYERS[layer](), nn.Linear(4, 2)) for _ in range(2)]
    models[1][1].load_state_dict(models[0][1].state_dict())
    troubled, calm = (step_of(model, **options) for model in models)
    for _ in range(2):
        attempt(troubled, torch.full((5, 4), bad)), troubled.flush()
        x = torch.randn(5, 4)
        for step in (troubled, calm):
            assert step(x).stepped or step.flush().stepped
    assert_identical(buffers(models[0]), buffers(models[1]))
    assert_identical(*(dict(model.state_dict()) for model in models))


@pytest.mark.parametrize("options", [{"skip": lambda norm: norm > 1e3}, {"loss_scale": 1e30, "accumulate": 2}])
def test_a_finite_batch_that_is_dropped_leaves_no_trace(options):
    model = nn.Sequential(Centring("in place"), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    model.register_forward_hook(lambda _, inputs, output: output * inputs[0].mean())
    before, result = buffers(model), step_of(model, **options)(1e4 * torch.rand(5, 4))
    assert result.loss.isfinite() and not result.stepped
    assert_identical(buffers(model), before)


def test_caches_masks_and_the_batch_are_left_alone():
    class Caching(nn.Linear):
        def forward(self, x):
            self.length = len(x)
            self.register_buffer("mask", torch.full((len(x), len(x)), -math.inf).triu(1), persistent=False)
            self.frequencies.fill_(len(x))
            self.last = x[0]
            return super().forward(x)

    model, x = Caching(4, 2), torch.full((5, 4), math.nan)
    model.register_buffer("frequencies", torch.zeros(3), persistent=False)
    model.register_buffer("last", torch.zeros(4))
    odd = {"sparse": torch.eye(2).to_sparse(), "expanded": torch.ones(1).expand(3), "complex": torch.ones(2) * 1j}
    odd |= {"fp8": torch.ones(2).to(torch.float8_e4m3fn), "bool": torch.ones(2) > 0, "inf": torch.full((2,), math.inf)}
    for name, value in odd.items():
        model.register_buffer(f"odd_{name}", value)
    step = step_of(model)
    assert step(torch.ones(2, 4)).stepped and model.mask[0, 1] == -math.inf
    assert step(x).overflow and x.isnan().all() and model.last.tolist() == [1] * 4
    assert len(model.mask) == model.frequencies[0] == model.length == 5
    assert model.odd_inf.isinf().all() and copy.deepcopy(step)(torch.ones(2, 4)).stepped


@pytest.mark.parametrize("how", ["in place", "data"])
@pytest.mark.parametrize("kind", ["a large buffer", "a frozen parameter"])
def test_a_running_mean_that_is_not_copied_at_first_is_found_by_its_change(kind, how, monkeypatch):
    monkeypatch.setattr(_buffers, "_MOST_FLOATS", 3)
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4), centring := Centring(how))
    if kind == "a frozen parameter":
        centring.centre = nn.Parameter(centring.centre, requires_grad=False)
    step, centre = step_of(model), centring.centre
    assert step(torch.ones(2, 4)).stepped and (before := centre.clone()).any()
    assert not step(torch.full((2, 4), math.nan)).stepped
    assert centring.centre is centre and centre.equal(before)
    assert step(torch.ones(2, 4)).stepped and [key for _, key in step._buffers._saved] == ["centre"]


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("kind", ["a large buffer", "a frozen parameter"])
def test_a_first_batch_that_spoils_what_has_no_copy_yet_raises(kind, value, monkeypatch):
    monkeypatch.setattr(_buffers, "_MOST_FLOATS", 3)
    model = nn.Sequential(centring := Centring("data"), nn.Linear(4, 4))
    if kind == "a frozen parameter":
        centring.centre = nn.Parameter(centring.centre, requires_grad=False)
    step, before = step_of(model), copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="has made 'centre' non-finite"):
        step(torch.full((2, 4), value))
    assert model[1].weight.equal(before["1.weight"])
    model.load_state_dict(before)
    assert step(torch.ones(2, 4)).stepped and centring.centre.isfinite().all()


def test_a_large_buffer_is_copied_only_if_the_forward_pass_writes_to_it(monkeypatch):
    monkeypatch.setattr(_buffers, "_MOST_FLOATS", 3)
    model = nn.Sequential(nn.Linear(4, 2))
    model.register_buffer("bank", torch.zeros(4)), model.register_buffer("frozen", torch.zeros(4))
    model.register_forward_pre_hook(lambda model, inputs: (model.bank.add_(inputs[0][0]), None)[1])
    step = step_of(model)
    step(torch.ones(1, 4)), step(torch.full((1, 4), math.nan))
    assert model.bank.tolist() == [1] * 4 and [key for _, key in step._buffers._saved] == ["bank"]
