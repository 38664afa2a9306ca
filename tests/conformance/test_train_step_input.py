"""Where a TrainStep finds its loss, and what it does with bad input."""

import math
from types import SimpleNamespace

import pytest
import torch
from train_step_support import Dot, descent

import agron_kernels as ak


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: x[None], lambda x: {"loss": x}, lambda x: SimpleNamespace(loss=x)]
)
def test_the_loss_is_found_in_what_the_model_returns(wrap):
    model = Dot()
    model.register_forward_hook(lambda module, args, loss: wrap(loss + 3))
    result = descent(model, loss_scale=4.0)(2.0)
    assert (result.loss.item(), result.loss.requires_grad, model.w.item()) == (3, False, -2)


@pytest.mark.parametrize("loss_scale", [None, 8.0])
@pytest.mark.parametrize(
    ("spoil", "weight", "error", "message"),
    [
        (lambda loss: (loss,), 1, TypeError, "no loss in a tuple"),
        (lambda loss: {"logits": loss}, 1, TypeError, "no loss in a dict"),
        (lambda loss: loss.expand(2), 1, ValueError, "one number"),
        (torch.detach, 1, ValueError, "require grad"),
        (None, -1, ValueError, "batch_weight"),
        (None, math.nan, ValueError, "batch_weight"),
        (None, torch.ones(2), ValueError, "batch_weight"),
        (None, "1", TypeError, "batch_weight"),
    ],
)
def test_a_bad_call_keeps_the_window(spoil, weight, error, message, loss_scale):
    model = Dot()
    step = descent(model, loss_fn=lambda m, g, wrap=torch.clone: wrap(m(g)), accumulate=2, loss_scale=loss_scale)
    step(1.0)
    with pytest.raises(error, match=message):
        step(100.0, wrap=spoil, batch_weight=weight)
    assert step(3.0).stepped and model.w.item() == -2


@pytest.mark.parametrize("loss_scale", [None, 8.0])
def test_a_backward_that_fails_halfway_drops_the_window(loss_scale):
    def run_out_of_memory(_):
        raise torch.OutOfMemoryError

    def loss(model, gradient, fail=False):
        earlier = torch.zeros((), requires_grad=True) * 1  # made first, so that backward comes to it last
        if fail:
            earlier.register_hook(run_out_of_memory)
        return earlier + model(gradient)

    model = Dot()
    step = descent(model, loss_fn=loss, accumulate=2, loss_scale=loss_scale)
    step(0.0)
    with pytest.raises(torch.OutOfMemoryError):
        step(100.0, fail=True)
    step(4.0)
    step.flush()
    assert model.w.item() == -4


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_optimizer_of_another_model_is_reported(accumulate):
    step = ak.TrainStep(Dot(), torch.optim.SGD(Dot().parameters()), accumulate=accumulate)
    with pytest.warns(UserWarning, match="no parameter of the optimizer"):
        assert not any(step(1.0).stepped for _ in range(accumulate))


@pytest.mark.parametrize("name", ["max_norm", "noise_std", "ema"])
def test_an_option_set_twice_is_an_error_then_or_later(name):
    model = Dot()
    option = {name: ak.EMA(model) if name == "ema" else 1.0}
    optimizer = ak.AdamW(model.parameters(), **option)
    with pytest.raises(ValueError, match=f"{name} is set on both"):
        ak.TrainStep(model, optimizer, **option)
    step = ak.TrainStep(model, optimizer)
    setattr(step, name, option[name])
    with pytest.raises(ValueError, match=f"{name} is set on both"):
        step(1.0)
    assert model.w.item() == 0


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("model", "net", TypeError),
        ("optimizer", None, TypeError),
        ("optimizer", torch.optim.LBFGS(Dot().parameters()), TypeError),
        ("loss_fn", "mse", TypeError),
        ("accumulate", 0, ValueError),
        ("accumulate", 2.0, TypeError),
        ("max_norm", 0.0, ValueError),
        ("noise_std", -1.0, ValueError),
        ("ema", 0.999, TypeError),
        ("loss_scale", 0.0, ValueError),
        ("loss_scale", torch.amp.GradScaler("cpu"), TypeError),
        ("scheduler", 0.1, TypeError),
        ("scheduler", torch.optim.lr_scheduler.ReduceLROnPlateau(torch.optim.SGD(Dot().parameters())), TypeError),
        ("per_micro_batch", ["noise"], ValueError),
        ("per_micro_batch", True, ValueError),
        ("generator", 0, TypeError),
        ("backend", "cuda", ValueError),
    ],
)
def test_bad_arguments_are_named(name, value, error):
    model = Dot()
    with pytest.raises(error, match=name):
        ak.TrainStep(**{"model": model, "optimizer": torch.optim.SGD(model.parameters()), name: value})


def test_autocast_around_the_whole_loop_sees_each_step():
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(layer.weight)
    step = ak.TrainStep(layer, torch.optim.SGD(layer.parameters(), 0.25))
    with torch.autocast("cpu"):
        assert [float(step(torch.ones(1, 1)).loss) for _ in range(3)] == [1, 0.75, 0.5]


def test_a_loss_scale_warns_of_what_it_cannot_serve():
    layer = torch.nn.Linear(1, 1)
    with pytest.warns(UserWarning, match="bias is not in the optimizer"):
        ak.TrainStep(layer, torch.optim.SGD([layer.weight]), loss_scale=8)(torch.ones(1, 1))
    with pytest.warns(UserWarning, match="rounded to float16"):
        ak.TrainStep(layer.half(), torch.optim.SGD(layer.parameters()), loss_scale=8)(torch.ones(1, 1).half())
