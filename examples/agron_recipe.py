"""Ten of Agron's algorithms train a tiny Llama on the bytes of Python's own reference manual.

python examples/agron_recipe.py
"""

from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM

from agron_kernels import algorithms


def collate(samples: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    labels = pad_sequence([sample["input_ids"] for sample in samples], batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def main(steps: int = 100) -> list[float]:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    lines = [line.strip().encode() for text in topics.values() for line in text.splitlines()]
    samples = [{"input_ids": torch.tensor(list(line))} for line in dict.fromkeys(lines) if len(line) >= 32]
    held_out, dataset = samples[::100], [sample for i, sample in enumerate(samples) if i % 100]

    config = LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
    )
    model = LlamaForCausalLM(config).to(device)
    ema = algorithms.EMA(decay=0.95, warmup_steps=1)
    recipe = [
        algorithms.DifficultyCurriculum(chunk_size=256),
        algorithms.Curriculum(start_ratio=0.5),
        algorithms.ActivationCheckpointing(),
        algorithms.GradientAccumulation(steps=2, weight_by_tokens=True),
        algorithms.LabelSmoothing(epsilon=0.05),  # before the z-loss, which it would otherwise discard
        algorithms.ZLoss(weight=1e-4, ignore_padding=True),
        algorithms.GradientClip(max_norm=1.0),
        algorithms.GradientNoise(sigma=1e-4),  # straight after the clip, so that the two run as one op
        algorithms.WeightDecaySchedule(start=0.0, end=0.1),
        ema,
    ]
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    losses = algorithms.fit(model, optimizer, dataset, recipe, max_steps=steps, batch_size=8, collate_fn=collate)
    print(f"training loss: {losses[0]:.3f} on step 1, {losses[-1]:.3f} on step {len(losses)}")

    batch = {key: value.to(device) for key, value in collate(held_out).items()}
    model.eval()
    with torch.no_grad():
        live = model(**batch).loss
        ema.apply_shadow(model)
        averaged = model(**batch).loss
        ema.restore(model)
    print(f"held-out loss: {live:.3f} with the live weights, {averaged:.3f} with their average")
    return losses


if __name__ == "__main__":
    main()
