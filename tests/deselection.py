"""A pytest plugin for the markers `needs_card` and `deselect_if`.

On a card a skipped test fails `make gpu-check`. A test that cannot apply is therefore deselected, and the summary says
how many were and why.
"""

from collections import Counter

import devices
import pytest

_COUNTS = pytest.StashKey[dict[str, int]]()


def _reason(item):
    if devices.IS_PRETEND and (mark := item.get_closest_marker("needs_card")):
        return f"the pretend device has no {mark.args[0]}"
    return next((mark.kwargs["reason"] for mark in item.iter_markers("deselect_if") if mark.args[0]), None)


@pytest.hookimpl(trylast=True)  # after -m and -k, so that only wanted tests are counted
def pytest_collection_modifyitems(config, items):
    dropped = [item for item in items if _reason(item)]
    items[:] = [item for item in items if not _reason(item)]
    config.hook.pytest_deselected(items=dropped)
    config.stash[_COUNTS] = counts = dict(Counter(map(_reason, dropped)))
    if hasattr(config, "workeroutput"):  # under pytest-xdist, only the workers collect
        config.workeroutput["deselected"] = counts


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    if counts := getattr(node, "workeroutput", {}).get("deselected"):
        node.config.stash[_COUNTS] = counts


def pytest_terminal_summary(terminalreporter, config):
    for reason, count in config.stash.get(_COUNTS, {}).items():
        terminalreporter.write_line(f"{count} deselected: {reason}")
