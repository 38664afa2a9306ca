"""One unusual tensor in a long list costs only itself. Cost is counted in lines of Python, so no test is timed."""

import itertools

import faults
import oracle
import pytest
import torch
from oracle import assert_close, with_grads
from torch import nn

import agron_kernels as ak
from agron_kernels._backends import extension

pytestmark = pytest.mark.skipif(not extension.module, reason="without the extension, Python checks every tensor")

ODD = {
    "float64": lambda: (torch.ones(4).double(), torch.ones(4).double()),
    "strided gradient": lambda: (torch.ones(4), torch.ones(8)[::2]),
    "channels_last": lambda: [torch.ones(2, 2, 2, 2).to(memory_format=torch.channels_last) for _ in range(2)],
}


def lines_of(call):
    call()
    return faults.count_lines(call)


def model_with(odd, count):
    model = nn.ParameterList(torch.ones(4) for _ in range(count))
    for p in model:
        p.grad = torch.ones(4)
    weight, grad = ODD[odd]()
    model[3] = weight
    model[3].grad = grad
    return model


def step(model):
    return ak.AdamW(model.parameters(), max_norm=1.0, noise_std=0.1, ema=ak.EMA(model)).step


def clip(model):
    return lambda parameters=list(model): ak.clip_grad_norm_(parameters, 1.0, noise_std=0.1)


def average(model):
    averages, grads = [p.detach().clone() for p in model], [p.grad for p in model]
    return lambda: ak.ema_update_(averages, grads, 0.5)


@pytest.mark.parametrize("odd", ODD)
@pytest.mark.parametrize("op", [step, clip, average])
def test_python_does_no_work_for_the_other_tensors(op, odd):
    assert lines_of(op(model_with(odd, 500))) == lines_of(op(model_with(odd, 10)))


def test_interleaved_views_take_linear_work():
    def lines(count):
        parameters = with_grads(*torch.ones(4, count).unbind(1))
        return lines_of(lambda: ak.clip_grad_norm_(parameters, 1.0))

    assert lines(300) < 10.5 * lines(30)


def test_a_regular_tensor_inside_an_odd_one_is_compared_with_it():
    memory = torch.ones(8)
    with pytest.raises(ValueError, match=r"averages\[0\] and tensors\[1\] overlap"):
        ak.ema_update_([memory[:4], torch.ones(4)], [torch.ones(4), memory[1::2]], 0.5)
    assert (memory == 1).all()


@pytest.mark.parametrize("kinds", list(itertools.permutations(ODD, 2)), ids="+".join)
def test_odd_tensors_get_their_own_noise_and_group(any_backend, kinds):
    pairs = [ODD[kinds[0]](), (torch.ones(3), torch.ones(3)), ODD[kinds[1]](), (torch.ones(5), torch.ones(5))]
    parameters, backend = [nn.Parameter(weight) for weight, _ in pairs], None if "float64" in kinds else any_backend
    for p, (_, grad) in zip(parameters, pairs, strict=True):
        p.grad = grad
    truths, (generator, key) = [oracle.AdamW(p, eps=1.0) for p in parameters], oracle.seeded()
    groups = [{"params": [p], "lr": 0.1 * i} for i, p in enumerate(parameters, 1)]
    optimizer = ak.AdamW(groups, eps=1.0, max_norm=1.0, noise_std=0.1, generator=generator, backend=backend)
    for count in range(2):
        optimizer.step()
        for i, (truth, g) in enumerate(zip(truths, oracle.clipped([g for _, g in pairs], 1.0), strict=True)):
            truth.step(g + 0.1 * oracle.normals(key, i, g.shape, count=count), 0.1 * (i + 1))
    for p, truth in zip(parameters, truths, strict=True):
        assert_close(p, truth.p, tolerance=1e-4)
