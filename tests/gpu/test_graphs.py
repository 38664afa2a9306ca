"""Whole steps in CUDA graphs: captured by hand, by `make_graphed_callables` and by Inductor."""

import gc
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from gpu_support import Card, card_only, in_new_process, logits_and_target, parameters
from torch import nn
from torch.testing import assert_close

import agron_kernels as ak

needs_graphs = pytest.mark.needs_card("graphs")
RECIPE = re.findall(r"```py(?:thon)?\n(.*?)```", (Path(__file__).parents[2] / "docs/cuda_graphs.md").read_text(), re.S)


def guarded_in_8_bits(*args, **options):
    guards = {"skip": ak.SpikeSkip(window=4), "clip": ak.AdaGC(warmup_steps=2)}
    return ak.AdamW(*args, state_dtype="int8", **guards, **options)


class Training:
    """Forward, backward, clip, step and EMA, at a rate that a scheduler changes."""

    def __init__(self, rig, kind):
        torch.manual_seed(0)
        self.backend, self.inputs = rig.backend, torch.randn(8, 16, device=rig.device)
        self.model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, rig.scaled(1500, 70))).to(rig.device)
        self.ema = ak.EMA(self.model, 0.9, warmup="ratio", update_every=2, backend=rig.backend)
        matrices, biases = ([p for p in self.model.parameters() if p.ndim == ndim] for ndim in (2, 1))
        groups = [{"params": matrices}, {"params": biases} | ({"use_muon": False} if kind is ak.Muon else {})]
        for group in groups:
            group["lr"] = torch.tensor(0.01, device=rig.device)
        self.optimizer = kind(groups, max_norm=1.0, ema=self.ema, backend=rig.backend)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.7)

    def step(self):
        self.optimizer.zero_grad()
        target = torch.arange(8, device=self.inputs.device)
        ak.cross_entropy(self.model(self.inputs), target, z_weight=1e-3, backend=self.backend).backward()
        self.optimizer.step()

    def state(self):
        return [*self.model.parameters(), *self.ema.shadow.values(), self.ema.num_updates]


def check_whole_step(rig, kind=ak.AdamW):
    graphed, eager = Training(rig, kind), Training(rig, kind)
    with rig.side_stream():
        graphed.step()
    eager.step()
    replay = rig.capture(graphed.step)
    for i in range(rig.scaled(12, 3)):
        eager.inputs.copy_(graphed.inputs.normal_())
        replay()
        eager.step()
        graphed.scheduler.step()
        eager.scheduler.step()
        ak.grad_norm(parameters(rig, i), backend=rig.backend)  # uploads other tables
        rig.free_cached_memory()
    assert_close(graphed.state(), eager.state())
    assert graphed.ema.num_updates > 0


@needs_graphs
@pytest.mark.parametrize("kind", [ak.AdamW, ak.LAMB, ak.Muon, guarded_in_8_bits])
def test_a_whole_step_follows_the_eager_one(rig, kind):
    check_whole_step(rig, kind)


@card_only("graphs")
@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_a_whole_step_under_another_allocator(allocator):
    in_new_process(Card(), check_whole_step, PYTORCH_CUDA_ALLOC_CONF=allocator)


def run_recipe(*blocks):
    torch.manual_seed(0)
    exec("".join(blocks), found := {})
    return [found["loss"], found["lr"], *found["model"].parameters(), *found["ema"].shadow.values()]


EAGER_LOOP = """
step()
for batch in batches[1:]:
    scheduler.step()
    tokens.copy_(batch[0])
    labels.copy_(batch[1])
    loss = step()
"""


@card_only("graphs")
def test_the_recipe_of_the_docs_follows_the_eager_loop():
    assert_close(run_recipe(*RECIPE), run_recipe(RECIPE[0], EAGER_LOOP))


@pytest.mark.needs_card("check of torch.cuda.is_available()")
def test_the_step_of_the_recipe_reads_nothing_back_and_follows_its_rate(rig, monkeypatch):
    monkeypatch.setenv("AGRON_BACKEND", "triton")
    compile(RECIPE[1], "cuda_graphs.md", "exec")
    exec(RECIPE[0] + "step()", found := {})
    before = found["model"][1].bias.detach().clone()
    found["lr"].zero_()
    with rig.no_host_sync():
        found["step"]()
    assert found["model"][1].bias.equal(before) and found["ema"].num_updates == 2


def check_first_use_inside_a_capture(rig):
    params, (logits, target) = parameters(rig), logits_and_target(rig, 8, 3000)
    logits, options = logits.detach(), {"backend": rig.backend}
    replay = rig.capture(lambda: [ak.cross_entropy(logits, target, **options), ak.grad_norm(params, **options)])
    assert_close(replay(), [F.cross_entropy(logits, target), nn.utils.get_total_norm([p.grad for p in params])])
    assert (rig.backend or ak.backend_for(logits)) == "triton"


@needs_graphs
def test_an_op_without_state_needs_no_warm_up(rig):
    """The choice of the back end, the compilation and the first pinned memory all fall inside the capture."""
    in_new_process(rig, check_first_use_inside_a_capture)


@card_only("graphs")
@pytest.mark.parametrize("loss_of", [ak.cross_entropy, lambda x, target: ak.token_stats(x, target).logprob.sum()])
def test_make_graphed_callables(loss_of):
    """It captures the backward pass apart, on autograd's thread."""
    graphed = torch.cuda.make_graphed_callables(loss_of, logits_and_target(Card(), 96, 3000))
    for _ in range(2):
        logits, target = logits_and_target(Card(), 96, 3000)
        assert_close(*(torch.autograd.grad(call(logits, target), logits) for call in (graphed, loss_of)))


@card_only("graphs")
def test_a_deleted_graph_gives_its_memory_back():
    def reserved_after(captures):
        for _ in range(captures):
            card.capture(optimizer.step)
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    optimizer = ak.AdamW(parameters(card := Card()), max_norm=1.0)
    with card.side_stream():
        optimizer.step()
    before = reserved_after(2)
    assert reserved_after(30) - before <= 8 << 20  # Each would otherwise hold a segment of 2 MiB.


# Inductor's graphs take a warm-up call and a capturing one before they replay.


def plain_losses(hidden, weight, target, backend):
    logits = hidden @ weight.T
    return ak.cross_entropy(logits, target, z_weight=1e-2, backend=backend) + ak.z_loss(logits, 1e-3, backend=backend)


def linear_loss(hidden, weight, target, backend):
    return ak.linear_cross_entropy(hidden, weight, target, z_weight=1e-2, backend=backend)


@needs_graphs
@pytest.mark.parametrize("loss_of", [plain_losses, linear_loss])
def test_a_loss_with_a_float_z_weight_under_reduce_overhead(rig, loss_of):
    leaves = parameters(rig, shapes=[(12, 16), (1003, 16)])
    inputs, compiled = (*leaves, torch.arange(12, device=rig.device), rig.backend), rig.compile_with_graphs(loss_of)
    for _ in range(rig.scaled(5, 2)):
        torch.compiler.cudagraph_mark_step_begin()
        leaves[0].detach().normal_()
        found, expected = (
            [t.clone() for t in (loss, *torch.autograd.grad(loss, leaves))]
            for loss in (call(*inputs) for call in (compiled, loss_of))
        )
        assert_close(found, expected, rtol=1e-3, atol=1e-5)


@needs_graphs
def test_the_list_ops_under_reduce_overhead(rig):
    """Their cached tables must stay out of Inductor's pool, and a limit that changes must not be frozen."""

    def body(params, averages, limit):
        norm = ak.clip_grad_norm_(params, limit, backend=rig.backend)
        ak.ema_update_(averages, params, 0.9, backend=rig.backend)
        return norm * 2

    ours, theirs, compiled = parameters(rig), parameters(rig), rig.compile_with_graphs(body)
    averages, expected = ([torch.zeros_like(p) for p in ours] for _ in range(2))
    for limit in (50.0, 40.0, 30.0, 20.0, 10.0):
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(compiled(ours, averages, limit).clone(), body(theirs, expected, limit))
        assert_close([*(p.grad for p in ours), *averages], [*(p.grad for p in theirs), *expected])
