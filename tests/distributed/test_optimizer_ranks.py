"""Each optimizer, storage and guard under DDP and FSDP2, and checkpoints that change the number of ranks."""

import copy
import itertools
import json

import oracle
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gloo_pool import Collectives, on_ranks
from rank_support import (
    Regression,
    assert_identical,
    assert_near,
    assert_same_on_all_ranks,
    batches,
    mesh,
    run,
    seeded,
    sharded,
    whole,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP

import agron_kernels as ak

SETTINGS = {
    "AdamW": {"eps": 1e-3, "amsgrad": True},
    "Adam": {"eps": 1e-3, "weight_decay": 0.1},
    "SGD": {"momentum": 0.9},
    "Lion": {},
    "LAMB": {"eps": 1e-3},
    "Muon": {"adam_eps": 1e-3, "ns_steps": 2},
}


@pytest.mark.parametrize("wrap", [DDP, sharded])
@pytest.mark.parametrize("name", SETTINGS)
@on_ranks(3)
def test_ranks_follow_the_formula_on_the_mean_gradient(name, wrap):
    """The formula is fed the gradient at the ranks' own weights, so a small difference cannot grow."""
    model = Regression()
    twin, starts = copy.deepcopy(model).double(), [oracle.wide(p) for p in model.parameters()]
    truths = [getattr(oracle, name)(p, **SETTINGS[name]) for p in model.parameters()]
    wrapped = wrap(model)
    step = ak.TrainStep(wrapped, getattr(ak, name)(model.parameters(), 0.01, **SETTINGS[name], max_norm=0.5))
    for micro_batch in batches(30):
        twin.load_state_dict({key: whole(t) for key, t in model.state_dict().items()})
        grads = torch.autograd.grad(
            twin(*(torch.cat(t).double() for t in zip(*micro_batch, strict=True))), twin.parameters()
        )
        (result,) = run(step, [micro_batch])
        assert_near([result.grad_norms], [torch.stack([g.norm() for g in grads])])
        for truth, g in zip(truths, oracle.clipped(grads, 0.5), strict=True):
            truth.step(g, 0.01)
    for p, truth, start in zip(model.parameters(), truths, starts, strict=True):
        assert_near([whole(p) - start], [truth.p - start], 0.03 if name == "Muon" else 1e-4)
    assert_same_on_all_ranks(map(whole, model.parameters()))


@on_ranks(3)
def test_a_spike_on_one_rank_is_skipped_by_all_with_one_collective(any_backend):
    model, (*data, (*others, (x, y))) = Regression(), batches(5)
    optimizers = [
        ak.AdamW(own.parameters(), skip=ak.SpikeSkip(window=8), clip=ak.AdaGC(warmup_steps=1), backend=any_backend)
        for own in (copy.deepcopy(model), sharded(model))
    ]
    alone, skipped = optimizers[0].param_groups[0]["params"], []
    for micro_batch in [*data, [*others, (x, 1000 * y)], data[0]]:
        model.zero_grad()
        model(*micro_batch[dist.get_rank()]).backward()
        for twin, p in zip(alone, model.parameters(), strict=True):
            twin.grad = whole(p.grad)
        optimizers[0].step()
        with Collectives() as seen:
            optimizers[1].step()
        assert len(seen.calls) == 1
        assert_same_on_all_ranks([optimizers[1].grad_norms])
        assert_near([optimizers[1].grad_norms, ak.grad_norms(model.parameters())], [optimizers[0].grad_norms] * 2)
        skipped.append(bool(optimizers[1].skipped))
    assert skipped == [False] * 4 + [True, False]
    assert_near(model.parameters(), alone)


class Training:
    """One matrix is sharded by rows and one by columns. The gradients depend only on the step."""

    def __init__(self, name, state_dtype, seed):
        tensors = [torch.randn(shape, generator=seeded(seed)).bfloat16() for shape in [(65, 64), (64, 64), (3,)]]
        if dist.get_world_size() > 1:
            tensors = [distribute_tensor(t, mesh(), [Shard(dim)]) for t, dim in zip(tensors, (0, 1, 0), strict=True)]
        self.model = nn.ParameterList(tensors)
        guards = {"skip": ak.SpikeSkip(window=8), "clip": ak.AdaGC(warmup_steps=1)}
        self.optimizer = getattr(ak, name)(self.model, 0.01, **SETTINGS[name], **guards, state_dtype=state_dtype)

    def train(self, steps):
        for step in steps:
            for p in self.model:
                grad = torch.randn(p.shape, generator=seeded(step)).bfloat16()
                p.grad = distribute_tensor(grad, p.device_mesh, p.placements) if isinstance(p, DTensor) else grad
            self.optimizer.step()

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": get_optimizer_state_dict(self.model, self.optimizer)}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        set_optimizer_state_dict(self.model, self.optimizer, state["optimizer"])

    def tensors(self):
        guards = self.optimizer.skip.state_dict()["norms"], self.optimizer.clip.state_dict()["levels"]
        states = self.optimizer.state_dict()["state"].values()
        slots = [t for state in states for _, t in sorted(state.items()) if torch.is_tensor(t)]
        return [whole(t).clone() for t in (*self.model, *slots, *(torch.tensor(json.loads(text)) for text in guards))]


@on_ranks(2)
def save_and_resume_on_two(folder, name, state_dtype):
    first, second = (Training(name, state_dtype, seed) for seed in (1, 2))
    first.train(range(3))
    dcp.save({"run": first}, checkpoint_id=folder / "checkpoint")
    dcp.load({"run": second}, checkpoint_id=folder / "checkpoint")
    then = first.tensors()
    assert sum("residual_int8" in state for state in second.optimizer.state.values()) == 2 * (state_dtype == "int8")
    first.train([3, 4]), second.train([3, 4])
    assert_identical(second.tensors(), first.tensors())
    torch.save((then, first.tensors()), folder / f"expected{dist.get_rank()}.pt")


@on_ranks(1)
def resume_on_one(folder, name, state_dtype):
    training, (then, later) = Training(name, state_dtype, 2), torch.load(folder / "expected0.pt")
    dcp.load({"run": training}, checkpoint_id=folder / "checkpoint")
    assert_identical(training.tensors(), then)
    training.train([3, 4])
    for found, expected, start in zip(training.model, later, then, strict=False):  # Other shards round differently.
        assert (found.float() - expected).norm() <= 0.3 * (expected.float() - start).norm()


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("option", ["full_state_dict", "flatten_optimizer_state_dict"])
@on_ranks(2)
def test_compact_state_can_be_gathered_and_flattened(state_dtype, option):
    first, second = (Training("AdamW", state_dtype, seed) for seed in (1, 2))
    first.train(range(3))
    second.model.load_state_dict(first.model.state_dict())
    options = StateDictOptions(**{option: True})
    state = get_optimizer_state_dict(first.model, first.optimizer, options=options)
    set_optimizer_state_dict(second.model, second.optimizer, state, options=options)
    assert_identical(second.tensors(), first.tensors())


@pytest.mark.parametrize(("name", "state_dtype"), list(itertools.product(SETTINGS, ["float32", "bfloat16", "int8"])))
def test_a_run_resumes_bit_for_bit_and_goes_from_two_ranks_to_one(name, state_dtype, tmp_path):
    for stage in (save_and_resume_on_two, resume_on_one):
        stage(folder=tmp_path, name=name, state_dtype=state_dtype)
