"""LossScale on its own. test_train_step_mindcv.py has the traces of MindSpore's."""

import math
import pickle

import pytest
import torch

import agron_kernels as ak


def trace(scale, overflows):
    values = []
    for overflow in overflows:
        scale.update(bool(overflow))
        values.append(scale.value)
    return values


def test_an_overflow_restarts_the_clean_run():
    assert trace(ak.LossScale(90, 3, 2), [0, 1, 0, 0, 0, 0]) == [90, 30, 30, 90, 90, 270]


def test_the_defaults_double_65536_after_2000():
    assert trace(ak.LossScale(), [0] * 2000)[-2:] == [65536, 131072]


def test_it_stays_at_the_minimum_and_warns_once():
    with pytest.warns(UserWarning, match="minimum loss scale") as caught:
        values = trace(ak.LossScale(minimum=3.0), [1] * 200)
    assert values[13:] == [4.0] + [3.0] * 186
    assert len(caught) == 1


def test_it_never_outgrows_float32():
    assert trace(ak.LossScale(window=1), [0] * 200)[-1] == 2.0**127 <= torch.finfo(torch.float32).max


def test_a_saved_or_pickled_scale_keeps_its_clean_run():
    scale, loaded = ak.LossScale(8, window=3), ak.LossScale(window=3)
    trace(scale, [1, 0, 0])
    loaded.load_state_dict(scale.state_dict())
    assert trace(loaded, [0]) == trace(pickle.loads(pickle.dumps(scale)), [0]) == [8]


@pytest.mark.parametrize(
    "change", [{"value": 0.0}, {"value": math.nan}, {"value": 1e39}, {"clean": -1}, {"version": 2}], ids=str
)
def test_a_bad_state_changes_nothing(change):
    scale = ak.LossScale()
    with pytest.raises(ValueError, match=next(iter(change))):
        scale.load_state_dict({"version": 1, "value": 4.0, "clean": 1} | change)
    assert scale.state_dict() == {"version": 1, "value": 65536.0, "clean": 0}


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("init", 0.5, ValueError),
        ("init", math.inf, ValueError),
        ("init", "8", TypeError),
        ("factor", 1, ValueError),
        ("window", 0, ValueError),
        ("window", 2.5, TypeError),
        ("minimum", 0, ValueError),
    ],
)
def test_bad_arguments_are_named(name, value, error):
    with pytest.raises(error, match=name):
        ak.LossScale(**{name: value})
