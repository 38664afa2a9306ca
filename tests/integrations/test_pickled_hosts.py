"""What the second release stored under Lightning and Transformers loads and continues."""

from pathlib import Path

import pickled_runs
import pickled_runs_v2 as runs
import pytest
import torch
from integrations import pickled_hosts

FIXTURE = Path(__file__).parents[1] / "data" / "formats" / "pickled_hosts_v2.pt"
pytestmark = [
    pytest.mark.parametrize("kind", pickled_hosts.RUNS, ids=lambda kind: kind.__name__),
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]


def test_a_pickle_continues(kind):
    saved = torch.load(FIXTURE, weights_only=True)[kind.__name__]
    runs.assert_continues(pickled_runs.unpickled(saved["pickle"]), saved["after"])


def test_the_states_continue(kind):
    saved = torch.load(FIXTURE, weights_only=True)[kind.__name__]
    runs.assert_continues(runs.resumed(kind, saved["states"]), saved["after"])


def test_a_pickle_of_today_continues(kind):
    today = runs.record(kind)
    runs.assert_continues(pickled_runs.unpickled(today["pickle"]), today["after"])
