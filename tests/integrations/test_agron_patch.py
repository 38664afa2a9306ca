import pickle
import sys

import agron_stand_in
import pytest
import torch
from agron_stand_in import AgronTrainer, TrainerConfig
from algorithms.algorithm_support import TinyLM, assert_same_weights, batches, sgd, through_a_file

from agron_kernels import algorithms
from agron_kernels.integrations.agron import patch, unpatch

RECIPE = ["curriculum", "gradient_accumulation", "z_loss", "gradient_clip", "gradient_noise", "ema"]


@pytest.fixture
def host():
    with agron_stand_in.installed() as module:
        yield module.algorithms


def trainer(recipe, **config):
    model = TinyLM()
    return AgronTrainer(model, sgd(model), recipe, TrainerConfig(max_steps=3, **config))


def bindings(host):
    modules = [module for name, module in sys.modules.items() if name.startswith("agron_nets")]
    return [dict(namespace) for namespace in (*host.ALGORITHMS.values(), *map(vars, modules))]


def test_unpatched_the_host_refuses_our_algorithms(host):
    with pytest.raises(TypeError, match="not algorithms of this host"):
        trainer([algorithms.EMA()])


def test_the_eight_are_replaced_and_the_others_stay(host):
    before = {name: entry["class"] for name, entry in host.ALGORITHMS.items()}
    patch()
    for name, stock in before.items():
        expected = stock if name in ("sam", "swa") else type(algorithms.build_algorithm(name))
        assert host.ALGORITHMS[name]["class"] is getattr(host, stock.__name__) is expected
    assert host.stability.GradientClip is algorithms.GradientClip
    assert host.stability.GradientAccumulation is algorithms.GradientAccumulation


def test_the_host_trains_as_fit_does(host):
    patch()
    (run := trainer([*RECIPE, "swa"])).fit(batches(12))
    truth, ema = TinyLM(), algorithms.EMA()
    torch.manual_seed(42)
    algorithms.fit(truth, sgd(truth), batches(12), [*RECIPE[:-1], ema], max_steps=3)
    assert_same_weights(run.model, truth, atol=0)
    torch.testing.assert_close(run.algorithms[-2].shadow, ema.shadow, rtol=0, atol=0)
    assert run.algorithms[-1].steps_seen == 3


def test_the_clip_that_the_host_adds_is_ours(host):
    patch()
    (run := trainer([], grad_clip=0.01)).fit(batches(1))
    moved = [p - start for p, start in zip(run.model.parameters(), TinyLM().parameters(), strict=True)]
    assert torch.nn.utils.get_total_norm(moved).item() == pytest.approx(0.5 * 0.01, rel=1e-3)
    assert len(trainer(["gradient_clip"]).algorithms) == 1


def test_only_accumulation_counts_as_a_driver(host):
    patch()
    (run := trainer(["sam", *(name for name in RECIPE if name != "gradient_accumulation")])).fit(batches(3))
    assert run.step == 3
    with pytest.raises(ValueError, match="more than one driver"):
        trainer(["sam", "gradient_accumulation"]).fit([])


def test_instances_subclasses_and_pickles_from_before_the_patch_are_accepted(host):
    class Frozen(algorithms.BaseAlgorithm):
        def on_before_optimizer_step(self, ctx):
            ctx.model.zero_grad()

    accumulation, pickled = algorithms.GradientAccumulation(2), pickle.dumps(algorithms.ZLoss())
    patch()
    (run := trainer([accumulation, pickle.loads(pickled), Frozen()])).fit(batches(6))
    assert run.step == 3
    assert_same_weights(run.model, TinyLM(), atol=0)


def test_a_run_resumed_in_the_host_repeats_exactly(host):
    patch()
    data, whole, first, second = batches(12), trainer(RECIPE), trainer(RECIPE), trainer(RECIPE, seed=1)
    whole.fit(data)
    first.fit(data[:6])  # a window and a half
    second.resume(through_a_file(first.checkpoint()))
    second.fit(data[4:])
    assert_same_weights(second.model, whole.model, atol=0)
    torch.testing.assert_close(second.algorithms[-1].shadow, whole.algorithms[-1].shadow, rtol=0, atol=0)


def test_unpatch_restores_the_host_after_any_number_of_patches(host):
    unpatch()
    before = bindings(host)
    for _ in range(2):
        patch()
        patch()
        assert bindings(host) != before
        unpatch()
        assert bindings(host) == before


def test_unpatch_reaches_a_module_that_was_imported_in_between(host):
    stock = host.GradientClip
    patch()
    late = agron_stand_in.add_module("agron_nets.recipes", Clip=host.GradientClip)
    unpatch()
    assert late.Clip is stock


def test_a_trainer_outlives_the_patch(host):
    patch()
    run = trainer(RECIPE)
    unpatch()
    run.fit(batches(12))
    assert run.step == 3


def test_without_agron_patch_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "agron_nets", None)
    with pytest.raises(ImportError, match="needs Agron, but agron_nets is not installed"):
        patch()
