"""Where a TrainStep finds its loss, and what it does with bad input."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint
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
def test_an_optimizer_of_another_model_is_refused(accumulate):
    step = ak.TrainStep(Dot(), torch.optim.SGD(Dot().parameters()), accumulate=accumulate)
    with pytest.raises(ValueError, match="another model"):
        for _ in range(accumulate):
            step(1.0)


def test_a_window_that_reaches_no_parameter_is_skipped_with_a_warning():
    step = descent(Dot(), loss_fn=lambda _: torch.ones((), requires_grad=True))
    with pytest.warns(UserWarning, match="skipped a step"):
        assert not step().stepped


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
    step = descent(model)
    with pytest.raises((error, AttributeError), match=name):
        setattr(step, name, value)
        step(1.0)
    assert model.w.item() == 0


def test_a_generator_goes_with_the_noise():
    model, generator = Dot(), torch.Generator()
    for own, theirs in itertools.permutations([{"noise_std": 0.1}, {"generator": generator}]):
        with pytest.raises(ValueError, match="generator must be given where noise_std is set"):
            ak.TrainStep(model, ak.SGD(model.parameters(), **theirs), **own)


def test_autocast_around_the_whole_loop_sees_each_step():
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(layer.weight)
    step = ak.TrainStep(layer, torch.optim.SGD(layer.parameters(), 0.25))
    with torch.autocast("cpu"):
        assert [float(step(torch.ones(1, 1)).loss) for _ in range(3)] == [1, 0.75, 0.5]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_tiny_gradient_moves_a_float16_weight_or_is_refused(accumulate, any_backend):
    model = Dot(dtype=torch.float16)
    options = {"loss_fn": lambda m: m.w.float().sum() * 1e-8, "accumulate": accumulate, "loss_scale": 65536}
    with pytest.raises(ValueError, match="no effect on float16 weights"):
        descent(model, **options)
    step = ak.TrainStep(model, ak.SGD(model.parameters(), 1e4, backend=any_backend), backend=any_backend, **options)
    with step.optimizer.register_step_pre_hook(lambda *_: None), pytest.raises(ValueError, match="pre-hook"):
        step()
    assert [step() for _ in range(accumulate)][-1].stepped and model.w.item() == pytest.approx(-1e-4, rel=2e-3)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("kind", [ak.SGD, torch.optim.SGD])
def test_parameters_outside_the_optimizer_get_their_unscaled_gradient(kind, accumulate, any_backend):
    """One is in the model and unfrozen later, one has a sparse gradient, and one belongs to the loss."""
    model, of_loss = torch.nn.ModuleList([Dot(), Dot(), torch.nn.Embedding(2, 1, sparse=True)]), Dot()
    options = {"accumulate": accumulate, "loss_scale": 1024, "backend": any_backend}

    def loss_fn(model, g):
        return model[0](g) + model[1](g) + g * model[2](torch.tensor([1])).sum() + of_loss(g)

    step = ak.TrainStep(model, kind(model[0].parameters(), 1.0), loss_fn=loss_fn, **options)
    model[1].requires_grad_(False)
    step(1.0)
    model[1].requires_grad_(True)
    assert [step(g).overflow for g in (2.0, math.inf, 4.0)] == [False, True, False]
    assert [model[1].w.grad.item(), of_loss.w.grad.item(), model[2].weight.grad.to_dense()[1].item()] == [6, 7, 7]


def test_a_leaf_that_joins_the_loss_late_gets_its_unscaled_gradient():
    model, late, plain = Dot(), Dot(), torch.zeros((), requires_grad=True)

    def loss_fn(model, g):
        return model(g) + (late(g) + g * plain if g > 1 else 0)

    step = ak.TrainStep(model, ak.SGD(model.parameters(), 1.0), loss_fn=loss_fn, loss_scale=1024)
    step(1.0), step(2.0), step(3.0)
    assert late.w.grad.item() == plain.grad.item() == 5


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")  # in the outer forward, under no_grad
def test_a_leaf_inside_reentrant_checkpoints_gets_its_unscaled_gradient(accumulate):
    model, outer, inner = Dot(), Dot(), Dot()

    def block(x, g):
        return checkpoint(lambda y: y + inner(g), x + outer(g), use_reentrant=True) + inner(g), None

    def loss_fn(model, g):
        return checkpoint(block, model(g), g, use_reentrant=True)[0] + outer(g)

    optimizer = ak.SGD(model.parameters(), accumulate)
    step = ak.TrainStep(model, optimizer, loss_fn=loss_fn, accumulate=accumulate, loss_scale=1024)
    assert [step(g).overflow for g in (2.0, math.inf, 3.0)] == [False, True, False]
    assert [model.w.item(), outer.w.grad.item(), inner.w.grad.item()] == [-5, 10, 10]


def test_a_checkpoint_of_another_library_may_pass_keywords():
    class Checkpoint(torch.autograd.Function):
        @staticmethod
        def forward(ctx, function, x):
            ctx.run_function, ctx.x = function, x.detach().requires_grad_()
            return function(x=x)

        @staticmethod
        @torch.enable_grad()
        def backward(ctx, gradient):
            ctx.run_function(x=ctx.x).backward(gradient)
            return None, ctx.x.grad

    model, other = Dot(), Dot()
    descent(model, loss_fn=lambda m: Checkpoint.apply(lambda x: x + other(3.0), m(2.0)), loss_scale=1024)()
    assert [model.w.item(), other.w.grad.item()] == [-2, 3]


def test_a_post_hook_never_finds_a_scaled_gradient():
    optimizer, seen = ak.SGD((model := Dot()).parameters(), 1.0), []
    optimizer.register_step_post_hook(lambda *_: seen.append(model.w.grad))
    ak.TrainStep(model, optimizer, loss_scale=1024)(3.0)
    assert seen == [None] and model.w.item() == -3
