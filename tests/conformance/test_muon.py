"""How Muon reads a parameter as matrices, and its settings. test_optimizers.py has what it shares with the others."""

import copy
import pickle

import pytest
import torch
from muon_support import QUINTIC, direction_of, error, orthogonalised
from optimizer_support import assert_all_same, every_storage, everything, holding, step_with
from torch import nn

import agron_kernels as ak

CLOSE = 0.02  # The direction is rounded to bfloat16 before the iteration and after it.
POLAR_EXPRESS = [
    (8.2051, -22.9019, 16.4607),
    (4.0669, -2.8612, 0.5184),
    (3.9096, -2.8234, 0.5250),
    (3.2856, -2.4153, 0.4853),
    (2.2779, -1.6198, 0.3985),
]


@pytest.mark.parametrize("shape", [(4, 24, 8), (2, 3, 8, 12)])
def test_each_matrix_of_a_stack_is_normalised_orthogonalised_and_scaled_alone(shape, any_backend):
    grad = torch.randn(shape) * 10 ** (2 * torch.rand(*shape[:-2], 1, 1))
    assert error(direction_of(grad, flatten=False, backend=any_backend), orthogonalised(grad)) < CLOSE


def test_an_expert_that_got_no_token_stays(any_backend):
    grad = torch.randn(3, 8, 16)
    grad[1] = 0
    found = direction_of(grad, flatten=False, backend=any_backend)
    assert not found[1].any() and error(found[::2], orthogonalised(grad[::2])) < CLOSE


@pytest.mark.parametrize(("shape", "flatten"), [((8, 4, 5), True), ((8, 4, 3, 3), None), ((8, 4, 3, 3), True)])
def test_filters_are_one_matrix(shape, flatten, any_backend):
    grad = torch.randn(shape)
    found = direction_of(grad, flatten=flatten, backend=any_backend)
    assert error(found.flatten(1), orthogonalised(grad.flatten(1))) < CLOSE


@pytest.mark.parametrize("flatten", [True, False])
def test_channels_last(flatten, any_backend):
    grad = torch.randn(6, 4, 3, 9)
    found = direction_of(grad.to(memory_format=torch.channels_last), flatten=flatten, backend=any_backend)
    grad, found = (t.flatten(1) if flatten else t for t in (grad, found))
    assert error(found, orthogonalised(grad)) < CLOSE


@pytest.mark.parametrize("shape", [(40, 16), (3, 40, 16)])
def test_each_part_of_a_fused_projection_is_a_matrix_of_its_own(shape, any_backend):
    grad, split = torch.randn(shape), (32, 4, 4)
    grad[..., -4:, :] *= 100
    found = direction_of(grad, flatten=False, split=split, backend=any_backend)
    for own, part in zip(found.split(split, -2), grad.split(split, -2), strict=True):
        assert error(own, orthogonalised(part)) < CLOSE


@every_storage
def test_a_stack_steps_as_its_matrices_do_apart(state_dtype, any_backend):
    """With the clip, an average and 16-bit weights."""
    start = (0.1 * torch.randn(2, 64, 64)).bfloat16()
    sides = holding(start.clone()), holding(*start.clone().view(4, 32, 64).unbind())
    options = {"lr": 0.05, "max_norm": 1.0, "state_dtype": state_dtype, "backend": any_backend}
    averages = [ak.EMA(side, 0.5, backend=any_backend) for side in sides]
    optimizers = [
        ak.Muon(sides[0], flatten=False, split=(32, 32), ema=averages[0], **options),
        ak.Muon(sides[1], ema=averages[1], **options),
    ]
    for _ in range(3):
        sides[0][0].grad = grad = torch.randn_like(start)
        for p, own in zip(sides[1], grad.view(4, 32, 64), strict=True):
            p.grad = own.clone()
        for optimizer in optimizers:
            optimizer.step()
    stacked, apart = (torch.stack(list(ema.shadow.values())).view(start.shape) - start for ema in averages)
    assert (stacked - apart).norm() < 0.04 * apart.norm()


@pytest.mark.parametrize("shape", [(16, 16), (16, 64), (128, 384)])
@pytest.mark.parametrize("steps", [POLAR_EXPRESS, POLAR_EXPRESS[:1], [], [QUINTIC[0]] * 2, [(1.5, -0.5, 0)] * 12])
def test_coefficients_for_each_step(shape, steps):
    grad = torch.randn(shape)
    found = direction_of(grad, ns_coefficients=steps or QUINTIC[0], ns_steps=len(steps))
    assert error(found, orthogonalised(grad, steps)) < 0.03


@pytest.mark.parametrize("shape", [(8, 24), (128, 256)])
@pytest.mark.parametrize("size", [1e-30, 1e-23, 1e20, 1e35])
def test_the_size_of_a_gradient_does_not_matter_above_eps(shape, size, any_backend):
    grad = torch.randn(shape)
    assert error(direction_of(size * grad, eps=1e-36, backend=any_backend), orthogonalised(grad)) < CLOSE


@pytest.mark.parametrize("shape", [(8, 24), (128, 256)])
def test_the_ends_of_the_range(shape, any_backend):
    grad, largest = torch.randn(shape), torch.zeros(shape)
    largest[1, 2] = torch.finfo(torch.float32).max
    assert error(direction_of(largest, backend=any_backend), orthogonalised(largest)) < CLOSE
    assert error(direction_of(1e-10 * grad, backend=any_backend), orthogonalised(1e-10 * grad)) < CLOSE  # under eps
    assert direction_of(1e-42 * grad, eps=1e-300, backend=any_backend).isfinite().all()
    assert not direction_of(0 * grad, eps=1e-300, backend=any_backend).any()


@pytest.mark.parametrize("size", [1e-200, 1, 1e200])
def test_float64_parameters_are_orthogonalised_in_float64(size):
    grad = torch.randn(8, 24, dtype=torch.float64)
    assert error(direction_of(size * grad, eps=1e-300), orthogonalised(grad)) < 1e-12


def test_three_dimensions_need_a_choice():
    experts = nn.Parameter(torch.ones(4, 2, 3))
    with pytest.raises(ValueError, match=r"experts\.up has shape \(4, 2, 3\).*flatten=False.*flatten=True"):
        ak.Muon([("experts.up", experts)])
    optimizer = ak.Muon(holding(torch.ones(2, 2)))
    with pytest.raises(ValueError, match=r"param_groups\[1\]\['params'\]\[0\] has shape"):
        optimizer.add_param_group({"params": [experts]})
    assert len(optimizer.param_groups) == 1
    optimizer.add_param_group({"params": [experts], "use_muon": False})


def test_a_stack_that_is_unfrozen_later_is_refused_before_any_write():
    params = holding(torch.ones(2, 2), torch.ones(4, 2, 3))
    params[1].requires_grad_(False)
    optimizer = ak.Muon(params)
    params[1].requires_grad_(True)
    before = everything(optimizer)
    with pytest.raises(ValueError, match="flatten=False"):
        step_with(optimizer, params, [0])
    assert_all_same(everything(optimizer), before)


@pytest.mark.parametrize(
    "options",
    [
        {"flatten": "yes"},
        {"split": 3},
        {"split": ()},
        {"split": (6, 0)},
        {"split": (2.0, 4.0)},
        {"split": (2, 2)},
        {"process_group": True},
        {"ns_coefficients": [(1, 2, 3)] * 4},
        {"ns_coefficients": [(1, 2)] * 5},
    ],
)
def test_a_bad_setting_is_named(options):
    params = holding(torch.ones(6, 4))
    for arguments, keywords in ((params, options), ([{"params": params, **options}], {})):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            ak.Muon(arguments, **keywords)


def test_the_layout_is_saved_and_a_state_without_one_keeps_the_optimizers():
    params = holding(torch.randn(2, 8, 4))
    first, second = ak.Muon(params, flatten=False, split=(4, 4), process_group=False), ak.Muon(params, flatten=True)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    first.load_state_dict(ak.Muon(holding(torch.randn(2, 8, 4, 1))).state_dict() | {"state": {}})
    for optimizer in (first, second, clone := pickle.loads(pickle.dumps(first))):
        assert [optimizer.param_groups[0][key] for key in ("flatten", "split")] == [False, (4, 4)]
    assert clone.process_group is False and copy.deepcopy(second).process_group is None
