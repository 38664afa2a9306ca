"""`ak.checked()` finds a fault in every kernel, and none where there is none."""

import inspect
import math
import os
import subprocess
import sys
import threading

import pytest
import torch
from devices import CUDA_KERNEL, TRITON
from oracle import assert_same_bits
from torch import nn

import agron_kernels as ak
from agron_kernels._backends import extension, native, reference
from agron_kernels._backends.loss_protocol import PairStat, Stat
from agron_kernels._backends.protocol import Backend
from agron_kernels._core import dispatch
from agron_kernels.accumulate._flat_buffer import FlatBuffer
from agron_kernels.checking import _lists, _losses
from agron_kernels.checking._block import CHECKS

PRIMITIVES = [name for name in vars(Backend) if not name.startswith("_")]
OPTIMIZERS = {
    "AdamW": {"amsgrad": True},
    "Adam": {"weight_decay": 0.1, "maximize": True},
    "SGD": {"momentum": 0.9, "nesterov": True},
    "Lion": {},
    "LAMB": {},
    "Muon": {},
}
OUT = 6  # the place of `out` among the arguments of `loss_grad`
OFF = 1.002  # the size of a planted fault

pytestmark = pytest.mark.skipif(extension.module is None, reason="needs the C++ extension")
on_tuned_back_ends = pytest.mark.parametrize("any_backend", ["native", TRITON], indirect=True)


def weights(dtype=torch.float32, size=1.0):
    """The first can have 8-bit state. The others are odd in their length, rank or memory order."""
    tensors = [torch.randn(shape).mul(size).to(dtype) for shape in [(64, 64), (7,), (), (0, 3), (4, 3, 2, 2)]]
    return nn.ParameterList([*tensors[:-1], tensors[-1].contiguous(memory_format=torch.channels_last)])


def with_gradients(model, size=1.0):
    for p in model:
        p.grad = torch.randn_like(p) * size
    return model


def losses(backend):
    logits, teacher, target = torch.randn(5, 37, requires_grad=True), torch.randn(5, 37), torch.arange(5)
    ak.cross_entropy(logits, target, z_weight=0.01, backend=backend).backward()
    stats = ak.token_stats(logits, target, backend=backend)
    (stats.logprob + stats.entropy).sum().backward()
    ak.distillation_loss(logits, teacher, beta=0.5, backend=backend).backward()


def lists(backend, size=1.0):
    model = with_gradients(nn.ParameterList([torch.ones(40)]), size)
    ak.clip_grad_norm_(model.parameters(), max(size, 1e-7), backend=backend)
    ak.ema_update_([torch.randn(40) * size], [model[0].grad], 0.9, backend=backend)


def steps(backend):
    for optimizer in (ak.LAMB, ak.Muon):
        model = with_gradients(nn.ParameterList([torch.randn(8, 8)]))
        optimizer(model.parameters(), lr=0.1, backend=backend).step()


def spoil(tensor, factor=OFF):
    """Change just the last element."""
    tensor.data[(-1,) * tensor.ndim] *= factor


def plant(monkeypatch, backend, primitive, fault):
    """Have `fault(result, *arguments)` run after each call of the kernel."""
    module = dispatch.implementation(backend)
    kernel = getattr(module, primitive)

    def faulty(*arguments):
        result = kernel(*arguments)
        fault(result, *arguments)
        return result

    monkeypatch.setattr(module, primitive, faulty)


FAULTS = {
    "loss_stats": (losses, lambda stats, *_: spoil(stats.values[Stat.NLL])),
    "mixture_sums": (losses, lambda _, *arguments: spoil(arguments[-1][PairStat.VALUE])),
    "loss_finish": (losses, lambda results, *_: spoil(results.value)),
    "loss_grad": (losses, lambda _, *arguments: spoil(arguments[OUT])),
    "norm": (lists, lambda norm, *_: spoil(norm)),
    "scale_noise_": (lists, lambda _, batch, *rest: spoil(batch.columns[0][0])),
    "blend_": (lists, lambda _, batch, *rest: spoil(batch.columns[0][0])),
    "step_": (steps, lambda _, batch, *rest: spoil(batch.columns[1][0])),
    "directions_": (steps, lambda _, batch, *rest: spoil(batch.columns[-2][0], 1.02)),  # it is bfloat16
    "direction_norms": (steps, lambda _, *arguments: spoil(arguments[-1])),
}


def test_every_primitive_has_a_check_with_its_arguments():
    assert set(CHECKS) == {*PRIMITIVES, "accumulate"} and set(PRIMITIVES) == set(reference.__all__)
    for name in PRIMITIVES:
        own, stated = (inspect.signature(f).parameters for f in (CHECKS[name][0], getattr(Backend, name)))
        assert list(own.values())[1:] == list(stated.values())[1:], name


@pytest.mark.parametrize("primitive", PRIMITIVES)
@on_tuned_back_ends
def test_a_fault_in_one_element_is_caught(primitive, any_backend, monkeypatch):
    work, fault = FAULTS[primitive]
    with ak.checked() as report:
        work(any_backend)
    assert f"\n{primitive} " in str(report) and "MISMATCH" not in str(report)
    plant(monkeypatch, any_backend, primitive, fault)
    work(any_backend)  # Outside the block nothing looks.
    pattern = rf"^{primitive} \(.+\) is wrong on back end '{any_backend}': .+ error of \d.+ \(\d+,.*\) torch.float32"
    with pytest.raises(ak.MismatchError, match=pattern), ak.checked() as report:
        work(any_backend)
    assert [line.split()[0] for line in str(report).splitlines() if "MISMATCH" in line] == [primitive]
    assert dispatch.checker is None


FORMS = {
    "tokens": lambda x, **o: ak.token_stats(x, torch.tensor([0, -100, 1, 2, 3]), temperature=2.0, **o).logprob.sum(),
    "each": lambda x, **o: ak.cross_entropy(x, torch.arange(5), reduction="none", z_weight=0.1, **o).sum(),
    "soft": lambda x, **o: ak.cross_entropy(x, torch.rand(5, 37), label_smoothing=0.1, z_weight=0.1, **o),
    "forward KL": lambda x, **o: ak.distillation_loss(x, torch.randn(5, 37), mask=torch.arange(5) > 0, **o),
    "mixture": lambda x, **o: ak.distillation_loss(x, torch.randn(5, 37), beta=0.3, **o),
    "reverse KL": lambda x, **o: ak.distillation_loss(x, torch.randn(5, 37), beta=1.0, reduction="sum", **o),
}
FORM_FAULTS = {
    "statistic": ("loss_stats", lambda stats, *_: spoil(stats.values[Stat.NLL])),
    "loss": ("loss_finish", lambda found, *_: spoil(found.value if found.entropy is None else found.entropy)),
    "factor": ("loss_finish", lambda found, *_: spoil(found.factors[:1])),
    "gradient": ("loss_grad", lambda _, *arguments: spoil(arguments[OUT], 1.05)),
}


@pytest.mark.parametrize("fault", FORM_FAULTS)
@pytest.mark.parametrize("form", FORMS)
@on_tuned_back_ends
def test_a_fault_in_any_form_of_a_loss_is_caught(form, fault, any_backend, monkeypatch):
    logits = torch.randn(5, 37, requires_grad=True)
    with ak.checked() as report:
        FORMS[form](logits, backend=any_backend).backward()
    assert report.calls == 3 + (form == "mixture")
    plant(monkeypatch, any_backend, *FORM_FAULTS[fault])
    with pytest.raises(ak.MismatchError, match=f"^{FORM_FAULTS[fault][0]} "), ak.checked():
        FORMS[form](logits, backend=any_backend).backward()


@on_tuned_back_ends
@pytest.mark.parametrize("recompute", [False, True])
def test_a_fault_in_the_gradient_of_a_16_bit_head_is_caught(recompute, any_backend, monkeypatch):
    hidden, weight = (torch.randn(rows, 8).bfloat16().requires_grad_() for rows in (3, 1100))

    def work():
        options = {"softcap": 9.0, "recompute": recompute, "backend": any_backend}
        ak.linear_cross_entropy(hidden, weight, torch.arange(3), **options).backward()
        ak.linear_distillation_loss(hidden, weight, -hidden, weight, teacher_logit_scale=0.5, **options).backward()

    with ak.checked():
        work()
    plant(monkeypatch, any_backend, "loss_grad", lambda _, *arguments: spoil(arguments[OUT], 1.05))
    with pytest.raises(ak.MismatchError, match=r"^loss_grad"), ak.checked():
        work()


@on_tuned_back_ends
@pytest.mark.parametrize("width", [5, 3000])
def test_huge_logits_under_a_temperature_are_no_false_alarm(width, any_backend):
    for spread in (1.0, 8.0, 100.0, 1e8):
        logits = (1e8 + spread * torch.randn(8, width)).requires_grad_()
        with ak.checked() as report:
            sum(ak.token_stats(logits, torch.arange(8) % 5, temperature=0.7, backend=any_backend)[:3]).sum().backward()
        assert report.calls == 3


@pytest.mark.parametrize("buffer_backend", ["native", CUDA_KERNEL], indirect=True)
def test_a_fault_in_an_accumulation_buffer_from_before_the_block_is_caught(buffer_backend, monkeypatch):
    p = nn.Parameter(torch.ones(9))
    accumulator, add = ak.GradAccumulator([p], 4, backend=buffer_backend), FlatBuffer._add_natively
    accumulator.backward(p.sum())
    with ak.checked() as report:
        accumulator.backward(p.square().sum(), weight=3)
    assert report.calls == 1
    monkeypatch.setattr(FlatBuffer, "_add_natively", lambda self, *a: (add(self, *a), spoil(self.slots[0]))[0])
    with pytest.raises(ak.MismatchError, match=r"^accumulate"), ak.checked():
        accumulator.backward(p.square().sum())


@pytest.mark.parametrize("size", [1e-20, 1e12])
@pytest.mark.parametrize("primitive", ["norm", "scale_noise_", "blend_"])
def test_an_error_is_judged_against_the_size_of_the_values(primitive, size, monkeypatch):
    with ak.checked():
        lists("native", size)
    plant(monkeypatch, "native", primitive, FAULTS[primitive][1])
    with pytest.raises(ak.MismatchError, match=f"^{primitive}"), ak.checked():
        lists("native", size)


@pytest.mark.parametrize("factor", [0.0, math.nan, math.inf])
def test_an_unlikely_class_among_masked_ones_is_checked(factor, dtype, monkeypatch):
    logits = torch.tensor([[10.0, -math.inf, 0.0, -6.0]], dtype=dtype, requires_grad=True)
    plant(monkeypatch, "native", "loss_grad", lambda _, *arguments: spoil(arguments[OUT], factor))
    with pytest.raises(ak.MismatchError, match="the gradient"), ak.checked():
        (ak.cross_entropy(logits, torch.tensor([2])) * 1024).backward()


def test_a_swallowed_nan_is_caught(monkeypatch):
    plant(monkeypatch, "native", "norm", lambda norm, *_: norm.fill_(1.0))
    with pytest.raises(ak.MismatchError, match="float64 gives nan"), ak.checked():
        ak.grad_norm(with_gradients(weights(), math.nan).parameters())


@pytest.mark.parametrize(
    ("state_dtype", "named", "fault"),
    [
        ("float32", "slot 1", lambda batch: spoil(batch.columns[3][0])),
        ("bfloat16", "slot 0", lambda batch: spoil(batch.columns[2][0], 1.03)),
        ("int8", "slot 0", lambda batch: batch.columns[2][0][-1].neg_()),
        ("int8", "slot 1", lambda batch: spoil(batch.attached.scales[1][0], 1.03)),
        ("float32", "weight", lambda batch: batch.columns[4][0].zero_()),  # the residual
        ("bfloat16", "weight", lambda batch: batch.columns[4][0].zero_()),
        ("int8", "weight", lambda batch: batch.columns[4][0].zero_()),
        ("float32", "average 0", lambda batch: spoil(batch.columns[5][0], 1.00001)),
        ("float32", "count of steps", lambda batch: batch.attached.counts[0].add_(1)),
        ("float32", "changed the gradient", lambda batch: spoil(batch.columns[0][0], 2)),
    ],
)
def test_all_that_a_step_touches_is_checked(state_dtype, named, fault, monkeypatch):
    model = with_gradients(nn.ParameterList([torch.randn(64, 64).bfloat16()]))
    optimizer = ak.AdamW(model.parameters(), state_dtype=state_dtype, ema=ak.EMA(model))
    optimizer.step()
    plant(monkeypatch, "native", "step_", lambda _, batch, *rest: fault(batch))
    with pytest.raises(ak.MismatchError, match=named), ak.checked():
        optimizer.step()


def test_a_step_that_should_be_skipped_must_write_nothing(monkeypatch):
    model = with_gradients(weights(), math.inf)
    plant(monkeypatch, "native", "step_", lambda _, batch, *rest: spoil(batch.columns[1][0], 1 + 1e-6))
    with pytest.raises(ak.MismatchError, match="changed the parameter"), ak.checked():
        ak.AdamW(model.parameters()).step()


def train(name, state_dtype, dtype, backend):
    """Four steps, of which the third is skipped. Returns all that they leave."""
    torch.manual_seed(0)
    model = weights(dtype, 0.02)
    options = {"state_dtype": state_dtype, "max_norm": 1.0, "noise_std": 0.01, "clip": ak.AdaGC(warmup_steps=1)}
    ema = ak.EMA(model, 0.999, backend=backend)
    optimizer = getattr(ak, name)(model.parameters(), 1e-3, **OPTIMIZERS[name], **options, ema=ema, backend=backend)
    for size in (1.0, 1e-4, math.nan, 30.0):
        with_gradients(model, size)
        optimizer.step()
    state = [t for own in optimizer.state.values() for t in own.values()]
    return [*model, *ema.shadow.values(), *state, torch.rand(1)]


def assert_checked_alike(work):
    plain = work()
    with ak.checked() as report:
        checked = work()
    assert report.calls > 0
    for a, b in zip(plain, checked, strict=True):
        assert_same_bits(a.detach(), b.detach())


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("state_dtype", "dtype"), [("float32", torch.float32), ("bfloat16", torch.float16), ("int8", torch.bfloat16)]
)
def test_optimizers_raise_no_false_alarm_and_keep_their_bits(name, state_dtype, dtype):
    assert_checked_alike(lambda: train(name, state_dtype, dtype, "native"))


@on_tuned_back_ends
def test_compact_state_with_noise_passes_on_each_back_end(any_backend):
    assert_checked_alike(lambda: train("AdamW", "int8", torch.bfloat16, any_backend))


def test_large_inputs_are_checked_in_pieces_to_their_end(monkeypatch):
    monkeypatch.setattr(_lists, "PIECE", 1024)
    monkeypatch.setattr(_losses, "PIECE", 80)
    with ak.checked():
        train("LAMB", "int8", torch.bfloat16, "native")
        losses("native")
    for primitive in ("step_", "scale_noise_", "blend_", "loss_grad"):
        work, fault = FAULTS[primitive]
        with monkeypatch.context() as patch:
            patch.setattr(_lists, "PIECE", 32)
            plant(patch, "native", primitive, fault)
            with pytest.raises(ak.MismatchError, match=f"^{primitive}"), ak.checked():
                work("native")


def test_a_gradient_that_cancels_the_momentum_is_no_false_alarm():
    model = with_gradients(nn.ParameterList([torch.randn(4096)]))
    optimizer = ak.Lion(model.parameters(), lr=0.1)
    optimizer.step()
    model[0].grad = -9 * optimizer.state[model[0]]["exp_avg"]  # Rounding alone decides the sign of the step.
    with ak.checked() as report:
        optimizer.step()
    assert report.calls == 2


AWKWARD = {
    "ordinary": lambda x: x,
    "large": lambda x: x * 1e3 + 300,
    "confident": lambda x: x + 40 * torch.eye(*x.shape),
    "masked": lambda x: x.masked_fill(torch.arange(x.shape[1]) % 3 == 2, -math.inf),
    "masked finitely": lambda x: x.masked_fill(torch.arange(x.shape[1]) % 3 == 2, torch.finfo(x.dtype).min),
    "not finite": lambda x: torch.cat([x[:3], x[3:4] * math.nan, x[4:5] - math.inf, x[5:] / (x[5:] < 1)]),
}


@pytest.mark.parametrize("values", AWKWARD)
def test_losses_raise_no_false_alarm_and_keep_their_bits(values, dtype):
    target, weight = torch.tensor([0, 1, -100, 3, 4, 5]), torch.rand(130)
    teacher = AWKWARD[values](torch.randn(6, 130).to(dtype))
    start = AWKWARD[values](torch.randn(6, 130).to(dtype)).to(dtype)
    forms = [
        lambda x: ak.cross_entropy(x * 1, target, z_weight=1e-3, label_smoothing=0.1, inplace_backward=True),
        lambda x: ak.cross_entropy(x * 1, target, weight, softcap=30.0, reduction="none", inplace_backward=True),
        lambda x: ak.cross_entropy(x, weight.softmax(0).expand(6, -1), label_smoothing=0.1),
        lambda x: ak.z_loss(x.view(2, 3, -1)[:, :-1]),
        lambda x: sum(ak.token_stats(x, target, temperature=0.7)[:2]),
        lambda x: sum(ak.token_stats(x, target, temperature=0.7, softcap=5.0)[:2]),
        lambda x: ak.distillation_loss(x, x.detach() + 1e-3 * weight),
        *(
            lambda x, b=b: ak.distillation_loss(x, teacher, beta=b, temperature=2.0, mask=target >= 0)
            for b in (0, 0.3, 1)
        ),
    ]

    def work():
        found = []
        for form in forms:
            loss = form(x := start.clone().requires_grad_())
            found += [loss, *torch.autograd.grad(loss.sum() * 128, x)]
        return found

    assert_checked_alike(work)


def test_a_train_step_with_linear_losses_under_autocast_keeps_its_bits():
    def loss_of(model, tokens):
        with torch.autocast("cpu", torch.bfloat16):
            hidden, head = model[0](tokens), model[1].weight
            loss = ak.linear_cross_entropy(hidden, head, tokens.roll(1), z_weight=1e-3, chunk_size=5)
            loss = loss - ak.linear_token_stats(hidden, head, tokens, chunk_size=5).entropy.mean()
            return loss + ak.linear_distillation_loss(hidden, head, hidden.detach().flip(0), head.detach())

    def work():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(51, 8), nn.Linear(8, 51, bias=False))
        options = {"accumulate": 2, "max_norm": 1.0, "noise_std": 1e-3, "loss_scale": 1024.0, "ema": ak.EMA(model)}
        step = ak.TrainStep(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn=loss_of, **options)
        return [*(step(torch.randint(51, (12,))).loss for _ in range(4)), *model.parameters()]

    assert_checked_alike(work)


def test_a_loss_from_before_the_block_is_checked_in_a_backward_on_another_thread():
    logits, target = torch.randn(4, 9, requires_grad=True), torch.arange(4)
    ak.cross_entropy(logits, target).backward()  # This leaves a plan, which the next calls use.
    thread = threading.Thread(target=ak.cross_entropy(logits, target).backward)
    with ak.checked() as outer:
        thread.start()
        thread.join()
        with ak.checked() as inner:
            ak.cross_entropy(logits, target)
        ak.cross_entropy(logits, target)
    ak.cross_entropy(logits, target)
    assert (outer.calls, inner.calls) == (5, 2)
    assert dispatch.implementation("native") is native


def test_a_graph_that_was_compiled_before_the_block_is_checked():
    loss, logits = torch.compile(ak.z_loss, backend="aot_eager", fullgraph=True), torch.randn(4, 9, requires_grad=True)
    loss(logits).backward()
    with ak.checked() as report:
        loss(logits).backward()
    assert report.calls == 3


def test_a_report_says_when_nothing_was_checked():
    with ak.checked() as report:
        ak.z_loss(torch.randn(3, 4, dtype=torch.float64))
    assert report.calls == 0 and "nothing was checked" in str(report)


def test_graph_capture_is_refused_before_the_kernel_runs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    average = torch.zeros(3)
    with pytest.raises(RuntimeError, match="graph capture"), ak.checked():
        ak.ema_update_([average], [torch.ones(3)], 0.5)
    assert not average.any()


def test_the_variable_checks_a_whole_program():
    program = "import torch, agron_kernels as ak; ak.z_loss(torch.ones(2, 3))"
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | {"AGRON_CHECK": "1"}, capture_output=True)
    assert done.returncode == 0 and done.stderr.splitlines()[-1].split()[:3] == [b"loss_finish", b"native", b"1"]


def test_another_value_of_the_variable_is_refused(monkeypatch):
    monkeypatch.setenv("AGRON_CHECK", "yes")
    with pytest.raises(ValueError, match="AGRON_CHECK"):
        ak._check_program_if_asked()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_rows_in_two_dimensions_whose_terms_cancel_raise_no_alarm(reduction):
    logits, weight = (3 * torch.randn(64, 64, 20) - 14).requires_grad_(), torch.rand(20) + 0.1
    with ak.checked() as report:
        ak.cross_entropy(
            logits, torch.randint(20, (64, 64)), weight, z_weight=0.1, reduction=reduction
        ).sum().backward()
    assert report.calls == 3
