"""Does compact optimizer state cost any loss? Train one bfloat16 language model with each `state_dtype`.

    python examples/compact_state.py [--steps 1000] [--seeds 2]

The runs of a seed share their first weights and their batches. The exit code is 1 if a compact form ends more than
0.3% away from float32 state. PyTorch's AdamW, which keeps no master weight, runs beside them.
"""

from __future__ import annotations

import argparse
import copy
import functools
import sys
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from train_lm import DEVICE, LanguageModel, our_loss, random_windows, small_model

import agron_kernels as ak

TOLERANCE = 0.003
FORMS = ("float32", "bfloat16", "int8")
OPTIMIZERS: dict[str, Callable[..., Any]] = {
    **{form: functools.partial(ak.AdamW, state_dtype=form) for form in FORMS},
    "torch": torch.optim.AdamW,
}


def train(model: LanguageModel, make: Callable[..., Any], batches: Tensor, sample: Tensor) -> tuple[float, float]:
    """Returns the final loss on `sample`, and the bytes of state for each weight."""
    optimizer = make(model.parameters(), 1e-3, betas=(0.9, 0.999))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    step = ak.TrainStep(model, optimizer, loss_fn=our_loss, max_norm=1.0, scheduler=schedule)
    for tokens in batches:
        step(tokens, "cross_entropy")
    with torch.no_grad():
        loss = torch.stack([our_loss(model, tokens, "cross_entropy") for tokens in sample]).mean().item()
    state = sum(t.nbytes for own in optimizer.state.values() for t in own.values())
    return loss, state / sum(p.numel() for p in model.parameters())


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args(argv)
    if min(args.steps, args.seeds) < 1:
        parser.error("--steps and --seeds must be positive")

    worst = 0.0
    print(f"seed {'state':>9} {'bytes':>6} {'loss':>8} {'against float32':>16}")
    for seed in range(args.seeds):
        torch.manual_seed(seed)
        model, tokens = small_model("\n".join(topics.values()), width=128)
        model.to(DEVICE, torch.bfloat16).eval()  # no dropout
        batches, sample = (random_windows(tokens, count).flatten(1, 2) for count in (args.steps, 32))
        losses = {}
        for name, make in OPTIMIZERS.items():
            losses[name], size = train(copy.deepcopy(model), make, batches, sample)
            gap = losses[name] / losses["float32"] - 1
            worst = max(worst, abs(gap) if name in FORMS else 0)
            print(f"{seed:4} {name:>9} {size:6.2f} {losses[name]:8.4f} {gap:+16.3%}", flush=True)
    print(f"The compact forms end within {worst:.3%} of float32 state. The limit is {TOLERANCE:.1%}.")
    return 0 if worst <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
