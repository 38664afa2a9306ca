"""Fine-tunes SmolLM2 on Python's reference manual with the stock Trainer and with FusedTrainer.

Prints each variant's step time and peak memory. Each runs in a process of its own, so that the peak is its own.
An encoder-decoder, such as google-t5/t5-small, learns to continue each passage from its first eighth.

    python examples/finetune_hf.py [--steps 5] [--tokens 512] [--batch-size 1] [--dtype float32] [--model NAME]
                                   [--variant NAME ...]
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import torch
import transformers

from agron_kernels.integrations.transformers import FusedTrainer

# FusedTrainer's options. All but the last compute the same thing, up to the rounding of the optimizer's state.
FUSED = {"fuse_linear": True, "fused_optimizer": True}
VARIANTS = {
    "stock Trainer": None,
    "fused loss": {},
    "fused loss and head": {"fuse_linear": True},
    "FusedTrainer": FUSED,
    "with bfloat16 state": FUSED | {"state_dtype": "bfloat16"},
    "with int8 state": FUSED | {"state_dtype": "int8"},
    "z-loss, noise, EMA": FUSED | {"z_weight": 1e-4, "noise_std": 1e-6, "ema_decay": 0.99},
}


class StepTimer(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_, **__) -> None:
        self.began = now()

    def on_step_end(self, *_, **__) -> None:
        self.seconds.append(now() - self.began)


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_bytes() -> int:
    """Of the GPU's tensors, or else of the whole process."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def finetune(variant: str, options: argparse.Namespace) -> str:
    """One row of the table."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokens = transformers.AutoTokenizer.from_pretrained(options.model)("\n\n".join(topics.values()))["input_ids"]
    rows, prompt = torch.tensor(tokens).split(options.tokens)[:-1], options.tokens // 8
    if transformers.AutoConfig.from_pretrained(options.model).is_encoder_decoder:
        dataset = [{"input_ids": row[:prompt], "labels": row[prompt:]} for row in rows]
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(options.model, dtype=options.dtype)
    else:
        dataset = [{"input_ids": row, "labels": row} for row in rows]
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)

    extras = VARIANTS[variant]
    trainer_class, timer = transformers.Trainer if extras is None else FusedTrainer, StepTimer()
    with tempfile.TemporaryDirectory() as directory:
        arguments = transformers.TrainingArguments(
            directory,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch_size,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        trainer = trainer_class(model, arguments, train_dataset=dataset, callbacks=[timer], **(extras or {}))
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()

    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    step = statistics.median(timer.seconds[1:] or timer.seconds)  # the first also allocates the optimizer's state
    return f"{variant:<22}{step:>10.3f}{peak_bytes() / 2**20:>12.0f}{losses[0]:>12.4f}{losses[-1]:>12.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=512, help="the length of a sequence")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the weights")
    parser.add_argument("--variant", action="append", choices=list(VARIANTS), help="run only this; may be repeated")
    options = parser.parse_args()

    print(f"{options.model}, {options.dtype}, {options.steps} steps of {options.batch_size} x {options.tokens} tokens")
    print(f"{'':<22}{'step, s':>10}{'peak, MiB':>12}{'first loss':>12}{'last loss':>12}", flush=True)
    for variant in options.variant or VARIANTS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(finetune, variant, options).result(), flush=True)


if __name__ == "__main__":
    main()
