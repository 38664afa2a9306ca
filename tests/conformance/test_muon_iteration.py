"""The error, the multiply-adds and the memory of Muon's iteration, in each dtype in which some device multiplies."""

import pytest
import torch
from muon_support import QUINTIC, Products, direction_of, error, llama_layer, orthogonalised, plain_multiply_adds
from optimizer_support import holding
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import agron_kernels as ak
from agron_kernels.optim import _newton_schulz, _orthogonal


@pytest.fixture
def products(dtype, monkeypatch):
    """float16 is a GPU's, bfloat16 that of a CPU which has it, and float32 that of the others."""
    monkeypatch.setattr(_newton_schulz, "product_dtype", lambda _: dtype)
    with InFloat32():
        yield dtype


class InFloat32(TorchDispatchMode):
    """Computes 16-bit products as hardware does, rounding once. PyTorch's own emulation is fifty times as slow."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function.__name__.split(".")[0] not in ("mm", "bmm", "addmm", "baddbmm") or args[0].itemsize > 2:
            return function(*args, **kwargs)
        out, result = kwargs.pop("out", None), function.overloadpacket(*(t.float() for t in args), **kwargs)
        return result.to(args[0].dtype) if out is None else out.copy_(result)


def with_spectrum(n, m, power):
    return (torch.randn(n, n) * torch.arange(1.0, n + 1) ** -power) @ torch.randn(n, m)


GRADIENTS = {
    "flat": torch.randn,
    "steep": lambda n, m: with_spectrum(n, m, 1.0),
    "as a trained model's": lambda n, m: with_spectrum(n, m, 0.75) * torch.randn(n, 1).exp() * torch.randn(m).exp(),
    "rank 1": lambda n, m: torch.randn(n, 1) * torch.randn(m),
    "rank 8": lambda n, m: torch.randn(n, 8) @ torch.randn(8, m),
    "one spike": lambda n, m: torch.randn(n, m) + torch.randn(n, 1) * torch.randn(m),
    "uneven rows": lambda n, m: torch.randn(n, m) * (3 * torch.randn(n, 1)).exp(),
    "uneven columns": lambda n, m: torch.randn(n, m) * (2 * torch.randn(m)).exp(),
    "four rows": lambda n, m: torch.randn(n, m) * (torch.arange(n) < 4)[:, None],
}


@pytest.mark.parametrize("kind", GRADIENTS)
def test_the_direction_is_nearer_to_float64_than_pytorchs(kind, products):
    wide, square = GRADIENTS[kind](260, 600), GRADIENTS[kind](256, 256)
    for grad in (wide, wide.T.contiguous(), square):
        truth = orthogonalised(grad)
        with Products() as seen:
            ours = direction_of(grad)
        assert seen.dtypes == {products}
        assert error(ours, truth) <= error(direction_of(grad, torch.optim.Muon), truth)


@pytest.mark.parametrize("shape", [(260, 600), (600, 260), (260, 260)])
def test_a_batch_in_panels_as_a_gpu_multiplies_it(shape):
    stack = (torch.randn(2, *shape) * torch.tensor([1e-5, 1e20]).view(2, 1, 1)).bfloat16()
    truth = orthogonalised(stack)
    with InFloat32():
        _newton_schulz._iterate_(stack, torch.float16, QUINTIC, 1e-7, max(1, shape[0] / shape[1]) ** 0.5)
    assert error(stack, truth) < 0.004


@pytest.mark.parametrize("steps", [5, 40])
def test_degenerate_gradients_keep_their_singular_values_bounded(steps, products):
    single = torch.zeros(128, 320)
    single[3, 5] = 1
    for grad in (torch.ones(128, 320), single, torch.eye(128, 320), torch.randn(128, 1) * torch.randn(320)):
        assert 0.6 < torch.linalg.matrix_norm(direction_of(grad, ns_steps=steps), 2) < 1.25


def test_a_cubic_step_computes_no_square(products):
    grad, cubic = torch.randn(128, 128), (1.5, -0.5, 0.0)
    with Products() as seen:
        found = direction_of(grad, ns_coefficients=cubic)
    assert error(found, orthogonalised(grad, [cubic] * 5)) < 0.01 and seen.multiply_adds == 5 * 2 * 128**3


def multiply_adds(shapes, **options):
    params = holding(*map(torch.empty, shapes))
    for p in params:
        p.grad = torch.randn_like(p)
    optimizer = ak.Muon(params, max_norm=1.0, **options)
    with Products() as seen:
        optimizer.step()
    return seen.multiply_adds / plain_multiply_adds(shapes), seen.dtypes


@pytest.mark.parametrize(
    "layer", [llama_layer(2048), [(4096, 4096), (1024, 4096), (14336, 4096)] * 2 + [(4096, 14336)]]
)
def test_a_gpu_does_under_six_tenths_of_the_plain_multiply_adds(layer):
    """Meta tensors take a GPU's path, and raise if a value is read."""
    with torch.device("meta"):
        share, dtypes = multiply_adds(layer)
    assert 0.5 < share < 0.56 and dtypes == {torch.float16}


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 0.56), (torch.bfloat16, 0.73)])
def test_the_multiply_adds_on_a_cpu(products, most):
    """In bfloat16, rounds that are long enough for 0.6 would be less exact than PyTorch's iteration."""
    assert 0.5 < multiply_adds(llama_layer(512))[0] < most


def test_all_back_ends_make_the_same_products(any_backend):
    layer = llama_layer(16)
    assert multiply_adds(layer, backend=any_backend) == multiply_adds(layer, backend="reference")


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made under it have held at once."""

    def __init__(self):
        super().__init__()
        self.bytes, self._alive = 0, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_fresh = not function.is_view and not function._schema.is_mutable
        if is_fresh and isinstance(result, torch.Tensor):
            self._alive = {ref: size for ref, size in self._alive.items() if not ref.expired()}
            self._alive[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
            self.bytes = max(self.bytes, sum(self._alive.values()))
        return result


@pytest.mark.parametrize("stacked", [False, True])
def test_the_temporaries_do_not_grow_with_the_number_of_matrices(stacked, monkeypatch):
    monkeypatch.setattr(_orthogonal, "_CPU_BATCH_ELEMENTS", 4 * 32 * 96)

    def beyond_the_directions(count):
        whole = torch.randn(count, 32, 96)
        params = holding(*([whole] if stacked else map(torch.clone, whole)))
        for p in params:
            p.grad = torch.randn_like(p)
        optimizer = ak.Muon(params, flatten=False, backend="native")
        optimizer.step()
        with Peak() as peak:
            optimizer.step()
        return peak.bytes - 2 * whole.numel()

    assert 0 < beyond_the_directions(64) < 1.01 * beyond_the_directions(8) < 4 * 32 * 96 * 16


def test_settings_that_coarsen_products_do_not_reach_the_iteration():
    cuda, cpu, seen = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul, set()

    class Settings(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "mm" in function.__name__:
                seen.add((cuda.allow_fp16_accumulation, cpu.fp32_precision, args[1].dtype))
            return function(*args, **(kwargs or {}))

    cuda.allow_fp16_accumulation, cpu.fp32_precision = True, "bf16"
    try:
        with torch.autocast("cpu"), Settings():
            direction_of(torch.randn(8, 24))
        assert cuda.allow_fp16_accumulation and cpu.fp32_precision == "bf16"
    finally:
        cuda.allow_fp16_accumulation, cpu.fp32_precision = False, "none"
    assert seen == {(False, "ieee", torch.float32)}
