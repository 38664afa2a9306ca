"""What a TrainStep computes."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from train_step_support import (
    OPTIMIZERS,
    Dot,
    PlainRun,
    Regression,
    assert_identical,
    assert_near,
    batches,
    descent,
    full_step,
    run,
    saved,
    spoilt,
)

import agron_kernels as ak

each_optimizer = pytest.mark.parametrize("kind", OPTIMIZERS)
# The three ways from backward to the optimizer: no buffer, straight into it, and looked at first.
each_route = pytest.mark.parametrize(("accumulate", "loss_scale"), [(1, None), (1, 1024.0), (3, None), (3, 1024.0)])


@each_optimizer
@each_route
def test_windows_equal_large_batches_in_plain_pytorch(kind, accumulate, loss_scale, any_backend):
    model, data = Regression(), batches(11)
    plain, step = PlainRun(model), full_step(model, kind, any_backend, accumulate=accumulate, loss_scale=loss_scale)
    norms = []
    for start in range(0, len(data), accumulate):
        window = data[start : start + accumulate]
        losses = [plain.model(*batch) for batch in window]
        results = run(step, window)
        assert_near([result.loss for result in results], losses)
        *inside, last = results if len(window) == accumulate else [*results, step.flush()]
        assert all(result[1:] == (None, False, False) for result in inside)
        assert last.stepped is True and last.overflow is False
        norms.append(plain.step(window))
        assert_near([last.grad_norm], norms[-1:])
        assert all(p.grad is None for p in model.parameters())
    assert max(norms) > step.max_norm
    plain.assert_followed_by(step)


@each_route
def test_fused_and_unfused_steps_add_the_same_noise(accumulate, loss_scale, any_backend):
    model, data = Regression(), batches(6)
    steps = []
    for kind, std in (("fused", 0.3), ("unfused", 0.3), ("unfused", 0.0)):
        options = {"noise_std": std, "generator": torch.Generator().manual_seed(1), "loss_scale": loss_scale}
        steps.append(full_step(copy.deepcopy(model), kind, any_backend, accumulate=accumulate, **options))
        run(steps[-1], data)
    fused, unfused, quiet = (step.model for step in steps)
    assert_near(fused.parameters(), unfused.parameters())
    assert (fused.first.weight - quiet.first.weight).abs().max() > 0.01


def test_noise_comes_after_clip_and_unscaling_and_is_new_each_step(any_backend):
    model = Dot(20000)
    step = descent(model, accumulate=2, max_norm=1e-3, noise_std=0.5, loss_scale=1024.0, backend=any_backend)
    draws = []
    for _ in range(2):
        model.w.data.zero_()
        step(1.0), step(1.0)
        draws.append(model.w.detach().clone())
        assert draws[-1].std().item() == pytest.approx(0.5, rel=0.03)
    assert torch.stack(draws).corrcoef()[0, 1].abs() < 0.03


@pytest.mark.parametrize("accumulate", [1, 3])
def test_options_work_alike_on_the_optimizer_and_on_the_step(accumulate, any_backend):
    model, data, outcomes = Regression(), batches(6), []
    for on_optimizer in (True, False):
        own = copy.deepcopy(model)
        ema = ak.EMA(own, 0.8, backend=any_backend)
        options = {"max_norm": 0.5, "noise_std": 0.1, "ema": ema, "generator": torch.Generator().manual_seed(1)}
        optimizer = OPTIMIZERS["fused"](own.parameters(), any_backend, **(options if on_optimizer else {}))
        rest = {} if on_optimizer else options
        run(ak.TrainStep(own, optimizer, accumulate=accumulate, backend=any_backend, **rest), data)
        outcomes.append({"model": own.state_dict(), "ema": ema.state_dict()})
        assert ema.num_updates == 6 // accumulate
    assert_identical(*outcomes)


def test_the_fused_optimizer_reads_the_float32_buffer(any_backend):
    model = Dot(dtype=torch.bfloat16)
    optimizer = ak.AdamW(model.parameters(), betas=(0.0, 0.0), backend=any_backend)
    step = ak.TrainStep(model, optimizer, accumulate=2, backend=any_backend)
    step(1.0), step(2.0**-12)
    assert optimizer.state[model.w]["exp_avg"].item() == 0.5 + 2.0**-13  # bfloat16 would make it 0.5


# Weights


@pytest.mark.parametrize("loss_scale", [None, 8.0])
@pytest.mark.parametrize("box", [int, float, torch.tensor, lambda w: torch.tensor([w], dtype=torch.float16)])
def test_a_window_is_no_mean_of_means(box, loss_scale, any_backend):
    model = Dot()
    step = descent(model, accumulate=2, loss_scale=loss_scale, backend=any_backend)
    step(4.0, batch_weight=box(1)), step(0.0, batch_weight=box(3))
    assert model.w.item() == -1


@pytest.mark.parametrize("zero", [0, torch.tensor(0)], ids=["number", "tensor"])
@pytest.mark.parametrize("options", [{}, {"loss_scale": 8.0}, {"max_norm": 9.0, "per_micro_batch": ["clip"]}], ids=str)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_weight_of_zero_hides_even_a_nan(accumulate, options, zero, any_backend):
    model = Dot()
    step = descent(model, accumulate=accumulate, backend=any_backend, **options)
    results = [step(math.nan, batch_weight=zero), step(2.0, batch_weight=5)]
    assert model.w.item() == pytest.approx(-2)
    results += [step(math.nan, batch_weight=zero), step(7.0, batch_weight=zero)]
    assert model.w.item() == pytest.approx(-2)  # like a batch of ignored tokens, such a window has gradient 0
    assert results[-1].stepped and not any(result.overflow for result in results)


def test_flush_ends_a_short_window_and_ignores_an_empty_one(any_backend):
    model = Dot()
    step = descent(model, accumulate=4, backend=any_backend)
    step(1.0), step(1.0)
    assert step.flush() == (None, 1, True, False)
    assert step.flush() == (None, None, False, False)
    assert model.w.item() == -1


def test_sixteen_bit_gradients_are_summed_in_float32(any_backend):
    model = Dot(dtype=torch.bfloat16)
    step = descent(model, accumulate=512, backend=any_backend)
    assert [step(1.0).stepped for _ in range(512)] == [False] * 511 + [True]
    assert model.w.item() == -1


# Loss scale and overflow


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("stages", [(), ("clip",)])
def test_the_clip_sees_unscaled_gradients(accumulate, stages, any_backend):
    model = Dot(2)
    step = descent(
        model, accumulate=accumulate, max_norm=1, loss_scale=1024, per_micro_batch=stages, backend=any_backend
    )
    result = [step(3.0, 4.0) for _ in range(accumulate)][-1]
    assert result.grad_norm.item() == 5
    assert model.w.tolist() == pytest.approx([-0.6, -0.8])


def test_a_dynamic_scale_rescues_what_float16_would_lose(any_backend):
    def tiny_loss(model):
        with torch.autocast(model.weight.device.type, torch.float16):
            return model(torch.ones(1, 1)).float().sum() * 2.0**-30

    model, scale = nn.Linear(1, 1, bias=False), ak.LossScale(2.0**48)
    nn.init.zeros_(model.weight)
    step = descent(model, loss_fn=tiny_loss, accumulate=2, loss_scale=scale, backend=any_backend)
    assert [step().overflow for _ in range(5)] == [True] * 3 + [False] * 2
    assert (scale.value, model.weight.item()) == (2.0**45, -(2.0**-30))


@each_optimizer
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("stages", [(), ("clip", "ema", "scheduler")])
def test_with_a_scale_an_overflowing_micro_batch_is_dropped_alone(kind, accumulate, stages, any_backend):
    options = {"accumulate": accumulate, "loss_scale": 64.0, "noise_std": 0.1, "per_micro_batch": stages}
    step = full_step(Regression(), kind, any_backend, **options)
    for batch in batches(4):
        before = saved(step)
        result = step(*spoilt(batch))
        assert result.overflow is True and result.stepped is False and not result.grad_norm.isfinite()
        assert_identical(saved(step), before)
        assert not step(*batch).overflow


@each_optimizer
@pytest.mark.parametrize("stages", [(), ("clip",)])
@pytest.mark.parametrize("bad", range(3))
def test_without_a_scale_a_bad_window_is_dropped_whole(kind, stages, bad, any_backend):
    step, data = (
        full_step(Regression(), kind, any_backend, accumulate=3, noise_std=0.1, per_micro_batch=stages),
        batches(3),
    )
    run(step, data)
    before = saved(step)
    results = run(step, [spoilt(batch) if i == bad else batch for i, batch in enumerate(data)])
    assert [(result.stepped, result.overflow) for result in results] == [(False, False), (False, False), (False, True)]
    assert_identical(saved(step), before)
    assert run(step, data)[-1].stepped


def test_finite_gradients_whose_sum_would_overflow_never_reach_the_weights(any_backend):
    model = Dot()
    step = descent(model, accumulate=2, loss_scale=1.0, backend=any_backend)
    assert step(3e38).overflow and step(3e38).overflow
    assert model.w.item() == 0


@pytest.mark.filterwarnings("ignore:steps keep being skipped")
def test_the_scale_never_reaches_zero(any_backend):
    step = descent(Dot(), loss_scale=ak.LossScale(), backend=any_backend)
    with pytest.warns(UserWarning, match="minimum loss scale"):
        assert all(step(math.inf).overflow for _ in range(200))
    assert step.loss_scale.value == 1
    assert step(2.0).stepped and step.model.w.item() == -2


# Kinds of gradient


def lookup_loss(model, rows):
    return model(torch.tensor(rows)).square().mean()


@each_route
@pytest.mark.needs_card("sparse tensors")
def test_sparse_gradients_are_unscaled_clipped_and_stay_sparse(accumulate, loss_scale, any_backend):
    model, lookups = nn.Embedding(6, 2, sparse=True), [[0, 1, 1], [4], [1, 4]][:accumulate]
    plain = nn.Embedding.from_pretrained(model.weight.detach().double(), freeze=False)
    lookup_loss(plain, [row for rows in lookups for row in rows]).backward()
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.25)
    options = {"accumulate": accumulate, "loss_scale": loss_scale, "max_norm": 0.25}
    step, layouts = descent(model, loss_fn=lookup_loss, backend=any_backend, **options), []
    step.optimizer.register_step_pre_hook(lambda *_: layouts.append(model.weight.grad.layout))
    result = [step(rows, batch_weight=len(rows)) for rows in lookups][-1]
    assert layouts == [torch.sparse_coo]
    assert_near([model.weight, result.grad_norm], [plain.weight - plain.weight.grad, norm])


@pytest.mark.parametrize("sparse_first", [True, False])
@pytest.mark.needs_card("sparse tensors")
def test_a_window_of_sparse_and_dense_gradients_keeps_each_in_its_slot(sparse_first, any_backend):
    def loss(model, sparse):
        return sum(dot.w.gather(0, torch.tensor([i]), sparse_grad=sparse).sum() for i, dot in enumerate(model))

    model = nn.ModuleList(Dot(3) for _ in range(3))
    step = descent(model, loss_fn=loss, accumulate=2, backend=any_backend)
    step(sparse_first), step(not sparse_first)
    assert torch.equal(torch.stack([dot.w for dot in model]), -torch.eye(3))


def test_noise_on_a_sparse_gradient_is_refused_before_the_step():
    model = nn.Embedding(6, 2, sparse=True)
    before = model.weight.detach().clone()
    with pytest.raises(ValueError, match="sparse"):
        descent(model, loss_fn=lookup_loss, noise_std=0.1)([0])
    assert torch.equal(model.weight, before)


@each_optimizer
@each_route
def test_unused_and_frozen_parameters_are_not_stepped(kind, accumulate, loss_scale, any_backend):
    model = Regression()
    model.unused = nn.Parameter(torch.ones(3))
    model.first.bias.requires_grad_(False)
    model.unused.grad = torch.ones(3)  # left by somebody else
    before = copy.deepcopy(model)
    run(full_step(model, kind, any_backend, accumulate=accumulate, loss_scale=loss_scale, noise_std=0.1), batches(3))
    same = [name for name, p in model.named_parameters() if torch.equal(p, before.get_parameter(name))]
    assert same == ["unused", "first.bias"]


def test_a_group_added_inside_a_window_joins_it(any_backend):
    model = nn.ModuleList([Dot(), Dot()])
    optimizer = torch.optim.SGD(model[0].parameters(), lr=1.0)
    step = ak.TrainStep(model, optimizer, loss_fn=lambda m, g: m[0](g) + m[1](g), accumulate=2, backend=any_backend)
    step(2.0)
    optimizer.add_param_group({"params": model[1].parameters()})
    step(4.0)
    assert [dot.w.item() for dot in model] == [-3, -2]


def test_float64_models_keep_their_precision():
    model = Dot(dtype=torch.float64)
    step = descent(model, accumulate=2, loss_scale=4.0)
    step(1.0), step(2.0**-40)
    assert model.w.item() == -(0.5 + 2.0**-41)


# Stages


@each_optimizer
@pytest.mark.parametrize("stages", [(), ("ema",), ("scheduler",), "ema", ("clip", "ema", "scheduler")], ids=str)
def test_each_stage_runs_once_a_micro_batch_or_once_a_window(kind, stages, any_backend):
    step = full_step(Regression(), kind, any_backend, accumulate=3, per_micro_batch=stages)
    run(step, batches(8))
    step.flush()
    assert step.ema.num_updates == (8 if "ema" in stages else 3)
    assert step.scheduler.last_epoch == (8 if "scheduler" in stages else 3)


@pytest.mark.parametrize(("stages", "mean"), [((), 1.0), (("clip",), (1 + 3 * 0.5) / 4)])
def test_a_clip_per_micro_batch_comes_before_the_weight(stages, mean, any_backend):
    model = Dot()
    step = descent(model, accumulate=2, max_norm=1.0, per_micro_batch=stages, backend=any_backend)
    norms = [step(10.0).grad_norm, step(0.5, batch_weight=3).grad_norm]
    assert norms == ([10, 0.5] if stages else [None, 2.875])
    assert model.w.item() == pytest.approx(-mean, rel=1e-6)


def test_an_ema_on_another_device_is_updated_beside_the_fused_step():
    model, updates = Dot(), []
    ema = ak.EMA(model, device="meta", warmup=lambda decay, t: updates.append(model.w.item()) or decay)
    step = ak.TrainStep(model, ak.AdamW(model.parameters(), lr=0.5), ema=ema)
    step(math.inf), step(1.0)
    assert updates == [pytest.approx(-0.5)]


def test_max_norm_may_change_between_calls():
    model = Dot()
    step = descent(model, max_norm=1.0)
    step(8.0)
    step.max_norm = torch.tensor(2.0)
    step(8.0)
    assert model.w.item() == pytest.approx(-3)


class HostReads(TorchDispatchMode):
    """Counts the reads of meta tensors, which stand for those of a GPU, and answers each with True."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            self.count += 1
            return True
        return function(*args, **(kwargs or {}))


@each_optimizer
@each_route
@pytest.mark.parametrize("stages", [(), ("clip", "ema")])
def test_a_call_makes_at_most_one_host_read(kind, accumulate, loss_scale, stages):
    options = {"accumulate": accumulate, "loss_scale": loss_scale, "noise_std": 0.1, "per_micro_batch": stages}
    step, reads = full_step(Regression().to("meta"), kind, None, **options), []
    for batch in batches(3):
        with HostReads() as mode:
            step(*(t.to("meta") for t in batch), batch_weight=torch.ones((), dtype=torch.int64, device="meta"))
        reads.append(mode.count)
    assert reads == ([0, 0, 1] if accumulate == 3 and loss_scale is None else [1, 1, 1])
