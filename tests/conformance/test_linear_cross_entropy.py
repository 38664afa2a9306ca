import itertools
import math

import oracle
import pytest
import torch
from allocations import largest_allocation
from oracle import assert_close, wide
from test_cross_entropy import FACTORS, pairwise
from torch.utils._python_dispatch import TorchDispatchMode

import agron_kernels as ak

LINEAR_FACTORS = {name: values for name, values in FACTORS.items() if name != "inplace_backward"}
LINEAR_FACTORS |= {"width": [1, 50, 1000, 262144], "bias": [False, True], "chunk_size": [None, 1, 4]}


@pytest.mark.parametrize("case", pairwise(LINEAR_FACTORS), ids=lambda case: "-".join(map(str, case.values())))
def test_options_in_pairs(any_backend, case):
    options = dict(case)
    dtype, width, chunk_size = options.pop("dtype"), options.pop("width"), options.pop("chunk_size")
    options["weight"] = torch.rand(width) + 0.5 if options.pop("weighted") else None
    leading = (1, 3) if width > 1000 else (2, 5)
    # Small multiples of a half, whose logits are exact in 16 bits too.
    shapes = [(*leading, 4), (width, 4), (width,)][: 2 + options.pop("bias")]
    layer = [(torch.randint(-3, 4, shape) / 2).to(dtype).requires_grad_() for shape in shapes]
    target = torch.randint(width, leading)
    target[0, 1] = options["ignore_index"]
    exact = [wide(t).requires_grad_() for t in layer]

    module = ak.LinearCrossEntropyLoss(return_z_loss=True, chunk_size=chunk_size, backend=any_backend, **options)
    loss, z_term = module(layer[0], layer[1], target, *layer[2:])
    logits = torch.nn.functional.linear(*exact)
    truth, true_z = oracle.cross_entropy(logits, target, **options)
    assert_close(loss, truth)
    assert_close(z_term, true_z)
    upstream = 1000 * torch.rand_like(loss) + 1000
    grads = torch.autograd.grad(loss, layer, upstream)
    grad_logits, *true_grads = torch.autograd.grad(truth, [logits, *exact], wide(upstream))
    # A matrix product adds up the classes in float32, fused or not. What that costs shows on the true logit gradient.
    grad_logits = grad_logits[target.cpu() != options["ignore_index"]]
    product_error = float(
        (wide(grad_logits.float() @ exact[1].detach().float()) - grad_logits @ wide(exact[1])).abs().sum()
    )
    for tensor, grad, true_grad, slack in zip(layer, grads, true_grads, (product_error, 0, 0), strict=False):
        # The logits' gradient is rounded before the products, as in the unfused form, so sums cancel less exactly.
        size = float(upstream.max()) if width == 1 else float(true_grad.abs().max())
        assert grad.dtype is tensor.dtype
        assert (wide(grad) - true_grad).abs().max() <= 4 * oracle.TOLERANCE[dtype] * size + slack


def weight_gradient(hidden, weight, target, backend, upstream=None, **options):
    weight.requires_grad_()
    loss = ak.linear_cross_entropy(hidden, weight, torch.as_tensor(target), backend=backend, **options)
    return torch.autograd.grad(loss, weight, None if upstream is None else torch.tensor(upstream))[0]


def test_upstream_gradient_per_token(any_backend):
    grad = weight_gradient(torch.eye(2), torch.zeros(2, 2), [0, 1], any_backend, [0.0, 2.0], reduction="none")
    assert_close(grad, [[0, 1], [0, -1]])


def test_the_weight_gradient_is_summed_in_float32(any_backend):
    hidden, weight = torch.ones(1024, 1, dtype=torch.bfloat16), torch.zeros(2, 1, dtype=torch.bfloat16)
    grad = weight_gradient(hidden, weight, [0] * 1024, any_backend, reduction="sum", chunk_size=1)
    assert grad.tolist() == [[-512], [512]]


def test_a_loss_scale_arrives_before_rounding(any_backend):
    grad = weight_gradient(torch.ones(1, 1).half(), torch.tensor([[0.0], [-18.0]]).half(), [0], any_backend, 32768.0)
    assert_close(grad[1], [32768 * math.exp(-18)], 1e-3)


def test_autocast(any_backend):
    hidden, weight = torch.ones(2, 4, dtype=torch.bfloat16), torch.zeros(3, 4, requires_grad=True)
    with torch.autocast(hidden.device.type, torch.bfloat16):
        loss = ak.linear_cross_entropy(hidden, weight, torch.tensor([0, 1]), backend=any_backend)
    loss.backward()
    assert_close(loss, 1.098612)
    assert weight.grad.dtype is torch.float32
    assert_close(weight.grad, [[-1 / 6] * 4, [-1 / 6] * 4, [1 / 3] * 4], 1e-2)


def test_frozen_hidden_states(any_backend):
    assert_close(weight_gradient(torch.eye(2), torch.zeros(2, 2), [0, 1], any_backend), [[-0.25, 0.25], [0.25, -0.25]])


@pytest.mark.parametrize("frozen", ["weight", "all"])
def test_neither_all_logits_nor_an_unwanted_gradient_is_allocated(frozen):
    hidden, target = torch.randn(256, 128, requires_grad=True), torch.randint(2000, (256,))
    weight = torch.randn(2000, 128, requires_grad=frozen == "all")

    def run():
        with torch.set_grad_enabled(frozen == "weight"):
            loss = ak.linear_cross_entropy(hidden, weight, target, chunk_size=32)
        if loss.requires_grad:
            loss.backward()

    assert largest_allocation(run) == 32 * 2000 * 4


@pytest.mark.parametrize("target", [[0, -100], [-100, -100]])
def test_ignored_hidden_states_may_hold_anything(any_backend, target):
    hidden = torch.tensor([[1.0], [math.nan]], requires_grad=True)
    weight = torch.zeros(2, 1, requires_grad=True)
    loss = ak.linear_cross_entropy(hidden, weight, torch.tensor(target), backend=any_backend)
    loss.backward()
    counted = target[0] == 0
    assert_close(loss, math.log(2) * counted)
    assert_close(weight.grad, [[-0.5 * counted], [0.5 * counted]])
    assert not hidden.grad.any()


def test_no_rows(any_backend):
    assert not weight_gradient(torch.ones(0, 3), torch.ones(2, 3), torch.ones(0, dtype=torch.long), any_backend).any()


def test_backward_twice_and_multiplied_in_place(any_backend):
    weight = torch.zeros(2, 2, requires_grad=True)
    loss = ak.linear_cross_entropy(torch.eye(2), weight, torch.tensor([0, 1]), backend=any_backend).mul_(2)
    loss.backward(retain_graph=True)
    loss.backward()
    assert_close(weight.grad, [[-1, 1], [1, -1]])


def test_a_second_derivative_is_refused():
    weight = torch.zeros(2, 2, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(
            ak.linear_cross_entropy(torch.eye(2), weight, torch.tensor([0, 1])), weight, create_graph=True
        )


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (ValueError, "linear_weight", torch.zeros(3, 5)),
        (ValueError, "linear_weight", torch.zeros(0, 4)),
        (TypeError, "linear_weight", torch.zeros(3, 4).half()),
        (ValueError, "linear_bias", torch.zeros(4)),
        (ValueError, "target", torch.tensor([0, 3])),
        (ValueError, "target", torch.tensor([0])),
        (ValueError, "chunk_size", 0),
    ],
)
def test_bad_arguments(error, name, value):
    arguments = {"hidden": torch.zeros(2, 4), "linear_weight": torch.zeros(3, 4), "target": torch.tensor([0, 1])}
    with pytest.raises(error, match=name):
        ak.linear_cross_entropy(**arguments | {name: value})


class Products(TorchDispatchMode):
    """Collects the matrices of each product: its two factors and its result."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.seen.append((*args[-2:], result))
        return result


@pytest.mark.parametrize("any_backend", ["triton"], indirect=True)
def test_an_odd_vocabulary_leaves_the_large_products_aligned(any_backend):
    """cuBLAS's fast kernels need the address, the stride and the length of each matrix's rows in whole 16 bytes."""
    hidden, weight = torch.randn(12, 16, requires_grad=True), torch.randn(1027, 16, requires_grad=True)
    target, exact = torch.arange(1015, 1027), [wide(t).requires_grad_() for t in (hidden, weight)]
    with Products() as products:
        loss = ak.linear_cross_entropy(hidden, weight, target, chunk_size=6, backend=any_backend)
    large = [matrices for matrices in products.seen if max(max(m.shape) for m in matrices) > 1000]
    assert len(large) == 2 * 3
    for matrix in itertools.chain(*large):
        length = matrix.shape[matrix.stride().index(1)]
        assert matrix.data_ptr() % 16 == max(matrix.stride()) * 4 % 16 == length * 4 % 16 == 0
    truth = oracle.cross_entropy(torch.nn.functional.linear(*exact), target)[0]
    assert_close(loss, truth)
    for grad, expected in zip(
        torch.autograd.grad(loss, (hidden, weight)), torch.autograd.grad(truth, exact), strict=True
    ):
        assert_close(grad, expected)
