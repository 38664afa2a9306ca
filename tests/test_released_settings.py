"""Checkpoints from before LAMB had `always_adapt` and Muon `flatten` load strictly, and newer ones keep those settings.

The release before them wrote the fixture once, with itself on the path:

    python -c "import test_released_settings as test; test.write()"
"""

import copy
import shutil
import tempfile
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import agron_kernels as ak

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

FIXTURE = Path(__file__).parent / "data" / "formats" / "distributed_lamb_muon_v1.zip"
LAYOUTS = {"plain": None, "named": StateDictOptions(), "flat": StateDictOptions(flatten_optimizer_state_dict=True)}


class Run:
    """Each step starts from the same weights, so that only the optimizer needs saving."""

    def __init__(self, name, layout, **settings):
        self.model, self.options = nn.Conv1d(4, 6, 3), LAYOUTS[layout]
        self.optimizer = getattr(ak, name)(self.model.parameters(), 0.1, weight_decay=0.0, **settings)

    def move(self, step):
        params = list(self.model.parameters())
        for p in params:
            p.detach().fill_(5.0)
            p.grad = torch.sin(torch.arange(p.numel(), dtype=torch.float64) ** 2 + step).float().view(p.shape)
        self.optimizer.step()
        return torch.cat([p.detach().flatten() - 5 for p in params])

    def state_dict(self):
        if self.options is None:
            return self.optimizer.state_dict()
        return get_optimizer_state_dict(self.model, self.optimizer, options=self.options)

    def load_state_dict(self, state):
        if self.options is None:
            return self.optimizer.load_state_dict(state)
        return set_optimizer_state_dict(self.model, self.optimizer, state, options=self.options)


def write():
    with tempfile.TemporaryDirectory() as folder:
        runs = {f"{name} {layout}": Run(name, layout) for name in ("LAMB", "Muon") for layout in LAYOUTS}
        for run in runs.values():
            run.move(0)
        dcp.save(runs, checkpoint_id=folder)
        torch.save({key: run.move(1) for key, run in runs.items()}, Path(folder, "moves.pt"))
        shutil.make_archive(FIXTURE.with_suffix(""), "zip", folder)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("name", "settings", "error"),
    [("LAMB", {}, 1e-5), ("LAMB", {"always_adapt": True}, 1e-5), ("Muon", {"flatten": True}, 0.03)],  # it was bfloat16
)
def test_an_older_checkpoint_goes_on_as_it_began(name, settings, error, layout, tmp_path):
    with zipfile.ZipFile(FIXTURE) as archive:
        archive.extractall(tmp_path)
    run, key = Run(name, layout, **settings), f"{name} {layout}"
    dcp.load({key: run}, checkpoint_id=tmp_path)
    expected = torch.load(tmp_path / "moves.pt")[key]
    assert (run.move(1) - expected).norm() < error * expected.norm()


@pytest.mark.parametrize("is_distributed", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("name", "saved", "given"),
    [
        *(("LAMB", {"always_adapt": a}, {"always_adapt": b}) for a in (False, True) for b in (False, True)),
        ("Muon", {"flatten": False, "split": (2, 2)}, {"flatten": True}),
        ("Muon", {"flatten": True}, {"flatten": False}),
    ],
)
def test_a_newer_one_keeps_its_settings(name, saved, given, layout, is_distributed, tmp_path):
    first, second = Run(name, layout, **saved), Run(name, layout, **given)
    first.move(0)
    if is_distributed:
        dcp.save({"run": first}, checkpoint_id=tmp_path)
        dcp.load({"run": second}, checkpoint_id=tmp_path)
    else:
        torch.save(first.state_dict(), tmp_path / "state.pt")
        second.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert {key: second.optimizer.param_groups[0][key] for key in saved} == saved
    assert torch.equal(second.move(1), first.move(1))


def test_a_setting_that_is_written_into_a_saved_group_wins():
    run = Run("LAMB", "plain")
    saved = copy.deepcopy(run.state_dict())
    assert saved["version"] == 3 and not saved["param_groups"][0]["always_adapt"]
    saved["param_groups"][0]["always_adapt"] = True
    run.load_state_dict(saved)
    assert run.optimizer.param_groups[0]["always_adapt"] is True
    assert run.optimizer.param_groups[0]["betas"] == (0.9, 0.999) and run.state_dict()["version"] == 1
