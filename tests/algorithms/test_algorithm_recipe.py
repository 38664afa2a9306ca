"""All eight algorithms together on a Hugging Face Llama, against the same steps in plain PyTorch."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from algorithm_support import assert_same_weights
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from agron_kernels import algorithms

transformers = pytest.importorskip("transformers")

STEPS, WINDOW, BATCH, SIGMA = 4, 2, 2, 1e-3


def collate(samples):
    labels = pad_sequence([sample["input_ids"] for sample in samples], batch_first=True, padding_value=-100)
    positions = torch.arange(labels.shape[1]).expand_as(labels)
    return {
        "input_ids": labels.clamp(min=0),
        "labels": labels,
        "attention_mask": labels >= 0,
        "position_ids": positions,
    }


def optimise(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def noise_of(state, model, backend):
    """The values of a saved stream, step by step, as it adds them to gradients of 0."""
    noise, blank = algorithms.GradientNoise(SIGMA, backend=backend), copy.deepcopy(model)
    noise.load_state_dict(state)
    while True:
        for p in blank.parameters():
            p.grad = torch.zeros_like(p)
        noise.on_before_optimizer_step(algorithms.AlgorithmContext(blank))
        yield [p.grad for p in blank.parameters()]


def plain_pytorch(model, dataset, noise):
    optimizer, scheduler = optimise(model)
    samples, losses = iter(sorted(dataset, key=lambda sample: len(sample["input_ids"])) * 2), []
    shadow = {name: p.detach().clone() for name, p in model.named_parameters()}
    for step in range(STEPS):
        losses.append(0.0)
        for _ in range(WINDOW):
            batch = collate([next(samples) for _ in range(BATCH)])
            kept = round(batch["labels"].shape[1] * (0.5 + 0.5 * step / STEPS))
            outputs = model(**{key: value[:, :kept] for key, value in batch.items()})
            loss = (outputs.loss + 1e-2 * outputs.logits.logsumexp(-1).square().mean()) / WINDOW
            loss.backward()
            losses[-1] += loss.item()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        nn.utils.clip_grad_value_(model.parameters(), 0.02)
        for p, values in zip(model.parameters(), next(noise), strict=True):
            p.grad += values
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        decay = min(0.3, (2 + step) / (11 + step))
        shadow = {name: decay * shadow[name] + (1 - decay) * p.detach() for name, p in model.named_parameters()}
    return losses, shadow


@pytest.mark.filterwarnings("error:cannot .* activation checkpointing", "error::FutureWarning")
def test_the_recipe_is_plain_pytorch(any_backend):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=19, tie_word_embeddings=True, **sizes))
    dataset = [{"input_ids": torch.randint(19, (6 + n,))} for n in torch.randperm(12).tolist()]
    stream = {"noise": {"key": 7, "count": 0}}
    truth, layer_calls = copy.deepcopy(model), []
    losses, shadow = plain_pytorch(truth, dataset, noise_of(stream, model, any_backend))

    options = {
        "activation_checkpointing": {},
        "difficulty_curriculum": {"chunk_size": 1},
        "curriculum": {"start_ratio": 0.5},
        "gradient_accumulation": {"steps": WINDOW},
        "z_loss": {"weight": 1e-2},
        "gradient_clip": {"max_norm": 0.5, "clip_values": 0.02},
        "gradient_noise": {"sigma": SIGMA},
        "ema": {"decay": 0.3, "warmup_steps": 1},
    }
    recipe = {name: algorithms.build_algorithm(name, backend=any_backend, **kw) for name, kw in options.items()}
    recipe["gradient_noise"].load_state_dict(stream)
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: layer_calls.append(1))
    optimizer, scheduler = optimise(model)
    loading = {"batch_size": BATCH, "collate_fn": collate}
    fused = algorithms.fit(model, optimizer, dataset, recipe.values(), max_steps=STEPS, scheduler=scheduler, **loading)

    assert fused == pytest.approx(losses, rel=1e-5)
    assert_same_weights(model, truth, atol=1e-5)
    torch.testing.assert_close(recipe["ema"].shadow, shadow)
    assert len(layer_calls) == 2 * STEPS * WINDOW  # once more in backward
    model(**collate(dataset[:1])).loss.backward()
    assert len(layer_calls) == 2 * STEPS * WINDOW + 1


def test_the_example_learns():
    losses = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "agron_recipe.py"))["main"](steps=12)
    assert losses[-1] < 0.8 * losses[0]
