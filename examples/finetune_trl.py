"""Trains SmolLM2 with TRL's SFT and DPO, with and without the patch, on Python's reference manual.

Prints each run's step time and peak memory. Each has a process of its own, so that the peak is its own.

    python examples/finetune_trl.py [--steps 4] [--tokens 512] [--batch-size 2] [--model NAME]
"""

import argparse
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import datasets
import torch
import transformers
import trl
from finetune_hf import StepTimer, peak_bytes

from agron_kernels.integrations.trl import patch


def rows_for(method: str, characters: int) -> list[dict[str, str]]:
    """Passages for SFT. For DPO, the true continuation of a passage is preferred to that of another."""
    text = " ".join(" ".join(topics.values()).split())
    passages = [text[start : start + characters] for start in range(0, 64 * characters, characters)]
    if method == "SFT":
        return [{"text": passage} for passage in passages]
    cuts = [passage.index(" ", 64) for passage in passages]
    ends = [passage[cut:] for passage, cut in zip(passages, cuts, strict=True)]
    return [
        {"prompt": passage[:cut], "chosen": ends[i], "rejected": ends[i - 9]}
        for i, (passage, cut) in enumerate(zip(passages, cuts, strict=True))
    ]


def train(method: str, is_patched: bool, options: argparse.Namespace) -> str:
    """One row of the table."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    if is_patched:
        patch()
    on_gpu, timer = torch.cuda.is_available(), StepTimer()
    with tempfile.TemporaryDirectory() as directory:
        arguments = getattr(trl, f"{method}Config")(
            directory,
            max_steps=options.steps,
            max_length=options.tokens,
            per_device_train_batch_size=options.batch_size // (2 if method == "DPO" else 1) or 1,  # a pair is two rows
            bf16=on_gpu,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=on_gpu,
        )
        data = datasets.Dataset.from_list(rows_for(method, 6 * options.tokens + 128))
        trainer = getattr(trl, f"{method}Trainer")(options.model, args=arguments, train_dataset=data, callbacks=[timer])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()

    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    name, step = (
        f"{method}, {'patched' if is_patched else 'stock'}",
        statistics.median(timer.seconds[1:] or timer.seconds),
    )
    return f"{name:<14}{step:>10.3f}{peak_bytes() / 2**20:>12.0f}{losses[0]:>12.4f}{losses[-1]:>12.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=512, help="the length of a sequence")
    parser.add_argument("--batch-size", type=int, default=2, help="in sequences")
    options = parser.parse_args()

    print(f"{options.model}, {options.steps} steps of {options.batch_size} x {options.tokens} tokens")
    print(f"{'':<14}{'step, s':>10}{'peak, MiB':>12}{'first loss':>12}{'last loss':>12}", flush=True)
    for method in ("SFT", "DPO"):
        for is_patched in (False, True):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(process.submit(train, method, is_patched, options).result(), flush=True)


if __name__ == "__main__":
    main()
