"""The Newton-Schulz iteration, which makes a matrix nearly orthogonal.

A step is `X = (a + b R + c R R) X`, where `R = X Xt` is the Gram matrix of the shorter side. Two things cut its cost:

- Every square matrix here is a polynomial in R, so every square product is symmetric and only a triangle is computed.
- A round of several steps needs X only at its ends. In between, it carries R and the product Q of the steps'
  polynomials, which are smaller. Their rounding errors grow with each step, so rounds are short.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.protocol import compute_dtype
from .._core import checks, precision
from ._rule import Group

Triple = tuple[float, ...]

_ANY = checks.Interval(-math.inf, math.inf, "()")
_MOST_STEPS = 99  # as in PyTorch
# A round multiplies a small eigenvalue of R by the square of its gain, the product of its steps' `a`. Rounding makes
# some of those negative, and they must stay near 0. These limits admit three steps of the default coefficients.
_MOST_ROUND_STEPS, _MOST_ROUND_GAIN = 3, 48.0
_LEAST_LARGE = 128  # Smaller matrices are cheap in float32, and have too few rounding errors to average them out.
_LEAST_PANEL, _MOST_CPU_PANELS, _MOST_GPU_PANELS = 128, 8, 4
_CACHED_ELEMENTS = 1 << 19


class Iteration(NamedTuple):
    """A parameter group's settings for the iteration."""

    steps: tuple[Triple, ...]  # the coefficients (a, b, c) of each
    eps: float
    matches_adamw: bool

    @classmethod
    def of(cls, group: Group) -> Iteration:
        if lacking := [key for key in ("ns_coefficients", "ns_steps", "eps") if key not in group]:
            raise ValueError(f"a parameter group lacks {lacking[0]!r}")
        if (count := checks.integer("ns_steps", group["ns_steps"], 0)) > _MOST_STEPS:
            raise ValueError(f"ns_steps must be at most {_MOST_STEPS}, got {count}")
        if (adjust := group.get("adjust_lr_fn")) is not None:
            checks.choice("adjust_lr_fn", adjust, ("original", "match_rms_adamw"))
        given = group["ns_coefficients"]
        if not (isinstance(given, tuple | list) and given and isinstance(given[0], tuple | list)):
            steps = (_triple(given),) * count
        elif len(steps := tuple(map(_triple, given))) != count:
            raise ValueError(f"ns_coefficients has {len(steps)} triples, but ns_steps is {count}")
        return cls(steps, checks.number("eps", group["eps"], checks.POSITIVE), adjust == "match_rms_adamw")

    def apply_(self, stacks: list[Tensor]) -> None:
        """Orthogonalise equal matrices in place as one batch, and multiply them by the adjustment of the rate."""
        stack = stacks[0] if len(stacks) == 1 else torch.cat(stacks)
        rows, columns = stack.shape[1:]
        adjustment = 0.2 * math.sqrt(max(rows, columns)) if self.matches_adamw else math.sqrt(max(1, rows / columns))
        limits, is_large = torch.finfo(stack.dtype), min(rows, columns) >= _LEAST_LARGE and bool(self.steps)
        eps, dtype = min(max(self.eps, limits.tiny), limits.max), compute_dtype(stack.dtype)
        if is_large and stack.dtype is torch.bfloat16:
            dtype = product_dtype(stack.device)
        stack.nan_to_num_()  # Rounding to bfloat16 makes the largest float32 numbers infinite.
        with _without_autocast(stack.device), precision.as_stated():  # A round of several steps needs every bit.
            for x in stack if is_large and stack.is_cpu else [stack]:  # Large batched products are slower on a CPU.
                if dtype is torch.bfloat16:
                    _iterate_in_bfloat16_(x, self.steps, eps, adjustment)
                else:
                    _iterate_(x, dtype, self.steps, eps, adjustment)
        if len(stacks) > 1:
            torch._foreach_copy_(stacks, stack.split(list(map(len, stacks))))


def _triple(given: Any) -> Triple:
    if not isinstance(given, tuple | list) or len(given) != 3:
        raise TypeError(f"ns_coefficients must be three numbers, or three for each step, got {given!r}")
    return tuple(checks.number("ns_coefficients", x, _ANY) for x in given)


def product_dtype(device: torch.device) -> torch.dtype:
    """The dtype in which a device multiplies large matrices fastest.

    On a GPU that is float16, whose range suffices for normalised matrices and which has three more bits than bfloat16.
    """
    if device.type != "cpu":
        return torch.float16
    return torch.bfloat16 if precision.cpu_multiplies(torch.bfloat16) else torch.float32


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


def _rounds(x: Tensor, steps: Sequence[Triple], most: int) -> list[list[Triple]]:
    """Cut the steps into rounds. The longest comes first, where R and so its rounding errors are smallest."""
    if x.shape[-1] < 2 * x.shape[-2]:  # R is nearly as large as X, and a round has more products than its steps
        most = 1
    rounds: list[list[Triple]] = []
    for step in steps:
        if rounds and len(rounds[-1]) < most and math.prod(abs(a) for a, *_ in (*rounds[-1], step)) <= _MOST_ROUND_GAIN:
            rounds[-1].append(step)
        else:
            rounds.append([step])
    return rounds


def _iterate_(matrices: Tensor, dtype: torch.dtype, steps: Sequence[Triple], eps: float, adjustment: float) -> None:
    """The iteration in float16 or wider, on a matrix or a stack."""
    wide = compute_dtype(dtype)
    # The largest element goes first, so that no square overflows or underflows. Together the two divide by
    # `max(norm, eps)`.
    peak = torch.linalg.vector_norm(matrices, math.inf, dim=(-2, -1), keepdim=True).to(wide).clamp_(min=eps)
    x = torch.div(matrices, peak, out=torch.empty_like(matrices, dtype=dtype))
    row_norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=wide)
    x /= torch.linalg.vector_norm(row_norms, dim=-2, keepdim=True).clamp_(min=1)

    x, out = _short_side_first(x), _short_side_first(matrices)
    for own in _rounds(x, steps, _MOST_ROUND_STEPS):
        x = torch.matmul(_polynomial(_Symmetric.gram(x), own).values, x, out=torch.empty_like(x))
    torch.mul(x, adjustment, out=out)


def _iterate_in_bfloat16_(matrix: Tensor, steps: Sequence[Triple], eps: float, adjustment: float) -> None:
    """The iteration for a CPU that multiplies bfloat16 several times as fast as float32, and float16 hardly at all.

    Eight bits allow one round of two steps, at the start. To stay more exact than PyTorch's iteration, the rest avoids
    the largest rounding errors: scalars go into the products' float32 factors, and diagonals are kept in float32.
    """
    low, high = torch.aminmax(matrix)
    unit = 2.0 ** math.floor(math.log2(max(-low.item(), high.item(), eps)))  # a division by which is exact
    home = _short_side_first(matrix.div_(unit))
    x = home.contiguous()
    spare, squares = torch.empty_like(x), _row_dots(x, x)
    scale = 1 / max(math.sqrt(squares.sum().item()), eps / unit)

    rounds = [*_rounds(x, steps[:2], 2), *_rounds(x, steps[2:], 1)]
    for own in rounds:
        gram = _symmetric_product(x, x.mT, alpha=scale**2)
        q = _polynomial(_ExactDiagonal.of(gram, squares * scale**2 if own is rounds[0] else _row_dots(x, x)), own)
        scale *= adjustment if own is rounds[-1] else 1
        # What the whole diagonal shares goes into `beta`. oneDNN compiles a kernel for each value, so it has 4 bits.
        mantissa, exponent = math.frexp(q.diagonal.min().nan_to_num(0, 0, 0).item() * scale)
        beta = math.ldexp(math.floor(16 * mantissa), exponent - 4)
        torch.addmm(x, q.plus_identity(-beta / scale).values, x, beta=beta, alpha=scale, out=spare)
        x, spare, scale = spare, x, 1.0
    if x is not home:
        home.copy_(x)


def _short_side_first(x: Tensor) -> Tensor:
    return x.mT if x.shape[-2] > x.shape[-1] else x


def _row_dots(left: Tensor, right: Tensor) -> Tensor:
    """The diagonal of `left @ right.T` in float32. The pieces that are widened for it stay in the cache."""
    pieces = math.ceil(left.numel() / _CACHED_ELEMENTS)
    if left is right:
        return torch.cat(
            [torch.linalg.vector_norm(a, dim=1, dtype=torch.float32) for a in left.chunk(pieces)]
        ).square_()
    return torch.cat([a.float().mul_(b).sum(1) for a, b in zip(left.chunk(pieces), right.chunk(pieces), strict=True)])


def _polynomial(gram: Any, steps: Sequence[Triple]) -> Any:
    """The matrix Q for which `Q X` is X after these steps. `gram` is a `_Symmetric` or an `_ExactDiagonal`."""
    q = None
    for left, (a, b, c) in zip(reversed(range(len(steps))), steps, strict=True):
        z = gram.times(gram, b, c)  # It lacks the step's `a`, beside which rounding would lose its small elements.
        if left:
            gram = gram.times(z, a).times(z, a)
        q = z.plus_identity(a) if q is None else q.times(z, a)
    return q


class _Symmetric(NamedTuple):
    """A polynomial in the Gram matrix, or a stack of them."""

    values: Tensor

    @classmethod
    def gram(cls, x: Tensor) -> _Symmetric:
        return cls(_symmetric_product(x, x.mT))

    def times(self, other: _Symmetric, beta: float, alpha: float = 1.0) -> _Symmetric:
        """`self @ (beta + alpha * other)`."""
        return _Symmetric(_symmetric_product(self.values, other.values, beta, alpha))

    def plus_identity(self, factor: float) -> _Symmetric:
        """The sum takes over this matrix's memory."""
        self.values.diagonal(dim1=-2, dim2=-1).add_(factor)
        return self


class _ExactDiagonal(NamedTuple):
    """The same for one bfloat16 matrix, with its diagonal also in float32.

    Rounding errors off the diagonal average out. Those on it are larger, and each shifts an eigenvalue by itself.
    """

    values: Tensor
    diagonal: Tensor

    @classmethod
    def of(cls, values: Tensor, diagonal: Tensor) -> _ExactDiagonal:
        values.diagonal().copy_(diagonal)
        return cls(values, diagonal)

    def times(self, other: _ExactDiagonal, beta: float, alpha: float = 1.0) -> _ExactDiagonal:
        rounded = self.values.diagonal().float() * other.values.diagonal()
        off_diagonal = _row_dots(self.values, other.values) - rounded
        diagonal = beta * self.diagonal + alpha * (self.diagonal * other.diagonal + off_diagonal)
        return self.of(_symmetric_product(self.values, other.values, beta, alpha), diagonal)

    def plus_identity(self, factor: float) -> _ExactDiagonal:
        return self.of(self.values, self.diagonal + factor)


def _symmetric_product(left: Tensor, right: Tensor, beta: float = 0.0, alpha: float = 1.0) -> Tensor:
    """`beta * left + alpha * left @ right`, which must be symmetric.

    Panels of columns are computed from the diagonal down, and mirrored. Blocks on the diagonal are symmetric only up
    to rounding, so no caller may take a factor for its own transpose: that would amplify the difference.
    """
    if not alpha:  # as in a cubic step. PyTorch would multiply all the same, and without oneDNN
        return beta * left
    size, add_product = left.shape[-2], torch.addmm if left.ndim == 2 else torch.baddbmm
    panels = max(1, min(size // _LEAST_PANEL, _MOST_CPU_PANELS if left.is_cpu else _MOST_GPU_PANELS))
    width = math.ceil(size / panels / 32) * 32
    product = left.new_empty((*left.shape[:-1], size))
    for start in range(0, size, width):
        end = start + width
        panel = product[..., start:, start:end]
        base = left[..., start:, start:end] if beta else panel
        add_product(base, left[..., start:, :], right[..., start:end], beta=beta, alpha=alpha, out=panel)
        if end < size:  # With the transpose on the source, PyTorch would copy a contiguous panel on one thread.
            product[..., start:end, end:].mT.copy_(product[..., end:, start:end])
    return product
