"""Train one language model three times: in stock PyTorch, with the separate ops, and with the fused step.

    python examples/train_lm.py
    python examples/train_lm.py --loss linear_cross_entropy
    python examples/train_lm.py --model distilbert/distilgpt2 --steps 4    # needs transformers, and downloads it

Each loop uses z-loss, accumulation, clipping, AdamW and an EMA, on the text of Python's own help topics. With noise
off, the three loss curves must agree, or the exit code is 1. A few more steps with noise on then time every stage.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import re
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor, nn

import agron_kernels as ak

Z_WEIGHT, MAX_NORM, NOISE_STD, DECAY = 1e-4, 1.0, 1e-4, 0.9
MICRO_BATCHES, ROWS, LENGTH = 2, 4, 64  # a step's tokens
TOLERANCE = 1e-3  # of a loss. The runs differ only in rounding, which training amplifies a little.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


# The three loops. Each takes a step on one window of micro-batches, and returns its mean loss.


class Loop:
    """What the loops share: a copy of the model, and a stopwatch."""

    def __init__(self, model: LanguageModel, lr: float, loss: str) -> None:
        self.model, self.lr, self.loss_name = copy.deepcopy(model), lr, loss
        self.params = list(self.model.parameters())
        self.seconds: dict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = now()
        yield
        self.seconds[name] += now() - start


class Stock(Loop):
    def __init__(self, model: LanguageModel, lr: float, loss: str) -> None:
        super().__init__(model, lr, loss)
        self.optimizer = torch.optim.AdamW(self.params, lr, fused=True)
        self.averages = [p.detach().clone() for p in self.params]

    def step(self, window: Tensor, noise_std: float) -> float:
        losses = []
        for tokens in window:
            with self.stage("forward, backward, accumulate"):
                losses.append(stock_loss(self.model, tokens))
                (losses[-1] / len(window)).backward()
        with self.stage("clip, noise"):
            nn.utils.clip_grad_norm_(self.params, MAX_NORM, foreach=True)
            for p in self.params if noise_std else ():
                p.grad.add_(torch.randn_like(p), alpha=noise_std)
        with self.stage("AdamW"):
            self.optimizer.step()
            self.optimizer.zero_grad()
        with self.stage("EMA"), torch.no_grad():
            torch._foreach_lerp_(self.averages, self.params, 1 - DECAY)
        return torch.stack(losses).mean().item()


class SeparateOps(Loop):
    def __init__(self, model: LanguageModel, lr: float, loss: str) -> None:
        super().__init__(model, lr, loss)
        self.optimizer = torch.optim.AdamW(self.params, lr, fused=True)
        self.accumulator = ak.GradAccumulator(self.params, MICRO_BATCHES)
        self.ema = ak.EMA(self.model, DECAY, buffers="ignore")
        self.averages = list(self.ema.shadow.values())

    def step(self, window: Tensor, noise_std: float) -> float:
        losses = []
        with self.stage("forward, backward, accumulate"):
            for tokens in window:
                losses.append(our_loss(self.model, tokens, self.loss_name))
                self.accumulator.backward(losses[-1])
            self.accumulator.flush()
        with self.stage("clip, noise"):
            ak.clip_grad_norm_(self.params, MAX_NORM, noise_std=noise_std)
        with self.stage("AdamW"):
            self.optimizer.step()
            self.optimizer.zero_grad()
        with self.stage("EMA"):
            self.ema.update()
        return torch.stack(losses).mean().item()


class FusedStep(Loop):
    def __init__(self, model: LanguageModel, lr: float, loss: str) -> None:
        super().__init__(model, lr, loss)
        ema = ak.EMA(self.model, DECAY, buffers="ignore")
        self.optimizer = ak.AdamW(self.params, lr, max_norm=MAX_NORM, ema=ema)
        self.train_step = ak.TrainStep(self.model, self.optimizer, loss_fn=our_loss, accumulate=MICRO_BATCHES)
        self.averages = list(ema.shadow.values())
        self.optimizer.register_step_pre_hook(lambda *_: self._move_to_update(-now()))
        self.optimizer.register_step_post_hook(lambda *_: self._move_to_update(now()))

    def step(self, window: Tensor, noise_std: float) -> float:
        self.optimizer.noise_std = noise_std
        with self.stage("forward, backward, accumulate"):
            losses = [self.train_step(tokens, self.loss_name).loss for tokens in window]
        return torch.stack(losses).mean().item()

    def _move_to_update(self, seconds: float) -> None:
        """Only for the stopwatch: the optimizer runs inside the window's last call."""
        self.seconds["forward, backward, accumulate"] -= seconds
        self.seconds["all three, fused"] += seconds


def stock_loss(model: LanguageModel, tokens: Tensor) -> Tensor:
    logits, target = model.head(model(tokens[:, :-1])), tokens[:, 1:].flatten()
    return F.cross_entropy(logits, target) + Z_WEIGHT * logits.logsumexp(-1).square().mean()


def our_loss(model: LanguageModel, tokens: Tensor, name: str) -> Tensor:
    hidden, target, head = model(tokens[:, :-1]), tokens[:, 1:].flatten(), model.head
    if name == "linear_cross_entropy":
        return ak.linear_cross_entropy(hidden, head.weight, target, linear_bias=head.bias, z_weight=Z_WEIGHT)
    logits = head(hidden)
    if name == "cross_entropy":
        return ak.cross_entropy(logits, target, z_weight=Z_WEIGHT)
    return F.cross_entropy(logits, target) + ak.z_loss(logits, Z_WEIGHT)


# The model and its text.


class LanguageModel(nn.Module):
    """Returns one hidden state a token, and leaves `head` to the loss."""

    def __init__(self, body: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.body, self.head = body, head

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.body(tokens)
        return getattr(hidden, "last_hidden_state", hidden).flatten(0, 1)


class SmallTransformer(nn.Module):
    def __init__(self, words: int, width: int, layers: int) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(words, width), nn.Embedding(LENGTH, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.words(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, tokens.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.norm(hidden)


def small_model(text: str, width: int) -> tuple[LanguageModel, Tensor]:
    words = re.findall(r"\w+|\S", text)
    ids = {word: i for i, (word, _) in enumerate(Counter(words).most_common())}
    model = LanguageModel(SmallTransformer(len(ids), width, layers=2), nn.Linear(width, len(ids)))
    return model, torch.tensor([ids[word] for word in words])


def pretrained_model(text: str, name: str) -> tuple[LanguageModel, Tensor]:
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"cannot load {name}: {error}")
    model.config.use_cache = False
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    return LanguageModel(model.base_model, model.get_output_embeddings()), tokens


def random_windows(tokens: Tensor, count: int) -> Tensor:
    starts = torch.randint(len(tokens) - LENGTH, (count, MICRO_BATCHES, ROWS, 1))
    return tokens[starts + torch.arange(LENGTH + 1)].to(DEVICE)


# Running and reporting.


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


@torch.no_grad()
def averaged_loss(loop: Loop, tokens: Tensor) -> float:
    model = copy.deepcopy(loop.model)
    torch._foreach_copy_(list(model.parameters()), loop.averages)
    return stock_loss(model, tokens).item()


def median_milliseconds(loops: dict[str, Loop], windows: Tensor) -> dict[str, dict[str, float]]:
    """Of each stage and loop. The loops take turns, and the first step with noise only warms up."""
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for window in windows:
        for name, loop in loops.items():
            loop.seconds.clear()
            loop.step(window, NOISE_STD)
            for stage, seconds in {**loop.seconds, "whole step": sum(loop.seconds.values())}.items():
                samples[stage][name].append(1e3 * seconds)
    samples["whole step"] = samples.pop("whole step")
    return {stage: {name: statistics.median(ms[1:]) for name, ms in row.items()} for stage, row in samples.items()}


def table(title: str, names: list[str], rows: dict[str, dict[str, float]], spec: str) -> Table:
    shown = Table(title, box=box.SIMPLE_HEAD)
    for name in names:
        shown.add_column(name, justify="right")
    for label, row in rows.items():
        shown.add_row(label, *(format(row[name], spec) if name in row else "" for name in names))
    return shown


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a causal language model from the Hugging Face hub, or its folder")
    parser.add_argument("--loss", choices=("z_loss", "cross_entropy", "linear_cross_entropy"), default="cross_entropy")
    parser.add_argument("--steps", type=int, help="with noise off; 40, or 4 with --model")
    parser.add_argument("--width", type=int, default=256, help="of the small model; a multiple of 4")
    args = parser.parse_args(argv)
    steps = args.steps if args.steps is not None else 4 if args.model else 40
    if steps < 1 or args.width < 4 or args.width % 4:
        parser.error("--steps must be positive, and --width a positive multiple of 4")

    torch.manual_seed(0)
    out, text = Console(highlight=False), "\n".join(topics.values())
    model, tokens = pretrained_model(text, args.model) if args.model else small_model(text, args.width)
    model.to(DEVICE).eval()  # no dropout, so that the runs can be compared
    kinds = {"stock PyTorch": Stock, "separate ops": SeparateOps, "fused step": FusedStep}
    loops = {name: kind(model, 5e-5 if args.model else 1e-3, args.loss) for name, kind in kinds.items()}
    size = sum(p.numel() for p in model.parameters())
    out.print(f"{size / 1e6:.1f}M parameters, ak.{args.loss}, back end {ak.backend_for(model.head.weight)} on {DEVICE}")

    curves = {}
    for i, window in enumerate(track(random_windows(tokens, steps), "training", console=out, transient=True), 1):
        curves[f"step {i}"] = {name: loop.step(window, noise_std=0.0) for name, loop in loops.items()}
    shown = {f"step {i}": curves[f"step {i}"] for i in (*range(1, steps, max(1, steps // 4)), steps)}
    sample = random_windows(tokens, 1)[0, 0]
    curves["EMA weights"] = shown["EMA weights"] = {name: averaged_loss(loop, sample) for name, loop in loops.items()}
    out.print(table("loss, noise off", list(loops), shown, ".6f"))

    times = median_milliseconds(loops, random_windows(tokens, 2 + min(steps // 2, 6)))
    out.print(table("ms a step, noise on", list(loops), times, ".1f"))

    losses = torch.tensor([list(row.values()) for row in curves.values()], dtype=torch.float64)
    gap = (losses / losses[:, :1] - 1).abs().max().item()
    verdict = "agree" if gap <= TOLERANCE else "DISAGREE"
    out.print(f"The curves {verdict}: the largest relative difference is {gap:.1e}, the limit {TOLERANCE:.0e}.")
    return 0 if verdict == "agree" else 1


if __name__ == "__main__":
    sys.exit(main())
