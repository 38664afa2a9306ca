"""Changes of state that happen completely or not at all, even if Ctrl-C arrives in the middle.

Code that changes state has two phases. The first checks the input and allocates all memory, and may raise at any point,
because it has changed nothing. The second only assigns and copies. It goes through `commit`.
"""

from __future__ import annotations

from collections.abc import Callable


def commit(change: Callable[[], object]) -> None:
    """Run `change` to its end. If an interrupt stops it, run it again from the start, and then raise the interrupt.

    `change` must be safe to repeat, as assignments and copies are, and must have no reason of its own to fail.
    """
    try:
        change()
    except BaseException:
        change()
        raise
