"""What the tests of Muon share: its direction in float64, and a count of multiply-adds."""

import torch
from oracle import wide
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import agron_kernels as ak

QUINTIC = ((3.4445, -4.7750, 2.0315),) * 5


def orthogonalised(g, steps=QUINTIC, eps=1e-7):
    """Each matrix in the last two dimensions, with the iteration applied to its singular values."""
    g = wide(g)
    peak = g.abs().amax((-2, -1), keepdim=True).clamp(min=1e-300)
    left, s, right = torch.linalg.svd(g / peak, full_matrices=False)
    s = s / s.norm(dim=-1, keepdim=True).maximum(eps / peak[..., 0])
    for a, b, c in steps:
        s = a * s + b * s**3 + c * s**5
    return max(1, g.shape[-2] / g.shape[-1]) ** 0.5 * (left * s[..., None, :]) @ right


def direction_of(grad, kind=ak.Muon, **options):
    """What one step without momentum or decay subtracts, at a rate of 1."""
    p = nn.Parameter(torch.zeros_like(grad))
    p.grad = grad.clone()
    kind([p], 1.0, 0.0, 0.0, **options).step()
    return -p.detach()


def error(found, truth):
    """That of the worst matrix, as a share of its norm."""
    return (torch.linalg.matrix_norm(wide(found) - truth) / torch.linalg.matrix_norm(truth)).max().item()


def plain_multiply_adds(shapes):
    return sum(5 * (2 * min(shape) ** 2 * max(shape) + min(shape) ** 3) for shape in shapes)


def llama_layer(width):
    """The proportions of Llama 3.2 1B."""
    return [(width, width), (width // 4, width), (4 * width, width)] * 2 + [(width, 4 * width)]


class Products(TorchDispatchMode):
    """Counts the multiply-adds of all matrix products, and notes their dtypes."""

    def __init__(self):
        super().__init__()
        self.multiply_adds, self.dtypes = 0, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        if function.__name__.split(".")[0].strip("_") in ("mm", "bmm", "addmm", "baddbmm", "matmul"):
            left, right = [t for t in args if isinstance(t, torch.Tensor)][-2:]
            self.multiply_adds += left.numel() * right.shape[-1]
            self.dtypes.add(left.dtype)
        return function(*args, **(kwargs or {}))
