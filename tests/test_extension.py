"""The extension called directly. It trusts no caller with a raw pointer."""

import itertools
import math
import random
import sys
from array import array

import oracle
import pytest
import torch
from oracle import assert_same_bits, with_grads
from torch._subclasses import FakeTensorMode

import agron_kernels as ak
from agron_kernels._backends import extension
from agron_kernels._backends.loss_protocol import Finished, Kind, Loss, Upstream
from agron_kernels._backends.protocol import Attached, Batch

C = extension.module
pytestmark = [
    pytest.mark.skipif(not C, reason="the extension is not built"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
]


@pytest.fixture(params=[True, False], ids=["libtorch", "bindings"])
def either_way(request):
    """Both ways in which the extension reaches torch."""
    C.call_libtorch_directly(request.param)
    yield
    C.call_libtorch_directly(True)


@pytest.mark.skipif(sys.platform != "linux", reason="tested only there")
def test_libtorch_is_reached_directly():
    """If a new torch fails this, results are still right, but torch_api.cpp needs its names."""
    assert C.calls_libtorch_directly()


def resized(t, nbytes):
    t.untyped_storage().resize_(nbytes)
    return t


def fake(shape):
    with FakeTensorMode():
        return torch.empty(shape)


BAD = {
    "smaller": lambda shape: torch.ones(*shape[:-1], shape[-1] - 1),
    "expanded": lambda shape: torch.ones(1).expand(shape),
    "freed": lambda shape: resized(torch.ones(shape), 0),
    "shrunken": lambda shape: resized(torch.ones(shape), 4 * math.prod(shape) - 4),
    "offset into a shrunken storage": lambda shape: resized(torch.ones(2, *shape)[1], 4 * math.prod(shape)),
    "negated": lambda shape: torch._neg_view(torch.ones(shape)),
    "zero tensor": lambda shape: torch._efficientzerotensor(shape),
    "offset into a zero tensor": lambda shape: torch._efficientzerotensor((2, *shape))[1],
    "meta": lambda shape: torch.ones(shape, device="meta"),
    "fake": fake,
    "functional": lambda shape: torch._to_functional_tensor(torch.ones(shape)),
    "batched": lambda shape: torch._C._functorch._add_batch_dim(torch.ones(2, *shape), 0, 1),
    "nested": lambda shape: torch._nested_tensor_from_tensor_list([torch.ones(shape[1:])] * shape[0]),
    "sparse": lambda shape: torch.ones(shape).to_sparse(),
    "float64": lambda shape: torch.ones(shape, dtype=torch.float64),
    "integer": lambda shape: torch.ones(shape, dtype=torch.int32),
    "no tensor": lambda shape: [1.0] * shape[-1],
}
if torch.cuda.is_available():
    BAD["cuda"] = lambda shape: torch.ones(shape, device="cuda")
bad_tensors = pytest.mark.parametrize("make", BAD.values(), ids=BAD)


@bad_tensors
def test_a_table_refuses(make, either_way):
    for columns in ([[torch.ones(3, 4)], [make((3, 4))]], [[make((3, 4))], [torch.ones(3, 4)]]):
        with pytest.raises(C.Irregular):
            C.TensorTable(columns, False)


@bad_tensors
def test_the_buffer_refuses(make):
    buffer = C.AccumulationBuffer([(4, 4)], [(4, 1)])
    for flat, grad in ((torch.ones(16), make((4, 4))), (make((16,)), torch.ones(4, 4))):
        with pytest.raises(C.Irregular):
            buffer.add(flat, [0], (grad,), 1.0, 2)
    assert buffer.filled == [False]


@bad_tensors
def test_the_row_kernels_refuse(make):
    def row_grad(logits, stats, factors, out, value, logsumexp, entropy, **fields):
        C.row_grad(logits, Loss(Kind.TOKENS, **fields), stats, factors, Upstream(value, logsumexp, entropy), out, 2)

    fields = {"keep": torch.ones(3).bool(), "target": torch.ones(3).long(), "class_weight": torch.ones(4)}
    good = fields | {name: torch.ones(3) for name in (*Upstream._fields, "target_weight", "row_weight")}
    good |= {"logits": torch.ones(1, 3, 4), "stats": torch.ones(7, 3), "out": torch.ones(1, 3, 4)}
    row_grad(**(good := good | {"factors": torch.ones(4)}))
    for name, argument in good.items():
        if not (name == "stats" and make is BAD["smaller"]):  # the last statistic is not needed
            with pytest.raises(C.Irregular):
                row_grad(**good | {name: make(argument.shape)})
    with pytest.raises(C.Irregular):
        C.row_stats(good["logits"], Loss(Kind.TOKENS, **fields), make((3, 3)), 2)


@bad_tensors
def test_the_finish_refuses(make):
    def finish(keep, target, **results):
        C.finish(Loss(Kind.TOKENS, keep=keep, target=target), Finished(**results))

    good = {name: torch.ones(3) for name in ("value", "z_term", "logsumexp", "entropy")}
    good |= {"stats": torch.ones(7, 3), "factors": torch.ones(4), "is_top1": torch.ones(3).bool()}
    finish(**(good := good | {"keep": torch.ones(3).bool(), "target": torch.ones(3).long()}))
    for name, argument in good.items():
        with pytest.raises(C.Irregular):
            finish(**good | {name: make(argument.shape)})


def test_a_write_is_seen_by_autograd_and_by_no_lazy_clone(either_way):
    original = torch.ones(4)
    with torch.inference_mode():
        unversioned = torch.ones(4)
    averages, sources = [torch.ones(4), original._lazy_clone(), unversioned], [torch.zeros(4) for _ in range(3)]
    ak.ema_update_(averages, sources, 0.5, backend="native")
    assert [t._version for t in (*averages[:2], *sources)] == [1, 1, 0, 0, 0]
    assert torch.cat(averages).tolist() == [0.5] * 12 and original.tolist() == [1] * 4


@pytest.mark.parametrize("count", [5, 255, 256, 3000])
def test_one_overlap_is_found_among_many_tensors(count):
    rng = random.Random(count)
    pool = torch.empty(3 * count, dtype=torch.bfloat16)
    apart = [*pool.split(3)[: count // 2], *(torch.empty(rng.choice([2, 70_000])) for _ in range(count - count // 2))]
    for _ in range(20):
        rng.shuffle(apart)
        assert not C.TensorTable.scan([apart], False).odd
        victim = rng.randrange(1, count)
        inside = rng.choice([apart[victim][-1:], apart[victim][:1]])
        assert C.TensorTable.scan([[inside, *apart[1:]]], False).odd == [0, victim]


@bad_tensors
def test_a_scan_leaves_out_just_the_odd_entry(make):
    columns, attached = [[torch.ones(3, 4) for _ in range(3)] for _ in range(2)], Attached(list(torch.zeros(3)))
    columns[1][1] = make((3, 4))
    table = C.TensorTable.scan(columns, False, attached)
    assert (table.odd, table.positions) == ([1], [0, 2])
    assert table.layout(2) == C.TensorTable([[a, None, c] for a, _, c in columns], False, attached).layout(2)
    table.bump_versions([False, True])
    assert [column[i]._version for column in columns for i in (0, 2)] == [0, 0, 1, 1]


def test_the_layout_is_the_same_without_the_extension():
    columns = [[torch.ones(2).half(), None, torch.ones(0), torch.ones(5)] for _ in range(3)]
    columns[1][3], columns[2][0] = torch.ones(5).bfloat16(), None
    for width, attached in itertools.product((1, 2, 3), (None, Attached(list(torch.zeros(4))))):
        table = C.TensorTable(columns[:width], False, attached)
        assert table.layout(width) == Batch(columns[:width], torch.device("cpu"), None, attached, width).layout()


def test_arguments_that_do_not_belong_together():
    def table(*entry, attached=None):
        return C.TensorTable([[t] for t in entry], False, attached)

    def step(*entry, counts=(torch.ones(()),), scales=(), **changes):  # noqa: B008
        settings = {"rule": "adam", "hyperparameters": bytes(72), "group_of": bytes(8), "slots": 2, "ema_weights": [0]}
        settings |= {"counters": [], "has_directions": False, "norms": None}
        attached = None if counts is None else Attached(list(counts), [[own] for own in scales])
        C.step(table(*entry, attached=attached), C.Adjustment(1.0, 1.0), C.Step(**settings | changes), 2)

    block, codes = torch.ones(32), [torch.zeros(32, dtype=dtype) for dtype in (torch.int8, torch.uint8)]
    step(block, block.clone(), *codes, None, None, scales=torch.ones(2, 1))
    x, buffer = torch.ones(4), C.AccumulationBuffer([(4,)], [(1,)])
    step(*torch.ones(4, 4), None, None)
    calls = [
        lambda: C.TensorTable([[x], []], False),
        lambda: C.TensorTable([[torch.ones(2, 3).T]], True),
        lambda: C.blend(table(x), 0, 1.0, 2),
        lambda: C.blend(table(x, None), 0, 1.0, 2),
        lambda: C.blend(table(x, x), 7, 1.0, 2),
        lambda: C.norm(table(x), -1.0, 1.0, None, 2),
        lambda: C.norm(table(x), 2.0, 1.0, torch.ones(0), 2),
        lambda: C.scale_noise(C.TensorTable([[x, x]], False), C.Adjustment(1.0, 1.0, starts=[0]), 2),
        lambda: C.TensorTable.scan([[x]], False, only=[1]),
        lambda: step(x, x, x.half(), x, None, None),
        lambda: step(x, x.half(), x, x, None, None),
        lambda: step(x, x, x, x, None),
        lambda: step(x, x, x, x, None, None, counts=None),
        lambda: step(x, x, x, x, None, None, counts=[None]),
        lambda: step(x, x, x, x, None, None, counts=[torch.ones(0)]),
        lambda: step(x, x, x, x, None, None, rule="sgd?"),
        lambda: step(x, x, x, x, None, None, hyperparameters=bytes(64)),
        lambda: step(x, x, x, x, None, None, group_of=b""),
        lambda: step(x, x, x, x, None, None, counters=[x[0]]),
        lambda: step(x, x, x, x, None, None, norms=torch.ones(1).double()),
        lambda: step(x, x, x, x, None, x.half()),
        lambda: step(x, x, x, x.bfloat16(), None, None),
        lambda: step(x, x, x, x, None, x, None, has_directions=True),
        lambda: step(block, block, *codes, None, None),
        lambda: step(block, block, *codes, None, None, scales=[torch.ones(1), torch.ones(0)]),
        lambda: step(x, x, codes[0][:4], codes[1][:4], None, None, scales=torch.ones(2, 1)),
        lambda: C.AccumulationBuffer([(4,)], [(2,)]),
        lambda: buffer.add(torch.ones(16), [1], (x,), 1.0, 2),
        lambda: buffer.add(torch.ones(16), [0, 0], (x, x), 1.0, 2),
        lambda: C.use_instruction_set("mmx"),
    ]
    for call in calls:
        with pytest.raises(ValueError):
            call()
    assert (x == 1).all()


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16])
def test_conversions_are_exact_for_every_16_bit_value(backend, kind):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(kind)
    widened = torch.zeros(len(values))
    ak.ema_update_([widened], [values], 0.0, backend=backend)
    torch.testing.assert_close(widened, values.float(), rtol=0, atol=0, equal_nan=True)
    # Each value, each tie between neighbours, and the float32 values on both sides of the tie.
    ties = ((widened[:-1].double() + widened[1:].double()) / 2).float()
    beyond = torch.tensor([65519.9, 65520.0, 1e5, -3.4e38, 1e-45])
    sources = torch.cat([widened, ties, ties.nextafter(widened[1:]), ties.nextafter(widened[:-1]), beyond])
    rounded = torch.zeros(len(sources), dtype=kind)
    ak.ema_update_([rounded], [sources], 0.0, backend=backend)
    torch.testing.assert_close(rounded, sources.to(kind), rtol=0, atol=0, equal_nan=True)


def test_every_thread_count_gives_the_same_bits():
    def results(threads):
        torch.set_num_threads(threads)
        logits = wide_rows.clone().requires_grad_()
        loss = ak.cross_entropy(logits, torch.tensor([0, 5, 199_999]), label_smoothing=0.1) + ak.z_loss(narrow_rows)
        loss.backward()
        parameters = with_grads(logits.grad, *narrow_rows.clone().split(1000))
        norm = ak.clip_grad_norm_(parameters, 1.0, noise_std=0.1, generator=oracle.seeded()[0])
        return [loss, norm, ak.grad_norm(parameters, 3.0), *(p.grad for p in parameters)]

    wide_rows, narrow_rows, before = torch.randn(3, 200_000), torch.randn(70_000, 8), torch.get_num_threads()
    try:
        for one, two, five in zip(results(1), results(2), results(5), strict=True):
            assert_same_bits(two, one)
            assert_same_bits(five, one)
    finally:
        torch.set_num_threads(before)


def test_the_callers_denormals_are_left_alone():
    ak.ema_update_([torch.zeros(1 << 18)], [torch.ones(1 << 18)], 0.5)
    assert (torch.full((1 << 18,), 1e-30) * 1e-10).view(torch.int32).all()


@pytest.mark.slow
def test_a_tensor_of_more_than_2_to_the_31_elements():
    size = 2**31 + 1000
    grad, small = torch.full((size,), 2.0, dtype=torch.bfloat16), torch.zeros(3, dtype=torch.bfloat16)
    grad[-1] = 2.0**15
    parameters, (generator, key) = with_grads(small, grad), oracle.seeded()
    norm = math.sqrt(4 * (size - 1) + 2**30)
    oracle.assert_close(ak.clip_grad_norm_(parameters, norm / 2, backend="native"), norm)
    assert grad[-1] == 2**14 and grad[:-1].aminmax() == (1, 1)
    ak.ema_update_([grad], [grad.new_zeros(size)], 0.0, backend="native")
    assert grad.aminmax() == (0, 0)
    ak.add_grad_noise_(parameters, 1.0, generator=generator, backend="native")
    oracle.assert_close(grad[-2000:], oracle.normals(key, 1, (2000,), start=size - 2000), scale=250)


def test_members_are_the_same_only_in_the_same_groups_and_order():
    a, b, c = members = tuple(object() for _ in range(3))

    def holds(*lists):
        return C.same_members([{"params": own} for own in lists], "params", members, array("q", [0, 0, 1]).tobytes())

    assert holds([a, b], [c])
    others = [([a], [b, c]), ([b, a], [c]), ([a, b],), ([a, b], [c, c]), ([a, b], [], [c]), ((a, b), [c]), ()]
    assert not any(holds(*lists) for lists in others)
    assert not C.same_members([{}], "params", (), b"") and not C.same_members([None], "params", (), b"")
    with pytest.raises(ValueError, match="a group for each member"):
        C.same_members([{"params": [a]}], "params", (a,), b"")


@pytest.mark.parametrize("is_in_mode", [False, True])
def test_versions_rise_on_both_sides_of_tensors_that_have_none(either_way, is_in_mode):
    usual = [torch.ones(2) for _ in range(3)]
    with torch.inference_mode():
        without = [torch.ones(2) for _ in range(2)]
    with torch.inference_mode(is_in_mode):
        C.TensorTable([[usual[0], without[0], usual[1], without[1], usual[2]]], False).bump_versions([True])
    assert [t._version for t in usual] == [1, 1, 1]
