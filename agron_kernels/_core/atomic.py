"""Changes of state that happen completely or not at all, even if Ctrl-C arrives in the middle.

Code that changes state has two phases. The first checks the input and allocates all memory, and may raise at any point,
because it has changed nothing. The second only assigns and copies. It goes through `commit`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def commit(change: Callable[[], object]) -> None:
    """Run `change` to its end. If an interrupt stops it, run it again from the start, and then raise the interrupt.

    `change` must be safe to repeat, as assignments and copies are, and must have no reason of its own to fail.
    """
    try:
        change()
    except BaseException:
        change()
        raise


def without_grad(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function as under `torch.no_grad()`. An interrupt as that block ends would leave autograd off for good."""
    was_enabled = torch.is_grad_enabled()
    try:
        torch.set_grad_enabled(False)
        result = function(*arguments)
        torch.set_grad_enabled(was_enabled)
        return result
    except BaseException:
        torch.set_grad_enabled(was_enabled)
        raise
