"""Which back end runs, and what a caller hears when it cannot."""

import errno
import subprocess
import sys
import types
import warnings
from unittest import mock
from unittest.mock import Mock

import pytest
import torch
from oracle import assert_close, with_grads
from torch.fx.experimental.proxy_tensor import make_fx

import agron_kernels as ak
from agron_kernels._backends import extension
from agron_kernels._core import dispatch

PRIMITIVES = ["loss_stats", "loss_finish", "loss_grad", "norm", "scale_noise_", "blend_", "step_"]
needs_extension = pytest.mark.skipif(not extension.module, reason="the extension is not built")


@pytest.fixture(autouse=True)
def _fresh_choice():
    dispatch.first_choice.cache_clear()
    yield
    dispatch.first_choice.cache_clear()


def use_every_primitive(backend):
    model = torch.nn.Linear(3, 4)
    accumulator = ak.GradAccumulator(model.parameters(), 1, backend=backend)
    accumulator.backward(ak.logsumexp(model(torch.ones(2, 3)), backend=backend).sum())
    accumulator.flush()
    ak.z_loss(model(torch.ones(2, 3)), backend=backend).backward()
    ak.clip_grad_norm_(model.parameters(), 1.0, backend=backend)
    ak.AdamW(model.parameters(), backend=backend).step()


@pytest.mark.parametrize("through", ["argument", "environment"])
def test_a_named_back_end_runs_everything(any_backend, through, monkeypatch):
    calls, real = set(), dispatch.implementation

    class Spy:
        def __init__(self, name):
            self.name = name

        def __getattr__(self, primitive):
            calls.add((self.name, primitive))
            return getattr(real(self.name), primitive)

    monkeypatch.setattr(dispatch, "implementation", Spy)
    monkeypatch.setenv("AGRON_BACKEND", any_backend if through == "environment" else "reference")
    use_every_primitive(any_backend if through == "argument" else None)
    assert calls == {(any_backend, primitive) for primitive in PRIMITIVES}


@needs_extension
def test_only_the_native_back_end_computes_a_loss_in_the_extension(any_backend, monkeypatch):
    spy = mock.Mock(wraps=extension.module, Irregular=extension.module.Irregular)
    monkeypatch.setattr(extension, "module", spy)
    ak.z_loss(torch.ones(2, 3, requires_grad=True), backend=any_backend).backward()
    expected = ["row_stats", "finish", "row_grad"] if any_backend == "native" else []
    assert [name for name, *_ in spy.method_calls if name == "finish" or "row_" in name] == expected


def loss_and_average(x, backend=None):
    average = x.clone()
    ak.ema_update_([average], [x * x], 0.5, backend=backend)
    return ak.z_loss(x, 1.0, backend=backend), average


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_plain_pytorch_and_no_stale_value(pre_dispatch):
    graph, x = make_fx(lambda x: loss_and_average(x), pre_dispatch=pre_dispatch)(torch.ones(3, 4)), torch.randn(3, 4)
    torch.testing.assert_close(graph(x), (x.logsumexp(-1).square().mean(), (x + x * x) / 2))
    with pytest.raises(TypeError, match="traced by make_fx"):
        make_fx(lambda x: loss_and_average(x, "native"), pre_dispatch=pre_dispatch)(x)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "op",
    [ak.z_loss, lambda x: ak.cross_entropy(x, x.argmax(-1)), lambda x: ak.ema_update_(x, x * x, 0.5)],
    ids=["z", "cross-entropy", "list"],
)
def test_jit_trace_is_refused_where_it_would_freeze_an_input(op):
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(lambda x: op(x), torch.ones(3, 4))


@needs_extension
def test_the_automatic_choice():
    assert ak.backend_for(torch.ones(1).half()) == "native"
    others = [torch.ones(1).double(), torch.ones(1).cfloat(), torch.ones(1).to_sparse(), torch.ones(1, device="meta")]
    assert [ak.backend_for(t) for t in others] == ["reference"] * 4


@pytest.mark.parametrize("name", ["native", "triton"])
def test_a_named_back_end_never_falls_back(name):
    grad = torch.full((2,), 5.0, dtype=torch.float64)
    with pytest.raises(TypeError, match=r"parameters\[0\].grad is a torch.float64"):
        ak.clip_grad_norm_(with_grads(grad), 1.0, backend=name)
    with pytest.raises(ValueError, match="cannot run logits on meta"):
        ak.z_loss(torch.ones(2, device="meta"), backend=name)
    assert (grad == 5).all()


def test_a_misspelt_environment_variable(monkeypatch):
    monkeypatch.setenv("AGRON_BACKEND", "cpp")
    with pytest.raises(ValueError, match="AGRON_BACKEND must be one of"):
        ak.z_loss(torch.ones(2))


def test_without_the_extension_there_is_one_warning(monkeypatch):
    monkeypatch.setattr(extension, "module", None)
    monkeypatch.setattr(extension, "problem", "it was left out")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        use_every_primitive(None)
    assert len(caught) == 1 and "it was left out" in str(caught[0].message)
    with pytest.raises(ValueError, match="it was left out"):
        ak.z_loss(torch.ones(2), backend="native")


def test_triton_works_without_the_extension(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(extension, "module", None)
    grad = torch.tensor([3.0, 4.0], device="cuda" if torch.cuda.is_available() else "cpu")
    assert_close(ak.clip_grad_norm_(with_grads(grad), 1.0, backend="triton"), 5.0)
    assert_close(grad, [0.6, 0.8])


def test_a_triton_that_cannot_compile_is_passed_over(monkeypatch):
    def probe(device):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(dispatch, "_triton", lambda: (types.SimpleNamespace(accepts=lambda _: True, probe=probe), None))
    name, cause = dispatch.first_choice(torch.device("cuda", 0))
    assert name == "reference" and "no C compiler" in cause


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        MemoryError(),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
    ],
)
def test_a_lack_of_memory_at_the_first_launch_is_raised_and_not_remembered(error, monkeypatch):
    triton = types.SimpleNamespace(accepts=lambda _: True, probe=Mock(side_effect=[error, None]))
    monkeypatch.setattr(dispatch, "_triton", lambda: (triton, None))
    with pytest.raises(type(error)):
        dispatch.first_choice(torch.device("cuda", 0))
    assert dispatch.first_choice(torch.device("cuda", 0)) == ("triton", None)


def test_importing_is_light():
    heavy = [
        "triton",
        "transformers",
        "rich",
        "torch._dynamo",
        "torch.distributed.tensor",
        "agron_kernels.integrations",
    ]
    code = f"import sys, torch, agron_kernels; print([*sys.modules.keys() & {heavy}], torch.cuda.is_initialized())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[] False"
