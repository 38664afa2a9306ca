"""Measure the error of the head against float64, on a pretrained model's own hidden states in bfloat16.

    python benchmarks/head_error.py [--model NAME] [--json FILE]

It needs Transformers, and downloads the model. The text is Python's own documentation.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import agron_kernels as ak
from agron_kernels._cli import commands, machine, output

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 256
TEACHER_NOISE = 0.01  # of the hidden states' size


def with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    leaves = [t.detach().requires_grad_() for t in inputs]
    value = function(*leaves)
    return [t.detach().double() for t in (value, *torch.autograd.grad(value.mean(), leaves))]


def log_softmax(hidden: Tensor, weight: Tensor) -> Tensor:
    """Unfused: the logits have the dtype of the layer, and the softmax at least float32."""
    return F.linear(hidden, weight).to(torch.promote_types(hidden.dtype, torch.float32)).log_softmax(-1)


def measure(name: str) -> dict[str, dict[str, float]]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name)(topics["exceptions"], return_tensors="pt").input_ids[:, : TOKENS + 1]
    with torch.no_grad():
        hidden, target = model.get_decoder()(ids[:, :-1]).last_hidden_state[0].bfloat16(), ids[0, 1:]
    weight = model.get_output_embeddings().weight.bfloat16()
    noise = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0))
    teacher = (hidden + TEACHER_NOISE * hidden.float().std() * noise).bfloat16()

    def logprob(h: Tensor, w: Tensor) -> Tensor:
        return log_softmax(h, w).gather(1, target[:, None])[:, 0]

    def divergence(h: Tensor, w: Tensor) -> Tensor:
        log_q = log_softmax(teacher.to(h.dtype), w.detach())
        return F.kl_div(log_softmax(h, w), log_q, reduction="batchmean", log_target=True)

    def relative(found: list[Tensor], truth: list[Tensor]) -> float:
        return max(float((a - b).norm() / b.norm()) for a, b in zip(found[1:], truth[1:], strict=True))

    truths = [with_gradients(formula, hidden.double(), weight.double()) for formula in (logprob, divergence)]
    variants: dict[str, list[Callable[..., Tensor]]] = {
        "bfloat16 logits": [logprob, divergence],
        "the linear forms": [
            lambda h, w: ak.linear_token_stats(h, w, target).logprob,
            lambda h, w: ak.linear_distillation_loss(h, w, teacher, weight),
        ],
    }
    errors = {}
    for variant, functions in variants.items():
        tokens, distilled = (with_gradients(function, hidden, weight) for function in functions)
        errors[variant] = {
            "logprob": float((tokens[0] - truths[0][0]).abs().max()),
            "gradients": relative(tokens, truths[0]),
            "distillation_gradients": relative(distilled, truths[1]),
            "divergence": float(truths[1][0]),
        }
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--json", type=commands.writable, metavar="FILE", help="also save the result")
    args = parser.parse_args()
    print(errors := measure(args.model))
    if args.json:
        result = {"model": args.model, "tokens": TOKENS, "errors": errors}
        output.write_json(args.json, "head_error", machine.describe() | result)
