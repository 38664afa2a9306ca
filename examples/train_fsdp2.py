"""Trains a small language model under FSDP2, on one GPU a rank or else on the CPU.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_fsdp2.py --checkpoint run

The model learns to count in steps of three. Sequences differ in length, so each micro-batch is weighted by its number
of tokens, and a step equals one large batch however the tokens fall on the ranks. A second run resumes from the
checkpoint, on any number of ranks.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import agron_kernels as ak

VOCABULARY, WIDTH, PADDING = 97, 32, -100


class Block(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + super().forward(hidden)


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        # FSDP2 gathers the head's weights only for this forward, so the fused loss belongs inside it.
        hidden = self.blocks(self.embedding(tokens))
        return ak.linear_cross_entropy(hidden, self.head.weight, labels, linear_bias=self.head.bias, z_weight=1e-4)


def make_batch(seed: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    generator, positions = torch.Generator().manual_seed(seed), torch.arange(16)
    tokens = (torch.randint(VOCABULARY, (8, 1), generator=generator) + 3 * positions) % VOCABULARY
    lengths = torch.randint(1, 17, (8, 1), generator=generator)
    labels = torch.where(positions < lengths, (tokens + 3) % VOCABULARY, PADDING)
    return tokens.to(device), labels.to(device)


class Run:
    """Everything that a checkpoint holds."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.steps = model, 0
        self.ema = ak.EMA(model, 0.99, warmup="ratio")
        self.optimizer = ak.AdamW(model.parameters(), lr=1e-2, max_norm=1.0, noise_std=1e-4, ema=self.ema)

    def state_dict(self) -> dict:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "ema": self.ema.state_dict(), "steps": self.steps}

    def load_state_dict(self, state: dict) -> None:
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        self.ema.load_state_dict(state["ema"])
        self.steps = state["steps"]


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=30, help="optimizer steps to take")
    parser.add_argument("--accumulate", type=int, default=2, help="micro-batches a step, on each rank")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from, if it exists, and to save to")
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model, mesh = LanguageModel(), init_device_mesh(device.type, (ranks,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    run = Run(model)  # after sharding, which replaces the parameters
    if args.checkpoint and args.checkpoint.exists():
        dcp.load({"run": run}, checkpoint_id=args.checkpoint)

    step = ak.TrainStep(model, run.optimizer, accumulate=args.accumulate)
    for micro_batch in range(run.steps * args.accumulate, (run.steps + args.steps) * args.accumulate):
        tokens, labels = make_batch(micro_batch * ranks + rank, device)
        result = step(tokens, labels, batch_weight=(labels != PADDING).sum())
        run.steps += result.stepped
        if result.stepped and run.steps % 10 == 0:
            report(f"step {run.steps}: loss {result.loss:.3f}, gradient norm {result.grad_norm:.3f}")

    with torch.no_grad(), run.ema.swapped():
        report(f"averaged model after {run.steps} steps: loss {model(*make_batch(-1, device)):.3f}")
    if args.checkpoint:
        dcp.save({"run": run}, checkpoint_id=args.checkpoint)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    # DTensor's caches keep the mesh alive, and with it the process group, so gloo's threads outlive
    # destroy_process_group(). If one of them frees a tensor while Python shuts down, the process aborts. PyTorch has no
    # public way to stop them. All is saved and printed by now, so the process ends without that shutdown.
    os._exit(0)
