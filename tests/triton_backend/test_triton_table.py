"""The pointer table and its cache."""

from __future__ import annotations

import sys
from array import array
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from triton_support import DEVICE, assert_close, batch, kernels, randn

from agron_kernels._backends.protocol import Batch
from agron_kernels._backends.triton import table
from agron_kernels._backends.triton.table import table_of


@pytest.fixture(autouse=True)
def _small_cache(monkeypatch):
    monkeypatch.setattr(table, "_cache", table._Cache(100_000))


def imaginary(sizes) -> Batch:
    """A batch of float32 tensors that hold no memory, whose layout costs nothing, as with the extension."""
    layout = array("q", [word for i, n in enumerate(sizes) for word in (i, n, 64 * (i + 1), 0)]).tobytes()
    return Batch([[]], DEVICE, SimpleNamespace(layout=lambda: layout))


def test_equal_layouts_share_one_upload():
    column = [randn(5), randn(7)]
    assert table_of(batch(column)) is table_of(batch([t.view(-1) for t in column]))


def test_any_change_makes_a_new_table():
    x = randn(8)
    variants = [[x], [x[:4]], [x[4:]], [None, x], [x.view(torch.bfloat16)[:8]]]
    tables = [*(table_of(batch(column)) for column in variants), table_of(batch([x]), [3]), table_of(batch([x]), [4])]
    assert len({id(t) for t in tables}) == len(tables)


def test_moved_storage_is_followed():
    x = randn(100)
    kernels.norm(batch([x]), 2)
    x.data = torch.ones(100, device=DEVICE)
    assert kernels.norm(batch([x]), 2) == 10


def test_streams_do_not_share_a_table(monkeypatch):
    first = table_of(imaginary([1]))
    monkeypatch.setattr(table, "_current_stream", lambda device: 12345)
    assert table_of(imaginary([1])) is not first


def test_cache_is_bounded_and_safe_for_threads():
    sizes = [1 + k % 150 for k in range(600)]
    with ThreadPoolExecutor(4) as pool:
        tables = list(pool.map(lambda n: table_of(imaginary([n])), sizes))
    assert [t.words[t.chunks + table.NUMEL.value].item() for t in tables] == sizes
    assert 90 < len(table._cache._tables) < 100


def test_cache_drops_what_was_used_longest_ago():
    busy, idle = table_of(imaginary([1])), table_of(imaginary([2]))
    for n in range(3, 300):
        table_of(imaginary([n]))
        assert table_of(imaginary([1])) is busy
    assert table_of(imaginary([2])) is not idle


def test_table_larger_than_the_cache_is_kept():
    huge = imaginary([2**33])
    assert table_of(huge) is table_of(huge)


def test_captured_table_is_its_own_and_is_kept(monkeypatch):
    monkeypatch.setattr(table, "_captured", [])
    eager = table_of(imaginary([1]))
    with monkeypatch.context() as capture:
        capture.setattr(table, "_is_capturing", lambda device: True)
        captured = [table_of(imaginary([n])) for n in (1, 2)]
    assert captured[0] is not eager and table_of(imaginary([2])) is not captured[1]
    assert all(kept is t for (kept, _), t in zip(table._captured, captured, strict=True))


def test_one_group_for_each_dtype_that_has_elements():
    column = [randn(n, dtype=dtype) for n, dtype in [(3, torch.bfloat16), (0, torch.float16), (3, torch.float32)] * 50]
    assert [(group.first, group.chunks) for group in table_of(batch(column)).groups] == [(0, 50), (50, 50)]


def test_table_of_a_huge_model_is_small():
    assert table_of(imaginary([10**8] * 700 + [2**33])).words.nbytes < 200_000


def test_chunks_that_have_grown(monkeypatch):
    monkeypatch.setattr(table, "MAX_FULL_CHUNKS", 2)
    column = [randn(5 * table.MIN_CHUNK + 3), randn(9)]
    assert table_of(batch(column)).chunk == 3 * table.MIN_CHUNK
    assert_close(kernels.norm(batch(column), 2), torch.cat(column).double().norm())


def python_steps(function, *args) -> int:
    steps = 0

    def trace(frame, event, argument):
        nonlocal steps
        steps += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(previous)
    return steps


def test_python_does_no_work_for_each_tensor():
    table_of(imaginary([1]), [0])  # NumPy imports some of itself on first use
    few, many = ((imaginary([100] * n), [0] * n) for n in (10, 1000))
    for _ in ("cold", "warm"):
        assert python_steps(table_of, *many) == python_steps(table_of, *few)
