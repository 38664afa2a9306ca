"""One checked call of a kernel, and the rule by which its outputs are judged."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

LIMIT = 5e-5
"""The error that an element may have beyond its rounding, as a share of the size of the values that make it up."""

PIECE = 1 << 18  # So many elements are widened at a time. It is a multiple of BLOCK.
FLOAT32 = torch.finfo(torch.float32)
NEGLIGIBLE = 1e-30  # Kernels may flush a denormal to 0, and then multiply it by a loss scale or a count of tokens.
NOISE_ERROR = 1e-3  # Back ends draw the same noise to this share of its standard deviation.


class MismatchError(RuntimeError):
    """A kernel's result differs from the float64 reference. Only `checked` and `AGRON_CHECK=1` raise this.

    Args:
        message: names the op, its back end, the shapes and dtypes of its inputs, and the error.

    Example:
        >>> try:
        ...     with ak.checked():
        ...         loss = ak.z_loss(torch.randn(4, 10))
        ... except ak.MismatchError as error:
        ...     print(error)
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)


class Call:
    """A check copies the inputs, lets the kernel `run` once, and then compares each output.

    Attributes:
        result: what the kernel returned.
        worst: the largest error so far.
    """

    def __init__(self, op: str, kernel: Callable[[], Any]) -> None:
        self._op, self._kernel = op, kernel
        self._inputs: Mapping[str, Tensor | None] = {}
        self._where = ""
        self.result: Any = None
        self.worst = 0.0

    def run(self, *arguments: Any) -> Any:
        """Call the kernel with these arguments, or by default with those that it was given."""
        self.result = self._kernel.func(*arguments) if arguments else self._kernel()  # type: ignore[attr-defined]
        return self.result

    def about(self, inputs: Mapping[str, Tensor | None], where: str = "") -> None:
        """Note the inputs that a mismatch in the following comparisons is to name."""
        self._inputs, self._where = inputs, where

    def compare(
        self, output: str, got: Tensor, want: Tensor, size: Tensor, slack: Tensor | float | None = None
    ) -> None:
        """Raise unless `|got - want| <= slack + LIMIT * size` in every element.

        `slack` is the rounding to the dtype of `got`, unless it is given. A size of inf exempts an element.
        NaN and inf match each other, and a value beyond the range of its dtype matches the infinity of its sign.
        """
        if not got.numel():
            return
        slack = rounding(got.dtype, want) if slack is None else slack
        largest, got = torch.finfo(got.dtype).max, got.double()
        error = ((got - want).abs() - slack).clamp(min=0) / size.clamp(min=NEGLIGIBLE)
        if not (worst := float(error.max())) <= LIMIT:
            overflows = got.isinf() & (got.sign() * want + slack + LIMIT * size >= largest)
            both_lost = ~got.isfinite() & ~want.isfinite() & (got != -want)
            is_right = (got == want) | overflows | both_lost | (size == math.inf)
            error = torch.where(is_right, 0, error.nan_to_num(math.inf, math.inf))
            worst = float(error.max())
        self.worst = max(self.worst, worst)
        if worst > LIMIT:
            at = error.argmax()
            found, expected = (float(t.expand_as(error).flatten()[at]) for t in (got, want))
            self.fail(
                f"{output} has an error of {worst:.1e}, where the limit is {LIMIT:.0e}. "
                f"The kernel gave {found:.9g}, and float64 gives {expected:.9g}"
            )

    def unchanged(self, name: str, now: Tensor, before: Tensor) -> None:
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[now.itemsize]
        if not torch.equal(now.view(bits), before.view(bits)):
            self.fail(f"it has changed {name}, which it must leave alone")

    def fail(self, reason: str) -> None:
        self.worst = self.worst if self.worst > LIMIT else math.inf
        inputs = ", ".join(f"{name} {tuple(t.shape)} {t.dtype}" for name, t in self._inputs.items() if t is not None)
        raise MismatchError(f"{self._op}: {reason}. Inputs{self._where}: {inputs}")


def rounding(dtype: torch.dtype, value: Tensor, units: float = 0.5) -> Tensor:
    """So many units in the last place of `dtype` at this value, and the last roundings of float32 arithmetic."""
    stored, size = torch.finfo(dtype), value.abs()
    return units * stored.eps * size.clamp(min=stored.smallest_normal) + 2 * FLOAT32.eps * size + NEGLIGIBLE


def widened(value: Any) -> Any:
    """A copy of some settings, in which each real tensor is float64."""
    if isinstance(value, Tensor):
        return value.to(torch.float64, copy=True) if value.is_floating_point() else value.clone()
    if isinstance(value, dict):
        return {key: widened(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(*map(widened, value)) if hasattr(value, "_fields") else list(map(widened, value))
    return value
