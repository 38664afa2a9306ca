"""At their defaults, the guards cost a healthy run on real text under 2% of its loss. `-s` prints the figures."""

import copy
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

import agron_kernels as ak

pytestmark = pytest.mark.slow
TEXT = "\n".join(topics.values())


@pytest.fixture
def train_lm(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return pytest.importorskip("train_lm")


def assert_guards_cost_little(train_lm, model, tokens, lr, steps, rows):
    """AdamW with `max_norm=1` and 100 steps of warm-up. The loss is that on 32 further windows of the text."""
    batches = train_lm.random_windows(tokens, steps).flatten(1, 2)[:, :rows]
    others = train_lm.random_windows(tokens, 4).flatten(1, 2)

    def judged(model):
        with torch.no_grad():
            return sum(train_lm.our_loss(model, batch, "cross_entropy").item() for batch in others) / len(others)

    def trained(**guards):
        own = copy.deepcopy(model)
        optimizer = ak.AdamW([p for p in own.parameters() if p.requires_grad], lr, max_norm=1.0, **guards)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=100)
        for batch in batches:
            train_lm.our_loss(own, batch, "cross_entropy").backward()
            optimizer.step(), optimizer.zero_grad(), schedule.step()
        return judged(own)

    model.to(train_lm.DEVICE).eval()  # no dropout
    start, plain, guarded = judged(model), trained(), trained(clip=ak.AdaGC(), skip=ak.SpikeSkip())
    print(f"the loss falls from {start:.4f} to {plain:.4f}, and with guards to {guarded:.4f}")
    assert plain < 0.9 * start and guarded < 1.02 * plain


def test_a_small_transformer_from_scratch(train_lm):
    assert_guards_cost_little(train_lm, *train_lm.small_model(TEXT, width=64), lr=3e-3, steps=800, rows=8)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_on_a_pretrained_model(train_lm):
    peft = pytest.importorskip("peft")
    model, tokens = train_lm.pretrained_model(TEXT, "distilbert/distilgpt2")
    model = peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules=["c_attn", "c_fc", "c_proj"]), model)
    assert_guards_cost_little(train_lm, model, tokens, lr=1e-3, steps=400, rows=1)
