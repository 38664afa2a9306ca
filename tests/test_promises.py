"""What later releases must keep: the public signatures, the noise stream, and reading every saved format.

The files in data/ are never regenerated. A new name adds a line to one, and a new format version adds a file.
"""

import inspect
import json
from pathlib import Path

import pytest
import torch
from oracle import assert_close, assert_same_bits, with_grads
from torch import nn

import agron_kernels as ak
from agron_kernels.clip._noise import NoiseStream
from agron_kernels.integrations import agron

DATA = Path(__file__).parent / "data"


def signatures(module):
    """A line for each public function, class, method and property, without annotations."""

    def line(name, function):
        signature = inspect.signature(function)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        return f"{module.__name__}.{name}{inspect.Signature(bare)}"

    for name in module.__all__:
        value = getattr(module, name)
        if callable(value):
            yield line(name, value.__init__ if isinstance(value, type) and not issubclass(value, tuple) else value)
        for key in dir(value) if isinstance(value, type) else ():
            member = inspect.getattr_static(value, key)
            ours = getattr(getattr(member, "fget", member), "__module__", None) or ""
            if ours.startswith("agron_kernels") and (not key.startswith("_") or key == "__call__"):
                yield line(f"{name}.{key}", member) if callable(member) else f"{module.__name__}.{name}.{key}"


def public_modules():
    hosts = [pytest.importorskip(f"agron_kernels.integrations.{name}") for name in ("transformers", "trl", "lightning")]
    return [ak, ak.algorithms, agron, *hosts]


def test_public_signatures():
    found = [line for module in public_modules() for line in signatures(module)]
    assert found == (DATA / "signatures.txt").read_text().splitlines()


def test_the_noise_stream(backend):
    pinned = json.loads((DATA / "noise_stream.json").read_text())
    grad = torch.zeros(len(pinned["values"]))
    parameters = with_grads(*[None] * pinned["position"], grad)
    ak.add_grad_noise_(parameters, 1.0, generator=torch.Generator().manual_seed(pinned["seed"]), backend=backend)
    assert_close(grad, pinned["values"], scale=250)


class Run:
    """A run with one of each class that saves a state. The fixtures hold it after three calls, and after six."""

    def __init__(self):
        self.model, self.other = nn.Linear(3, 2), nn.Linear(3, 2).bfloat16()
        self.ema = ak.EMA(self.model, 0.9, warmup="ratio", update_every=2)
        self.optimizer = ak.AdamW(self.model.parameters(), 0.1, ema=self.ema)
        self.loss_scale = ak.LossScale(8.0, window=2)
        options = {"accumulate": 2, "max_norm": 1.0, "noise_std": 0.1, "loss_scale": self.loss_scale}
        self.step = ak.TrainStep(
            self.model, self.optimizer, loss_fn=lambda model, x: model(x).square().sum(), **options
        )
        self.accumulator = ak.GradAccumulator(self.other.parameters(), 2)
        self.half_optimizer = ak.AdamW(self.other.parameters(), 0.1, noise_std=0.1)

    def advance(self, calls):
        for call in calls:
            x = torch.arange(3.0) - call
            self.step(x, batch_weight=call + 1)
            if self.accumulator.backward(self.other(x.bfloat16()).sum(), call + 1):
                self.accumulator.flush()
                self.half_optimizer.step()
                self.half_optimizer.zero_grad()

    def state(self):
        return {name: part.state_dict() for name, part in vars(self).items()}


def assert_same_state(found, expected, compare):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_same_state(found[key], value, compare)
    elif isinstance(expected, list) and expected and isinstance(expected[0], dict):  # parameter groups
        for group, value in zip(found, expected, strict=True):
            assert_same_state(group, value, compare)
    elif isinstance(expected, torch.Tensor):
        compare(found, expected)
    else:
        assert found == expected


def test_version_1_of_the_core_states_loads_and_continues():
    saved, run = torch.load(DATA / "formats" / "core_v1.pt", weights_only=True), Run()
    for name, part in vars(run).items():
        part.load_state_dict(saved["before"][name])
    assert_same_state(run.state(), saved["before"], assert_same_bits)
    run.advance(range(3, 6))
    assert_same_state(run.state(), saved["after"], lambda a, b: torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-5))


class CompactRun:
    """Both compact forms, with both guards."""

    def __init__(self, state_dtypes=("int8", "bfloat16")):
        self.model = nn.ParameterList([torch.ones(128, 32).bfloat16(), torch.ones(5).half()])
        groups = [{"params": [p], "state_dtype": own} for p, own in zip(self.model, state_dtypes, strict=True)]
        self.optimizer = ak.AdamW(groups, 0.01, skip=ak.SpikeSkip(window=4), clip=ak.AdaGC(warmup_steps=1))

    def state(self):
        return {name: part.state_dict() for name, part in vars(self).items()}


@pytest.mark.parametrize(("form", "state_dtypes"), [("saved", ("int8", "bfloat16")), ("widened", ("float32",) * 2)])
def test_version_2_of_the_optimizers_state_keeps_its_meaning(form, state_dtypes):
    saved, run = torch.load(DATA / "formats" / "optimizer_v2.pt", weights_only=True), CompactRun(state_dtypes)
    for name, part in vars(run).items():
        part.load_state_dict(saved["saved"][name])
    assert_same_state(run.state(), saved[form], assert_close if form == "widened" else assert_same_bits)


def test_version_1_of_the_algorithms_states_loads():
    saved = torch.load(DATA / "formats" / "algorithms_v1.pt", weights_only=True)
    assert len(saved) == 8 and saved["ema"]["shadow"] and saved["gradient_noise"]["noise"]["count"] == 2
    for name, state in saved.items():
        algorithm = ak.algorithms.build_algorithm(name)
        algorithm.load_state_dict(state)
        assert_same_state(algorithm.state_dict(), state, assert_same_bits)


def test_version_1_of_the_trainers_file_loads():
    pytest.importorskip("transformers")
    from agron_kernels.integrations import _trainer_state

    saved, ema = _trainer_state.load(DATA / "formats" / "trainer_v1"), ak.EMA(nn.Linear(3, 2))
    ema.load_state_dict(saved["ema"])
    assert_same_state(ema.state_dict(), saved["ema"], assert_same_bits)
    assert NoiseStream.from_state(saved["noise"]).state_dict() == saved["noise"]


def test_version_1_of_the_slow_weights_and_of_lightnings_average_loads():
    saved = torch.load(DATA / "formats" / "averages_v1.pt", weights_only=True)
    for name in ("swa", "lookahead"):
        (algorithm := ak.algorithms.build_algorithm(name)).load_state_dict(saved[name])
        assert saved[name]["weights"] and saved[name]["count"]
        assert_same_state(algorithm.state_dict(), saved[name], assert_same_bits)
    callback = pytest.importorskip("agron_kernels.integrations.lightning").EMACallback(0.9)
    callback.load_state_dict(saved["EMACallback"])
    callback.on_fit_start(None, nn.Linear(3, 2))
    assert_same_state(callback.ema.state_dict(), saved["EMACallback"]["ema"], assert_same_bits)
