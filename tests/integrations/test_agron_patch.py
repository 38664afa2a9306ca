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
    return AgronTrainer(model, sgd(model), algorithms=recipe, config=TrainerConfig(max_steps=3, **config))


def bindings(host):
    modules = [module for name, module in sys.modules.items() if name.startswith("agron_nets")]
    entries = (*host.ALGORITHMS.values(), *sys.modules["agron_nets.optimizers"].OPTIMIZERS.values())
    owners = (*modules, AgronTrainer, agron_stand_in.AgronPreTrainedModel)
    return [dict(namespace) for namespace in (*entries, *map(vars, owners))]


def test_unpatched_the_host_refuses_our_algorithms(host):
    with pytest.raises(TypeError, match="not algorithms of this host"):
        trainer([algorithms.EMA()])


def test_all_sixteen_are_replaced_and_a_users_own_stays(host):
    before = {name: entry["class"] for name, entry in host.ALGORITHMS.items()}
    host.ALGORITHMS["own"] = {"class": (own := type("Own", (host.SAM,), {}))}
    patch()
    for name, stock in before.items():
        assert host.ALGORITHMS[name]["class"] is getattr(host, stock.__name__) is getattr(algorithms, stock.__name__)
    assert len(before) == 16 and host.ALGORITHMS["own"]["class"] is own
    assert host.stability.GradientClip is algorithms.GradientClip
    assert host.stability.GradientAccumulation is algorithms.GradientAccumulation


def test_the_host_trains_as_fit_does(host):
    patch()
    (run := trainer([*RECIPE, agron_stand_in.SWA(0, 1)])).fit(batches(12))
    truth, ema = TinyLM(), algorithms.EMA()
    torch.manual_seed(42)
    algorithms.fit(truth, sgd(truth), batches(12), [*RECIPE[:-1], ema], max_steps=3)
    assert_same_weights(run.model, truth, atol=0)
    torch.testing.assert_close(run.algorithms[-2].shadow, ema.shadow, rtol=0, atol=0)
    assert len(run.algorithms[-1].taken) == 3


def test_the_clip_that_the_host_adds_is_ours(host):
    patch()
    (run := trainer([], grad_clip=0.01)).fit(batches(1))
    moved = [p - start for p, start in zip(run.model.parameters(), TinyLM().parameters(), strict=True)]
    assert torch.nn.utils.get_total_norm(moved).item() == pytest.approx(0.5 * 0.01, rel=1e-3)
    assert len(trainer(["gradient_clip"]).algorithms) == 1


def test_the_host_knows_our_drivers_from_our_other_algorithms(host):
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


def newer_lion(params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0): ...


def newer_loss(logits, labels, label_smoothing=0.0, z_weight=0.0): ...


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda edit: edit.setattr("agron_nets.optimizers.Lion", newer_lion), r"takes .*weight_decay=0.0"),
        (lambda edit: edit.setattr("agron_nets.architectures.base.causal_lm_loss", newer_loss), "z_weight"),
        (lambda edit: edit.delattr(AgronTrainer, "_grad_norm"), "has no training.engine.AgronTrainer._grad_norm"),
    ],
)
def test_a_release_that_does_not_fit_is_refused_and_left_alone(host, monkeypatch, change, message):
    change(monkeypatch)
    before = bindings(host)
    with pytest.raises(RuntimeError, match=message):
        patch()
    assert bindings(host) == before and not isinstance(algorithms.EMA(), host.BaseAlgorithm)


@pytest.mark.parametrize("is_patched", [False, True])
def test_fit_takes_the_hosts_own_instances_beside_ours(host, is_patched):
    def recipe():
        return [agron_stand_in.SAM(0.3), agron_stand_in.ZLoss(0.1), agron_stand_in.Lookahead(2)]

    (truth := trainer(recipe(), grad_clip=0.1)).fit(batches(3))
    if is_patched:
        patch()
    model = TinyLM()
    algorithms.fit(model, sgd(model), batches(3), [*recipe(), algorithms.GradientClip(0.1)], max_steps=3)
    assert_same_weights(model, truth.model)
    with pytest.raises(ValueError, match="SAM and Mixup do"):
        algorithms.fit(model, sgd(model), [], [*recipe(), "mixup"], max_steps=1)
