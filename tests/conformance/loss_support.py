"""What the tests of token statistics, distillation, soft targets and the linear forms share."""

import itertools
import random

import torch
from oracle import assert_close, wide
from torch.utils._python_dispatch import TorchDispatchMode

WIDTHS = [1, 2, 17, 64, 1000, 1025, 2049, 9001]


def pairwise(**options):
    """A few sets of options in which every two values of any two options meet."""
    rng, every = random.Random(0), list(itertools.product(*(range(len(values)) for values in options.values())))

    def pairs(choice):
        return set(itertools.combinations(enumerate(choice), 2))

    missing, chosen = set().union(*map(pairs, every)), []
    while missing:
        chosen.append(max(rng.sample(every, len(every)), key=lambda choice: len(pairs(choice) & missing)))
        missing -= pairs(chosen[-1])
    return [{name: values[i] for (name, values), i in zip(options.items(), choice, strict=True)} for choice in chosen]


def named(options):
    return " ".join(f"{name}={value}" for name, value in options.items())


def check(ours, formula, *leaves, tolerance=None, used=None):
    """Compare the outputs, and the gradients of a random sum of those that are `used`."""
    leaves, twins = [t.detach().requires_grad_() for t in leaves], [wide(t).requires_grad_() for t in leaves]
    found, truth = (out if isinstance(out, tuple) else (out,) for out in (ours(*leaves), formula(*twins)))
    for actual, expected in zip(found, truth, strict=True):
        if actual.dtype is torch.bool:
            assert tolerance is not None or torch.equal(actual.cpu(), expected)  # rounded logits may have another top
        else:
            assert_near(actual, expected, tolerance)
    used = [i for i, out in enumerate(found) if out.requires_grad] if used is None else used
    upstreams = [torch.rand_like(found[i]) + 0.5 for i in used]
    grads = torch.autograd.grad([found[i] for i in used], leaves, upstreams)
    truths = torch.autograd.grad([truth[i] for i in used], twins, list(map(wide, upstreams)))
    for actual, expected, leaf in zip(grads, truths, leaves, strict=True):
        assert actual.dtype is leaf.dtype
        assert_near(actual, expected, tolerance)


def assert_near(actual, expected, tolerance):
    """A tolerance is a share of the largest value, for results whose inputs were rounded on the way."""
    if tolerance is None:
        assert_close(actual, expected, scale=max(float(expected.detach().abs().max()), 1e-9))
    else:
        torch.testing.assert_close(
            wide(actual), expected, rtol=0, atol=tolerance * float(expected.detach().abs().max())
        )


def assert_relative(actual, expected, tolerance):
    """Each element on its own, however small."""
    torch.testing.assert_close(wide(actual), wide(expected), rtol=tolerance, atol=0)


class Products(TorchDispatchMode):
    """Counts the multiplications in matrix products."""

    multiplications = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            *_, left, right = (t for t in args if isinstance(t, torch.Tensor))  # On a GPU, a dtype may follow.
            self.multiplications += left.numel() * right.shape[1]
        return op(*args, **(kwargs or {}))
