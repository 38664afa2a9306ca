"""Distil gpt2 into distilgpt2 for a few steps, in plain PyTorch and with the fused heads.

    python examples/distil.py [--steps 3] [--tokens 2048]    # needs transformers, and downloads both models

Each variant runs in a process of its own, so that its peak memory is its own. The exit code is 1 if the losses differ.
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import torch
import transformers
from finetune_hf import peak_bytes

import agron_kernels as ak

LENGTH, TOLERANCE = 128, 1e-3


def distil(fused: bool, options: argparse.Namespace) -> tuple[list[float], int]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    student, teacher = (
        transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False).eval()
        for name in ("distilbert/distilgpt2", "openai-community/gpt2")
    )
    teacher.requires_grad_(False)
    text = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")("\n".join(topics.values()))["input_ids"]
    optimizer, losses = torch.optim.AdamW(student.parameters(), 2e-5, fused=True), []
    for batch in torch.tensor(text[: options.steps * options.tokens]).view(options.steps, -1, LENGTH):
        if fused:
            own, other = ((model.transformer(batch)[0], model.lm_head.weight) for model in (student, teacher))
            loss = ak.linear_distillation_loss(*own, *other)
        else:
            log_p, log_q = (model(batch).logits.flatten(0, 1).log_softmax(-1) for model in (student, teacher))
            loss = torch.nn.functional.kl_div(log_p, log_q, reduction="batchmean", log_target=True)
            del log_p, log_q
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, peak_bytes()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=2048, help=f"in a step; a multiple of {LENGTH}")
    options, curves = parser.parse_args(), []
    if options.steps < 1 or options.tokens < 1 or options.tokens % LENGTH:
        parser.error(f"--steps must be positive, and --tokens a positive multiple of {LENGTH}")
    for name, fused in (("plain PyTorch", False), ("fused heads", True)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            losses, peak = process.submit(distil, fused, options).result()
        curves.append(torch.tensor(losses))
        print(f"{name:14} peak {peak / 2**20:6.0f} MiB, losses", *(f"{loss:.5f}" for loss in losses), flush=True)
    return 0 if torch.allclose(*curves, rtol=TOLERANCE) else 1


if __name__ == "__main__":
    sys.exit(main())
