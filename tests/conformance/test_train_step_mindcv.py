"""TrainStep against recorded runs of mindcv's."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from train_step_support import Dot, descent

import agron_kernels as ak

RECORD = json.loads((Path(__file__).parents[1] / "data" / "mindcv_train_step.json").read_text())


def listed_rates(optimizer, rates):
    """For an optimizer whose own rate is 1."""
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: rates[min(i, len(rates) - 1)])


@pytest.mark.parametrize("name", RECORD["cases"])
def test_weights_and_ema_follow_each_run(name, any_backend):
    config, iterations = (RECORD["cases"][name][key] for key in ("config", "iterations"))
    inputs = {key: torch.tensor(value) for key, value in RECORD["inputs"].items()}
    model = torch.nn.Linear(3, 2)
    model.load_state_dict({key: inputs[key] for key in ("weight", "bias")})
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    ema = ak.EMA(model, config["ema_decay"], warmup="exponential", buffers="average", backend=any_backend)
    step = ak.TrainStep(
        model,
        optimizer,
        loss_fn=lambda model, x, y: F.mse_loss(model(x), y),
        accumulate=config["accumulation"],
        max_norm=config["clip_value"] if config["clip_grad"] else None,
        ema=ema,
        loss_scale=config["loss_scale"]["value"],
        scheduler=listed_rates(optimizer, config["lr"] if isinstance(config["lr"], list) else [config["lr"]]),
        per_micro_batch=("clip", "ema"),
        backend=any_backend,
    )
    steps = 0
    for x, y, expected in zip(inputs["x"], inputs["y"], iterations, strict=True):
        result = step(x, y)
        steps += result.stepped
        actual = {"loss": result.loss} | model.state_dict() | {f"ema_{key}": t for key, t in ema.shadow.items()}
        torch.testing.assert_close(actual, {key: torch.tensor(expected[key]) for key in actual}, rtol=0, atol=2e-6)
        counts = steps, ema.num_updates, step.state_dict()["window"]["count"]
        assert counts == (expected["global_step"], expected["ema_updates"], expected["accum_count"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("version", "stages"), [("2.0.0", ["scheduler"]), ("2.10.0", [])])
def test_the_learning_rate_follows_each_mindspore(version, stages, any_backend):
    model = Dot()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = listed_rates(optimizer, range(1, 13))
    step = ak.TrainStep(
        model, optimizer, accumulate=3, scheduler=scheduler, per_micro_batch=stages, backend=any_backend
    )
    for expected in RECORD["accumulation_cell_only"]["runs"][version]:
        step(1.0)
        assert model.w.item() == pytest.approx(expected, abs=2e-6)


@pytest.mark.filterwarnings("ignore:gradients overflow at the minimum")
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("trace", RECORD["dynamic_scale_cell_only"]["runs"], ids=lambda t: str(t["overflow_iters"]))
def test_the_loss_scale_follows_mindspore(trace, accumulate, any_backend):
    scale = ak.LossScale(trace["init"], trace["factor"], trace["window"])
    step = descent(Dot(), accumulate=accumulate, loss_scale=scale, backend=any_backend)
    for i, expected in enumerate(trace["scale_after"]):
        overflow = i in trace["overflow_iters"]
        assert step(math.inf if overflow else 1.0).overflow == overflow
        assert scale.value == expected
