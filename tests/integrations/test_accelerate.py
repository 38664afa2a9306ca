"""Our loss and optimizer after `accelerator.prepare`."""

import math

import pytest
import torch
from algorithms.algorithm_support import batches
from transformers_support import tiny

import agron_kernels as ak
from agron_kernels.integrations.transformers import patch_loss

accelerate = pytest.importorskip("accelerate")


@pytest.fixture(autouse=True)
def _fresh_state():
    """Accelerate keeps its precision in a global."""
    accelerate.state.AcceleratorState._reset_state(True)
    yield
    accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize("return_dict", [True, False])
def test_fuse_linear_on_a_model_that_was_prepared_for_bf16(return_dict):
    accelerator, (batch,) = accelerate.Accelerator(mixed_precision="bf16", cpu=True), batches(1)
    model, stock = patch_loss(accelerator.prepare(tiny()), fuse_linear=True), accelerator.prepare(tiny())
    outputs, truth = model(**batch, return_dict=return_dict), stock(**batch).loss
    assert (outputs.logits if return_dict else outputs[1]) is None
    (outputs[0] + truth).backward()
    torch.testing.assert_close(
        (outputs[0], model.lm_head.weight.grad), (truth, stock.lm_head.weight.grad), rtol=0.02, atol=3e-3
    )


@pytest.mark.parametrize("scaled", [False, True])
def test_the_documented_way_holds_the_scheduler_on_a_skipped_step(scaled):
    accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(2, 1)
    if scaled:  # Accelerate makes a scaler only on a GPU
        accelerator.scaler = torch.amp.GradScaler("cpu", 1024.0)
    adamw = ak.AdamW(model.parameters(), lr=1.0)
    model, optimizer, scheduler = accelerator.prepare(model, adamw, torch.optim.lr_scheduler.StepLR(adamw, 1, 0.5))
    for value in (1.0, math.inf, 1.0):
        accelerator.backward(model(torch.full((2,), value)).sum())
        optimizer.step()
        if not adamw.skipped:
            scheduler.step()
        optimizer.zero_grad()
    assert scheduler.get_last_lr() == [0.25] and model.weight.isfinite().all()


def test_the_documented_way_to_read_the_norm_change_the_limit_and_save_the_average(tmp_path):
    accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(2, 1, bias=False)
    sgd = ak.SGD(model.parameters(), lr=1.0, max_norm=1.0)
    model, optimizer = accelerator.prepare(model, sgd)
    sgd.ema, sgd.max_norm, start = ak.EMA(model, 0.5), 2.5, model.weight.detach().clone()
    accelerator.register_for_checkpointing(sgd.ema)
    accelerator.backward(model(torch.tensor([3.0, 4.0])).sum())
    optimizer.step()
    accelerator.save_state(tmp_path)
    optimizer.step()
    accelerator.load_state(tmp_path)
    assert sgd.grad_norm == 5 and sgd.ema.num_updates == 1
    torch.testing.assert_close(start - sgd.ema.shadow["weight"], torch.tensor([[0.75, 1.0]]))


@pytest.mark.parametrize("scaled", [False, True])
def test_a_setting_on_the_wrapper_is_refused_before_a_weight_moves(scaled):
    accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(2, 1, bias=False)
    accelerator.scaler = torch.amp.GradScaler("cpu", 1024.0) if scaled else None
    model, optimizer = accelerator.prepare(model, ak.SGD(model.parameters(), lr=1.0))
    optimizer.max_norm, start = 1.0, model.weight.detach().clone()
    accelerator.backward(model(torch.tensor([3.0, 4.0])).sum())
    with pytest.raises(ValueError, match="max_norm has no effect on AcceleratedOptimizer"):
        optimizer.step()
    assert model.weight.equal(start)


def test_a_train_step_follows_the_fused_optimizer_inside_the_wrapper():
    model = torch.nn.Linear(1, 1, bias=False)
    sgd, ema = ak.SGD(model.parameters(), 1.0, skip=lambda norm: norm > 10), ak.EMA(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(sgd, 0.5)
    step = ak.TrainStep(model, accelerate.Accelerator(cpu=True).prepare(sgd), ema=ema, scheduler=scheduler)
    assert [step(torch.tensor([g])).stepped for g in (1.0, 100.0, 1.0)] == [True, False, True]
    assert ema.num_updates == scheduler.last_epoch == 2
    for holder, name, value, message in ((step, "max_norm", 1.0, "hide spikes"), (sgd, "ema", ema, "on both")):
        setattr(holder, name, value)
        with pytest.raises(ValueError, match=message):
            step(torch.ones(1))


@pytest.mark.parametrize("own_step", [False, True])
def test_only_a_step_of_the_users_own_is_given_unscaled_gradients(own_step):
    accelerator, model, seen = accelerate.Accelerator(cpu=True), torch.nn.Linear(1, 1, bias=False), []
    accelerator.scaler, sgd = torch.amp.GradScaler("cpu", 8.0), ak.SGD(model.parameters(), 1.0)
    if own_step:
        sgd.step = lambda closure: (seen.append(model.weight.grad.item()), ak.SGD.step(sgd))
    else:
        model.half()  # which would be refused if its gradients had to be unscaled first
    optimizer = accelerator.prepare(sgd)
    accelerator.backward(3 * model.weight.sum())
    optimizer.step()
    assert sgd.grad_norm == 3 and seen == [3] * own_step


def test_a_prepared_scheduler_of_another_optimizer_is_refused():
    accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(1, 1)
    first, second = (ak.SGD(model.parameters(), 1.0) for _ in range(2))
    optimizer, scheduler = accelerator.prepare(first, torch.optim.lr_scheduler.ExponentialLR(first, 0.5))
    assert ak.TrainStep(model, optimizer, scheduler=scheduler)(torch.ones(1)).stepped
    with pytest.raises(ValueError, match="rates of another optimizer"):
        ak.TrainStep(model, second, scheduler=scheduler)
