"""The algorithms on two gloo ranks, against one process on all the data. Run as a script, this is one rank."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from algorithm_support import TinyLM, as_a_rank, batches, flat, joined, run_on_two_ranks, sgd
from torch.nn.parallel import DistributedDataParallel

from agron_kernels.algorithms import EMA, SAM, SWA, GradientAccumulation, GradientClip, GradientNoise, Lookahead, fit

DATA = batches(8)
FULL = [batch | {"labels": batch["input_ids"]} for batch in DATA]  # All have as many targets.


def train(model, data, *accumulation, seed=0):
    torch.manual_seed(seed)
    ema = EMA(0.5)
    fit(model, sgd(model), data, [*accumulation, GradientClip(0.3), GradientNoise(0.01), ema], max_steps=2)
    tensors = [*model.parameters(), *ema.shadow.values()]
    return flat(t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors), list(ema.shadow)


def without_accumulation(rank):
    return train(DistributedDataParallel(TinyLM()), DATA[rank::2], seed=rank)


def by_micro_batches(rank):
    return train(DistributedDataParallel(TinyLM()), DATA[rank::2], GradientAccumulation(2), seed=rank)


def by_tokens(rank):
    accumulation = GradientAccumulation(2, weight_by_tokens=True)
    return train(DistributedDataParallel(TinyLM()), DATA[rank::2], accumulation, seed=rank)


def by_tokens_under_fsdp2(rank):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(TinyLM(), mesh=dist.init_device_mesh("cpu", (2,)))
    return train(model, DATA[rank::2], GradientAccumulation(2, weight_by_tokens=True), seed=rank)


def train_with_moved_weights(model, data, adaptive):
    fit(model, sgd(model), data, [SAM(0.5, adaptive), Lookahead(2), swa := SWA(0, 1)], max_steps=3)
    assert swa.apply_average(model)
    return flat(p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())


def moved_weights(rank):
    from torch.distributed.fsdp import fully_shard

    wrappers = DistributedDataParallel, lambda model: fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    return [[train_with_moved_weights(wrap(TinyLM()), FULL[rank::2], on) for wrap in wrappers] for on in (False, True)]


def overflow_on_one_rank(rank):
    data = [DATA[0] | {"gain": math.inf if rank else 1.0}, DATA[1], *DATA[rank::2]]
    with warnings.catch_warnings(record=True) as caught:
        result = train(DistributedDataParallel(TinyLM()), data, GradientAccumulation(2), seed=rank)
    assert any("skipped" in str(warning.message) for warning in caught)
    return result


def reductions(rank):
    model, sizes, all_reduce = DistributedDataParallel(TinyLM()), [], dist.all_reduce
    dist.all_reduce = lambda tensor, **options: sizes.append(tensor.numel()) or all_reduce(tensor, **options)
    train(model, DATA[rank::2], GradientAccumulation(3))
    dist.all_reduce = all_reduce
    return len(sizes)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_on_two_ranks(__file__, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(
    ("scenario", "data", "window"),
    [
        ("without_accumulation", DATA, 2),
        ("by_micro_batches", DATA, 4),
        ("overflow_on_one_rank", DATA, 4),
        ("by_tokens", [joined(DATA[:4]), joined(DATA[4:])], 1),
        ("by_tokens_under_fsdp2", [joined(DATA[:4]), joined(DATA[4:])], 1),
    ],
)
def test_ranks_seeded_apart_stay_bit_equal_and_follow_one_process(ranks, scenario, data, window):
    (first, names), (second, _) = (results[scenario] for results in ranks)
    truth, bare_names = train(TinyLM(), data, GradientAccumulation(window))
    assert torch.equal(first, second) and names == bare_names
    torch.testing.assert_close(first, truth)


@pytest.mark.parametrize("adaptive", [False, True])
def test_sam_lookahead_and_swa_follow_one_process_under_ddp_and_fsdp2(ranks, adaptive):
    truth = train_with_moved_weights(TinyLM(), [joined(FULL[i : i + 2]) for i in (0, 2, 4)], adaptive)
    for results in ranks:
        torch.testing.assert_close(results["moved_weights"][adaptive], [truth, truth])


def test_a_window_takes_one_reduction(ranks):
    assert [results["reductions"] for results in ranks] == [2, 2]


if __name__ == "__main__":
    as_a_rank(
        without_accumulation,
        by_micro_batches,
        by_tokens,
        by_tokens_under_fsdp2,
        overflow_on_one_rank,
        reductions,
        moved_weights,
    )
