"""A tiny language model, its data, and a launcher of ranks, for the tests of the algorithms and integrations."""

import io
import os
import subprocess
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from agron_kernels.algorithms import BaseAlgorithm

VOCAB = 19


class TinyLM(nn.Module):
    """Equal for one seed, whatever the global one is."""

    def __init__(self, seed=0):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, 8), nn.Linear(8, VOCAB)
        generator = torch.Generator(self.head.weight.device).manual_seed(seed)
        for p in self.parameters():
            nn.init.normal_(p, std=0.5, generator=generator)

    def get_input_embeddings(self):
        return self.embed

    def forward(self, input_ids=None, labels=None, gain=1.0, inputs_embeds=None, **_):
        logits = self.head(self.embed(input_ids) if inputs_embeds is None else inputs_embeds)
        if labels is None:
            return {"loss": None, "logits": logits}
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return {"loss": gain * loss, "logits": logits}


def batches(count, length=8, seed=1):
    """Each has another number of targets."""
    generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
    result = []
    for i in range(count):
        ids = torch.randint(VOCAB, (2, length), generator=generator)
        mask = torch.arange(length) < torch.tensor([[length], [2 + i % (length - 2)]])
        result.append({"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)})
    return result


def pairs(count):
    """Batches for DPO, whose two sides differ in length."""
    sides = {"chosen": batches(count, 8, seed=2), "rejected": batches(count, 6, seed=3)}
    keys = "input_ids", "attention_mask"
    return [{f"{side}_{key}": own[i][key] for side, own in sides.items() for key in keys} for i in range(count)]


def joined(parts):
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def sgd(model, lr=0.5):
    return torch.optim.SGD(model.parameters(), lr)


def flat(tensors):
    return torch.cat([t.detach().flatten() for t in tensors])


def assert_same_weights(model, truth, atol=1e-6):
    torch.testing.assert_close(flat(model.parameters()), flat(truth.parameters()), rtol=0, atol=atol)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class StartAt(BaseAlgorithm):
    def __init__(self, step):
        self.step = step

    def on_train_begin(self, ctx):
        ctx.step = self.step


def run_on_two_ranks(script, directory):
    """Runs `script DIRECTORY` twice, and returns what each rank's `as_a_rank` saved."""
    env = {key: value for key, value in os.environ.items() if key != "PTXSIM_ARCH"}
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    if sys.platform == "linux":
        env["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = [
        subprocess.Popen([sys.executable, script, directory], env=env | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(directory / f"{rank}.pt") for rank in range(2)]


def as_a_rank(*scenarios):
    rank, directory = int(os.environ["RANK"]), sys.argv[1]
    dist.init_process_group("gloo", init_method=f"file://{directory}/store", rank=rank, world_size=2)
    torch.save({scenario.__name__: scenario(rank) for scenario in scenarios}, f"{directory}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # gloo's threads may abort Python's shutdown: see examples/train_fsdp2.py
