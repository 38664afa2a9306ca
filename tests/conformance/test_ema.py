import copy
import math
import pickle

import pytest
import torch
from layouts import LAYOUTS, SIZES, Guarded
from oracle import assert_close, assert_same_bits, wide
from torch import nn

import agron_kernels as ak


def check_update(averages, tensors, decay, backend):
    truth = [float(decay) * wide(a) + (1 - float(decay)) * wide(t) for a, t in zip(averages, tensors, strict=True)]
    before = [t.clone() for t in tensors]
    ak.ema_update_(averages, tensors, decay, backend=backend)
    for average, expected, tensor, original in zip(averages, truth, tensors, before, strict=True):
        assert_close(average, expected, scale=1)
        assert_same_bits(tensor, original)


def model(dtype=torch.float32):
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).to(dtype)


def disturb(module):
    with torch.no_grad():
        for t in module.state_dict().values():
            t += 1


@pytest.mark.parametrize("wide_average", [False, True])
def test_sizes_at_every_tile_edge(backend, dtype, wide_average):
    kind = torch.float32 if wide_average else dtype
    averages = [Guarded(torch.randn(size).to(kind), offset=size % 2) for size in [*SIZES, 65537]]
    check_update([a.tensor for a in averages], [torch.randn(a.tensor.shape).to(dtype) for a in averages], 0.9, backend)
    for a in averages:
        a.assert_intact()


def test_pairs_match_by_logical_index(backend):
    pairs = [
        [Guarded(torch.randn(3, 4, 5), **side) for side in (a, b)] for a in LAYOUTS.values() for b in LAYOUTS.values()
    ]
    check_update([a.tensor for a, _ in pairs], [b.tensor for _, b in pairs], torch.tensor(0.75), backend)
    for average, _ in pairs:
        average.assert_intact()


def test_an_expanded_source_and_a_shared_one(any_backend):
    shared = torch.randn(5)
    check_update([torch.randn(5) for _ in range(3)], [shared, shared, torch.randn(1).expand(5)], 0.5, any_backend)


def test_the_weight_is_formed_in_double_precision(backend):
    average = torch.zeros(3)
    ak.ema_update_([average], [torch.ones(3)], 1 - 1e-9, backend=backend)
    assert_close(average, [1e-9] * 3)


@pytest.mark.parametrize("decay", [0.0, 0.3, 0.999, 1.0])
def test_equal_values_stay_equal(backend, decay):
    values = torch.cat([torch.randn(100), torch.tensor([math.inf, -math.inf, 3e38, 1e-42, 0.0])])
    average = values.clone()
    ak.ema_update_([average], [values], decay, backend=backend)
    assert_same_bits(average, values)


def test_decays_of_zero_and_one_are_exact(backend):
    average, tensor = torch.tensor([1e20, math.nan, 1.0]), torch.tensor([1.0, 2.0, math.inf])
    before = average.clone()
    ak.ema_update_([average], [tensor], 1.0, backend=backend)
    assert_same_bits(average, before)
    ak.ema_update_([average], [tensor], 0.0, backend=backend)
    assert_same_bits(average, tensor)


def test_integers_are_copied_and_repeats_update_once(any_backend):
    average, counts, flags = torch.zeros(2), torch.zeros(512, dtype=torch.long), torch.zeros(2, dtype=torch.bool)
    one = torch.ones(2)
    ak.ema_update_(
        [average, counts, flags, average[:]], [one, torch.arange(512) + 2**40, ~flags, one], 0.9, backend=any_backend
    )
    assert_close(average, [0.1, 0.1])
    assert torch.equal(counts, torch.arange(512) + 2**40) and flags.all()


@pytest.mark.parametrize(("dtype", "highest"), [(torch.bfloat16, 0.968), (torch.float16, 0.996)])
@pytest.mark.parametrize("decay", [0.999, torch.tensor(0.999)])
def test_a_16_bit_average_moves_or_is_refused(any_backend, dtype, highest, decay):
    averages, tensors = [torch.ones(2), torch.ones(2, dtype=dtype)], [torch.full((2,), 2.0)] * 2
    with pytest.raises(ValueError, match="stalls"):
        ak.ema_update_(averages, tensors, decay, backend=any_backend)
    assert all((average == 1).all() for average in averages)
    ak.ema_update_(averages, tensors, highest, backend=any_backend)
    assert all((average > 1).all() for average in averages)


@pytest.mark.parametrize(
    ("error", "match", "make"),
    [
        (ValueError, r"tensors\[1\] has shape", lambda good: (torch.ones(2, 3), torch.ones(3, 2))),
        (ValueError, r"tensors\[1\] is on meta", lambda good: (torch.ones(2), torch.ones(2, device="meta"))),
        (ValueError, "overlap", lambda good: (good, torch.ones(4))),
        (ValueError, "overlap", lambda good: (torch.ones(4), good)),
        (ValueError, r"averages\[1\] is an expanded", lambda good: (torch.ones(1).expand(2), torch.ones(2))),
        (TypeError, r"averages\[1\]", lambda good: (None, torch.ones(2))),
        (TypeError, r"tensors\[1\]", lambda good: (torch.ones(2), None)),
        (TypeError, r"averages\[1\]", lambda good: (torch.ones(2).long(), torch.ones(2))),
        (TypeError, r"tensors\[1\] must be dense", lambda good: (torch.ones(2), torch.ones(2).to_sparse())),
    ],
)
def test_bad_pairs_are_refused_before_any_write(any_backend, error, match, make):
    good = torch.zeros(4)
    average, tensor = make(good)
    with pytest.raises(error, match=match):
        ak.ema_update_([good, average], [torch.ones(4), tensor], 0.5, backend=any_backend)
    assert not good.any()


def test_bad_arguments():
    with pytest.raises(ValueError, match="decay"):
        ak.ema_update_([], [], 1.5)
    with pytest.raises(ValueError, match="entries"):
        ak.ema_update_([torch.ones(1)], [], 0.5)
    for name, value in {
        "decay": -1,
        "warmup": "linear",
        "update_every": 0,
        "buffers": "keep",
        "backend": "gpu",
    }.items():
        with pytest.raises(ValueError, match=name):
            ak.EMA(model(), **{name: value})


MIXED_DTYPES = pytest.mark.deselect_if(
    torch.__version__ < "2.13", reason="this AveragedModel refuses mixed dtypes before it calls multi_avg_fn"
)


@pytest.mark.parametrize("kind", [torch.float32, pytest.param(torch.bfloat16, marks=MIXED_DTYPES)])
def test_inside_averaged_model(any_backend, kind):
    live = model(kind)
    averaged = torch.optim.swa_utils.AveragedModel(
        live, multi_avg_fn=ak.ema_multi_avg_fn(0.9, backend=any_backend)
    ).float()
    averaged.update_parameters(live)
    first = wide(live[0].weight)
    disturb(live)
    pickle.loads(pickle.dumps(averaged)).update_parameters(live)
    averaged.update_parameters(live)
    assert_close(averaged.module[0].weight, 0.9 * first + 0.1 * wide(live[0].weight))


def constant_model(start, then, dtype=torch.float32, **options):
    layer = nn.Linear(1, 1, bias=False, dtype=dtype)
    nn.init.constant_(layer.weight, start)
    ema = ak.EMA(layer, **options)
    nn.init.constant_(layer.weight, then)
    return ema


def test_a_bfloat16_model_moves_its_average(any_backend):
    ema = constant_model(1, 2, torch.bfloat16, decay=0.999, backend=any_backend)
    for _ in range(1000):
        ema.update()
    assert_close(ema.shadow["weight"], [[1.6323]], 1e-4)
    assert ema.num_updates == 1000 and ema.num_updates.dtype is torch.int64


@pytest.mark.parametrize(
    ("warmup", "formula"),
    [
        (None, lambda d, t: d),
        ("exponential", lambda d, t: d * (1 - math.exp(-t / 2000))),
        ("ratio", lambda d, t: min(d, (1 + t) / (10 + t))),
        ("power", lambda d, t: min(d, 1 - (1 + t) ** (-2 / 3))),
        ("debias", lambda d, t: 1 - (1 - d) / (1 - d**t)),
        (lambda d, t: d / t, lambda d, t: d / t),
    ],
)
@pytest.mark.parametrize("every", [1, 3])
def test_warmups_and_intervals(any_backend, warmup, formula, every):
    layer = nn.Linear(4, 1, bias=False)
    ema, truth = ak.EMA(layer, 0.6, warmup=warmup, update_every=every, backend=any_backend), wide(layer.weight)
    for call in range(1, 21):
        nn.init.normal_(layer.weight)
        ema.update()
        if call % every == 0:
            truth = torch.lerp(wide(layer.weight), truth, formula(0.6, call // every))
        assert_close(ema.shadow["weight"], truth)
    assert ema.num_updates == 20 // every


@pytest.mark.parametrize(
    ("decay", "warmup", "expected"), [(0.9999, None, 0.00995), (0.9999, "debias", 1), (1, "debias", 1)]
)
def test_start_up_bias(decay, warmup, expected):
    ema = constant_model(0, 1, decay=decay, warmup=warmup)
    for _ in range(100):
        ema.update()
    assert_close(ema.shadow["weight"], [[expected]], 1e-4)


@pytest.mark.parametrize(("buffers", "moved"), [("copy", 1), ("average", 0.25), ("ignore", None)])
def test_buffers(any_backend, buffers, moved):
    live = model()
    live.register_buffer("mask", torch.full((3,), -math.inf))
    live.register_buffer("cache", torch.ones(1), persistent=False)
    ema = ak.EMA(live, 0.75, buffers=buffers, backend=any_backend)
    live[1].running_mean = live[1].running_mean + 1  # replaced, not written
    live[1].num_batches_tracked += 7
    ema.update()
    if moved is None:
        assert list(ema.shadow) == [name for name, _ in live.named_parameters()]
    else:
        assert ema.shadow.keys() == live.state_dict().keys()
        assert_close(ema.shadow["1.running_mean"], [moved] * 4)
        assert ema.shadow["1.num_batches_tracked"] == 7 and (ema.shadow["mask"] == -math.inf).all()


def test_names_leave_out_wrappers_but_not_a_child_called_module():
    inner = nn.ModuleDict({"module": nn.Linear(1, 1, bias=False), "tied": nn.Linear(1, 1, bias=False)})
    inner["tied"].weight = inner["module"].weight
    assert list(ak.EMA(torch.compile(nn.DataParallel(inner), backend="eager")).shadow) == ["module.weight"]


def test_a_shadow_on_the_cpu(any_backend):
    live = model()
    ema, start = ak.EMA(live, 0.5, device="cpu"), wide(live[0].bias)
    disturb(live)
    ema.update()
    assert all(t.is_cpu for t in [*ema.shadow.values(), ema.num_updates])
    assert_close(ema.shadow["0.bias"], start + 0.5)


def test_swapped_restores_every_bit_also_on_an_error():
    live = model(torch.bfloat16)
    ema = ak.EMA(live)
    disturb(live)
    before, averages = copy.deepcopy(live.state_dict()), copy.deepcopy(ema.shadow)
    with pytest.raises(RuntimeError, match="inside swapped"), ema.swapped():
        with ema.swapped():
            pass
        assert_same_bits(live[0].weight, averages["0.weight"].bfloat16())
        ema.update()
    for name, t in live.state_dict().items():
        assert_same_bits(t, before[name])
        assert_same_bits(ema.shadow[name], averages[name])


def test_copy_to_another_model():
    ema, other = ak.EMA(model()), model()
    ema.copy_to(other)
    assert_same_bits(other[0].weight, ema.shadow["0.weight"])
    with pytest.raises(ValueError, match=r"0\.weight"):
        ema.copy_to(nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4)))


def test_a_loaded_state_continues_exactly(tmp_path):
    live = model()
    first, second = (ak.EMA(live, warmup="ratio", update_every=2) for _ in range(2))
    for _ in range(3):
        disturb(live)
        first.update()
    torch.save(first.state_dict(), tmp_path / "ema.pt")
    second.load_state_dict(torch.load(tmp_path / "ema.pt", weights_only=True))
    first.update()
    second.update()
    assert second.num_updates == 2
    assert_same_bits(second.shadow["0.weight"], first.shadow["0.weight"])


def test_short_forms_of_a_state():
    shadow = {"weight": torch.full((1, 1), 5.0)}
    plain, warmed = constant_model(0, 0), constant_model(0, 0, warmup="power")
    plain.load_state_dict({"shadow": shadow})
    with pytest.raises(ValueError, match="num_updates"):
        warmed.load_state_dict({"shadow": shadow})
    warmed.load_state_dict({"shadow": shadow, "num_updates": 4000})
    assert plain.shadow["weight"] == warmed.shadow["weight"] == 5 and warmed.num_updates == 4000


def test_a_state_that_does_not_fit_changes_nothing():
    ema = ak.EMA(model())
    before = ema.shadow["0.weight"].clone()
    shadow = {name: t + 1 for name, t in ema.shadow.items() if name != "1.bias"}
    with pytest.raises(ValueError, match=r"missing: 1.bias; unexpected: extra; other shape: 0.bias \(2,\)"):
        ema.load_state_dict({"shadow": shadow | {"extra": torch.ones(1), "0.bias": torch.ones(2)}})
    with pytest.raises(ValueError, match="upgrade"):
        ema.load_state_dict(ema.state_dict() | {"version": 2})
    assert_same_bits(ema.shadow["0.weight"], before)


def test_a_swap_shows_inside_an_open_autocast_block():
    layer, x = nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    nn.init.zeros_(layer.weight)
    ema = ak.EMA(layer)
    nn.init.ones_(layer.weight)
    with torch.no_grad(), torch.autocast("cpu"):
        assert layer(x) == 1
        with ema.swapped():
            assert layer(x) == 0
        assert layer(x) == 1


def test_a_replaced_submodule_is_followed_or_refused():
    live = model()
    ema = ak.EMA(live, 0.0)
    live[0] = nn.Linear(3, 4)
    ema.update()
    assert_same_bits(ema.shadow["0.weight"], live[0].weight)
    live.append(nn.Linear(4, 4))
    with pytest.raises(ValueError, match=r"unexpected: 2\.weight"):
        ema.update()
