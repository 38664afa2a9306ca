"""The pointer table and its cache."""

from __future__ import annotations

import gc
import sys
import weakref
from array import array
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from triton_support import DEVICE, assert_close, batch, kernels, randn

from agron_kernels._backends.protocol import KIND_BITS, Batch, kind_of
from agron_kernels._backends.triton import table, uploads
from agron_kernels._backends.triton.shapes import SHAPES
from agron_kernels._backends.triton.table import table_of


@pytest.fixture(autouse=True)
def _small_cache(monkeypatch):
    monkeypatch.setattr(table, "table_cache", uploads.Cache(100_000))


def imaginary(sizes) -> Batch:
    """A batch of float32 tensors that hold no memory, whose layout costs nothing, as with the extension."""
    records = array("q", [word for i, n in enumerate(sizes) for word in (i, n, 64 * (i + 1))])
    kind = kind_of([torch.ones(())])
    layout = array("q", [n << KIND_BITS | kind for n in sizes]).tobytes(), records.tobytes()
    return Batch([[]], DEVICE, SimpleNamespace(layout=lambda typed: layout))


def same_uploads(first, second):
    return first.items is second.items and first.records is second.records


def test_equal_layouts_share_one_upload():
    column = [randn(5), randn(7)]
    assert same_uploads(table_of(batch(column)), table_of(batch([t.view(-1) for t in column])))


def test_any_change_makes_a_new_table():
    x = randn(8)
    tables = [table_of(batch(column)) for column in ([x], [x[:4]], [x[4:]], [None, x], [x.view(torch.bfloat16)[:8]])]
    assert len({(id(t.items), id(t.records)) for t in tables}) == len(tables)


def test_tensors_that_only_move_keep_their_items():
    first, second = (table_of(batch(column)) for column in [[randn(5), randn(7)] for _ in range(2)])
    assert first.items is second.items and first.records is not second.records


def test_equal_digests_are_told_apart(monkeypatch):
    monkeypatch.setattr(uploads.extension, "module", SimpleNamespace(digest=lambda data: 0))
    assert [table_of(imaginary([n])).records[table.NUMEL.value].item() for n in (1, 2, 1)] == [1, 2, 1]


def test_moved_storage_is_followed():
    x = randn(100)
    kernels.norm(batch([x]), 2)
    x.data = torch.ones(100, device=DEVICE)
    assert kernels.norm(batch([x]), 2) == 10


def test_streams_do_not_share_a_table(monkeypatch):
    first = table_of(imaginary([1]))
    monkeypatch.setattr(table, "destination", lambda device: (device, 12345))
    second = table_of(imaginary([1]))
    assert second.items is not first.items and second.records is not first.records


def test_equal_records_of_other_dtypes_get_their_own_items():
    x = randn(8)
    tables = [table_of(batch([t])) for t in (x, x.view(torch.bfloat16)[:8], x)]
    assert tables[0].records is tables[1].records
    assert [t.groups[1][0].dtypes[0].name for t in tables] == ["fp32", "bf16", "fp32"]


def test_spare_memory_has_one_borrower_at_a_time_and_one_stream(monkeypatch):
    x = randn(100)
    kernels.norm(batch([x]), 2)
    own = table_of(batch([x]))
    ((key, spare),) = own.spare.items()
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(table, "destination", lambda device: (device, 12345))
        assert table_of(batch([x])).borrow(*key) is not spare
    assert own.borrow(*key) is spare and own.borrow(*key) is not spare
    spare.fill_(-1)
    assert_close(kernels.norm(batch([x]), 2), x.double().norm())
    assert spare.tolist() == [-1]


def test_cache_is_bounded_and_safe_for_threads():
    sizes = [1 + k % 150 for k in range(600)]
    with ThreadPoolExecutor(4) as pool:
        tables = list(pool.map(lambda n: table_of(imaginary([n])), sizes))
    assert [t.records[table.NUMEL.value].item() for t in tables] == sizes
    assert 90 < len(table.table_cache) < 100


def test_cache_drops_what_was_used_longest_ago():
    busy, idle = table_of(imaginary([1])), table_of(imaginary([2]))
    for n in range(3, 300):
        table_of(imaginary([n]))
        assert same_uploads(table_of(imaginary([1])), busy)
    assert table_of(imaginary([2])).records is not idle.records


def test_table_larger_than_the_cache_is_kept():
    cache, huge = uploads.Cache(100), bytes(8000)
    assert cache.uploaded(huge, (DEVICE, 0)) is cache.uploaded(huge, (DEVICE, 0))


def test_captured_table_is_its_own_and_is_not_kept(monkeypatch):
    eager = table_of(imaginary([1]))
    with monkeypatch.context() as capture:
        capture.setattr(table, "destination", lambda device: (device, None))
        captured = [table_of(imaginary([n])) for n in (1, 2)]
    assert captured[0].records is not eager.records and table_of(imaginary([2])).records is not captured[1].records
    used = [weakref.ref(words) for t in captured for words in (t.records, t.items)]
    del captured
    gc.collect()
    assert not any(words() is not None for words in used)


def test_one_group_for_each_dtype_that_has_elements():
    column = [randn(n, dtype=dtype) for n, dtype in [(3, torch.bfloat16), (0, torch.float16), (3, torch.float32)] * 50]
    assert [(group.first, group.chunks) for group in table_of(batch(column)).groups[1]] == [(0, 50), (50, 50)]


def test_table_of_a_huge_model_is_small():
    huge = table_of(imaginary([10**8] * 700 + [2**33]))
    assert huge.items.nbytes + huge.records.nbytes < 200_000


def test_chunks_that_have_grown(monkeypatch):
    monkeypatch.setattr(SHAPES, "most_chunks", 2)
    column = [randn(5 * SHAPES.chunk + 3), randn(9)]
    assert table_of(batch(column)).chunk == 3 * SHAPES.chunk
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
    table_of(imaginary([1]))  # NumPy imports some of itself on first use
    for _ in ("cold", "warm"):
        assert python_steps(table_of, imaginary([100] * 1000)) == python_steps(table_of, imaginary([100] * 10))
