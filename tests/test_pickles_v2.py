"""What the second release stored, as whole objects and as states, loads and continues."""

from pathlib import Path

import pickled_runs
import pickled_runs_v2 as runs
import pytest
import torch

FIXTURE = Path(__file__).parent / "data" / "formats" / "pickles_v2.pt"
each_run = pytest.mark.parametrize("kind", runs.RUNS, ids=lambda kind: kind.__name__)


def saved(kind):
    return torch.load(FIXTURE, weights_only=True)[kind.__name__]


@each_run
def test_a_pickle_continues(kind):
    runs.assert_continues(pickled_runs.unpickled(saved(kind)["pickle"]), saved(kind)["after"])


@each_run
def test_the_states_continue(kind):
    runs.assert_continues(runs.resumed(kind, saved(kind)["states"]), saved(kind)["after"])


@pytest.mark.parametrize("kind", [kind for kind in runs.RUNS if kind is not runs.Losses], ids=lambda k: k.__name__)
def test_the_results_depend_on_more_than_the_weights(kind):
    """Otherwise the tests above would pass for a state that is dropped."""
    weights = {name: state for name, state in saved(kind)["states"].items() if name in ("model", "ema")}
    with pytest.raises(AssertionError):
        runs.assert_continues(runs.resumed(kind, weights), saved(kind)["after"])


@each_run
def test_a_pickle_of_today_continues(kind):
    today = runs.record(kind)
    runs.assert_continues(pickled_runs.unpickled(today["pickle"]), today["after"])
