"""A patched trainer in float32 follows the host's own in float64, and each continues from the other's checkpoints."""

import copy
import math
import pickle

import agron_stand_in
import pytest
import torch
from agron_stand_in import RECIPES, AgronTrainer, Model, TrainerConfig
from algorithms.algorithm_support import batches, flat, pairs, through_a_file
from faults import corrupted, frozen

from agron_kernels.integrations import _agron_optimizers
from agron_kernels.integrations.agron import patch, unpatch

STEPS = 6
OPTIMIZERS = [
    ("adam", {"weight_decay": 0.3, "amsgrad": True, "betas": (0.8, 0.5)}),
    ("adamw", {}),
    ("adamw", {"weight_decay": 0.3, "eps": 1e-2, "amsgrad": True, "betas": (0.8, 0.5)}),
    ("sgd", {}),
    ("sgd", {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
    ("sgd", {"momentum": 0.9, "nesterov": True}),
    ("lion", {"weight_decay": 0.3}),
    ("lamb", {}),
    ("muon", {}),
    (
        "muon",
        {"momentum": 0.5, "nesterov": False, "weight_decay": 0.3, "ns_steps": 2, "eps": 0.1, "adam_betas": (0.5, 0.7)},
    ),
]


@pytest.fixture(autouse=True)
def host():
    with agron_stand_in.installed() as module:
        yield module


def trainer(optimizer="sgd", recipe=(), dtype=torch.float32, **options):
    config, options = TrainerConfig(max_steps=STEPS), {"lr": 0.05} | options
    return AgronTrainer(Model().to(dtype), optimizer, algorithms=recipe, config=config, optimizer_kwargs=options)


def tolerance(optimizer):
    """Muon's iteration amplifies float32's rounding of the smallest singular values."""
    return 1e-3 if optimizer == "muon" else 1e-4


def assert_same_move(found, truth, share=1e-4):
    """Each tensor is judged against how far it has moved from its start."""
    for own, expected, start in zip(found, truth, Model().parameters(), strict=True):
        assert (own - expected).norm() < share * (expected - start).norm()


def assert_follows(make, data, share=1e-4):
    (truth := make(torch.float64)).fit(data)
    patch()
    (run := make(torch.float32)).fit(data)
    assert run.step == truth.step == STEPS
    assert_same_move(run.model.parameters(), truth.model.parameters(), share)
    assert run.history == [pytest.approx(entry, rel=share / 5) for entry in truth.history]
    return run, truth


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe(name):
    optimizer, recipe = RECIPES[name]

    def make(dtype):
        """The float64 run is Agron's own, which keeps the z term only if it comes after the smoothing."""
        order = sorted(recipe, key=lambda name: name == "z_loss") if dtype is torch.float64 else recipe
        return trainer(optimizer, order, dtype)

    run, _ = assert_follows(make, batches(4 * STEPS), tolerance(optimizer))
    assert (type(run.optimizer) is agron_stand_in.Unmatched) == (optimizer in ("adafactor", "kahan", "sophia"))


@pytest.mark.parametrize("recipe", [["z_loss", "label_smoothing"], ["z_loss", "mixup"]])
def test_the_z_term_is_applied_where_agron_drops_it(recipe):
    patch()
    losses = []
    for own in (recipe, recipe[1:]):
        (run := trainer(recipe=own)).fit(batches(1))
        losses.append(run.history[0]["loss"])
    assert losses[0] - losses[1] > 1e-4 * math.log(19) ** 2 / 2


def test_the_average_stays_when_the_optimizer_skips_a_step():
    patch()
    (run := trainer("adamw", ["ema"])).fit(batches(1))
    before = frozen(run.algorithms[0].shadow)
    run.model.lm_head.bias.register_hook(lambda grad: grad * math.nan)
    with pytest.warns(UserWarning, match="skips this step"):
        run.fit(batches(1))
    assert frozen(run.algorithms[0].shadow) == before


def without(data, word):
    return [{key: value for key, value in batch.items() if word not in key} for batch in data]


@pytest.mark.parametrize(
    ("name", "options", "data"),
    [
        ("label_smoothing", {"epsilon": 0.3}, batches(STEPS)),
        ("mixup", {"alpha": 2.0}, batches(STEPS)),
        ("mixup", {"alpha": 0.0}, batches(STEPS)),
        ("distillation", {"teacher": Model(1), "temperature": 3.0, "alpha": 0.2}, batches(STEPS)),
        ("distillation", {"teacher": Model(1)}, without(batches(STEPS), "labels")),
        ("dpo", {"beta": 0.3, "reference_model": Model(1), "label_smoothing": 0.4}, pairs(STEPS)),
        ("dpo", {}, without(pairs(STEPS), "mask")),
        ("sam", {"rho": 0.5}, batches(STEPS)),
        ("sam", {"rho": 0.5, "adaptive": True}, batches(STEPS)),
        ("lookahead", {"k": 4, "alpha": 0.3}, batches(STEPS)),
        ("weight_decay_schedule", {"start": 0.4, "end": 0.1}, batches(STEPS)),
    ],
)
def test_each_algorithm(host, name, options, data):
    def make(dtype):
        own = {key: copy.deepcopy(x).to(dtype) if isinstance(x, Model) else x for key, x in options.items()}
        return trainer("sgd", [host.algorithms.ALGORITHMS[name]["class"](**own)], dtype, lr=0.5)

    assert_follows(make, data)


def test_swa(host):
    runs = assert_follows(lambda dtype: trainer("sgd", [host.algorithms.SWA(1, 2)], dtype, lr=0.5), batches(STEPS))
    last = flat(runs[0].model.parameters())
    assert all(run.algorithms[0].apply_average(run.model) for run in runs)
    assert_same_move(*(run.model.parameters() for run in runs))
    assert not torch.equal(flat(runs[0].model.parameters()), last)


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_each_optimizer(name, options):
    run, truth = assert_follows(lambda dtype: trainer(name, (), dtype, **options), batches(STEPS), tolerance(name))
    assert type(run.optimizer) is not type(truth.optimizer)
    assert type(run.optimizer).__name__ == type(truth.optimizer).__name__
    # What is saved has the host's keys and meaning.
    ours, theirs = (own.optimizer.state_dict() for own in (run, truth))
    assert theirs["param_groups"][0].items() <= ours["param_groups"][0].items() and ours["version"] == 1
    for index, state in theirs["state"].items():
        assert ours["state"][index].keys() == state.keys()
        for key, value in state.items():
            error = torch.as_tensor(ours["state"][index][key] - value).double().norm()
            assert error <= tolerance(name) * torch.as_tensor(value).double().norm()


@pytest.mark.parametrize("name", ["muon", "sgd", "adamw"])
def test_a_scheduler_that_cycles_the_momentum(name):
    def make(dtype):
        run = trainer(name, (), dtype)
        run.scheduler = torch.optim.lr_scheduler.OneCycleLR(run.optimizer, 0.05, STEPS + 1, base_momentum=0.3)
        return run

    assert_follows(make, batches(STEPS), tolerance(name))


@pytest.mark.parametrize("is_ours_first", [False, True])
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_checkpoints_go_to_and_fro(name, options, is_ours_first):
    data, saved = batches(STEPS), None
    (truth := trainer(name, (), torch.float64, **options)).fit(data)
    for leg, (begin, end) in enumerate([(0, 0), (0, 2), (2, 4), (4, 6)]):  # The first is saved before any step.
        (patch if leg % 2 != is_ours_first else unpatch)()
        run = trainer(name, ["swa"], **options)
        if saved is not None:
            run.resume(saved)
        run.fit(data[begin:end])
        saved = through_a_file(run.checkpoint())
    assert_same_move(run.model.parameters(), truth.model.parameters(), tolerance(name))


@pytest.mark.parametrize("name", ["adamw", "sgd", "lion", "lamb"])
def test_a_bfloat16_run_resumes_bit_for_bit(host, name):
    patch()
    recipes = ([host.algorithms.Lookahead(2), host.algorithms.SWA(0, 1)] for _ in range(3))
    data, (whole, first, second) = batches(STEPS), (trainer(name, recipe, torch.bfloat16) for recipe in recipes)
    whole.fit(data)
    first.fit(data[:3])
    second.resume(through_a_file(first.checkpoint()))
    second.fit(data[3:])
    assert frozen(second.checkpoint()) == frozen(whole.checkpoint())


def test_the_host_takes_over_a_bfloat16_run_without_its_residuals():
    data, stock = batches(STEPS), trainer("adamw", (), torch.bfloat16)
    patch()
    (run := trainer("adamw", (), torch.bfloat16)).fit(data[:3])
    unpatch()
    stock.resume(saved := through_a_file(run.checkpoint()))
    for own in (run, stock):
        own.fit(data[3:])
    assert_same_move(stock.model.parameters(), run.model.parameters(), 0.05)
    assert len(saved["optimizer"]["residuals"]) == 3
    assert all(state.keys() == {"step", "m", "v"} for state in stock.optimizer.state.values())


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_pickled_optimizer_goes_on_alike(name):
    patch()
    data, run = batches(STEPS), trainer(name)
    run.fit(data[:3])
    twin = pickle.loads(pickle.dumps(run))
    for own in (run, twin):
        own.fit(data[3:])
    assert frozen(twin.checkpoint()) == frozen(run.checkpoint())


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_corrupted_state_works_or_changes_nothing(host, name):
    patch()
    weights = [torch.nn.Parameter(torch.ones(shape).bfloat16()) for shape in ((2, 2), (2,))]
    for p in weights:
        p.grad = torch.ones_like(p)
    (optimizer := host.optimizers.OPTIMIZERS[name]["class"](weights)).step()
    good, refused = copy.deepcopy(optimizer.state_dict()), 0
    for description, state in corrupted(good):
        for p in weights:
            p.data.fill_(1)
        before = frozen(optimizer.state_dict())
        try:
            optimizer.load_state_dict(state)
        except (TypeError, ValueError):
            assert frozen(optimizer.state_dict()) == before, description
            refused += 1
        else:
            optimizer.step()
            assert flat(weights).isfinite().all() or "ns_coefficients" in description, description  # Any three load.
    assert refused > 50
    with pytest.raises(ValueError, match="version 2; upgrade"):
        optimizer.load_state_dict(good | {"version": 2})


def test_settings_that_the_hosts_layout_cannot_hold_are_refused(host):
    patch()
    with pytest.raises(ValueError, match="could not load compact state"):
        host.optimizers.AdamW([{"params": Model().parameters(), "state_dtype": "int8"}])
    with pytest.raises(ValueError, match=r"momentum must lie in \[0, 1\)"):
        host.optimizers.Muon(Model().parameters(), momentum=1.0)


def test_a_step_with_a_non_finite_gradient_is_skipped_with_a_warning():
    patch()
    run = trainer("adamw")
    run.model.lm_head.bias.register_hook(lambda grad: grad * math.nan)
    with pytest.warns(UserWarning, match="skips this step"):
        run.fit(batches(1))
    assert frozen(run.model.state_dict()) == frozen(Model().state_dict()) and math.isnan(run.history[0]["grad_norm"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shift_labels", [True, False])
def test_the_models_loss_method_on_logits_whose_classes_could_be_either_dimension(shift_labels):
    logits, labels = torch.randn(2, 5, 5), torch.randint(5, (2, 5))
    truth = Model()._compute_loss(logits.double(), labels, shift_labels, 0.2)
    patch()
    assert Model()._compute_loss(logits, labels, shift_labels, 0.2).item() == pytest.approx(truth.item(), rel=1e-6)
    assert Model()._compute_loss(logits, None, shift_labels) is None


@pytest.mark.parametrize("rank", [1, 8, 128])
def test_muon_follows_agrons_own_at_any_rank(rank, any_backend, monkeypatch):
    monkeypatch.setenv("AGRON_BACKEND", any_backend)
    grad, moves = torch.randn(128, rank) @ torch.randn(rank, 256), []
    for kind, dtype in ((agron_stand_in.Muon, torch.float64), (_agron_optimizers.Muon, torch.float32)):
        weight = torch.nn.Parameter(torch.zeros_like(grad, dtype=dtype))
        weight.grad = grad.to(dtype)
        kind([weight]).step()
        moves.append(weight.detach())
    assert (moves[1] - moves[0]).norm() < 1e-3 * moves[0].norm()


def test_a_muon_from_before_flatten_goes_on_with_its_filters():
    weight = torch.nn.Parameter(torch.zeros(4, 3, 2))
    weight.grad = torch.randn(4, 3, 2)
    first, second = (_agron_optimizers.Muon([{"params": [weight], "flatten": True}]) for _ in range(2))
    first.step()
    assert "flatten" not in first.state_dict()["param_groups"][0]  # so a distributed checkpoint need not hold it
    del first.param_groups[0]["flatten"]
    second.load_state_dict(first.state_dict())
    for optimizer in (second, copy.deepcopy(first)):
        assert optimizer.param_groups[0]["flatten"] is True
