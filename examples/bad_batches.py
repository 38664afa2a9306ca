"""Feed a language model some corrupt batches, and plot what they do to AdamW with and without its guards.

    python examples/bad_batches.py [--steps 400] [--plot bad_batches.png]    # needs matplotlib

A corrupt batch is one token over and over, as a broken document gives, and a few come in a row. Their gradients are
finite, so no overflow check sees them. The curves show the loss on clean text.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from train_lm import DEVICE, LanguageModel, our_loss, random_windows, small_model

import agron_kernels as ak

LR, BURST = 3e-3, 3
OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "stock AdamW": lambda params: torch.optim.AdamW(params, LR),
    "clip alone": lambda params: ak.AdamW(params, LR, max_norm=1.0),
    "clip and SpikeSkip": lambda params: ak.AdamW(params, LR, max_norm=1.0, skip=ak.SpikeSkip()),
    "clip, SpikeSkip and AdaGC": lambda params: ak.AdamW(
        params, LR, max_norm=1.0, skip=ak.SpikeSkip(), clip=ak.AdaGC()
    ),
}


def train(model: LanguageModel, optimizer: Any, batches: Tensor, clean: Tensor) -> tuple[list[float], list[int]]:
    """Returns the clean loss after each step, and the steps that were skipped."""
    losses, skipped = [], []
    for i, tokens in enumerate(batches):
        our_loss(model, tokens, "cross_entropy").backward()
        optimizer.step()
        optimizer.zero_grad()
        skipped += [i] * bool(getattr(optimizer, "skipped", False))
        with torch.no_grad():
            losses.append(our_loss(model, clean, "cross_entropy").item())
    return losses, skipped


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--plot", default="bad_batches.png")
    args = parser.parse_args(argv)
    if args.steps < 20:
        parser.error("--steps must be at least 20")

    torch.manual_seed(0)
    model, tokens = small_model("\n".join(topics.values()), width=128)
    model.to(DEVICE).eval()  # no dropout
    batches, clean = random_windows(tokens, args.steps).flatten(1, 2), random_windows(tokens, 2).flatten(0, 2)
    starts = [args.steps * tenths // 10 for tenths in (4, 8)]
    for start in starts:
        batches[start : start + BURST] = torch.randint(model.head.out_features, ())
    print("corrupt steps:", [start + i for start in starts for i in range(BURST)])

    figure, first = Figure(figsize=(7, 3.5), layout="constrained"), args.steps // 4
    axes = figure.subplots()
    for start in starts:
        axes.axvspan(start, start + BURST, color="0.85", label="corrupt batches" if start == starts[0] else None)
    for name, make in OPTIMIZERS.items():
        own = copy.deepcopy(model)
        losses, skipped = train(own, make(own.parameters()), batches, clean)
        rise = max(max(losses[start:]) - losses[start - 1] for start in starts)
        print(f"{name}: the loss rises by up to {rise:.3f} and ends at {losses[-1]:.3f}; skipped {skipped}", flush=True)
        axes.plot(range(first, args.steps), losses[first:], label=name, linewidth=1.2)
    axes.set(xlabel="step", ylabel="loss on clean text")
    axes.legend()
    figure.savefig(args.plot, dpi=120)


if __name__ == "__main__":
    main()
